"""The default start, before any step."""

import numpy as np
import pytest

import jnmf
from jnmf.fit import read_job, starts
from tests.helpers import RANK, distance, matched, noisy, stored


def topics(seed, rank=8):
    """Topics of like size, whose singular vectors are therefore arbitrary mixtures of them."""
    rng = np.random.default_rng(seed)
    W, H = (rng.gamma(0.05, 1, (size, rank)).clip(max=1) for size in (600, 400))
    return (W @ H.T).astype(np.float32), H.T


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("objective", "storage"), [(jnmf.frobenius, "dense"), (jnmf.kl, "sparse")])
def test_the_rotation_finds_sparse_components_that_the_svd_mixes(objective, storage, seed):
    X, truth = topics(seed)
    rotated, plain = (
        jnmf.factorize(stored(X, storage), 8, objective(), init=init, tol=0, max_steps=0)
        for init in ("auto", "nndsvd")
    )
    assert matched(rotated.H, truth).min() > 0.95 and matched(plain.H, truth).min() < 0.8
    assert rotated.loss < plain.loss / 2


def test_nndsvd_is_the_published_start(x64):
    X = topics(0, rank=4)[0].astype(float)
    U, values, V = np.linalg.svd(X)
    expected = np.zeros_like(X)
    for u, value, v in zip(U.T[:4], values, V, strict=False):
        parts = (np.outer(np.maximum(sign * u, 0), np.maximum(sign * v, 0)) for sign in (1, -1))
        expected += value * max(parts, key=np.linalg.norm)
    fit = jnmf.factorize(X, 4, init="nndsvd", tol=0, max_steps=0)
    assert distance(fit.W @ fit.H, expected) < 1e-6


def test_other_penalties_need_no_other_program_for_the_start(monkeypatch):
    def start_of(objective):
        job = read_job(noisy(), RANK, objective, may_pad=False)
        return job.first_pair(job.problem())

    expected = start_of(jnmf.frobenius())
    monkeypatch.setattr(starts, "from_svd", None)  # so that it cannot be traced again
    found = start_of(jnmf.pe_nmf(0.3, 0.2) + jnmf.bounds(0, 9))
    assert all(np.array_equal(a, b) for a, b in zip(found, expected, strict=True))
