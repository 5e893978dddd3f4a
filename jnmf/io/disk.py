"""HDF5 files, whose matrix can stay in the file and be read some rows at a time."""

import importlib
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from ..inputs import Table, anndata_table, check_indices, check_layer, check_pointers, listed
from .errors import DamagedFileError, ReadError, decoding, naming
from .limits import check_bytes, check_sparse_size

if TYPE_CHECKING:
    import h5py


def import_extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ReadError(f"reading it needs {module}. Install jnmf with its extra [anndata].") from None


def check_datasets(group: "h5py.Group | h5py.Dataset", what: str) -> None:
    """An HDF5 file of a few bytes can declare arrays of any size."""
    sizes = []

    def measure(_: str, item: "h5py.Group | h5py.Dataset") -> None:
        if hasattr(item, "dtype"):
            sizes.append(math.prod(item.shape or ()) * item.dtype.itemsize)
        elif "indptr" in item and "shape" in item.attrs:
            check_sparse_size(item.attrs["shape"], 0)

    if hasattr(group, "visititems"):
        group.visititems(measure)
    else:
        measure("", group)
    check_bytes(sum(sizes), what)


@dataclass(frozen=True)
class CompressedRows:
    """A CSR matrix in an HDF5 group, or only some `columns` of it."""

    group: "h5py.Group"
    stored_shape: tuple[int, int]
    columns: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_sparse_size(self.stored_shape, 0)
        check_datasets(self.group["indptr"], "its indptr")
        indptr, entries = self.group["indptr"][:], len(self.group["data"])
        check_pointers(indptr, self.stored_shape[0], entries, "The data")
        if not indptr[-1] == entries == len(self.group["indices"]):
            raise DamagedFileError("it is damaged: its indptr, indices and data disagree on the entries.")

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored_shape if self.columns is None else (self.stored_shape[0], len(self.columns))

    def __getitem__(self, rows: slice) -> scipy.sparse.csr_array:
        start, stop, _ = rows.indices(self.shape[0])
        with naming(Path(self.group.file.filename)), decoding():
            ends = self.group["indptr"][start : stop + 1]
            check_sparse_size(self.stored_shape, int(ends[-1] - ends[0]))
            data, indices = (self.group[part][ends[0] : ends[-1]] for part in ("data", "indices"))
            shape = (stop - start, self.stored_shape[1])
            block = scipy.sparse.csr_array((data, indices, ends - ends[0]), shape)
            check_indices(block, "The data")
        return block if self.columns is None else block[:, self.columns]


def read_h5ad(path: Path, layer: str | None) -> Table:
    with decoding(), warnings.catch_warnings(action="ignore", category=FutureWarning):  # about old files
        with import_extra("h5py").File(path) as file:
            check_datasets(file, "its arrays")
        adata = import_extra("anndata").read_h5ad(path)
    return anndata_table(adata, layer)


def h5ad_on_disk(path: Path, layer: str | None) -> Table:
    """AnnData's own backed mode would load every layer."""
    h5py, anndata = import_extra("h5py"), import_extra("anndata")
    with decoding():
        file = h5py.File(path)
        if not isinstance(file["obs"], h5py.Group):
            raise ReadError("its layout is from before AnnData 0.7. Read it and write it again to stream it.")
        places = {name: f"layers/{name}" for name in file.get("layers", ())}
        places = ({"raw": "raw/X"} if "raw/X" in file else {}) | places
    check_layer(layer, places)
    place = places.get(layer, "X")
    with decoding():
        if place not in file:
            raise ReadError(f"X is empty. Choose a layer with layer= or --layer. It has {listed(places)}.")
        X = file[place]
        if isinstance(X, h5py.Group):
            if X.attrs["encoding-type"] != "csr_matrix":
                raise ReadError("its matrix is stored by columns. Write it again as CSR to stream it.")
            X = CompressedRows(X, tuple(np.asarray(X.attrs["shape"]).tolist()))
        frames = [file[name] for name in ("obs", "raw/var" if place == "raw/X" else "var")]
        for frame in frames:
            check_datasets(frame, "its labels")
        return Table(X, *(anndata.io.read_elem(frame).index for frame in frames))
