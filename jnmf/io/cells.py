"""What the table reader needs of a text file or a sheet."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .errors import CellError
from .numbers import Cell


@dataclass
class Body:
    """The rows of a table: each cell's value or NaN, which cells are words, and a column as it is written."""

    values: np.ndarray
    words: np.ndarray
    column: Callable[[int], Sequence[Cell]]


class Cells(abc.ABC):
    """Rows of cells, known by their line number in the file, from 1."""

    lines: list[int]  # those that are not blank
    blank: list[int]
    comments: dict[int, str]  # lines that start with # and are no rows
    faults: Sequence[CellError] = ()  # to be raised if their cell turns out to be part of the table

    @abc.abstractmethod
    def row(self, line: int) -> list[Cell]:
        """Text is stripped of spaces, and an empty cell is `""`."""

    @abc.abstractmethod
    def decimal_mark(self, lines: list[int]) -> str:
        """The mark that the numbers on these lines show."""

    @abc.abstractmethod
    def body(self, lines: list[int], width: int, decimal: str) -> Body:
        """What these lines hold."""

    def cell_name(self, line: int, place: int) -> str:
        return f"line {line}"


def evenly_spaced[Item](items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` of the `items`, evenly from the first to the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)]
