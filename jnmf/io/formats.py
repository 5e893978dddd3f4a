"""Which reader takes which file."""

import numbers
from collections.abc import Collection, Container, Sequence
from pathlib import Path
from typing import Literal

from ..data import as_matrix, as_source
from ..inputs import PathLike, Table
from . import tenx
from .arrays import read_matrix_market, read_npy, read_npz
from .delimited import DelimitedCells
from .disk import h5ad_on_disk, read_h5ad
from .errors import ChoiceError, DamagedFileError, ReadError, decoding, naming
from .layouts import Layout, recognise_lines
from .lines import read_lines
from .tables import interpret

TEXT = (".csv", ".tsv", ".txt", ".tab", ".dat", ".gct")
KINDS = "CSV, TSV or GCT (also gzipped), xlsx, npy, npz, mtx, h5ad, a 10x h5 file or a 10x folder"


def read(
    path: PathLike,
    *,
    header: bool | None = None,
    labels: int | str | Sequence[str] | None = None,
    join_labels: bool = True,
    drop: str | Sequence[str] = (),
    skip: int | Sequence[int] = 0,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    layer: str | None = None,
    genome: str | None = None,
    gex_only: bool = True,
    feature_types: str | Sequence[str] = (),
    var_names: Literal["gene_symbols", "gene_ids"] = "gene_symbols",
    make_unique: bool = True,
    prefix: str | None = None,
    stream: bool = False,
) -> Table:
    """Read a matrix from a file, with the names of its rows and columns.

    It reads CSV, TSV and GCT files (also gzipped), Excel workbooks (xlsx), NumPy's npy and npz, Matrix Market
    (mtx), AnnData's h5ad, and 10x Genomics output as an h5 file or a folder. Empty cells become NaN. Rows are
    taken to be samples, so use the result's `T` if your file has its samples in columns. 10x output comes as
    cells x genes.

    The layout of a table is worked out from its content, and is recorded in the result's `notes`. If a file
    could be read in two ways, the error names the argument that decides between them.

    Args:
        path: The file, or a 10x folder.
        header: Whether the first row of a table names its columns. By default this is worked out.
        labels: The columns of a table that name its rows, as the number of leading columns or as their names.
            By default they are worked out.
        join_labels: Whether to join several such columns into one name for each row. Otherwise they become
            the levels of a pandas `MultiIndex`.
        drop: The names of columns to leave out of a table. A column without a heading has a name like
            `"column 3"`.
        skip: The lines to leave out of a table, as the number of leading lines or as a list of line numbers,
            counting from 1.
        decimal: The decimal mark of a table, `"."` or `","`. By default it is worked out.
        encoding: The encoding of a text file.
        sheet: The name of the sheet to read from a workbook.
        layer: The name of the layer to read from an h5ad file in place of its `X`, or `"raw"`.
        genome: The genome to keep from a 10x h5 file that has several.
        gex_only: Whether to keep only the genes of 10x output that also has antibodies, peaks or guides.
        feature_types: The types of 10x features to keep instead, such as `"Antibody Capture"`.
        var_names: What names the features of 10x output, `"gene_symbols"` or `"gene_ids"`.
        make_unique: Whether to add the gene's id to a symbol that several genes share.
        prefix: In a folder with the 10x output of several samples, the part of the file name before
            `matrix.mtx` that picks one of them.
        stream: Whether to leave the matrix on disk, for `factorize_stream` or `shard` to read in blocks. This
            works for npy, h5ad and 10x h5 files.

    Returns:
        A `Table`, which can be passed as the data to `Model.from_data`, `factorize` and the other functions.

    Raises:
        FileNotFoundError: If there is nothing at `path`.
        ReadError: If the file exists but cannot be read as it is. A subclass may say more about why.

    Example:
        ```python
        table.to_csv("counts.csv")
        data = jnmf.io.read("counts.csv")
        print(data.X.shape, data.notes)
        ```
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    kind = "folder" if path.is_dir() else Path(path.name.lower().removesuffix(".gz")).suffix
    with naming(path):
        _check_choice("decimal", decimal, (None, ".", ","))
        _check_choice("var_names", var_names, ("gene_symbols", "gene_ids"))
        if stream and kind not in (".npy", ".h5ad", ".h5"):
            raise ReadError("only npy, h5ad and 10x h5 files can be streamed. Convert it, or read it whole.")
        if kind not in (*TEXT, ".xlsx"):
            _refuse_unused("tables", drop=_names(drop), skip=skip)
        if kind not in ("folder", ".h5"):
            _refuse_unused("10x output", genome=genome, feature_types=_names(feature_types), prefix=prefix)
        choices = tenx.Choices(genome, gex_only, _names(feature_types), var_names, make_unique, prefix)

        if kind in (*TEXT, ".xlsx"):
            layout = Layout(header, _labels(labels), _names(drop), decimal, join_labels)
            table = _table(path, layout, _skipped(skip), encoding, sheet)
        elif kind == "folder":
            table = tenx.read_folder(path, choices)
        elif kind == ".h5":
            table = tenx.read_h5(path, choices, stream)
        elif kind == ".h5ad":
            table = (h5ad_on_disk if stream else read_h5ad)(path, layer)
        else:
            table = _array(path, kind, stream)
        table = table._replace(X=as_source(table.X) if stream else as_matrix(table.X, "The data"))
        for size, names in zip(table.X.shape, (table.samples, table.features), strict=True):
            if names is not None and len(names) != size:
                raise DamagedFileError(f"its matrix has shape {table.X.shape}, but {len(names):,} names.")
        return table


def _table(path: Path, layout: Layout, skipped: Container[int], encoding: str, sheet: str | None) -> Table:
    if path.suffix.lower() == ".xlsx":
        from .workbook import SheetCells  # openpyxl is slow to import

        return interpret(SheetCells(path, sheet, skipped), layout)
    texts = {line: text for line, text in read_lines(path, encoding).items() if line not in skipped}
    texts, layout = recognise_lines(texts, layout)
    return interpret(DelimitedCells(texts), layout)


def _array(path: Path, kind: str, stream: bool) -> Table:
    with decoding():
        if kind == ".npy":
            return read_npy(path, stream)
        if kind == ".npz":
            return read_npz(path)
        if kind == ".mtx":
            return Table(read_matrix_market(path))
    raise ReadError(f"this is not a kind of file that jnmf reads: {KINDS}.")


def _names(names: object) -> tuple[str, ...]:
    if isinstance(names, Collection) and not isinstance(names, str):
        return tuple(map(str, names))
    return () if names is None else (str(names),)


def _labels(labels: object) -> int | tuple[str, ...] | None:
    if isinstance(labels, Collection):
        return _names(labels)
    return None if labels is None else _count("labels", labels)


def _skipped(skip: object) -> Container[int]:
    if isinstance(skip, Collection):
        return {_count("skip", line) for line in skip}
    return range(_count("skip", skip or 0) + 1)


def _count(option: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or value < 0:
        raise ChoiceError(f"{option} takes whole numbers from 0, not {value!r}.", option, value)
    return int(value)


def _check_choice(option: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        given = [choice for choice in choices if choice]
        reason = f"{option} must be {' or '.join(map(repr, given))}, not {value!r}."
        raise ChoiceError(reason, option, value, given)


def _refuse_unused(kind: str, **options: object) -> None:
    for option, value in options.items():
        if value:
            raise ChoiceError(f"{option} applies only to {kind}.", option, value)
