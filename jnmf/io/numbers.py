"""Numbers as they are written in tables."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from .errors import AmbiguousFileError, spelled

# Text, or the number that a spreadsheet has stored, which is never parsed again.
Cell = str | float

MISSING = frozenset(["", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "None"])
# A quantity with a sign, a unit or a detection limit, or a spreadsheet's error: among numbers these are
# errors, where other text would be a label.
NUMBER_LIKE = re.compile(
    r"[<>≤~(+\-−$€£¥\s]*\d[\d.,'\s]*(\s[a-zA-Zµ°/]{1,5}|[%$€£)]|\s[%$€£])?"
    r"|(?i:true|false|yes|no|n\.?d\.?|bdl|[<>]\s*\w+|-+|\?)|#[A-Z/0]+[!?]"
)
DATE = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2,4}")
MARKED = re.compile(r"[+-]?[\d.,\s']*([.,])\d+([eE][+-]?\d+)?")
UNCLEAR = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
PLAIN = {
    mark: re.compile(rf"[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.I | re.ASCII)
    for mark in ".,"
}
GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}' \u00a0\u202f]\d{{3}})+([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}
# So many numbers that show their decimal mark settle it for the whole table.
ENOUGH_MARKS = 200


def decimal_mark(rows: Iterable[tuple[int, Sequence[Cell]]], semicolons: bool) -> str:
    """`1,5` and `1.234,5` show a comma, and `1.5` a point, but `1,234` alone shows nothing.

    Nor does `1.234`, between semicolons or in a column whose other numbers are whole.
    """
    votes: Counter[str] = Counter()
    unclear: dict[int, tuple[int, str]] = {}  # the first such cell of each column, and its line
    whole_columns = set()
    for count, (line, row) in enumerate(rows):
        for place, cell in enumerate(row):
            if count and as_label(cell).isdigit():  # the first row may be a header
                whole_columns.add(place)
            elif isinstance(cell, str) and (match := MARKED.fullmatch(cell)) and not DATE.fullmatch(cell):
                mark, other = match[1], "." if match[1] == "," else ","
                if UNCLEAR.fullmatch(cell):
                    unclear.setdefault(place, (line, cell))
                elif cell.count(mark) == 1:
                    votes[mark] += 1
                elif GROUPED[other].fullmatch(cell):
                    votes[other] += 1
        if votes.total() >= ENOUGH_MARKS:
            break
    doubts = (at for place, at in unclear.items() if semicolons or "," in at[1] or place in whole_columns)
    doubt = next(doubts, None)
    if doubt and not votes:
        raise AmbiguousFileError(
            f"in {doubt[1]!r} on line {doubt[0]}, the mark could be decimal or could group thousands. Give "
            f"the decimal mark: {spelled('decimal', '.')} or {spelled('decimal', ',')}.",
            "decimal",
        )
    return "," if votes[","] > votes["."] else "."


def number(cell: Cell, decimal: str) -> float | None:
    """The cell's value, NaN if it is missing, or `None` if it is a word: any other text."""
    if not isinstance(cell, str):
        return cell
    if cell in MISSING:
        return math.nan
    if cell[0].isalpha() and cell[0] not in "iInN":  # most labels, at a fraction of the cost
        return None
    if PLAIN[decimal].fullmatch(cell):
        return float(cell.replace(",", "."))
    if GROUPED[decimal].fullmatch(cell):
        return float(re.sub(rf"[^\d{decimal}+-]", "", cell).replace(",", "."))
    return None


def parse(cells: Sequence[Cell], decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value, or NaN; and which cells are words."""
    numbers = [number(cell, decimal) for cell in cells]
    return np.array(numbers, float), np.array([value is None for value in numbers], bool)


def is_word(cell: Cell) -> bool:
    """With either decimal mark."""
    return number(cell, ".") is None and number(cell, ",") is None


def is_name(cell: Cell) -> bool:
    """Whether it is text that does not look like an attempt at a quantity."""
    return (
        isinstance(cell, str)
        and is_word(cell)
        and bool(DATE.fullmatch(cell) or not NUMBER_LIKE.fullmatch(cell))
    )


def has_numbers(cells: Sequence[Cell]) -> bool:
    return any(cell not in MISSING and not is_word(cell) for cell in cells)


def as_label(cell: Cell) -> str:
    return cell if isinstance(cell, str) else str(cell).removesuffix(".0")
