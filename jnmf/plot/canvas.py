"""What all pictures share: a grid of panels, users' labels as plain text, and error bars."""

import re
from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..inputs import listed

# Of a figure whose panels each span it, in inches.
FULL_WIDTH = 11
# The most names that can be read along such a panel.
LEGIBLE = 100


def panels(
    count: int = 1, columns: int = 1, width: float = 6, height: float = 4, margin: float = 0
) -> tuple[Figure, list[Axes]]:
    """`count` panels of a `width` and a `height` each, with a `margin` for labels that they share."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure, axes = plt.subplots(
        rows, columns, figsize=(width * columns, height * rows + margin), layout="constrained", squeeze=False
    )
    for spare in axes.ravel()[count:]:
        spare.remove()
    return figure, list(axes.ravel()[:count])


def text(label: object, limit: int = 24) -> str:
    """A user's label on one line, shortened, and kept from being read as mathematics."""
    plain = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(label))
    return (plain if len(plain) <= limit else plain[: limit - 1] + "…").replace("$", r"\$")


def chosen(components: pd.Index, only: Iterable[object] | None) -> pd.Index:
    """The components to draw: all of them, or `only` some."""
    if only is None:
        return components
    wanted = pd.Index([only] if isinstance(only, str) else list(only))
    if wanted.empty or not wanted.isin(components).all():
        raise ValueError(f"only must name some of the components, which are {listed(components)}.")
    return wanted


def titles(components: pd.Index, matches: pd.DataFrame | None, joint: str = " ") -> list[str]:
    """Each component's name, with its counterpart if a table from `jnmf.match` gives one."""
    found = {} if matches is None else {row.component: row for row in matches.dropna()[::-1].itertuples()}
    return [
        f"{text(name)}{joint}≈ {text(found[name].match)} (cosine {found[name].cosine:.2f})"
        if name in found
        else text(name)
        for name in components
    ]


def whiskers(axis: Axes, places: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Intervals as plain lines, which stay legible among hundreds of bars."""
    axis.vlines(places, low, high, color="0.5", linewidth=0.9 if len(places) <= LEGIBLE else 0.5)


def name_places(axis: Axes, names: Iterable[object]) -> None:
    """Upright names under the places 0, 1, 2 and so on."""
    labels = [text(name) for name in names]
    axis.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8 if len(labels) <= 60 else 6)
