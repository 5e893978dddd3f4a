"""Whether a default fit is settled: how far its objective falls in 3,000 further steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jnmf

from .cases import digits, load, tfidf, unit
from .models import air_quality
from .timing import header, once, row

FURTHER_STEPS = 3_000
F, KL = jnmf.frobenius(), jnmf.kl()


def log_volume(H):
    return jnp.linalg.slogdet(H @ H.T + 0.1 * jnp.eye(len(H)))[1]


def volume(strength):
    return jnmf.penalty(log_volume, strength, on="H")


def with_gaps(X, rank, share, loss=jnmf.frobenius):
    return X, rank, loss((np.random.default_rng(0).random(X.shape) >= share).astype(np.float32))


def scaled(X, rows=(), columns=(), factor=1e3):
    X = X.copy()
    X[list(rows)] *= factor
    X[:, list(columns)] *= factor
    return X


def equal_sums(X):
    sums = X.sum(axis=1, keepdims=True)
    return X * (sums.mean() / sums)


def fits():
    """Each case's name, data, rank and objective."""
    samson, jasper, faces = load("samson") / 1402, load("jasper") / 5000, unit(load("cbcl"))
    mutations, simplex = load("pcawg_breast"), jnmf.simplex("W")
    yield "digits", digits(), 16, F
    yield "cbcl", faces, 20, F
    yield "coil20", unit(load("coil20")), 20, F
    yield "golub", load("golub"), 5, F
    yield "samson", samson, 3, F
    yield "jasper", jasper, 4, F
    yield "classic, tf-idf", tfidf(load("classic")), 10, F
    for site, X, weights in air_quality():
        yield f"{site}, weighted", X, 6, jnmf.frobenius(weights)
        yield f"{site}, unweighted", X, 6, F
    yield "jasper, 50% missing", *with_gaps(jasper[::4], 6, 0.5)
    yield "digits, 20% missing", *with_gaps(digits(), 12, 0.2)
    yield "pcawg_breast, KL, 10% missing", *with_gaps(mutations, 6, 0.1, jnmf.kl)
    yield "samson, simplex", samson, 3, F + simplex
    yield "jasper, simplex", jasper[::2], 4, F + simplex
    yield "samson, simplex and volume", equal_sums(samson), 3, F + simplex + volume(0.1)
    yield "samson, volume", samson, 3, F + volume(3.0)
    yield "jasper, PE-NMF", jasper, 4, jnmf.pe_nmf(1.0, 0.01)
    yield "cbcl, l1", faces, 20, F + jnmf.l1(0.1, "W")
    yield "digits, l2 on both", digits(), 12, F + jnmf.l2(5.0, "W") + jnmf.l2(5.0, "H")
    yield "pcawg_breast, KL", mutations, 8, KL
    yield "breast21, KL", load("breast21"), 4, KL
    yield "digits, KL", digits(), 10, KL
    yield "classic, KL", load("classic"), 6, KL
    yield "piano_mary, Itakura-Saito", load("piano_mary"), 4, jnmf.itakura_saito()
    yield "digits, one column x 1,000", scaled(digits(), columns=[20]), 8, F
    yield "cbcl, one column x 100", scaled(faces, columns=[100], factor=100), 10, F
    yield "golub, one row x 1,000", scaled(load("golub"), rows=[3]), 4, F


def objective_in_float64(X, fit, objective):

    with jax.enable_x64(True):
        return float(objective(X.astype(float), np.asarray(fit.W, float), np.asarray(fit.H, float)))


def main(arguments):
    header("fit", "rank", "status", "steps", "seconds", "further fall, of the loss")
    falls = []
    for name, X, rank, objective in fits():
        call = functools.partial(jnmf.factorize, X, rank, objective)
        call()
        seconds, fit = once(call)
        further = call(init=fit, tol=0, max_steps=FURTHER_STEPS)
        before, after = (objective_in_float64(X, each, objective) for each in (fit, further))
        falls.append(max(before - after, 0) / float(fit.loss))
        row(name, rank, fit.status.name, int(fit.steps), seconds, f"{falls[-1]:.3%}")
    small, large = np.sum(np.less(falls, 0.001)), np.sum(np.greater(falls, 0.005))
    print(f"\nOf {len(falls)} fits, {small} fall by under 0.1%, and {large} by over 0.5%.")
