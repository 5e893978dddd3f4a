"""Finding the matrix and its labels in a table as people save it."""

import csv
import gzip
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..labelled import Table, listed
from .numbers import DATE, NUMBER_LIKE, decimal_mark, parse

# In order of precedence, since commas also occur inside numbers and labels.
DELIMITERS = "\t;|,"
SAMPLED_LINES = 200
# Headings of columns whose numbers name a row and do not measure it; and of those that may.
IDENTIFIER = re.compile(r"(?i:(.*[\s_.])?id|index|sample|unnamed: \d+)?|.*[a-z]I[Dd]")
DOUBTFUL = re.compile(r"(?i:name|label|class|date|time|timestamp|year|month|day|row|#)|[Nn]o\.?")
TOTAL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)


def delimited_cells(path: Path, encoding: str) -> tuple[np.ndarray, str]:
    """Every cell as text, and the delimiter: the one that splits the most lines evenly."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(
        path, "rt", encoding=encoding, newline=""
    ) as file:
        lines = list(file)
    if any("\0" in line for line in lines[:5]):
        raise UnicodeError

    def rows(delimiter: str, lines: list[str]) -> list[list[str]]:
        lines = [line.strip() for line in lines] if delimiter == " " else lines
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))

    def even_lines(delimiter: str) -> int:
        widths = Counter(len(row) for row in rows(delimiter, lines[:SAMPLED_LINES]) if row)
        split = [count for width, count in widths.items() if width > 1]
        return max(split) if 2 * sum(split) > widths.total() else 0

    try:
        delimiter = max(DELIMITERS, key=even_lines)
        if not even_lines(delimiter):
            delimiter = " " if even_lines(" ") else ","
        table = rows(delimiter, lines)
    except csv.Error as error:
        raise ValueError(
            f"it is not a table: {error}. Look for a quotation mark that is never closed."
        ) from None
    # None marks cells that a short line lacks, which is not the same as leaving them empty.
    cells = np.full((len(table), max(map(len, table), default=0)), None)
    for line, row in zip(cells, table, strict=True):
        line[: len(row)] = row
    return cells, delimiter


def interpret(
    cells: np.ndarray, delimiter: str | None, header: bool | None, labels: int | None, decimal: str | None
) -> Table:
    absent = np.equal(cells, None)  # type: ignore[call-overload]
    text: Any = np.frompyfunc(str.strip, 1, 1)(np.where(absent, "", cells))
    filled = text != ""
    if not filled.any():
        raise ValueError("it is empty.")
    notes: list[str] = []
    lines = _table_lines(text, filled, notes)
    used = filled[lines].any(axis=0)
    for what, kept in [("lines", lines), ("columns", np.flatnonzero(used))]:
        if len(empty := np.setdiff1d(np.arange(kept[0], kept[-1]), kept)):
            notes.append(f"empty {what} are skipped: {listed((empty + 1).tolist())}")
    text, absent = (part[lines].compress(used, axis=1) for part in (text, absent))
    if len(lines) > 1 and absent[0, -1] and not absent[0, :-1].any() and not absent[1:].any():
        text[0], absent[0] = np.roll(text[0], 1), False  # R writes no heading over the row names
    if absent.any():
        i = absent.any(axis=1).argmax()
        raise ValueError(
            f"line {lines[i] + 1} has {(~absent[i]).sum()} cells, but others have {text.shape[1]}."
        )

    decimal = decimal or decimal_mark(text, delimiter, lines)
    values, words = parse(text, decimal)
    if header is None:
        header = _has_header(text, values, words)
    names = text[0] if header else np.array([f"column {j + 1}" for j in np.flatnonzero(used)], object)
    text, values, words, lines = (part[int(header) :] for part in (text, values, words, lines))
    if not len(text):
        raise ValueError("it has a header but no rows.")
    naming = _label_columns(names, text, values, words, labels)
    if (words & ~naming).any():
        i, j = np.argwhere(words & ~naming)[0]
        raise ValueError(
            f"line {lines[i] + 1}, {names[j]!r}, holds {text[i, j]!r}, which is not a number. Leave a "
            "missing value empty, or if the column is a label, say how many columns are with labels."
        )
    if naming.all():
        raise ValueError("it has no column of numbers.")
    if not header:
        notes.append("there is no header")
    if decimal == ",":
        notes.append("the decimal mark is a comma")
    samples = None
    if naming.any():
        notes.append(f"rows are labelled by {listed(names[naming])}")
        samples = pd.Index(
            [" ".join(row) for row in text[:, naming].tolist()],
            name=" ".join(names[naming]) if header else None,
        )
    features = pd.Index(names[~naming]) if header else None
    values = values[:, ~naming]
    _refuse_totals(samples, values, "row")
    _refuse_totals(features, values.T, "column")
    return Table(values, samples, features, tuple(notes))


def _table_lines(text: np.ndarray, filled: np.ndarray, notes: list[str]) -> np.ndarray:
    """The rows that are neither blank, nor a title or a footnote: a little text beside empty cells."""
    lines = np.flatnonzero(filled.any(axis=1))
    counts, widest = filled[lines].sum(axis=1), filled.sum(axis=1).max()
    first = text[lines, filled[lines].argmax(axis=1)]
    wordy = parse(first, ".")[1] & parse(first, ",")[1]
    short = wordy & (counts <= widest / 2)
    short[short] = np.isnan(parse(text[lines[short]], ".")[0]).all(axis=1)  # with numbers, it is data
    aside = short | (np.strings.startswith(first.astype(np.dtypes.StringDType()), "#") & (counts < widest))
    if widest == 2:  # this is also what a header with an empty corner looks like
        aside &= filled[lines, filled[lines].any(axis=0).argmax()]
    start, stop = np.argmin(aside), len(lines) - np.argmin((aside & (counts == 1))[::-1])
    notes += [
        f"line {lines[i] + 1} is not data: {first[i][:40]!r}"
        for i in (*range(start), *range(stop, len(lines)))
    ]
    return lines[start:stop]


def _are_codes(values: np.ndarray) -> bool:
    """Whether they are distinct whole numbers, as years, channels and ids are."""
    return bool(np.isfinite(values).all() and not (values % 1).any() and len(set(values)) == len(values) > 1)


def _has_header(text: np.ndarray, values: np.ndarray, words: np.ndarray) -> bool:
    numeric = (
        ~words[1:].any(axis=0) | (words[1:].mean(axis=0) < 0.5)
        if len(text) > 1
        else np.ones(text.shape[1], bool)
    )
    corner = text[0, 0]
    if words[0, numeric].any() or (IDENTIFIER.fullmatch(corner) and not numeric[0]):
        return True
    top, body = values[0, numeric][int(corner == "") :], np.nan_to_num(values[1:, numeric])
    steps = np.diff(top)
    ordered = len(steps) and ((steps > 0).all() or (steps < 0).all())
    codes = _are_codes(top) and body.size and ((body % 1).any() or top.min() > 10 * body.max())
    if corner == "" or codes or (ordered and (len(steps) >= 4 or np.ptp(steps) == 0)):
        raise ValueError(
            f"the first row, {listed(text[0].tolist(), 4)}, could be data or could name the columns. "
            "Say which with header (--header or --no-header)."
        )
    return False


def _label_columns(
    names: np.ndarray, text: np.ndarray, values: np.ndarray, words: np.ndarray, labels: int | None
) -> np.ndarray:
    if labels is not None:
        return np.arange(len(names)) < labels
    named = np.array([bool(IDENTIFIER.fullmatch(name)) for name in names])
    named[1:] &= names[1:] != ""
    naming = named & words.any(axis=0)
    naming[0] |= named[0] and not (np.nan_to_num(values[:, 0]) % 1).any()
    for j in np.flatnonzero(words.any(axis=0) & ~naming):
        cells = text[words[:, j], j].tolist()
        # A column of quantities with units, or of mostly "ND", is an error and not a label.
        mostly = (
            len(cells) > np.isfinite(values[:, j]).sum() if j == 0 else not np.isfinite(values[:, j]).any()
        )
        naming[j] = mostly and any(DATE.fullmatch(c) or not NUMBER_LIKE.fullmatch(c) for c in cells)
    doubtful = ~naming & (named | np.array([bool(DOUBTFUL.fullmatch(name)) for name in names]))
    if not naming[0] and len(text) >= 4:
        first, steps = values[:, 0], np.diff(values[:, 0])
        doubtful[0] |= (steps > 0).all() and (len(text) >= 10 or np.ptp(steps) == 0)
        doubtful[0] |= _are_codes(first) and first.min() > 100 * np.nan_to_num(values[:, 1:]).max(initial=0)
    if (doubtful & ~words.any(axis=0)).any():
        raise ValueError(
            f"{names[doubtful.argmax()]!r} could be a feature or could label the rows. Put label "
            "columns first, and say how many there are with labels (--labels 0 if none)."
        )
    return naming


def _refuse_totals(names: pd.Index | None, lines: np.ndarray, what: str) -> None:
    if names is not None and len(names) > 2 and TOTAL.fullmatch(names[-1].strip()):
        sums = np.nansum(lines[:-1], axis=0)
        if np.allclose(np.where(np.isnan(lines[-1]), sums, lines[-1]), sums, rtol=0.01):
            raise ValueError(
                f"the last {what}, {names[-1]!r}, is the sum of the others and not data. Remove it."
            )
