"""Telling a table from the titles above it and the footnotes below it."""

import itertools
import re
from collections import Counter

from .cells import Cells, evenly_spaced
from .numbers import Cell, as_label, has_numbers, is_name, is_word

# A table's usual row is judged from this many, or from fewer if they are wide.
SAMPLED_ROWS, SAMPLED_CELLS = 50, 20_000


def label_pattern(text: str) -> str:
    """What labels of one kind share: `s12` and `p3` are both `a0`, and `TP53` is `A0`."""
    return re.sub(r"\d+", "0", re.sub(r"[A-Z]+", "A", re.sub(r"[^\W\dA-Z_]+", "a", text)))


def _filled(row: list[Cell]) -> list[Cell]:
    return [cell for cell in row if cell != ""]


def _first_place(row: list[Cell]) -> int:
    return next((place for place, cell in enumerate(row) if cell != ""), 0)


def table_lines(cells: Cells, notes: list[str]) -> tuple[list[int], int]:
    """The lines of the header and the rows, and how many cells a row has."""
    lines = cells.lines
    most = min(max(SAMPLED_CELLS // len(cells.row(lines[len(lines) // 2])), 5), SAMPLED_ROWS)
    sample = [cells.row(line) for line in evenly_spaced(lines, most)]
    fullest = max(len(_filled(row)) for row in sample)
    rows = [row for row in sample if has_numbers(row)] or sample
    width = max((count, width) for width, count in Counter(map(len, rows)).items())[1]
    start = _titles(cells, fullest, min(map(_first_place, rows)))
    stop = _footnotes(cells, start, width, rows) if fullest > 1 else len(lines)
    for line in [*lines[:start], *lines[stop:]]:
        first = next(iter(_filled(cells.row(line))), "")
        notes.append(f"line {line} is not data: {as_label(first)[:40]!r}")
    return lines[start:stop], width


def _titles(cells: Cells, fullest: int, margin: int) -> int:
    """How many lines come before the table: those with a little text beside empty cells."""
    short = []
    for line in cells.lines:
        row = cells.row(line)
        filled = _filled(row)
        comment = (
            str(row[margin % len(row)]).startswith("#") and len(filled) < fullest and not has_numbers(row)
        )
        # Over a single column, a lone name with an empty corner beside it is the header.
        if not comment and (len(filled) > fullest / 2 or (fullest == 2 and _first_place(row) > margin)):
            break
        short.append(filled)
    else:
        return 0
    if all(map(is_word, filled)) or sum(map(is_name, filled)) > max(2, len(filled) / 2):
        return len(short)  # above a header, even numbers are no data
    return next((i for i, filled in enumerate(short) if has_numbers(filled)), len(short))


def _footnotes(cells: Cells, start: int, width: int, rows: list[list[Cell]]) -> int:
    """Where they start. A lone label at the end is not one: it is a sample whose cells are all missing."""
    lines = cells.lines
    stop = len(lines)
    while (
        stop > start + 1 and len(last := _filled(cells.row(lines[stop - 1]))) <= 1 and all(map(is_word, last))
    ):
        stop -= 1
    spacing = min((b - a for a, b in itertools.pairwise(lines[:SAMPLED_ROWS])), default=1)
    while stop < len(lines) and lines[stop] - lines[stop - 1] <= spacing:
        row = cells.row(lines[stop])
        place = _first_place(row)
        labels = [str(other[place]) for other in rows if place < len(other) and is_word(other[place])]
        if not _could_be_label(str(row[place]), labels, as_wide=len(row) == width):
            break
        stop += 1
    return stop


def _could_be_label(text: str, labels: list[str], as_wide: bool) -> bool:
    if not labels or not any(map(str.isalnum, text)):
        return False
    if label_pattern(text) in map(label_pattern, labels):
        return True
    extra_words = len(text.split()) - max(len(label.split()) for label in labels)
    annotated = re.search(r"^[#*(]|: |\.$", text)
    return as_wide and extra_words <= 1 and not annotated
