"""From the command's options to an objective. Every command that needs one gets it here."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import scipy.sparse
from jaxtyping import ScalarLike

import jnmf

from ..inputs import HostMatrix
from ..labelled import Model
from ..objectives import Objective, WithUnits
from .goodness import OUTLIER
from .inputs import Arguments, say

# For each name that an option takes: what builds it from the numbers after the colon, and how many those may
# be.
Choices = dict[str, tuple[Callable[..., Objective], Collection[int]]]


def _chosen(text: str, choices: Choices, option: str) -> Objective:
    name, _, given = text.partition(":")
    try:
        build, counts = choices[name]
        numbers = [int(part) if part.isdecimal() else float(part) for part in given.split(",") if given]
    except (KeyError, ValueError):
        counts, numbers = (), []
    if len(numbers) not in counts:
        raise ValueError(f"{option} must be {', '.join(choices)}, with numbers as in --help, not {text!r}.")
    return build(*numbers)


def _robust(weights: HostMatrix | None, limit: float) -> Objective:
    """Huber's loss from `limit` uncertainties on, for weights of `1/u²`."""
    assert weights is not None
    return jnmf.huber(limit / np.sqrt(np.where(weights > 0, weights, np.nan)), weights)


def _losses(weights: HostMatrix | None) -> Choices:
    return {
        "frobenius": (lambda: jnmf.frobenius(weights), [0]),
        "kl": (lambda: jnmf.kl(weights), [0]),
        "negative-binomial": (partial(jnmf.negative_binomial, weights=weights), [0, 1]),
        "itakura-saito": (lambda: jnmf.itakura_saito(weights), [0]),
        "huber": (partial(jnmf.huber, weights=weights), [1]),
        "beta": (partial(jnmf.beta_divergence, weights=weights), [1]),
        "robust": (lambda limit=OUTLIER: _robust(weights, limit), [0, 1]),
    }


def _terms(on: str) -> Choices:
    one_number = jnmf.top_k, jnmf.group_lasso, jnmf.l1, jnmf.l2, jnmf.log_sparsity, jnmf.overlap
    terms: Choices = {
        "bounds": (partial(jnmf.bounds, on=on), [2]),
        "increasing": (lambda: jnmf.monotone(on), [0]),
        "decreasing": (lambda: jnmf.monotone(on, increasing=False), [0]),
        "unimodal": (lambda: jnmf.unimodal(on), [0]),
        "simplex": (lambda: jnmf.simplex(on), [0]),
        "total-variation": (
            lambda strength, *shape: jnmf.total_variation(strength, on, shape or None),
            [1, 3],
        ),
        "kl-sparsity": (lambda strength, *target: jnmf.kl_sparsity(strength, on, *target), [1, 2]),
    }
    terms |= {build.__name__.replace("_", "-"): (partial(build, on=on), [1]) for build in one_number}
    return terms | ({"min-volume": (jnmf.min_volume, [0, 1])} if on == "H" else {})


def objective_builder(
    arguments: Arguments, X: HostMatrix, weights: HostMatrix | None
) -> Callable[..., Objective]:
    """A function from whichever of `alpha`, `beta` and `lam` were given to the objective."""
    if arguments.loss.partition(":")[0] == "robust" and not arguments.uncertainty:
        raise ValueError("--loss robust judges residuals by their uncertainties, so it needs --uncertainty.")
    loss = _chosen(arguments.loss, _losses(weights), "--loss")
    for on, given in [("W", arguments.on_w), ("H", arguments.on_h)]:
        loss = sum((_chosen(text, _terms(on), f"--on-{on.lower()}") for text in given), loss)
    # Under KL an l1 penalty only shrinks every coefficient alike.
    sparsity = jnmf.log_sparsity if loss.loss.of_counts else jnmf.l1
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
    if isinstance(loss, WithUnits) and loss.units and loss.units.tied_to_rows:
        if loss.of_counts or any(
            part is None or not hasattr(part.entries, "ndim") for part in (loss.units, loss.weights)
        ):
            raise ValueError(
                "The model's loss has a parameter for each of its own samples. Transform with it in Python."
            )
        limits = np.asarray(loss.as_given()["delta"].entries) * np.sqrt(
            own := np.asarray(loss.weights.entries)
        )
        if not np.allclose(limits[own > 0], limit := limits.max(), rtol=1e-3):
            raise ValueError(
                "The model has a threshold for each of its own cells. Transform with it in Python."
            )
        return objective.with_loss(_robust(weights, limit).loss)
    return objective if weights is None else objective.with_weights(jnmf.frobenius(weights).loss.weights)
