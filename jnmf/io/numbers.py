"""Numbers as they are written in tables."""

import contextlib
import re

import numpy as np
import pandas as pd

MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "None"]
# A quantity with a sign, a unit or a detection limit: an error, where other text would be a label.
NUMBER_LIKE = re.compile(
    r"[<>≤~(+\-−$€£¥\s]*\d[\d.,'\s]*(\s[a-zA-Zµ°/]{1,5}|[%$€£)]|\s[%$€£])?"
    r"|(?i:true|false|yes|no|n\.?d\.?|bdl|[<>]\s*\w+|-+|\?)"
)
DATE = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2,4}")


def _grouped(mark: str) -> str:
    """A number with `mark` between its thousands."""
    return rf"[+-]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+"


def decimal_mark(text: np.ndarray, delimiter: str | None, lines: np.ndarray) -> str:
    """`1,5` and `1.234,5` show a comma, and `1.5` a point, but `1,234` alone shows nothing."""
    if delimiter != ";" and not any("," in "".join(row) for row in text.tolist()):
        return "."
    cells = pd.Series(text.ravel())
    cells = cells[cells.str.fullmatch(r"[+-]?[\d.,\s']*[.,]\d+([eE][+-]?\d+)?") & ~cells.str.fullmatch(DATE)]
    last = cells.str.extract(r"([.,])[^.,]*$", expand=False)
    unclear = cells.str.fullmatch(_grouped(",")) | cells.str.fullmatch(_grouped("."))
    if not unclear.all():
        return str(last[~unclear].mode()[0])
    if len(cells) and (delimiter == ";" or (last == ",").any()):
        raise ValueError(
            f"in {cells.iloc[0]!r} on line {lines[cells.index[0] // text.shape[1]] + 1}, the mark could be "
            'decimal or could group thousands. Give the decimal mark, "." or ",", with decimal.'
        )
    return "."


def parse(text: np.ndarray, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value, or NaN; and which cells hold something that is neither that nor missing."""
    if decimal not in (".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    values, words = np.full(text.shape, np.nan), np.zeros(text.shape, bool)
    filled = text != ""
    if text.ndim == 2:  # below a heading, most columns are plain numbers, and are read in one call
        for cells, numbers, used in zip(text[1:].T, values[1:].T, filled[1:].T, strict=True):
            joined = "".join(cells.tolist())
            if joined.isascii() and not any(mark in joined for mark in ("_", "." if decimal == "," else ",")):
                with contextlib.suppress(ValueError):
                    numbers[used] = cells[used].astype(float)
    rest = filled & ~np.isfinite(values)
    values[rest], words[rest] = _parse_cells(text[rest].astype(np.dtypes.StringDType()), decimal)
    return values, words


def _parse_cells(cells: np.ndarray, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    other = "," if decimal == "." else "."
    plain = (
        cells
        if decimal == "."
        else np.where(np.strings.find(cells, ".") < 0, np.strings.replace(cells, ",", "."), "")
    )
    # pandas only says which of the unusual cells are numbers: it is slow, and rounds last digits.
    numeric = np.strings.isdecimal(np.strings.replace(plain, ".", "", 1))
    numeric[~numeric] = pd.notna(pd.to_numeric(plain[~numeric].astype(object), errors="coerce"))
    values = np.where(numeric, plain, "nan").astype(float)
    rest = pd.Series(cells[np.isnan(values)].astype(object), np.flatnonzero(np.isnan(values)), dtype=object)
    rest = rest[~rest.isin(MISSING)]
    marks = other + "' \u00a0\u202f"
    grouped = rest.str.fullmatch(rf"{_grouped(marks)}(?:[{decimal}]\d+)?").astype(bool)
    values[rest.index[grouped]] = (
        rest[grouped].str.replace(f"[{marks}]", "", regex=True).str.replace(",", ".").astype(float)
    )
    words = np.zeros(len(cells), bool)
    words[rest.index[~grouped]] = True
    return values, words
