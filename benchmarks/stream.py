"""Streaming against a batch fit and against scikit-learn's MiniBatchNMF."""

import functools
import warnings

import numpy as np
from sklearn.decomposition import MiniBatchNMF

import jnmf

from .cases import goal, load, loss, tfidf, unit
from .timing import fastest, header, once, ratio, row

# The default block would hold nearly all of 20news.
BLOCK_ROWS = 4096
CASES = [
    ("mnist", lambda: unit(load("mnist")), 50, False),
    ("mnist-kl", lambda: unit(load("mnist")), 20, True),
    ("20news", lambda: tfidf(load("20news")), 20, False),
    ("20news-kl", lambda: load("20news"), 20, True),
]
EFFORTS = [
    (0, 0),
    (2, 0),
    (5, 0),
    (10, 0),
    (20, 0),
    (5, 1),
    (10, 1),
    (20, 1),
    (20, 2),
    (None, 2),
    (None, 20),
]


def compare(name, X, rank, kl):
    objective = jnmf.kl() if kl else jnmf.frobenius()
    stream = functools.partial(jnmf.factorize_stream, X, rank, objective, block_rows=BLOCK_ROWS)
    batch = float(jnmf.factorize(X, rank, objective).loss)
    model = MiniBatchNMF(rank, beta_loss=1 if kl else 2, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        theirs, W = fastest(lambda: model.fit_transform(X))
    reached, needed, effort = loss(X, W, model.components_, kl), np.inf, "-"
    for steps, passes in EFFORTS:
        call = functools.partial(stream, tol=0, start_steps=steps, max_passes=passes)
        if call().loss <= goal(X, reached, kl):
            needed, effort = fastest(call)[0], f"{steps}, {passes}"
            break
    stream(max_passes=1)
    seconds, fit = once(stream)
    gaps = (f"{value / batch - 1:+.2%}" for value in (fit.loss, reached))
    row(name, seconds, fit.steps, next(gaps), theirs, next(gaps), needed, effort, ratio(theirs, needed))


def main(arguments):
    header(
        "case",
        "default s",
        "passes",
        "loss against batch",
        "MiniBatchNMF s",
        "its loss against batch",
        "jnmf s to its loss",
        "start_steps, max_passes",
        "ratio",
    )
    for name, data, rank, kl in CASES:
        compare(name, data(), rank, kl)
