"""Finding which row names a table's columns, and which columns name its rows."""

import re
from collections.abc import Sequence

import numpy as np

from ..inputs import listed
from . import evidence
from .cells import Body, evenly_spaced
from .errors import AmbiguousFileError, ReadError, spelled
from .evidence import Finding
from .numbers import Cell, as_label, is_name, is_word, parse

TOTAL = re.compile(r"\s*((grand )?totals?:?|sum)\s*", re.IGNORECASE)
# With this many headings in a numbered series, whole numbers under another one are likely a class.
LONG_SERIES = 8


def has_header(first: list[Cell], below: Body, decimal: str, label_count: int, notes: list[str]) -> bool:
    """Whether the row `first` names the columns of the rows `below` it."""
    top, words = parse(first, decimal)
    if not len(below.values):
        return bool(words.any())
    rows = evenly_spaced(range(len(below.values)), evidence.SAMPLED_ROWS)
    values, worded = below.values[rows], below.words[rows].sum(axis=0)
    numeric = (worded <= np.isfinite(values).sum(axis=0) / 2) & (np.arange(len(first)) >= label_count)
    used = [j for j in np.flatnonzero(numeric) if first[j] != "" or np.isfinite(values[:, j]).any()]
    headings = [first[j] for j in used if words[j]]
    if any(map(is_name, headings)) or (headings and not np.isfinite(top[used]).any()):
        return True
    if not used:
        return bool(words.any())
    if headings:  # such as <0.1 beside numbers, which is then named as the fault that it is
        return False
    lead = int(min([used[0], *np.flatnonzero(worded), *range(label_count)]))
    corner = as_label(first[lead]) if lead < used[0] or first[lead] == "" else None
    used = [j for j in used if j != lead or corner is None]
    labelled = corner is not None and (worded[lead] or label_count)
    labels = [*map(as_label, below.column(lead)[: evidence.SAMPLED_ROWS])] if labelled else []
    finding = evidence.header_finding(top[used], values[:, used], corner, labels) if used else None
    if finding is None:
        return False
    if not finding.sure:
        raise AmbiguousFileError(
            f"the first row, {listed([*map(as_label, first)], 4)}, could be data or could name the "
            f"columns: {finding.reason}. Say which: header=True (--header) or header=False (--no-header).",
            "header",
        )
    notes.append(f"the first row is the header, since {finding.reason}")
    return True


def label_columns(names: list[str], written: list[str] | None, places: list[int], body: Body) -> list[int]:
    """Which of the columns at `places` label the rows.

    Messages call the columns by their `names`, and `written` is the header, if there is one.
    """
    worded = body.words.max(axis=0)
    found = [j for j in places if worded[j] and _holds_names(body, j, first=j == places[0])]
    numeric = np.setdiff1d(places, found).astype(int)
    if not len(numeric):
        return found
    headings = [written[j] if written else "" for j in numeric]
    series, odd = evidence.odd_headings(headings)
    sample = body.values[evenly_spaced(range(len(body.values)), evidence.SAMPLED_ROWS)]
    years = evidence.year_columns(sample[:, numeric]) & ~series & (bool(written) and len(sample) > 1)

    def finding_at(i: int, leading: bool) -> Finding | None:
        """`leading` says that only labels come before this column."""
        place = int(numeric[i])
        opens_table = bool(written) and place == places[0]
        rest = np.setdiff1d(numeric, [place, *found]).tolist()
        others = sample.take(evenly_spaced(rest, evidence.SAMPLED_COLUMNS), axis=1)
        finding = _declared(headings, body, place) if opens_table else None
        if others.size and (leading or (written and i == len(numeric) - 1 and not series[i])):
            finding = finding or evidence.order_finding(body.values[:, place], others)
        if (leading or odd[i]) and not series[i]:
            finding = finding or evidence.code_finding(sample[:, place], others, bool(odd[i]), opens_table)
        if odd[i] and np.isfinite(sample[:, place]).any():
            among_numbers = not is_word(headings[series.argmax()])
            if among_numbers or (series.sum() >= LONG_SERIES and evidence.is_whole(sample[:, place])):
                finding = finding or Finding("its heading is unlike the rest")
        if years[i]:
            finding = finding or Finding("it seems to hold years")
        return finding and finding._replace(sure=finding.sure and opens_table and not series[i])

    first_data = 0
    for i in sorted({0, min(1, len(numeric) - 1), len(numeric) - 1, *np.flatnonzero(odd | years)}):
        if finding := finding_at(i, leading=i == first_data):
            if not finding.sure:
                raise _question(names, int(numeric[i]), found, finding.reason)
            found, first_data = [int(numeric[i]), *found], 1
    return found


def _holds_names(body: Body, place: int, first: bool) -> bool:
    """A column of quantities with units, or of mostly "ND", is an error and not a label."""
    numbers = np.isfinite(body.values[:, place]).sum()
    mostly = body.words[:, place].sum() >= numbers if first else not numbers
    return bool(mostly) and any(map(is_name, body.column(place)))


def _declared(headings: list[str], body: Body, place: int) -> Finding | None:
    """Whether the way that the first column is written marks it as labels."""
    if headings[0] == "" and all(headings[1:]):
        return Finding("it alone has no heading", sure=True)
    if evidence.is_whole(body.values[:, place]):
        padded = (isinstance(cell, str) and re.fullmatch(r"0\d+", cell) for cell in body.column(place)[:100])
        if evidence.ID.fullmatch(headings[0]) or any(padded):
            return Finding("it is written as codes are", sure=True)
    return None


def _question(names: list[str], place: int, found: list[int], reason: str) -> ReadError:
    def labels(places: list[int]) -> str:
        leading = places == list(range(len(places)))
        return spelled("labels", len(places) if leading else [names[j] for j in places])

    return AmbiguousFileError(
        f"{names[place]!r} could be a feature or could label the rows: {reason}. If it is a label, pass "
        f"{labels(sorted([*found, place]))}; if it is data, {labels(found)}; or leave it out with "
        f"{spelled('drop', names[place])}.",
        "labels",
    )


def total_at(names: Sequence[str], lines: np.ndarray, only_named: bool) -> int | None:
    """The first or the last of `lines`, if it is the sum of the others.

    Unless it is named as a total, there must be enough numbers to rule out chance.
    """
    for i, rest in [(len(lines) - 1, slice(-1)), (0, slice(1, None))]:
        named = bool(TOTAL.fullmatch(names[i]))
        enough = len(lines) > 2 if named else not only_named and len(lines) > 3 and lines.shape[1] > 2
        # Nearly every table fails on its first few sums.
        if enough and all(
            evidence.is_total(lines[i, :stop], np.nansum(lines[rest, :stop], axis=0)) for stop in (50, None)
        ):
            return i
    return None
