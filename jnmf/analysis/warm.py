"""Fits to changed data that start from a model, with their components in its order."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

from ..data import SparseMatrix, Weights, as_stored, fits_per_device, memory_limit, values_of, with_values
from ..fit import Fit, Job, objective_for, read_job, run, transform
from ..inputs import MatrixLike, Table, listed
from ..labelled import Model
from ..objectives import FROBENIUS, W_SIDE, KullbackLeibler, restrictions
from ..programs import fetch, large_program
from ..workflows import MEMORY_SHARE, Options, batch_size, failed, feature_scales, run_jobs
from .references import cosines

OPTIONS = ("allow_negative", "max_steps", "normalize", "solver", "tol")
# So many resamples are fitted until they settle. The others take only the steps that brought these within
# `NEAR` of the end, as a share of the whole way: more would change an interval less than chance does.
PILOTS, FIRST_STEPS, NEAR = 3, 4, 0.1
# Up to this many stored entries times components, the Python around a short fit costs more than its steps.
SMALL_FIT = 2**23
# The least cosine at which a component counts as found again.
FOUND = 0.9
# The model's own data gives its loss to this share of that, plus this share of the data's size for rounding.
SAME_LOSS, ROUNDING = 0.01, 1e-5


class Aligned(NamedTuple):
    """Fits, one after the other, and whether each has found each of the model's components again."""

    W: np.ndarray
    H: np.ndarray
    matched: np.ndarray


@large_program
def _whole_fit(job: Job) -> Fit:
    return run(job).but(state=None)


def _one_by_one(jobs: Iterable[Job]) -> Iterator[Fit]:
    """Each as a single program, which runs while the next job is drawn. On a CPU that beats `vmap`."""
    started = itertools.chain(map(_whole_fit, jobs), [None])
    for fit, _ in itertools.pairwise(started):
        yield jax.tree.map(fetch, fit)


@dataclass(frozen=True)
class WarmFits:
    """The model's `job`, which starts at its `pair`. Components are compared with features at `scales`."""

    job: Job
    pair: tuple[MatrixLike, MatrixLike]
    scales: np.ndarray
    # The components with fixed entries, which keep their place.
    held: np.ndarray

    @classmethod
    def of(cls, table: Table, model: Model, by_rows: bool, options: Options) -> Self:
        if unknown := sorted(set(options) - set(OPTIONS)):
            raise TypeError(f"There is no argument {unknown[0]!r} here. Each fit takes {listed(OPTIONS)}.")
        X, objective = as_stored(table.X), objective_for(table, model.objective, nan_is_missing=True)
        objective = objective.given(model.fit.dispersion)
        W, H = (np.asarray(F, X.dtype) for F in (model.fit.W, model.fit.H))
        # Without padding, a resample's data and weights can take the place of the model's.
        job = read_job(
            table._replace(X=X), len(H), objective, init=(W, H), fixed=model.fixed, may_pad=False, **options
        )
        job = replace(job, rule=job.rule._replace(row_tol=None))
        held = np.zeros(len(H), bool)
        for side, known in enumerate(model.fixed or ()):
            held |= known is not None and ~np.isnan(known).all(axis=side)
        fits = cls(job, (W, H), feature_scales(X, objective, jax.device_put(H)), held)
        # With weights of one, the fits to the model's own data share the program of the resamples.
        return (
            replace(fits, job=fits.weighted(np.ones(len(W), X.dtype)))
            if by_rows and not fits._row_power
            else fits
        )

    def on(self, values: MatrixLike) -> Job:
        """With other values in the entries that the data stores."""
        values, X = values.astype(self.job.X.dtype, copy=False), self.job.X
        return replace(self.job, X=with_values(X, values if self._is_small else jax.device_put(values)))

    @property
    def _is_small(self) -> bool:
        return fits_per_device() is None and values_of(self.job.X).size * len(self.held) <= SMALL_FIT

    @property
    def _row_power(self) -> float:
        """Scaling rows of `X` and `W` by this power of their weights has the same effect, if it is not zero.

        That keeps an unweighted fit on its own program, which is several times as fast.
        """
        objective, loss = self.job.objective, self.job.objective.loss
        on_W = W_SIDE in objective.simplex_sides or self.job.fixed[W_SIDE] is not None or self._penalises_W
        if on_W or loss.weights is not None:
            return 0
        return {type(FROBENIUS.loss): 0.5, KullbackLeibler: 1}.get(type(loss), 0)

    @property
    def _penalises_W(self) -> bool:
        objective = self.job.objective
        return any(W_SIDE in t.sides for t in objective.penalties) or bool(restrictions(objective, W_SIDE))

    def weighted(self, weights: np.ndarray) -> Job:
        """With these weights on its rows."""
        X, objective, (W, H) = self.job.X, self.job.objective, self.pair
        if not (power := self._row_power):
            given = objective.loss.weights or Weights()
            return replace(self.job, objective=objective.with_weights(given.times(rows=weights)))
        scales = weights[:, None] ** power
        by_value = scales[np.asarray(X.by_row.rows)] if isinstance(X, SparseMatrix) else scales
        return replace(self.on(np.asarray(values_of(X)) * by_value), init=((W * scales).T, H))

    def unweighted(self, fits: Aligned, weights: np.ndarray) -> np.ndarray:
        """From the fits under these `weights`, the coefficients that rows of weight one would have."""
        if not self._penalises_W:
            return fits.W / weights[..., None] ** self._row_power
        X, objective = self.job.X, self.job.objective
        options: Options = {"same_rows": True, "return_solved": True, "typical": self.pair[0].mean(axis=0)}
        options["allow_negative"] = objective.loss.takes_negative  # the entries have been checked
        return np.stack([transform(X, H, objective, **options)[0] for H in fits.H])

    def _fits(self, jobs: Iterable[Job], steps: int | None) -> Iterator[tuple[int, Fit]]:
        """As they end: after so many `steps`, or with `None` once they have settled."""
        X, rule = self.job.X, self.job.rule
        if steps is not None:
            rule = rule._replace(tol=0 * rule.tol, max_steps=np.int32(steps))
        jobs = (replace(job, rule=rule) for job in jobs)
        if self._is_small:
            return enumerate(_one_by_one(jobs))
        extra, memory = 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(X)), MEMORY_SHARE * memory_limit()
        sparse = isinstance(X, SparseMatrix)
        return run_jobs(
            enumerate(jobs), batch_size(X.shape, len(self.held), X.dtype.itemsize, sparse, extra, memory)
        )

    def _aligned(self, fits: Iterable[tuple[int, Fit]], tick: Callable[[], object] = tuple) -> Aligned:
        done, own = {}, self.pair[1] * self.scales
        # Components that share a baseline all have high cosines, so they must also be told from each other.
        nearest = (cosines(own, own) * (1 - np.eye(len(own)))).max(axis=1)
        needed = np.maximum(np.cos(np.arccos(nearest) / 2), FOUND)
        # Among equal matches, as between dead components, each stays where it is.
        staying = np.diag(np.where(self.held, len(self.held), 1e-6))
        for number, fit in fits:
            if failed(fit):
                raise ValueError(
                    f"The fit to a resample ended as {fit.status.name}, so there are no intervals."
                )
            similar = cosines(own, fit.H * self.scales)
            order = linear_sum_assignment(similar + staying, maximize=True)[1]
            W, H = np.asarray(fit.W)[:, order], np.asarray(fit.H)[order]
            done[number] = W, H, (similar[:, order].diagonal() >= needed) & W.any(axis=0)
            tick()
        return Aligned(*map(np.stack, zip(*(done[number] for number in sorted(done)), strict=True)))

    def run(self, jobs: Iterable[Job], steps: int, tick: Callable[[], object] = tuple) -> Aligned:
        """Take so many `steps` on each, and `tick` as it ends."""
        return self._aligned(self._fits(jobs, steps), tick)

    def enough_steps(self, pilots: list[Job]) -> int:
        """How many bring these jobs near to where they settle."""
        settled = dict(self._fits(pilots, None))
        ends, limit = self._aligned(settled.items()), max(int(fit.steps) for fit in settled.values())

        def distances(fits: Aligned) -> np.ndarray:
            return np.array(
                [np.linalg.norm(fits.W - ends.W), np.linalg.norm((fits.H - ends.H) * self.scales)]
            )

        # Weights on the rows do not move W where H is fixed, and what is left is rounding.
        rounding = ROUNDING * distances(Aligned(*map(np.zeros_like, ends)))
        steps, near = FIRST_STEPS, NEAR * distances(self.run(pilots, 0)) + rounding
        while steps < limit and (distances(self.run(pilots, steps)) > near).any():
            steps += steps // 2
        return min(steps, limit)

    def has_loss(self, loss: float) -> bool:
        """Whether the model has this `loss` on the data. That of doubled coefficients gives the scale."""
        W, H = self.pair
        fits = dict(self._fits([self.job, replace(self.job, init=(2 * W.T, H))], 0))
        own, doubled = float(fits[0].loss), float(fits[1].loss)
        return abs(own - loss) <= SAME_LOSS * abs(loss) + ROUNDING * abs(doubled)
