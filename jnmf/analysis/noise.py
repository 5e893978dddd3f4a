"""How far the noise in a sample's own cells moves its coefficients.

Resampling rows shows how sure `H` is, but gives each sample the same cells every time. For a given `H`, the
error of a row of `W` is about normal with the covariance `G⁻¹ V G⁻¹`, where `G = Σⱼ Ωⱼ c(yⱼ) hⱼ hⱼᵀ` for the
curvature `c` of the loss. `V` is the same sum with each cell's dispersion in it, which is estimated as a
factor for its row times one for its column.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data import Stored, Sum, require_memory
from ..numerics import divide, finite, indicator
from ..objectives import LossTerm
from ..programs import program

# A row's or a column's dispersion is drawn towards the common one as by this many more cells.
PRIOR_CELLS = 5
# The curvature is taken with every coefficient raised by this share of its row's mean, to keep it finite.
RAISED = 0.01
# The least share of a component that is taken to be independent of the others, as sums in float32 allow.
RIDGE = 1e-6


def _curvature(loss: LossTerm, y: Array) -> Array:
    return jnp.where((y > 0) | (not loss.barrier), finite(loss.second_derivative(y, y)), 0)


def _every_cell(loss: LossTerm, fn: Callable[[Array, Array], Array], onto: Array, times: int) -> Sum:
    """For an `fn` in the units of the loss's derivative of that order."""
    return Sum(fn, onto, None, loss.sum_of(fn, onto, times).homogeneity)


@program
def _curvature_sums(X: Stored, loss: LossTerm, W: Array, H: Array, onto: Array, by_column: bool) -> Array:
    W = W + RAISED * W.mean(axis=1, keepdims=True)
    matrix, pair = (loss.data(X).T, (H, W.T)) if by_column else (loss.data(X), (W.T, H))
    return matrix.reduce(*pair, _every_cell(loss, lambda x, y: _curvature(loss, y), onto, 2))[0]


@program
def _pearson(X: Stored, loss: LossTerm, W: Array, H: Array, onto: Array, by_column: bool) -> Array:
    """For each row or column, its squared residuals over their variance, and its cells that can vary."""
    matrix, pair = (loss.data(X).T, (H, W.T)) if by_column else (loss.data(X), (W.T, H))
    squares = _every_cell(
        loss, lambda x, y: finite(divide(loss.derivative(x, y) ** 2, _curvature(loss, y))), onto, 0
    )
    cells = Sum(lambda x, y: indicator(_curvature(loss, y)))
    return jnp.stack([matrix.reduce(*pair, squares)[0][0], matrix.observed().reduce(*pair, cells)[0]])


def _dispersions(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    freedom = np.maximum(freedom, 0)
    return (squares + PRIOR_CELLS * squares.sum() / max(freedom.sum(), 1)) / (freedom + PRIOR_CELLS)


def _inverse(grams: np.ndarray) -> np.ndarray:
    """Zero for a component that no observed cell of the row holds."""
    sizes = np.sqrt(np.einsum("nkk->nk", grams))
    scales = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    both = scales[:, :, None] * scales[:, None]
    return np.linalg.inv(grams * both + RIDGE * np.eye(grams.shape[1])) * both


def error_roots(X: Stored, loss: LossTerm, W: np.ndarray, H: np.ndarray) -> np.ndarray:
    """For each sample, a matrix that turns standard normal numbers into an error of its coefficients."""
    (samples, rank), features = W.shape, H.shape[1]
    require_memory(48.0 * rank**2 * (samples + features), f"The covariances of {samples:,} samples")
    products = (H[:, None] * H[None]).reshape(rank**2, features)

    def summed(fn: object, onto: np.ndarray, by_column: bool = False) -> np.ndarray:
        return np.asarray(fn(X, loss, W, H, onto.astype(W.dtype), by_column), float)  # type: ignore[operator]

    inverse = _inverse(summed(_curvature_sums, products).T.reshape(samples, rank, rank))
    # A feature that alone settles a coefficient has no residual, whatever its noise.
    leverage = (summed(_curvature_sums, inverse.reshape(samples, -1).T, True) * products).sum(axis=0)
    squares, cells = summed(_pearson, np.ones((1, samples)), True)
    columns = _dispersions(squares, cells - leverage * (W > 0).mean() - (H > 0).sum(axis=0))
    if not columns.all():  # an exact fit
        return np.zeros_like(inverse)
    level = columns.mean()  # kept apart, so that the sums stay in range
    squares, cells = summed(_pearson, level / columns[None])
    rows = _dispersions(squares, (cells - (W > 0).sum(axis=1)) * (1 - (H > 0).sum() / (samples * features)))
    middle = summed(_curvature_sums, products * columns / level).T.reshape(samples, rank, rank)
    values, vectors = np.linalg.eigh(middle * rows[:, None, None])
    return inverse @ (vectors * np.sqrt(np.maximum(values, 0))[:, None])
