"""Run by `test_devices.py`, in a process that has eight simulated devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jnmf
from jnmf.data import VANISHES, Sum, as_weights, bind, matrix
from jnmf.fit import read_job, run
from jnmf.workflows import batches
from jnmf.workflows.fingerprints import fingerprint
from tests.helpers import RANK, close, distance, matched, noisy, planted, ring, start, tall

pytestmark = pytest.mark.usefixtures("x64")

AUTO, EXPLICIT = Mesh(np.array(jax.devices()), ("rows",)), jax.make_mesh((8,), ("rows",))
# With 33 rows, one device has only padding and another has some.
SHAPE = (33, 20)
X = noisy(SHAPE, dtype=float)
S = scipy.sparse.csr_array(X)
OMEGA = np.random.default_rng(0).integers(0, 4, SHAPE).astype(float)


def same(fit, alone):
    assert fit.W.shape == alone.W.shape and (fit.steps, fit.status) == (alone.steps, alone.status)
    assert distance(fit.W, alone.W) < 1e-6 and distance(fit.H, alone.H) < 1e-6
    assert fit.value == close(alone.value, 1e-9)


@pytest.mark.parametrize("data", [X, S], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("given", "weights"),
    [
        (None, np.ones(SHAPE)),
        (OMEGA, OMEGA),
        ((None, OMEGA[0]), np.ones(SHAPE) * OMEGA[0]),
        (
            jnmf.weights.sparse(scipy.sparse.csr_array(OMEGA), 0.3),
            np.where(OMEGA > 0, OMEGA, np.float32(0.3)),
        ),
    ],
    ids=["none", "dense", "columns", "background"],
)
def test_padding_adds_nothing_to_any_sum(data, given, weights):
    W, H = start(SHAPE)

    def sums(X, given):
        def of(A, F, G):
            structured = A.reduce(
                F, G, Sum(lambda x, y: x * y, G, VANISHES), Sum(lambda x, y: (x - y) ** 2, None, 2)
            )
            return *A.reduce(F, G, Sum(lambda x, y: jnp.cos(x + y))), *structured, A.row_sums(jnp.cos)

        A = bind(X, given)
        return of(A, W.T, H), of(A.T, H, W.T)

    sharded = jnmf.shard(data)
    given = as_weights(given) and as_weights(given).on_devices_of(sharded.split)
    found = jax.jit(lambda *inputs: sharded.split.run(sums, None, *inputs))(sharded, given)
    for results, x, y, w, G in zip(
        found, (X, X.T), (W @ H, H.T @ W.T), (weights, weights.T), (H, W.T), strict=True
    ):
        expected = [
            (w * np.cos(x + y)).sum(1),
            G @ (w * x * y).T,
            (w * (x - y) ** 2).sum(1),
            (w * np.cos(x)).sum(1),
        ]
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, value, rtol=1e-10, atol=1e-10)


def spikes(W):
    return (W**3).sum()


def log_ratio(x, y):
    return jnp.log(x / y) ** 2


CASES = {
    "pe_nmf": (X, jnmf.pe_nmf(0.1, 0.1), {}),
    "sparse kl": (S, jnmf.kl() + jnmf.kl_sparsity(0.5, on="W"), {"init": "random"}),
    "itakura_saito": (X + 0.1, jnmf.itakura_saito(), {"max_steps": 20}),
    "weights and graph": (
        S,
        jnmf.weighted_graph(scipy.sparse.csr_array(OMEGA), ring(33), 0.1),
        {"init": "spa"},
    ),
    "custom": (X + 0.1, jnmf.loss(log_ratio) + jnmf.penalty(spikes, 0.01, on="W"), {"max_steps": 20}),
    "simplex": (X, jnmf.frobenius() + jnmf.simplex(on="W"), {"solver": jnmf.ALS(), "max_steps": 5}),
}


@pytest.mark.parametrize(
    ("case", "mesh"),
    list(zip(CASES, [AUTO, EXPLICIT, AUTO, EXPLICIT, EXPLICIT, AUTO], strict=True)),
    ids=list(CASES),
)
def test_a_fit_equals_the_one_on_one_device(case, mesh):
    data, objective, options = CASES[case]
    sharded = jnmf.shard(data, mesh)
    fit = jnmf.factorize(sharded, RANK, objective, **options)
    same(fit, jnmf.factorize(data, RANK, objective, **options))
    assert objective(sharded, fit.W, fit.H) == close(fit.value, 1e-9)


@pytest.mark.parametrize("mesh", [AUTO, jax.make_mesh((4, 2), ("rows", "other"))], ids=["auto", "explicit"])
def test_a_sharded_array_needs_no_wrapper_and_keeps_W_split(mesh):
    rows = NamedSharding(mesh, P("rows"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(X[:32], rows)
        first = jnmf.factorize(placed, RANK, tol=0, max_steps=3)
        fit = jnmf.factorize(placed, RANK, init=first)
        W = jnmf.transform(placed, fit.H)
    same(fit, jnmf.factorize(X[:32], RANK))
    assert fit.W.sharding.is_equivalent_to(rows, 2) and W.sharding.is_equivalent_to(rows, 2)
    assert fit.H.is_fully_replicated and distance(W, fit.W) < 1e-9 and "CONVERGED" in repr(fit)


def test_padded_rows_get_zero_and_change_nothing_else():
    fit, alone = jnmf.factorize(jnmf.shard(X, pad=True), RANK), jnmf.factorize(X, RANK)
    W = np.asarray(fit.W)
    assert fit.W.sharding.shard_shape(W.shape) == (5, RANK) and not W[33:].any()
    assert distance(W[:33], alone.W) < 1e-6 and distance(fit.H, alone.H) < 1e-6


@pytest.mark.parametrize(("mesh", "rows"), [(AUTO, 33), (EXPLICIT, 32)], ids=["auto", "explicit"])
def test_gradients_equal_those_on_one_device(mesh, rows):
    def head(X, beta):
        fit = jnmf.factorize(X, RANK, jnmf.pe_nmf(0.0, beta))
        return (jnp.sin(fit.W).sum() + (fit.H**3).sum()) if rows == 33 else (fit.W**2).sum()

    data = jnmf.shard(X, mesh) if rows == 33 else jax.device_put(X[:32], NamedSharding(mesh, P("rows")))
    by_X, by_beta = jax.jit(jax.grad(head, (0, 1)))(data, 0.1)
    expected = jax.grad(head, (0, 1))(X[:rows], 0.1)
    assert distance(by_X.gathered() if rows == 33 else by_X, expected[0]) < 1e-5
    assert by_beta == close(expected[1], 1e-5)


def collectives(fn, *arguments):
    text = jax.jit(fn).lower(*arguments).compile().as_text()
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|collective-broadcast|reduce-scatter"
    return sorted(re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text))


@pytest.mark.parametrize("case", ["dense", "sparse kl", "uneven", "gradient"])
def test_no_collective_grows_with_the_rows(monkeypatch, case):
    monkeypatch.setattr(matrix, "tile_cells", lambda: 1000)

    def program(rows):
        data = noisy((rows, 20), dtype=float)
        if case == "dense":  # an array under jit, with weights
            placed = jax.device_put(data, NamedSharding(AUTO, P("rows")))
            return collectives(lambda X: jnmf.factorize(X, RANK, jnmf.frobenius(X + 1)), placed)
        if case == "sparse kl":
            placed = jnmf.shard(scipy.sparse.csr_array(data[3:]), EXPLICIT, pad=True)
            return collectives(lambda X: jnmf.factorize(X, RANK, jnmf.kl(), init="random"), placed)
        if case == "uneven":
            return collectives(
                lambda X: jnmf.factorize(X, RANK, jnmf.pe_nmf(0.1, 0.1)).H, jnmf.shard(data[3:])
            )
        H = start()[1]
        return collectives(jax.grad(lambda X: (jnmf.transform(X, H) ** 2).sum()), jnmf.shard(data))

    few, many = program(800), program(8000)
    assert few and few == many


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_bad_entry_is_named_by_its_row_and_can_be_missing(form):
    data = X.copy()
    data[27, 3] = np.nan
    sharded = jnmf.shard(form(data))
    with pytest.raises(ValueError, match=r"X\[27, 3\] is NaN"):
        jnmf.factorize(sharded, RANK)
    H = start()[1]
    found, alone = (
        jnmf.transform(A, H, jnmf.frobenius(jnmf.weights.observed(A)), same_rows=True)
        for A in (sharded, form(data))
    )
    assert distance(found, alone) < 1e-9


def test_inside_a_mesh_shard_uses_it_and_sweeps_run():
    with jax.set_mesh(Mesh(np.array(jax.devices()), ("own",))):
        same(jnmf.factorize(jnmf.shard(X), RANK), jnmf.sweep(X, RANK, restarts=2).fits[0])


def test_a_traced_graph_and_traced_weights_go_with_a_sharded_array():
    objective = jnmf.weighted_graph(scipy.sparse.csr_array(OMEGA[:32]), ring(32), 0.1)
    fit = jax.jit(lambda X, objective: jnmf.factorize(X, RANK, objective))
    same(fit(jax.device_put(X[:32], NamedSharding(AUTO, P("rows"))), objective), fit(X[:32], objective))


def test_counts_are_redrawn_on_their_devices():
    found = jnmf.consensus(jnmf.shard(np.round(100 * X)), RANK, jnmf.kl(), restarts=2, resample="counts")
    assert matched(found.H, planted(SHAPE)[1]).min() > 0.95


def test_a_layer_on_a_sharded_batch_stays_data_parallel():
    layer = jnmf.nn.NMFLayer(20, RANK, key=0)

    def program(rows):
        return collectives(jax.vmap(layer), jax.device_put(X[:rows], NamedSharding(AUTO, P("rows"))))

    assert program(16) == program(32)


def test_what_cannot_be_sharded_is_refused():
    sharded = jnmf.shard(X)
    with pytest.raises(ValueError, match="cannot be sharded here"):
        jnmf.error_graph_nmf(sharded, RANK)
    with pytest.raises(ValueError, match="Only over the rows of a sharded X"):
        jnmf.factorize(X, RANK, jnmf.frobenius(sharded))
    with pytest.raises(ValueError, match="among the mesh's axes"):
        jnmf.shard(X, AUTO, "columns")
    with pytest.raises(ValueError, match="sharded differently"):
        jnmf.factorize(
            jnmf.shard(X, Mesh(np.array(jax.devices()[:2]), "rows")), RANK, jnmf.frobenius(sharded)
        )


@pytest.mark.parametrize("weights", [OMEGA, scipy.sparse.csr_array(OMEGA)], ids=["dense", "sparse"])
def test_sharded_weights_are_saved_whole(tmp_path, weights):
    fit = jnmf.factorize(X, RANK)
    jnmf.save(tmp_path / "model.jnmf", fit, jnmf.frobenius(jnmf.shard(weights), missing="ignore"))
    value = jnmf.load(tmp_path / "model.jnmf").objective(X, fit.W, fit.H)
    assert value == close((OMEGA * (X - np.asarray(fit.W) @ np.asarray(fit.H)) ** 2).sum() / 2, 1e-9)


def test_a_sweep_spreads_its_members(monkeypatch):
    used, run_batch = [], batches._run_batch
    monkeypatch.setattr(batches, "_run_batch", lambda *a: used.append((result := run_batch(*a))[1]) or result)
    betas = np.linspace(0, 0.5, 11)
    result = jnmf.sweep(X, RANK, jnmf.pe_nmf, {"alpha": [0.1], "beta": betas})
    assert {fits.W.sharding.shard_shape(fits.W.shape) for fits in used} == {(1, 33, RANK)}
    for beta, fit in zip(betas, result.fits, strict=True):
        same(fit, jnmf.factorize(X, RANK, jnmf.pe_nmf(0.1, beta)))


def test_a_sweep_of_a_function_runs_on_many_devices():
    def fit(X, rank, key, beta):
        return jnmf.factorize(X, rank, jnmf.pe_nmf(0.1, beta))

    for beta, found in zip(
        [0.1, 0.2], jnmf.sweep(X, RANK, grid={"beta": [0.1, 0.2]}, fit=fit).fits, strict=True
    ):
        same(found, fit(X, RANK, None, beta))


def test_a_sweep_takes_sharded_data():
    found, alone = (jnmf.sweep(data, [1, RANK], holdout=0.2) for data in (jnmf.shard(S), jnmf.prepare(S)))
    np.testing.assert_allclose(found.table()["heldout"], alone.table()["heldout"], rtol=1e-6)


def test_sharding_leaves_a_fingerprint_as_it_is():
    assert fingerprint(jnmf.shard(tall())) == fingerprint(tall())


def test_W_stays_split_between_programs():
    seen = []
    run(read_job(jnmf.shard(X[:32]), RANK, jnmf.kl()), seen.append)
    arrays = [a for state in seen for a in jax.tree.leaves(state) if np.shape(a) == (RANK, 32)]
    assert {a.sharding.shard_shape(a.shape) for a in arrays} == {(RANK, 4)}
