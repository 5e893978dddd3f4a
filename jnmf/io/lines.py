"""A text file's lines, and how they split into cells."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np

from .arrays import opened
from .cells import evenly_spaced
from .errors import DamagedFileError, ReadError, decoding, spelled
from .numbers import is_word

# In order of precedence, since commas also occur inside numbers and labels.
DELIMITERS = "\t;|,"
# The delimiter is chosen on lines from all over the file: this many, or fewer if they are long.
SAMPLED_LINES, SAMPLED_CHARACTERS = 200, 200_000


def read_lines(path: Path, encoding: str) -> dict[int, str]:
    try:
        "".encode(encoding)
    except LookupError:
        raise ReadError(f"there is an unknown encoding, {encoding!r}.") from None
    not_text = ReadError(
        f"it is not {encoding} text. Save it as UTF-8, or give its encoding, such as cp1252 or utf-16, "
        "with encoding= (--encoding)."
    )
    with decoding(), io.TextIOWrapper(opened(path), encoding) as file:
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
    try:
        quoted = next(
            csv.reader([text if end < 0 else text[:end]], delimiter=delimiter, skipinitialspace=True)
        )
    except csv.Error:  # a cell of over 128 KiB, or a line break outside quotation marks
        return [text]
    return quoted if end < 0 else quoted + text[end + 1 :].split(delimiter, limit)


def _has_spaced_numbers(text: str) -> bool:
    """Whether spaces alone part it into several numbers, perhaps after a label."""
    first, *rest = split(text, " ")
    rest = [cell.strip('"') for cell in rest]
    stray_comma = re.search(r"\D,|,\D", f" {' '.join(rest)} ") or re.match(r'[^"\d][^"]*,', first)
    count = len(rest) + bool(re.match(r"\d+,\d", first))
    return count > 1 and not stray_comma and not any(map(is_word, rest))


def find_delimiter(texts: list[str]) -> tuple[str, int]:
    """The one that splits the most lines evenly, and the number of cells that it gives."""
    most = int(np.clip(SAMPLED_CHARACTERS // len(texts[len(texts) // 2]), 5, SAMPLED_LINES))
    sample = evenly_spaced(texts, most)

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


def join_quoted(texts: dict[int, str], delimiter: str) -> None:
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
        # If its first and last lines could each be a row, these are two stray marks and not one cell.
        if last == first or max(delimiters, 1) <= min(parts[0].count(delimiter), parts[-1].count(delimiter)):
            raise DamagedFileError(f"line {first} opens a quotation mark that it never closes.")


def wrong_width(line: int, cells: int, width: int) -> ReadError:
    advice = f"Correct it, or leave it out with {spelled('skip', [line])}."
    return ReadError(f"line {line} has {cells} cells, but others have {width}. {advice}")
