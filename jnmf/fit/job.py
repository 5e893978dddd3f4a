"""A fit that has been checked but not run, and the report of how it ended."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass
from jaxtyping import PyTree

from ..data import Stored, resized
from ..numerics import Flag, PerRow
from ..objectives import (
    H_SIDE,
    W_SIDE,
    FixedPair,
    NewRows,
    Norm,
    Objective,
    Pair,
    Problem,
    Shapes,
    restrictions,
)
from ..programs import array_module, as_jax, possibly
from ..solvers import Solver
from .loop import State, Walk, start
from .result import Fit, Status, status_of
from .starts import named_start
from .stopping import StoppingRule


@register_dataclass
@dataclass(frozen=True)
class Job:
    """The arguments of `factorize` or `transform`, ready for the device. As pytrees, jobs can be batched.

    `X`, and all that goes with its rows and columns, may be padded beyond the `shapes`. `valid` says whether
    the traced numbers are in range, and `fused` is for `iterate`.
    """

    X: Stored
    objective: Objective
    solver: Solver
    shapes: Shapes
    rule: StoppingRule
    valid: Flag
    fixed: FixedPair = (None, None)
    norm: Norm = None
    # The name of a start, a pair, or the state of an earlier fit.
    init: str | Pair | State = "auto"
    key: Array | None = None
    new_rows: NewRows | None = None
    fused: bool = False

    def problem(self, caps: Sequence[PerRow] | None = None) -> Problem:
        return Problem.of(self.X, self.objective, self.fixed, self.norm, self.new_rows, caps)

    @property
    def signature(self) -> Hashable:
        limited = tuple((term.name, term.on) for term in restrictions(self.objective))  # type: ignore[attr-defined]
        solver = type(self.solver), self.solver.accelerate
        return *solver, self.norm, self.objective.simplex_sides, limited, self.objective.loss.estimates

    def first_pair(self, problem: Problem) -> Pair:
        """What its named start stands for."""
        assert isinstance(self.init, str)
        samples = np.int32(self.shapes.samples) if self.shapes.split is None else None
        return named_start(
            problem, self.init, self.shapes.rank, self.key, samples, self.solver.needs_positive_start
        )

    def first_state(self, problem: Problem) -> State:
        """Without any warm-up."""
        init = self.first_pair(problem) if isinstance(self.init, str) else self.init
        return start(problem, self.solver, self.rule, init)


def resized_pair(
    both: PyTree, shape: Sequence[int], mode: Literal["constant", "edge"] = "constant"
) -> PyTree:
    """What goes with `W` and what goes with `H`, padded or cut for data of this `shape`."""
    return resized(both[W_SIDE], shape[W_SIDE], mode), resized(both[H_SIDE], shape[H_SIDE], mode)


def resized_state(state: State, shape: Sequence[int]) -> State:
    walk = state.walk
    pair, previous, anchor = (resized_pair(p, shape) for p in (walk.pair, walk.previous, state.anchor.pair))
    walk = Walk(pair, previous, walk.momentum, resized_pair(walk.memory, shape, "edge"))
    return state.but(walk=walk, anchor=state.anchor._replace(pair=anchor))


def outcome(job: Job, state: State) -> Fit:
    """Without any padding, and without a state. Its arrays may be NumPy's."""
    xp, score, shape = array_module(), state.best.score, job.shapes[:2]
    invalid = ~job.valid | ~xp.isfinite(state.anchor.score.value)
    status = xp.where(invalid, Status.INVALID_INPUT.value, status_of(score, state.settled, state.diverged))
    W, H = state.best.pair if job.X.shape == shape else resized_pair(state.best.pair, shape)
    W, value, loss, kkt = W.T, score.value, score.loss, score.kkt
    if possibly(invalid):
        W, H, value, loss, kkt = (a + jnp.where(invalid, jnp.nan, 0) for a in (W, H, value, loss, kkt))
    steps, dispersion = xp.asarray(state.steps), state.best.parameters.dispersion
    return Fit(
        W, H, value, loss, kkt, steps, status.astype(np.int32), state.history, None, dispersion=dispersion
    )


def report(job: Job, state: State) -> Fit:
    """The result for users."""
    fit, shape = outcome(job, state), job.shapes[:2]
    # Going on needs no `best`, which is worth a copy of `W`.
    kept = state.but(best=None, signature=job.signature)
    kept = kept if job.X.shape == shape else resized_state(kept, shape)
    return _on_device(fit.but(W=None, H=None)).but(W=as_jax(fit.W), H=as_jax(fit.H), state=kept)


# Several times as fast as `device_put`, for arrays whose shapes never change.
_on_device = jax.jit(lambda tree: tree)


def by_sample(fit: Fit) -> PyTree:
    """The arrays that have an entry for each sample."""
    assert fit.state is not None
    walk = fit.state.walk
    return fit.W, [both[W_SIDE] for both in (walk.pair, walk.previous, walk.memory, fit.state.anchor.pair)]
