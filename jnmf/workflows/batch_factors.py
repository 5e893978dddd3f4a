"""Estimating the factors `B` of `X ≈ (W H) ∘ B[batch]`, for a given `W` and `H`.

The best factor is a batch's observed sum over its predicted one. But a component can stand in for a batch
effect at next to no cost, and the best factors let it: in time the batches drift apart again. So a sample is
first predicted as the mean of its kind over all the batches, where its kind is its leading component. The
factors move from those towards the best ones only so far as that explains a good share of what the fit
leaves.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..data import VANISHES
from ..numerics import Factor, Gram, divide, dot
from ..objectives import H_SIDE, W_SIDE, Pair, Problem
from ..programs import program

# Which samples are in each batch, and each batch's factor for each feature.
Members = Float[Array, "batches samples"]
BatchFactors = Float[Array | np.ndarray, "batches features"]

# A sample's amounts are raised to this power to give its kind, which so passes smoothly from one to another.
SHARPNESS = 16
# The factors go halfway to the best ones if those lower the loss by this share.
DECISIVE = 0.05
# Even on exact data, this share of a batch's weight is on its factors being one.
LEAST_PRIOR = 1e-5
# Rounds of rescaling the factors, in turn for each feature and for each batch.
BALANCING_ROUNDS = 10


def _kinds(pair: Pair) -> tuple[Factor, Factor]:
    """The share of each sample that is of each kind, and that times the sample's total."""
    amounts = pair[0] * pair[1].sum(axis=1, keepdims=True)
    shares = divide(amounts, amounts.max(axis=0, keepdims=True)) ** SHARPNESS
    shares = divide(shares, shares.sum(axis=0, keepdims=True))
    return shares, shares * amounts.sum(axis=0, keepdims=True)


def _means_of_kinds(pair: Pair) -> Gram:
    """Each kind's coefficients, for a sample whose total is one."""
    shares, totals = _kinds(pair)
    return divide(dot("ln,kn->lk", shares, pair[0]), totals.sum(axis=1, keepdims=True))


@program
def improved(
    problem: Problem, pair: Pair, members: Members, factors: BatchFactors, trained: Pair | None
) -> BatchFactors:
    """`problem` is that of `X` over the present `factors`. New batches are held against a `trained` pair."""
    (W, H), loss = pair, problem.loss.given(problem.loss.best_dispersion(problem.X, pair))
    power, misfit = 2 if loss.squared else 1, jnp.maximum(problem.X.reduce(W, H, loss.entries)[0].sum(), 0)
    noise = divide(2 * misfit, problem.X.observed().row_weights().sum())

    def by_prediction(x: Array, y: Array) -> Array:
        return y * loss.derivative(0 * x, y)

    def by_data(x: Array, y: Array) -> Array:
        return by_prediction(x, y) - y * loss.derivative(x, y)

    def ratio(W: Factor) -> tuple[BatchFactors, BatchFactors]:
        """Observed over predicted, as the loss weighs them; and the loss's curvature in its logarithm."""
        sums = loss.sum_of(by_prediction, members), loss.sum_of(by_data, members)._replace(degree=VANISHES)
        predicted, observed = (jnp.maximum(a, 0) / factors**power for a in problem.X.T.reduce(H, W, *sums))
        # As under a prior that the factor is about one. That keeps it positive, and near one where little is
        # known.
        more = jnp.maximum(noise, LEAST_PRIOR * predicted.mean(axis=0, keepdims=True))
        return divide(factors * observed + more, predicted + more, 1), predicted * factors**power

    by_kinds, _ = ratio(dot("lk,ln->kn", _means_of_kinds(trained or pair), _kinds(pair)[1]))
    best, curvature = ratio(W)
    gain = (curvature * jnp.log(best / by_kinds) ** 2).sum() / 2
    trust = divide(gain, gain + DECISIVE * misfit)
    return _balanced(by_kinds * (best / by_kinds) ** trust, problem, pair, members)


def _balanced(factors: BatchFactors, problem: Problem, pair: Pair, members: Members) -> BatchFactors:
    """So that they change no batch's total, which is for `W` to fit, nor any feature's, which is for `H`.

    Fixed entries and a simplex on `W` keep a factor from fitting those totals, which then stay with the
    batches.
    """
    expected = dot("bk,km->bm", dot("bn,kn->bk", members, pair[0]), pair[1])
    for side in [H_SIDE, W_SIDE] * BALANCING_ROUNDS:
        fixed, simplex, *_ = problem.feasible[side]
        rigid = (side == W_SIDE and simplex is not None) or (fixed is not None and fixed.values.any())
        total, scaled = (a.sum(axis=1 - side, keepdims=True) for a in (expected, expected * factors))
        factors *= jnp.where(rigid, 1, divide(total, scaled, 1))
    return factors


@program
def first_factors(problem: Problem, members: Members, trained: Pair | None) -> BatchFactors:
    """They take all that tells the batches' means apart, as components that once saw it would keep it."""
    X = problem.X.observed()
    if trained is None:
        H = divide(X.T.row_sums(jnp.abs), X.T.row_weights())[None]
    else:
        H = dot("k,km->m", trained[0].mean(axis=1), trained[1])[None]
    pair = divide(X.row_sums(jnp.abs)[None], X.project_weights(H)), H
    return improved(problem, pair, members, jnp.ones((len(members), H.shape[1]), H.dtype), trained and pair)
