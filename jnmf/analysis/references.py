"""Known components: reading them for some data, and finding the one that a learnt component resembles."""

import warnings

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.optimize import linear_sum_assignment

from ..channels import respelled
from ..inputs import AbsentFeaturesWarning, MatrixLike, NameMatchError, Table, as_real, non_negative, places
from ..labelled import MAX_ABSENT, Model, host_matrix
from ..numerics import AnyArray


def _as_frame(components: MatrixLike, name: str) -> pd.DataFrame:
    if isinstance(components, Model):
        return components.profiles()
    table = Table.of(components)
    X = as_real(host_matrix(table).toarray() if scipy.sparse.issparse(table.X) else table.X, name)
    if X.ndim != 2 or 0 in X.shape:
        raise ValueError(f"{name} must be components x features, but has shape {X.shape}.")
    return table.labelling(np.array(X))


def oriented(reference: MatrixLike, features: pd.Index | None) -> pd.DataFrame:
    """Components x features, spelled like these `features`. Their names tell which way round it is."""

    def shared(frame: pd.DataFrame) -> int:
        if features is None or isinstance(frame.columns, pd.RangeIndex):
            return 0
        return len(set(map(str, frame.columns)) & set(map(str, features)))

    given = _as_frame(reference, "reference")
    ways = (frame.set_axis(respelled(frame.columns, features), axis=1) for frame in (given, given.T))
    return max(ways, key=shared)


def _check_width(known: pd.DataFrame, count: int) -> None:
    if known.shape[1] != count:
        raise ValueError(
            f"The reference must be components x features, with {count} features, but has shape "
            f"{known.shape}. With names for the features on both sides, they would be matched by name."
        )


def read_reference(reference: MatrixLike, data: Table) -> pd.DataFrame:
    """The known components over exactly the features of `data`, in their order. NaN stays as it is."""
    known = oriented(reference, data.features)
    if (columns := places(known.columns, data.features, "features of the reference")) is not None:
        known = known.iloc[:, columns]
    _check_width(known, np.shape(data.X)[1])
    return known if data.features is None else known.set_axis(data.features, axis=1)


def in_common(reference: MatrixLike, data: Table, max_absent: float) -> tuple[pd.DataFrame, Table]:
    """The known components and the data, both over the features that they share, in the data's order."""
    if not 0 <= max_absent < 1:
        raise ValueError(f"max_absent must be a share from 0 to below 1, not {max_absent!r}.")
    known = oriented(reference, data.features)
    non_negative(known, "reference")
    if (found := places(data.features, known.columns, "features", may_lack=True)) is not None:
        if len(absent := known.columns[found < 0]) > max_absent * len(found):
            advice = f"That is more than max_absent={max_absent:g} of the reference's {len(found)}."
            raise NameMatchError("features of the reference", "absent", absent, advice)
        if len(absent):
            note = f"{len(absent)} of the reference's {len(found)} features are absent, and are left out"
            warnings.warn(AbsentFeaturesWarning(absent, note), stacklevel=3)
        assert data.features is not None
        data = data.aligned(data.features[np.sort(found[found >= 0])])
    return read_reference(known, data), data


def cosines(A: AnyArray, B: AnyArray) -> np.ndarray:
    """Between each row of `A` and each row of `B`. It is zero where either is."""
    A, B = np.asarray(A, float), np.asarray(B, float)
    lengths = np.outer(np.linalg.norm(A, axis=1), np.linalg.norm(B, axis=1))
    return np.minimum(A @ B.T / np.where(lengths > 0, lengths, 1), 1)


def match(
    H: MatrixLike, reference: MatrixLike, *, unique: bool = False, max_absent: float = MAX_ABSENT
) -> pd.DataFrame:
    """Find the known component that each learnt component most resembles, by cosine similarity.

    Args:
        H: The learnt components, as a `Model`, or as a table or an array of rank x features.
        reference: The known components, as for `refit`. The two are compared over the features that both
            have.
        unique: Whether to use each known component at most once. The pairing whose cosines have the largest
            sum is then chosen.
        max_absent: The largest share of the reference's features that `H` may lack, a quarter by default.

    Returns:
        A DataFrame with a row for each learnt component, and the columns `component`, `match` and `cosine`. A
        component that resembles none, or for which none is left, has NaN as its match and a cosine of zero.

    Example:
        ```python
        catalogue = model.profiles().iloc[::-1].set_axis(["A", "B", "C"])
        print(jnmf.match(model, catalogue))
        ```
    """
    own = _as_frame(H, "H")
    non_negative(own, "H")
    known, table = in_common(reference, Table(own.to_numpy(), own.index, own.columns), max_absent)
    similar = cosines(table.X, known.to_numpy())
    rows, best = np.arange(len(own)), similar.argmax(axis=1)
    if unique:
        rows, best = linear_sum_assignment(similar, maximize=True)
    pairs = pd.DataFrame({"match": list(known.index[best]), "cosine": similar[rows, best]}, rows)
    pairs = pairs[pairs.cosine > 0].astype({"match": object}).reindex(range(len(own))).fillna({"cosine": 0.0})
    return pairs.assign(component=list(own.index))[["component", "match", "cosine"]]
