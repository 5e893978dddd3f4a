"""The two factors, and how the code tells them apart."""

from typing import NamedTuple

import numpy as np
from jax import Array

from ..data import Split, split_of
from ..inputs import MatrixLike, float_type
from ..numerics import Factor

# Both factors, each as components x rows: `(W.T, H)`. A side is an index into the pair.
Pair = tuple[Factor, Factor]
W_SIDE, H_SIDE = SIDES = (0, 1)
NAMES = ("W", "H")


class Shapes(NamedTuple):
    """The problem that a term is about to be applied to."""

    samples: int
    features: int
    rank: int
    dtype: np.dtype
    split: Split | None = None

    @classmethod
    def read(cls, X: MatrixLike, rank: int) -> "Shapes":
        return cls(int(X.shape[0]), int(X.shape[1]), rank, float_type(X.dtype), split_of(X))

    def of(self, side: int) -> tuple[int, int]:
        """The shape of a factor as users see it."""
        return (self.samples, self.rank) if side == W_SIDE else (self.rank, self.features)


def side_of(on: object) -> int:
    if not isinstance(on, str) or on not in NAMES:
        raise ValueError(f'on must be "W" (the coefficients) or "H" (the components), not {on!r}.')
    return NAMES.index(on)


def turned(F: Array, on: str | None) -> Array:
    """From a factor as users see it to components x rows, or back."""
    return F.T if on == "W" else F


def check_broadcast(given: tuple[int, ...], shapes: Shapes, side: int, what: str) -> None:
    needed = shapes.of(side)
    if len(given) > 2 or any(
        size not in (1, full) for size, full in zip(given[::-1], needed[::-1], strict=False)
    ):
        raise ValueError(
            f"The {what} has shape {given}, which does not broadcast to {NAMES[side]} {needed}. To try "
            "several values, use jax.vmap."
        )
