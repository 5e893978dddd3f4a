"""Explaining each sample by a few known components."""

import numpy as np
import pandas as pd

from ..data import as_matrix
from ..fit import CHECKS, Fit, Status
from ..inputs import MatrixLike, scalar
from ..labelled import MAX_ABSENT, Model, prepare_input
from ..objectives import Objective, Term, kl
from ..subsets import fit_subsets
from .references import in_common

KL = kl()
# Twice this is a chi-squared of 12, which an absent component reaches by chance once in 4,000 samples. Among
# a hundred candidates, a sample then seldom gets a false one.
SPARSITY = 6.0


def refit(
    X: MatrixLike,
    reference: MatrixLike,
    objective: Objective | Term = KL,
    *,
    sparsity: float = SPARSITY,
    layer: str | None = None,
    max_absent: float = MAX_ABSENT,
    allow_negative: bool = False,
) -> Model:
    """Explain each sample by few of the known components, with exact zeros for the others.

    The model has the reference as its `H`, names included, and a row of `quality` for each sample.

    Args:
        X: Samples x features, in any form that `Model.from_data` takes. NaN is missing.
        reference: The known components x features: a table, an array or a `Model`. If it and `X` both name
            their features, those are matched, and the table may be either way round.
        objective: `kl()` for counts or `frobenius()` for measurements, with any weights.
        sparsity: The log-likelihood that a component must add for a sample to use it, judged against that
            sample's noise. More gives fewer components, and 0 keeps all that help.
        layer: Of an AnnData: a layer to use in place of `X`, or `"raw"`.
        max_absent: Features of the reference that `X` lacks are left out, with an `AbsentFeaturesWarning`.
            If they are more than this share, that is a `NameMatchError`.
        allow_negative: Accept negative entries in `X`, as noisy measurements have.
    """
    sparsity = float(scalar(sparsity, "sparsity"))
    table, objective, layer, _ = prepare_input(X, objective, layer)
    table = table._replace(X=as_matrix(table.X, "X"))
    objective = objective.named(table.names)
    known, table = in_common(reference, table, max_absent)
    found = fit_subsets(
        table, known.to_numpy(), objective, sparsity, same_rows=True, allow_negative=allow_negative
    )
    W, dtype = found.W, found.W.dtype
    loss, kkt = np.array(found.loss.sum(), dtype), np.array(found.kkt.max(), dtype)
    ending = np.array(0, np.int32), np.array(Status.CONVERGED, np.int32), np.full(len(CHECKS), loss)
    fit = Fit(W, known.to_numpy(dtype), loss, loss, kkt, *ending, None)  # type: ignore[arg-type]
    columns = {name: getattr(found, name) for name in ("cosine", "unexplained", "loss", "dispersion")}
    quality = pd.DataFrame({"total": found.total, "components": (W > 0).sum(axis=1)} | columns, table.samples)
    names, features = (None if isinstance(axis, pd.RangeIndex) else axis for axis in known.axes)
    return Model(fit, objective, table.samples, features, layer, names, quality, sparsity=sparsity)
