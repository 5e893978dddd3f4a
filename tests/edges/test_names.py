"""Arguments that carry names are aligned by them, and every kind of table works wherever `X` does."""

import pickle
from types import SimpleNamespace

import anndata
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import jnmf
from tests.helpers import RANK, SHAPE, distance, noisy, ring, start

SAMPLES, FEATURES = pd.Index([f"s{i}" for i in range(30)]), pd.Index([f"f{j}" for j in range(20)])
RNG = np.random.default_rng(0)
X = pd.DataFrame(noisy() + np.float32(0.05), SAMPLES, FEATURES)
ARGUMENTS = {
    "weights": pd.DataFrame(RNG.uniform(0.2, 3, SHAPE) * (RNG.random(SHAPE) > 0.1), SAMPLES, FEATURES),
    "u": pd.DataFrame(RNG.uniform(0.2, 3, SHAPE), SAMPLES, FEATURES),
    "per_sample": pd.Series(RNG.uniform(0.1, 2, 30), SAMPLES),
    "per_feature": pd.Series(RNG.uniform(0.1, 2, 20), FEATURES),
    "classes": pd.Series(RNG.integers(3, size=30), SAMPLES),
    "W": pd.DataFrame(start()[0], SAMPLES, list("abc")),
    "H": pd.DataFrame(start()[1], list("abc"), FEATURES),
    "samples": pd.DataFrame(ring(30).toarray(), SAMPLES, SAMPLES),
    "features": pd.DataFrame(ring(20).toarray(), FEATURES, FEATURES),
    "X": X,
}
FEW = {"tol": 0, "max_steps": 5}


def product(fit):
    return np.asarray(fit.W) @ np.asarray(fit.H)


def weighted(a):
    return jnmf.frobenius(a["weights"])


def penalised(a):
    graphs = jnmf.graph(a["samples"], 0.5, "W") + jnmf.graph(a["features"], 0.5, "H")
    strengths = jnmf.l1(a["per_feature"], "H") + jnmf.l2(a["per_sample"].to_frame(), "W")
    return jnmf.frobenius((a["per_sample"], a["per_feature"])) + graphs + strengths


def model(a):
    return jnmf.Model.from_data(X, RANK, jnmf.frobenius((None, a["per_feature"])), **FEW)


def sparse_frame(frame):
    return frame.astype(pd.SparseDtype(float, 0))


def held_out(a):
    train, test = jnmf.weights.holdout(X, 0.2, weights=a["weights"])
    fit = jnmf.Model.from_data(a["X"], RANK, jnmf.frobenius(train), init=(a["W"], a["H"]), tol=0, max_steps=0)
    return jnmf.weights.heldout_error(a["X"], fit, test)


def weights_as_fitted(weights):
    return jnmf.frobenius(weights)(X, *start())


def graph_as_fitted(adjacency):
    return jnmf.graph(adjacency, 1.0, "W")(X, *start())


def residual_picture(a):
    figure = jnmf.plot.error_map(X, SimpleNamespace(W=a["W"], H=a["H"]))
    plt.close(figure)
    return figure.axes[0].images[0].get_array()


def blocks(a):
    return [X[:15], a["X"].loc[SAMPLES[15:]]]


# Each takes the arguments, in some order of their rows and columns, and gives a result in the order of X.
CALLS = {
    "weights": lambda a: product(jnmf.factorize(X, RANK, weighted(a), **FEW)),
    "sparse weights": lambda a: weights_as_fitted(sparse_frame(a["weights"])),
    "graphs and strengths": lambda a: product(jnmf.factorize(X, RANK, penalised(a), **FEW)),
    "init": lambda a: product(jnmf.factorize(X, RANK, init=(a["W"], a["H"].loc[list("abc")]), **FEW)),
    "fixed": lambda a: product(jnmf.factorize(X, RANK, fixed=a["H"].loc[["a"]], **FEW)),
    "fixed pair": lambda a: product(jnmf.factorize(X, RANK, fixed=(a["W"][["a"]], a["H"].loc[["a"]]), **FEW)),
    "transform": lambda a: jnmf.transform(X, a["H"].loc[list("abc")], weighted(a), same_rows=True),
    "objective": lambda a: penalised(a)(a["X"], a["W"], a["H"]),
    "hold-out": held_out,
    "sweep": lambda a: jnmf.sweep(X, RANK, weighted(a), holdout=0.2, **FEW).table().heldout,
    "sweep of a grid": lambda a: (
        jnmf.sweep(
            X, RANK, lambda s: s * jnmf.l1(a["per_feature"], "H") + weighted(a), {"s": [0.1, 1.0]}, **FEW
        )
        .table()
        .objective
    ),
    "sweep of a function": lambda a: (
        jnmf.sweep(
            X,
            RANK,
            fit=lambda X, rank, key, weights: jnmf.factorize(X, rank, jnmf.frobenius(weights), **FEW),
            weights=a["weights"],
        ).best.value
    ),
    "select_rank": lambda a: jnmf.select_rank(X, [RANK], weighted(a), restarts=2, **FEW).table().heldout,
    "consensus": lambda a: jnmf.consensus(X, RANK, weighted(a), restarts=2, fixed=a["H"].loc[["a"]], **FEW).H,
    "stream": lambda a: (
        jnmf.factorize_stream(
            blocks(a), RANK, init=a["H"].loc[list("abc")], fixed=a["H"].loc[["a"]], tol=0, max_passes=1
        ).H
    ),
    "error_graph_nmf": lambda a: product(
        jnmf.error_graph_nmf(
            X,
            RANK,
            weights=a["u"],
            neighbours=a["samples"],
            feature_neighbours=a["features"],
            rounds=1,
            **FEW,
        )
    ),
    "Model.from_data": lambda a: product(jnmf.Model.from_data(X, RANK, weighted(a), **FEW)),
    "Model.transform": lambda a: model(a).transform(a["X"]).loc[SAMPLES],
    "its weights": lambda a: model(a).transform(a["X"], weighted(a), same_rows=True).loc[SAMPLES],
    "its bare weights": lambda a: (
        model(a)
        .transform(
            a["X"], jnmf.frobenius(a["u"].loc[a["X"].index, a["X"].columns].to_numpy()), same_rows=True
        )
        .loc[SAMPLES]
    ),
    "factorize_anndata": lambda a: product(
        jnmf.factorize_anndata(anndata.AnnData(X), RANK, weighted(a), **FEW)
    ),
    "NMF": lambda a: jnmf.NMF(RANK, objective=weighted(a), tol=0, max_iter=5).fit_transform(X),
    "uncertainty": lambda a: weights_as_fitted(jnmf.weights.uncertainty(a["u"])),
    "observed": lambda a: weights_as_fitted(jnmf.weights.observed(a["u"].where(a["u"] > 0.5))),
    "variance": lambda a: weights_as_fitted(jnmf.weights.variance(a["X"])),
    "tfidf": lambda a: weights_as_fitted(jnmf.weights.tfidf(sparse_frame(a["weights"]))),
    "inverse_density": lambda a: weights_as_fitted(jnmf.weights.inverse_density(a["X"], 5)),
    "information_gain": lambda a: weights_as_fitted(
        jnmf.weights.information_gain(a["weights"], a["classes"])
    ),
    "neighbourhood": lambda a: weights_as_fitted(jnmf.weights.neighbourhood(a["X"], a["samples"])),
    "from_errors": lambda a: weights_as_fitted(jnmf.weights.from_errors(a["u"], adjacency=a["samples"])),
    "knn": lambda a: graph_as_fitted(jnmf.graphs.knn(a["u"], 3)),
    "radius": lambda a: graph_as_fitted(jnmf.graphs.radius(a["u"], 4.5)),
    "error_graph": lambda a: graph_as_fitted(jnmf.graphs.error_graph(a["u"], a["samples"])),
    "error_map": residual_picture,
}


def shuffled(seed):
    rng = np.random.default_rng(seed)
    return {name: a.iloc[tuple(rng.permutation(size) for size in a.shape)] for name, a in ARGUMENTS.items()}


@pytest.mark.parametrize("call", CALLS)
def test_shuffling_labelled_arguments_changes_nothing(call):
    expected = CALLS[call](ARGUMENTS)
    for seed in range(2):
        assert distance(CALLS[call](shuffled(seed)), expected) < 1e-4


def test_tune_aligns_its_arguments():
    def errors(a):
        def make(strength):
            return weighted(a) + jnmf.l2(strength, "W")

        tuned = jnmf.tune(X, RANK, make, {"strength": 0.1}, steps=1, init=(a["W"], a["H"]))
        assert tuned.params["strength"] == pytest.approx(0.1)  # the only value whose error is known
        return tuned.errors

    assert distance(errors(shuffled(0)), errors(ARGUMENTS)) < 1e-4


def test_aligned_weights_are_those_of_the_formula():
    a = shuffled(0)
    expected = (a["u"] * (X - a["W"] @ a["H"]) ** 2).sum().sum() / 2  # pandas aligns these itself
    assert jnmf.frobenius(a["u"])(X, a["W"], a["H"]) == pytest.approx(expected, rel=1e-5)


def test_aligned_sparse_weights_keep_their_background():
    weights = ARGUMENTS["weights"].where(ARGUMENTS["weights"] > 2, 0)
    listed = jnmf.weights.sparse(sparse_frame(weights.iloc[::-1, ::-1]), 0.3)
    expected = (weights.where(weights > 0, 0.3) * (X - np.matmul(*start())) ** 2).sum().sum() / 2
    assert weights_as_fitted(listed) == pytest.approx(expected, rel=1e-5)


def test_absent_and_repeated_names_are_listed():
    u, H = ARGUMENTS["u"], ARGUMENTS["H"]
    with pytest.raises(jnmf.NameMatchError, match=r"rows of the weights.*2 are absent: 's3', 's4'") as caught:
        jnmf.factorize(X, RANK, jnmf.frobenius(u.drop(["s3", "s4"])))
    assert list(caught.value.names) == ["s3", "s4"] and isinstance(caught.value, ValueError)
    with pytest.raises(jnmf.NameMatchError, match="1 appear more than once: 'f0'"):
        jnmf.transform(X, pd.concat([H, H[["f0"]]], axis=1))
    with pytest.raises(jnmf.NameMatchError, match=r"columns of fixed's H.*1 are absent: 'f19'"):
        jnmf.consensus(X, RANK, fixed=H.rename(columns={"f19": "other"}))


def test_bare_arrays_and_tables_without_names_go_by_position():
    u = ARGUMENTS["u"].to_numpy()
    expected = jnmf.frobenius(u[::-1])(X.to_numpy(), *start())
    for weights in (u[::-1], pd.DataFrame(u[::-1])):
        assert jnmf.frobenius(weights)(X, *start()) == expected
    numbered = pd.DataFrame(X.to_numpy())
    assert jnmf.frobenius(pd.DataFrame(u[::-1]).iloc[::-1])(numbered, *start()) == expected


def test_a_saved_model_keeps_its_weights_with_its_names(tmp_path):
    fitted = model(shuffled(0))
    jnmf.save(tmp_path / "model", fitted)
    loaded, a = jnmf.load(tmp_path / "model"), shuffled(1)
    assert loaded.objective(a["X"], loaded.W, loaded.H) == pytest.approx(float(fitted.fit.value), rel=1e-5)


def backed(folder, matrix):
    anndata.AnnData(matrix, pd.DataFrame(index=SAMPLES), pd.DataFrame(index=FEATURES)).write_h5ad(
        folder / "x.h5ad"
    )
    return anndata.read_h5ad(folder / "x.h5ad", backed="r")


def from_file(folder):
    X.to_csv(folder / "x.csv")
    return jnmf.io.read(folder / "x.csv")


KINDS = {
    "polars": lambda _: pl.from_pandas(X.reset_index()),
    "arrow": lambda _: pa.Table.from_pandas(X.reset_index()),
    "anndata": lambda _: anndata.AnnData(X),
    "backed": lambda folder: backed(folder, X.to_numpy()),
    "backed sparse": lambda folder: backed(folder, scipy.sparse.csr_matrix(X)),
    "read": from_file,
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_works_wherever_x_does(kind, tmp_path):
    a, table = shuffled(0), KINDS[kind](tmp_path)
    for call in [
        lambda X: product(jnmf.factorize(X, RANK, weighted(a), **FEW)),
        lambda X: jnmf.transform(X, a["H"]),
        lambda X: jnmf.Model.from_data(X, RANK, **FEW).H.loc[:, FEATURES],
        lambda X: model(a).transform(X).loc[SAMPLES],
        lambda X: jnmf.consensus(X, RANK, weighted(a), restarts=2, fixed=a["H"].loc[["a"]], **FEW).H,
        lambda X: jnmf.select_rank(X, [RANK], weighted(a), restarts=2, **FEW).table().heldout,
        lambda X: jnmf.factorize_stream(X, RANK, init=a["H"], tol=0, max_passes=1).H,
        lambda X: jnmf.NMF(RANK, tol=0, max_iter=5).fit(X).transform(X),
        lambda X: graph_as_fitted(jnmf.graphs.knn(X, 3)),
        lambda X: jnmf.factorize(jnmf.prepare(X), RANK, **FEW).value,
    ]:
        assert distance(call(table), call(X)) < 1e-3
    if kind.startswith("backed"):
        jnmf.factorize_anndata(table, RANK, **FEW)
        assert distance(table.obsm["X_nmf"], jnmf.factorize(X, RANK, **FEW).W) < 1e-4
        table.file.close()


def test_dates_are_labels_or_an_error_but_never_numbers():
    dated = X.reset_index(drop=True).assign(day=pd.date_range("2024-01-01", periods=30))
    fitted = jnmf.Model.from_data(
        pl.from_pandas(dated).with_columns(pl.col("day").cast(pl.Date)), RANK, **FEW
    )
    assert fitted.features.equals(FEATURES) and str(fitted.samples[1]) == "2024-01-02"
    with pytest.raises(ValueError, match="column of dates"):
        jnmf.factorize(dated, RANK)


def test_a_mask_hides_what_is_under_it():
    hidden = ARGUMENTS["weights"].to_numpy() == 0
    masked, objective = np.ma.masked_array(np.where(hidden, 1e6, X), hidden), jnmf.frobenius(~hidden)
    expected = product(jnmf.factorize(X.to_numpy(), RANK, objective, **FEW))
    estimator = jnmf.NMF(RANK, tol=0, max_iter=5)
    assert distance(estimator.inverse_transform(estimator.fit_transform(masked)), expected) < 1e-3
    for fit in [
        jnmf.factorize(masked, RANK, **FEW),
        jnmf.Model.from_data(masked, RANK, **FEW),
        jnmf.sweep(masked, RANK, **FEW).best,
    ]:
        assert distance(product(fit), expected) < 1e-3
    H = start()[1]
    assert distance(jnmf.transform(masked, H), jnmf.transform(X, H, objective, same_rows=True)) < 1e-4


@pytest.mark.parametrize("values", [[True, np.nan], ["True", "False"], [1, 2]])
def test_a_gene_mask_must_be_true_or_false(values):
    adata = anndata.AnnData(X)
    adata.var["chosen"] = values * 10
    with pytest.raises(ValueError, match="only True and False"):
        jnmf.factorize_anndata(adata, RANK, mask_var="chosen")


def test_a_model_transforms_the_layer_that_it_was_fitted_to(tmp_path):
    adata = anndata.AnnData(np.log1p(X), layers={"counts": X.to_numpy()})
    jnmf.save(tmp_path / "model", jnmf.factorize_anndata(adata, RANK, layer="counts"))
    fitted = jnmf.load(tmp_path / "model")
    assert distance(fitted.transform(adata), fitted.W) < 1e-3
    assert distance(fitted.transform(adata, layer="X"), fitted.transform(np.log1p(X))) < 1e-6
    with pytest.raises(ValueError, match="no layer 'counts'"):
        fitted.transform(anndata.AnnData(X))


def test_a_labelled_objective_can_be_pickled_and_can_cross_jit():
    objective = pickle.loads(pickle.dumps(penalised(shuffled(0))))
    value = jax.jit(lambda objective: objective(X, *start()))(objective)
    assert value == pytest.approx(float(penalised(ARGUMENTS)(X, *start())), rel=1e-5)


def test_breast_tumours_get_their_known_signatures(data_folder):
    folder = data_folder / "files" / "mutations"
    counts = pd.read_csv(folder / "pcawg_breast_sbs.csv", index_col=0).T
    catalogue = pd.read_csv(folder / "COSMIC_v3.4_SBS_GRCh37.txt", sep="\t", index_col=0).T
    amounts = np.asarray(jnmf.transform(counts, catalogue, jnmf.kl())).sum(axis=0)
    assert set(catalogue.index[np.argsort(-amounts)[:2]]) == {"SBS2", "SBS13"}
