"""The one rule for labels: arguments that both carry names are aligned by name, and others by position."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from .errors import NameMatchError
from .indices import check_indices
from .kinds import MatrixLike

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Names:
    """Those of the rows and of the columns, where there are any. It can be static under `jit`."""

    rows: "pd.Index | None" = None
    columns: "pd.Index | None" = None

    def __bool__(self) -> bool:
        return self.rows is not None or self.columns is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Names) and all(
            a is b or (a is not None and b is not None and a.equals(b))
            for a, b in [(self.rows, other.rows), (self.columns, other.columns)]
        )

    def __hash__(self) -> int:
        return hash(tuple(None if names is None else len(names) for names in (self.rows, self.columns)))

    def or_else(self, other: "Names", shape: tuple[int | None, ...]) -> "Names":
        """For an array of this `shape`: along an axis with no names, those of `other` if they are as many."""

        def along(own: "pd.Index | None", spare: "pd.Index | None", size: int | None) -> "pd.Index | None":
            return spare if own is None and spare is not None and len(spare) == size else own

        rows, columns = shape
        return Names(along(self.rows, other.rows, rows), along(self.columns, other.columns, columns))


NO_NAMES = Names()


def _only_counts(names: "pd.Index") -> bool:
    """Whether they are what pandas gives to a table that has no names."""
    return getattr(names, "start", None) == 0 and getattr(names, "step", None) == 1


def places(
    own: "pd.Index | None", wanted: "pd.Index | None", what: str, may_lack: bool = False
) -> np.ndarray | None:
    """Where each of the `wanted` names is among `own`, which may have more. `None` leaves all in place.

    If `own` `may_lack` some, their place is -1.
    """
    if own is None or wanted is None or own.equals(wanted):
        return None
    import pandas as pd  # loaded by now, as there are names

    # Names that have been through a text file are text, whatever they were before.
    have, need = (pd.Index([str(name) for name in names]) for names in (own, wanted))
    if have.equals(need):
        return None
    shared = have.isin(need)
    numbers = all(names.dtype.kind in "iu" for names in (own, wanted))
    if (_only_counts(own) or _only_counts(wanted)) and not (shared.any() or numbers):
        return None
    if not may_lack and len(absent := need.difference(have)):
        raise NameMatchError(what, "absent", absent)
    if len(repeated := need[need.duplicated()].union(have[have.duplicated() & shared]).unique()):
        raise NameMatchError(what, "repeated", repeated)
    return np.append(np.flatnonzero(shared), -1)[have[shared].get_indexer(need)]


def taken(array: MatrixLike, rows: np.ndarray | None, columns: np.ndarray | None) -> MatrixLike:
    """These rows and columns of a table or a dense or sparse matrix. `None` is all of them, as they are."""
    if rows is None and columns is None:
        return array
    if scipy.sparse.issparse(array):
        check_indices(array, "A matrix")
        array = scipy.sparse.csr_array(array)
    if rows is not None:
        array = array.iloc[rows, :] if hasattr(array, "iloc") else array[rows, :]
    if columns is not None:
        array = array.iloc[:, columns] if hasattr(array, "iloc") else array[:, columns]
    return array
