"""The known components of --fixed and --reference."""

import warnings
from collections.abc import Collection
from pathlib import Path

import pandas as pd

import jnmf

from ..analysis import in_common, oriented, read_reference
from ..inputs import Table, listed
from ..labelled import MAX_ABSENT, Model, Prepared
from .inputs import Arguments, about, read_model


def _read(path: Path, arguments: Arguments, features: pd.Index | None, only: Collection[str]) -> pd.DataFrame:
    """Components x features, from a table either way round, or from a model."""
    if path.is_dir() or path.suffix.lower() == ".jnmf":
        source: Model | Table = read_model(path)
    else:
        try:
            source = jnmf.io.read(path)
        except jnmf.io.ReadError:
            # A catalogue is seldom written as the data is, but the user's own components may well be.
            source = jnmf.io.read(path, **arguments.named("header", "decimal", "encoding"))
    known = oriented(source, features)
    names = known.index.astype(str)
    if unknown := [name for name in only if name not in names]:
        raise ValueError(f"{path.name} has no component {listed(unknown)}. The choices are: {listed(names)}.")
    return known[names.isin(only)] if only else known


def fixed_components(arguments: Arguments, prepared: Prepared) -> pd.DataFrame | None:
    """Over the features that are fitted, and scaled as those are."""
    if (path := arguments.fixed) is None:
        return None
    known = _read(path, arguments, prepared.table.features, arguments.only)
    if len(known) > (rank := min(arguments.ranks or [arguments.rank])):
        raise ValueError(
            f"{path.name} gives {len(known)} components to hold, but the rank is only {rank}. "
            "Raise it, or pick some with --only."
        )
    scales = prepared.preparation.scales
    with about(path):
        return read_reference(known, prepared.table) / (1 if scales is None else scales)


def reference_components(arguments: Arguments, data: Table, table: Table) -> pd.DataFrame | None:
    """Without the features of the `data` that are not in the `table` to be fitted."""
    if (path := arguments.reference) is None:
        return None
    known = _read(path, arguments, table.features, () if arguments.fixed else arguments.only)
    if data.features is not None:
        known = known.drop(columns=data.features.difference(table.features), errors="ignore")
    # A reference that cannot serve is refused now, and not after a long fit.
    with about(path), warnings.catch_warnings(action="ignore", category=jnmf.AbsentFeaturesWarning):
        in_common(known, table, MAX_ABSENT if arguments.max_absent is None else arguments.max_absent)
    return known


def names_with(fixed: pd.DataFrame, rank: int) -> pd.Index | None:
    """The fixed components keep their names, which may be nmf0 and so on if they come from a model."""
    if isinstance(fixed.index, pd.RangeIndex):
        return None
    known = fixed.index.astype(str)
    spare = [name for k in range(2 * rank) if (name := f"nmf{k}") not in known]
    return pd.Index([*known, *spare][:rank])
