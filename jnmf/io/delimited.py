"""Text files of separated values. NumPy or pandas parses them, and only what is left is read as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .arrays import opened
from .cells import Cells, spread
from .errors import DamagedFileError, ReadError, decoding
from .numbers import MISSING, Cell, decimal_mark, has_numbers, is_word, number, parse

# In order of precedence, since commas also occur inside numbers and labels.
DELIMITERS = "\t;|,"
BLANK = re.compile(rf'[{DELIMITERS}"\s]*')
# The delimiter is chosen on lines from all over the file: this many, or fewer if they are long.
SAMPLED_LINES, SAMPLED_CHARACTERS = 200, 200_000
MARK_LINES = 20


def read_lines(path: Path, encoding: str) -> dict[int, str]:
    try:
        "".encode(encoding)
    except LookupError:
        raise ReadError(f"there is an unknown encoding, {encoding!r}.") from None
    not_text = ReadError(
        f"it is not {encoding} text. Save it as UTF-8, or give its encoding, such as cp1252 or utf-16, "
        "with encoding= (--encoding)."
    )
    with decoding(), opened(path, "rt", encoding=encoding) as file:
        try:
            lines = dict(enumerate(file, 1))
        except UnicodeError:
            raise not_text from None
    for line, text in lines.items():
        if "\0" in text:
            raise not_text if line == 1 else DamagedFileError(f"it is damaged: line {line} holds zero bytes.")
    return lines


def split(text: str, delimiter: str, limit: int = -1) -> list[str]:
    """A line's cells, of which at least the first `limit` are parted from the rest."""
    if delimiter == " ":
        return re.findall(r'(?:"[^"]*")+|\S+', text) if '"' in text else text.split()
    if '"' not in text:
        return text.split(delimiter, limit)
    end = text.find(delimiter, text.rfind('"'))
    quoted = next(csv.reader([text if end < 0 else text[:end]], delimiter=delimiter, skipinitialspace=True))
    return quoted if end < 0 else quoted + text[end + 1 :].split(delimiter, limit)


def _has_spaced_numbers(text: str) -> bool:
    """Whether spaces alone part it into several numbers, perhaps after a label."""
    first, *rest = split(text, " ")
    rest = [cell.strip('"') for cell in rest]
    stray_comma = re.search(r"\D,|,\D", f" {' '.join(rest)} ") or re.match(r'[^"\d][^"]*,', first)
    return (
        len(rest) + bool(re.match(r"\d+,\d", first)) > 1 and not stray_comma and not any(map(is_word, rest))
    )


def _delimiter(texts: list[str]) -> tuple[str, int]:
    """The one that splits the most lines evenly, and the number of cells that it gives."""
    most = int(np.clip(SAMPLED_CHARACTERS // len(texts[len(texts) // 2]), 5, SAMPLED_LINES))
    sample = [texts[i] for i in spread(len(texts), most)]

    def even_lines(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(split(text, delimiter)) for text in sample)
        parted = [(count, width) for width, count in widths.items() if width > 1]
        return max(parted) if 2 * sum(count for count, _ in parted) > len(sample) else (0, 1)

    # Between numbers that spaces part, a comma is a decimal mark.
    spaced = 2 * sum(" " in text and _has_spaced_numbers(text) for text in sample) > len(sample)
    for candidates in (DELIMITERS.replace(",", "") if spaced else DELIMITERS, " "):
        found = {delimiter: even_lines(delimiter) for delimiter in candidates}
        best = max(found, key=lambda delimiter: found[delimiter][0])
        if found[best][0]:
            return best, found[best][1]
    return ",", 1


def _join_quoted(texts: dict[int, str], delimiter: str) -> None:
    """Make one line of those that a quoted cell runs over."""
    quoted = ((line, text[: text.rfind('"') + 1]) for line, text in texts.items() if '"' in text)
    odd = sorted(line for line, text in quoted if text.count('"') % 2)
    for i, first in enumerate(odd):
        if first not in texts or not re.search(rf'(^|[{delimiter}]) *"[^"]*(""[^"]*)*$', texts[first]):
            continue
        last = odd[min(i + 1, len(odd) - 1)]
        parts = [texts.pop(line) for line in range(first, last + 1) if line in texts]
        texts[first] = "".join(parts)
        delimiters = len(split(texts[first], delimiter)) - 1
        if last == first or 0 < delimiters <= min(parts[0].count(delimiter), parts[-1].count(delimiter)):
            raise DamagedFileError(f"line {first} opens a quotation mark that it never closes.")


def wrong_width(line: int, cells: int, width: int) -> ReadError:
    return ReadError(
        f"line {line} has {cells} cells, but others have {width}. Correct it, or leave it out with "
        f"skip=[{line}] (--skip-line {line})."
    )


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
        delimiter, width = _delimiter([*texts.values(), *below] or [*hashed.values()])
        rows = {line: [*map(str.strip, split(text, delimiter))] for line, text in maybe_rows.items()}
        rows = {line: row[1:] for line, row in rows.items() if len(row) == width}
        if any(map(has_numbers, rows.values())):
            texts |= {n: hashed.pop(n) for n, row in rows.items() if n > top or has_numbers(row)}
        self.comments = {line: text.strip() for line, text in hashed.items()}
        _join_quoted(texts, delimiter)
        if delimiter == " ":
            texts, delimiter = {line: "\t".join(split(t, " ")) + "\n" for line, t in texts.items()}, "\t"
        self.texts, self.delimiter, self.lines = texts, delimiter, sorted(texts)
        self._read_columns: tuple[list[int], dict[int, Sequence[Cell]]] = ([], {})

    def row(self, line: int) -> list[Cell]:
        return [cell.strip() for cell in split(self.texts[line], self.delimiter)]

    def column(self, lines: list[int], place: int) -> Sequence[Cell]:
        if lines == self._read_columns[0] and place in self._read_columns[1]:
            return self._read_columns[1][place]
        return self._columns(lines, [place])[place]

    def _columns(self, lines: list[int], places: list[int]) -> dict[int, Sequence[Cell]]:
        limit = max(places, default=0) + 1
        rows = (split(self.texts[line], self.delimiter, limit) for line in (lines if places else ()))
        cells = [row[place].strip() for row in rows for place in places]
        return {place: cells[i :: len(places)] for i, place in enumerate(places)}

    def decimal_mark(self, lines: list[int]) -> str:
        def has_mark(text: str) -> bool:
            if self.delimiter == ",":  # a decimal comma is then inside quotation marks
                return '"' in text and bool(
                    re.search(r",\d", " ".join(text[: text.rfind('"')].split('"')[1::2]))
                )
            after_label = text.find(self.delimiter) if text[0].isalpha() else 0
            return text.find(".", after_label) >= 0 or text.find(",", after_label) >= 0

        marked = [line for line in lines if has_mark(self.texts[line])]
        if not marked:
            return "."
        # The first lines show what the numbers around those with a mark are like.
        sample = sorted({*lines[:MARK_LINES], *(marked[i] for i in spread(len(marked), SAMPLED_LINES))})
        return decimal_mark(((line, self.row(line)) for line in sample), semicolons=self.delimiter == ";")

    def numbers(self, lines: list[int], width: int, decimal: str) -> tuple[np.ndarray, np.ndarray]:
        if not lines:
            return np.empty((0, width)), np.empty((0, width), bool)
        texts = [self.texts[line] for line in lines]
        ends = zip(self.row(lines[0]), self.row(lines[-1]), strict=False)
        worded = [j for j, (a, b) in enumerate(ends) if a == b == "" or number(a, decimal) is None]
        # Unlike the others, NumPy takes a quotation mark after a space as part of the cell.
        as_written = decimal == "." and not any(
            f'{self.delimiter} "' in text for text in texts[:SAMPLED_LINES]
        )
        if as_written and (parsed := self._by_numpy(texts, width, worded)):
            values, unparsed = parsed
        else:
            if decimal == ",":  # the parsers expect a point, and must fail on one that groups thousands
                swap = str.maketrans(".,", "_," if self.delimiter == "," else "_.")
                texts = [text.translate(swap) for text in texts]
            parsed = self._by_numpy(map(self._gaps_as_nan, texts), width, worded)
            values, places = (parsed[0], worded) if parsed else self._by_pandas(lines, texts, width)
            unparsed = self._columns(lines, places)
        self._read_columns = lines, unparsed
        words = np.zeros(values.shape, bool)
        for place, cells in unparsed.items():
            values[:, place], words[:, place] = parse(cells, decimal)
        return values, words

    def _by_numpy(
        self, texts: Iterable[str], width: int, worded: list[int]
    ) -> tuple[np.ndarray, dict[int, Sequence[Cell]]] | None:
        """NumPy takes only plain numbers, but keeps every digit in half the time that pandas needs to."""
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
        columns: dict[int, Sequence[Cell]] = {place: [*map(str.strip, kept[place])] for place in kept}
        return (values, columns) if values.shape[1] == width else None

    def _gaps_as_nan(self, text: str) -> str:
        """For the commonest kind, the empty cell. Replacing twice reaches those that are side by side."""
        gap, filled = self.delimiter * 2, f"{self.delimiter}nan{self.delimiter}"
        text = f"{self.delimiter}{text.rstrip(chr(10))}{self.delimiter}"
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
                float_precision="round_trip",
                low_memory=False,
            )
        if frame.shape != (len(lines), width):
            raise DamagedFileError("its quotation marks do not pair up.")
        parsed = np.array([dtype.kind in "iuf" for dtype in frame.dtypes])
        values = np.empty(frame.shape)
        values[:, parsed] = frame.loc[:, parsed].to_numpy(float)
        return values, np.flatnonzero(~parsed).tolist()
