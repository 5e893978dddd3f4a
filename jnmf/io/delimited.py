"""Text files of separated values. NumPy or pandas parses them, and only what is left is read as text."""

import functools
import io
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from .cells import Body, Cells, evenly_spaced
from .errors import DamagedFileError, ReadError, decoding
from .lines import DELIMITERS, SAMPLED_LINES, find_delimiter, join_quoted, split, wrong_width
from .numbers import MISSING, Cell, decimal_mark, has_numbers, number, parse

BLANK = re.compile(rf'[{DELIMITERS}"\s]*')
# So many of the first lines show what the numbers around those with a decimal mark are like.
OPENING_LINES = 20
# From 3.1 on pandas keeps every digit unasked, and warns of this argument.
EVERY_DIGIT = {"float_precision": "round_trip"} if [*map(int, pd.__version__.split(".")[:2])] < [3, 1] else {}


class DelimitedCells(Cells):
    def __init__(self, texts: dict[int, str]) -> None:
        unusual = [line for line, text in texts.items() if not text[0].isalnum()]
        self.blank = [line for line in unusual if BLANK.fullmatch(texts[line])]
        hashed = {line: texts.pop(line) for line in unusual if texts[line][0] == "#"}
        for line in self.blank:
            del texts[line]
        if not texts and not hashed:
            raise ReadError("it is empty.")
        # A line that starts with # is a comment, unless it is a row with a label like #12 or # 12.
        maybe_rows = {line: text for line, text in hashed.items() if text[1:2] != " " or len(texts) < 2}
        top = next(iter(texts), 0)
        below = [text for line, text in maybe_rows.items() if line > top]
        delimiter, width = find_delimiter([*texts.values(), *below] or [*hashed.values()])
        rows = {line: [*map(str.strip, split(text, delimiter))] for line, text in maybe_rows.items()}
        rows = {line: row[1:] for line, row in rows.items() if len(row) == width}
        if any(map(has_numbers, rows.values())):
            texts |= {line: hashed.pop(line) for line, row in rows.items() if line > top or has_numbers(row)}
        self.comments = {line: text.strip() for line, text in hashed.items()}
        join_quoted(texts, delimiter)
        if delimiter == " ":
            texts, delimiter = {line: "\t".join(split(t, " ")) + "\n" for line, t in texts.items()}, "\t"
        self.texts, self.delimiter, self.lines = texts, delimiter, sorted(texts)

    def row(self, line: int) -> list[Cell]:
        return [cell.strip() for cell in split(self.texts[line], self.delimiter)]

    def _columns(self, lines: list[int], places: list[int]) -> dict[int, list[str]]:
        limit = max(places, default=0) + 1
        rows = (split(self.texts[line], self.delimiter, limit) for line in (lines if places else ()))
        cells = [row[place].strip() for row in rows for place in places]
        return {place: cells[i :: len(places)] for i, place in enumerate(places)}

    def decimal_mark(self, lines: list[int]) -> str:
        def has_mark(text: str) -> bool:
            if self.delimiter == ",":  # a decimal comma is then inside quotation marks
                quoted = text[: text.rfind('"')].split('"')[1::2] if '"' in text else ()
                return bool(quoted and re.search(r",\d", " ".join(quoted)))
            after_label = text.find(self.delimiter) if text[0].isalpha() else 0
            return text.find(".", after_label) >= 0 or text.find(",", after_label) >= 0

        marked = [line for line in lines if has_mark(self.texts[line])]
        if not marked:
            return "."
        sample = sorted({*lines[:OPENING_LINES], *evenly_spaced(marked, SAMPLED_LINES)})
        return decimal_mark(((line, self.row(line)) for line in sample), semicolons=self.delimiter == ";")

    def body(self, lines: list[int], width: int, decimal: str) -> Body:
        if not lines:
            return Body(np.empty((0, width)), np.empty((0, width), bool), lambda _: [])
        texts, shape = [self.texts[line] for line in lines], (len(lines), width)
        ends = zip(self.row(lines[0]), self.row(lines[-1]), strict=False)
        worded = [j for j, (a, b) in enumerate(ends) if a == b == "" or number(a, decimal) is None]
        # Unlike the others, NumPy takes a quotation mark after a space as part of the cell.
        spaced_quotes = any(f'{self.delimiter} "' in text for text in texts[:SAMPLED_LINES])
        if decimal == "." and not spaced_quotes and (parsed := self._by_numpy(texts, shape, worded)):
            values, unparsed = parsed
        else:
            if decimal == ",":  # the parsers expect a point, and must fail on one that groups thousands
                swap = str.maketrans(".,", "_," if self.delimiter == "," else "_.")
                texts = [text.translate(swap) for text in texts]
            parsed = self._by_numpy(map(self._gaps_as_nan, texts), shape, worded)
            values, places = (parsed[0], worded) if parsed else self._by_pandas(lines, texts, width)
            unparsed = self._columns(lines, places)
        words = np.zeros(values.shape, bool)
        for place, cells in unparsed.items():
            values[:, place], words[:, place] = parse(cells, decimal)
        column = functools.cache(lambda place: unparsed.get(place) or self._columns(lines, [place])[place])
        return Body(values, words, column)

    def _by_numpy(
        self, texts: Iterable[str], shape: tuple[int, int], worded: list[int]
    ) -> tuple[np.ndarray, dict[int, list[str]]] | None:
        """NumPy takes only plain numbers, but keeps every digit in half the time that pandas 2 needs to."""
        kept: dict[int, list[str]] = {place: [] for place in worded}
        try:
            values = np.loadtxt(
                texts,
                delimiter=self.delimiter,
                comments=None,
                quotechar='"',
                converters={place: cells.append for place, cells in kept.items()},
                ndmin=2,
            )
        except ValueError:
            return None
        columns = {place: [*map(str.strip, kept[place])] for place in kept}
        return (values, columns) if values.shape == shape else None

    def _gaps_as_nan(self, text: str) -> str:
        """For the commonest kind, the empty cell. Replacing twice reaches those that are side by side."""
        gap, filled = self.delimiter * 2, f"{self.delimiter}nan{self.delimiter}"
        text = self.delimiter + text.removesuffix("\n") + self.delimiter
        return text.replace(gap, filled).replace(gap, filled)[1:-1]

    def _by_pandas(self, lines: list[int], texts: list[str], width: int) -> tuple[np.ndarray, list[int]]:
        for line, text in zip(lines, texts, strict=True):  # pandas would fill a short line with NaN
            cells = len(split(text, self.delimiter)) if '"' in text else text.count(self.delimiter) + 1
            if cells != width:
                raise wrong_width(line, cells, width)
        with decoding("it is not a table"):
            frame = pd.read_csv(
                io.BytesIO("".join(texts).encode()),
                sep=self.delimiter,
                header=None,
                skipinitialspace=True,
                na_values=MISSING,
                keep_default_na=False,
                low_memory=False,
                **EVERY_DIGIT,
            )
        if frame.shape != (len(lines), width):
            raise DamagedFileError("its quotation marks do not pair up.")
        parsed = np.array([dtype.kind in "iuf" for dtype in frame.dtypes])
        values = np.empty(frame.shape)
        values[:, parsed] = frame.loc[:, parsed].to_numpy(float)
        return values, np.flatnonzero(~parsed).tolist()
