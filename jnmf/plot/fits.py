"""How well one fit went."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..data import as_matrix
from ..inputs import Factors, MatrixLike, Names, Table, factors_in_order
from ..labelled import Model
from .canvas import FULL_WIDTH, LEGIBLE, name_places, panels, text

if TYPE_CHECKING:
    from ..fit import Fit

# The most cells along one side of a map. More than that are thinned evenly.
MAP_SIDE = 1_000


def convergence(fits: "Fit | Model | dict[str, Fit] | dict[str, Model]") -> Figure:
    """Draw the objective against the number of steps, to show how a fit converged.

    Args:
        fits: A `Fit` or a `Model`. To compare several, pass a dictionary of them, whose keys become the
            legend.

    Returns:
        A Matplotlib figure.

    Example:
        ```python
        figure = jnmf.plot.convergence(fit)
        ```
    """
    figure, (axis,) = panels()
    given = fits if isinstance(fits, dict) else {"": fits}
    histories = [(result.fit if hasattr(result, "fit") else result).history for result in given.values()]
    lines = [axis.plot(*history, marker=".")[0] for history in histories]
    values = np.concatenate([history.values for history in histories])
    wide = 0 < 2 * values.min() < values.max()  # over a narrow range, a logarithmic axis repeats its labels
    axis.set(xlabel="step", ylabel="objective", yscale="log" if wide else "linear")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    if isinstance(fits, dict):
        axis.legend(lines, [text(name) for name in fits])
    return figure


def error_map(
    X: MatrixLike,
    fit: Factors,
    *,
    shape: tuple[int, int] | None = None,
    samples: Iterable[int] = range(8),
    weights: MatrixLike = None,
) -> Figure:
    """Draw the residuals `X − W @ H`, to show where a fit misses the data.

    By default they are one heat map of samples x features, which shows at most 1,000 evenly spaced rows and
    columns. For a model with batches, the prediction includes its `batch_factors`.

    Args:
        X: The data that was fitted. If a `Model` scaled its features, pass `model.prepared(data)`.
        fit: A `Fit`, a `Model`, or anything else with the attributes `W` and `H`.
        shape: The `(height, width)` of an image. With it, some samples are drawn as images instead, each with
            its data, its prediction and its residual.
        samples: The row numbers of those samples. The default is the first eight.
        weights: Dense weights, by whose square root the residuals are multiplied. For the weights `1 / u²`,
            this shows them in units of the uncertainty `u`.

    Returns:
        A Matplotlib figure.

    Example:
        ```python
        figure = jnmf.plot.error_map(X, fit)
        ```
    """
    table, features = Table.of(X), Table.of(fit.H).features
    if features is not None and table.features is not None and len(features) < len(table.features):
        table = table.aligned(features)
    X, (W, H) = as_matrix(table, "X"), factors_in_order(fit.W, fit.H, table.names)
    X = X.to_scipy() if hasattr(X, "to_scipy") else X
    X = scipy.sparse.csr_array(X) if scipy.sparse.issparse(X) else np.asarray(X, float)
    rows, columns = (np.arange(0, size, -(-size // MAP_SIDE)) for size in X.shape)
    if shape is not None:
        rows, columns = np.array([i for i in samples if i < X.shape[0]]), np.arange(X.shape[1])
    data = X[np.ix_(rows, columns)]
    data = data.toarray() if scipy.sparse.issparse(data) else data
    fitted = np.asarray(W)[rows] @ np.asarray(H)[:, columns]
    if isinstance(fit, Model) and (factors := fit.batch_factors) is not None:
        own = Table(factors.to_numpy(), None, fit.features).in_order(Names(None, table.features), "the model")
        batches = Table(fit.batch_numbers[:, None], fit.samples).in_order(Names(table.samples), "the model")
        fitted = fitted * own[np.ix_(batches[rows, 0], columns)]
    errors = data - fitted
    if weights is not None:
        weights = np.broadcast_to(Table.of(weights).in_order(table.names, "weights"), X.shape)
        errors = errors * np.sqrt(weights[np.ix_(rows, columns)])
    reach = np.nanquantile(np.abs(errors), 0.995) or 1
    signed = functools.partial(Axes.imshow, cmap="RdBu_r", vmin=-reach, vmax=reach)
    if shape is None:
        figure, (axis,) = panels(width=FULL_WIDTH, height=5)
        extent = -0.5, X.shape[1] - 0.5, X.shape[0] - 0.5, -0.5
        image = signed(axis, errors, aspect="auto", extent=extent, interpolation="nearest")
        axis.set(xlabel="feature", ylabel="sample")
        if table.features is not None and len(table.features) <= LEGIBLE:
            name_places(axis, table.features)
        figure.colorbar(image, label="data − fit" if weights is None else "(data − fit) × √weight")
        return figure
    figure, axes = panels(3 * len(rows), len(rows), 1.3, 1.3 * shape[0] / shape[1])
    grey = functools.partial(Axes.imshow, cmap="gray", vmin=0, vmax=np.nanmax(data))
    strips = [("data", data, grey), ("fit", fitted, grey), ("error", errors, signed)]
    for i, (name, block, show) in enumerate(strips):
        axes[i * len(rows)].set_ylabel(name)
        for axis, picture in zip(axes[i * len(rows) :], block, strict=False):
            show(axis, picture.reshape(shape))
            axis.set(xticks=[], yticks=[])
    return figure
