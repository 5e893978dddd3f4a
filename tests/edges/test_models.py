import json
import pickle
from pathlib import Path

import anndata
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jnmf
from tests.helpers import RANK, SHAPE, close, distance, log_cosh, noisy, ring

X = noisy()
FRAME = pd.DataFrame(X, pd.date_range("2020-01-01", periods=30, name="day"), [f"gène {j}" for j in range(20)])


def roughness(H):
    return ((H[:, 1:] - H[:, :-1]) ** 2).sum()


def every_penalty():
    return (
        jnmf.l1(np.full(RANK, 0.01), "W")
        + jnmf.l2(0.02, "H")
        + jnmf.overlap(0.03, "H")
        + jnmf.kl_sparsity(0.04, "W", 0.3)
        + jnmf.graph(ring(20), 0.05, "H")
        + jnmf.penalty(roughness, 0.06, "H")
        + jnmf.simplex("H")
    )


def test_labels_survive_and_new_data_is_matched_by_name():
    model = jnmf.Model.from_data(FRAME, RANK)
    assert model.W.index.equals(FRAME.index) and model.H.columns.equals(FRAME.columns)
    shuffled = FRAME.iloc[:, ::-1].assign(site="north")
    pd.testing.assert_frame_equal(model.transform(shuffled), model.W, atol=1e-4)
    with pytest.raises(ValueError, match="1 are absent: 'gène 3'"):
        model.transform(FRAME.drop(columns="gène 3"), max_absent=0)
    with pytest.raises(ValueError, match="more than once: 'gène 3'"):
        model.transform(pd.concat([FRAME, FRAME[["gène 3"]]], axis=1))


def test_anndata_is_filled_as_scanpy_would(tmp_path):
    adata = anndata.AnnData(X - 1, layers={"counts": scipy.sparse.csr_matrix(X)})
    adata.var["chosen"] = np.arange(20) % 4 > 0
    with pytest.raises(ValueError, match=r"with layer= or --layer\. It has 'counts'"):
        jnmf.factorize_anndata(adata, RANK)
    jnmf.factorize_anndata(adata, RANK, layer="counts", mask_var="chosen")
    rebuilt = adata.obsm["X_nmf"] @ adata.varm["nmf_components"].T
    assert not rebuilt[:, ::4].any() and distance(rebuilt[:, 1::4], X[:, 1::4]) < 0.25
    misfit = ((rebuilt - X)[:, adata.var["chosen"]] ** 2).sum() / 2
    assert adata.uns["nmf"]["loss"] == close(misfit, rel=1e-4)
    assert adata.uns["nmf"]["params"] == {"rank": RANK, "layer": "counts", "objective": "Frobenius"}
    adata.write_h5ad(tmp_path / "out.h5ad")
    assert anndata.read_h5ad(tmp_path / "out.h5ad").uns["nmf"]["status"] == "CONVERGED"


@pytest.mark.parametrize(
    "objective",
    [
        lambda: jnmf.frobenius(np.arange(600.0).reshape(SHAPE)) + every_penalty(),
        lambda: jnmf.kl(jnmf.weights.tfidf(scipy.sparse.csr_array(X))),
        lambda: jnmf.itakura_saito((np.arange(30.0), None)),
        lambda: jnmf.beta_divergence(-0.5),
        lambda: jnmf.kl(np.eye(*SHAPE) == 0, missing="ignore") + jnmf.log_sparsity(0.1),
        lambda: jnmf.huber(0.3) + jnmf.graph(ring(30).toarray(), 2, "W"),
        lambda: jnmf.loss(log_cosh),
    ],
)
def test_a_saved_model_comes_back_whole(objective, tmp_path):
    objective, fit = objective(), jnmf.factorize(X, RANK, tol=0, max_steps=23)
    features = pd.MultiIndex.from_product([["a", "b"], np.arange(10) / 2], names=["probe", "nm"])
    jnmf.save(tmp_path / "model", jnmf.Model(fit, objective, FRAME.index, features))
    model = jnmf.load(tmp_path / "model", {"roughness": roughness, "log_cosh": log_cosh})
    for name in ("W", "H", "value", "loss", "kkt", "steps", "status", "history"):
        np.testing.assert_array_equal(getattr(model.fit, name), getattr(fit, name))
    pd.testing.assert_index_equal(model.samples, FRAME.index)
    pd.testing.assert_index_equal(model.features, features)
    assert model.objective(X, fit.W, fit.H) == close(objective(X, fit.W, fit.H), rel=1e-6)
    assert model.objective.simplex_sides == objective.simplex_sides


def test_known_components_are_matched_by_name():
    model = jnmf.Model.from_data(FRAME, RANK, fixed=FRAME.iloc[:1, ::-1])
    np.testing.assert_array_equal(model.H.iloc[0], FRAME.iloc[0])


def test_all_of_raw_is_fitted():
    adata = anndata.AnnData(X)
    adata.raw = adata
    adata = adata[:, [7, 2]].copy()
    model = jnmf.factorize_anndata(adata, RANK, layer="raw")
    np.testing.assert_array_equal(adata.varm["nmf_components"].T, model.H.iloc[:, [7, 2]])
    assert model.H.shape == (RANK, 20)


@pytest.mark.parametrize("kind", ["Int64", "string", "float64", "datetime64[ns]"])
def test_missing_labels_are_saved(kind, tmp_path):
    samples = pd.Index([*range(29), None], dtype=kind)
    jnmf.save(tmp_path / "model", jnmf.Model(jnmf.factorize(X, RANK), jnmf.frobenius(), samples))
    pd.testing.assert_index_equal(jnmf.load(tmp_path / "model").samples, samples)


def test_format_2_opens():
    model = jnmf.load(Path(__file__).parent / "fixtures" / "format-2.jnmf")
    assert model.features.equals(FRAME.columns) and model.layer == "counts" and model.fit.converged
    expected = jnmf.kl(np.eye(*SHAPE) == 0) + jnmf.log_sparsity(0.01)
    for objective in (model.objective, expected):
        assert objective(X, model.fit.W, model.fit.H) == close(model.fit.value, rel=1e-5)


def test_a_masked_loss_of_format_1_stays_bare(tmp_path):
    path, fit, mask = tmp_path / "model.npz", jnmf.factorize(X, RANK), np.eye(*SHAPE) == 0
    jnmf.save(path, fit, jnmf.frobenius(mask))
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].tobytes()) | {"jnmf": 1}
    del header["layer"], header["parts"], header["objective"][0]["missing"]
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    expected = (mask * (X - np.matmul(fit.W, fit.H)) ** 2).sum() / 2
    assert jnmf.load(path).objective(X, fit.W, fit.H) == close(expected, rel=1e-5)


def test_format_1_still_opens():
    path = Path(__file__).parent / "fixtures" / "format-1.jnmf"
    model = jnmf.load(path, {"roughness": roughness})
    assert model.features.equals(FRAME.columns) and model.samples.equals(FRAME.index) and model.fit.converged
    expected = jnmf.kl(jnmf.weights.sparse(scipy.sparse.eye_array(*SHAPE), 0.5)) + every_penalty()
    for objective in (model.objective, expected):
        assert objective(X, model.fit.W, model.fit.H) == close(model.fit.value, rel=1e-4)
    assert model.fit.history.steps[:2].tolist() == [0, 10]
    with pytest.raises(ValueError, match=r"functions=\{'roughness'"):
        jnmf.load(path).objective(X, model.fit.W, model.fit.H)


def test_damaged_foreign_and_newer_files_get_clear_errors(tmp_path):
    path = tmp_path / "model.npz"
    jnmf.save(path, jnmf.factorize(X, RANK), jnmf.frobenius())
    good, arrays = path.read_bytes(), dict(np.load(path))
    for content in (b"", b"a,b\n1,2\n", good[:-30], good[:200] + bytes(50) + good[250:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a jnmf model, or is cut short"):
            jnmf.load(path)
    np.savez(path, W=X)
    with pytest.raises(ValueError, match="not a jnmf model"):
        jnmf.load(path)
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps({"jnmf": 4}).encode(), np.uint8)})
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        jnmf.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, fit = tmp_path / "model", jnmf.factorize(X, RANK)
    with pytest.raises(ValueError, match="does not know its objective"):
        jnmf.save(path, fit)
    path.write_text("old")

    def full_disk(file, _):
        file.write(b"half")
        raise OSError("no space")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        jnmf.save(path, fit, jnmf.frobenius())
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]


def test_float64_is_kept(tmp_path):
    with jax.enable_x64(True):
        fit = jnmf.factorize(X.astype(float), RANK)
        jnmf.save(tmp_path / "model", fit, jnmf.frobenius())
    np.testing.assert_array_equal(jnmf.load(tmp_path / "model").fit.W, np.asarray(fit.W), strict=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_of_0_2_1_still_work():
    saved = pickle.loads((Path(__file__).parent / "fixtures" / "pickles-0.2.1.pkl").read_bytes())
    data, fit, objective = saved["X"], saved["fit"], saved["objective"]
    assert objective(data, fit.W, fit.H) == pytest.approx(float(fit.value), rel=1e-5)
    assert jnmf.factorize(data, 2, objective, init=fit).value <= fit.value * (1 + 1e-5)
    np.testing.assert_allclose(saved["estimator"].transform(data), saved["W"], atol=1e-3)
    assert saved["estimator"].partial_fit(data).n_iter_ > 2
