from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from scipy.cluster.hierarchy import cophenet, linkage
from scipy.spatial.distance import squareform
from scipy.stats import median_abs_deviation
from sklearn.metrics import silhouette_samples

import jnmf
from jnmf.workflows import ranks, stability
from tests.helpers import RANK, close, distance, matched, noisy, planted

W, H = planted()
COUNTS = np.random.default_rng(0).poisson(60 * W @ H)


@pytest.mark.parametrize(
    ("resample", "storage"),
    [(None, np.asarray), ("rows", np.asarray), ("counts", lambda X: jnmf.prepare(scipy.sparse.csr_array(X)))],
)
def test_consensus_recovers_planted_components(resample, storage):
    result = jnmf.consensus(storage(COUNTS), RANK, jnmf.kl(), restarts=8, resample=resample)
    assert matched(result.H, H).min() > 0.995
    found = np.array([matched(run.H, H).min() > 0.95 for run in result.runs])
    assert found.sum() >= 7 and result.kept.tolist() == found.tolist()
    # A run that strays into another minimum is dropped, but still lowers the stability.
    assert result.stability.min() > 0.9 if found.all() else 0.7 < result.stability.min() < 0.9
    if resample is None:
        assert result.spread.max() < 0.01
    else:
        assert 0.01 < result.spread.min() <= result.spread.max() < 0.15
    assert distance(result.W, jnmf.transform(COUNTS, result.H, jnmf.kl())) < 0.01
    assert 0.9 < result.cophenetic <= 1


def test_a_kl_consensus_never_predicts_zero_for_a_count():
    rare = np.random.default_rng(0).poisson(0.4 * W @ H)
    result = jnmf.consensus(rare, RANK, jnmf.kl(), restarts=20, resample="counts")
    assert np.asarray(result.W @ result.H)[rare > 0].min() > 1e-3


def test_a_spare_component_is_unstable_by_its_silhouette():
    result = jnmf.consensus(noisy(), 6, restarts=8)
    runs = stability.align(result.runs).components
    silhouettes = silhouette_samples(runs.reshape(48, -1), np.tile(np.arange(6), 8), metric="cosine")
    np.testing.assert_allclose(result.stability, silhouettes.reshape(8, 6).mean(axis=0), atol=1e-4)
    assert result.stability.min() < 0.8
    leads = np.array([(run.W * run.H.sum(axis=1)).argmax(axis=1) for run in result.runs])
    np.testing.assert_allclose(result.coclustering(), (leads[:, :, None] == leads[:, None]).mean(axis=0))
    centres = result.H / np.linalg.norm(result.H, axis=1, keepdims=True)
    distances = np.linalg.norm(runs[result.kept] - np.asarray(centres), axis=2)
    np.testing.assert_allclose(result.spread, np.sqrt((distances**2).mean(axis=0)), rtol=1e-3)
    apart = squareform((leads[:, :, None] != leads[:, None]).mean(axis=0))
    assert result.cophenetic == close(cophenet(linkage(apart, "average"), apart)[0], rel=1e-6)


def test_an_outlying_run_is_dropped(monkeypatch):
    collect = stability.collect

    def spoiled(*arguments):
        fits = collect(*arguments)
        return [*fits[:-1], replace(fits[-1], H=fits[-1].H[:, ::-1])]

    monkeypatch.setattr(stability, "collect", spoiled)
    assert jnmf.consensus(COUNTS, RANK, jnmf.kl(), restarts=6).kept.tolist() == [True] * 5 + [False]


def test_consensus_keeps_a_simplex_and_refuses_what_it_cannot_model():
    result = jnmf.consensus(COUNTS, RANK, jnmf.kl() + jnmf.simplex("H"), restarts=3)
    assert result.H.sum(axis=1) == pytest.approx([1] * 3, abs=1e-5)
    assert matched(result.H, H).min() > 0.995
    with pytest.raises(ValueError, match="Poisson"):
        jnmf.consensus(COUNTS, RANK, resample="counts")


@pytest.mark.parametrize("noise", ["none", "gaussian", "poisson"])
def test_select_rank_finds_the_planted_rank(noise, monkeypatch):
    scores, score = [], ranks.comparable_error
    monkeypatch.setattr(ranks, "comparable_error", lambda *given: scores.append(score(*given)) or scores[-1])
    mean, rng = 30 * np.matmul(*planted((60, 40), 4)), np.random.default_rng(0)
    X = {
        "none": mean,
        "gaussian": np.abs(rng.normal(mean, 2)),
        "poisson": rng.poisson(mean + 0.5 * mean.mean(0)),
    }[noise]
    result = jnmf.select_rank(X, range(2, 8), jnmf.kl() if noise == "poisson" else jnmf.frobenius())
    table = result.table().set_index("rank")
    assert result.rank == 4 and table.stability[4] == close(1, abs=0.05)
    errors = np.array(scores, float).reshape(5, 6)  # hold-outs x ranks
    gaps = errors - errors[:, [table.heldout.argmin()]]
    np.testing.assert_allclose(table.heldout, np.median(errors, axis=0))
    np.testing.assert_allclose(table.standard_error, 1.86 * median_abs_deviation(gaps) / np.sqrt(5))


@pytest.mark.parametrize(
    ("errors", "stable", "expected", "words"),
    [
        ([9, 5, 4.2, 4, 5], [1, 0, 1, 1, 1], 5, "components are stable"),
        ([9, 4.3, 4.2, 4, 5], [1, 1, 0, 0, 1], 3, "supports rank 5, but rank 3 is stable"),
        ([9, 4.5, 4.2, 4, 5], [1, 1, 0, 0, 1], 5, "vary from run to run"),
    ],
)
def test_a_stable_rank_is_preferred_if_it_predicts_nearly_as_well(errors, stable, expected, words):
    rank, reason = ranks.stable_rank([2, 3, 4, 5, 6], np.array(errors), np.array(stable, bool), 3)
    assert rank == expected and words in reason


def test_a_rank_whose_components_are_not_unique_is_found_and_flagged():
    rng = np.random.default_rng(0)
    mean = rng.gamma(6, 1, (60, 5)) @ rng.gamma(6, 1, (5, 40))
    result = jnmf.select_rank(rng.normal(mean, 0.05 * mean.std()), range(2, 8))
    assert result.rank == 5 and "vary from run to run" in result.reason


def test_stability_decides_where_the_error_keeps_falling(real, optimised):
    result = jnmf.select_rank(real("golub")["X"], [3, 4, 7], jnmf.kl())
    assert result.rank == 4 and result.table().heldout.is_monotonic_decreasing


def test_golub_separates_the_two_leukaemias(real):
    data = real("golub")
    result = jnmf.consensus(data["X"], 2, jnmf.kl(), restarts=10)
    leads = np.asarray(result.W * result.H.sum(axis=1)[None]).argmax(axis=1)
    myeloid = np.char.startswith(data["label_names"][data["labels"]], "AML")
    assert myeloid.sum() == 11
    assert min((leads != myeloid).sum(), (leads == myeloid).sum()) <= 2


def test_the_best_restart_finds_the_swimmers_parts(real):
    X = real("swimmer")["X"]
    # Pixels that are always on together make up one part.
    patterns, part = np.unique(X.T, axis=0, return_inverse=True)
    parts = np.array([part == i for i, pattern in enumerate(patterns) if pattern.any()])
    torso = np.array([pattern.all() for pattern in patterns if pattern.any()])
    assert len(parts) == 17
    best = jnmf.sweep(X, 17, restarts=10).best
    # The torso is in every image, so any share of it may sit in the limbs.
    limbs = np.where(parts[torso], 0, best.H)
    assert matched(limbs[limbs.any(axis=1)], parts[~torso]).min() > 0.99


def test_select_rank_sees_through_low_counts():
    rng = np.random.default_rng(4)
    X = rng.poisson(12 * rng.dirichlet([0.4] * 4, 700) @ rng.dirichlet(np.full(80, 0.04), 4))
    assert jnmf.select_rank(X, range(1, 7), jnmf.kl(), restarts=3).rank == 4


def test_a_consensus_matches_components_in_the_metric_of_its_loss():
    """Two features hold nearly all the length of every component, but count no more than the others."""
    rng = np.random.default_rng(1)
    W, H = planted((80, 30), 5)
    H[:, -2:] = rng.uniform(200, 400, (5, 2))
    u = np.broadcast_to(0.1 * (W @ H).mean(axis=0), (80, 30))
    X = np.abs(rng.normal(W @ H, u))
    result = jnmf.consensus(X, 5, jnmf.frobenius(1 / u**2), restarts=8, resample="rows")
    assert matched(result.H / u[:1], H / u[:1]).min() > 0.99 and result.stability.min() > 0.9
    assert (((X - result.W @ result.H) / u) ** 2).sum() < (((X - W @ H) / u) ** 2).sum()


def test_a_consensus_of_different_minima_is_no_worse_than_its_runs():
    X = np.random.default_rng(3).random((40, 30)) ** 3
    result = jnmf.consensus(X, 8, restarts=12)
    values = [((X - fit.W @ fit.H) ** 2).sum() for fit in (result.fit, *result.runs)]
    assert values[0] < 1.001 * max(values[1:])


def test_a_consensus_takes_its_first_start_by_name():
    result = jnmf.consensus(COUNTS, RANK, restarts=2, init="spa", tol=0, max_steps=0)
    assert distance(result.runs[0].H, jnmf.factorize(COUNTS, RANK, init="spa", tol=0, max_steps=0).H) < 1e-5
    with pytest.raises(ValueError, match="init must be one of"):
        jnmf.consensus(COUNTS, RANK, init="nonsense")
