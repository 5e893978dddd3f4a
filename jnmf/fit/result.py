"""What a fit returns."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from ..data import readable
from ..inputs import MatrixLike
from ..numerics import Count, Flag, is_traced
from ..objectives import Score
from ..programs import Record, array_module
from .loop import State
from .stopping import CHECKS


class Status(enum.IntEnum):
    """How a fit ended, as given by `Fit.status`. It is an integer enumeration.

    Example:
        ```python
        if fit.status == jnmf.Status.MAX_STEPS:
            fit = jnmf.factorize(X, 3, init=fit)
        ```
    """

    CONVERGED = 0
    """It is settled: `kkt` is within `tol`, and the last half of the steps gained next to nothing."""
    MAX_STEPS = 1
    """It ran out of steps. Pass the fit as `init` to go on."""
    COLLAPSED = 2
    """Every component is zero although `X` is not, usually because a penalty is too strong."""
    DIVERGED = 3
    """The objective stopped being finite. The factors are the best that were seen before."""
    INVALID_INPUT = 4
    """A traced input was negative or not finite, or the objective was not finite at the start."""


def status_of(score: Score, settled: Flag, diverged: Flag) -> Count:
    xp = array_module()  # NumPy is slow to convert an enum, and quick with its value
    status = xp.where(settled, Status.CONVERGED.value, Status.MAX_STEPS.value)
    status = xp.where(score.live == 0, Status.COLLAPSED.value, status)
    return xp.where(diverged | ~xp.isfinite(score.value), Status.DIVERGED.value, status).astype(np.int32)


class History(NamedTuple):
    """The course of a fit, as given by `Fit.history`.

    The objective is recorded whenever convergence is checked. That is every 10 steps at first, and less often
    after the first 100.

    Attributes:
        steps: The number of steps that had been taken at each check.
        values: The value of the objective at each check.

    Example:
        ```python
        steps, values = fit.history
        ```
    """

    steps: Int[Array, " checks"]
    values: Float[Array, " checks"]


class Fit(Record):
    """The result of `factorize`: factors for which `X ≈ W @ H`, and how the fit ended.

    It is a JAX pytree, so a function under `jax.jit` or `jax.vmap` can return it.

    Attributes:
        W: The coefficients, samples x rank.
        H: The components, rank x features.
        value: The value of the whole objective, `objective(X, W, H)`.
        loss: The value of the loss alone, over the observed entries and without penalties.
        kkt: How far the factors are from meeting the Karush-Kuhn-Tucker conditions for a minimum. It does not
            depend on the units of `X`, it is zero at a stationary point, and `tol` bounds it.
        steps: How many steps were taken, including those of any fit that this one continued.
        dispersion: The estimated dispersion under `negative_binomial("estimate")`, and otherwise `None`.
        state: The solver's internal state, which lets `factorize(..., init=fit)` continue exactly.

    Example:
        ```python
        residual = X - fit.W @ fit.H
        print(fit.status.name, fit.steps, fit.loss)
        ```
    """

    W: Float[Array, "samples rank"]
    H: Float[Array, "rank features"]
    value: Float[Array, ""]
    loss: Float[Array, ""]
    kkt: Float[Array, ""]
    steps: Int[Array, ""]
    _status: Int[Array, ""]
    _history: Float[Array, " checks"]
    state: State | None
    dispersion: Float[Array, ""] | None = eqx.field(default=None, kw_only=True)

    def __setstate__(self, saved: dict[str, PyTree]) -> None:
        """A pickle whose state has other fields goes on from its factors."""
        current = set(getattr(saved["state"], "__dict__", ())) == set(State.__dataclass_fields__)
        vars(self).update({"dispersion": None} | (saved if current else saved | {"state": None}))

    def as_a[Result](self, kind: Callable[..., Result], *extras: PyTree) -> Result:
        """The same fit as another class of `Fit`, which has the fields `extras` besides."""
        shared = (getattr(self, field.name) for field in dataclasses.fields(Fit) if not field.kw_only)
        return kind(*shared, *extras, dispersion=self.dispersion)

    @property
    def _single(self) -> bool:
        return not is_traced((self._status, self._history)) and np.ndim(self._status) == 0

    @property
    def status(self) -> Status:
        """How the fit ended, as a `Status`.

        For a traced or batched fit it is an integer array, which can be compared with a `Status`.
        """
        return Status(int(self._status)) if self._single else self._status  # type: ignore[return-value]

    @property
    def converged(self) -> bool:
        """Whether the status is `Status.CONVERGED`."""
        return self.status == Status.CONVERGED

    @property
    def dead(self) -> Bool[Array, " rank"] | Flag:
        """For each component, whether it or its coefficients are all zero, so that it adds nothing."""
        used, shaped = ((readable(F) > 0).any(axis) for F, axis in [(self.W, -2), (self.H, -1)])
        return ~(used & shaped) if is_traced((used, shaped)) else ~(np.asarray(used) & np.asarray(shaped))

    @property
    def history(self) -> History:
        """The objective at each convergence check, as a `History`.

        For a traced or batched fit it has a fixed length, and is padded with step -1 and value NaN.
        """
        xp: ModuleType = jnp if is_traced((self.steps, self._history)) else np
        last = xp.asarray(self.steps)[..., None]
        checks, before = (
            a.reshape((1,) * self.steps.ndim + (-1,)) for a in (CHECKS, np.insert(CHECKS[:-1], 0, -1))
        )
        steps, reached = xp.minimum(checks, last), before < last
        if self._single:
            return History(steps[reached], xp.asarray(self._history)[reached])
        return History(xp.where(reached, steps, -1), xp.where(reached, self._history, np.nan))

    def __repr__(self) -> str:
        shapes = f"W={self.W.shape}, H={self.H.shape}"
        if not self._single or is_traced(self):
            return f"{type(self).__name__}({shapes})"
        dead = f", dead={np.flatnonzero(self.dead).tolist()}" if self.dead.any() else ""
        return (
            f"{type(self).__name__}({shapes}, status={self.status.name}, steps={self.steps}, "
            f"value={self.value:.6g}, kkt={self.kkt:.2g}{dead})"
        )


# What `init=` takes: the name of a start, a pair `(W, H)`, or an earlier fit.
Init = str | Sequence[MatrixLike] | Fit
