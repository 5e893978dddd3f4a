"""How much of each component the samples hold: as stacked bars, or as lines over dates."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import matplotlib
import matplotlib.dates
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .canvas import FULL_WIDTH, LEGIBLE, chosen, name_places, panels, titles, whiskers

if TYPE_CHECKING:
    from ..analysis import Bootstrap
    from ..labelled import Model

# Ten strong colours and then their pale twins, without the greys, which stand for all other components.
COLOURS = [matplotlib.colormaps["tab20"](i) for pale in (0, 1) for i in range(pale, 20, 2) if i // 2 != 7]
OTHERS = "0.7"
# The most bars in a panel. More samples than that are thinned evenly.
MOST_BARS = 2_000
# A line is broken where the next date is this many times further off than the usual one.
GAP = 10

DAYS = (
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%m/%d/%y",
    "%d/%m/%y",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d-%b-%Y",
)
TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def amounts(
    model: "Model | pd.DataFrame",
    *,
    intervals: "Bootstrap | None" = None,
    level: float = 0.9,
    matches: pd.DataFrame | None = None,
    only: Iterable[object] | None = None,
) -> Figure:
    """Draw how much of each component every sample holds, which is `model.amounts()`.

    If the samples are named by dates, each component gets a line over time. Otherwise there are two panels of
    stacked bars, one for the amounts and one for the proportions. With more than 100 samples, the bars have
    no names and are grouped by their largest component.

    Args:
        model: A `Model`, or a DataFrame of samples x components like its `amounts()`.
        intervals: A result of `jnmf.bootstrap`. Its confidence intervals are drawn as bands around the lines,
            or in a further panel of bars for each component.
        level: The confidence level of those intervals.
        matches: A result of `jnmf.match`. The titles and the legend then also name the known components that
            were matched.
        only: The names of the components to draw. In stacked bars, the others are joined into one grey part.
            The default is every component that some sample holds.

    Returns:
        A Matplotlib figure.

    Example:
        ```python
        figure = jnmf.plot.amounts(model)
        ```
    """
    table = model if isinstance(model, pd.DataFrame) else model.amounts()
    shown = chosen(table.columns, only)
    if only is None and table.to_numpy().any():
        shown = shown[table.any()]
    ends = (
        [] if intervals is None else [end[shown].to_numpy() for end in intervals.interval("amounts", level)]
    )
    if (dates := as_dates(table.index)) is not None:
        return _over_dates(table[shown].to_numpy(), dates, ends, titles(shown, matches))
    return _stacked(table, shown, ends, titles(shown, matches))


def as_dates(samples: pd.Index) -> pd.DatetimeIndex | None:
    """The samples' names as dates, if they all are, beyond doubt, and no two are the same."""
    if isinstance(samples, pd.DatetimeIndex | pd.PeriodIndex):
        readings = [samples.to_timestamp() if isinstance(samples, pd.PeriodIndex) else samples]
    else:
        names = pd.Index([str(name).strip() for name in samples])
        if not names.str.match(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}|\d{4}-\d\d$").all():
            return None
        formats = ["ISO8601", *map("".join, itertools.product(DAYS, TIMES))]
        readings = [pd.to_datetime(names, format=form, errors="coerce", utc=True) for form in formats]
    whole = [dates for dates in readings if len(dates) > 1 and dates.is_unique and not dates.hasnans]
    if not all(dates.equals(whole[0]) for dates in whole):
        # Either the day or the month could lead. That is settled only if one reading alone is in order.
        whole = [dates for dates in whole if dates.is_monotonic_increasing or dates.is_monotonic_decreasing]
        return whole[0] if len(whole) == 1 else None
    return whole[0] if whole else None


def _over_dates(
    values: np.ndarray, dates: pd.DatetimeIndex, ends: Sequence[np.ndarray], names: list[str]
) -> Figure:
    order = dates.argsort()
    days = matplotlib.dates.date2num(dates.tz_localize(None)[order])
    gaps = 1 + np.flatnonzero(np.diff(days) > GAP * np.median(np.diff(days)))
    days = np.insert(days, gaps, days[gaps])
    series, *bands = (np.insert(part[order].astype(float), gaps, np.nan, axis=0) for part in (values, *ends))
    figure, axes = panels(len(names), 1, FULL_WIDTH, 1.4, 0.3)
    for k, (axis, name, colour) in enumerate(zip(axes, names, itertools.cycle(COLOURS), strict=False)):
        axis.plot(days, series[:, k], color=colour, linewidth=0.7, marker=".", markersize=2)
        if bands:
            axis.fill_between(days, bands[0][:, k], bands[1][:, k], color=colour, alpha=0.3, linewidth=0)
        locator = matplotlib.dates.AutoDateLocator()
        axis.xaxis.set_major_locator(locator)
        axis.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
        axis.set_title(name, fontsize=9, loc="left")
        axis.set(ylim=(0, None), xmargin=0.01, ylabel="amount")
        axis.tick_params(labelsize=8, labelbottom=axis is axes[-1])
    return figure


def _order(values: np.ndarray) -> np.ndarray:
    """The samples to draw: a few as they come, and many by their largest component and its share."""
    if len(values) <= LEGIBLE:
        return np.arange(len(values))
    order = np.lexsort((-_shares(values).max(axis=1), values.argmax(axis=1)))
    return order[:: -(-len(order) // MOST_BARS)]


def _shares(values: np.ndarray) -> np.ndarray:
    totals = values.sum(axis=1, keepdims=True)
    return values / np.where(totals > 0, totals, 1)


def _stack(axis: Axes, parts: np.ndarray, colours: Sequence[object]) -> list:
    """A bar for each row of `parts`. Many bars are one outline for each colour, which is far quicker."""
    tops, places = parts.cumsum(axis=1), np.arange(len(parts))
    layers = zip(parts.T, (tops - parts).T, colours, strict=True)
    if len(parts) <= LEGIBLE:
        return [axis.bar(places, part, 0.85, base, color=colour) for part, base, colour in layers]
    edges = np.column_stack([places - 0.5, places + 0.5]).ravel()
    return [
        axis.fill_between(edges, base.repeat(2), (base + part).repeat(2), color=colour, linewidth=0)
        for part, base, colour in layers
    ]


def _stacked(table: pd.DataFrame, shown: pd.Index, ends: Sequence[np.ndarray], names: list[str]) -> Figure:
    # There are only so many colours that can be told apart, and they go to the largest components.
    own = np.sort(np.argsort(-table[shown].sum().to_numpy(), kind="stable")[: len(COLOURS)])
    parts, labels = table[shown[own]].to_numpy(float), [names[k] for k in own]
    colours: list[object] = list(COLOURS[: len(own)])
    if (rest := table.drop(columns=shown[own]).sum(axis=1)).any():
        parts, labels, colours = np.column_stack([parts, rest]), [*labels, "others"], [*colours, OTHERS]
    order, named = _order(parts), len(table) <= LEGIBLE
    heights = [2.4, 2.4] + [1.2] * (len(own) if ends else 0)
    figure, axes = panels(len(heights), 1, FULL_WIDTH, float(np.mean(heights)), 1 if named else 0.4)
    axes[0].get_gridspec().set_height_ratios(heights)  # type: ignore[union-attr]
    handles = _stack(axes[0], parts[order], colours)
    _stack(axes[1], _shares(parts)[order], colours)
    axes[0].set(ylabel="amount", ylim=(0, 1.05 * parts[order].sum(axis=1).max() or 1))
    axes[1].set(ylabel="proportion", ylim=(0, 1))
    figure.legend(handles, labels, loc="outside right upper", fontsize=8, frameon=False)
    for i, (axis, k) in enumerate(zip(axes[2:], own, strict=False)):
        _stack(axis, parts[order, i : i + 1], colours[i : i + 1])
        whiskers(axis, np.arange(len(order)), ends[0][order, k], ends[1][order, k])
        axis.set_title(labels[i], fontsize=9, loc="left")
        axis.set(ylabel="amount", ylim=(0, None))
    for axis in axes:
        axis.set(xlim=(-0.6, len(order) - 0.4), xticks=[])
        axis.tick_params(labelsize=8)
    if named:
        name_places(axes[-1], table.index)
    else:
        some = f"{len(order):,} of " if len(order) < len(table) else ""
        axes[-1].set_xlabel(f"{some}{len(table):,} samples, grouped by their largest component")
    return figure
