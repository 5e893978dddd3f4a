"""From the command's arguments to the data, the weights and the model that they name."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import pandas as pd
import scipy.sparse

import jnmf

from ..inputs import EntryError, HostMatrix, NameMatchError, Table, listed
from ..labelled import Model, batch_columns, read_batch

# The weights need not have what these options leave out of the data.
SELECTING = ("drop", "skip", "genome", "feature_types", "prefix")


class Arguments(SimpleNamespace):
    """The values of a command's parameters."""

    # For the commands that lack these options.
    stream = unit_variance = False
    model: Path | None = None
    fixed: Path | None = None
    reference: Path | None = None
    ranks: Sequence[int] = ()
    only: tuple[str, ...] = ()
    on_w = on_h = only
    batch: str | None = None
    alpha = beta = lam = variable_genes = bootstrap = resample = block = level = None

    def named(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def given(self, *names: str) -> dict[str, Any]:
        """Without those that were left to the library's defaults."""
        return {name: value for name, value in self.named(*names).items() if value is not None}


def say(text: str) -> None:
    # A label must not be able to send the terminal commands.
    click.echo(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text), err=True)


def _read(path: Path, arguments: Arguments, join_labels: bool = True) -> Table:
    labels, skip, lines = arguments.labels, arguments.skip, arguments.skip_line
    options = arguments.named("header", "drop", "decimal", "encoding", "sheet", "layer", "stream")
    options |= arguments.named("genome", "gex_only", "feature_types", "var_names", "make_unique", "prefix")
    options["labels"] = int(labels[0]) if len(labels) == 1 and labels[0].isdecimal() else labels or None
    options["skip"] = [*range(1, skip + 1), *lines] if lines else skip
    while True:
        try:
            table = jnmf.io.read(path, join_labels=join_labels, **options)
            break
        except jnmf.io.ChoiceError as error:
            if path == arguments.file or error.option not in SELECTING:
                raise
            if error.option == "drop" and error.choices:
                options["drop"] = [name for name in options["drop"] if name in error.choices]
            else:
                del options[error.option]
    if arguments.transpose and not hasattr(table.X, "T"):
        raise ValueError("--stream can transpose only an npy file.")
    return table.T if arguments.transpose else table


def read_data(arguments: Arguments) -> tuple[Table, str]:
    """The table, and a line that describes it."""
    table = _read(arguments.file, arguments)
    values = table.X.tocoo().data if scipy.sparse.issparse(table.X) else table.X
    missing = 0 if arguments.stream else int(np.isnan(values).sum())
    rows, columns = table.X.shape
    summary = f"{arguments.file.name}: {rows:,} samples x {columns:,} features"
    summary += "" if arguments.stream else f", {missing:,} missing cells"
    say(f"{'Streaming' if arguments.stream else 'Read'} {summary}.")
    for note in table.notes:
        say(f"  {'In the file, ' + note if arguments.transpose else note[0].upper() + note[1:]}.")
    if missing == rows * columns:
        raise ValueError("Every cell is missing.")
    return table, summary


def check_options(command: str, arguments: Arguments) -> None:
    """Some options go only with another, or only without it. This says so before any work is done."""

    def refuse(names: Iterable[str], reason: str) -> None:
        for name, value in arguments.given(*names).items():
            if value is not False and value != ():
                raise ValueError(f"--{name.replace('_', '-')} {reason}.")

    if arguments.stream:
        whole = [
            "weights",
            "uncertainty",
            "lam",
            "variable_genes",
            "unit_variance",
            "fixed",
            "bootstrap",
            "batch",
        ]
        refuse(whole + ["restarts"] * (arguments.restarts > 1), "cannot be used with --stream")
    elif command == "fit":
        refuse(["block_rows", "checkpoint"], "needs --stream")
    if arguments.uncertainty:
        refuse(["weights", "unit_variance"], "cannot be used with --uncertainty, which sets the weights")
    if arguments.batch is not None:
        refuse(["bootstrap"], "cannot be used with --batch")
    if arguments.bootstrap is None:
        refuse(["block", "level"] + ["resample"] * (command != "consensus"), "needs --bootstrap")
    if arguments.resample == "counts":
        refuse(["block", "unit_variance"], "cannot be used with --resample counts")
        if arguments.loss != "kl":
            raise ValueError("--resample counts models Poisson noise, so it needs --loss kl.")
    if arguments.fixed is None and command != "refit":
        refuse(["only"], "needs --fixed")


def read_weights(arguments: Arguments, table: Table) -> HostMatrix | None:
    if (path := arguments.weights or arguments.uncertainty) is None:
        return None
    given = _read(path, arguments).in_order(table.names, path.name)
    if given.shape != table.X.shape:
        raise ValueError(f"{path.name} has shape {given.shape}, but the data has {table.X.shape}.")
    if arguments.uncertainty:
        return jnmf.weights.uncertainty(given)
    return given if scipy.sparse.issparse(given) else np.where(np.isnan(given), 0, given)


def read_batches(arguments: Arguments, table: Table, name: str | None) -> pd.Index | None:
    """Each sample's label in the column of that `name`."""
    if name is None:
        return None
    if arguments.file.suffix.lower() == ".h5ad":
        import anndata  # the file has been read with it

        with contextlib.closing((cells := anndata.read_h5ad(arguments.file, backed="r")).file):
            data = cells.var if arguments.transpose else cells.obs
    else:
        apart = _read(arguments.file, arguments, join_labels=False)
        data = batch_columns(apart, apart)
    if name not in data:
        choices = f" The choices are: {listed(data.columns)}." if data.shape[1] else ""
        raise ValueError(
            f"{arguments.file.name} has no column of labels {name!r}.{choices} --labels can name one."
        )
    labels = pd.Index(data[name])  # by position, and with its name
    return read_batch(labels.where(labels.astype(str) != ""), table, table)


def read_model(path: Path) -> Model:
    return jnmf.load(path / "model.jnmf" if path.is_dir() else path)


@contextlib.contextmanager
def about(path: Path) -> Iterator[None]:
    """Names that cannot be matched get the file's name, and the option that allows more to be absent."""
    try:
        yield
    except NameMatchError as error:
        option = " --max-absent sets that share." if error.advice else ""
        raise ValueError(f"{path.name}: {error}{option}") from None


def in_terms_of(table: Table, error: EntryError) -> ValueError:
    """An error of the library, with its cell named by its labels, and its advice as an option."""
    what = {"X": "the value", "u": "the uncertainty", "weights": "the weight"}.get(error.array)
    if what is None or len(error.index) != 2:
        return error
    sample, feature = (
        i + 1 if names is None else names[i]
        for i, names in zip(error.index, (table.samples, table.features), strict=True)
    )
    return ValueError(error.worded(f"{what} for sample {sample!r}, feature {feature!r}", "--allow-negative"))
