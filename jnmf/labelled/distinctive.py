"""The features that set each component apart from the others."""

import numpy as np
import pandas as pd
from scipy.special import kl_div

from ..inputs import whole_number
from ..numerics import AnyArray


def shares(values: AnyArray) -> np.ndarray:
    """Each row over its sum. A row of zeros stays so."""
    values = np.asarray(values, float)
    sums = values.sum(axis=1, keepdims=True)
    return values / np.where(sums == 0, 1, sums)


def top_features(H: np.ndarray, profiles: pd.DataFrame, count: int) -> pd.DataFrame:
    """`H` is in the units in which the features are to be compared, and `profiles` in those of the data."""
    count = whole_number(count, "n", 1)
    own = shares(H)
    live = max(own.any(axis=1).sum(), 1)
    mean = own.sum(axis=0) / live
    enrichment = own / np.where(mean > 0, mean, 1)
    scores = np.sign(own - mean) * kl_div(own, mean)
    order = np.lexsort((-own, -scores))[:, :count]  # a lone component has only abundance to go by
    component, place = np.nonzero(np.take_along_axis(own, order, axis=1))
    feature = order[component, place]
    table = pd.DataFrame(
        {
            "component": profiles.index[component],
            "rank": 0,
            "feature": profiles.columns.to_flat_index()[feature],
            "score": scores[component, feature],
            "share": profiles.to_numpy()[component, feature],
            "enrichment": enrichment[component, feature],
        }
    )
    return table.assign(rank=table.groupby(component).cumcount() + 1)
