"""Components over their features: as images, spectra, bars for categories, or the leading few."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..channels import CHANNELS, SUBSTITUTIONS, as_channels
from ..inputs import Factors
from .canvas import FULL_WIDTH, LEGIBLE, chosen, name_places, panels, text, titles, whiskers

if TYPE_CHECKING:
    from ..analysis import Bootstrap
    from ..labelled import Model

# COSMIC's colours for the six substitutions.
SUBSTITUTION_COLOURS = ("#03bdef", "#010101", "#e42926", "#cbcaca", "#a2cf63", "#ecc7c5")
# Bars get a logarithmic axis if the features' sizes span more than this, as those of chemical species do.
WIDE_RANGE = 100


def components(
    fit: Factors,
    *,
    shape: tuple[int, int] | None = None,
    names: Collection[object] | None = None,
    x: Sequence[float] | np.ndarray | None = None,
    top: int = 10,
) -> Figure:
    """Draw the components of a fit as images, as lines, or as bars for their largest features.

    Give one of `shape`, `names` and `x` to choose the form. With none of them, a `Fit` is drawn as lines, and
    a `Model` in the form that `profiles` would choose.

    Args:
        fit: A `Fit`, a `Model`, or anything else with the components as its `H`.
        shape: The `(height, width)` of an image, to draw each component as one.
        names: The names of the features, to draw bars for the `top` ones of each component.
        x: The position of each feature, such as its wavelength, to draw each component as a line over them.
        top: How many features get a bar.

    Returns:
        A Matplotlib figure with a panel for each component.

    Example:
        ```python
        figure = jnmf.plot.components(fit, shape=(4, 5))
        ```
    """
    H = (
        fit.H
        if isinstance(fit.H, pd.DataFrame)
        else pd.DataFrame(np.asarray(fit.H)).add_prefix("nmf", axis=0)
    )
    for what, size in [
        ("shape", shape and np.prod(shape)),
        ("names", names is not None and len(names)),
        ("x", x is not None and len(x)),
    ]:
        if size and size != H.shape[1]:
            raise ValueError(f"{what} covers {size} features, but the components have {H.shape[1]}.")
    if shape is not None:
        figure = _images(H, shape)
    elif names is not None:
        figure = _leading(H.set_axis(list(names), axis=1), top)
    else:
        figure = _over_features(H, top) if x is None else _spectra(H, np.asarray(x))
    return _titled(figure, H.index, None)


def profiles(
    model: "Model",
    *,
    intervals: "Bootstrap | None" = None,
    level: float = 0.9,
    matches: pd.DataFrame | None = None,
    only: Iterable[object] | None = None,
    top: int = 10,
) -> Figure:
    """Draw each component's shares of the features, which are the rows of `model.profiles()`.

    The form depends on the names of the features. The 96 single-base substitution channels of mutational
    signatures are drawn as bars in their customary order and colours. Features that are numbers in order,
    such as wavelengths, or that have no names, are drawn as a line. Any other features get bars.

    Args:
        model: The `Model`.
        intervals: A result of `jnmf.bootstrap`, whose confidence intervals are then drawn too.
        level: The confidence level of those intervals.
        matches: A result of `jnmf.match`. Each title then also names the known component that was matched.
        only: The names of the components to draw. The default is all of them.
        top: If there are more than 100 named features, how many of the largest get a bar.

    Returns:
        A Matplotlib figure with a panel for each component.

    Example:
        ```python
        figure = jnmf.plot.profiles(model, only=["nmf0", "nmf2"])
        ```
    """
    shown = chosen(model.components, only)
    ends = () if intervals is None else intervals.interval("profiles", level)
    figure = _over_features(model.profiles().loc[shown], top, [end.loc[shown].to_numpy() for end in ends])
    return _titled(figure, shown, matches)


def top_features(
    model: "Model", n: int = 10, *, matches: pd.DataFrame | None = None, only: Iterable[object] | None = None
) -> Figure:
    """Draw bars for the features that most set each component apart, by their score in `model.top_features`.

    Args:
        model: The `Model`.
        n: The most features to draw for each component. Only those with a score above zero are drawn.
        matches: A result of `jnmf.match`. Each title then also names the known component that was matched.
        only: The names of the components to draw. The default is all of them.

    Returns:
        A Matplotlib figure with a panel for each component.

    Example:
        ```python
        figure = jnmf.plot.top_features(model, n=5)
        ```
    """
    shown, table = chosen(model.components, only), model.top_features(n)
    count = min(n, model.H.shape[1])
    figure, axes = panels(len(shown), 4, FULL_WIDTH / 4, 0.9 + 0.19 * count)
    for axis, name in zip(axes, shown, strict=True):
        rows = table[(table["component"] == name) & (table["score"] > 0)]
        _ranked(axis, rows["feature"], rows["score"].to_numpy())
        axis.set_ylim(len(rows) - count - 0.5, len(rows) - 0.3)
    figure.supxlabel("log₂ of the fold change over the other components", fontsize="small")
    return _titled(figure, shown, matches)


def _titled(figure: Figure, names: pd.Index, matches: pd.DataFrame | None) -> Figure:
    narrow = figure.get_figwidth() / figure.axes[0].get_gridspec().ncols < FULL_WIDTH / 2  # type: ignore[union-attr]
    for axis, title in zip(figure.axes, titles(names, matches, "\n" if narrow else " "), strict=True):
        axis.set_title(title, fontsize=9, loc="center" if narrow else "left")
        axis.tick_params("both" if narrow else "y", labelsize=8)
    return figure


def _positions(features: pd.Index) -> np.ndarray | None:
    """The features as numbers, if they are numbers in order, all with the same unit or with none."""
    parts = [
        re.fullmatch(r"(-?\d*\.?\d+(?:[eE][-+]?\d+)?)\s*(\D.*)?", str(name).strip()) for name in features
    ]
    if len(parts) < 2 or not all(parts) or len({part[2] for part in parts if part}) > 1:
        return None
    numbers = pd.Index([float(part[1]) for part in parts if part])
    return numbers.to_numpy() if numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing else None


def _over_features(H: pd.DataFrame, top: int, ends: Sequence[np.ndarray] = ()) -> Figure:
    """In the form that suits the features. `ends` are the low and the high ends of intervals, or empty."""
    if (channels := as_channels(H.columns)) is not None:
        return _mutations(H, CHANNELS.get_indexer(channels), ends)
    if (x := _positions(H.columns)) is not None:
        return _spectra(H, x, ends)
    return _categories(H, ends) if H.shape[1] <= LEGIBLE else _leading(H, top, ends)


def _images(H: pd.DataFrame, shape: tuple[int, int]) -> Figure:
    figure, axes = panels(len(H), max(5, int(np.ceil(len(H) ** 0.5))), 1.5, 1.5 * shape[0] / shape[1] + 0.3)
    for axis, component in zip(axes, H.to_numpy(), strict=True):
        axis.imshow(component.reshape(shape), cmap="gray_r", vmin=0)
        axis.set(xticks=[], yticks=[])
    return figure


def _spectra(H: pd.DataFrame, x: np.ndarray, ends: Sequence[np.ndarray] = ()) -> Figure:
    figure, axes = panels(len(H), 4, FULL_WIDTH / 4, 2)
    for k, (axis, component) in enumerate(zip(axes, H.to_numpy(), strict=True)):
        axis.plot(x, component, linewidth=1)
        if ends:
            axis.fill_between(x, ends[0][k], ends[1][k], alpha=0.3, linewidth=0)
        axis.set_ylim(bottom=0)
    return figure


def _ranked(axis: Axes, names: Iterable[object], values: np.ndarray) -> None:
    """Horizontal bars, with the first at the top."""
    axis.barh(range(len(values)), values[::-1])
    axis.set_yticks(range(len(values)), [text(name) for name in names][::-1])


def _leading(H: pd.DataFrame, top: int, ends: Sequence[np.ndarray] = ()) -> Figure:
    figure, axes = panels(len(H), 4, FULL_WIDTH / 4, 0.9 + 0.19 * min(top, H.shape[1]))
    for k, (axis, component) in enumerate(zip(axes, H.to_numpy(), strict=True)):
        leading = np.argsort(-component, kind="stable")[:top]
        _ranked(axis, H.columns[leading], component[leading])
        if ends:
            axis.hlines(range(len(leading)), *(end[k, leading[::-1]] for end in ends), color="0.1")
    return figure


def _bars(
    H: pd.DataFrame, places: np.ndarray, colours: np.ndarray | str, ends: Sequence[np.ndarray], margin: float
) -> tuple[Figure, list[Axes]]:
    figure, axes = panels(len(H), 1, FULL_WIDTH, 1.4, margin)
    for k, (axis, component) in enumerate(zip(axes, H.to_numpy(), strict=True)):
        axis.bar(places, component, 0.7, color=colours)
        if ends:
            whiskers(axis, places, ends[0][k], ends[1][k])
        axis.set(xlim=(-0.7, places.max() + 0.7), xticks=[])
    return figure, axes


def _mutations(H: pd.DataFrame, places: np.ndarray, ends: Sequence[np.ndarray]) -> Figure:
    each = len(CHANNELS) // len(SUBSTITUTIONS)
    figure, axes = _bars(H, places, np.array(SUBSTITUTION_COLOURS)[places // each], ends, 0.4)
    for axis in axes:
        axis.set(xlim=(-0.5, len(CHANNELS) - 0.5), ylim=(0, 1.25 * axis.get_ylim()[1]))
        for i, (substitution, colour) in enumerate(zip(SUBSTITUTIONS, SUBSTITUTION_COLOURS, strict=True)):
            axis.axvspan(i * each - 0.5, (i + 1) * each - 0.5, 0.86, 1, color=colour, linewidth=0)
            style = {"color": "white" if substitution in ("C>G", "C>T") else "black", "size": 8}
            middle = (i + 0.5) / len(SUBSTITUTIONS), 0.92
            axis.text(*middle, substitution, style, transform=axis.transAxes, ha="center", va="center")
    contexts = [name[0] + name[2] + name[-1] for name in CHANNELS]
    axes[-1].set_xticks(range(len(CHANNELS)), contexts, rotation=90, fontsize=7, family="monospace")
    return figure


def _categories(H: pd.DataFrame, ends: Sequence[np.ndarray]) -> Figure:
    places = np.arange(H.shape[1])
    figure, axes = _bars(H, places, "#7fb2d6", ends, 1)
    sizes = H.max()[lambda sizes: sizes > 0]
    for axis in axes:
        axis.set_xticks(places, [""] * len(places))
        axis.grid(axis="x", color="0.92")
        axis.set_axisbelow(True)
        if sizes.max() > WIDE_RANGE * sizes.quantile(0.25):
            axis.set(yscale="log", ylim=(sizes.quantile(0.05) / 30, 2 * sizes.max()))
    name_places(axes[-1], H.columns)
    return figure
