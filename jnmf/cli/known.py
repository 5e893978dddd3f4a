"""The known components of --fixed and --reference."""

import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

import jnmf

from ..analysis import in_common, oriented, read_reference
from ..inputs import Table, listed
from ..labelled import MAX_ABSENT, Prepared
from .inputs import Arguments, about, read_model, say


def _read_table(path: Path, arguments: Arguments, named: bool) -> Table:
    try:
        return jnmf.io.read(path)
    except jnmf.io.ReadError as error:
        # A catalogue is seldom written as the data is, but the user's own components may well be.
        options = arguments.named("decimal", "encoding")
        if named and isinstance(error, jnmf.io.AmbiguousFileError):
            options |= {"header": True, "labels": 1}  # matching them to the features will test that
    try:
        return jnmf.io.read(path, **options)
    except jnmf.io.ReadError as error:
        raise ValueError(f"{error} Of the options, only --decimal and --encoding reach this file.") from None


def _read(path: Path, arguments: Arguments, features: pd.Index | None, only: Collection[str]) -> pd.DataFrame:
    """Components x features, from a table either way round, or from a model."""
    is_model = path.is_dir() or path.suffix.lower() == ".jnmf"
    known = oriented(
        read_model(path) if is_model else _read_table(path, arguments, features is not None), features
    )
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
    with about(path):
        known = read_reference(known, prepared.table)
    if (scales := prepared.preparation.scales) is None:
        return known
    # At unit length they are the size of the components that are learnt beside them.
    known = known / scales
    return known.div((known**2).sum(axis=1).pow(0.5).replace(0, 1), axis=0)


def reference_components(arguments: Arguments, data: Table, table: Table) -> pd.DataFrame | None:
    """Without the features of the `data` that are not in the `table` to be fitted."""
    if (path := arguments.reference) is None:
        return None
    known = _read(path, arguments, table.features, () if arguments.fixed else arguments.only)
    if arguments.variable_genes:
        given = pd.RangeIndex(data.X.shape[1]) if data.features is None else data.features
        known = known.drop(columns=given.difference(table.features), errors="ignore")
    # A reference that cannot serve is refused now, and not after a long fit.
    most = MAX_ABSENT if arguments.max_absent is None else arguments.max_absent
    if len(bad := np.argwhere(~np.isfinite(known) | (known < 0))):
        component, feature = known.index[bad[0, 0]], known.columns[bad[0, 1]]
        raise ValueError(
            f"{path.name} needs a number of zero or more for {component!r}, feature {feature!r}."
        )
    with about(path), warnings.catch_warnings(action="ignore", category=jnmf.AbsentFeaturesWarning):
        _, shared = in_common(known, table, most)
    if table.features is not None and len(others := table.features.difference(shared.features)):
        say(f"Warning: {path.name} lacks {len(others):,} of the features: {listed(others)}.")
        say("  Only those that both have are compared.")
    return known


def names_with(fixed: pd.DataFrame, rank: int) -> pd.Index | None:
    """The fixed components keep their names, which may be nmf0 and so on if they come from a model."""
    if isinstance(fixed.index, pd.RangeIndex):
        return None
    known = fixed.index.astype(str)
    spare = [name for k in range(2 * rank) if (name := f"nmf{k}") not in known]
    return pd.Index([*known, *spare][:rank])
