"""A fit that is written into an AnnData, where scanpy's users look for it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..inputs import MatrixLike, places
from ..objectives import FROBENIUS, Objective, Term
from .model import Model

if TYPE_CHECKING:
    from anndata import AnnData


def factorize_anndata(
    adata: "AnnData",
    rank: int,
    objective: Objective | Term = FROBENIUS,
    *,
    layer: str | None = None,
    mask_var: MatrixLike = None,
    key_added: str = "nmf",
    **options: Any,
) -> Model:
    """Factorize an AnnData, and fill `obsm["X_nmf"]`, `varm["nmf_components"]` and `uns["nmf"]`.

    Args:
        layer: A layer to use in place of `X`, or `"raw"`.
        mask_var: The genes to use: a boolean array or a column of `var`, such as
            `"highly_variable"`. The others get zero in `varm`.
        key_added: Replaces `nmf` in those names.
        options: As for `Model.from_data`, such as `batch="donor"` for a column of `obs`.
    """
    model = Model.from_data(adata, rank, objective, layer=layer, mask_var=mask_var, **options)
    fit, chosen = model.fit, model.preparation.chosen
    genes = adata.raw.var_names if layer == "raw" and layer not in adata.layers else adata.var_names
    loadings = np.zeros((len(genes), rank), fit.H.dtype)
    loadings[slice(None) if chosen is None else chosen] = fit.H.T
    # `raw` may have more genes than `varm` has rows for. The model keeps them all.
    if (rows := places(genes, adata.var_names, "genes of raw", may_lack=True)) is not None:
        loadings = np.where(rows[:, None] < 0, 0, loadings[rows])
    adata.obsm[f"X_{key_added}"], adata.varm[f"{key_added}_components"] = fit.W, loadings
    adata.uns[key_added] = {
        "params": {
            "rank": rank,
            "layer": layer or "X",
            "objective": " + ".join(t.name for t in model.objective.terms),
        },
        "value": float(fit.value),
        "loss": float(fit.loss),
        "kkt": float(fit.kkt),
        "steps": int(fit.steps),
        "status": fit.status.name,
    }
    return model
