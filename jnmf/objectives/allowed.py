"""From an objective's constraints to where each factor may lie. What cannot hold together is refused."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics import Flag, hashed_noise, is_traced
from ..programs import eager_if_concrete, program
from .constraints import Bounds
from .feasible import Feasible, Fixed, Limits, Proximal
from .sides import NAMES, SIDES, W_SIDE, Shapes, turned
from .terms import Objective, Term


def simplex_axes(objective: Objective) -> tuple[int | None, int | None]:
    """The axis along which each factor must be projected. On `H` alone, the pin does the job."""
    sides = objective.simplex_sides
    return (0 if W_SIDE in sides else None), (1 if len(sides) == 2 else None)


def restrictions(objective: Objective, side: int | None = None) -> list[Term]:
    """Its bounds and its terms with a proximal step, on one factor or on either."""
    found = (term for term in objective.terms if isinstance(term, Bounds | Proximal))
    return [term for term in found if side is None or term.on == NAMES[side]]  # type: ignore[union-attr]


def feasible_for(objective: Objective, side: int, fixed: Fixed | None = None) -> Feasible:
    terms = restrictions(objective, side)
    limits = [term.limits for term in terms if isinstance(term, Bounds)]
    proximal = next((term for term in terms if isinstance(term, Proximal)), None)
    return Feasible(
        fixed, simplex_axes(objective)[side], functools.reduce(_both, limits) if limits else None, proximal
    )


def nearest_allowed(objective: Objective, side: int, F: np.ndarray, shapes: Shapes) -> np.ndarray:
    """For a factor, as users see it, that was put together from allowed ones. A simplex is not looked at."""
    terms = [term.fitted_to(shapes) for term in objective.constraints if term.side == side]
    if not terms:
        return F
    feasible, on = feasible_for(Objective(tuple(terms)), side), NAMES[side]
    return np.array(turned(program(Feasible.enter)(feasible, turned(F.astype(shapes.dtype), on)), on))  # type: ignore[arg-type]


def _both(a: Limits, b: Limits) -> Limits:
    xp = jnp if is_traced((a, b)) else np
    return Limits(xp.maximum(a.low, b.low), xp.minimum(a.high, b.high))


def check_together(objective: Objective) -> None:
    """Each factor has one exact step, so only bounds can be joined to another term without a gradient."""
    for side in SIDES:
        terms, feasible = restrictions(objective, side), feasible_for(objective, side)
        names = [term.name for term in terms] + ["Simplex"] * (feasible.axis is not None)
        limits, proximal = feasible.limits, feasible.proximal
        clash = sum(isinstance(term, Proximal) for term in terms) > 1 or (feasible.axis is not None and terms)
        if limits is not None and proximal is not None:
            clash = clash or not proximal.takes_limits or any(map(np.ndim, limits))
        if clash:
            raise ValueError(
                f"{' and '.join(names)} cannot hold together on {NAMES[side]}. Only bounds of single "
                "numbers go with another such term: monotone, unimodal or total_variation. For the rest, "
                "write one function that does it all, for jnmf.constraint or jnmf.prox."
            )
        if limits is not None and not is_traced(limits) and np.any(limits.low > limits.high):  # type: ignore[operator]
            raise ValueError(f"The bounds on {NAMES[side]} have no value in common.")


def check_fixed(objective: Objective, side: int, fixed: Fixed | None) -> Flag:
    """Raise if `fixed` entries and the constraints cannot both hold. If traced, return whether they can."""
    feasible = feasible_for(objective, side, fixed)
    if fixed is None or not feasible.restricted:
        return np.True_
    with eager_if_concrete(feasible):
        allowed, apart = _go_together(feasible)
    if is_traced(feasible):
        return allowed & apart
    names = " and ".join(term.name for term in restrictions(objective, side))
    if not allowed:
        raise ValueError(
            f"The fixed entries of {NAMES[side]} break {names}. Change them, or drop that constraint."
        )
    if not apart:
        raise ValueError(
            f"{names} ties fixed entries of {NAMES[side]} to free ones. Put the known values into that "
            "function, and not into fixed."
        )
    return np.True_


@program
def _go_together(feasible: Feasible) -> tuple[Flag, Flag]:
    """Whether a factor with the fixed entries can be allowed, and whether the step is exact with them."""
    assert feasible.fixed is not None
    free, values = feasible.fixed
    size, loose = jnp.where(values.any(), values.max(), 1), feasible._replace(fixed=None)
    Z = size * hashed_noise(values.shape, values.dtype) ** 2

    def close(a: Array, b: Array) -> Flag:
        return jnp.abs(a - b).max() <= 1e-5 * jnp.maximum(size, b.max())

    F = feasible.enter(Z)
    if feasible.proximal is None or feasible.proximal.takes_any_metric:
        return close(loose.enter(F), F), jnp.array(True)
    # A user's step knows nothing of fixed entries, so the free ones must not depend on them.
    return close(loose.enter(F), F), close(
        *(jnp.where(free, loose.project(A), 0) for A in (Z, feasible.hold(Z)))
    )
