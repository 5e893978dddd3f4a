"""Every feature, on shapes and data that the standard cases lack, against a peer or plain NumPy."""

import functools
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from sklearn import decomposition
from sklearn.neighbors import kneighbors_graph

import jnmf

from .cases import chosen, goal, load, loss, planted, scattered, tfidf, unit
from .peers import scikit_learn_fit
from .timing import fastest, header, once, ratio, row, time_to_reach

FITS = [
    ("tiny: breast21", lambda: load("breast21"), 2, False),
    ("tiny: breast21", lambda: load("breast21"), 4, True),
    ("wide: golub", lambda: unit(load("golub")), 3, False),
    ("wide: golub", lambda: load("golub"), 3, True),
    ("samson", lambda: unit(load("samson")), 3, False),
    ("samson", lambda: unit(load("samson")).astype(float), 3, False),
    ("coil20", lambda: unit(load("coil20")), 2, False),
    ("coil20", lambda: unit(load("coil20")).astype(float), 20, False),
    ("coil20", lambda: unit(load("coil20")), 200, False),
    ("coil20", lambda: unit(load("coil20")).astype(float), 20, True),
    ("coil20", lambda: unit(load("coil20")), 200, True),
    ("tall: synthetic", lambda: planted(300_000, 40, 12), 10, False),
    ("tall: synthetic", lambda: planted(100_000, 40, 12), 10, True),
    ("wide: synthetic", lambda: planted(60, 100_000, 25), 20, False),
    ("sparse: classic", lambda: tfidf(load("classic")), 4, False),
    ("sparse: classic", lambda: tfidf(load("classic")).astype(float), 30, False),
    ("sparse: classic", lambda: load("classic"), 10, True),
    ("sparse: movielens", lambda: load("movielens_small"), 100, False),
    ("sparse, tall: synthetic", lambda: scattered(200_000, 5000, 10), 20, False),
]


def fit_row(name, X, rank, kl):
    theirs, (W, H, _) = fastest(functools.partial(scikit_learn_fit, X, rank, 1 if kl else 2))
    reached = loss(X, W, H, kl)
    with jax.enable_x64(X.dtype == np.float64):
        fit = functools.partial(jnmf.factorize, X, rank, jnmf.kl() if kl else jnmf.frobenius())
        first, (seconds, own) = once(fit)[0], fastest(fit)
        needed, _ = time_to_reach(fit, lambda fit: fit.loss <= goal(X, reached, kl), 128)
    case = f"{name}, rank {rank}, {'KL, ' * kl}{X.dtype}"
    row(case, theirs, ratio(theirs, needed), ratio(theirs, seconds), f"{own.loss / reached - 1:+.2%}", first)


def transforms():
    for name, X, rank, beta in [
        ("coil20", unit(load("coil20")), 20, 2),
        ("coil20, KL", unit(load("coil20")), 20, 1),
        ("classic", tfidf(load("classic")), 20, 2),
        ("classic, KL", load("classic"), 10, 1),
    ]:
        ours = jnmf.NMF(rank, beta_loss=beta).fit(X)
        theirs = decomposition.NMF(rank, beta_loss=beta, solver="cd" if beta == 2 else "mu", max_iter=1).fit(
            X
        )
        theirs.components_, theirs.max_iter = ours.components_, 200
        for rows in (X, X[:1]):
            label = f"NMF.transform, {name}, {rows.shape[0]:,} rows"
            yield (
                label,
                "scikit-learn",
                *(functools.partial(model.transform, rows) for model in (theirs, ours)),
            )
        batches = [X[i : i + 256] for i in range(0, 1280, 256)]
        models = decomposition.MiniBatchNMF(rank, beta_loss=beta).partial_fit(batches[0]), ours
        calls = (
            lambda model=model, batches=batches: [model.partial_fit(b) for b in batches] for model in models
        )
        yield f"NMF.partial_fit, {name}, 5 x 256 rows", "MiniBatchNMF", *calls


def layer():
    X = unit(load("coil20"))[:256]
    fit = jnmf.factorize(X, 20)
    model, H = jnmf.nn.NMFLayer.from_fit(fit), np.asarray(fit.H)
    forward = jax.jit(lambda model: jax.vmap(model)(X))
    backward = jax.jit(jax.grad(lambda model: (forward(model) ** 2).sum()))
    peer = functools.partial(
        decomposition.non_negative_factorization, X, H=H, n_components=20, update_H=False
    )
    yield "NMFLayer, 256 examples", "scikit-learn", peer, lambda: forward(model)
    yield "its gradient", "scikit-learn, forward only", peer, lambda: backward(model)


def builders():
    X = unit(load("coil20"))
    yield "graphs.knn, coil20", "scikit-learn", lambda: kneighbors_graph(X, 5), lambda: jnmf.graphs.knn(X)
    yield "weights.variance", "NumPy", lambda: X.var(axis=0), lambda: jnmf.weights.variance(X)
    yield (
        "weights.holdout",
        "NumPy",
        lambda: np.random.default_rng(0).random(X.shape) < 0.1,
        lambda: jnmf.weights.holdout(X),
    )
    text = load("classic")
    yield "weights.tfidf, classic", "scikit-learn", lambda: tfidf(text), lambda: jnmf.weights.tfidf(text)
    fit = jnmf.factorize(X, 20)
    W, H = np.asarray(fit.W), np.asarray(fit.H)
    yield (
        "objective(X, W, H)",
        "NumPy",
        lambda: ((X - W @ H) ** 2).sum() / 2,
        lambda: jnmf.frobenius()(X, W, H),
    )


def files():
    with tempfile.TemporaryDirectory() as folder:
        X = planted(10_000, 200, 10)
        for name, values in [("counts", (10 * X).astype(int)), ("decimals", X)]:
            path = Path(folder, f"{name}.csv")
            pd.DataFrame(values).add_prefix("x").add_prefix("s", axis=0).to_csv(path)
            calls = functools.partial(pd.read_csv, path, index_col=0), functools.partial(jnmf.io.read, path)
            yield f"io.read, 2M {name} as CSV", "pandas", *calls
        model = jnmf.Model.from_data(X, 10)
        yield (
            "save",
            "NumPy, compressed",
            lambda: np.savez_compressed(Path(folder, "factors.npz"), model.fit.W, model.fit.H),
            lambda: jnmf.save(Path(folder, "model.jnmf"), model),
        )


def fits():
    header("fit", "scikit-learn s", "to its loss", "at the defaults", "jnmf's loss", "first call s")
    for name, data, rank, kl in FITS:
        fit_row(name, data(), rank, kl)


def main(arguments):
    warnings.simplefilter("ignore")
    groups = chosen({f.__name__: f for f in (fits, transforms, layer, builders, files)}, arguments.cases)
    if fits in groups:
        fits()
    if features := [group for group in groups if group is not fits]:
        header("feature", "peer", "peer ms", "jnmf ms", "ratio")
    for group in features:
        for name, peer, theirs, ours in group():
            once(ours)
            theirs, ours = fastest(theirs)[0], fastest(ours)[0]
            row(name, peer, 1e3 * theirs, 1e3 * ours, ratio(theirs, ours))
