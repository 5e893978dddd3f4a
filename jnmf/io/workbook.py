"""Sheets of an xlsx workbook, whose cells keep the type that the spreadsheet gave them."""

import contextlib
import math
import re
import warnings
import zipfile
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np
import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL, ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.worksheet import Worksheet

from ..inputs import listed
from .cells import Body, Cells
from .errors import AmbiguousFileError, CellError, ChoiceError, FileTooLargeError, ReadError, decoding
from .limits import SHEET_CELLS, check_bytes
from .numbers import MARKED, MISSING, Cell, decimal_mark, parse

# The format has no more, but a file can claim to.
LAST_ROW = 2**20


@contextlib.contextmanager
def _sheets(path: Path, results: bool) -> Iterator[dict[str, Worksheet]]:
    """openpyxl shows either a cell's formula or its stored result."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):  # on styles
        book = openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)
        yield {sheet.title: sheet for sheet in book.worksheets}


def _stored_cells(sheet: Worksheet) -> Iterator[ReadOnlyCell]:
    sheet.reset_dimensions()  # the declared size may be wrong, and every row would be padded to it
    for line, row in enumerate(sheet.iter_rows(), 1):
        if line > LAST_ROW:
            raise FileTooLargeError(f"it has rows past a sheet's last, {LAST_ROW:,}.", line, LAST_ROW)
        if row:
            yield from (cell for cell in row if cell is not EMPTY_CELL)


def _choose(sheets: dict[str, Worksheet], name: str | None) -> str:
    filled = [key for key in sheets if any(cell.value is not None for cell in _stored_cells(sheets[key]))]
    if not filled:
        raise ReadError("it is empty.")
    if name in filled or (name is None and len(filled) == 1):
        return name or filled[0]
    reason = f"choose a sheet with data in it with sheet= (--sheet), from: {listed(filled, 20)}."
    raise AmbiguousFileError(reason, "sheet") if name is None else ChoiceError(reason, "sheet", name, filled)


def _filled_cells(sheet: Worksheet) -> Iterator[ReadOnlyCell]:
    width = 0
    for cell in _stored_cells(sheet):
        if cell.value is not None:
            width = max(width, cell.column)
            if cell.row * width > SHEET_CELLS:
                raise FileTooLargeError(
                    f"up to {get_column_letter(width)}{cell.row} the sheet spans {cell.row * width:,} cells, "
                    f"and the limit is {SHEET_CELLS:,}. Delete any stray cell, or save the table as CSV.",
                    cell.row * width,
                    SHEET_CELLS,
                )
            yield cell


class SheetCells(Cells):
    def __init__(self, path: Path, sheet: str | None, skipped: Container[int]) -> None:
        self.rows: dict[int, dict[int, Cell]] = {}
        self.faults: list[CellError] = []
        self.comments = {}
        formulas = set()
        with decoding():
            with zipfile.ZipFile(path) as archive:
                check_bytes(sum(member.file_size for member in archive.infolist()), "its sheets")
                books = [archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml")]
            never_calculated = any(re.search(rb'fullCalcOnLoad="(1|true)"', book) for book in books)
            with _sheets(path, results=False) as sheets:
                sheet = _choose(sheets, sheet)
                for cell in _filled_cells(sheets[sheet]):
                    if cell.data_type == "f":
                        formulas.add((cell.row, cell.column))
                    else:
                        self._add(cell)
            if formulas:
                with _sheets(path, results=True) as sheets:
                    results = [c for c in _stored_cells(sheets[sheet]) if (c.row, c.column) in formulas]
                self._add_results(results, never_calculated)
        self.lines = sorted(line for line in self.rows if line not in skipped)
        last = max(self.lines, default=0)
        self.blank = [line for line in range(1, last) if line not in self.rows and line not in skipped]
        self.width = max((max(self.rows[line]) + 1 for line in self.lines), default=0)

    def _add(self, cell: ReadOnlyCell) -> None:
        value = cell.value
        if cell.data_type == "e" and value not in MISSING:
            self._add_fault(cell, value, f"holds the error {value}. Correct it, or leave it empty")
        elif (value := value if cell.data_type == "n" else str(value).strip()) != "":
            self.rows.setdefault(cell.row, {})[cell.column - 1] = value

    def _add_results(self, results: list[ReadOnlyCell], never_calculated: bool) -> None:
        # A program that writes formulas stores either no result or 0, and asks for a calculation.
        placeholders = never_calculated and all(cell.value in (0, None) for cell in results)
        for cell in results:
            if placeholders or (cell.value is None and cell.data_type == "n"):
                advice = "Calculate and save the workbook in a spreadsheet program"
                self._add_fault(cell, "", f"holds a formula with no stored result. {advice}")
            elif cell.value is not None:
                self._add(cell)

    def _add_fault(self, cell: ReadOnlyCell, text: str, fault: str) -> None:
        self.rows.setdefault(cell.row, {})[cell.column - 1] = math.nan
        self.faults.append(CellError(f"cell {cell.coordinate} {fault}.", cell.row, cell.column, text))

    def row(self, line: int) -> list[Cell]:
        return [self.rows[line].get(place, "") for place in range(self.width)]

    def decimal_mark(self, lines: list[int]) -> str:
        texts = (cell for line in lines for cell in self.rows[line].values() if isinstance(cell, str))
        if not any(map(MARKED.fullmatch, texts)):
            return "."
        return decimal_mark(((line, self.row(line)) for line in lines), semicolons=False)

    def body(self, lines: list[int], width: int, decimal: str) -> Body:
        values, words = np.full((len(lines), width), np.nan), np.zeros((len(lines), width), bool)
        for i, line in enumerate(lines):
            places = list(self.rows[line])
            values[i, places], words[i, places] = parse([*self.rows[line].values()], decimal)
        return Body(values, words, lambda place: [self.rows[line].get(place, "") for line in lines])

    def cell_name(self, line: int, place: int) -> str:
        return f"cell {get_column_letter(place + 1)}{line}"
