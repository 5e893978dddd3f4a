"""Q, by which source apportionment judges a fit to measurements with uncertainties."""

import numpy as np
import pandas as pd
import scipy.sparse

from ..inputs import HostMatrix, Table

# EPA PMF takes a residual of more than this many uncertainties for an outlier.
OUTLIER = 4.0


def q_by_feature(table: Table, fitted: np.ndarray, weights: HostMatrix, parameters: int) -> pd.DataFrame:
    """Each feature's part of the three sums, for `weights` of `1/u²` and a fit with that many `parameters`.

    With `r = |X − fitted| / u`, Q(true) sums `r²`. Q(robust) widens an outlier's uncertainty by `√(r/4)`,
    so that it adds `4r`. Q(expected) is the number of measurements less that of the parameters.
    """
    X = table.X.toarray() if scipy.sparse.issparse(table.X) else np.asarray(table.X, float)
    measured = ~np.isnan(X) & (weights > 0)
    r = np.where(measured, np.abs(X - fitted) * np.sqrt(weights), 0)
    columns = {
        "feature": range(X.shape[1]) if table.features is None else table.features,
        "Q(true)": (r**2).sum(axis=0),
        "Q(robust)": (r * np.minimum(r, OUTLIER)).sum(axis=0),
        "Q(expected)": measured.sum(axis=0) * (1 - parameters / max(measured.sum(), 1)),
        "outliers": (r > OUTLIER).sum(axis=0),
    }
    return _with_ratio(pd.DataFrame(columns))


def q_in_all(by_feature: pd.DataFrame) -> pd.DataFrame:
    """The sums over the features, as a table of one row."""
    sums = by_feature[["Q(true)", "Q(robust)", "Q(expected)", "outliers"]].agg(["sum"])
    return _with_ratio(sums.round({"Q(expected)": 0}))


def _with_ratio(table: pd.DataFrame) -> pd.DataFrame:
    expected = table["Q(expected)"]
    return table.assign(**{"Q(true)/Q(expected)": table["Q(true)"] / expected.where(expected > 0)})
