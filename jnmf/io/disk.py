"""Matrices that stay in their file, and are read some rows at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from ..labelled import Table, check_layer, listed


@dataclass(frozen=True)
class CompressedRows:
    """A CSR matrix in an HDF5 group."""

    group: Any
    shape: tuple[int, int]

    def __getitem__(self, rows: slice) -> scipy.sparse.csr_array:
        start, stop, _ = rows.indices(self.shape[0])
        ends = self.group["indptr"][start : stop + 1]
        data, indices = (self.group[part][ends[0] : ends[-1]] for part in ("data", "indices"))
        block = scipy.sparse.csr_array((data, indices, ends - ends[0]), (stop - start, self.shape[1]))
        block.check_format(full_check=True)
        return block


def h5ad_on_disk(path: Path, layer: str | None, h5py: Any, anndata: Any) -> Table:
    """AnnData's own backed mode would load every layer."""
    file = h5py.File(path)
    if not isinstance(file["obs"], h5py.Group):
        raise ValueError("its layout is from before AnnData 0.7. Read it and write it again to stream it.")
    places = {name: f"layers/{name}" for name in file.get("layers", ())}
    places = ({"raw": "raw/X"} if "raw/X" in file else {}) | places
    check_layer(layer, places)
    place = "X" if layer is None else places[layer]
    if place not in file:
        raise ValueError(f"X is empty. Choose one of {listed(places)} with layer= or --layer.")
    X = file[place]
    if isinstance(X, h5py.Group):
        if X.attrs["encoding-type"] != "csr_matrix":
            raise ValueError("its matrix is stored by columns. Write it again as CSR to stream it.")
        X = CompressedRows(X, tuple(np.asarray(X.attrs["shape"]).tolist()))
    samples, features = (
        anndata.io.read_elem(file[name]).index for name in ("obs", "raw/var" if place == "raw/X" else "var")
    )
    return Table(X, samples, features)
