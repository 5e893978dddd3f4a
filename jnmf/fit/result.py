"""What a fit returns."""

import enum
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ..data import readable
from ..numerics import is_traced

MAX_STEPS = 10**9
# Checks come at multiples of this many steps.
STRIDE = 10


def _schedule() -> np.ndarray:
    """A check costs about a step, so they thin out. That also bounds the length of the history."""
    steps = [0]
    while steps[-1] < MAX_STEPS:
        steps.append(steps[-1] + STRIDE * (1 + steps[-1] // 100))
    return np.array(steps, np.int32)


CHECKS = _schedule()


class Status(enum.IntEnum):
    """How a fit ended."""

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


def status_of(W: Any, H: Any, mass: Any, converged: Any, diverged: Any) -> Any:
    """For factors as components x rows, and data of this `mass`. NumPy input compiles nothing."""
    xp: Any = jnp if is_traced(W) else np
    collapsed = ~((W.sum(axis=1) > 0) & (H.sum(axis=1) > 0)).any() & (mass > 0)
    status = xp.where(converged, Status.CONVERGED, Status.MAX_STEPS)
    status = xp.where(collapsed, Status.COLLAPSED, status)
    return xp.where(diverged, Status.DIVERGED, status).astype(np.int32)


class History(NamedTuple):
    """The objective at each convergence check."""

    steps: Any
    values: Any


class Fit(eqx.Module):
    """The result of `factorize`: `X ≈ W @ H`. It is a pytree, so it can leave `jit` and `vmap`.

    Attributes:
        W: The coefficients, samples x rank.
        H: The components, rank x features.
        value: `objective(X, W, H)`.
        loss: The misfit on the observed cells, without penalties.
        kkt: The scale-free stationarity residual, which `tol` bounds.
        steps: How many steps were taken, including those of a fit that this one continued.
        state: Opaque; it lets `factorize(..., init=fit)` continue exactly.
    """

    W: Float[Array, "samples rank"]
    H: Float[Array, "rank features"]
    value: Float[Array, ""]
    loss: Float[Array, ""]
    kkt: Float[Array, ""]
    steps: Int[Array, ""]
    _status: Int[Array, ""]
    _history: Float[Array, " checks"]
    state: Any

    def as_a(self, kind: Any, *extras: Any) -> Any:
        """The same fit as another class of `Fit`, which has the fields `extras` besides."""
        return kind(*(getattr(self, name) for name in Fit.__dataclass_fields__), *extras)

    def apart(self) -> tuple[Any, "Fit"]:
        """What has an entry for each sample, and the rest."""
        return (self.W, self.state), replace(self, W=None, state=None)  # type: ignore[arg-type]

    def joined(self, by_sample: Any) -> "Fit":
        return replace(self, W=by_sample[0], state=by_sample[1])

    @property
    def _single(self) -> bool:
        return not is_traced((self._status, self._history)) and np.ndim(self._status) == 0

    @property
    def status(self) -> Any:
        """A `Status`; when traced or batched, an integer array that compares with one."""
        return Status(int(self._status)) if self._single else self._status

    @property
    def converged(self) -> Any:
        return self.status == Status.CONVERGED

    @property
    def dead(self) -> Any:
        """Which components add nothing to `W @ H`."""
        used, shaped = ((readable(F) > 0).any(axis) for F, axis in [(self.W, -2), (self.H, -1)])
        return ~(used & shaped) if is_traced((used, shaped)) else ~(np.asarray(used) & np.asarray(shaped))

    @property
    def history(self) -> History:
        """When traced or batched it has a fixed length, padded with step -1 and value NaN."""
        xp: Any = jnp if is_traced((self.steps, self._history)) else np
        last = xp.asarray(self.steps)[..., None]
        checks, before = (
            a.reshape((1,) * self.steps.ndim + (-1,)) for a in (CHECKS, np.insert(CHECKS[:-1], 0, -1))
        )
        steps, reached = xp.minimum(checks, last), before < last
        if self._single:
            return History(steps[reached], np.asarray(self._history)[reached])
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
