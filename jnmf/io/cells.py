"""What the table reader needs of a text file or a sheet."""

import abc
from collections.abc import Sequence

import numpy as np

from .errors import CellError
from .numbers import Cell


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
    def column(self, lines: list[int], place: int) -> Sequence[Cell]:
        """The cells at this place, from 0, on these lines."""

    @abc.abstractmethod
    def decimal_mark(self, lines: list[int]) -> str:
        """The mark that the numbers on these lines show."""

    @abc.abstractmethod
    def numbers(self, lines: list[int], width: int, decimal: str) -> tuple[np.ndarray, np.ndarray]:
        """The value of each cell on these lines, or NaN; and which cells are words."""

    def cell_name(self, line: int, place: int) -> str:
        return f"line {line}"


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` places, evenly from the first of `count` to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
