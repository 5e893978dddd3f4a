"""The built-in losses."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..data import VANISHES, Matrix, Stored, Sum, Weights, as_weights, is_sparse
from ..inputs import MatrixLike, Table, as_real, float_type
from ..numerics import Factor, Flag, Real, at_least, divide, epsilon, finite, is_traced, quotient, tiny
from .divergences import Divergence, WithUnits, by_cell
from .sizes import Size
from .terms import Objective, SplitLoss


class Frobenius(SplitLoss):
    tol: ClassVar[float] = 5e-3
    row_tol: ClassVar[float] = 1e-4
    degree: ClassVar[int | None] = 2
    squared: ClassVar[bool] = True
    barrier: ClassVar[bool] = False

    def entry(self, x: Array, y: Array) -> Array:
        return (y - x) ** 2 / 2

    def size(self, X: Matrix) -> Size:
        return Size(X.row_sums(jnp.square))

    def powers(self) -> tuple[Real, Real]:
        return 1, 0


def _apart(a: Array, b: Array) -> Array:
    """`a`, but at least a vanishing share of `b`: a floor with no units and no batch."""
    return at_least(a, at_least(epsilon(a) ** 3 * b, tiny(a)))


@jax.custom_jvp
def _kl(x: Array, y: Array) -> Array:
    # In terms of the one rounded ratio, the error shrinks with the misfit.
    ratio = _apart(y, x) / _apart(x, y)
    return jnp.maximum(_apart(x, y) * (ratio - 1 - jnp.log(ratio)), 0)


@_kl.defjvp
def _kl_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, y = primals
    by_x = jnp.where(x > 0, jnp.log(quotient(_apart(x, y), _apart(y, x))), 0)
    return _kl(x, y), by_x * tangents[0] + (1 - quotient(x, _apart(y, x))) * tangents[1]


class KullbackLeibler(Divergence):
    degree: ClassVar[int | None] = 1
    of_counts: ClassVar[bool] = True

    def entry(self, x: Array, y: Array) -> Array:
        return _kl(x, y)

    def push(self, x: Array, y: Array) -> Array:
        return jnp.ones_like(y)

    def pull(self, x: Array, y: Array) -> Array:
        # At `x = 0` the derivative by `x` is one-sided and unbounded. It is taken as zero.
        return jnp.where(x > 0, quotient(x, _apart(y, x)), 0)

    def newton_curvature(self, x: Array, y: Array) -> Array:
        return finite(self.pull(x, y) * divide(self.pull(x, y), x))

    def parts(self, X: Matrix, F: Factor, G: Factor, *more: Sum) -> tuple[Array, ...]:
        return X.project_weights(G), *X.reduce(F, G, Sum(self.pull, G, VANISHES), *more)

    def size(self, X: Matrix) -> Size:
        return Size(X.row_sums(lambda x: x))

    def powers(self) -> tuple[Real, Real]:
        return 0, 1


def _growth(rate: Array, log: Array) -> Array:
    """`(exp(rate log) - 1) / rate`, and its limit at rate zero."""
    small = jnp.abs(rate) < 1e-6
    return jnp.where(small, log * (1 + rate * log / 2), jnp.expm1(rate * log) / jnp.where(small, 1, rate))


class BetaDivergence(Divergence):
    beta: Array

    floor: ClassVar[float] = 1e-9  # to be finite at zero

    def data(self, X: Stored) -> Matrix:
        matrix = super().data(X)
        sums, counts = matrix.row_sums(lambda x: x), matrix.row_weights()
        overall = jnp.where(sums.sum() > 0, divide(sums.sum(), counts.sum()), 1)
        return matrix.shifted(self.floor * jnp.where(sums > 0, divide(sums, counts), overall))

    def entry(self, x: Array, y: Array) -> Array:
        # One formula for every β, 0 and 1 included, scaled by the larger argument to stay in range.
        above = x > y
        beta = jnp.where(above, 1 - self.beta, self.beta)
        ratio = quotient(jnp.where(above, y, x), jnp.where(above, x, y))
        log, low = jnp.log(ratio), beta < 0.5
        gap = jnp.where(low, _growth(beta, log), ratio * _growth(beta - 1, log)) - (ratio - 1)
        shape = gap / jnp.where(low, beta - 1, beta)
        return jnp.maximum(self.push(x, y) * jnp.where(above, x, y) * shape, 0)

    def push(self, x: Array, y: Array) -> Array:
        return jnp.exp((self.beta - 1) * jnp.log(y))

    def pull(self, x: Array, y: Array) -> Array:
        return quotient(x, y) * self.push(x, y)

    def newton_curvature(self, x: Array, y: Array) -> Array:
        # The true one is negative far above the data if β < 1, and far below it if β > 2.
        push, pull = self.push(x, y), self.pull(x, y)
        return finite(quotient(jnp.maximum((self.beta - 1) * push + (2 - self.beta) * pull, pull), y))

    def size(self, X: Matrix) -> Size:
        return Size(X.apply(Sum(lambda x, y: x * self.push(x, x)), shifted=True))

    def powers(self) -> tuple[Real, Real]:
        return jnp.maximum(self.beta - 1, 0), jnp.maximum(2 - self.beta, 0)

    def valid(self) -> Flag:
        return super().valid() & (abs(self.beta) < np.inf)


class ItakuraSaito(BetaDivergence):
    """β = 0, without the powers."""

    beta: Array = eqx.field(default_factory=lambda: np.zeros(()))

    def entry(self, x: Array, y: Array) -> Array:
        ratio = quotient(x, y)
        return jnp.maximum(ratio - 1 - jnp.log(ratio), 0)

    def push(self, x: Array, y: Array) -> Array:
        return quotient(jnp.ones_like(y), y)


class Huber(WithUnits):
    delta: Array

    homogeneity: ClassVar[int] = 2
    tol: ClassVar[float] = 1e-2
    row_tol: ClassVar[float] = 1e-3
    takes_negative: ClassVar[bool] = True
    barrier: ClassVar[bool] = False

    def entry(self, x: Array, y: Array) -> Array:
        inner = jnp.clip(y - x, -self.delta, self.delta)
        return inner * (y - x - inner / 2)

    def _trust(self, x: Array, y: Array) -> Array:
        return quotient(jnp.broadcast_to(self.delta, y.shape), at_least(jnp.abs(y - x), self.delta))

    def push(self, x: Array, y: Array) -> Array:
        return self._trust(x, y) * (y - jnp.where(x < 0, x, 0))

    def pull(self, x: Array, y: Array) -> Array:
        return self._trust(x, y) * jnp.where(x < 0, 0, x)

    def newton_curvature(self, x: Array, y: Array) -> Array:
        return self._trust(x, y)

    def size(self, X: Matrix) -> Size:
        return Size(X.apply(self.sum_of(lambda x, y: 2 * self.entry(x, 0 * x))._replace(degree=VANISHES)))

    def powers(self) -> tuple[Real, Real]:
        return 1, 0

    def valid(self) -> Flag:
        return super().valid() & (self.delta > 0)

    def as_given(self) -> dict[str, PyTree]:
        return {} if self.units is None else {"delta": jax.tree.map(lambda a: a * self.delta, self.units)}


def frobenius(weights: MatrixLike = None, *, missing: str = "shrink") -> Objective:
    """The squared loss, for measurements with Gaussian noise. It is the default objective.

        ½ Σ Ω (x − y)²

    The sum is over the entries `x` of `X` and their predictions `y` in `W @ H`.

    Args:
        weights: The non-negative weights `Ω`, which are all one by default. They may be an array that
            broadcasts to `X`, a sparse matrix, or a result of a function in `jnmf.weights`. An entry of
            weight zero is missing, whatever `X` holds there.
        missing: How missing entries are treated. `"shrink"` adds a weak penalty that keeps the predictions
            for them plausible. `"ignore"` only leaves them out of the sum, and their predictions can then lie
            far outside the range of the data.

    Returns:
        An `Objective` that holds this loss.

    Example:
        ```python
        plain = jnmf.frobenius()
        weighted = jnmf.frobenius(weights=1 / (1 + X))
        ```
    """
    return Objective((Frobenius(weights=weights, missing=missing),))


FROBENIUS = frobenius()


def kl(weights: MatrixLike = None, *, missing: str = "shrink") -> Objective:
    """The generalised Kullback-Leibler divergence, for counts with Poisson noise.

        Σ Ω (x log(x/y) − x + y)

    The sum is over the entries `x` of `X` and their predictions `y` in `W @ H`.

    Args:
        weights: The weights `Ω`, as for `frobenius`. An entry of weight zero is missing.
        missing: `"shrink"` or `"ignore"`, which say how missing entries are treated, as for `frobenius`.

    Returns:
        An `Objective` that holds this loss.

    Example:
        ```python
        value = jnmf.kl()(X, fit.W, fit.H)
        ```
    """
    return Objective((KullbackLeibler(weights=weights, missing=missing),))


def itakura_saito(weights: MatrixLike = None, *, missing: str = "shrink") -> Objective:
    """The Itakura-Saito divergence, for power spectra and other data whose noise is multiplicative.

        Σ Ω (x/y − log(x/y) − 1)

    The sum is over the entries `x` of `X` and their predictions `y` in `W @ H`. The divergence is infinite at
    zero, so `1e-9` times each row's mean is added to both `x` and `y`. For data with many zeros use `kl`,
    because this loss will accept enormous errors elsewhere in order to fit a few of the zeros.

    Args:
        weights: The weights `Ω`, as for `frobenius`. An entry of weight zero is missing.
        missing: `"shrink"` or `"ignore"`, which say how missing entries are treated, as for `frobenius`.

    Returns:
        An `Objective` that holds this loss.

    Example:
        ```python
        objective = jnmf.itakura_saito()
        ```
    """
    return Objective((ItakuraSaito(weights=weights, missing=missing),))


def beta_divergence(beta: ArrayLike, weights: MatrixLike = None, *, missing: str = "shrink") -> Objective:
    """The β-divergence, a family of losses that includes the three classic ones.

        Σ Ω (x^β + (β−1) y^β − β x y^(β−1)) / (β(β−1))

    The sum is over the entries `x` of `X` and their predictions `y` in `W @ H`. The values 2, 1 and 0 give
    `frobenius`, `kl` and `itakura_saito`. For any other β, or a traced one, `1e-9` times each row's mean is
    added to both `x` and `y`.

    Args:
        beta: The number β. The lower it is, the more the errors in small entries count.
        weights: The weights `Ω`, as for `frobenius`. An entry of weight zero is missing.
        missing: `"shrink"` or `"ignore"`, which say how missing entries are treated, as for `frobenius`.

    Returns:
        An `Objective` that holds this loss.

    Example:
        ```python
        objective = jnmf.beta_divergence(1.5)
        ```
    """
    beta = as_real(beta, "beta")
    if beta.ndim or not (is_traced(beta) or np.isfinite(float(beta))):
        raise ValueError(f"beta must be one finite number, not {beta}.")
    named = {0.0: itakura_saito, 1.0: kl, 2.0: frobenius}
    if not is_traced(beta) and float(beta) in named:
        return named[float(beta)](weights, missing=missing)
    return Objective((BetaDivergence(beta.astype(float_type(beta.dtype)), weights=weights, missing=missing),))


def _without_gaps(delta: MatrixLike, weights: Weights | None) -> MatrixLike:
    """A cell of weight zero needs no threshold, and gets that of a typical one."""
    table, entries = Table.of(delta), weights and weights.entries
    if (
        not isinstance(entries, Array)
        or is_traced((table.X, entries))
        or np.shape(table.X) != entries.shape
        or is_sparse(table.X)
    ):
        return delta
    values, unused = np.asarray(as_real(table.X, "delta")), np.asarray(entries) == 0
    gaps = unused & ~(np.isfinite(values) & (values > 0))
    return (
        table._replace(X=np.where(gaps, np.median(values[~gaps]), values))
        if gaps.any() and not gaps.all()
        else delta
    )


def huber(delta: MatrixLike, weights: MatrixLike = None, *, missing: str = "shrink") -> Objective:
    """The Huber loss, for measurements with outliers. It is squared for small residuals, and linear beyond.

        Σ Ω h(x − y),   h(r) = r²/2 if |r| ≤ δ, and δ (|r| − δ/2) otherwise

    The sum is over the entries `x` of `X` and their predictions `y` in `W @ H`. For measurements with the
    uncertainties `u`, `huber(4 * u, jnmf.weights.uncertainty(u))` is the robust mode of EPA's positive matrix
    factorization (PMF).

    Args:
        delta: The positive threshold `δ`, in the units of `X`. It is a number, or an array that broadcasts to
            `X`.
        weights: The weights `Ω`, as for `frobenius`. An entry of weight zero is missing.
        missing: `"shrink"` or `"ignore"`, which say how missing entries are treated, as for `frobenius`.

    Returns:
        An `Objective` that holds this loss.

    Example:
        ```python
        objective = jnmf.huber(2.0)
        ```
    """
    weights = as_weights(weights)
    typical, units = by_cell(_without_gaps(delta, weights), "delta")
    if not is_traced(typical) and not all(map(np.all, jax.tree.leaves((typical, units)))):
        raise ValueError("delta must be positive. Choose about the size of an ordinary residual.")
    return Objective((Huber(typical, units=units, weights=weights, missing=missing),))
