"""From the command's arguments to a table and an objective."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import ScalarLike

import jnmf

from ..inputs import EntryError, HostMatrix, Table
from ..objectives import KullbackLeibler, Objective

LOSSES = {"frobenius": jnmf.frobenius, "kl": jnmf.kl, "itakura-saito": jnmf.itakura_saito}
PARAMETRIC = {"huber": jnmf.huber, "beta": jnmf.beta_divergence}
# The weights need not have what these options leave out of the data.
SELECTING = ("drop", "skip", "genome", "feature_types", "prefix")


class Arguments(SimpleNamespace):
    """The values of a command's parameters."""

    # For the commands that lack these options.
    stream = False
    model: Path | None = None

    def named(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


def say(text: str) -> None:
    # A label must not be able to send the terminal commands.
    click.echo(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text), err=True)


def _read(path: Path, arguments: Arguments) -> Table:
    labels, skip, lines = arguments.labels, arguments.skip, arguments.skip_line
    options = arguments.named("header", "drop", "decimal", "encoding", "sheet", "layer", "stream")
    options |= arguments.named("genome", "gex_only", "feature_types", "var_names", "make_unique", "prefix")
    options["labels"] = int(labels[0]) if len(labels) == 1 and labels[0].isdecimal() else labels or None
    options["skip"] = [*range(1, skip + 1), *lines] if lines else skip
    while True:
        try:
            table = jnmf.io.read(path, **options)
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


def read_data(arguments: Arguments, features: pd.Index | None) -> tuple[Table, str]:
    """The table, and a line that describes it."""
    table = _read(arguments.file, arguments).aligned(features)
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


def check_streaming(arguments: Arguments) -> None:
    """Of the options of `fit`, some go only with `--stream`, and others only without it."""
    whole = arguments.named("weights", "uncertainty", "lam") | {"restarts": arguments.restarts > 1 or None}
    streamed = {"block-rows": arguments.block_rows, "checkpoint": arguments.checkpoint}
    for name, value in (whole if arguments.stream else streamed).items():
        if value is not None:
            raise ValueError(f"--{name} {'cannot be used with' if arguments.stream else 'needs'} --stream.")


def read_weights(arguments: Arguments, table: Table) -> HostMatrix | None:
    if arguments.weights and arguments.uncertainty:
        raise ValueError("Give either --weights or --uncertainty, not both.")
    if (path := arguments.weights or arguments.uncertainty) is None:
        return None
    given = _read(path, arguments).in_order(table.names, path.name)
    if given.shape != table.X.shape:
        raise ValueError(f"{path.name} has shape {given.shape}, but the data has {table.X.shape}.")
    if arguments.uncertainty:
        return jnmf.weights.uncertainty(given)
    return given if scipy.sparse.issparse(given) else np.where(np.isnan(given), 0, given)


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


def objective_builder(
    arguments: Arguments, X: HostMatrix, weights: HostMatrix | None
) -> Callable[..., Objective]:
    """A function from whichever of `alpha`, `beta` and `lam` were given to the objective."""
    name, _, number = arguments.loss.partition(":")
    if name in LOSSES and not number:
        loss = LOSSES[name](weights)
    elif name in PARAMETRIC and re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", number):
        loss = PARAMETRIC[name](float(number), weights)
    else:
        raise ValueError(
            f"--loss must be frobenius, kl, itakura-saito, huber:DELTA or beta:BETA, not {arguments.loss!r}."
        )
    # Under KL an l1 penalty only shrinks every coefficient alike.
    sparsity = jnmf.log_sparsity if isinstance(loss.loss, KullbackLeibler) else jnmf.l1
    penalties = {"alpha": partial(jnmf.overlap, on="H"), "beta": partial(sparsity, on="W")}
    if arguments.lam is not None:
        if not scipy.sparse.issparse(X):  # for the search alone, a gap is the feature's mean
            X = np.where(np.isnan(X), np.ma.masked_invalid(X).mean(axis=0).filled(0), X)
        penalties["lam"] = partial(jnmf.graph, jnmf.prepare(jnmf.graphs.knn(X, arguments.neighbours)), on="W")

    def build(**strengths: ScalarLike) -> Objective:
        return sum((term(strengths[name]) for name, term in penalties.items() if name in strengths), loss)

    return build
