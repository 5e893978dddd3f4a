"""Finding the matrix and its labels in a table as people save it."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..inputs import Table, listed
from .cells import Body, Cells
from .errors import AmbiguousFileError, CellError, ChoiceError, DamagedFileError, ReadError, spelled
from .labels import TOTAL, has_header, label_columns, total_at
from .layouts import Layout, recognise_header
from .lines import DELIMITERS, split, wrong_width
from .margins import table_lines
from .numbers import Cell, as_label, has_numbers, is_word, parse


@np.errstate(all="ignore")  # the evidence is taken from cells that may be zero, missing or infinite
def interpret(cells: Cells, layout: Layout) -> Table:
    if not cells.lines:
        raise ReadError("it has no rows.")
    notes: list[str] = []
    lines, width = table_lines(cells, notes)
    layout = recognise_header([as_label(cell) for cell in cells.row(lines[0])], layout)
    decimal = layout.decimal or cells.decimal_mark(lines)
    headings, body = _header_and_body(cells, lines, width, layout, decimal, notes)
    if cells.comments:
        notes.append(f"comment lines are skipped: {listed(cells.comments)}")
    if blank := [line for line in cells.blank if lines[0] < line < lines[-1]]:
        notes.append(f"empty lines are skipped: {listed(blank)}")
    if layout.shape not in (None, body.values.shape):
        raise DamagedFileError(
            f"it is cut short or damaged: it declares a table of {layout.shape}, but has {body.values.shape}."
        )
    header = headings is not None
    lines = lines[-len(body.values) :]  # without the header's
    names = [(headings[j] if headings else "") or f"column {j + 1}" for j in range(width)]
    places = _filled_columns(headings, body, notes)
    label_places, dropped = _named_columns(names, places, layout)
    places = [j for j in places if j not in dropped]
    for fault in cells.faults:
        if fault.column - 1 in places and lines[0] - header <= fault.line <= lines[-1]:
            raise fault
    if label_places is None:
        label_places = label_columns(names, headings, places, body)
    data = [j for j in places if j not in label_places]
    if not data:
        raise ReadError("it has no column of numbers.")
    _refuse_words(cells, lines, names, data, body)

    samples = None
    if label_places:
        parts = [[*map(as_label, body.column(j))] for j in label_places]
        name = " ".join(headings[j] for j in label_places) if headings else None
        samples = pd.Index([*map(" ".join, zip(*parts, strict=True))], name=name)
    features = pd.Index([headings[j] for j in data]) if headings else None
    X = body.values.take(data, axis=1)
    table = Table(X, samples, features)
    _check_totals(table, lines, layout.labels is not None, notes)
    if label_places and not layout.join_labels:
        table = table._replace(
            samples=pd.MultiIndex.from_arrays(parts, names=[names[j] for j in label_places])
        )
    remarks = {
        f"it is {layout.format}, whose columns are samples: .T (--transpose) makes them rows": layout.format,
        "there is no header": not header,
        "the decimal mark is a comma": decimal == ",",
        f"rows are labelled by {listed([names[j] for j in label_places])}": label_places,
        f"columns are left out: {listed([names[j] for j in dropped])}": dropped,
        f"the last row, on line {lines[-1]}, has no values": np.isnan(X[-1]).all(),
    }
    return table._replace(notes=(*notes, *(remark for remark, holds in remarks.items() if holds)))


def _header_and_body(
    cells: Cells, lines: list[int], width: int, layout: Layout, decimal: str, notes: list[str]
) -> tuple[list[str] | None, Body]:
    """The headings if there are any, and the rows."""
    first = _first_row(cells, lines, width, layout.header)
    below = cells.body(lines[1:], width, decimal)
    commented = None if layout.header is False else _take_commented_header(cells, lines[0], first, notes)
    header = False if commented else layout.header
    if header is None:
        count, names = (layout.labels, ()) if isinstance(layout.labels, int) else (0, layout.labels or ())
        named = any(is_word(name) and name in first for name in (*names, *layout.drop))
        header = named or has_header(first, below, decimal, count, notes)
    if header:
        if not len(below.values):
            raise ReadError("it has a header but no rows.")
        return [*map(as_label, first)], below
    top, top_words = parse(first, decimal)
    column = functools.cache(lambda place: [first[place], *below.column(place)])
    return commented, Body(np.vstack([top, below.values]), np.vstack([top_words, below.words]), column)


def _first_row(cells: Cells, lines: list[int], width: int, header: bool | None) -> list[Cell]:
    first = cells.row(lines[0])
    if len(first) == width - 1 and all(cells.row(line)[-1] == "" for line in lines[1:]):
        return [*first, ""]  # each later row ends in a delimiter
    if len(first) == width - 1 and header is not False:
        short_row = is_word(first[0]) and has_numbers(first) and not any(map(is_word, first[1:]))
        if header or not short_row:
            return ["", *first]  # R writes no heading over the row names
    if len(first) < width or any(first[width:]):
        raise wrong_width(lines[0], len(first), width)
    return first[:width]


def _take_commented_header(cells: Cells, top: int, first: list[Cell], notes: list[str]) -> list[str] | None:
    """The last comment above the line `top`, if it has a name for each column, as `np.savetxt` writes it."""
    above = [line for line in cells.comments if line < top]
    if not above or not has_numbers(first) or any(map(is_word, first[1:])):
        return None
    # Any sentence splits at spaces, so that is too little to overrule a first row that starts with a word.
    for delimiter in DELIMITERS if is_word(first[0]) or first[0] == "" else DELIMITERS + " ":
        names = [name.strip() for name in split(cells.comments[above[-1]].lstrip("# "), delimiter)]
        if len(names) == len(first) and (len(names) > 1 or " " not in names[0]):
            del cells.comments[above[-1]]
            notes.append(f"the comment on line {above[-1]} is the header")
            return names
    return None


def _filled_columns(headings: list[str] | None, body: Body, notes: list[str]) -> list[int]:
    unnamed = [j for j in np.flatnonzero(np.isnan(body.values[0])).tolist() if not (headings and headings[j])]
    empty = {j for j in unnamed if np.isnan(body.values[:, j]).all() and not any(body.column(j))}
    places = [j for j in range(body.values.shape[1]) if j not in empty]
    if inside := [j + 1 for j in sorted(empty) if places and places[0] < j < places[-1]]:
        notes.append(f"empty columns are skipped: {listed(inside)}")
    return places


def _named_columns(names: list[str], places: list[int], layout: Layout) -> tuple[list[int] | None, list[int]]:
    """The label columns, if they are given, and the columns to leave out."""

    def find(option: str, wanted: Sequence[str]) -> list[int]:
        for name in wanted:
            if name not in names:
                reason = f"{option} names the column {name!r}, but the columns are {listed(names, 10)}."
                raise ChoiceError(reason, option, name, names)
        return [j for name in dict.fromkeys(wanted) for j, other in enumerate(names) if other == name]

    dropped, labels = find("drop", layout.drop), layout.labels
    label_places = find("labels", labels) if isinstance(labels, tuple) else None
    if isinstance(labels, int):
        label_places = [j for j in places if j not in dropped][:labels]
    return label_places, sorted({*dropped, *layout.annotations} - set(label_places or ()))


def _refuse_words(cells: Cells, lines: list[int], names: list[str], data: list[int], body: Body) -> None:
    if body.words.max(axis=0)[data].any():
        words = body.words[:, data]
        i, k = divmod(int(words.argmax()), len(data))
        line, place = lines[i], data[k]
        text: Cell = body.column(place)[i]
        advice = (
            f"Leave a missing value empty. If the column is no data, pass {spelled('labels', names[place])} "
            f"or {spelled('drop', names[place])}"
        )
        if len(data) > 1 and 2 * words[i].sum() > len(data):
            advice = f"If the line is no data, leave it out with {spelled('skip', [line])}"
            advice += f"; if it is the header, skip those above it with {spelled('skip', line - 1)}"
        if not is_word(text):
            advice = "Other numbers in the table have another decimal mark. Use one mark throughout"
        reason = f"{cells.cell_name(line, place)}, {names[place]!r}, holds {text!r}, which is not a number."
        raise CellError(f"{reason} {advice}.", line, place + 1, str(text))


def _check_totals(table: Table, lines: list[int], only_named: bool, notes: list[str]) -> None:
    X, samples, features, _ = table
    if samples is not None and (i := total_at(samples, X, only_named)) is not None:
        what, name, advice = "row", samples[i], spelled("skip", [lines[i]])
    elif features is not None and (i := total_at(features, X.T, only_named)) is not None:
        what, name, advice = "column", features[i], spelled("drop", features[i])
    else:
        return
    reason = f"the {what} {name!r} is the sum of the others. Leave it out with {advice}."
    if not TOTAL.fullmatch(name):
        if what == "column" and i:  # source apportionment fits a total mass in that place on purpose
            notes.append(f"the last column, {name!r}, is the sum of the others; {advice} leaves it out")
            return
        reason += " If it is data, say how many columns are labels, with labels= (--labels)."
    raise AmbiguousFileError(reason, "skip" if what == "row" else "drop")
