"""Fits to changed data that start from a model, with their components in its order."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

from ..data import (
    SparseMatrix,
    Stored,
    Weights,
    as_stored,
    memory_limit,
    predictions,
    put,
    values_of,
    with_values,
)
from ..fit import Fit, Job, objective_for, read_job, transform
from ..inputs import Table, listed
from ..labelled import Model
from ..objectives import FROBENIUS, W_SIDE, KullbackLeibler
from ..workflows import MEMORY_SHARE, Options, batch_size, failed, feature_scales, run_jobs
from .references import cosines

OPTIONS = ("allow_negative", "max_steps", "normalize", "solver", "tol")
# So many resamples are fitted until they settle. The others take only the steps that brought these within
# `NEAR` of the end, as a share of the whole way: more would change an interval less than chance does.
PILOTS, FIRST_STEPS, NEAR = 3, 4, 0.1
# The pairs of fits that measure the bias, and the largest share of a component to which it is extrapolated.
# Noise that moves a component further has led to another minimum, where the effect is no longer linear.
BIAS_PAIRS, MAX_BIAS = 3, 0.1
# The model's own data gives its loss to this share of that, plus this share of the data's size for rounding.
SAME_LOSS, ROUNDING = 0.01, 1e-5
# Combinations of components that are smaller than this share are taken to vanish.
INDEPENDENT = 1e-3


@dataclass(frozen=True)
class WarmFits:
    """The model's `job`, which starts at its `pair`. Components are compared with features at `scales`."""

    job: Job
    pair: tuple[np.ndarray, np.ndarray]
    scales: np.ndarray
    # The components with fixed entries, which keep their place.
    held: np.ndarray

    @classmethod
    def of(cls, table: Table, model: Model, options: Options) -> Self:
        if unknown := sorted(set(options) - set(OPTIONS)):
            raise TypeError(f"There is no argument {unknown[0]!r} here. Each fit takes {listed(OPTIONS)}.")
        X, objective = as_stored(table.X), objective_for(table, model.objective, nan_is_missing=True)
        W, H = (np.asarray(F, X.dtype) for F in (model.fit.W, model.fit.H))
        # Without padding, a resample's data and weights can take the place of the model's.
        job = read_job(
            table._replace(X=X), len(H), objective, init=(W, H), fixed=model.fixed, may_pad=False, **options
        )
        job = replace(job, rule=job.rule._replace(row_tol=None), fused=True)
        held = np.zeros(len(H), bool)
        for side, known in enumerate(model.fixed or ()):
            held |= known is not None and ~np.isnan(known).all(axis=side)
        return cls(job, (W, H), feature_scales(X, objective, H), held)

    def on(self, values: np.ndarray) -> Job:
        """With other values in the entries that the data stores."""
        return replace(
            self.job, X=with_values(self.job.X, put(values.astype(self.job.X.dtype, copy=False), True))
        )

    def row_scales(self, weights: np.ndarray) -> np.ndarray:
        """Factors for the rows of `X` and `W` that have the effect of these weights, or else ones.

        A squared error is weighed by scaling with the root, and KL by scaling with the weight itself. That
        keeps an unweighted fit on its program, which is several times as fast.
        """
        return weights ** (1 / self.job.objective.loss.degree) if self._scalable else np.ones_like(weights)

    @property
    def _scalable(self) -> bool:
        objective = self.job.objective
        plain = objective.loss.weights is None and type(objective.loss) in (
            type(FROBENIUS.loss),
            KullbackLeibler,
        )
        on_W = self.job.fixed[W_SIDE] is not None or any(
            t.on != "H" for t in objective.terms if t is not objective.loss
        )
        return plain and not on_W

    def weighted(self, weights: np.ndarray) -> Job:
        X, objective, (W, H) = self.job.X, self.job.objective, self.pair
        if not self._scalable:
            given = objective.loss.weights or Weights()
            return replace(self.job, objective=objective.with_weights(given.times(rows=weights)))
        scales = self.row_scales(weights)[:, None]
        by_value = scales[np.asarray(X.by_row.rows)] if isinstance(X, SparseMatrix) else scales
        return replace(self.on(np.asarray(values_of(X)) * by_value), init=((W * scales).T, H))

    def _fits(self, jobs: Iterable[Job], steps: int | None) -> Iterator[tuple[int, Fit]]:
        """As they end: after so many `steps`, or with `None` once they have settled."""
        X, rule = self.job.X, self.job.rule
        if steps is not None:
            rule = rule._replace(tol=np.zeros_like(rule.tol), max_steps=np.int32(steps))
        extra, memory = 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(X)), MEMORY_SHARE * memory_limit()
        size = batch_size(
            X.shape, len(self.held), X.dtype.itemsize, isinstance(X, SparseMatrix), extra, memory
        )
        for number, fit in run_jobs(enumerate(replace(job, rule=rule) for job in jobs), size):
            if failed(fit):
                raise RuntimeError(f"The fit to a resample ended as {fit.status.name}.")
            yield number, fit

    def has_loss(self, loss: float) -> bool:
        """Whether the model has this `loss` on the data. That of doubled coefficients gives the scale."""
        W, H = self.pair
        jobs = self.job, replace(self.job, init=(2 * W.T, H))
        fits = dict(self._fits(jobs, 0))
        own, doubled = float(fits[0].loss), float(fits[1].loss)
        return abs(own - loss) <= SAME_LOSS * abs(loss) + ROUNDING * abs(doubled)

    def _aligned(self, fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its factors in the model's order, and each component's cosine with the model's."""
        similar = cosines(self.pair[1] * self.scales, fit.H * self.scales)
        # Among equal matches, as between dead components, each stays where it is.
        staying = np.diag(np.where(self.held, len(similar), 1e-6))
        order = linear_sum_assignment(similar + staying, maximize=True)[1]
        return np.asarray(fit.W)[:, order], np.asarray(fit.H)[order], similar[:, order].diagonal()

    def _stacked(
        self, fits: Iterable[tuple[int, Fit]], tick: Callable[[], object] = tuple
    ) -> list[np.ndarray]:
        aligned = {}
        for number, fit in fits:
            aligned[number] = self._aligned(fit)
            tick()
        return [np.stack(parts) for parts in zip(*(aligned[i] for i in sorted(aligned)), strict=True)]

    def _enough_steps(self, pilots: list[Job]) -> int:
        settled = dict(self._fits(pilots, None))
        ends, limit = self._stacked(settled.items()), max(int(fit.steps) for fit in settled.values())

        def distances(W: np.ndarray, H: np.ndarray) -> np.ndarray:
            return np.array([np.linalg.norm(W - ends[0]), np.linalg.norm((H - ends[1]) * self.scales)])

        # Weights on the rows do not move W where H is fixed, and what is left is rounding.
        rounding = 1e-5 * distances(*map(np.zeros_like, self.pair))
        starts = np.stack([np.asarray(job.init[W_SIDE]).T for job in pilots])
        steps, near = FIRST_STEPS, NEAR * distances(starts, self.pair[1]) + rounding
        while steps < limit and (distances(*self._stacked(self._fits(pilots, steps))[:2]) > near).any():
            steps *= 2
        return min(steps, limit)

    def run(
        self, jobs: Iterator[Job], tick: Callable[[], object]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Each job's `W`, `H` and cosines, and the steps that each took."""
        pilots = list(itertools.islice(jobs, PILOTS))
        steps = self._enough_steps(pilots)
        W, H, similar = self._stacked(self._fits(itertools.chain(pilots, jobs), steps), tick)
        return W, H, similar, steps

    def bias(self, steps: int, rng: np.random.Generator) -> np.ndarray:
        """How far noise has pushed `H` on average, which no resample of the rows shows.

        Noise carries samples out of the components' cone, and the fit widens that in proportion to its size.
        Adding as much noise again makes it √2 times as large, and the effect is extrapolated back to none
        (SIMEX). Each draw is both added and taken away, so that all but the bias cancels.
        """
        X, (W, H) = self.job.X, self.pair
        x = np.asarray(values_of(X))
        y = (
            np.where(X.by_row.stored, predictions(X.by_row, W, H.T), 0)
            if isinstance(X, SparseMatrix)
            else W @ H
        )
        fitted = min(((W > 0).sum() + (H > 0).sum()) / np.prod(X.shape, dtype=float), 0.5)
        size = np.nan_to_num(np.abs(x - y), posinf=0) / np.sqrt(1 - fitted)
        size = (
            size if self.job.objective.loss.takes_negative else np.minimum(size, np.nan_to_num(x, posinf=0))
        )
        noises = (np.copysign(size, rng.random(x.shape, np.float32) - 0.5) for _ in range(BIAS_PAIRS))
        noisier = (x + sign * noise for noise in noises for sign in (1, -1))
        # The model may still drift, which the fit to its own data tells apart.
        _, Hs, _ = self._stacked(self._fits(map(self.on, itertools.chain([x.copy()], noisier)), steps))
        means = Hs[1:].reshape(BIAS_PAIRS, 2, *H.shape).mean(axis=1)
        bias = (np.median(means, axis=0) - Hs[0]) / (2**0.5 - 1)
        length, limit = (np.linalg.norm(F * self.scales, axis=1, keepdims=True) for F in (bias, MAX_BIAS * H))
        return bias * np.divide(limit, length, out=np.ones_like(length), where=length > limit)

    def moved(
        self, Ws: np.ndarray, Hs: np.ndarray, old: np.ndarray, new: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Resamples around the components `old`, moved to lie around `new` and predict much the same.

        Entries that their bound holds at zero stay there.
        """
        shift = np.maximum(new, 0) - old
        turn = np.linalg.lstsq(((old + shift) * self.scales).T, (shift * self.scales).T, INDEPENDENT)[0].T
        return Ws - Ws @ turn * (Ws > 0), Hs + shift * (Hs > 0)

    def unweighted(self, Ws: np.ndarray, Hs: np.ndarray) -> np.ndarray:
        """The coefficients that rows of weight one would have. Only against a penalty does that matter."""
        if not any(W_SIDE in term.sides for term in self.job.objective.penalties):
            return Ws
        options: Options = {"same_rows": True, "return_solved": True, "typical": self.pair[0].mean(axis=0)}
        options["allow_negative"] = self.job.objective.loss.takes_negative  # the entries have been checked
        return np.stack(
            [transform(self.job.X, np.maximum(H, 0), self.job.objective, **options)[0] for H in Hs]
        )
