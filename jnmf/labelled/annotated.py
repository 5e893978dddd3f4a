"""A fit that is written into an AnnData, where scanpy's users look for it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..inputs import MatrixLike, anndata_source, places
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
    """Factorize an AnnData, and store the result in it, where scanpy's functions can find it.

    The coefficients go into `adata.obsm["X_nmf"]`. The components go into `adata.varm["nmf_components"]`, as
    genes x rank. The parameters and how the fit ended go into `adata.uns["nmf"]`.

    Args:
        adata: The AnnData, cells x genes. It is changed in place.
        rank: The number of components.
        objective: What to minimise, as for `factorize`.
        layer: The name of a layer to use in place of `adata.X`, or `"raw"`.
        mask_var: Which genes to use, as a boolean array or the name of a column of `var`, such as
            `"highly_variable"`. The other genes get zeros in `varm`.
        key_added: The word to use in place of `nmf` in those three names.
        **options: Further arguments for `Model.from_data`, such as `batch="donor"` for a column of `obs`.

    Returns:
        The `Model`.

    Example:
        ```python
        import anndata

        adata = anndata.AnnData(table)
        model = jnmf.factorize_anndata(adata, 3)
        print(adata.obsm["X_nmf"].shape)
        ```
    """
    model = Model.from_data(adata, rank, objective, layer=layer, mask_var=mask_var, **options)
    fit, chosen = model.fit, model.preparation.chosen
    genes = anndata_source(adata, layer).var_names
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
