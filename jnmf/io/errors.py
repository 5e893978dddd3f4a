"""What reading a file can raise. All are `ValueError`s, and all name the file."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..inputs import SparseIndexError


class ReadError(ValueError):
    """A file cannot be read. It is a `ValueError`, and the base class of the other errors about files.

    Attributes:
        path: The file.
        reason: What is wrong, in words.

    Example:
        ```python
        try:
            pd.DataFrame({"name": ["a", "b"]}).to_json("names.json")
            jnmf.io.read("names.json")
        except jnmf.io.ReadError as error:
            print(error.path, error.reason)
        ```
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path: Path | None = None

    def __str__(self) -> str:
        return self.reason if self.path is None else f"{self.path}: {self.reason}"


class AmbiguousFileError(ReadError):
    """A file could be read in two ways, and an argument of `read` must decide between them.

    Attributes:
        path: The file.
        reason: What is wrong, in words.
        option: The name of that argument.

    Example:
        ```python
        with open("doses.csv", "w") as file:
            print("name;low;high", file=file)
            print("a;1,250;2,500", file=file)  # thousands, or decimals?
            print("b;3,750;5,000", file=file)
        try:
            jnmf.io.read("doses.csv")
        except jnmf.io.AmbiguousFileError as error:
            print(error.option)
        ```
    """

    def __init__(self, reason: str, option: str = "") -> None:
        super().__init__(reason)
        self.option = option


class ChoiceError(ReadError):
    """An argument of `read` has a value that is not available, such as a sheet that the workbook lacks.

    Attributes:
        path: The file.
        reason: What is wrong, in words.
        option: The name of the argument.
        value: The value that it was given.
        choices: The values that it can have.

    Example:
        ```python
        table.to_excel("counts.xlsx", sheet_name="counts")
        try:
            jnmf.io.read("counts.xlsx", sheet="spectra")
        except jnmf.io.ChoiceError as error:
            print(error.choices)
        ```
    """

    def __init__(
        self, reason: str, option: str = "", value: object = None, choices: Sequence[str] = ()
    ) -> None:
        super().__init__(reason)
        self.option, self.value, self.choices = option, value, tuple(choices)


class CellError(ReadError):
    """A cell of a table holds text where a number is needed.

    Attributes:
        path: The file.
        reason: What is wrong, in words.
        line: The line of the cell, counting from 1.
        column: Its column, counting from 1.
        text: What it holds.

    Example:
        ```python
        table.astype(object).replace(X.max(), "high").to_csv("counts.csv")
        try:
            jnmf.io.read("counts.csv")
        except jnmf.io.CellError as error:
            print(error.line, error.column, error.text)
        ```
    """

    def __init__(self, reason: str, line: int = 0, column: int = 0, text: str = "") -> None:
        super().__init__(reason)
        self.line, self.column, self.text = line, column, text


class DamagedFileError(ReadError):
    """A file is cut short, contradicts itself, or is not of the kind that its name says.

    Attributes:
        path: The file.
        reason: What is wrong, in words.

    Example:
        ```python
        table.to_csv("counts.npz")  # text, under the name of a NumPy archive
        try:
            jnmf.io.read("counts.npz")
        except jnmf.io.DamagedFileError as error:
            print(error.reason)
        ```
    """


class FileTooLargeError(ReadError):
    """A file holds, or claims to hold, more data than there is room for.

    Attributes:
        path: The file.
        reason: What is wrong, in words.
        size: The size that it would take, in cells for a sheet of a workbook and otherwise in bytes. It is
            zero if that is not known.
        limit: The greatest size that is allowed, in the same unit.

    Example:
        ```python
        np.save("counts.npy", X)
        try:
            data = jnmf.io.read("counts.npy")
        except jnmf.io.FileTooLargeError:
            data = jnmf.io.read("counts.npy", stream=True)
        ```
    """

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
