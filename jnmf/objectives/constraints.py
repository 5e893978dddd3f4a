"""The built-in constraints, and the penalties that are not smooth. Each is little more than its step."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..data import across
from ..inputs import MatrixLike, as_real, float_type, whole_number
from ..numerics import Factor, Flag, divide, is_traced, root, with_derivative_of
from . import images
from .feasible import Limits
from .lines import flattened, peaked, rising
from .naming import Labelled, with_names
from .proximal import Projection, ProximalPenalty
from .sides import NAMES, W_SIDE, Shapes, check_broadcast, side_of, turned
from .terms import ConstraintTerm, Objective, Term

# Newton steps for the length of a group. The first is exact if all its entries weigh alike.
GROUP_STEPS = 6
# Up to this rank, comparing all pairs of a sample's coefficients is faster than selecting the largest.
FEW_COMPONENTS = 16


class Bounds(Labelled, ConstraintTerm):  # type: ignore[misc]
    low: Array
    high: Array

    separable: ClassVar[bool] = True

    def allows_rescaling(self) -> Flag:
        return np.False_

    @property
    def limits(self) -> Limits:
        xp = jnp if is_traced(self) else np
        return Limits(*(turned(xp.atleast_2d(a), self.on) if a.ndim else a for a in (self.low, self.high)))

    @property
    def length(self) -> int | None:
        count = max(np.shape(limit)[-1] if np.ndim(limit) else 1 for limit in self.limits)
        return count if count > 1 else None

    def taken(self, places: np.ndarray) -> Self:
        def own(limit: Array) -> Array:
            return turned(limit[:, places] if limit.shape[1:] > (1,) else limit, self.on)

        low, high = map(own, self.limits)  # type: ignore[arg-type]
        return self.but(low=low, high=high)

    @property
    def tied_to_rows(self) -> bool:
        return self.on == "W" and self.length is not None

    def fitted_to(self, shapes: Shapes) -> Term:
        for name in ("low", "high"):
            check_broadcast(getattr(self, name).shape, shapes, self.side, f"{name} of bounds")
        return super().fitted_to(shapes)

    def valid(self) -> Flag:
        low, high = self.limits
        return ((low >= 0) & (low < np.inf) & (low <= high)).all()  # type: ignore[operator, union-attr]


class Monotone(Projection):
    increasing: bool = eqx.field(static=True)

    by_component: ClassVar[bool] = True
    takes_limits: ClassVar[bool] = True

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        return limits.clip(rising(Z, metric) if self.increasing else -rising(-Z, metric))


class Unimodal(Projection):
    by_component: ClassVar[bool] = True
    takes_limits: ClassVar[bool] = True
    convex: ClassVar[bool] = False
    traps: ClassVar[bool] = True

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        return limits.clip(peaked(Z, metric, *limits))


class TopK(Projection):
    """On `H`."""

    k: int = eqx.field(static=True)

    by_component: ClassVar[bool] = True
    convex: ClassVar[bool] = False
    traps: ClassVar[bool] = True

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        F = limits.clip(Z)
        return jnp.where(self.largest(root(metric) * F), F, 0)

    def largest(self, gains: Factor) -> Array:
        gains = turned(gains, self.on)
        places = lax.top_k(gains, self.k)[1]
        return turned(
            jnp.put_along_axis(jnp.zeros(gains.shape, bool), places, True, 1, inplace=False), self.on
        )

    def fitted_to(self, shapes: Shapes) -> Term:
        if self.k > (most := shapes.of(self.side)[1]):
            what = "the rank" if self.side == W_SIDE else "the number of features"
            raise ValueError(
                f"top_k cannot keep k={self.k} entries in each row of {self.on}: {what} is {most}."
            )
        return self


class TopComponents(TopK):
    """On `W`."""

    by_component: ClassVar[bool] = False
    separable: ClassVar[bool] = True
    name: ClassVar[str] = "TopK"

    def largest(self, gains: Factor) -> Array:
        if len(gains) > FEW_COMPONENTS:
            return super().largest(gains)
        order = np.arange(len(gains))[:, None]
        beats = (
            jnp.where(k < order, other[None] >= gains, other[None] > gains) for k, other in enumerate(gains)
        )
        return sum(beaten.astype(jnp.int32) for beaten in beats) < self.k  # type: ignore[return-value]


class TotalVariation(ProximalPenalty):
    """Along a line."""

    shape: tuple[int, ...] | None = eqx.field(static=True)

    by_component: ClassVar[bool] = True
    takes_limits: ClassVar[bool] = True
    majorises: ClassVar[bool] = True
    holds_scale: ClassVar[bool] = False
    traps: ClassVar[bool] = False

    def shaped(self, F: Factor) -> Array:
        return F.reshape(len(F), *(self.shape or F.shape[1:]))

    def value(self, F: Array) -> Array:
        F = self.shaped(turned(F, self.on))
        return sum(jnp.abs(jnp.diff(F, axis=axis)).sum() for axis in range(1, F.ndim))  # type: ignore[return-value]

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        return limits.clip(flattened(Z, metric, self.strength))

    def fitted_to(self, shapes: Shapes) -> Term:
        side = self.sides[0]
        if self.shape is not None and math.prod(self.shape) != shapes[side]:
            raise ValueError(
                f'total_variation on="{NAMES[side]}" has the shape {self.shape}, which holds '
                f"{math.prod(self.shape)} entries, but there are {shapes[side]} {shapes._fields[side]}."
            )
        return super().fitted_to(shapes)


class ImageVariation(TotalVariation):
    name: ClassVar[str] = "TotalVariation"

    def first_memory(self, F: Factor) -> PyTree:
        return jnp.zeros_like(F), jnp.zeros_like(F)

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        posed = self.shaped(Z), self.shaped(metric), self.strength
        return limits.clip(images.flattened_images(*posed, images.converged(*posed)).reshape(Z.shape))

    def step_from(self, memory: PyTree, Z: Factor, metric: Factor, limits: Limits) -> tuple[Factor, PyTree]:
        posed = self.shaped(Z), self.shaped(metric), self.strength
        forces = images.improved(*posed, jax.tree.map(self.shaped, memory))
        F, memory = jax.tree.map(
            lambda a: a.reshape(Z.shape), (images.flattened_images(*posed, forces), forces)
        )
        return limits.clip(F), memory


class GroupLasso(ProximalPenalty):
    """On `W`, where a group is a component."""

    by_component: ClassVar[bool] = True
    majorises: ClassVar[bool] = True
    traps: ClassVar[bool] = False

    def over_groups(self, F: Factor) -> Array:
        return F.sum(axis=1, keepdims=True)

    def value(self, F: Array) -> Array:
        return root(self.over_groups(turned(F, self.on) ** 2)).sum()

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        # Each entry shrinks by `length / (length + give)`, where `length` is that of its group afterwards.
        Z, give = limits.clip(Z), self.strength / metric
        alive = self.over_groups((metric * Z) ** 2) > self.strength**2

        def newton(length: Array) -> Array:
            share = divide(Z, length + give) ** 2
            total = self.over_groups(share)
            slope = self.over_groups(divide(share, length + give))
            return jnp.where(alive, length + divide(total * (root(total) - 1), slope), 0)

        # Newton's steps approach it from below, and no entry loses more than its `give`.
        length = lax.stop_gradient(root(self.over_groups(jnp.maximum(Z - give, 0) ** 2)))
        length = lax.stop_gradient(lax.fori_loop(0, GROUP_STEPS, lambda _, length: newton(length), length))
        length = with_derivative_of(length, newton(length))
        return Z * divide(length + 0 * Z, length + give)


class FeatureLasso(GroupLasso):
    """On `H`, where a group is a feature."""

    by_component: ClassVar[bool] = False
    separable: ClassVar[bool] = True
    name: ClassVar[str] = "GroupLasso"

    def over_groups(self, F: Factor) -> Array:
        return across(F)[None]

    def cost(self, F: Factor) -> Array:
        return self.strength * root(across(F * F))


def bounds(low: MatrixLike = None, high: MatrixLike = None, on: str = "H") -> Objective:
    """The constraint `low ≤ F ≤ high` on each entry of a factor `F`.

    Bounds set the scale of the factors, so the rows of `H` are not held at unit length.

    Args:
        low: The lower bound, as a non-negative number or an array that broadcasts to the factor. The default
            is zero.
        high: The upper bound, in the same form. The default is no limit.
        on: The factor that is bounded, `"W"` or `"H"`.

    Returns:
        An `Objective` that holds this constraint, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.bounds(high=1.0, on="H")
        ```
    """
    least, most = with_names(0.0 if low is None else low), with_names(np.inf if high is None else high)
    low, high = as_real(least.X, "low"), as_real(most.X, "high")
    if least.names and most.names and least.names != most.names:
        raise ValueError("low and high have different names. Give both the same ones, in the same order.")
    term = Bounds(low.astype(float_type(low.dtype)), high.astype(float_type(high.dtype)), on=on)
    if max(low.ndim, high.ndim) > 2 or any(
        1 not in pair and pair[0] != pair[1] for pair in zip(low.shape[::-1], high.shape[::-1], strict=False)
    ):
        raise ValueError(f"low {low.shape} and high {high.shape} must broadcast to one factor.")
    if not is_traced(term) and not term.valid():
        given = " and ".join(np.array2string(np.asarray(a), threshold=6) for a in (low, high))
        raise ValueError(f"bounds needs 0 ≤ low ≤ high, with a finite low, but they are {given}.")
    return Objective((term.named(least.names).named(most.names),))


def monotone(on: str = "H", increasing: bool = True) -> Objective:
    """The constraint that each component never falls, or never rises.

    Args:
        on: With `"H"`, each row of `H` is monotone along the features. With `"W"`, each column of `W` is
            monotone along the samples.
        increasing: `True` if the values may never fall, and `False` if they may never rise.

    Returns:
        An `Objective` that holds this constraint, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.monotone(on="H", increasing=False)
        ```
    """
    if increasing not in (True, False):
        raise ValueError(f"increasing must be True or False, not {increasing!r}.")
    return Objective((Monotone(bool(increasing), on=on),))


def unimodal(on: str = "H") -> Objective:
    """The constraint that each component rises to a single peak and then falls, as an elution profile does.

    Args:
        on: With `"H"`, each row of `H` has one peak along the features. With `"W"`, each column of `W` has
            one peak along the samples.

    Returns:
        An `Objective` that holds this constraint, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.unimodal(on="W")
        ```
    """
    return Objective((Unimodal(on=on),))


def top_k(k: int, on: str = "W") -> Objective:
    """The constraint that each row of a factor has at most `k` entries that are not zero.

    Args:
        k: The most non-zero entries in a row.
        on: With `"W"`, each sample uses at most `k` components. With `"H"`, each component has at most `k`
            features.

    Returns:
        An `Objective` that holds this constraint, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.top_k(2, on="W")
        ```
    """
    return Objective(((TopComponents if side_of(on) == W_SIDE else TopK)(whole_number(k, "k", 1), on=on),))


def total_variation(strength: ArrayLike, on: str = "H", shape: Sequence[int] | None = None) -> Objective:
    """The total variation penalty, which makes each component piecewise constant.

        strength · Σ |f − f′|

    The sum is over all pairs of neighbouring entries `f` and `f′` within a component.

    Args:
        strength: A non-negative number that multiplies the penalty.
        on: With `"H"`, neighbours are consecutive features. With `"W"`, they are consecutive samples.
        shape: `(height, width)` if those features or samples are the pixels of an image, row by row. Each
            pixel then has neighbours on four sides.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        along_a_line = jnmf.frobenius() + jnmf.total_variation(1.0, on="H")
        over_an_image = jnmf.frobenius() + jnmf.total_variation(1.0, on="H", shape=(4, 5))
        ```
    """
    if shape is not None:
        if np.ndim(shape) != 1 or len(shape) not in (1, 2):
            raise ValueError(f"shape must be (height, width), or None for a line, not {shape!r}.")
        shape = tuple(whole_number(size, "Each size in shape", 1) for size in shape)
    is_image = shape is not None and len(shape) == 2 and min(shape) > 1
    return Objective(((ImageVariation if is_image else TotalVariation)(shape, strength=strength, on=on),))


def group_lasso(strength: ArrayLike, on: str = "W") -> Objective:
    """The group lasso penalty, which sets whole columns of a factor to zero.

        strength · Σⱼ ‖F[:, j]‖₂

    Args:
        strength: A non-negative number that multiplies the penalty.
        on: With `"W"` it removes weak components, and with `"H"` it removes weak features.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.group_lasso(5.0, on="W")
        ```
    """
    return Objective(((GroupLasso if side_of(on) == W_SIDE else FeatureLasso)(strength=strength, on=on),))
