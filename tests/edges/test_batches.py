"""Components that batches share."""

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import kl_div
from sklearn.neighbors import NearestNeighbors

import jnmf
from jnmf.data import SparseMatrix
from tests.edges.test_cli import folder, run, table  # noqa: F401
from tests.helpers import close, degrees, distance

SAMPLES, FEATURES, RANK = 120, 40, 3
rng = np.random.default_rng(0)
H = rng.dirichlet(np.full(FEATURES, 0.5), RANK)
EFFECTS = np.exp(rng.normal(0, 0.5, (3, FEATURES)))
CODES = np.arange(SAMPLES) % 2
LABELS = np.array(["a", "b"])[CODES]


def cells(effects, seed=0, depth=3_000):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(RANK, 0.2), SAMPLES)
    return pd.DataFrame(rng.poisson(depth * shares @ H * effects), dtype=np.float32).add_prefix("g"), shares


X, SHARES = cells(EFFECTS[CODES])


def error_of_factors(model):
    return np.log(model.batch_factors.loc["a"] / model.batch_factors.loc["b"] * EFFECTS[1] / EFFECTS[0]).std()


def neighbours_differ(model, labels):
    near = (
        NearestNeighbors(n_neighbors=20).fit(model.proportions().to_numpy()).kneighbors(return_distance=False)
    )
    return (labels[near] != labels[:, None]).mean()


@pytest.fixture(scope="module")
def model():
    return jnmf.Model.from_data(X, RANK, jnmf.kl(), batch=LABELS, restarts=2)


def test_planted_factors_and_components_are_found(model):
    assert model.fit.converged and error_of_factors(model) < 0.1
    assert degrees(model.H * model.batch_factors.loc["a"], H * EFFECTS[0]).max() < 3
    assert model.fit.loss == close(kl_div(X, model.prediction()).to_numpy().sum(), 1e-3)
    assert model.fit.loss < 0.55 * X.size < jnmf.factorize(X, RANK, jnmf.kl()).loss / 5


@pytest.mark.parametrize("loss", [jnmf.frobenius(), jnmf.negative_binomial(0.01)], ids=["squared", "counts"])
def test_other_losses_and_sparse_storage(loss, monkeypatch):
    monkeypatch.setattr(SparseMatrix, "todense", None)
    sparse = jnmf.prepare(scipy.sparse.csr_array(X.to_numpy()))
    model = jnmf.Model.from_data(sparse, RANK, loss, batch=LABELS)
    assert model.fit.converged and error_of_factors(model) < 0.1
    whole = model.prediction().to_numpy()
    assert model.fit.loss == close(loss(X.to_numpy(), np.eye(SAMPLES), whole), 2e-3)


def test_factors_take_what_fixed_components_or_a_simplex_cannot():
    clean = SHARES @ H * np.where(CODES[:, None], 2 * EFFECTS[0], 1)
    data, noise = np.float32(np.abs(np.random.default_rng(1).normal(clean, 3e-4))), clean.size * 3e-4**2 / 2
    known = jnmf.Model.from_data(data, RANK, batch=LABELS, fixed=H)
    assert known.fit.loss < 1.2 * noise and np.log(known.batch_factors.loc["a"]).std() < 0.02
    shares = jnmf.Model.from_data(data, RANK, jnmf.frobenius() + jnmf.simplex("W"), batch=LABELS)
    assert shares.fit.loss < 1.2 * noise


def test_the_picture_of_errors_knows_the_factors(model):
    figure = jnmf.plot.error_map(X.iloc[::-1, ::-1], model)
    plt.close(figure)
    np.testing.assert_allclose(
        figure.axes[0].images[0].get_array(), (X - model.prediction()).iloc[::-1, ::-1], atol=0.01
    )


def test_known_and_new_batches_are_transformed(model):
    assert distance(model.transform(X, batch=LABELS), model.W) < 0.01
    assert distance(model.transform(X, batch=LABELS[::-1]), model.W) > 0.05
    order = degrees_order(model)
    new, shares = cells(EFFECTS[2 * CODES], seed=1)
    found = model.proportions(model.transform(new, batch=np.array(["a", "c"])[CODES])).to_numpy()[:, order]
    blind = model.proportions(model.transform(new, batch=["a"] * SAMPLES)).to_numpy()[:, order]
    np.testing.assert_allclose(found[::2], blind[::2], atol=1e-3)
    assert np.abs(found - shares)[1::2].mean() < min(0.04, np.abs(blind - shares)[1::2].mean())


def degrees_order(model):
    return (SHARES.T @ model.proportions().to_numpy()).argmax(axis=1)


def test_a_saved_model_keeps_its_batches_and_finds_their_column(tmp_path):
    data = anndata.AnnData(X.set_axis(X.index.astype(str)))
    data.obs["donor"] = pd.Categorical(LABELS)
    jnmf.save(tmp_path / "model", fitted := jnmf.factorize_anndata(data, RANK, jnmf.kl(), batch="donor"))
    model = jnmf.load(tmp_path / "model")
    pd.testing.assert_frame_equal(model.batch_factors, fitted.batch_factors)
    assert distance(model.transform(data[::-1]), model.W[::-1]) < 0.01


@pytest.mark.usefixtures("folder")
def test_the_command_reads_batches_from_a_table_and_from_h5ad(model):
    names = pd.Index([f"cell{i}" for i in range(SAMPLES)], name="id")
    X.set_axis(names).assign(donor=LABELS).set_index("donor", append=True).to_csv("cells.csv")
    anndata.AnnData(X.set_axis(names), pd.DataFrame({"donor": LABELS}, names)).write_h5ad("cells.h5ad")
    run("fit cells.csv --rank 3 --loss kl --batch donor --out out")
    assert distance(table("out/batch_factors.csv"), model.batch_factors) < 0.02
    run("transform cells.h5ad --model out --out again")
    assert distance(table("again/W.csv"), jnmf.load("out/model.jnmf").W) < 0.01


def test_bad_batches_are_refused(model):
    for options, message in [
        ({"batch": LABELS[1:]}, "one label for each of the 120 samples"),
        ({"batch": [None, *LABELS[1:]]}, "no label for 1 samples"),
        ({"batch": "donor"}, "no column of labels 'donor'"),
        ({"batch": LABELS, "objective": jnmf.huber(1)}, "frobenius, kl or negative_binomial"),
    ]:
        with pytest.raises(ValueError, match=message):
            jnmf.Model.from_data(X, RANK, **options)
    with pytest.raises(ValueError, match="Pass batch="):
        model.transform(X)
    with pytest.raises(ValueError, match="cannot take a model with batches"):
        jnmf.bootstrap(X, model)


def test_stimulated_and_control_cells_mix(data_folder):
    data = anndata.read_h5ad(data_folder / "files" / "ifnb_small.h5ad")
    plain, mixed = (jnmf.factorize_anndata(data, 10, jnmf.kl(), batch=batch) for batch in (None, "batch"))
    labels = data.obs["batch"].to_numpy(str)
    assert neighbours_differ(plain, labels) < 0.3 and neighbours_differ(mixed, labels) >= 0.44
