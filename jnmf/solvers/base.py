"""What a solver is."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp

from ..data import across
from ..numerics import Factor, PerRow
from ..objectives import Half, Objective


class Move(NamedTuple):
    """The result of a half-step.

    `slope` points uphill from where it began, which tells whether momentum still helps. `gain` is
    about twice what each row had left to gain there.
    """

    F: Factor
    slope: Factor
    gain: PerRow


class Solver(eqx.Module):
    """One half-step. The other half is the same code on the transposed problem."""

    accelerate: eqx.AbstractVar[bool]

    # Whether an entry that starts at zero is slow to leave it, so that starts should be positive.
    needs_positive_start: ClassVar[bool] = False
    # Whether reverse mode can differentiate a half-step.
    unrolls: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def max_steps(self) -> int:
        """The default limit on steps."""

    @property
    def ignores_dead_components(self) -> bool:
        """Whether components that are held at zero leave its steps as they would be without them."""
        return True

    @property
    def rowwise(self) -> bool:
        """Whether it treats rows that stand alone one by one. Its memory of them is along a last axis."""
        return True

    @abc.abstractmethod
    def refusal(self, objective: Objective) -> str | None:
        """Why it cannot minimise `objective`, if it cannot."""

    @abc.abstractmethod
    def init(self, half: Half, F: Factor) -> Any:
        """What it remembers about one factor from step to step."""

    @abc.abstractmethod
    def update(self, half: Half, F: Factor, memory: Any) -> tuple[Move, Any]: ...

    def extrapolate(self, F: Factor, previous: Factor, momentum: Any, barrier: bool) -> Factor:
        """Where the next step starts. With a `barrier` in the loss, it must stay off zero."""
        return jnp.maximum(F + momentum * (F - previous), F / 2 if barrier else 0)

    def retreat(self, memory: Any) -> Any:
        """Called when accelerated steps have raised the objective."""
        return memory


def move_to(new: Factor, F: Factor, curvature: Any) -> Move:
    slope = curvature * (F - new)
    return Move(new, slope, across(slope * (F - new)))
