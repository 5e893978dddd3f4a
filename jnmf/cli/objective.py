"""From the command's options to an objective. Every command that needs one gets it here."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse
from jaxtyping import ScalarLike

import jnmf

from ..inputs import HostMatrix
from ..labelled import Model
from ..objectives import KullbackLeibler, Objective
from .inputs import Arguments, say

LOSSES = {"frobenius": jnmf.frobenius, "kl": jnmf.kl, "itakura-saito": jnmf.itakura_saito}
PARAMETRIC = {"huber": jnmf.huber, "beta": jnmf.beta_divergence}


def objective_builder(
    arguments: Arguments, X: HostMatrix, weights: HostMatrix | None
) -> Callable[..., Objective]:
    """A function from whichever of `alpha`, `beta` and `lam` were given to the objective."""
    name, _, number = arguments.loss.partition(":")
    if name in LOSSES and not number:
        loss = LOSSES[name](weights)
    elif name in PARAMETRIC and re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", number):
        loss = PARAMETRIC[name](float(number), weights)
    else:
        raise ValueError(
            f"--loss must be frobenius, kl, itakura-saito, huber:DELTA or beta:BETA, not {arguments.loss!r}."
        )
    # Under KL an l1 penalty only shrinks every coefficient alike.
    sparsity = jnmf.log_sparsity if isinstance(loss.loss, KullbackLeibler) else jnmf.l1
    penalties = {"alpha": partial(jnmf.overlap, on="H"), "beta": partial(sparsity, on="W")}
    if arguments.lam is not None:
        if not scipy.sparse.issparse(X):  # for the search alone, a gap is the feature's mean
            X = np.where(np.isnan(X), np.ma.masked_invalid(X).mean(axis=0).filled(0), X)
        penalties["lam"] = partial(jnmf.graph, jnmf.prepare(jnmf.graphs.knn(X, arguments.neighbours)), on="W")

    def build(**strengths: ScalarLike) -> Objective:
        return sum((term(strengths[name]) for name, term in penalties.items() if name in strengths), loss)

    return build


def for_new_samples(model: Model, weights: HostMatrix | None) -> Objective:
    """A model's objective, with these samples' weights in place of what belongs to its own samples."""
    loss = model.objective.loss
    if loss.tied_to_rows and weights is None:
        raise ValueError("The model was fitted with weights. Give these samples' --weights or --uncertainty.")
    terms = tuple(term for term in model.objective.terms if term is loss or not term.tied_to_rows)
    if len(terms) < len(model.objective.terms):
        say("Penalties over the training samples, such as their graph, are left out.")
    objective = Objective(terms)
    return objective if weights is None else objective.with_weights(jnmf.frobenius(weights).loss.weights)
