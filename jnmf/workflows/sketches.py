"""Restarts that find their minimum on a sketch of the data, so that each minimum is fitted only once.

A step on the truncated SVD of `X` costs a small share of one on `X`, and most restarts end in one of a few
minima. The sketch only supplies starts: every result is a settled fit to `X` itself.
"""

import itertools
from collections.abc import Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jaxtyping import PyTree

from ..data import Coupling, as_matrix, as_source, bind, descent_for, fits_per_device, split_of
from ..fit import Fit, Job, read_job, run
from ..inputs import HostMatrix
from ..numerics import Factor, diagonal_of, dot
from ..objectives import FROBENIUS, Objective, Pair
from ..programs import alike, program
from .batches import run_jobs
from .members import SMALL_RANK, Design, OfObjectives

# The sketch has this many directions more than the fit has components, found in so many power iterations.
EXTRA_DIRECTIONS, POWER_ITERATIONS = 32, 3
# Below this many stored entries times components times restarts, the sketch takes longer than it saves.
LEAST_WORK = 1e8
# A descent ends when no component, at unit length, moves this far in a step; or after so many steps.
STILL, MOST_STEPS = 1e-3, 300
# Two descents have found the same minimum if all their components agree to this cosine.
SAME = 0.9998
MOMENTUM = 0.6
# Entries stay this far above zero, so that a component that has lost all its samples can come back.
FLOOR = 1e-9


def suits_sketch(design: Design, objective: Objective, rank: int) -> bool:
    """For many plain Frobenius fits of a large matrix, on a CPU. An accelerator runs them as one batch."""
    given = [value for name, value in design.options.items() if name != "fixed" or np.size(value)]
    plain = alike(objective, FROBENIUS) and all(value is None or value is False for value in given)
    if not plain or design.first_init != "random" or fits_per_device() is not None or split_of(design.X):
        return False
    work = getattr(design.table.X, "nnz", np.prod(design.X.shape, dtype=float)) * rank * len(design.members)
    if work < LEAST_WORK or min(design.X.shape) < 4 * (rank + EXTRA_DIRECTIONS):
        return False
    # Where a few rows or columns hold most of the mass, a start needs the warm-up that a named one gets.
    top = max(rank, SMALL_RANK)
    return not read_job(design.X, top, objective, fixed=np.empty((0, design.X.shape[1]))).problem().uneven


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """By their Gram matrix, since LAPACK's QR is many times slower on cores that are busy compiling."""
    precise = columns.astype(float)
    values, vectors = np.linalg.eigh(precise.T @ precise)
    lengths = np.sqrt(np.where(values > 1e-12 * values[-1], values, np.inf))  # the rest is rounding
    return (precise @ (vectors / lengths)).astype(columns.dtype)


def sketch(X: HostMatrix, width: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`A` and `B`, with `width` rows each, such that `X ≈ A.T @ B`. Those of `B` are orthonormal."""
    basis = rng.standard_normal((X.shape[1], width), X.dtype)
    for _ in range(POWER_ITERATIONS + 1):
        basis = _orthonormal(X.T @ _orthonormal(X @ basis))
    return (X @ basis).T, basis.T


def _unit(F: Factor) -> Factor:
    return F / jnp.linalg.norm(F, axis=1, keepdims=True)


def _sweep(F: Factor, G: Factor, own: Array, other: Array) -> Factor:
    """One sweep of HALS on `F`, for the data `own.T @ other`."""
    gram = dot("km,lm->kl", G, G)
    inverse = 1 / diagonal_of(gram)
    offset = dot("kr,rn->kn", inverse * dot("km,rm->kr", G, other), own)
    couplings = [Coupling(gram * (1 - jnp.eye(len(F), dtype=F.dtype)))]
    descend = descent_for(bind(own.T), F, couplings)
    return jnp.maximum(descend(F, jnp.arange(len(F)), couplings, offset, inverse)[0], FLOOR)


@program
def _descent(A: Array, B: Array, start: Pair) -> Pair:
    """With momentum, which restarts when a step turns against it."""

    def step(carry: PyTree) -> PyTree:
        steps, _, streak, (W0, H0), (W1, H1) = carry
        W = _sweep(W1, H1, A, B)
        H = _sweep(H1, W, B, A)
        turn = sum(
            (((ahead - F) * (F - last)).sum(axis=1) * (G * G).sum(axis=1)).sum()
            for F, G, last, ahead in [(W, H, W0, W1), (H, W, H0, H1)]
        )
        streak = jnp.where(turn > 0, 0, streak + 1)
        momentum = jnp.minimum(streak / (streak + 2), MOMENTUM).astype(W.dtype)
        ahead = tuple(jnp.maximum(F + momentum * (F - last), FLOOR) for F, last in [(W, W0), (H, H0)])
        return steps + 1, jnp.linalg.norm(_unit(H) - _unit(H0), axis=1).max() > STILL, streak, (W, H), ahead

    W, H = lax.while_loop(lambda carry: (carry[0] < MOST_STEPS) & carry[1], step, (0, True, 0, start, start))[
        3
    ]
    return W * jnp.linalg.norm(H, axis=1, keepdims=True), _unit(H)


def _same(H: np.ndarray, other: np.ndarray) -> bool:
    cosines = H @ other.T
    return bool(min(cosines.max(axis=0).min(), cosines.max(axis=1).min()) > SAME)


def _job(design: Design, W: np.ndarray, H: np.ndarray, hold_H: bool = False) -> Job:
    """From this start. Compiling is most of the time of so few fits, so low ranks share a program."""
    spare = (0, max(SMALL_RANK - len(H), 0))
    fixed = np.pad(H if hold_H else np.full_like(H, np.nan), (spare, (0, 0)))
    init = np.pad(W, ((0, 0), spare)), np.pad(H, (spare, (0, 0)))
    return read_job(design.X, len(fixed), FROBENIUS, init=init, fixed=fixed, entries_checked=True)


def _without_spares(fit: Fit, rank: int) -> Fit:
    return fit.but(W=fit.W[:, :rank].copy(), H=fit.H[:rank].copy(), state=None)


def fit_to_components(design: Design, W: np.ndarray, H: np.ndarray) -> Fit:
    """The fit with `H` held, from the start `W`, in the program of the restarts."""
    return _without_spares(run(_job(design, W, H, hold_H=True)), len(H))


def _descents(design: Design, rank: int) -> Generator[tuple[np.ndarray, np.ndarray]]:
    """`(W, H)` for each member. Threads work ahead, even while the first fit is being compiled."""
    from joblib import cpu_count

    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    seed = np.asarray(jax.random.key_data(design.key)).tolist()
    X = as_source(as_matrix(design.table, "X"))
    X = (X if scipy.sparse.issparse(X) else np.asarray(X)).astype(design.X.dtype, copy=False)
    A, B = sketch(X, rank + EXTRA_DIRECTIONS, np.random.default_rng(seed))
    size = np.abs(A).max() or 1
    level = X.dtype.type(4 * X.sum() / size / rank / np.prod(X.shape, dtype=float))  # that of the data
    A, B = jax.device_put((A / size, B))

    def descent(start: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([*seed, start + 1])
        W, H = (rng.random((rank, length), X.dtype) for length in X.shape)
        with jax.enable_x64(x64):  # it is set per thread
            W, H = jax.device_get(_descent(A, B, (level * W, H)))  # type: ignore[arg-type]
        return size * W.T, H

    first = descent(0)  # alone, so that it is compiled once
    pool = ThreadPoolExecutor(cpu_count())
    try:
        yield from itertools.chain([first], pool.map(descent, range(1, len(design.members))))
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class OfSketch(OfObjectives):
    """Restarts at one rank. Those that find the same minimum on the sketch share one fit."""

    def run(self, todo: Collection[int]) -> Generator[tuple[int, Fit]]:
        design, rank = self.design, self.design.members[0].rank
        # Each minimum goes by the first member that found it, whether or not that is still to do.
        minima: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        sharers: dict[int, list[int]] = {}
        fits: dict[int, Fit] = {}

        def jobs() -> Iterator[tuple[int, Job]]:
            for index, (W, H) in enumerate(_descents(design, rank)):
                first = next((i for i, (_, known) in minima.items() if _same(H, known)), index)
                start = minima.setdefault(first, (W, H))
                if index in todo:
                    is_new = first not in sharers
                    sharers.setdefault(first, []).append(index)
                    if is_new:
                        yield first, _job(design, *start)

        def finished() -> Iterator[tuple[int, Fit]]:
            for first, fit in fits.items():
                while sharers[first]:
                    yield sharers[first].pop(), fit

        for first, fit in run_jobs(jobs(), design.limit(max(rank, SMALL_RANK), 0)) if todo else ():
            fits[first] = _without_spares(fit, rank)
            yield from finished()
        yield from finished()
