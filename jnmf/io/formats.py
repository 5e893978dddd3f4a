"""Which library reads which file."""

import importlib
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

from ..data.sources import as_source
from ..data.stored import as_matrix
from ..labelled import Table, anndata_table, listed
from .disk import CompressedRows, h5ad_on_disk
from .tables import delimited_cells, interpret

TEXT = (".csv", ".tsv", ".txt", ".tab")
KINDS = "CSV or TSV (also gzipped), xlsx, npy, npz, mtx, h5ad, a 10x h5 file or a 10x folder"


def read(
    path: Any,
    *,
    header: bool | None = None,
    labels: int | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    layer: str | None = None,
    stream: bool = False,
) -> Table:
    """Read a matrix with its labels, one row per sample. Empty cells become NaN.

    A table's layout is worked out from its content, and recorded in `notes`. Where it could be read
    in two ways, the error names the argument that settles it.

    Args:
        header: Whether a table's first row names the columns.
        labels: How many of its first columns name the rows.
        decimal: Its decimal mark, `"."` or `","`.
        encoding: Of a text file.
        sheet: Of a workbook.
        layer: Of an h5ad file, or `"raw"`.
        stream: Leave the matrix in the file, for `factorize_stream` or `shard`. That takes npy,
            h5ad and 10x h5 files.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if stream:
            table = _on_disk(path, kind, layer)
            return table._replace(X=as_source(table.X))
        if path.is_dir():
            table = _tenx_folder(path)
        elif kind in TEXT:
            table = interpret(*delimited_cells(path, encoding), header, labels, decimal)
        elif kind == ".xlsx":
            table = interpret(_sheet_cells(path, sheet), None, header, labels, decimal)
        elif kind == ".h5ad":
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about old files
                table = anndata_table(_extra("anndata").read_h5ad(path), layer)
        elif kind in READERS:
            table = READERS[kind](path)
        else:
            raise ValueError(f"this is not a kind of file that jnmf reads: {KINDS}.")
        return table._replace(X=as_matrix(table.X, "The data"))
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as UTF-8, or give its encoding, "
            "such as cp1252 or utf-16."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (OSError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or is not what its name says: {error}") from None


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"reading it needs {module}. Install jnmf with its extra [anndata].") from None


def _on_disk(path: Path, kind: str, layer: str | None) -> Table:
    if kind == ".npy":
        return Table(np.load(path, mmap_mode="r"))
    if kind == ".h5ad":
        return h5ad_on_disk(path, layer, _extra("h5py"), _extra("anndata"))
    if kind == ".h5":
        return _tenx_cells(_extra("h5py").File(path))
    raise ValueError("only npy, h5ad and 10x h5 files can be streamed. Convert it, or read it whole.")


def _sheet_cells(path: Path, sheet: str | None) -> np.ndarray:
    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=str, keep_default_na=False, engine="openpyxl"
    )
    filled = [name for name, cells in sheets.items() if cells.size]
    if sheet not in filled and (sheet is not None or len(filled) != 1):
        raise ValueError(f"choose a sheet with data in it, from: {listed(filled, 20) or 'none'}.")
    return sheets[sheet or filled[0]].fillna("").to_numpy(object)


def _npz(path: Path) -> Table:
    with np.load(path) as file:
        if "format" in file and "data" in file:
            return Table(scipy.sparse.load_npz(path))
        if {"data", "indices", "indptr", "shape"} <= set(file):
            X = scipy.sparse.csr_array((file["data"], file["indices"], file["indptr"]), tuple(file["shape"]))
            X.check_format(full_check=True)
        elif "X" in file or len(file) == 1:
            X = file["X" if "X" in file else file.files[0]]
        else:
            raise ValueError(f"it holds {listed(file.files)}. Save the matrix alone, or under the name X.")
        samples, features = (
            pd.Index(file[name]) if name in file else None for name in ("sample_names", "feature_names")
        )
        return Table(X, samples, features)


def _tenx(counts: Any, barcodes: Any, ids: Any, symbols: Any) -> Table:
    """A symbol that several genes share gets the gene's id too."""
    if counts.shape != (len(barcodes), len(ids)):
        raise ValueError(
            f"the matrix is {counts.shape[::-1]}, but has {len(ids)} genes and {len(barcodes)} barcodes."
        )
    symbols = pd.Index(symbols)
    names = symbols.where(~symbols.duplicated(keep=False), symbols + " " + pd.Index(ids))
    return Table(counts, pd.Index(barcodes).rename(None), names.rename(None), ("cells are the samples",))


def _tenx_folder(folder: Path) -> Table:
    def find(*names: str) -> Path:
        found = [path for name in names for suffix in ("", ".gz") for path in folder.glob(f"*{name}{suffix}")]
        if len(found) != 1:
            raise ValueError(f"a 10x folder holds one {' or '.join(names)}, but this has {len(found)}.")
        return found[0]

    barcodes, genes = (
        pd.read_csv(path, sep="\t", header=None, dtype=str, keep_default_na=False)
        for path in (find("barcodes.tsv"), find("features.tsv", "genes.tsv"))
    )
    return _tenx(
        scipy.sparse.csr_array(scipy.io.mmread(find("matrix.mtx"), spmatrix=False).T),
        barcodes[0],
        genes[0],
        genes.get(1, genes[0]),
    )


def _tenx_cells(file: Any) -> Table:
    """Cell Ranger stores genes as rows, compressed by column."""
    if "matrix" not in file and len(file) != 1:
        raise ValueError(f"a 10x file holds one matrix, but this holds {listed(file)}.")
    group = file["matrix" if "matrix" in file else next(iter(file))]
    names = ("features/id", "features/name") if "features" in group else ("genes", "gene_names")
    genes, cells = group["shape"][:].tolist()
    return _tenx(
        CompressedRows(group, (cells, genes)), *(group[name].asstr()[:] for name in ("barcodes", *names))
    )


def _tenx_h5(path: Path) -> Table:
    with _extra("h5py").File(path) as file:
        table = _tenx_cells(file)
        return table._replace(X=table.X[:])


READERS = {
    ".npy": lambda path: Table(np.load(path)),
    ".npz": _npz,
    ".mtx": lambda path: Table(scipy.io.mmread(path, spmatrix=False)),
    ".h5": _tenx_h5,
}
