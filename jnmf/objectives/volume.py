"""The penalty that picks, of all the components that fit, those that enclose the samples most tightly."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ..numerics import cosines, gram
from ..programs import program
from .quadratic import Quadratic, tangent
from .sides import Pair
from .sizes import Size
from .terms import Objective, PenaltyTerm

# Components that are less independent than this no longer gain by closing up.
FLATTEST = 0.1

_total = program(lambda mass: mass.sum())


class MinVolume(PenaltyTerm):
    """`mass` is that of the data, once it is known."""

    mass: Array | None = None

    holds_scale: ClassVar[bool] = False
    is_relative: ClassVar[bool] = True

    def value(self, H: Array) -> Array:
        assert self.mass is not None
        spread = jnp.eye(len(H), dtype=H.dtype) + cosines(gram(H)) / FLATTEST
        return self.mass * 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(spread))).sum()

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        return tangent(jax.grad(self.total)(pair)[side])

    def relative_to(self, size: Size) -> Self:
        return self.but(mass=_total(size.mass))


def min_volume(strength: ArrayLike = 2e-4) -> Objective:
    """`strength · ‖X‖² · log det(I + 10 C)`, where `C` holds the cosines between the rows of `H`.

    Where no sample is pure, many sets of components fit equally well. This picks the narrowest. The strength
    has no units: `‖X‖²` is the size of the data under the loss, which for `kl` is the sum of the counts.
    """
    return Objective((MinVolume(strength=strength, on="H"),))
