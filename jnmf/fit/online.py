"""The two halves of a step when the rows come in blocks: `W` from a block, and `H` from a summary."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ..data import Stored
from ..inputs import MatrixLike
from ..numerics import ROUNDING, Count, Factor, Flag, epsilon, hashed_noise
from ..objectives import (
    H_SIDE,
    W_SIDE,
    Fixed,
    Norm,
    Objective,
    Pin,
    Problem,
    Score,
    Shapes,
    Size,
    SplitLoss,
    Subproblem,
    Summary,
    WithUnits,
    pinned_norm,
    restrictions,
)
from ..programs import Record, program
from ..solvers import Momentum, MultiplicativeUpdates, Solver, as_move, default_solver, even_start, solve_rows
from .arguments import read_fixed
from .coefficients import ROW_LIMIT, solve_W

# Half-steps on a summary, which cost little beside reading a block.
SUMMARY_STEPS = 3
# Unless the loss is squared, a new start keeps every entry of H at this share of its row's mean, since
# the rows that it came from say little about rare features.
SMOOTHING = 0.1
# Multiplicative updates never part two components that are equal.
JITTER = 0.01


class Tally(NamedTuple):
    """Sums over rows: their `loss`, their `penalty` on `W`, and what is left to `gain` in `W`."""

    summary: Summary
    loss: Array
    penalty: Array
    gain: Array


class Online(Record):
    """An objective that is a sum over rows, plus penalties on `H`."""

    objective: Objective
    fixed: Fixed | None
    norm: Norm = eqx.field(static=True)

    @classmethod
    def of(cls, objective: Objective, shapes: Shapes, fixed: MatrixLike, normalize: str | None) -> "Online":
        loss = objective.loss
        faults = [
            *([f"the loss {loss.name}"] if not isinstance(loss, SplitLoss) else []),
            *(["an estimated dispersion"] if loss.estimates else []),
            *([f"an array in {loss.name}"] if isinstance(loss, WithUnits) and loss.units is not None else []),
            *(term.name for term in restrictions(objective)),
            *(term.name for term in objective.penalties if term.is_relative),
            *(["weights"] if loss.weights is not None else []),
            *(["a simplex on W"] if W_SIDE in objective.simplex_sides else []),
            *(["fixed entries of W"] if isinstance(fixed, tuple) and fixed[0] is not None else []),
            *(
                f"{term.name} on W"
                for term in objective.penalties
                if W_SIDE in term.sides and (term.tied_to_rows or not term.separable)
            ),
        ]
        if faults:
            raise ValueError(
                f"Learning from blocks of rows cannot take {' or '.join(faults)}. It takes a built-in loss, "
                "l1, l2 or overlap on W, and smooth penalties on H. For the rest, use factorize."
            )
        objective = objective.fitted_to(shapes)
        return cls(objective, read_fixed(fixed, shapes, objective)[H_SIDE], pinned_norm(objective, normalize))

    @property
    def solver(self) -> Solver:
        """A summary bounds a divergence in the way that multiplicative updates minimise."""
        return default_solver(self.objective) if self.objective.loss.squared else MultiplicativeUpdates()

    def _positive(self, H: Factor, share: float | None = None) -> Factor:
        if not self.objective.loss.squared:  # a summary forgets what pulls on an entry that is zero
            H = jnp.maximum(H, (share or epsilon(H) ** 2) * H.mean(axis=1, keepdims=True))
        return H if self.fixed is None else jnp.where(self.fixed.free, H, self.fixed.values)

    def _pinned(self, H: Factor) -> tuple[Factor, Array]:
        ones = jnp.ones_like(H[:, :1])
        if self.norm is None:
            return H, ones
        return Pin.of(self.norm, (None, self.fixed), self.objective).apply((ones, H))[::-1]

    @program
    def opening(self, H: Factor, from_few_rows: bool) -> Factor:
        """A start in which no component is zero and, if it is `from_few_rows`, no two are the same."""
        noise = hashed_noise(H.shape, H.dtype)
        H = jnp.where(H.any(axis=1, keepdims=True), H, jnp.where(H.any(), H.mean(), 1) * noise**2)
        if from_few_rows and not self.objective.loss.squared:
            H = self._positive(H, SMOOTHING) * (1 + JITTER * noise)
        return self._pinned(self._positive(H))[0]

    def _improved(self, subproblem: Subproblem, W: Factor, limit: Count) -> Factor:
        memory = self.solver.init(subproblem, W)
        return solve_rows(self.solver, subproblem, W, memory, self.objective.loss.row_tol, limit, brief=True)[
            0
        ]

    @program
    def row_losses(self, X: Stored, H: Factor, limit: Count) -> Array:
        subproblem = Problem.of(X, self.objective).subproblem(W_SIDE, (H, H))
        return subproblem.loss.values(self._improved(subproblem, even_start(subproblem), limit))

    @program
    def visit(self, X: Stored, count: Count, W: Any, H: Factor, limit: Count | None) -> tuple[Factor, Tally]:
        """Improve `W` for the first `count` rows by `limit` half-steps, or with `None`, solve for it.

        A row whose coefficients are all zero starts afresh.
        """
        problem = Problem.of(X, self.objective)
        subproblem, real = problem.subproblem(W_SIDE, (W, H)), jnp.arange(W.shape[1]) < count
        W = jnp.where(W.any(axis=0, keepdims=True), W, even_start(subproblem))
        if limit is None:
            W, _ = solve_W(problem, self.solver, (W, H), problem.loss.row_tol, np.int32(ROW_LIMIT), warm=True)
        else:
            W = self._improved(subproblem, W, limit)
        W = W * real[None]
        loss, gain = (jnp.where(real, rows, 0).sum() for rows in subproblem.survey(W))
        return W, Tally(Summary.of(problem, (W, H)), loss, subproblem.penalty(W), gain)

    @program
    def summarise(self, X: Stored, W: Factor, H: Factor) -> Summary:
        return Summary.of(Problem.of(X, self.objective), (W, H))

    @program
    def improve(self, summary: Summary, H: Factor) -> tuple[Factor, Array, Summary]:
        """A better `H`, the factors by which `W` must grow to match it, and the summary to match both."""
        subproblem = summary.subproblem(self.objective, self.fixed, self.norm, H)

        def step(_: Array, carry: tuple[Factor, PyTree]) -> tuple[Factor, PyTree]:
            move, memory = as_move(subproblem, *carry, self.solver.update(subproblem, *carry))
            return self._positive(move.F), memory

        # Damping for a penalty that is only linearised takes some steps to find.
        steps = SUMMARY_STEPS * (1 if subproblem.majorised else 10)
        new = lax.fori_loop(0, steps, step, (H, self.solver.init(subproblem, H)))[0]
        new, lengths = self._pinned(jnp.where(new.any(axis=1, keepdims=True), new, H))
        return new, lengths, summary.rescaled(lengths, self.objective.loss)

    @program
    def ahead(
        self, H: Factor, previous: Factor, momentum: Momentum, rose: Flag, last: Flag
    ) -> tuple[Factor, Momentum]:
        """Where the next pass is made. The `last` is made at `H` itself."""
        momentum = momentum.after_step(rose)
        H = self.solver.extrapolate(H, previous, momentum.now * ~last, self.objective.loss.barrier)
        return self._pinned(self._positive(H))[0], momentum

    @program
    def measure(self, tally: Tally, H: Factor) -> Score:
        """From a tally of all the rows at this `H`."""
        subproblem = tally.summary.subproblem(self.objective, self.fixed, self.norm, H)
        residual = tally.gain + subproblem.survey(H)[1].sum()
        own = sum(t.total((H, H)) for t in self.objective.penalties if W_SIDE not in t.sides)
        size = subproblem.loss.size
        kkt = jnp.where(residual == 0, 0, jnp.sqrt(residual / size.total().misfit(tally.loss)))
        misfit = Size(size.capped().sum()).misfit(tally.loss) / 2
        mass = size.mass.sum()
        live = jnp.where(mass > 0, (tally.summary.pull * H).any(axis=1).sum(), 1)
        return Score(
            tally.loss + tally.penalty + own, tally.loss, kkt, misfit, ROUNDING * epsilon(H) * mass, live
        )
