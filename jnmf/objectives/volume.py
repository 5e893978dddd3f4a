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
    """A penalty that prefers the components which enclose the samples most tightly.

        strength · size(X) · log det(I + 10 C)

    Here `C` holds the cosines between the rows of `H`. Where no sample is pure, many sets of components fit
    equally well, and this penalty picks the narrowest. `size(X)` is the size of the data under the loss,
    which is the sum of squares for `frobenius` and the sum of the counts for `kl`.

    Args:
        strength: A non-negative number that multiplies the penalty. It does not depend on the units of `X`.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.min_volume()
        ```
    """
    return Objective((MinVolume(strength=strength, on="H"),))
