"""What a solver is."""

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..data import across
from ..numerics import Factor, PerRow
from ..objectives import Objective, Subproblem, simplex_axes
from ..programs import Record, same_shapes


class Move(NamedTuple):
    """What the `update` of a built-in solver returns: the new factor, with what it learnt on the way.

    A solver of your own can return just the new factor.

    Attributes:
        F: The new factor.
        uphill: A direction like the gradient where the step began. It tells whether momentum still helps.
        gain: For each column of `F`, about twice what was left to gain there.

    Example:
        ```python
        class HalfwayHALS(jnmf.HALS):
            def update(self, subproblem, F, memory):
                move, memory = super().update(subproblem, F, memory)
                return (F + move.F) / 2, memory

        fit = jnmf.factorize(X, 3, solver=HalfwayHALS())
        ```
    """

    F: Factor
    uphill: Factor
    gain: PerRow

    @classmethod
    def to(cls, new: Factor, F: Factor, curvature: Array) -> "Move":
        """For a step from `F` that is about as long as this `curvature` allows."""
        uphill = curvature * (F - new)
        return cls(new, uphill, across(uphill * (F - new)))


class Solver(Record):
    """The base class of every solver. A subclass needs to define only `update`, which improves one factor.

    jnmf calls `update` for `W` and `H` in turn, adds momentum, and decides when to stop. A subclass may
    override the attributes below.

    Attributes:
        accelerate: Whether jnmf adds momentum. The default is `True`.
        max_steps: The limit on steps where `factorize` is given none. The default is 20,000.

    Example:
        ```python
        class Jacobi(jnmf.Solver):
            def update(self, subproblem, F, memory):
                metric = len(F) * subproblem.curvature(F)
                return subproblem.project(F - subproblem.gradient(F) / metric, metric), memory

        fit = jnmf.factorize(X, 3, solver=Jacobi())
        ```
    """

    accelerate = True

    # Whether an entry that starts at zero is slow to leave it, so that starts should be positive.
    needs_positive_start: ClassVar[bool] = False
    # Whether reverse mode can differentiate a half-step.
    unrolls: ClassVar[bool] = True

    @abc.abstractmethod
    def update(self, subproblem: Subproblem, F: Factor, memory: PyTree) -> tuple[Factor | Move, PyTree]:
        """Improve one factor while the other is held fixed. It is traced by JAX.

        Args:
            subproblem: The objective as a function of this factor.
            F: The factor, with one row for each component. It is `W.T` or `H`.
            memory: What the last `update` of this factor returned, or at first what `init` returned.

        Returns:
            A pair of the new factor and the memory for the next call. Both must keep their shapes.
        """

    def init(self, subproblem: Subproblem, F: Factor) -> PyTree:
        """Return the first memory for one factor, as a pytree of arrays. The default is `None`.

        Args:
            subproblem: The objective as a function of this factor.
            F: The factor at the start, with one row for each component.
        """
        return None

    def refusal(self, objective: Objective) -> str | None:
        """Return the reason why this solver cannot minimise `objective`, or `None` if it can.

        The reason becomes part of the error that `factorize` raises. By default every objective is accepted.
        """
        return None

    @property
    def max_steps(self) -> int:
        return 20_000

    @property
    def treats_rows_alone(self) -> bool:
        """Whether neither other rows nor dead components change its step for a row that stands alone.

        It may then be given tiles of rows, empty rows and spare components. Its memory of rows lies along a
        last axis.
        """
        return False

    def extrapolate(self, F: Factor, previous: Factor, momentum: Array, barrier: bool) -> Factor:
        """Where the next step starts. With a `barrier` in the loss, it must stay off zero."""
        return jnp.maximum(F + momentum * (F - previous), F / 2 if barrier else 0)

    def retreat(self, memory: PyTree) -> PyTree:
        """Called when accelerated steps have raised the objective."""
        return memory


class BuiltIn(Solver):
    @property
    def treats_rows_alone(self) -> bool:
        return is_built_in(self)


def is_built_in(solver: Solver) -> bool:
    """A user's subclass of a built-in solver is the user's."""
    return BuiltIn in type(solver).__bases__


def refusal_of_simplex(objective: Objective) -> str | None:
    """For solvers that change one entry of a row at a time."""
    projected = any(axis is not None for axis in simplex_axes(objective))
    return "it cannot keep a simplex on W" if projected else None


def as_move(subproblem: Subproblem, F: Factor, memory: PyTree, result: PyTree) -> tuple[Move, PyTree]:
    """For the `result` of an update from `F`. A bare factor may be a short step, so its gain is redone."""
    new, next_memory = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
    if isinstance(new, Move):
        return new, next_memory
    if getattr(new, "shape", None) != F.shape:
        raise ValueError(f"update must return (F, memory), with F of shape {F.shape}, not {result}.")
    if not same_shapes(memory, next_memory):
        raise ValueError(
            f"update got the memory {memory}, but returned {next_memory}. Let init return one like that."
        )
    new, curvature = (
        subproblem.feasible.enter(jnp.maximum(jnp.asarray(new, F.dtype), 0)),
        subproblem.curvature(F),
    )
    return Move.to(new, F, curvature)._replace(
        gain=subproblem.gain(F, subproblem.gradient(F), curvature)
    ), next_memory
