"""A model in the units of its data, and how it prepares new data."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.optimize import nnls

import jnmf
from jnmf.labelled import prepare_input
from tests.helpers import RANK, distance, noisy, planted

X = noisy()
GENES = pd.Index([f"g{j}" for j in range(20)])
FRAME = pd.DataFrame(X, [f"s{i}" for i in range(30)], GENES)
# FRAME, and ten more columns that are left out.
WIDE = FRAME.join(pd.DataFrame(1.0, FRAME.index, [f"other{j}" for j in range(10)])).iloc[:, ::-1]
MASK = WIDE.columns.isin(GENES)
STORAGES = [np.asarray, scipy.sparse.csr_array]


def table(frame, storage=np.asarray):
    return jnmf.io.Table(storage(frame.to_numpy()), frame.index, frame.columns)


@pytest.fixture(scope="module")
def model():
    return jnmf.Model.from_data(FRAME, RANK)


@pytest.fixture(scope="module")
def scaled():
    return jnmf.Model.from_data(WIDE, RANK, mask_var=MASK, unit_variance=True)


def test_amounts_are_in_the_units_of_the_data(scaled):
    prediction = scaled.W @ scaled.H * FRAME.std()
    assert distance((scaled.amounts() @ scaled.profiles())[GENES], prediction[GENES]) < 1e-5
    np.testing.assert_allclose(scaled.amounts().sum(axis=1), prediction.sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(
        scaled.proportions(), scaled.amounts().div(prediction.sum(axis=1), axis=0), 1e-5
    )
    np.testing.assert_allclose(scaled.profiles().sum(axis=1), 1)
    pd.testing.assert_frame_equal(scaled.amounts(scaled.W.iloc[:4, ::-1]), scaled.amounts().iloc[:4])
    with pytest.raises(ValueError, match="each of 3 components"):
        scaled.amounts(np.ones((2, 4)))


def test_empty_samples_and_dead_components_have_zero_shares(model):
    W, H = np.array(model.fit.W), np.array(model.fit.H)
    W[0], H[1] = 0, 0
    emptied = replace(model, fit=model.fit.but(W=W, H=H), names=["a", "b", "c"])
    assert not emptied.proportions().iloc[0].any() and not emptied.profiles().loc["b"].any()
    assert set(emptied.top_features(2).component) == {"a", "c"}
    with pytest.raises(ValueError, match="same name: 'a'"):
        replace(model, names=["a", "b", "a"])


def test_top_features_are_neither_the_abundant_nor_the_faint(model):
    H = np.ones((RANK, 20))
    H[:, 0] = 60, 50, 40  # abundant in all
    H[:, 1] = 1e-3, 0, 0  # only in one, but hardly there
    H[[0, 1, 2], [2, 3, 4]] = 12
    top = replace(model, fit=model.fit.but(H=H)).top_features(3)
    assert top[top["rank"] == 1].feature.tolist() == ["g2", "g3", "g4"] and len(top) == 9
    p = H[:, 2] / H.sum(axis=1)
    assert top.score[0] == pytest.approx(np.log2((p[0] + 0.05) / (p[1:].mean() + 0.05)))
    assert top.share[0] == pytest.approx(p[0])


def test_top_features_do_not_depend_on_units_if_there_are_uncertainties(model):
    units = 10.0 ** np.linspace(-4, 2, 20)
    other = replace(
        model, fit=model.fit.but(H=model.fit.H * units), objective=jnmf.frobenius(np.ones_like(X) / units**2)
    )
    assert other.top_features(4).feature.equals(model.top_features(4).feature)


@pytest.mark.parametrize("storage", [*STORAGES, scipy.sparse.coo_matrix])
def test_unit_variance_is_that_of_the_known_cells(storage):
    frame = FRAME.astype(float).assign(g0=0.1, g1=0.0)
    frame.iloc[::4, 2:9] = np.nan
    given = table(frame, storage)
    prepared = prepare_input(given, jnmf.frobenius(), unit_variance=True).table.X
    assert scipy.sparse.issparse(prepared) == (storage is not np.asarray)
    expected = frame / frame.std().where(frame.std() > 1e-9, 1)
    np.testing.assert_allclose(scipy.sparse.csr_array(prepared).toarray(), expected, rtol=1e-5)
    np.testing.assert_array_equal(scipy.sparse.csr_array(given.X).toarray(), frame)


@pytest.mark.parametrize("storage", STORAGES)
def test_variable_genes_vary_beyond_depth_and_poisson_noise(storage):
    rng = np.random.default_rng(0)
    rates = np.tile(np.geomspace(0.3, 30, 60), (400, 1))
    markers = np.arange(2, 30, 4)
    rates[:100, markers] *= 5
    counts = rng.poisson(rates * rng.uniform(0.2, 3, (400, 1))).astype(np.uint16)
    counts[:, 0] = 300 * (np.arange(400) == 7)  # seen in one cell

    def chosen(count, **options):
        return prepare_input(storage(counts), jnmf.kl(), variable_genes=count, **options).table.features

    assert chosen(7).tolist() == markers.tolist() and len(chosen(100)) == 60
    assert chosen(5, mask_var=np.arange(60) > 6).tolist() == markers[2:].tolist()
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    dispersion = ((counts - expected) ** 2).sum(axis=0) / expected.sum(axis=0)
    assert set(chosen(25)) == set(1 + np.argsort(-dispersion[1:])[:25])


def test_a_huge_sparse_matrix_is_prepared_as_it_is():
    rng = np.random.default_rng(0)
    huge = scipy.sparse.coo_array(
        (rng.integers(1, 9, 5000), rng.integers(0, 200_000, (2, 5000))), (200_000,) * 2
    )
    prepared = prepare_input(huge, jnmf.frobenius(), variable_genes=100_000, unit_variance=True).table.X
    assert prepared.shape == (200_000, 100_000) and 0 < prepared.nnz <= 5000
    means, squares = prepared.mean(axis=0), (prepared * prepared).mean(axis=0)
    np.testing.assert_allclose((squares - means**2)[means > 0], 1, rtol=1e-4)
    assert np.count_nonzero(means) == len(np.unique(huge.col))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "counts"}, "needs an AnnData"),
        ({"mask_var": "highly_variable"}, "only for an AnnData"),
        ({"mask_var": np.zeros(20, bool)}, "chooses no gene"),
        ({"variable_genes": True}, "must be an integer"),
        ({"variable_genes": 5}, "needs counts"),
    ],
)
def test_a_bad_preparation_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jnmf.Model.from_data(FRAME - 1, RANK, **options)


def test_new_data_gets_the_training_scales(scaled):
    new = 3 * WIDE.iloc[::-1]
    expected = np.array([nnls(scaled.H[GENES].T, row)[0] for row in (new[GENES] / FRAME.std()).to_numpy()])
    for data in (
        new,
        new[GENES],
        table(new, scipy.sparse.csr_array),
        new.to_numpy(),
        new.to_numpy()[:, MASK],
    ):
        assert distance(scaled.transform(data), expected) < 1e-3
    assert distance(scaled.prepared(new).X, (new / FRAME.std())[scaled.features]) < 1e-6
    with pytest.raises(ValueError, match="20 features, but the data has 25"):
        scaled.transform(new.to_numpy()[:, :25])


def test_bare_weights_follow_the_chosen_features():
    weights = np.random.default_rng(0).uniform(0.1, 1, WIDE.shape)
    fitted = jnmf.Model.from_data(WIDE.to_numpy(), RANK, jnmf.frobenius(weights), mask_var=MASK)
    misfit = (weights[:, MASK] * (WIDE.to_numpy()[:, MASK] - fitted.fit.W @ fitted.fit.H) ** 2).sum() / 2
    assert fitted.fit.loss == pytest.approx(misfit, rel=1e-4) and fitted.features.tolist() == [*range(10, 30)]


def test_repeated_names_do_for_data_that_is_laid_out_like_the_input(scaled):
    twice = WIDE.rename(columns={"other0": "g0"})
    assert distance(scaled.transform(twice), scaled.W) < 1e-3
    with pytest.raises(jnmf.NameMatchError, match="more than once: 'g0'"):
        scaled.transform(twice.iloc[:, 1:])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("loss", [jnmf.frobenius, jnmf.kl])
def test_absent_features_are_missing_as_nan_is(model, storage, loss):
    with pytest.warns(jnmf.AbsentFeaturesWarning, match="2 of the model's 20 features") as caught:
        W = model.transform(table(FRAME.drop(columns=["g3", "g8"]).iloc[:, ::-1], storage), loss())
    assert list(caught[0].message.names) == ["g3", "g8"]
    assert distance(W, model.transform(FRAME.assign(g3=np.nan, g8=np.nan), loss())) < 1e-3


def test_absent_features_leave_exact_data_its_coefficients(model):
    with pytest.warns(jnmf.AbsentFeaturesWarning):
        assert distance(model.transform((model.W @ model.H).iloc[:, 4:]), model.W) < 1e-2
    prepared = model.prepared(FRAME.iloc[:, 4:])
    assert np.isnan(prepared.X[:, :4]).all() and "count as missing" in prepared.notes[-1]


def test_the_weights_of_new_data_may_lack_the_same_features(model):
    weights = 1 / (1 + FRAME)
    expected = model.transform(FRAME.assign(g0=np.nan), jnmf.frobenius(weights), same_rows=True)
    for given in (weights, weights.iloc[::-1, :0:-1], weights.to_numpy()[:, 1:]):
        with pytest.warns(jnmf.AbsentFeaturesWarning):
            W = model.transform(FRAME.iloc[:, 1:], jnmf.frobenius(given), same_rows=True)
        assert distance(W, expected) < 1e-3
    with pytest.warns(jnmf.AbsentFeaturesWarning), pytest.raises(ValueError, match="same_rows=True"):
        model.transform(FRAME.iloc[:, 1:], jnmf.frobenius(weights))


def test_too_many_absent_features_are_an_error(model):
    with pytest.raises(jnmf.NameMatchError, match=r"6 are absent.*30.0% .* max_absent allows 25%") as caught:
        model.transform(FRAME.iloc[:, 6:])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert model.prepared(FRAME.iloc[:, 6:], max_absent=0.3).X.shape == X.shape
    with pytest.raises(ValueError, match="max_absent must be a share"):
        model.transform(FRAME, max_absent=10)


def test_consensus_and_select_rank_give_models_of_an_anndata():
    adata = anndata.AnnData(
        WIDE.astype(np.float32) - 5, layers={"counts": scipy.sparse.csr_matrix(WIDE, dtype=np.float32)}
    )
    adata.var["chosen"] = MASK
    options = {"layer": "counts", "mask_var": "chosen", "unit_variance": True, "restarts": 3}
    agreed, choice = jnmf.consensus(adata, RANK, **options), jnmf.select_rank(adata, [RANK], **options)
    for found in (agreed.model, pickle.loads(pickle.dumps(choice)).model):
        assert found.samples.equals(WIDE.index) and set(found.features) == set(GENES)
        assert distance(found.transform(adata), found.W) < 1e-3
    np.testing.assert_array_equal(agreed.model.H, agreed.H)
    np.testing.assert_array_equal(
        agreed.table().set_index("component").stability[agreed.model.components], agreed.stability
    )
    with pytest.raises(ValueError, match="unit_variance would have rescaled"):
        jnmf.consensus(FRAME, RANK, jnmf.kl(), resample="counts", unit_variance=True)


def test_a_consensus_treats_nan_as_missing():
    exact = np.matmul(*planted())
    found = jnmf.consensus(np.where(np.eye(30, 20), np.nan, exact), RANK, restarts=3).model
    assert distance(found.W @ found.H, exact) < 0.02 and found.objective.loss.weights is None


def with_every_part(model):
    quality = pd.DataFrame(
        {
            "cosine": np.linspace(0, 1, 30, dtype=np.float32),
            "count": range(30),
            "solved": True,
            "note": "=1+1",
        },
        model.samples,
    )
    parts = {"names": ["SBS1", "=2", "é"], "quality": quality, "fixed": model.fit.H[:1], "sparsity": 6.0}
    return replace(model, layer="counts", **parts)


def assert_same_parts(found, expected):
    pd.testing.assert_frame_equal(found.quality, expected.quality)
    pd.testing.assert_index_equal(found.components, expected.components)
    np.testing.assert_array_equal(found.preparation.chosen, MASK)
    np.testing.assert_allclose(found.preparation.scales, FRAME.std()[::-1], rtol=1e-5)
    np.testing.assert_array_equal(found.fixed[1], np.vstack([found.fit.H[:1], np.full((2, 20), np.nan)]))
    assert (found.fixed[0], found.sparsity, found.layer) == (None, 6.0, "counts")


def test_every_part_is_saved(scaled, tmp_path):
    jnmf.save(tmp_path / "model", with_every_part(scaled))
    assert_same_parts(jnmf.load(tmp_path / "model"), with_every_part(scaled))


def test_format_3_opens(scaled):
    found = jnmf.load(Path(__file__).parent / "fixtures" / "format-3.jnmf")
    assert_same_parts(found, with_every_part(scaled))
    assert distance(replace(found, sparsity=None).transform(WIDE), found.W) < 1e-3


def test_a_part_of_a_later_version_is_not_dropped(model, tmp_path):
    jnmf.save(path := tmp_path / "model.npz", model)
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].tobytes()) | {"parts": {"whitening": 1}}
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(jnmf.io.ReadError, match=r"'whitening'.*Upgrade"):
        jnmf.load(path)


MARKERS = {
    "B cell": {"CD79A"},
    "NK cell": {"GNLY"},
    "CD14+": {"S100A8"},
    "T cell": {"CD3D", "CD3E"},
    "CD34+": {"SPINK2", "PRSS57", "CYTL1", "CRHBP"},
}


@pytest.fixture(scope="module")
def blood(real):
    data = real("pbmc_facs")
    genes = anndata.utils.make_index_unique(pd.Index(data["feature_names"]))
    adata = anndata.AnnData(data["X"], var=pd.DataFrame(index=genes))
    adata.obs["type"] = data["label_names"][data["labels"]]
    return adata


def assert_marked(model, types):
    """By the component that each sorted type has most of."""
    top = model.top_features(10).groupby("component").feature.agg(set)
    for kind, component in model.proportions().groupby(types).mean().idxmax(axis=1).items():
        assert top[component] & MARKERS[kind]
        assert not any(gene.startswith(("RPL", "RPS")) for gene in top[component])


def test_markers_lead_the_components_of_raw_counts(blood, optimised):
    fitted = jnmf.Model.from_data(blood, 6, jnmf.kl())
    assert_marked(fitted, blood.obs["type"])
    assert sum(gene.startswith(("RPL", "RPS")) for gene in fitted.H.idxmax(axis=1)) >= 1


def test_consensus_programs_are_projected_on_cells_that_lack_genes(blood):
    rng = np.random.default_rng(0)
    held = rng.random(blood.n_obs) < 0.2
    model = jnmf.consensus(blood[~held], 6, variable_genes=2000, unit_variance=True).model
    with pytest.warns(jnmf.AbsentFeaturesWarning):
        usage = model.proportions(model.transform(blood[held, rng.random(blood.n_vars) > 0.1]))
    assert_marked(model, blood.obs["type"])
    whole = model.proportions(model.transform(blood[held]))
    assert usage.corrwith(whole).min() > 0.98
    type_of = pd.crosstab(model.proportions().idxmax(axis=1), blood.obs["type"]).idxmax(axis=1)
    assert (usage.idxmax(axis=1).map(type_of) == blood.obs["type"][held]).mean() > 0.9
