"""What many fits say together: sweeps, the choice of rank, and consensus."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .canvas import panels, text

if TYPE_CHECKING:
    from ..workflows import Consensus, RankSelection, Sweep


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
    """Held-out error and stability against rank, from `select_rank`."""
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
    """How often two samples share their leading component, from `consensus`, in cluster order."""
    from scipy.cluster.hierarchy import leaves_list

    matrix, _, tree = result.clustered()
    order = leaves_list(tree)
    figure, (axis,) = panels(width=5.5, height=4.5)
    image = axis.imshow(matrix[np.ix_(order, order)], cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of runs")
    axis.set_title(f"cophenetic coefficient {result.cophenetic:.3f}")
    axis.set(xlabel="samples", ylabel="samples", xticks=[], yticks=[])
    return figure
