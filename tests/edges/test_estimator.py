import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import decomposition
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import jnmf
from tests.helpers import RANK, close, distance, noisy, planted, start

X = noisy(dtype=float)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@estimator_checks.parametrize_with_checks([jnmf.NMF(2)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
    ],
)
def test_feature_names_and_set_output(check):
    check("NMF", jnmf.NMF(2))


@pytest.mark.parametrize(
    "parameters",
    [
        {"solver": "cd", "init": "nndsvdar", "shuffle": True},
        {"alpha_W": 0.01, "alpha_H": 0.003, "l1_ratio": 0.3, "init": "nndsvda"},
        {"solver": "mu", "beta_loss": "kullback-leibler", "alpha_W": 0.01, "l1_ratio": 1},
        {"solver": "mu", "beta_loss": 1.5, "init": "random"},
    ],
)
def test_it_minimises_what_scikit_learn_does(parameters):
    ours, theirs = (
        make(RANK, tol=1e-9, max_iter=20_000, random_state=0, **parameters)
        for make in (jnmf.NMF, decomposition.NMF)
    )
    W, V = ours.fit_transform(X), theirs.fit_transform(X)
    assert ours.reconstruction_err_ == close(theirs.reconstruction_err_, rel=2e-3)
    assert distance(ours.inverse_transform(W), theirs.inverse_transform(V)) < 0.005
    assert ours.n_iter_ < 500
    if "alpha_W" in parameters:
        assert np.linalg.norm(W) == close(np.linalg.norm(V), rel=0.01)


def test_it_works_in_a_searched_pipeline_and_survives_copies():
    labels = planted()[0].argmax(axis=1)
    pipeline = make_pipeline(jnmf.NMF(objective=jnmf.frobenius() + jnmf.l1(0.01, "W")), LogisticRegression())
    search = GridSearchCV(pipeline, {"nmf__n_components": [1, 3]}, cv=2).fit(X, labels)
    assert search.best_params_ == {"nmf__n_components": 3}
    fitted = search.best_estimator_[0]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).transform(X), fitted.transform(X))
    np.testing.assert_array_equal(clone(fitted).fit(X).components_, fitted.components_)


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array, pd.DataFrame])
def test_nan_is_missing(storage):
    full = np.matmul(*planted())
    gappy = np.where(np.random.default_rng(0).random(full.shape) < 0.1, np.nan, full)
    model = jnmf.NMF(RANK).fit(storage(gappy))
    assert distance(model.inverse_transform(model.transform(storage(gappy))), full) < 1e-3


def test_custom_starts_restarts_and_solvers():
    W, H = start()
    custom, turned = (
        jnmf.NMF(init="custom").fit(X, W=W[:, order], H=H[order]) for order in ([0, 1, 2], [2, 0, 1])
    )
    assert custom.n_components_ == RANK and distance(turned.components_, custom.components_[[2, 0, 1]]) < 0.01
    one, several = (jnmf.NMF(6, restarts=n, random_state=0).fit(X).reconstruction_err_ for n in (1, 8))
    assert several < one
    by_als = jnmf.NMF(RANK, solver=jnmf.ALS()).fit(X)
    assert by_als.status_ is jnmf.Status.CONVERGED
    assert by_als.reconstruction_err_ == close(custom.reconstruction_err_, rel=1e-3)
    with pytest.raises(ValueError, match="objective="):
        jnmf.NMF(RANK, objective=jnmf.kl(), alpha_W=1).fit(X)


def test_it_warns_when_cut_short_and_shows_progress(capsys):
    with pytest.warns(ConvergenceWarning, match="Maximum number of iterations 1 "):
        jnmf.NMF(6, max_iter=1).fit(X)
    quiet, loud = (jnmf.NMF(6, verbose=verbose).fit(X) for verbose in (0, 1))
    assert f"{loud.n_iter_} steps" in capsys.readouterr().err and loud.n_iter_ > 20
    np.testing.assert_allclose(loud.components_, quiet.components_, atol=1e-9)


def test_it_transforms_as_scikit_learn_does_with_assigned_components_and_new_parameters():
    ours, theirs = jnmf.NMF(RANK), decomposition.NMF(RANK, tol=1e-10, max_iter=10_000)
    for model in (ours, theirs):
        model.components_ = start()[1]
    for alpha in (0.0, 0.05):
        W, V = (model.set_params(alpha_W=alpha, l1_ratio=0.5).transform(X) for model in (ours, theirs))
        assert distance(W, V) < 1e-4
    np.testing.assert_allclose(ours.inverse_transform(W[0]), theirs.inverse_transform(W[0]), strict=True)
