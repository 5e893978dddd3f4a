"""Weighted, penalised and Itakura-Saito fits, to the loss of the usual way of fitting them."""

import contextlib
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jnmf

from .cases import FOLDER, load, unit
from .peers import scikit_learn_fit
from .timing import fastest, header, ratio, row, time_to_reach

# The formulas have no stopping rule of their own.
STEPS = 500


def random_start(X, rank):
    rng, size = np.random.default_rng(0), np.sqrt(X.mean() / rank) * 2
    return [(size * rng.random(shape)).astype(np.float32) for shape in [(len(X), rank), (rank, X.shape[1])]]


def compare(name, peer, seconds, X, rank, objective, W, H, **options):
    reached = objective(X, W, H)
    needed, steps = time_to_reach(
        functools.partial(jnmf.factorize, X, rank, objective, **options),
        lambda fit: fit.value <= 1.001 * reached,
    )
    row(name, peer, seconds, needed, steps, ratio(seconds, needed))


def weighted(name, X, weights, rank, **settings):
    from wNMFx import wNMF

    full, dense = (a.toarray() if hasattr(a, "toarray") else a for a in (X, weights))

    def peer():
        with contextlib.redirect_stdout(None):
            return wNMF(n_components=rank, random_state=0, verbose=0, **settings).fit(
                X=full.copy(), W=dense.copy()
            )

    peer()
    seconds, model = fastest(peer)
    compare(
        name,
        "wnmfx, 1,000 steps" if settings else "wnmfx",
        seconds,
        X,
        rank,
        jnmf.frobenius(weights),
        model.V.T,
        model.U.T,
    )


def air_quality():
    for site, suffix, separator in [
        ("Baltimore", "_{}.txt", "\t"),
        ("BatonRouge", "-{}.csv", ","),
        ("StLouis", "-{}.csv", ","),
    ]:
        paths = (
            Path(FOLDER, "files", "epa_pmf", f"Dataset-{site}{suffix.format(kind)}")
            for kind in ("con", "unc")
        )
        X, u = (pd.read_csv(path, sep=separator, index_col=0).dropna().to_numpy(np.float32) for path in paths)
        yield site, np.maximum(X, 0), jnmf.weights.uncertainty(u)


def pe_nmf(X, rank, alpha, beta):
    W, H = random_start(X, rank)
    M = 1 - np.eye(rank, dtype=np.float32)
    for _ in range(STEPS):
        W *= (X @ H.T) / (W @ (H @ H.T) + beta)
        H *= (W.T @ X) / ((W.T @ W + alpha * M) @ H + 1e-12)
    return W, H


def graph_nmf(X, rank, A, lam):
    W, H = random_start(X, rank)
    degree = A.sum(axis=1)[:, None]
    for _ in range(STEPS):
        W *= (X @ H.T + lam * (A @ W)) / (W @ (H @ H.T) + lam * degree * W)
        H *= (W.T @ X) / ((W.T @ W) @ H + 1e-12)
    return W, H


def main(arguments):
    header("case", "peer", "peer s", "jnmf s to its objective", "steps", "ratio")
    faces, ratings = unit(load("cbcl")), load("movielens_small")
    weighted(
        "cbcl, 30% hidden, rank 49", faces, np.float32(np.random.default_rng(0).random(faces.shape) > 0.3), 49
    )
    weighted("movielens, observed, rank 10", ratings, ratings.sign(), 10)
    for site, X, weights in air_quality():
        weighted(f"{site} air quality, rank 6", X, weights, 6)
        weighted(f"{site} air quality, rank 6", X, weights, 6, tol=1e-30)

    seconds, pair = fastest(lambda: pe_nmf(faces, 49, 0.1, 0.1))
    compare(
        "PE-NMF, cbcl, rank 49", "NumPy", seconds, faces, 49, jnmf.pe_nmf(0.1, 0.1), *pair, normalize=None
    )
    objects = load("coil20")
    objects /= np.linalg.norm(objects, axis=1, keepdims=True)
    A = jnmf.graphs.knn(objects, 5).astype(np.float32)
    seconds, pair = fastest(lambda: graph_nmf(objects, 20, A, 100))
    objective = jnmf.frobenius() + jnmf.graph(A, 100, on="W")
    compare("graph NMF, coil20, rank 20", "NumPy", seconds, objects, 20, objective, *pair, normalize=None)
    for name, X, rank in [("piano_mary", load("piano_mary"), 4), ("jasper", unit(load("jasper") + 1), 4)]:
        seconds, (W, H, _) = fastest(functools.partial(scikit_learn_fit, X, rank, 0))
        compare(
            f"Itakura-Saito, {name}, rank {rank}",
            "scikit-learn",
            seconds,
            X,
            rank,
            jnmf.itakura_saito(),
            W,
            H,
        )

    header("penalty on cbcl, rank 20", "built-in s", "as a function s", "time", "objective")
    for name, built_in, plain in [
        ("l1", jnmf.l1(0.1, "W"), jnmf.penalty(jnp.sum, 0.1, "W")),
        ("l2", jnmf.l2(0.1, "W"), jnmf.penalty(lambda W: (W**2).sum(), 0.05, "W")),
        (
            "overlap",
            jnmf.overlap(10, "H"),
            jnmf.penalty(lambda H: (H.sum(0) ** 2).sum() - (H**2).sum(), 5, "H"),
        ),
    ]:
        calls = [
            functools.partial(jnmf.factorize, faces, 20, jnmf.frobenius() + term)
            for term in (built_in, plain)
        ]
        jax.block_until_ready([call() for call in calls])
        (fast, a), (slow, b) = map(fastest, calls)
        row(name, fast, slow, ratio(slow, fast), f"{b.value / a.value - 1:+.2%}")
