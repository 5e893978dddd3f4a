import itertools
import pickle
import subprocess
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.decomposition import MiniBatchNMF

import jnmf
from jnmf.workflows import passes
from tests.helpers import ENTRY, RANK, SLOPE, close, distance, factors, matched, noisy, planted, violation

SHAPE = (250, 20)
X = noisy(SHAPE, dtype=float)
# Sorted by their leading component, as files often are by class.
ORDER = np.argsort(planted(SHAPE)[0].argmax(axis=1), kind="stable")


def stream(data=X, objective=jnmf.frobenius(), **options):  # noqa: B008
    return jnmf.factorize_stream(data, RANK, objective, **{"block_rows": 64} | options)


def roughness(H):
    return ((H[:, 1:] - H[:, :-1]) ** 2).sum()


@pytest.mark.parametrize(
    "objective",
    [
        jnmf.frobenius(),
        jnmf.pe_nmf(2.0, 0.2),
        jnmf.frobenius() + jnmf.overlap(0.05, on="W") + jnmf.penalty(roughness, 1.0, on="H"),
        jnmf.kl(),
        jnmf.kl() + jnmf.l2(0.1, on="W"),
        jnmf.kl() + jnmf.l1(0.1, on="W") + jnmf.l1(2.0, on="H"),
        jnmf.huber(0.2) + jnmf.simplex(on="H"),
    ],
    ids=["frobenius", "pe_nmf", "custom", "kl", "kl pinned", "kl unpinned", "huber"],
)
def test_sorted_rows_reach_the_objective_of_a_batch_fit(x64, objective):
    fit, batch = stream(X[ORDER], objective, tol=2e-3), jnmf.factorize(X[ORDER], RANK, objective, tol=2e-3)
    assert fit.converged and fit.value == close(batch.value, 2e-3)
    assert fit.value == close(objective(X[ORDER], fit.W, fit.H), 1e-9)
    assert fit.history.steps[-1] == fit.steps and fit.history.values[-1] == fit.value


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_a_tight_fit_is_stationary_by_the_formula(x64, loss):
    fit = stream(objective=getattr(jnmf, loss)(), tol=1e-4, max_passes=1000)
    W, H = factors(fit)
    slope = SLOPE[loss](X, W @ H)
    assert fit.loss == close(ENTRY[loss](X, W @ H).sum(), 1e-9)
    assert violation(W, slope @ H.T) < 0.01 and violation(H, W.T @ slope) < 0.01


def test_every_kind_of_source_gives_the_same_fit(x64, tmp_path):
    np.save(tmp_path / "X.npy", X)
    anndata.AnnData(scipy.sparse.csr_matrix(X)).write_h5ad(tmp_path / "X.h5ad")
    pieces = [X[:7], X[7:7], scipy.sparse.coo_array(X[7:200]), X[200:].tolist()]

    def one_buffer():
        buffer = np.empty((10, 20))
        for start in range(0, 250, 10):
            buffer[:] = X[start : start + 10]
            yield buffer

    backed, start = anndata.read_h5ad(tmp_path / "X.h5ad", backed="r"), planted(SHAPE)[1] + 0.1
    expected = stream(init=start)
    for source in (
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        backed,
        pieces,
        one_buffer,
        scipy.sparse.csc_array(X),
    ):
        fit = stream(source, init=start)
        assert distance(fit.W, expected.W) < 1e-9 and distance(fit.H, expected.H) < 1e-9
        assert distance(stream(source).W, stream().W) < 1e-6
    backed.file.close()


def test_sparse_blocks_learn_words_that_the_sample_never_saw():
    rng = np.random.default_rng(0)
    means = rng.dirichlet(np.full(3, 0.2), 600) @ rng.dirichlet(np.full(800, 0.1), 3)
    counts = scipy.sparse.csr_array(rng.poisson(20 * means).astype(np.float32))
    fit = stream(counts, jnmf.kl(), block_rows=100)
    assert fit.W.dtype == np.float32 and fit.loss < 1.01 * jnmf.factorize(counts, RANK, jnmf.kl()).loss
    assert fit.loss == close(ENTRY["kl"](counts.toarray(), np.matmul(*factors(fit))).sum(), 1e-4)


def test_fixed_components_exact_data_and_units():
    W, H = (F.astype(np.float32) for F in planted(SHAPE))
    for scale in (1e-12, 1e12):
        fit = stream(W @ H * np.float32(scale), fixed=H[:1])
        np.testing.assert_array_equal(fit.H[0], H[0])
        residual = (W @ H * np.float32(scale)).astype(float) - np.matmul(*factors(fit))
        assert matched(fit.H, H).min() > 0.999
        assert fit.loss == close((residual**2).sum() / 2, 0.05, 1e-11 * scale**2)


def test_empty_and_collapsed_fits_say_so(x64):
    empty = stream(np.zeros(SHAPE))
    assert empty.converged and empty.value == 0 and not empty.W.any()
    assert stream(objective=jnmf.pe_nmf(0.0, 1e3)).status is jnmf.Status.COLLAPSED
    short = stream(tol=0, max_passes=2)
    assert short.status is jnmf.Status.MAX_STEPS and short.steps == 2


def test_rare_rows_and_a_dead_start_get_their_components(x64):
    best, padded = jnmf.factorize(X, RANK), np.vstack([np.zeros((2000, 20)), X])
    assert stream(padded).loss == close(best.loss, 0.01)
    assert stream(init=np.asarray(best.H) * [[1], [0], [1]]).loss == close(best.loss, 0.01)
    rare = np.zeros((20_000, 6))
    rare[:, :3] = np.random.default_rng(0).gamma(2, 1, (20_000, 1)) * [1, 2, 3]
    rare[2050:2055] = [0, 0, 0, 30, 30, 30]
    assert jnmf.factorize_stream(rare, 2, jnmf.kl(), block_rows=1000).loss < 1e-3 * 450


def test_itakura_saito_fits_an_empty_column_in_float32():
    data = (X + 0.1).astype(np.float32) * (np.arange(20) != 2)
    assert stream(data, jnmf.itakura_saito()).loss == close(
        jnmf.factorize(data, RANK, jnmf.itakura_saito()).loss, 0.01
    )


class Killed(Exception):
    pass


@pytest.mark.parametrize("reads", [3, 10])
def test_a_killed_run_resumes_exactly(x64, tmp_path, monkeypatch, reads):
    monkeypatch.setattr(passes, "SAVE_SECONDS", 0)
    visits, visit = itertools.count(1), passes.Online.visit

    def mortal(*arguments):
        if next(visits) == reads:
            raise Killed
        return visit(*arguments)

    options = {"objective": jnmf.kl(), "tol": 0, "max_passes": 4}
    whole = stream(**options)
    monkeypatch.setattr(passes.Online, "visit", mortal)
    with pytest.raises(Killed):
        stream(**options, checkpoint=tmp_path)
    resumed = stream(**options, checkpoint=tmp_path)
    assert next(visits) == 5 * 4 + 2  # only the block that was cut short is visited twice
    for name in ("W", "H", "value", "steps"):
        np.testing.assert_array_equal(getattr(resumed, name), getattr(whole, name))
    with pytest.raises(ValueError, match="holds a different run"):
        stream(2 * X, **options, checkpoint=tmp_path)


def spoilt(value):
    data = X.copy()
    data[201, 4] = value
    return data


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (spoilt(-1), {}, r"X\[201, 4\] is negative"),
        (spoilt(np.nan), {"block_rows": 250}, r"X\[201, 4\] is NaN.*cannot take missing"),
        (iter([X]), {}, "pass the function that makes it"),
        ("X.npy", {}, "mmap_mode"),
        ([], {}, "gave no rows"),
        ([X, X[:, :5]], {}, "a later one 5"),
        ([pd.DataFrame(X), pd.DataFrame(X).rename(columns={3: 99})], {}, "1 are absent: '3'"),
        (X, {"objective": jnmf.frobenius(X)}, "cannot take weights"),
        (X, {"objective": jnmf.kl() + jnmf.kl_sparsity(1, on="W")}, "KLSparsity on W"),
        (X, {"init": np.ones((2, 20))}, "must have shape"),
    ],
)
def test_bad_input_is_named(x64, source, options, message):
    with pytest.raises(ValueError, match=message):
        stream(source, **options)


@pytest.mark.parametrize("later", [189, 200, 252, 300])
def test_a_source_that_changes_its_length_is_refused(x64, later):
    lengths = itertools.chain([252 if later != 252 else 250] * 2, itertools.repeat(later))
    with pytest.raises(ValueError, match="must always give the same"):
        stream(lambda: [np.tile(X, (2, 1))[: next(lengths)]])


def test_a_memory_map_is_not_kept_in_memory(tmp_path):
    rows = np.tile(noisy((1000, 20)), (1, 100))
    file = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (75_000, 2000))
    file.reshape(75, 1000, 2000)[:] = rows
    program = """
import jnmf, numpy, psutil
X = numpy.load("X.npy", mmap_mode="r")
for rows in (X[:2000], X):
    jnmf.factorize_stream(rows, 3, block_rows=1000, max_passes=1)
    print(psutil.Process().memory_info().rss)
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, check=True)
    (tmp_path / "X.npy").unlink()
    before, after = map(int, run.stdout.split())
    assert after - before < file.nbytes / 4


@pytest.mark.parametrize("beta", [2, 1])
def test_partial_fit_comes_close_to_a_batch_fit_in_one_pass(beta):
    data, objective = noisy((2048, 20)), jnmf.beta_divergence(beta)

    def loss(model):
        return objective(data, jnmf.transform(data, model.components_, objective), model.components_)

    model, theirs = jnmf.NMF(RANK, beta_loss=beta), MiniBatchNMF(RANK, beta_loss=beta, random_state=0)
    first = loss(model.partial_fit(data[-32:]))
    for batch in np.split(data[:-32], 63):
        model = pickle.loads(pickle.dumps(model)).partial_fit(batch)
        theirs.partial_fit(batch)
    best = jnmf.factorize(data, RANK, objective).loss
    assert loss(model) < min(1.02 * best, loss(theirs)) and first > 1.05 * best


@pytest.mark.parametrize("beta", [2, 1])
@pytest.mark.parametrize("scale", [0, 1], ids=["empty", "one row"])
def test_a_poor_first_batch_costs_no_component(beta, scale):
    data = noisy((2048, 20))
    model = jnmf.NMF(RANK, beta_loss=beta).partial_fit(scale * data[:1])
    for batch in np.split(data, 64):
        model.partial_fit(batch)
    assert matched(model.components_, planted((2048, 20))[1]).min() > 0.98
    with pytest.raises(ValueError, match="cannot change between batches"):
        model.set_params(beta_loss=3 - beta).partial_fit(data[:32])


def test_partial_fit_scales_its_penalties_as_fit_does():
    data, options = noisy((512, 20), dtype=float), {"alpha_W": 0.02, "l1_ratio": 0.5}
    online, batch = jnmf.NMF(RANK, **options), jnmf.NMF(RANK, **options, tol=1e-8).fit(data)
    for rows in np.split(np.tile(data, (4, 1)), 64):
        online.partial_fit(rows)
    assert np.linalg.norm(online.components_) == close(np.linalg.norm(batch.components_), 0.05)
    assert matched(online.components_, batch.components_).min() > 0.99


def test_one_small_batch_does_not_undo_a_fit():
    data = noisy((2048, 20))
    model = jnmf.NMF(RANK).fit(data)
    before = model.components_.copy()
    assert distance(model.partial_fit(scipy.sparse.csr_array(data[:1])).components_, before) < 0.01
    with pytest.raises(ValueError, match="Negative values"):
        model.partial_fit(-data[:1])
