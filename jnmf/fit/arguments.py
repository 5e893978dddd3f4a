"""Reading the arguments of `factorize` and `transform`. Bad ones raise before any work."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..data import Stored, as_matrix, as_sharded, as_stored, is_complete, require_memory, stored_bytes
from ..inputs import as_real, non_negative, read_key, whole_number
from ..numerics import is_traced
from ..objectives import H_SIDE, NAMES, W_SIDE, Fixed, Objective, Shapes
from .result import MAX_STEPS, Fit
from .starts import OVERSAMPLING, STARTS

# The most arrays the size of the factors that are alive at once, as measured under Frobenius and KL.
FACTOR_COPIES, DIVERGENCE_COPIES = 12, 20


def check_objective(objective: Any, allow_negative: bool) -> None:
    if not isinstance(objective, Objective):
        raise ValueError(
            f"objective must be built from terms, like jnmf.kl() + jnmf.l1(0.1, on='W'), not {objective!r}."
        )
    if allow_negative and not objective.loss.takes_negative:
        raise ValueError(
            f"{objective.loss.name} is not defined for negative data. With allow_negative, use "
            "jnmf.frobenius() or jnmf.huber(delta)."
        )


def read_problem(
    X: Any, rank: int, objective: Any, allow_negative: bool, new_rows: bool = False
) -> tuple[Stored, Objective, Shapes]:
    check_objective(objective, allow_negative)
    X = as_sharded(as_matrix(X, "X", sharded=True))
    shapes = Shapes.read(X, rank)
    lines = (shapes.samples if shapes.split is None else shapes.split.each) + shapes.features
    width = rank + OVERSAMPLING
    copies = FACTOR_COPIES if objective.loss.squared else DIVERGENCE_COPIES
    numbers = (copies * rank + 3 * OVERSAMPLING) * lines + 6 * width * width
    require_memory(
        stored_bytes(X) + numbers * shapes.dtype.itemsize,
        f"Factorizing a {shapes.samples:,} x {shapes.features:,} matrix at rank {rank:,}",
    )
    objective = objective.fitted_to(shapes)
    stored = as_stored(X, frozen=objective.loss.weights is None)
    # In a fit, a column with no weight at all is left out. To a new row it is missing like any other.
    if objective.loss.shrinks and is_complete(stored, objective.loss.weights, new_rows):
        objective = objective.with_loss(replace(objective.loss, shrinks=False))
    return stored, objective, shapes


def read_factor(value: Any, name: str, shape: tuple[int, int], dtype: Any) -> Any:
    factor = non_negative(value, name)
    if factor.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, but has {factor.shape}. W is samples x rank, and H is "
            "rank x features."
        )
    return factor.astype(dtype)


def read_start(init: Any, key: Any, shapes: Shapes, signature: Any) -> tuple[str | None, Any]:
    """The name of the start and its key; or no name, and a pair or a state."""
    if isinstance(init, str) and init in STARTS:
        return init, read_key(key) if init == "random" else None
    if isinstance(init, Fit):
        alike = (init.W.shape, init.H.shape, init.W.dtype) == (*map(shapes.of, (0, 1)), shapes.dtype)
        if alike and init.state is not None and init.state.signature == signature:
            return None, init.state
        init = (init.W, init.H)
    if not isinstance(init, tuple | list) or len(init) != 2:
        names = ", ".join(f'"{name}"' for name in STARTS)
        given = repr(init) if isinstance(init, str) else f"a {type(init).__name__}"
        raise ValueError(f"init must be one of {names}, a pair (W, H) or a Fit, not {given}.")
    return None, tuple(
        read_factor(F, f"init's {NAMES[side]}", shapes.of(side), shapes.dtype) for side, F in enumerate(init)
    )


def read_steps(max_steps: Any) -> Any:
    if is_traced(max_steps):
        return jnp.minimum(max_steps, MAX_STEPS).astype(jnp.int32)
    return np.int32(min(whole_number(max_steps, "max_steps", 0), MAX_STEPS))


def read_fixed(fixed: Any, shapes: Shapes, objective: Objective) -> tuple[Fixed | None, Fixed | None]:
    """`fixed` is the known part of `H`, or a pair of those of `W` and `H`. NaN marks what is free."""
    parts = fixed if isinstance(fixed, tuple) else (None, fixed)
    if len(parts) != 2:
        raise ValueError("fixed must be known rows of H, or a pair (of W, of H) in which one may be None.")
    W, H = (None if part is None else _read_known(part, side, shapes) for side, part in enumerate(parts))
    for side in objective.simplex_sides:
        _check_simplex((W, H), side, alone=objective.simplex_sides == {H_SIDE})
    return W, H


def _read_known(part: Any, side: int, shapes: Shapes) -> Fixed:
    name = f"fixed {NAMES[side]}"
    known = as_real(part, name).astype(shapes.dtype)
    xp = jnp if is_traced(known) else np
    lines = xp.asarray(known).T if side == W_SIDE else xp.asarray(known)
    if known.ndim != 2 or len(lines) > shapes.rank or lines.shape[1] != shapes[side]:
        raise ValueError(
            f"{name} must have shape {shapes.of(side)}, or hold only the first components of that, "
            f"but has {known.shape}. Put NaN in the entries that are to be learnt."
        )
    non_negative(xp.where(xp.isnan(known), 0, known), name)
    lines = xp.pad(lines, ((0, shapes.rank - len(lines)), (0, 0)), constant_values=np.nan)
    return Fixed(xp.isnan(lines), xp.where(xp.isnan(lines), 0, lines))


def _check_simplex(fixed: tuple[Fixed | None, Fixed | None], side: int, alone: bool) -> None:
    if is_traced(fixed):
        return
    own = fixed[side]
    if own is not None:
        sums, complete = own.values.sum(axis=side), ~own.free.any(axis=side)
        wrong = (sums > 1 + 1e-4) | (complete & (sums < 1 - 1e-4) & (sums > 0))
        if wrong.any():
            raise ValueError(
                f"Row {wrong.argmax()} of fixed {NAMES[side]} sums to {sums[wrong.argmax()]:.6g}, "
                "which breaks the simplex. Divide it by its sum."
            )
    if alone:
        rigid = sum(part.values.any(axis=1) for part in fixed if part is not None) > 0
        if np.any(rigid & (True if own is None else own.free.any(axis=1))):
            raise ValueError(
                "With a simplex on H, a component can have non-zero fixed entries only if its whole "
                "row of H is fixed. Fix whole rows or only zeros, or drop the simplex."
            )
