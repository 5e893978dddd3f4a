"""Pictures of fits. Each function returns a Matplotlib figure."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .data import as_matrix
from .inputs import Factors, MatrixLike, Table, factors_in_order

if TYPE_CHECKING:
    from .fit import Fit
    from .labelled import Model
    from .workflows import Consensus, RankSelection, Sweep

__all__ = ["components", "consensus_matrix", "convergence", "error_map", "rank_selection", "sweep"]

# The most cells along one side of a map. More than that are thinned evenly.
MAP_SIDE = 1_000


def _figure(
    count: int = 1, columns: int = 1, width: float = 6, height: float = 4
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure, axes = plt.subplots(
        rows, columns, figsize=(width * columns, height * rows), layout="constrained", squeeze=False
    )
    for spare in axes.ravel()[count:]:
        spare.remove()
    return figure, list(axes.ravel()[:count])


def _text(label: object, limit: int = 24) -> str:
    """A user's label, shortened, and kept from being read as mathematics."""
    text = str(label)
    return (text if len(text) <= limit else text[: limit - 1] + "…").replace("$", r"\$")


def convergence(fits: "Fit | Model | dict[str, Fit] | dict[str, Model]") -> Figure:
    """The objective at each check, for one fit or model, or a dictionary of them."""
    figure, (axis,) = _figure()
    given = fits if isinstance(fits, dict) else {"": fits}
    histories = [(result.fit if hasattr(result, "fit") else result).history for result in given.values()]
    lines = [axis.plot(*history, marker=".")[0] for history in histories]
    positive = all(np.all(history.values > 0) for history in histories)
    axis.set(xlabel="step", ylabel="objective", yscale="log" if positive else "linear")
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    if isinstance(fits, dict):
        axis.legend(lines, [_text(name) for name in fits])
    return figure


def components(
    fit: Factors,
    *,
    shape: tuple[int, int] | None = None,
    names: Collection[object] | None = None,
    x: Sequence[float] | np.ndarray | None = None,
    top: int = 10,
) -> Figure:
    """The rows of `fit.H`: as images of a `shape`, as the `top` features by `names`, or else as
    spectra over `x`."""
    H = np.asarray(fit.H)
    for what, size in [
        ("shape", shape and np.prod(shape)),
        ("names", names is not None and len(names)),
        ("x", x is not None and len(x)),
    ]:
        if size and size != H.shape[1]:
            raise ValueError(f"{what} covers {size} features, but the components have {H.shape[1]}.")
    if shape is not None:
        figure, axes = _figure(
            len(H), max(5, int(np.ceil(len(H) ** 0.5))), 1.5, 1.5 * shape[0] / shape[1] + 0.3
        )
    else:
        figure, axes = _figure(len(H), 4, 2.9, 2 if names is None else 0.8 + 0.19 * min(top, H.shape[1]))
    for k, (axis, component) in enumerate(zip(axes, H, strict=True)):
        axis.set_title(f"nmf{k}", fontsize=9)
        axis.tick_params(labelsize=8)
        if shape is not None:
            axis.imshow(component.reshape(shape), cmap="gray_r", vmin=0)
            axis.set(xticks=[], yticks=[])
        elif names is not None:
            leading = np.argsort(component, kind="stable")[-top:]
            labels = [_text(name) for name in np.asarray(names, object)[leading]]
            axis.barh(range(len(leading)), component[leading], tick_label=labels)
        else:
            axis.plot(np.arange(len(component)) if x is None else x, component, linewidth=1)
            axis.set_ylim(bottom=0)
    return figure


def sweep(result: "Sweep", x: str | None = None, y: str | None = None, value: str | None = None) -> Figure:
    """A heat map of a column of `result.table()` over two others, for each setting's best start.

    By default `x` and `y` are the first that vary, and `value` is the score, else the held-out
    error, else the loss. Where other parameters vary too, the best over them is shown.
    """
    table = result.table()
    settings = [name for name in table.columns[: table.columns.get_loc("start")] if name not in (x, y)]
    varying = sorted(settings, key=lambda name: table[name].astype(str).nunique() == 1)
    x = x or varying.pop(0)
    y = y or (varying[0] if varying else None)
    value = value or (
        "score" if "score" in table else "heldout" if table["heldout"].notna().any() else "loss"
    )
    places = [
        np.zeros(len(table), int) if name is None else table[name].map(_tick).factorize()[0]
        for name in (y, x)
    ]
    cells, rows = np.full([place.max() + 1 for place in places], np.nan), result.best_starts()
    (np.fmax if value == "score" else np.fmin).at(
        cells, tuple(place[rows] for place in places), table[value].to_numpy()[rows]
    )
    figure, (axis,) = _figure()
    # One fit that blew up must not flatten the colours of all the others.
    low, middle, high = np.nanquantile(cells, [0, 0.5, 1])
    cap = min(high, low + 10 * (middle - low)) if middle > low and value != "score" else high
    image = axis.imshow(cells, origin="lower", aspect="auto", vmax=cap)
    figure.colorbar(image, label=value, extend="max" if cap < high else "neither")
    for side, name in [(axis.xaxis, x), (axis.yaxis, y)]:
        labels = [] if name is None else table[name].map(_tick).unique()
        side.set_ticks(range(len(labels)), labels)
        side.set_label_text(_text(name or ""))
    return figure


def _tick(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else _text(value)


def rank_selection(result: "RankSelection") -> Figure:
    """Held-out error and stability against rank, from `select_rank`."""
    table = result.table()
    figure, (left, right) = _figure(2, 2, 4.5, 3.5)
    left.errorbar(table["rank"], table["heldout"], table["standard_error"], marker="o")
    right.plot(table["rank"], table["stability"], marker="o", label="mean")
    right.plot(table["rank"], table["least_stability"], marker=".", label="least")
    for axis, label in [(left, "held-out error"), (right, "stability of the components")]:
        axis.axvline(result.rank, color="gray", linestyle=":", label=f"recommended: {result.rank}")
        axis.set(xlabel="rank", ylabel=label)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    right.legend()
    return figure


def consensus_matrix(result: "Consensus") -> Figure:
    """How often two samples share their leading component, from `consensus`, in cluster order."""
    from scipy.cluster.hierarchy import leaves_list

    matrix, _, tree = result.clustered()
    order = leaves_list(tree)
    figure, (axis,) = _figure(width=5.5, height=4.5)
    image = axis.imshow(matrix[np.ix_(order, order)], cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of runs")
    axis.set_title(f"cophenetic coefficient {result.cophenetic:.3f}")
    axis.set(xlabel="samples", ylabel="samples", xticks=[], yticks=[])
    return figure


def error_map(
    X: MatrixLike, fit: Factors, *, shape: tuple[int, int] | None = None, samples: Iterable[int] = range(8)
) -> Figure:
    """The residual `X − W @ H`: all of it, or for some `samples` as images beside data and fit."""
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
    errors = data - fitted
    reach = np.nanquantile(np.abs(errors), 0.995) or 1
    signed = functools.partial(Axes.imshow, cmap="RdBu_r", vmin=-reach, vmax=reach)
    if shape is None:
        figure, (axis,) = _figure()
        image = signed(axis, errors, aspect="auto", extent=(0, X.shape[1], X.shape[0], 0))
        axis.set(xlabel="feature", ylabel="sample")
        figure.colorbar(image, label="data − fit")
        return figure
    figure, axes = _figure(3 * len(rows), len(rows), 1.3, 1.3 * shape[0] / shape[1])
    grey = functools.partial(Axes.imshow, cmap="gray", vmin=0, vmax=np.nanmax(data))
    strips = [("data", data, grey), ("fit", fitted, grey), ("error", errors, signed)]
    for i, (name, block, show) in enumerate(strips):
        axes[i * len(rows)].set_ylabel(name)
        for axis, picture in zip(axes[i * len(rows) :], block, strict=False):
            show(axis, picture.reshape(shape))
            axis.set(xticks=[], yticks=[])
    return figure
