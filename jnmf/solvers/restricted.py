"""Descent on a quadratic model of a subproblem whose factor has bounds or a proximal step."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..data import Coupling, across, descend, pick, place
from ..numerics import Factor, PerRow, cosines, diagonal_of, divide, dot, root
from ..objectives import Quadratic, Subproblem
from .coordinates import SWEEPS, off_diagonal, order_of

# Proximal-gradient steps on a model. They take no pass over `X`.
STEPS = 4
# No step is more than this many times as long as the Hessian's diagonal allows.
LONGEST = 1e3


class Memory(NamedTuple):
    """What the proximal step hands on, and by what each row's next proximal-gradient step is divided."""

    of_step: PyTree
    shortening: PerRow


def first_memory(subproblem: Subproblem, F: Factor) -> Memory | None:
    proximal = subproblem.feasible.proximal
    return None if proximal is None else Memory(proximal.first_memory(F), 0 * F[0] + 1)


@dataclass(frozen=True)
class QuadraticModel:
    """The smooth terms near `F`. Their Hessian has this `diagonal`, and the `couplings` off it."""

    subproblem: Subproblem
    F: Factor
    gradient: Factor
    diagonal: Factor
    couplings: list[Coupling]

    @classmethod
    def of(
        cls, subproblem: Subproblem, F: Factor, gradient: Factor, curvature: Factor, penalty: Quadratic
    ) -> Self:
        """The loss has this `gradient`. Its `gram`, rescaled to each row's `curvature`, is the Hessian."""
        between, scale = off_diagonal(cosines(subproblem.loss.gram)), root(curvature)
        couplings = [Coupling(between * scale * scale.T) if scale.shape[1] == 1 else Coupling(between, scale)]
        diagonal = curvature + penalty.diagonal + jnp.zeros_like(F)
        if penalty.gram is not None:
            couplings.append(Coupling(off_diagonal(penalty.gram)))
            diagonal += diagonal_of(penalty.gram)
        return cls(subproblem, F, gradient + penalty.gradient, subproblem.metric(diagonal), couplings)

    def pull(self, change: Factor) -> Factor:
        pulls = [
            dot("kl,ln->kn", A, change) if S is None else S * dot("kl,ln->kn", A, S * change)
            for A, S in self.couplings
        ]
        return sum(pulls[1:], pulls[0])

    def along(self, change: Factor) -> PerRow:
        """Each row's second derivative in the direction `change`."""
        return across(change * (self.diagonal * change + self.pull(change)))

    def descended(
        self, turn: Array, memory: Memory | None, lower: Factor | float = 0.0
    ) -> tuple[Factor, Memory | None]:
        """An allowed factor at which the model is lower. Under bounds alone, it is not below `lower`."""
        proximal = self.subproblem.feasible.proximal
        if memory is not None and proximal is not None and not proximal.by_component:
            return self._by_gradient_steps(memory)
        F, of_step = self._by_sweeps(turn, memory and memory.of_step, lower + jnp.zeros_like(self.F))
        return F, memory and memory._replace(of_step=of_step)

    def _by_sweeps(self, turn: Array, of_step: PyTree, lower: Factor) -> tuple[Factor, PyTree]:
        """Coordinate descent, in which each component takes its own exact step."""
        feasible = self.subproblem.feasible

        def allowed(k: Array, target: PerRow, memory: PyTree) -> tuple[PerRow, PyTree]:
            own, metric, least = jax.tree.map(lambda a: pick(a, k)[None], (memory, self.diagonal, lower))
            row, own = feasible.component(k).project_from(own, target[None], metric, least)
            return row[0], jax.tree.map(lambda a, b: place(a, b[0], k), memory, own)

        sweeps = SWEEPS if feasible.proximal is None else 1  # a proximal step costs more than a sweep gains
        order = order_of(len(self.F), turn)[: len(self.F) * sweeps]
        offset = self.F + (self.pull(self.F) - self.gradient) / self.diagonal
        return descend(self.F, order, self.couplings, offset, 1 / self.diagonal, allowed, of_step)

    def _by_gradient_steps(self, memory: Memory) -> tuple[Factor, Memory]:
        """Each suits the curvature that the last one met (Barzilai and Borwein), and must descend."""
        feasible, pooled = self.subproblem.feasible, self.pooled
        metric = feasible.usable(self.diagonal)

        def step(_: Array, carry: tuple[Factor, Factor, Array]) -> tuple[Factor, Factor, Array]:
            F, gradient, shortening = carry
            new = feasible.project(F - gradient / (shortening * metric), shortening * metric)
            change = new - F
            turned = self.diagonal * change + self.pull(change)
            bend = pooled(across(change * turned))
            met = divide(bend, pooled(across(metric * change * change)), shortening)
            rise = pooled(across(gradient * change)) + bend / 2 + self.extra_cost(new, F)
            taken = (met <= shortening) | (rise < 0)
            following = lax.stop_gradient(jnp.maximum(met, jnp.where(taken, 1 / LONGEST, 2 * shortening)))
            return jnp.where(taken, new, F), jnp.where(taken, gradient + turned, gradient), following

        first = memory.shortening[None, : 1 if feasible.ties_rows else None]
        F, _, shortening = lax.fori_loop(
            0, STEPS, step, (self.F, self.gradient + jnp.zeros_like(self.F), first)
        )
        return F, memory._replace(shortening=shortening[0] + 0 * memory.shortening)

    def extra_cost(self, new: Factor, old: Factor) -> Array:
        """In the proximal term, as `pooled` gives it."""
        proximal = self.subproblem.feasible.proximal
        assert proximal is not None
        return (proximal.cost(new) - proximal.cost(old)).reshape(1, -1)

    def pooled(self, per_row: PerRow) -> Array:
        """As one line: a number for each row, or their sum if the proximal step ties them together."""
        return per_row.sum(keepdims=True)[None] if self.subproblem.feasible.ties_rows else per_row[None]
