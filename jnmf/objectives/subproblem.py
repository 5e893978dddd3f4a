"""What a solver sees: the objective as a function of one factor."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..data import across
from ..numerics import Factor, Flag, PerRow, divide, mean_of_positive, positive, with_derivative_of
from .feasible import Feasible, Proximal
from .quadratic import Quadratic
from .row_losses import RowLoss
from .scale import Pin
from .sides import W_SIDE, Pair
from .terms import PenaltyTerm, acting

# A quadratic's slope along a step grows by twice its excess. One that grows by this much more has met a
# barrier.
STEEPEST = 100


@dataclass(frozen=True)
class Subproblem:
    """The objective as a function of one factor `F`, while the other factor is held fixed.

    jnmf passes one to `Solver.update`, and you never build one yourself. `F` has a row for each component. It
    is `W.T` in the first half of a step and `H` in the second, so the same update serves both factors. The
    methods `value`, `gradient`, `curvature` and `project` are all that a solver needs.

    Example:
        ```python
        class Jacobi(jnmf.Solver):
            def update(self, subproblem, F, memory):
                metric = len(F) * subproblem.curvature(F)
                step = subproblem.gradient(F) / metric
                return subproblem.project(F - step, metric), memory
        ```
    """

    side: int
    loss: RowLoss
    feasible: Feasible
    # The pin, if moving `F` rescales both factors and so touches every penalty.
    pin: Pin | None
    # The penalties that change with `F`.
    penalties: tuple[PenaltyTerm, ...]

    def value(self, F: Factor) -> Array:
        """Return the objective at `F`, as one number.

        It leaves out terms that do not depend on `F`, and any penalty that `project` takes care of.
        """
        return self.loss.values(F).sum() + self.penalty(F)

    def gradient(self, F: Factor) -> Factor:
        """Return the gradient of `value` at `F`, with the shape of `F`."""
        return self.loss.gradient(F) + self.quadratic(F).gradient

    def curvature(self, F: Factor) -> Factor:
        """Return the diagonal of the Hessian at `F`, made positive, with the shape of `F`.

        Penalties of your own do not count towards it. Where a constraint of your own needs the same metric
        for many entries, they all get the largest of their values.
        """
        diagonal = self.loss.curvature(F) + self.quadratic(F).diagonal + jnp.zeros_like(F)
        return self.feasible.usable(self.metric(diagonal))

    def metric(self, curvature: Factor) -> Factor:
        """A positive `curvature`. Under a proximal step, entries that have none get a usual one."""
        if self.feasible.proximal is not None:
            usual = mean_of_positive(curvature)
            curvature = jnp.where(curvature > 0, curvature, jnp.where(usual > 0, usual, usual.max()))
        return positive(curvature)

    def project(self, Z: Factor, metric: Array | float = 1.0) -> Factor:
        """Return the allowed factor `F` that minimises `Σ metric · (F − Z)²`.

        The result is non-negative, and keeps any fixed entries and constraints. If there is a penalty that is
        not smooth, this is also its proximal step.

        Args:
            Z: The proposed factor, which may have negative entries.
            metric: A positive number, or a positive array that broadcasts to `Z`. After a gradient step, it
                is one over the step size. Under a `constraint` or a `prox`, it must be a multiple of
                `curvature`.
        """
        return self.feasible.project(Z, metric)

    @property
    def majorised(self) -> bool:
        """Whether `quadratic` lies above the penalty everywhere."""
        ridges = self.pin is None or (self.pin.norm == 2 and all(t.on == "W" for t in self.penalties))
        return ridges and all(term.majorises for term in self._smooth)

    @property
    def _smooth(self) -> tuple[PenaltyTerm, ...]:
        """The penalties that the proximal step does not take care of. A pin makes them all count."""
        return tuple(
            term for term in self.penalties if self.pin is not None or not isinstance(term, Proximal)
        )

    @property
    def _stepped(self) -> tuple[PenaltyTerm, ...]:
        """Those of them that the proximal step takes as they would be without the pin."""
        return tuple(term for term in self._smooth if isinstance(term, Proximal) and self.side in term.sides)

    @property
    def curved(self) -> Flag:
        """Whether the penalty is more than linear in `F`."""
        curved = acting(term for term in self.penalties if self.side in term.sides and not term.linear)
        return (curved if self.pin is None else curved | (self.pin.components & acting(self.penalties))).any()

    @property
    def separable(self) -> bool:
        """Whether each row's problem stands alone."""
        terms = all(term.separable for term in self.penalties if self.side in term.sides)
        return terms and self.majorised and not self.feasible.ties_rows

    def pooled(self, per_row: Array) -> Float[Array, "1 #rows"]:
        """As one line: a number for each row if they stand alone, and otherwise their sum."""
        return per_row[None] if self.separable else per_row.sum(keepdims=True)[None]

    def _pair(self, F: Factor) -> Pair:
        pair = (F, self.loss.G) if self.side == W_SIDE else (self.loss.G, F)
        return pair if self.pin is None else self.pin.apply(pair)

    def penalty(self, F: Factor) -> Array:
        total = sum((term.total(self._pair(F)) for term in self._smooth), jnp.zeros((), F.dtype))
        return total - sum(term.total((F, F)) for term in self._stepped)

    def quadratic(self, F: Factor) -> Quadratic:
        """The penalties near `F`."""
        if not self._smooth:
            return Quadratic()
        W, H = pair = self._pair(F)

        def of_side(side: int, terms: Iterable[PenaltyTerm] = self._smooth, at: Pair = pair) -> Quadratic:
            parts = (term.quadratic(at, side) for term in terms if side in term.sides)
            return functools.reduce(Quadratic.plus, parts, Quadratic())

        own = of_side(self.side, (term for term in self._smooth if not isinstance(term, Proximal)))
        stepped = of_side(self.side, self._stepped).gradient
        if self.pin is None:
            return own
        # Lengthening a row of H grows its column of W, which costs a ridge, and dilutes the row.
        ridge = (of_side(W_SIDE).gradient * W).sum(axis=1, keepdims=True)
        relief, normal = ((own.gradient + stepped) * H).sum(axis=1, keepdims=True), self.pin.normal(H)
        gradient = own.gradient + (ridge - relief) * normal
        pull = own.pull + (jnp.maximum(-ridge, 0) + jnp.maximum(relief, 0)) * normal
        curved = self.pin.components & (self.pin.norm == 2)
        diagonal = own.diagonal + jnp.where(curved, jnp.maximum(ridge, 0), 0)
        shrink = divide(1, self.pin.lengths(F), 1)
        gram = None if own.gram is None else own.gram * shrink * shrink.T
        gradient *= shrink
        if self._stepped:  # at a pinned F these two cancel, but their derivatives do not
            unpinned = of_side(self.side, self._stepped, (F, F)).gradient
            gradient += with_derivative_of(jnp.zeros_like(F), stepped * shrink - unpinned)
        return Quadratic(gradient, pull * shrink, diagonal * shrink**2, gram)

    def excess(self, F: Factor, change: Factor, gradient: Factor) -> tuple[PerRow, PerRow]:
        """That of the loss, whose `gradient` this is. It is infinite for a step that would stall the next.

        Where entries share their steps, that is one which takes a prediction next to zero under a barrier.
        """
        excess, size = self.loss.excess(F, change, gradient)
        if not (self.loss.loss.barrier and self.feasible.shares_steps):
            return excess, size
        steeper = across((self.loss.gradient(F + change) - gradient) * change)
        return jnp.where(steeper > STEEPEST * jnp.abs(excess) + self.loss.size.mass, jnp.inf, excess), size

    def gain(self, F: Factor, gradient: Factor, curvature: Factor) -> PerRow:
        """Twice what each row would gain by a diagonal Newton step."""
        curvature = self.metric(curvature)
        step = self.feasible.step(F, gradient, curvature)
        if (
            self.feasible.axis is not None or self.feasible.proximal is not None
        ):  # the constraint's force would drown the rest
            return across(curvature * step * step)
        return across(step * (2 * gradient - curvature * step))

    def survey(self, F: Factor) -> tuple[PerRow, PerRow]:
        """Each row's loss, and its squared residual: the length of a diagonal Newton step."""
        values, gradient, curvature = self.loss.survey(F)
        if self.penalties:  # they alone move an entry that the loss does not see
            curvature = jnp.where(curvature > 0, curvature, mean_of_positive(curvature))
        curvature = self.metric(curvature)
        step = self.feasible.step(F, gradient + self.quadratic(F).gradient, curvature)
        return values, across(curvature * step * step)
