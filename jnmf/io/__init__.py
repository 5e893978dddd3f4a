"""Reading data files."""

from ..inputs import Table
from .errors import AmbiguousFileError, CellError, ChoiceError, DamagedFileError, FileTooLargeError, ReadError
from .formats import read

__all__ = [
    "AmbiguousFileError",
    "CellError",
    "ChoiceError",
    "DamagedFileError",
    "FileTooLargeError",
    "ReadError",
    "Table",
    "read",
]
