import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jnmf
from jnmf import programs
from jnmf.fit import loop
from jnmf.workflows import batches, checkpoints, fingerprints, members
from tests.helpers import RANK, close, distance, noisy

X = noisy(dtype=float)
GRID = {"alpha": [0.0, 0.5], "beta": np.array([0.01, 0.2])}


@pytest.fixture(params=["threads", "fused", "batches"])
def engine(request, monkeypatch):
    """Accelerators run vmapped batches. Small ones with early pauses make members regroup."""
    if request.param == "fused":
        monkeypatch.setattr(members, "CHECKS_TO_FUSE", 0)
        monkeypatch.setattr(loop, "FUSED_PACE", 1)
    if request.param == "batches":
        for module in (batches, members):
            monkeypatch.setattr(module, "fits_per_device", lambda: 4)
        monkeypatch.setattr(batches, "FIRST_PAUSE", 10)


def solo(rank, objective, start):
    key = jax.random.fold_in(jax.random.key(0), start)
    return jnmf.factorize(X, rank, objective, init="random" if start else "auto", key=key)


def test_each_member_equals_its_solo_fit_and_new_values_do_not_compile(x64, engine, compilations):
    result = jnmf.sweep(X, [2, 3], jnmf.pe_nmf, GRID, restarts=2)
    compilations.clear()
    jnmf.sweep(
        2 * X, [3, 1], jnmf.pe_nmf, {"alpha": [0.1, 0.3], "beta": [1, 2]}, restarts=2, key=jax.random.key(0)
    )
    assert not compilations
    table = result.table()
    assert list(table) == [
        "alpha",
        "beta",
        "rank",
        "start",
        "objective",
        "loss",
        "heldout",
        "steps",
        "status",
    ]
    assert len(table.drop_duplicates(["alpha", "beta", "rank", "start"])) == 16
    for row, fit in zip(table.itertuples(), result.fits, strict=True):
        alone = solo(row.rank, jnmf.pe_nmf(row.alpha, row.beta), row.start)
        assert distance(fit.W, alone.W) < 1e-6 and distance(fit.H, alone.H) < 1e-6
        assert (row.steps, row.status, row.objective) == (
            alone.steps,
            "CONVERGED",
            close(alone.value, rel=1e-8),
        )
    assert result.fits[0].history.values[0] != result.fits[1].history.values[0]
    with pytest.raises(ValueError, match=r"holdout=0\.1, or score="):
        _ = result.best


@pytest.mark.parametrize("storage", [np.asarray, lambda X: jnmf.prepare(scipy.sparse.csr_array(X))])
def test_best_goes_by_heldout_error_and_is_refitted(storage):
    def make(s):
        return jnmf.frobenius() + jnmf.l1(s, "W")

    data = storage(X)
    result = jnmf.sweep(data, [1, 3], make, {"s": [0.001, 0.8, 1e4]}, holdout=0.1)
    table = result.table()
    assert result.best_params == {"s": 0.001, "rank": 3}
    assert table.status[table.s == 1e4].eq("COLLAPSED").all()
    test = jnmf.weights.holdout(data, 0.1)[1]
    assert table.heldout[1] == close(jnmf.weights.heldout_error(data, result.fits[1], test), rel=1e-6)
    assert result.best.value == close(jnmf.factorize(X, 3, make(0.001)).value, rel=1e-3)


def test_a_score_decides_but_never_for_a_failed_member():
    result = jnmf.sweep(
        X,
        3,
        lambda s: jnmf.frobenius() + jnmf.l1(s, "W"),
        {"s": [0.0, 0.5, 1e4]},
        score=lambda fit: -fit.W.sum(),
    )
    assert result.table().score.idxmax() == 2 and result.best_params["s"] == 0.5
    np.testing.assert_allclose(result.table().score, [-fit.W.sum() for fit in result.fits])


def test_among_restarts_the_objective_decides():
    result = jnmf.sweep(X, 3, restarts=4, max_steps=2)
    assert result.best.value == result.table().objective.min() < result.table().objective.max()


@pytest.mark.parametrize(
    ("data", "objective", "options"),
    [
        (X * np.where(np.arange(20) == 7, 300, 1), jnmf.frobenius(), {}),
        (X, jnmf.frobenius(X < 1) + jnmf.log_sparsity(0.01), {}),
        (jnmf.prepare(scipy.sparse.csr_array(X)), jnmf.kl(), {"tol": 0, "max_steps": 25}),
    ],
    ids=["uneven", "missing cells and traps", "sparse counts"],
)
def test_many_small_fits_make_their_checks_within_one_program(x64, monkeypatch, data, objective, options):
    with monkeypatch.context() as patch:
        patch.setattr(members, "CHECKS_TO_FUSE", 10)
        for name in ("check", "step"):
            patch.setattr(loop, name, only_traced(getattr(loop, name)))
        fits = jnmf.sweep(data, RANK, objective, restarts=3, init="random", **options).fits
    for start, fit in enumerate(fits):
        key = jax.random.fold_in(jax.random.key(0), start)
        alone = jnmf.factorize(data, RANK, objective, init="random", key=key, **options)
        assert (fit.steps, fit.status) == (alone.steps, alone.status)
        assert distance(fit.W, alone.W) < 1e-6 and distance(fit.history.values, alone.history.values) < 1e-8


def only_traced(fn):
    def call(*arguments):
        assert programs.is_tracing()
        return fn(*arguments)

    return call


def test_restarts_share_one_padded_copy_of_the_data(monkeypatch):
    jobs = []
    monkeypatch.setattr(
        members, "run_jobs", lambda given, size: batches.run_jobs(jobs.extend(given) or jobs, size)
    )
    jnmf.sweep(X, [2, 3], jnmf.pe_nmf, GRID, restarts=2, max_steps=1)
    assert len({id(job.X) for _, job in jobs}) == 1 and jobs[0][1].X.shape != X.shape


def test_any_argument_can_be_swept_and_closures_share_a_program(engine, compilations):
    def make(power, kind):
        return getattr(jnmf, kind)() + jnmf.penalty(lambda W: ((W + 1) ** power).sum(), 0.05, "W")

    jnmf.sweep(X, RANK, make, {"power": [1.2, 1.3, 1.4], "kind": ["frobenius"]})
    compilations.clear()
    result = jnmf.sweep(X, RANK, make, {"power": [1.1, 1.5, 2], "kind": ["frobenius"]})
    assert not compilations
    for power, fit in zip([1.1, 1.5, 2], result.fits, strict=True):
        assert fit.value - fit.loss == close(0.05 * ((fit.W + 1) ** power).sum(), rel=1e-4)


def test_a_function_is_swept_in_place_of_an_objective(engine):
    options = {"neighbours": jnmf.graphs.knn(X, 3), "rounds": 3}
    result = jnmf.sweep(
        X, RANK, fit=jnmf.error_graph_nmf, grid={"lam": [0.01, 30.0]}, restarts=2, holdout=0.1, **options
    )
    assert result.best_params["lam"] == 0.01 and result.best.outliers.shape == X.shape
    assert result.table().objective.nunique() == 4
    hidden = np.asarray(jnmf.weights.holdout(X, 0.1)[1].entries) > 0
    expected = [((X - fit.W @ fit.H)[hidden] ** 2).mean() / 2 for fit in result.fits]
    np.testing.assert_allclose(result.table().heldout, expected, rtol=1e-4)


def test_restarts_that_would_be_identical_are_refused():
    with pytest.raises(ValueError, match="restarts are identical"):
        jnmf.sweep(X, RANK, fit=lambda X, rank, key: jnmf.factorize(X, rank, key=key), restarts=2)


def test_a_killed_sweep_resumes_to_the_same_result(engine, tmp_path, monkeypatch):
    def run(data=X, **options):
        return jnmf.sweep(data, [2, 3], jnmf.pe_nmf, GRID, restarts=2, **options)

    whole, save, saved = run(), checkpoints.Checkpoint.save, []

    def dying(self, index, fit):
        if len(saved) == 5:
            saved.append(None)
            raise KeyboardInterrupt
        saved.append(index)
        save(self, index, fit)

    monkeypatch.setattr(checkpoints.Checkpoint, "save", dying)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path)
    resumed = run(checkpoint=tmp_path)
    assert sorted(i for i in saved if i is not None) == list(range(16))
    assert resumed.table().equals(whole.table())
    np.testing.assert_array_equal(resumed.fits[-1].W, whole.fits[-1].W)
    for changed in ({"data": X + 1}, {"key": 1}, {"tol": 0.1}, {"solver": jnmf.ALS()}, {"holdout": 0.1}):
        with pytest.raises(ValueError, match="different sweep"):
            run(checkpoint=tmp_path, **changed)


def test_a_checkpoint_notices_an_edited_penalty(tmp_path):
    def run(fn):
        return jnmf.sweep(
            X, 2, jnmf.frobenius() + jnmf.penalty(fn, 0.1, "W"), checkpoint=tmp_path, max_steps=1
        )

    run(lambda W: jnp.sum(W))
    run(lambda W: jnp.sum(W))
    with pytest.raises(ValueError, match="different sweep"):
        run(lambda W: jnp.sum(W**2))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: functools.partial(jnmf.error_graph_nmf, lam=n),
        lambda n: lambda X: X * n,
        lambda n: jnmf.graphs.knn(X, n),
        lambda n: jnmf.ProjectedGradient(optax.adam(n / 100)),
    ],
)
def test_a_checkpoint_looks_inside_functions_matrices_and_optimisers(make):
    assert (
        fingerprints.fingerprint(make(2))
        == fingerprints.fingerprint(make(2))
        != fingerprints.fingerprint(make(3))
    )


def test_a_function_gets_sparse_data_as_sparse_and_the_first_start():
    def fit(X, rank, key, init="auto"):
        return jnmf.factorize(
            X, rank, jnmf.frobenius(jnmf.weights.observed(X)), init=init, tol=0, max_steps=3
        )

    ratings = scipy.sparse.csr_array(X)
    assert jnmf.sweep(ratings, RANK, fit=fit, init="spa").best.value == close(
        fit(ratings, RANK, None, "spa").value, rel=1e-3
    )


def test_batches_are_sized_to_the_budget(monkeypatch):
    monkeypatch.setattr(batches, "fits_per_device", lambda: 256)
    sizes = [batches.batch_size((10_000, 1_000), 20, 4, False, 0, memory) for memory in (1, 1e9, 2e9)]
    assert sizes[0] == 1 and sizes[2] in (2 * sizes[1], 2 * sizes[1] + 1)
    # Several fit into the budget, and each holds at least two copies of its factors.
    assert 1 < sizes[1] < 1e9 / (2 * 11_000 * 20 * 4)


def test_a_progress_bar_shows_when_asked_or_on_a_terminal(capsys):
    jnmf.sweep(X, 3, restarts=2)
    assert capsys.readouterr().err == ""
    jnmf.sweep(X, 3, restarts=2, progress=True)
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ranks": []}, "empty"),
        ({"ranks": [2, 0]}, "rank must be"),
        ({"grid": {"alpha": 0.1, "beta": [1]}}, "list of at least one"),
        ({"grid": {"alpha": [-1], "beta": [1]}}, "non-negative"),
        ({"grid": {"rank": [1]}}, "column of the table"),
        ({"holdout": 10}, "between 0 and 1"),
        ({"make_objective": jnmf.kl()}, "pass a function"),
        ({"restarts": 10**12}, "GiB"),
        ({"X": -X}, "negative"),
    ],
)
def test_bad_sweeps_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jnmf.sweep(**{"X": X, "ranks": 2, "make_objective": jnmf.pe_nmf, "grid": GRID} | arguments)
