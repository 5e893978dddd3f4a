"""What many fits say together: sweeps, the choice of rank, and consensus."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .canvas import panels, text

if TYPE_CHECKING:
    from ..workflows import Consensus, RankSelection, Sweep


def sweep(result: "Sweep", x: str | None = None, y: str | None = None, value: str | None = None) -> Figure:
    """Draw a heat map of the results of a sweep over two of its parameters.

    Each cell shows the best start of that setting. If further parameters vary, it shows the best value over
    them.

    Args:
        result: The result of `jnmf.sweep`.
        x: The parameter along the horizontal axis, as a name in the grid or `"rank"`. The default is the
            first that varies.
        y: The parameter along the vertical axis. The default is the next that varies.
        value: The column of `result.table()` to show. The default is the score if there is one, or else the
            held-out error if there is one, or else the loss.

    Returns:
        A Matplotlib figure.

    Example:
        ```python
        def sparse_coefficients(strength):
            return jnmf.frobenius() + jnmf.l1(strength, on="W")

        result = jnmf.sweep(X, 3, sparse_coefficients, {"strength": [0.1, 1.0]}, holdout=0.1)
        figure = jnmf.plot.sweep(result)
        ```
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
    figure, (axis,) = panels()
    # One fit that blew up must not flatten the colours of all the others.
    low, middle, high = np.nanquantile(cells, [0, 0.5, 1])
    cap = min(high, low + 10 * (middle - low)) if middle > low and value != "score" else high
    image = axis.imshow(cells, origin="lower", aspect="auto", vmax=cap)
    figure.colorbar(image, label=value, extend="max" if cap < high else "neither")
    for side, name in [(axis.xaxis, x), (axis.yaxis, y)]:
        labels = [] if name is None else table[name].map(_tick).unique()
        side.set_ticks(range(len(labels)), labels)
        side.set_label_text(text(name or ""))
    return figure


def _tick(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else text(value)


def rank_selection(result: "RankSelection") -> Figure:
    """Draw the held-out error and the stability against the rank, and mark the recommended rank.

    Args:
        result: The result of `jnmf.select_rank`.

    Returns:
        A Matplotlib figure with two panels.

    Example:
        ```python
        figure = jnmf.plot.rank_selection(jnmf.select_rank(table, [2, 3], restarts=2))
        ```
    """
    table = result.table()
    figure, (left, right) = panels(2, 2, 4.5, 3.5)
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
    """Draw, for each pair of samples, the share of runs in which both have the same largest component.

    The samples are ordered by hierarchical clustering, so stable clusters appear as sharp blocks. At most
    2,000 evenly spaced samples are shown, and the title gives the cophenetic correlation.

    Args:
        result: The result of `jnmf.consensus`.

    Returns:
        A Matplotlib figure.

    Example:
        ```python
        figure = jnmf.plot.consensus_matrix(jnmf.consensus(table, 3, restarts=4))
        ```
    """
    from scipy.cluster.hierarchy import leaves_list

    matrix, _, tree = result.clustered()
    order = leaves_list(tree)
    figure, (axis,) = panels(width=5.5, height=4.5)
    image = axis.imshow(matrix[np.ix_(order, order)], cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of runs")
    axis.set_title(f"cophenetic coefficient {result.cophenetic:.3f}")
    axis.set(xlabel="samples", ylabel="samples", xticks=[], yticks=[])
    return figure
