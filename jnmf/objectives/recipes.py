"""Terms by their public names and arguments, which is how files and checkpoints know them."""

import dataclasses
import inspect
from collections.abc import Callable

from jaxtyping import PyTree

from .constraints import (
    Bounds,
    FeatureLasso,
    GroupLasso,
    ImageVariation,
    Monotone,
    TopComponents,
    TopK,
    TotalVariation,
    Unimodal,
    bounds,
    group_lasso,
    monotone,
    top_k,
    total_variation,
    unimodal,
)
from .custom import CustomLoss, CustomPenalty, loss, penalty
from .losses import (
    BetaDivergence,
    Frobenius,
    Huber,
    ItakuraSaito,
    KullbackLeibler,
    beta_divergence,
    frobenius,
    huber,
    itakura_saito,
    kl,
)
from .overdispersion import NegativeBinomial, negative_binomial
from .penalties import (
    L1,
    L2,
    Graph,
    KLSparsity,
    LogSparsity,
    Overlap,
    graph,
    kl_sparsity,
    l1,
    l2,
    log_sparsity,
    overlap,
    simplex,
)
from .proximal import CustomConstraint, CustomProx, constraint, prox
from .terms import Objective, Simplex, Term
from .volume import MinVolume, min_volume

BUILDERS: dict[type, Callable[..., Objective]] = {
    Frobenius: frobenius,
    KullbackLeibler: kl,
    ItakuraSaito: itakura_saito,
    BetaDivergence: beta_divergence,
    Huber: huber,
    NegativeBinomial: negative_binomial,
    CustomLoss: loss,
    L1: l1,
    L2: l2,
    LogSparsity: log_sparsity,
    Overlap: overlap,
    KLSparsity: kl_sparsity,
    Graph: graph,
    MinVolume: min_volume,
    CustomPenalty: penalty,
    Simplex: simplex,
    Bounds: bounds,
    Monotone: monotone,
    Unimodal: unimodal,
    TopK: top_k,
    TopComponents: top_k,
    TotalVariation: total_variation,
    ImageVariation: total_variation,
    GroupLasso: group_lasso,
    FeatureLasso: group_lasso,
    CustomConstraint: constraint,
    CustomProx: prox,
}


def recipe(term: Term) -> tuple[str, dict[str, PyTree]]:
    """The function that builds `term`, with its arguments; or the name of a user's class, with its fields."""
    build = BUILDERS.get(type(term))
    names = (
        inspect.signature(build).parameters if build else [field.name for field in dataclasses.fields(term)]
    )
    return (build or type(term)).__name__, {name: getattr(term, name) for name in names} | term.as_given()
