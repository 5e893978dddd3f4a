"""The objective as a function of `H`, for rows that are no longer at hand."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..numerics import Factor, diagonal_of, divide
from .feasible import Fixed
from .penalties import L2
from .problem import Half, Problem
from .row_losses import Size, SplitPartial, Squares
from .scale import Order
from .terms import H_SIDE, W_SIDE, Objective, Pair, SplitLoss


def _powers(loss: Any) -> tuple[Any, Any]:
    assert isinstance(loss, SplitLoss)
    return loss.powers()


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
        loss = problem.half(H_SIDE, pair).loss
        ridge = (problem.half(W_SIDE, pair).model(W).gradient * W).sum(axis=1, keepdims=True)
        if isinstance(loss, Squares):
            return cls(loss.gram, loss.cross, ridge, loss.size.mass)
        (push, pull, _), (p, q) = loss.split(H), _powers(problem.loss)
        return cls(divide(push, H**p), pull * H**q, ridge, loss.size.mass)

    def plus(self, other: "Summary", own: Any, others: Any) -> "Summary":
        return jax.tree.map(lambda a, b: own * a + others * b, self, other)

    def rescaled(self, lengths: Array, loss: Any) -> "Summary":
        """For the same fit, with each row of `H` divided by its length."""
        p, q = _powers(loss)
        push = self.push * (lengths * lengths.T if loss.squared else lengths ** (1 + p))
        return Summary(push, self.pull * lengths ** (1 - q), self.ridge * lengths**2, self.mass)

    def half(self, objective: Objective, fixed: Fixed | None, order: Order, H: Factor) -> Half:
        """What a solver needs to improve `H`. One row, with coefficients of one, stands in for all."""
        terms = [term for term in objective.terms if W_SIDE not in getattr(term, "sides", ())]
        if len(terms) < len(objective.terms):
            terms.append(L2((W_SIDE,), self.ridge.T))
        problem = Problem.of(jnp.zeros_like(H[:1]), Objective(tuple(terms)), (None, fixed), order)
        half, size = problem.half(H_SIDE, (jnp.ones_like(H[:, :1]), H)), Size(self.mass)
        if isinstance(half.loss, Squares):
            diagonal = diagonal_of(self.push)
            return replace(
                half, loss=replace(half.loss, size=size, gram=self.push, cross=self.pull, diagonal=diagonal)
            )
        return replace(half, loss=Bound(half.loss.loss, half.loss.X, half.G, size, self))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Bound(SplitPartial):
    summary: Summary

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        p, q = _powers(self.loss)
        push, pull = self.summary.push * F**p, divide(self.summary.pull, F**q)
        return push, pull, self._bounded_curvature(F, push, pull)

    def survey(self, F: Factor) -> tuple[Array, Factor, Factor]:
        push, pull, curvature = self.split(F)
        return jnp.zeros_like(F[0]), push - pull, curvature
