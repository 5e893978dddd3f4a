"""The features that set each component apart from the others."""

import numpy as np
import pandas as pd
import scipy.sparse

from ..data import as_source
from ..inputs import whole_number
from ..numerics import AnyArray
from ..objectives import LossTerm


def shares(values: AnyArray) -> np.ndarray:
    """Each row over its sum. A row of zeros stays so."""
    values = np.asarray(values, float)
    sums = values.sum(axis=1, keepdims=True)
    return values / np.where(sums == 0, 1, sums)


def _precisions(loss: LossTerm, features: int) -> np.ndarray:
    """One over each feature's typical uncertainty, as far as the weights of a squared error state that."""
    weight = np.ones(features)
    if loss.barrier or loss.weights is None:
        return weight
    if loss.weights.columns is not None:
        weight *= np.max(loss.weights.columns, axis=0)
    entries = None if loss.weights.entries is None else as_source(loss.weights.entries)
    if entries is not None and not scipy.sparse.issparse(entries):
        weight *= np.ma.median(np.ma.masked_equal(np.asarray(entries), 0), axis=0).filled(0)
    return np.sqrt(weight)


def top_features(H: np.ndarray, loss: LossTerm, profiles: pd.DataFrame, count: int) -> pd.DataFrame:
    """`H` is as it was fitted under this `loss`, and `profiles` is in the units of the data."""
    count = whole_number(count, "n", 1)
    own = shares(H * _precisions(loss, H.shape[1]))
    others = (own.sum(axis=0) - own) / max(own.any(axis=1).sum() - 1, 1)
    # Without the share of an average feature on both sides, noise in the rarest features would win.
    even = 1 / H.shape[1]
    scores = np.log2((own + even) / (others + even))
    order = np.argsort(np.where(own > 0, -scores, np.inf), axis=1, kind="stable")[:, :count]
    component, place = np.nonzero(np.take_along_axis(own, order, axis=1))
    feature = order[component, place]
    return pd.DataFrame(
        {
            "component": profiles.index[component],
            "rank": place + 1,
            "feature": profiles.columns.to_flat_index()[feature],
            "score": scores[component, feature],
            "share": profiles.to_numpy()[component, feature],
        }
    )
