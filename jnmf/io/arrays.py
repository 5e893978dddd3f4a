"""NumPy, SciPy and Matrix Market files."""

import gzip
import io
import math
import re
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

from ..inputs import HostMatrix, Table, check_indices, listed
from .errors import DamagedFileError, ReadError
from .limits import check_bytes, check_sparse_size

# What the entries of a Matrix Market file are written with, NaN and infinity included.
ENTRY_CHARACTERS = b"0123456789.+-eE \t\r\nnNaAiIfFtTyY"


def opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _declared_bytes(file: IO[bytes], length: int) -> int:
    """The size of the array in an npy file of this `length`, from its header."""
    major, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    size, present = math.prod(shape) * dtype.itemsize, length - file.tell()
    if not dtype.hasobject and size != present:
        raise ValueError(f"an array of shape {shape} takes {size:,} bytes, but has {present:,}")
    return size


def read_npy(path: Path, stream: bool) -> Table:
    with path.open("rb") as file:
        size = _declared_bytes(file, path.stat().st_size)
    if not stream:
        check_bytes(size, "its array")
    return Table(np.load(path, mmap_mode="r" if stream else None))


def check_archive(source: Path | IO[bytes]) -> None:
    """Refuse an npz file whose arrays are not the size they declare, or would not fit in memory."""
    with zipfile.ZipFile(source) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()), "its arrays")
        for member in archive.infolist():
            with archive.open(member) as file:
                if member.filename.endswith(".npy"):
                    _declared_bytes(file, member.file_size)


def read_npz(path: Path) -> Table:
    check_archive(path)
    with np.load(path) as file:
        if "format" in file and "data" in file:
            check_sparse_size(file["shape"], 0)
            X = scipy.sparse.load_npz(path)
        elif {"data", "indices", "indptr", "shape"} <= set(file):
            X = _from_parts((file["data"], file["indices"], file["indptr"]), tuple(file["shape"].tolist()))
        elif "X" in file or len(file) == 1:
            X = file["X" if "X" in file else file.files[0]]
        else:
            raise ReadError(f"it holds {listed(file.files)}. Save the matrix alone, or under the name X.")
        samples, features = (
            pd.Index(file[name]) if name in file else None for name in ("sample_names", "feature_names")
        )
        return Table(X, samples, features)


def _from_parts(parts: tuple[np.ndarray, ...], shape: tuple[int, int]) -> HostMatrix:
    """Only the length of `indptr` tells CSR from CSC."""
    check_sparse_size(shape, len(parts[0]))
    by_rows = len(parts[2]) == shape[0] + 1
    X = (scipy.sparse.csr_array if by_rows else scipy.sparse.csc_array)(parts, shape)
    check_indices(X, "The data")
    if shape[0] == shape[1] and (X != X.T).nnz:
        raise ReadError(
            "it holds the parts of a square sparse matrix, which could be stored by rows or by columns. "
            'Save it with scipy.sparse.save_npz, or add format="csr" or format="csc" to np.savez.'
        )
    return X


def read_matrix_market(path: Path) -> HostMatrix:
    with opened(path) as file:
        banner, content = file.readline(), file.read()
    # SciPy reads a number up to the first character that it does not expect, so that 1.7 among
    # integers and 1,7 among reals would both be 1.
    banner = re.sub(rb"(?i)\b(unsigned-)?integer\b", b"real", banner)
    comments = re.match(rb"(?:\s*%.*\n)*", content)[0]  # type: ignore[index]
    content = content[len(comments) :]
    if strange := content.translate(None, ENTRY_CHARACTERS):
        line = 2 + comments.count(b"\n") + content.count(b"\n", 0, content.find(strange[:1]))
        raise DamagedFileError(f"line {line} holds {chr(strange[0])!r}, which is no part of a number.")
    content = b"".join([banner, comments, content, b"\n"])
    rows, columns, entries, layout, *_ = scipy.io.mminfo(io.BytesIO(content))
    if layout == "array":
        entries = rows * columns
        check_bytes(8 * entries, f"its matrix of {rows:,} x {columns:,}")
    else:
        check_sparse_size((rows, columns), entries)
    if entries > 2 * len(content):
        raise DamagedFileError(f"it is cut short: {entries:,} entries cannot be in {len(content):,} bytes.")
    return scipy.io.mmread(io.BytesIO(content), spmatrix=False)
