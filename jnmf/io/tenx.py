"""Cell Ranger's output, as a folder or as an HDF5 file. It stores features as rows."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy.sparse

from ..inputs import Table, listed
from .arrays import read_matrix_market
from .disk import CompressedRows, check_datasets, import_extra
from .errors import AmbiguousFileError, ChoiceError, DamagedFileError, ReadError, decoding, naming, spelled

if TYPE_CHECKING:
    import h5py

GENES = "Gene Expression"


@dataclass(frozen=True)
class Choices:
    """The arguments of `read` that apply to 10x output."""

    genome: str | None
    gex_only: bool
    feature_types: tuple[str, ...]
    var_names: str
    make_unique: bool
    prefix: str | None


def read_folder(folder: Path, choices: Choices) -> Table:
    # macOS leaves a hidden ._name beside each file that it copies.
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))

    def ending_in(*names: str) -> dict[Path, str]:
        """Each such file, with its prefix."""
        stems = {path: path.name.removesuffix(".gz") for path in files}
        return {p: s.removesuffix(name) for p, s in stems.items() for name in names if s.endswith(name)}

    prefixes = sorted(set(ending_in("matrix.mtx").values()))
    if choices.prefix is not None or len(prefixes) > 1:
        _choose("prefix", choices.prefix, prefixes)

    def find(*names: str) -> Path:
        found = [path for path, prefix in ending_in(*names).items() if choices.prefix in (None, prefix)]
        if len(found) == 2 and found[1].name == f"{found[0].name}.gz":  # unpacked, with the original kept
            return found[0]
        if len(found) != 1:
            raise ReadError(f"a 10x folder holds one {' or '.join(names)}, but this has {len(found)}.")
        return found[0]

    def lines(path: Path) -> pd.DataFrame:
        with naming(path), decoding():
            cells = pd.read_csv(path, sep="\t", header=None, dtype=str, keep_default_na=False)
        return cells.apply(lambda column: column.str.strip())

    barcodes = lines(find("barcodes.tsv"))[0]
    features = lines(find("features.tsv", "genes.tsv")).rename(columns={0: "id", 1: "name", 2: "type"})
    matrix = find("matrix.mtx")
    with naming(matrix), decoding():
        counts = read_matrix_market(matrix).T
    if choices.genome is not None:
        raise ChoiceError("a 10x folder does not record genomes. Read the h5 file.", "genome", choices.genome)
    columns, table = _labelled(counts.shape, barcodes, features, choices)
    counts = scipy.sparse.csr_array(counts)
    return table._replace(X=counts if columns is None else counts[:, columns])


def read_h5(path: Path, choices: Choices, stream: bool) -> Table:
    with decoding():
        file = import_extra("h5py").File(path)
        if stream:
            return _on_disk(file, choices)
        with file:
            table = _on_disk(file, choices)
            return table._replace(X=table.X[:])


def _on_disk(file: "h5py.File", choices: Choices) -> Table:
    groups = [name for name, item in file.items() if hasattr(item, "keys") and "barcodes" in item]
    if not groups:
        raise ReadError(f"it holds no 10x matrix, only {listed(file) or 'an empty root'}.")
    # Before Cell Ranger 3, each genome had a group of its own.
    name = "matrix" if "matrix" in groups else groups[0]
    if name != "matrix" and (choices.genome is not None or len(groups) > 1):
        name = _choose("genome", choices.genome, groups)
    group = file[name]

    def text(place: str) -> np.ndarray:
        check_datasets(group[place], f"its {place}")
        return group[place].asstr("utf-8")[:]  # Cell Ranger declares ASCII, whatever it writes

    places = {"id": "genes", "name": "gene_names"}
    if "features" in group:
        places = {key: f"features/{key}" for key in ("id", "name", "genome")}
        places["type"] = "features/feature_type"
    features = pd.DataFrame({key: text(place) for key, place in places.items() if place in group})
    if name != "matrix":
        features["genome"] = name
    check_datasets(group["shape"], "its shape")
    shape = tuple(group["shape"][:].tolist()[::-1])
    columns, table = _labelled(shape, text("barcodes"), features, choices)
    return table._replace(X=CompressedRows(group, shape, columns))


def _choose(option: str, value: str | None, present: list[str]) -> str:
    if value is None:
        raise AmbiguousFileError(
            f"it holds several matrices: {listed(present, 20)}. Choose one, as in "
            f"{spelled(option, present[0])}.",
            option,
        )
    if value not in present:
        reason = f"{option} cannot be {value!r}. The choices are: {listed(present, 20) or 'none'}."
        raise ChoiceError(reason, option, value, present)
    return value


def _labelled(
    shape: tuple[int, ...], barcodes: np.ndarray | pd.Series, features: pd.DataFrame, choices: Choices
) -> tuple[np.ndarray | None, Table]:
    """The columns that are chosen, or `None` for all; and a table that lacks only its matrix."""
    if shape != (len(barcodes), len(features)):
        raise DamagedFileError(
            f"the matrix is {shape[::-1]}, but has {len(features)} genes and {len(barcodes)} barcodes."
        )
    notes = ["cells are the samples"]
    kept = _of_chosen_types(features, choices, notes)
    genomes = [name for name in dict.fromkeys(features.get("genome", ())) if name]
    if choices.genome is not None:
        chosen = _choose("genome", choices.genome, genomes)
        kept &= features["genome"].isin([chosen, ""]).to_numpy()  # an antibody belongs to no genome
    elif len(genomes) > 1:
        notes.append(f"the genomes {listed(genomes)} are all kept; {spelled('genome', genomes[0])} picks one")
    names = _names(features[kept], choices)
    table = Table(None, pd.Index(barcodes).rename(None), names.rename(None), tuple(notes))
    return None if kept.all() else np.flatnonzero(kept), table


def _of_chosen_types(features: pd.DataFrame, choices: Choices, notes: list[str]) -> np.ndarray:
    # A list of peaks has positions in that column.
    has_types = "type" in features and features["type"].str.contains("[A-Za-z]").all()
    types = features["type"] if has_types else pd.Series(GENES, features.index)
    present = list(dict.fromkeys(types))
    wanted = [_choose("feature_types", name, present) for name in choices.feature_types]
    wanted = wanted or ([GENES] if choices.gex_only and GENES in present else present)
    kept = types.isin(wanted).to_numpy(copy=True)
    if left_out := Counter(types[~kept]):
        counts = ", ".join(f"{count:,} of {name!r}" for name, count in left_out.items())
        notes.append(
            f"features are left out: {counts}; gex_only=False (--no-gex-only) keeps all, and "
            "feature_types= (--feature-type) chooses"
        )
    elif GENES not in present:
        notes.append(f"there are no genes, so the features are {listed(present)}")
    return kept


def _names(features: pd.DataFrame, choices: Choices) -> pd.Index:
    key = {"gene_symbols": "name", "gene_ids": "id"}[choices.var_names]
    if key == "id" and "id" not in features:
        raise ChoiceError("it holds no gene ids.", "var_names", choices.var_names, ["gene_symbols"])
    names = features[key if key in features else "id"]
    if choices.make_unique and (shared := names.duplicated(keep=False)).any():
        count = (names.groupby(names).cumcount() + 1).astype(str)
        by_id = "id" in features and not features["id"].duplicated().any()
        names = names.where(~shared, names + " " + (features["id"] if by_id else count))
    return pd.Index(names)
