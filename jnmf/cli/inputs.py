"""From the command's arguments to a table and an objective."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import scipy.sparse

import jnmf

from ..inputs import EntryError
from ..io import Table
from ..objectives import KullbackLeibler

LOSSES = {"frobenius": jnmf.frobenius, "kl": jnmf.kl, "itakura-saito": jnmf.itakura_saito}
PARAMETRIC = {"huber": jnmf.huber, "beta": jnmf.beta_divergence}


def say(text: str) -> None:
    # A label must not be able to send the terminal commands.
    click.echo(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text), err=True)


def _read(path: Path, a: SimpleNamespace) -> Table:
    counted = len(a.labels) == 1 and a.labels[0].isdecimal()
    named = "header drop decimal encoding sheet layer genome gex_only var_names make_unique prefix stream"
    options: dict[str, Any] = {name: getattr(a, name) for name in named.split()} | {
        "labels": int(a.labels[0]) if counted else a.labels or None,
        "skip": [*range(1, a.skip + 1), *a.skip_line] if a.skip_line else a.skip,
        "feature_types": a.feature_type,
    }
    while True:
        try:
            table = jnmf.io.read(path, **options)
            break
        except jnmf.io.ChoiceError as error:
            # The weights need not have what is left out of the data.
            if path == a.file or error.option not in ("drop", "skip", "genome", "feature_types", "prefix"):
                raise
            if error.option == "drop" and error.choices:
                options["drop"] = [name for name in options["drop"] if name in error.choices]
            else:
                del options[error.option]
    if a.transpose and not hasattr(table.X, "T"):
        raise ValueError("--stream can transpose only an npy file.")
    return table.T if a.transpose else table


def _values(X: Any) -> np.ndarray:
    return X.tocoo().data if scipy.sparse.issparse(X) else X


def read_data(a: SimpleNamespace, features: Any = None) -> tuple[Table, str]:
    """The table, and a line that describes it."""
    table = _read(a.file, a).aligned(features)
    missing = 0 if a.stream else int(np.isnan(_values(table.X)).sum())
    rows, columns = table.X.shape
    summary = f"{a.file.name}: {rows:,} samples x {columns:,} features"
    summary += "" if a.stream else f", {missing:,} missing cells"
    say(f"{'Streaming' if a.stream else 'Read'} {summary}.")
    for note in table.notes:
        say(f"  {'In the file, ' + note if a.transpose else note[0].upper() + note[1:]}.")
    if missing == rows * columns:
        raise ValueError("Every cell is missing.")
    return table, summary


def check_streaming(a: SimpleNamespace) -> None:
    """Of the options of `fit`, some go only with `--stream`, and others only without it."""
    whole = {
        "weights": a.weights,
        "uncertainty": a.uncertainty,
        "lam": a.lam,
        "restarts": a.restarts > 1 or None,
    }
    streamed = {"block-rows": a.block_rows, "checkpoint": a.checkpoint}
    for name, value in (whole if a.stream else streamed).items():
        if value is not None:
            raise ValueError(f"--{name} {'cannot be used with' if a.stream else 'needs'} --stream.")


def read_weights(a: SimpleNamespace, table: Table) -> Any:
    if a.weights and a.uncertainty:
        raise ValueError("Give either --weights or --uncertainty, not both.")
    if (path := a.weights or a.uncertainty) is None:
        return None
    given = Table(_read(path, a).in_order(table.names, path.name))
    if given.X.shape != table.X.shape:
        raise ValueError(f"{path.name} has shape {given.X.shape}, but the data has {table.X.shape}.")
    if a.uncertainty:
        return jnmf.weights.uncertainty(given.X)
    return given.X if scipy.sparse.issparse(given.X) else np.where(np.isnan(given.X), 0, given.X)


def in_terms_of(table: Table, error: EntryError) -> ValueError:
    """An error of the library, with its cell named by its labels, and its advice as an option."""
    what = {"X": "the value", "u": "the uncertainty", "weights": "the weight"}.get(error.array)
    if what is None or len(error.index) != 2:
        return error
    sample, feature = (
        i + 1 if names is None else names[i] for i, names in zip(error.index, table[1:3], strict=True)
    )
    return ValueError(error.worded(f"{what} for sample {sample!r}, feature {feature!r}", "--allow-negative"))


def objective_builder(a: SimpleNamespace, X: Any, weights: Any) -> Any:
    """A function from whichever of `alpha`, `beta` and `lam` were given to the objective."""
    name, _, number = a.loss.partition(":")
    if name in LOSSES and not number:
        loss = LOSSES[name](weights)
    elif name in PARAMETRIC and re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", number):
        loss = PARAMETRIC[name](float(number), weights)
    else:
        raise ValueError(
            f"--loss must be frobenius, kl, itakura-saito, huber:DELTA or beta:BETA, not {a.loss!r}."
        )
    # Under KL an l1 penalty only shrinks every coefficient alike.
    sparsity = jnmf.log_sparsity if isinstance(loss.loss, KullbackLeibler) else jnmf.l1
    neighbours = None
    if a.lam is not None:
        points = X if scipy.sparse.issparse(X) else np.ma.masked_invalid(X)
        if isinstance(points, np.ma.MaskedArray):  # for the search alone, a gap is the feature's mean
            points = np.where(np.isnan(X), points.mean(axis=0).filled(0), X)
        neighbours = jnmf.prepare(jnmf.graphs.knn(points, a.neighbours))

    def build(alpha: Any = None, beta: Any = None, lam: Any = None) -> Any:
        terms = [
            alpha is not None and jnmf.overlap(alpha, on="H"),
            beta is not None and sparsity(beta, on="W"),
            lam is not None and jnmf.graph(neighbours, lam, on="W"),
        ]
        return sum(filter(None, terms), loss)

    return build
