"""What reading a file can raise. All are `ValueError`s, and all name the file."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..inputs import SparseIndexError


class ReadError(ValueError):
    """The file at `path` cannot be read, for this `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path: Path | None = None

    def __str__(self) -> str:
        return self.reason if self.path is None else f"{self.path}: {self.reason}"


class AmbiguousFileError(ReadError):
    """The file can be read in two ways, and the argument named `option` settles which."""

    def __init__(self, reason: str, option: str = "") -> None:
        super().__init__(reason)
        self.option = option


class ChoiceError(ReadError):
    """The argument named `option` has a `value` that is not among the file's `choices`."""

    def __init__(
        self, reason: str, option: str = "", value: object = None, choices: Sequence[str] = ()
    ) -> None:
        super().__init__(reason)
        self.option, self.value, self.choices = option, value, tuple(choices)


class CellError(ReadError):
    """A cell holds `text` in place of a number. Its `line` and `column` count from 1."""

    def __init__(self, reason: str, line: int = 0, column: int = 0, text: str = "") -> None:
        super().__init__(reason)
        self.line, self.column, self.text = line, column, text


class DamagedFileError(ReadError):
    """The file is cut short, contradicts itself, or is not of the kind that its name says."""


class FileTooLargeError(ReadError):
    """The file declares a `size` past the `limit`: in cells for a sheet, and otherwise in bytes."""

    def __init__(self, reason: str, size: int = 0, limit: int = 0) -> None:
        super().__init__(reason)
        self.size, self.limit = size, limit


def spelled(option: str, value: object) -> str:
    """An argument as it is written in Python and in the command, where a list repeats the flag."""
    flag = "skip-line" if option == "skip" and isinstance(value, list) else option.replace("_", "-")
    flags = (f"--{flag} {item!r}" for item in (value if isinstance(value, list) else [value]))
    return f"{option}={value!r} ({' '.join(flags)})"


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make every `ValueError` raised inside a `ReadError` about `path`."""
    try:
        yield
    except ValueError as error:
        kind = DamagedFileError if isinstance(error, SparseIndexError) else ReadError
        named = error if isinstance(error, ReadError) else kind(str(error))
        named.path = named.path or path
        raise named from named.__cause__


@contextlib.contextmanager
def decoding(fault: str = "it is cut short or damaged, or is not what its name says") -> Iterator[None]:
    """Surrounds a library's work on a file's bytes, where damage surfaces as any kind of exception."""
    try:
        yield
    except (ReadError, Warning):
        raise
    except PermissionError as error:
        raise ReadError(f"it cannot be opened: {error.strerror}.") from error
    except MemoryError as error:
        raise FileTooLargeError("it does not fit in the memory that is free.") from error
    except Exception as error:
        raise DamagedFileError(f"{fault} ({str(error).rstrip('.') or type(error).__name__}).") from error
