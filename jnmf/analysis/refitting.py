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
    """Explain each sample by a few known components, with coefficients of exactly zero for the others.

    Use it with a catalogue, such as known mutational signatures or the spectra of pure substances. A stepwise
    search chooses the components for each sample separately.

    The model that it returns has a table `quality`, with a row for each sample. Its columns are computed over
    the sample's observed entries:

    - `total`: the sum of the data.
    - `components`: how many components the sample uses.
    - `cosine`: the cosine between the data and the prediction.
    - `unexplained`: the sum of the absolute residuals, as a share of that of the data.
    - `loss`: the sample's part of the loss.
    - `dispersion`: twice that loss for each degree of freedom. For counts, 1 means Poisson noise, and much
      more suggests a component that the reference lacks.

    Args:
        X: The data, samples x features, in any form that `Model.from_data` takes. NaN marks a missing entry.
        reference: The known components x features, as a table, an array or a `Model`. If it and `X` both name
            their features, they are matched by name, and the table may be either way round.
        objective: `kl()` for counts, which is the default, or `frobenius()` for measurements. It may have
            weights, but no penalty or constraint.
        sparsity: How much a component must raise a sample's log-likelihood to be used in it, after allowing
            for that sample's noise. The default is 6. A higher value gives fewer components, and 0 keeps all
            that help.
        layer: For an AnnData, the name of a layer to use in place of its `X`, or `"raw"`.
        max_absent: The largest share of the reference's features that `X` may lack, a quarter by default.
            They are left out, with an `AbsentFeaturesWarning`. More raise a `NameMatchError`.
        allow_negative: Whether to accept negative entries in `X`, which noisy measurements can have.

    Returns:
        A `Model` whose `H` is the reference, with its names.

    Example:
        ```python
        catalogue = model.profiles().set_axis(["A", "B", "C"])
        explained = jnmf.refit(table, catalogue)
        print(explained.amounts().head())
        print(explained.quality.head())
        ```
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
