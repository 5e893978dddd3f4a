"""The negative binomial loss, and the estimate of its dispersion."""

import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ..data import VANISHES, Matrix
from ..inputs import MatrixLike
from ..numerics import ROUNDING, Real, divide, epsilon, finite, with_derivative_of
from ..programs import program
from .divergences import WithUnits, by_cell
from .losses import KullbackLeibler
from .sides import Pair, Shapes
from .sizes import Size
from .terms import Objective, Term

POISSON = KullbackLeibler()
# Below this, a series takes the place of a difference that would cancel.
SMALL = 0.1
# The range of an estimate. In an array, no dispersion counts as a smaller share of the typical one than the
# first.
LEAST, MOST = 1e-10, 1e6
# Newton steps on the logarithm of the dispersion: the longest, and how many at most.
LONGEST, MAX_STEPS = 2.0, 30
# The largest share of the noise that the factors are taken to follow.
MOST_FOLLOWED = 0.5


def _stirling_error(inverse: Array) -> Array:
    """`log Γ(z)` less Stirling's formula for it, from `1 / z`. Differences of `log Γ` itself would cancel."""
    near = inverse > 1 / 8
    z = 1 / jnp.where(near, inverse, 1)
    t = jnp.where(near, 1 / (z + 8), inverse)  # the series holds from eight on
    series = t * (1 / 12 - t * t * (1 / 360 - t * t * (1 / 1260 - t * t * (1 / 1680 - t * t / 1188))))
    rising = math.prod([(z + i) * t for i in range(1, 8)])
    return series + jnp.where(near, (z + 0.5) * jnp.log1p(8 / z) - 8 - jnp.log(rising), 0)


class NegativeBinomial(WithUnits):
    """`estimated` says that the dispersion is a fit's own, and `known` that it has been found."""

    dispersion: Array
    estimated: bool = eqx.field(static=True, default=False)
    known: bool = eqx.field(static=True, default=True)
    # How many numbers the factors hold, beyond those that leave their product as it is.
    freedom: Array = eqx.field(default_factory=lambda: np.zeros(()))

    homogeneity: ClassVar[int] = 1
    of_counts: ClassVar[bool] = True

    def entry(self, x: Array, y: Array) -> Array:
        # As two Poisson divergences, which are both positive and so cannot cancel.
        return POISSON.entry(x, y * (1 + self.dispersion * x) * self.push(x, y)) + self.relief(x, y)

    def relief(self, x: Array, y: Array) -> Array:
        """The second of those. It is also how fast `entry` falls with the logarithm of the dispersion."""
        excess, ratio = (x - y) * self.push(x, y), (1 + self.dispersion * x) * self.push(x, y)
        t = self.dispersion * excess
        # With `u = t / (2 + t)`, `log(1 + t)` is `2 (u + u³/3 + …)`.
        u = t / (2 + t)
        series = excess * u * (1 - 2 * u / (2 + t) * (1 / 3 + u * u * (1 / 5 + u * u * (1 / 7 + u * u / 9))))
        return jnp.where(jnp.abs(t) < SMALL, series, divide(t - jnp.log(ratio), self.dispersion + 0 * t))

    def push(self, x: Array, y: Array) -> Array:
        return 1 / (1 + self.dispersion * y)

    def pull(self, x: Array, y: Array) -> Array:
        return POISSON.pull(x, y) * self.push(x, y)

    def newton_curvature(self, x: Array, y: Array) -> Array:
        # The true one is negative far above the data.
        push, pull = self.push(x, y), self.pull(x, y)
        return finite(push * (POISSON.newton_curvature(x, y) + self.dispersion * jnp.maximum(pull - push, 0)))

    def size(self, X: Matrix) -> Size:
        return Size(X.apply(self.sum_of(lambda x, y: x * self.push(x, x))._replace(degree=VANISHES)))

    def powers(self) -> tuple[Real, Real]:
        return 0, 2

    @property
    def estimates(self) -> bool:
        return not self.known

    def given(self, dispersion: Real | None) -> Self:
        return self if self.known or dispersion is None else self.but(dispersion=dispersion, known=True)

    def fitted_to(self, shapes: Shapes) -> Term:
        samples, features, rank = *shapes[:2], min(shapes[:3])
        freedom = np.asarray(rank * (samples + features - rank), float) if self.estimates else self.freedom
        return WithUnits.fitted_to(self.but(freedom=freedom), shapes)

    def ignores_empty(self, side: int) -> bool:
        return super().ignores_empty(side) and not self.estimated

    @property
    def ignores_dead_components(self) -> bool:
        return not self.estimated

    def as_given(self) -> dict[str, PyTree]:
        if self.units is None or self.estimates:
            return {"dispersion": "estimate"} if self.estimates else {}
        return {"dispersion": jax.tree.map(lambda a: self.dispersion / a, self.units)}

    def beyond_poisson(self, followed: Array, x: Array) -> Array:
        """By how much a perfect prediction is less likely than under Poisson noise.

        The factors have `followed` a share of the noise. As in restricted maximum likelihood, that share of
        the cells is not charged for its variance, or the estimate would be too low.
        """
        excess = self.dispersion * x
        errors = _stirling_error(self.dispersion) - _stirling_error(self.dispersion / (1 + excess))
        return jnp.where(x > 0, (1 - followed) * jnp.log1p(excess) / 2 + errors, 0)

    def followed(self, X: Matrix) -> Array:
        return jnp.minimum(divide(self.freedom, X.observed().row_weights().sum()), MOST_FOLLOWED)

    def normaliser(self, X: Matrix) -> Real:
        if not self.estimated:
            return 0.0
        followed = self.followed(X)
        return X.apply(
            self.sum_of(lambda x, y: self.beyond_poisson(followed, x))._replace(degree=VANISHES)
        ).sum()

    def best_dispersion(self, X: Matrix, pair: Pair) -> Array | None:
        return None if self.known else _estimate(self.but(weights=None, units=None), X, pair)


@program
def _estimate(loss: NegativeBinomial, X: Matrix, pair: Pair) -> Array:
    """By maximum likelihood: Newton's method on its logarithm, from an estimate by moments."""

    def slope(log: Array, X: Matrix, pair: Pair) -> Array:
        by_rest = jax.jvp(lambda at: loss.given(jnp.exp(at)).normaliser(X), (log,), (jnp.ones_like(log),))[1]
        return by_rest - X.reduce(*pair, loss.sum_of(loss.given(jnp.exp(log)).relief))[0].sum()

    held, held_pair = lax.stop_gradient((X, pair))
    # Where counts are large, the squared relative errors are the dispersion.
    moments = [lambda x, y: (x - y) ** 2 / (1 + x + y), lambda x, y: y * y / (1 + x + y)]
    scatter, size = (total.sum() for total in held.reduce(*held_pair, *map(loss.sum_of, moments)))
    negligible = 100 * ROUNDING * epsilon(size) * held.row_weights().sum()

    def newton(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        log, _, _, count = carry
        rise, bend = jax.jvp(lambda at: slope(at, held, held_pair), (log,), (jnp.ones_like(log),))
        step = jnp.clip(divide(rise, bend, jnp.sign(rise) * LONGEST), -LONGEST, LONGEST)
        new = jnp.clip(log - step, math.log(LEAST), math.log(MOST))
        return new, bend, (jnp.abs(rise * (new - log)) > negligible) & (count < MAX_STEPS), count + 1

    first = jnp.log(jnp.clip(divide(scatter, size, 1), LEAST, MOST))
    log, bend, *_ = lax.while_loop(
        lambda carry: carry[2], newton, (first, first, jnp.array(True), jnp.int32(0))
    )
    log, bend = lax.stop_gradient((log, bend))
    return jnp.exp(with_derivative_of(log, -divide(slope(log, X, pair), bend)))


def negative_binomial(
    dispersion: MatrixLike = "estimate", weights: MatrixLike = None, *, missing: str = "shrink"
) -> Objective:
    """The negative binomial loss, for counts that vary more than Poisson noise allows.

        Σ Ω (x log(x/y) − (x + 1/α) log((1 + αx) / (1 + αy)))

    The sum is over the entries `x` of `X` and their predictions `y` in `W @ H`. A count with the mean `y` has
    the variance `y + αy²`, where `α` is the dispersion. The loss is the negative log-likelihood, less that of
    a perfect prediction. At a dispersion of zero it equals `kl`.

    Args:
        dispersion: The dispersion `α`. It may be a number, or an array that broadcasts to `X`, such as a row
            with a value for each feature or a column with one for each sample. With `"estimate"`, the fit
            finds one number by maximum likelihood and returns it as `fit.dispersion`. The objective then also
            includes the rest of the likelihood that depends on it.
        weights: The weights `Ω`, as for `frobenius`. An entry of weight zero is missing.
        missing: `"shrink"` or `"ignore"`, which say how missing entries are treated, as for `frobenius`.

    Returns:
        An `Objective` that holds this loss.

    Example:
        ```python
        known = jnmf.negative_binomial(0.1)
        estimated = jnmf.negative_binomial("estimate")
        ```
    """
    if isinstance(dispersion, str):
        if dispersion != "estimate":
            raise ValueError(f'dispersion must be a number, an array or "estimate", not {dispersion!r}.')
        return Objective((NegativeBinomial(np.zeros(()), True, False, weights=weights, missing=missing),))  # type: ignore[arg-type]
    typical, shares = by_cell(dispersion, "dispersion")
    units = jax.tree.map(lambda a: 1 / a.clip(min=LEAST), shares)
    return Objective((NegativeBinomial(typical, units=units, weights=weights, missing=missing),))
