"""`refit` and `match`."""

import itertools

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from scipy.spatial.distance import cdist
from scipy.special import kl_div

import jnmf
from jnmf.inputs import NameMatchError


def catalogue(count=20, features=60, seed=0):
    H = np.random.default_rng(seed).dirichlet(np.full(features, 0.5), count)
    return pd.DataFrame(H).add_prefix("known", axis=0).add_prefix("f")


def mixtures(known, count=30, total=5_000, seed=1):
    """Three components in each sample, none of them faint."""
    rng = np.random.default_rng(seed)
    W = np.zeros((count, len(known)))
    for w in W:
        w[rng.choice(len(known), 3, replace=False)] = total * rng.dirichlet([10, 10, 10])
    return pd.DataFrame(rng.poisson(W @ known.to_numpy()), columns=known.columns).add_prefix("s", axis=0), W


KNOWN = catalogue()
X, TRUTH = mixtures(KNOWN)
MODEL = jnmf.refit(X, KNOWN)


def test_refit_finds_the_planted_components_and_keeps_the_reference():
    assert np.array_equal(MODEL.W > 0, TRUTH > 0)
    assert MODEL.components.equals(KNOWN.index) and MODEL.samples.equals(X.index)
    assert np.array_equal(MODEL.H, KNOWN.astype(np.float32))
    np.testing.assert_allclose(MODEL.amounts().sum(axis=1), X.sum(axis=1), rtol=1e-5)


def test_coefficients_are_those_of_multiplicative_updates_on_the_same_components():
    x, H, W = X.to_numpy(), KNOWN.to_numpy(), 1.0 * (TRUTH > 0)
    for _ in range(500):
        W *= (x / (W @ H)) @ H.T
    np.testing.assert_allclose(MODEL.W, W, rtol=1e-4)
    np.testing.assert_allclose(MODEL.fit.loss, kl_div(x, W @ H).sum(), rtol=1e-5)
    assert MODEL.fit.converged and MODEL.fit.kkt < 1e-5


def test_the_choice_is_that_of_an_exhaustive_search():
    rng = np.random.default_rng(2)
    H = rng.random((7, 40)) + 0.5  # so alike that a greedy choice goes wrong
    data = (rng.random((15, 7)) * (rng.random((15, 7)) < 0.4) + np.eye(7)[:1]) @ H
    data = rng.normal(data, 0.1)
    subsets = [list(s) for size in range(1, 8) for s in itertools.combinations(range(7), size)]
    W = jnmf.refit(data, H, jnmf.frobenius(), allow_negative=True).fit.W
    for x, w in zip(data, W, strict=True):
        best = min(subsets, key=lambda s, x=x: 40 * np.log(scipy.optimize.nnls(H[s].T, x)[1]) + 6 * len(s))
        assert np.flatnonzero(w).tolist() == best


def test_with_no_sparsity_it_is_weighted_least_squares():
    weights = np.random.default_rng(3).random(X.shape) + 0.1
    W = jnmf.refit(X, KNOWN, jnmf.frobenius(weights), sparsity=0).fit.W
    for x, root, w in zip(X.to_numpy(), np.sqrt(weights), W, strict=True):
        expected = scipy.optimize.nnls(KNOWN.to_numpy().T * root[:, None], x * root)[0]
        np.testing.assert_allclose(w, expected, atol=1e-3 * expected.max())


def test_quality_describes_each_sample():
    x, y, quality = X.to_numpy(), (MODEL.W @ MODEL.H).to_numpy(), MODEL.quality
    assert quality.index.equals(X.index) and (quality.components == 3).all()
    np.testing.assert_allclose(quality.total, x.sum(axis=1))
    np.testing.assert_allclose(quality.cosine, 1 - cdist(x, y, "cosine").diagonal(), rtol=1e-5)
    np.testing.assert_allclose(quality.unexplained, np.abs(x - y).sum(axis=1) / x.sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(
        quality.dispersion, np.maximum(2 * kl_div(x, y).sum(axis=1) / 57, 1), rtol=1e-4
    )


def test_a_component_that_the_reference_lacks_shows_in_the_quality():
    quality, lost = jnmf.refit(X, KNOWN[1:]).quality, TRUTH[:, 0] > 0
    assert quality.dispersion[lost].min() > 5 * quality.dispersion[~lost].max()


@pytest.mark.parametrize("objective", [jnmf.kl(), jnmf.frobenius()], ids=["kl", "frobenius"])
def test_units_do_not_matter_and_exact_data_needs_no_spare_component(objective):
    for data in (X * 1.1, TRUTH @ KNOWN):
        one, other = (jnmf.refit(data * scale, KNOWN * scale**0.5, objective).fit.W for scale in (1, 1e-8))
        np.testing.assert_allclose(other * 1e4, one, rtol=1e-3)
    assert np.array_equal(one > 0, TRUTH > 0)


def test_overdispersed_counts_get_no_more_components():
    noisy = 20 * np.random.default_rng(4).poisson(TRUTH @ KNOWN.to_numpy())
    assert ((jnmf.refit(noisy, KNOWN).fit.W > 0) & (TRUTH == 0)).sum() <= 2


def test_every_form_of_input_gives_the_same_answer():
    cells = anndata.AnnData(X * 0.0, layers={"counts": scipy.sparse.coo_array(X.to_numpy()).tocsr()})
    for other in [
        jnmf.refit(X.iloc[:, ::-1].assign(extra=5), KNOWN.T),
        jnmf.refit(scipy.sparse.coo_array(X.to_numpy()), KNOWN.to_numpy()),
        jnmf.refit(cells, MODEL, layer="counts"),
    ]:
        np.testing.assert_allclose(other.fit.W, MODEL.fit.W, rtol=1e-4)


def test_missing_cells_and_absent_features_are_left_out():
    expected = jnmf.refit(X.iloc[:, 5:], KNOWN.iloc[:, 5:]).W
    with pytest.warns(jnmf.AbsentFeaturesWarning, match="5 of"):
        np.testing.assert_allclose(jnmf.refit(X.iloc[:, 5:], KNOWN).W, expected)
    known = np.broadcast_to(np.arange(60) >= 5, X.shape)
    for data, objective in [
        (X.where(known), jnmf.kl()),
        (X.where(known, 1e6), jnmf.kl(1.0 * known)),
        (X, jnmf.kl(scipy.sparse.csr_array(1.0 * known))),
        (X, jnmf.kl((None, 1e-3 * known[0]))),
    ]:
        np.testing.assert_allclose(jnmf.refit(data, KNOWN, objective).W, expected, rtol=1e-4)
    with pytest.warns(jnmf.AbsentFeaturesWarning):
        np.testing.assert_allclose(MODEL.transform(X.iloc[:, 5:]), expected, rtol=1e-4)


def test_empty_samples_and_awkward_references():
    known = pd.concat(
        [KNOWN, KNOWN[:1].add_suffix("again", axis=0), 0 * KNOWN[:1].add_suffix("none", axis=0)]
    )
    data = pd.concat([X, 0 * X[:1], 0 * X[:1] + np.eye(60)[:1]], ignore_index=True)
    model = jnmf.refit(data, known.assign(f7=0.0))
    assert model.quality.components.tolist() == [3] * 30 + [0, 1]
    assert np.isfinite(model.fit.loss) and np.isnan(model.quality.cosine[30])


def test_a_saved_refit_transforms_as_it_was_fitted(tmp_path):
    jnmf.save(tmp_path / "refit.jnmf", MODEL)
    np.testing.assert_allclose(jnmf.load(tmp_path / "refit.jnmf").transform(X), MODEL.W, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": -X}, "negative"),
        ({"X": X.iloc[:, :30]}, "30 are absent"),
        ({"reference": -KNOWN}, "reference must be finite"),
        ({"reference": KNOWN.to_numpy().T}, "components x features"),
        ({"reference": np.ones(60)}, "components x features"),
        ({"reference": KNOWN.iloc[[0, 0]]}, "same name"),
        ({"objective": jnmf.huber(1.0)}, "jnmf.transform"),
        ({"objective": jnmf.kl() + jnmf.l1(1.0, on="W")}, "no further term"),
        ({"sparsity": -1}, "sparsity"),
        ({"max_absent": 2}, "max_absent"),
        ({"allow_negative": True}, "negative data"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        jnmf.refit(**{"X": X, "reference": KNOWN} | arguments)


def test_match_gives_the_largest_cosine():
    H = catalogue(5, seed=5).set_axis(list("abcde")) + KNOWN.iloc[[3, 3, 8, 0, 19]].to_numpy() * 3
    similar = 1 - cdist(H, KNOWN, "cosine")
    table = jnmf.match(H, KNOWN.iloc[:, ::-1].T)
    assert table.columns.tolist() == ["component", "match", "cosine"]
    assert table.component.tolist() == list("abcde")
    assert table.match.tolist() == ["known3", "known3", "known8", "known0", "known19"]
    np.testing.assert_allclose(table.cosine, similar.max(axis=1))
    unique = jnmf.match(H, KNOWN[:9], unique=True)
    best = max(similar[range(5), chosen].sum() for chosen in itertools.permutations(range(9), 5))
    assert unique.match.is_unique and unique.cosine.sum() == pytest.approx(best)


def test_match_leaves_components_without_a_counterpart():
    H = KNOWN.to_numpy()[:3] * [[1], [0], [1]]
    assert jnmf.match(H, KNOWN.to_numpy()).match.dropna().to_dict() == {0: 0, 2: 2}
    table = jnmf.match(MODEL, KNOWN[:1], unique=True)
    assert table.match.notna().sum() == 1 and table.cosine.sum() == pytest.approx(1)
    with pytest.raises(NameMatchError, match="60 are absent: 'otherf0'"):
        jnmf.match(KNOWN, KNOWN.add_prefix("other"))
