"""The objective as a function of `H`, for rows that are no longer at hand."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..numerics import Factor, Real, diagonal_of, divide
from .divergences import Divergence
from .feasible import Fixed
from .penalties import L2
from .problem import Problem
from .row_losses import SplitRowLoss, SquaredRowLoss
from .scale import Norm
from .sides import H_SIDE, W_SIDE, Pair
from .sizes import Size
from .subproblem import Subproblem
from .terms import LossTerm, Objective, SplitLoss


class Summary(NamedTuple):
    """Sums over rows, so summaries add. Together they bound the objective from above.

    For a squared loss `push` is `WᵀW` and `pull` is `WᵀX`, which is exact. For any other they are the
    two parts of the gradient, scaled to `H = 1`. `ridge` is what lengthening a row of `H` costs in
    penalties on `W`, and `mass` is each feature's size.
    """

    push: Array
    pull: Factor
    ridge: Array
    mass: Array

    @classmethod
    def of(cls, problem: Problem, pair: Pair) -> "Summary":
        W, H = pair
        loss = problem.subproblem(H_SIDE, pair).loss
        ridge = (problem.subproblem(W_SIDE, pair).quadratic(W).gradient * W).sum(axis=1, keepdims=True)
        if isinstance(loss, SquaredRowLoss):
            return cls(loss.gram, loss.cross, ridge, loss.size.mass)
        assert isinstance(loss, SplitRowLoss)
        (push, pull, _), (p, q) = loss.split(H), loss.loss.powers()
        return cls(divide(push, H**p), pull * H**q, ridge, loss.size.mass)

    def plus(self, other: "Summary", own: Real, others: Real) -> "Summary":
        return jax.tree.map(lambda a, b: own * a + others * b, self, other)

    def rescaled(self, lengths: Array, loss: LossTerm) -> "Summary":
        """For the same fit, with each row of `H` divided by its length."""
        assert isinstance(loss, SplitLoss)
        p, q = loss.powers()
        push = self.push * (lengths * lengths.T if loss.squared else lengths ** (1 + p))
        return Summary(push, self.pull * lengths ** (1 - q), self.ridge * lengths**2, self.mass)

    def subproblem(self, objective: Objective, fixed: Fixed | None, norm: Norm, H: Factor) -> Subproblem:
        """What a solver needs to improve `H`. One row, with coefficients of one, stands in for all."""
        on_H = objective.without_penalties(on=["W"])
        if len(on_H.terms) < len(objective.terms):
            on_H += L2(strength=self.ridge.T, on="W")
        problem = Problem.of(jnp.zeros_like(H[:1]), on_H, (None, fixed), norm)
        blank = problem.subproblem(H_SIDE, (jnp.ones_like(H[:, :1]), H))
        loss, X, G, size = objective.loss, blank.loss.X, blank.loss.G, Size(self.mass)
        if isinstance(loss, Divergence):
            return replace(blank, loss=Bound(loss, X, G, size, self))
        return replace(
            blank, loss=SquaredRowLoss(loss, X, G, size, self.pull, diagonal_of(self.push), self.push)
        )


@dataclass(frozen=True)
class Bound(SplitRowLoss):
    summary: Summary

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        p, q = self.loss.powers()
        push, pull = self.summary.push * F**p, divide(self.summary.pull, F**q)
        return push, pull, self._bounded_curvature(F, push, pull)

    def survey(self, F: Factor) -> tuple[Array, Factor, Factor]:
        push, pull, curvature = self.split(F)
        return jnp.zeros_like(F[0]), push - pull, curvature
