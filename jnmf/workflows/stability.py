"""What many runs agree on: consensus components."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..data import (
    Stored,
    Weights,
    as_sharded,
    on_devices,
    put,
    require_memory,
    split_of,
    values_of,
    with_values,
)
from ..fit import Fit, objective_for, read_job, run
from ..inputs import KeyLike, MatrixLike, PathLike, whole_number
from ..objectives import FROBENIUS, H_SIDE, KullbackLeibler, Objective, Problem, Shapes, Term, nearest_allowed
from ..programs import program
from .members import OfObjectives, Options, Vary, objectives_by_rank
from .sketches import OfSketch, fit_to_components, suits_sketch
from .sweeps import collect, failed, plan

# A run is dropped if its distance from the consensus is this many robust deviations above the
# median one, and also this much above it.
OUTLYING, NEGLIGIBLE = 3.0, 0.01
# A consensus may be worse than the runs that it stands for by this share of its loss.
SLACK = 1e-3
# Where a zero costs without bound, a median is at least this share of the mean.
MEAN_FLOOR = 0.25
# The cophenetic coefficient is taken over at most this many evenly spaced samples.
COPHENETIC_SAMPLES = 2_000


class Alignment(NamedTuple):
    """Runs' components at unit length, matched: `order[r, k]` is run `r`'s partner of component `k`."""

    components: np.ndarray
    order: np.ndarray

    def stability(self) -> np.ndarray:
        """Each component's mean silhouette by cosine distance: 1 if every run finds the same one."""
        runs, rank, _ = self.components.shape
        mean_cosine = np.einsum("rkm,lm->rkl", self.components, self.components.mean(axis=0))
        own = (np.einsum("rkk->rk", mean_cosine) * runs - (self.components**2).sum(axis=2)) / max(runs - 1, 1)
        within, between = (1 - own, 1 - np.where(np.eye(rank, dtype=bool), 0, mean_cosine).max(axis=2))
        return ((between - within) / np.maximum(np.maximum(within, between), 1e-12)).mean(axis=0)


def _unit(H: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(H, axis=-1, keepdims=True)
    return H / np.where(lengths > 0, lengths, 1)


def _median(runs: np.ndarray) -> np.ndarray:
    """Along the first axis. NumPy sorts several times as fast as it takes medians."""
    ordered = np.sort(runs, axis=0)
    return (ordered[(len(runs) - 1) // 2] + ordered[len(runs) // 2]) / 2


def feature_scales(X: Stored, objective: Objective, H: Array) -> np.ndarray:
    """How much each feature counts in the loss, which is the metric in which components are compared."""
    X, loss = as_sharded(X), Objective((objective.loss.but(missing="ignore"),))
    return np.asarray(on_devices(X, _feature_scales)(X, loss.fitted_to(Shapes.read(X, len(H))), H))


@program
def _feature_scales(X: Stored, loss: Objective, H: Array) -> Array:
    return Problem.of(X, loss).feature_scales(H)


def align(fits: list[Fit], scales: np.ndarray | int = 1) -> Alignment:
    from scipy.optimize import linear_sum_assignment

    runs = _unit(np.stack([fit.H * scales for fit in fits]))
    centre, order = runs[np.argmin([fit.value for fit in fits])], np.empty(0, int)
    for _ in range(10):
        previous = order
        order = np.array([linear_sum_assignment(centre @ H.T, maximize=True)[1] for H in runs])
        matched = np.take_along_axis(runs, order[..., None], axis=1)
        if np.array_equal(order, previous):
            break
        centre = _unit(_median(matched))
    return Alignment(matched, order)


@dataclass(frozen=True, repr=False)
class Consensus:
    """The result of `consensus`.

    Attributes:
        fit: The median components as `H`, with `W` fitted to them on all the data.
        stability: Each component's mean silhouette over the runs: 1 if they all find it, and near
            0 if they do not tell it from another.
        spread: The root-mean-square distance of the kept runs from each component, at unit length in
            the metric of the loss.
        runs: The fits that did not fail.
        kept: Which of those went into the medians.
    """

    fit: Fit
    stability: np.ndarray
    spread: np.ndarray
    runs: list[Fit]
    kept: np.ndarray

    @property
    def W(self) -> Array:
        """The coefficients for the consensus components, samples x rank."""
        return self.fit.W

    @property
    def H(self) -> Array:
        """The consensus components, rank x features."""
        return self.fit.H

    def coclustering(self, samples: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Return, for each pair of samples, the share of runs in which both have the same largest component.

        Args:
            samples: A slice or an array of row numbers that picks the samples. The default is all of them.

        Returns:
            A symmetric array with a row and a column for each of those samples.
        """
        count = len(self.runs[0].W[samples])
        require_memory(12.0 * count**2, f"Co-clustering {count:,} samples")
        together, seen = np.zeros((2, count, count), np.float32)
        for fit in self.runs:
            shares = fit.W[samples] * fit.H.sum(axis=1)
            present = shares.any(axis=1).astype(np.float32)  # resampling leaves some rows out
            leads = np.eye(len(fit.H), dtype=np.float32)[shares.argmax(axis=1)] * present[:, None]
            together += leads @ leads.T
            seen += np.outer(present, present)
        together /= np.maximum(seen, 1)
        np.fill_diagonal(together, 1)
        return together

    def clustered(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The co-clustering of up to 2,000 samples, its distances, and their average linkage."""
        from scipy.cluster.hierarchy import linkage
        from scipy.spatial.distance import squareform

        matrix = self.coclustering(slice(None, None, -(-len(self.W) // COPHENETIC_SAMPLES)))
        distances = squareform(1 - matrix.astype(float), checks=False)
        return matrix, distances, linkage(distances, "average")

    @functools.cached_property
    def cophenetic(self) -> float:
        """The cophenetic correlation of `coclustering()` (Brunet et al. 2004).

        It is 1 if the samples fall into the same clusters in every run, and lower if the runs disagree. At
        most 2,000 evenly spaced samples are used.
        """
        from scipy.cluster.hierarchy import cophenet

        _, distances, tree = self.clustered()
        return 1.0 if np.ptp(distances) == 0 else float(cophenet(tree, distances)[0])

    def __repr__(self) -> str:
        runs = f"{self.kept.sum()} of {len(self.runs)} runs"
        return f"Consensus({runs}, least stability {self.stability.min():.2f})"


def consensus(
    X: MatrixLike,
    rank: int,
    objective: Objective | Term = FROBENIUS,
    *,
    restarts: int = 50,
    resample: str | None = None,
    sketch: bool = True,
    key: KeyLike = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Consensus:
    """`jnmf.consensus`, for data that is already prepared."""
    rank, restarts = whole_number(rank, "rank", 1), whole_number(restarts, "restarts", 2)
    design = plan(X, [rank], None, restarts, key, memory, {"init": "random"} | options)
    # With nothing fixed, but as a mask, the runs share their program with the last fit.
    design.options.setdefault("fixed", np.empty((0, design.X.shape[1])))
    by_rank = objectives_by_rank(objective, design)
    objective = objective_for(design.table, objective)
    vary = resampling(resample, objective, design.key)
    if sketched := sketch and vary is None and suits_sketch(design, objective, rank):
        fits = collect(OfSketch(design, by_rank, None), checkpoint, progress, ("sketch", by_rank))
    else:
        fits = collect(OfObjectives(design, by_rank, vary), checkpoint, progress, (resample, by_rank))
    runs = [fit for fit in fits if not failed(fit)]
    if len(runs) < 2:
        raise ValueError(
            f"A consensus needs two good runs, but they ended as {sorted({f.status.name for f in fits})}."
        )
    scales = feature_scales(design.X, objective, min(runs, key=lambda fit: fit.value).H)
    aligned = align(runs, scales)
    distances = 1 - (aligned.components * _unit(_median(aligned.components))).sum(axis=2).mean(axis=1)
    excess = distances - np.median(distances)
    kept = excess <= max(OUTLYING * 1.4826 * np.median(np.abs(excess)), NEGLIGIBLE)
    central, numbers = distances.argmin(), np.arange(len(runs))

    def fitted(kept: np.ndarray) -> Fit:
        """`W` on all the data, for the medians of these runs."""
        H = _medians(runs, aligned, kept, scales, objective)
        H = nearest_allowed(objective, H_SIDE, H, Shapes.read(design.X, rank))
        W = runs[central].W[:, aligned.order[central]]
        if sketched:
            return fit_to_components(design, W, H)
        known = design.options["fixed"]
        known_W, known_H = known if isinstance(known, tuple) else (None, known)
        if known_H is not None:
            H[: len(known_H)] = np.where(np.isnan(known_H), H[: len(known_H)], known_H)
        last: Options = {"fixed": (known_W, H), "init": (W, H)}
        job = read_job(design.X, rank, objective, **design.options | last)
        return run(replace(job, fused=design.is_fused(rank, restarts)))

    # Medians over different minima can fit worse than any of them. The runs are then narrowed down to those
    # nearest the most central one. Resampled runs were fitted to other data, so that one stands in for them.
    worst = float(fitted(numbers == central).value if resample else max(runs[i].value for i in numbers[kept]))
    nearest = np.argsort(-(aligned.components * aligned.components[central]).sum(axis=(1, 2)), kind="stable")
    while float((fit := fitted(kept)).value) > worst + SLACK * abs(float(fit.loss)) and kept.sum() > 1:
        kept = np.isin(numbers, nearest[: kept.sum() * 2 // 3])
    spread = np.sqrt(
        ((aligned.components[kept] - _unit(np.asarray(fit.H) * scales)) ** 2).sum(axis=2).mean(axis=0)
    )
    return Consensus(fit, aligned.stability(), spread, runs, kept)


def _medians(
    runs: list[Fit], aligned: Alignment, kept: np.ndarray, scales: np.ndarray, objective: Objective
) -> np.ndarray:
    centre = _median(aligned.components[kept])
    if objective.loss.barrier:  # a rare feature can have a median of zero in every component
        centre = np.maximum(centre, MEAN_FLOOR * aligned.components[kept].mean(axis=0))
    centre = centre / scales
    # Each component gets the size that it has in the runs, which is one if that is pinned.
    order = 1 if 1 in objective.simplex_sides else 2
    sizes = np.take_along_axis(np.linalg.norm([fit.H for fit in runs], order, axis=2), aligned.order, axis=1)
    lengths = np.linalg.norm(centre, order, axis=1)
    return centre * (np.median(sizes[kept], axis=0) / np.where(lengths > 0, lengths, 1))[:, None]


def resampling(kind: str | None, objective: Objective, key: Array) -> Vary | None:
    if kind not in (None, "rows", "counts"):
        raise ValueError(f'resample must be None, "rows" or "counts", not {kind!r}.')
    if kind == "counts" and not isinstance(objective.loss, KullbackLeibler):
        raise ValueError('resample="counts" models Poisson noise, so it needs the loss jnmf.kl().')
    seed = np.asarray(jax.random.key_data(key)).tolist()

    def vary(start: int, X: Stored, weights: Weights | None) -> tuple[Stored, Weights | None]:
        rng = np.random.default_rng([*seed, start])
        if kind == "rows":
            counts = rng.multinomial(X.shape[0], np.full(X.shape[0], 1 / X.shape[0]))
            return X, (weights or Weights()).times(rows=counts.astype(X.dtype))
        means = np.asarray(values_of(X))
        drawn = put(
            rng.poisson(np.where((means > 0) & (means < np.inf), means, 0)).astype(X.dtype),
            True,
            split_of(X) and values_of(X).sharding,
        )
        return with_values(X, drawn), weights

    return None if kind is None else vary
