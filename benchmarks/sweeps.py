"""Whole jobs against a scikit-learn loop on all cores. Compilation is included."""

import itertools

import jax
import numpy as np
import scipy.sparse
from joblib import Parallel, delayed

import jnmf

from .cases import chosen, goal, load, loss, unit
from .peers import scikit_learn_fit
from .timing import fewest_steps, header, once, ratio, row


def variable_genes():
    X = load("pbmc_facs")
    variance = np.asarray(X.multiply(X).mean(axis=0) - np.square(X.mean(axis=0))).ravel()
    top = np.argsort(-variance)[:2000]
    return (X[:, top] @ scipy.sparse.diags(variance[top] ** -0.5)).astype(np.float32).tocsr().sorted_indices()


def cold(call):
    jax.clear_caches()
    return once(call)


def compare(name, theirs, value, ours, loop, slack=lambda value: 1.001 * value):
    """`theirs` is a list of calls, and `ours(**options)` and `loop()` return lists of fits."""
    with Parallel(n_jobs=-1) as pool:
        pool(delayed(scikit_learn_fit)(np.ones((2, 2)), 1) for _ in range(8))  # starts the workers
        seconds, results = once(lambda: pool(theirs))
    reached = np.median([value(i, W, H) for i, (W, H, _) in enumerate(results)])
    equal = slack(reached)

    def median(fits):
        return np.median([fit.value for fit in fits])

    default, fits = cold(ours)
    looped, _ = cold(loop)
    steps = fewest_steps(lambda steps: median(ours(tol=0, max_steps=steps)) <= equal, 256)
    needed = np.inf if steps is None else cold(lambda: ours(tol=0, max_steps=steps))[0]
    row(
        name,
        seconds,
        needed,
        steps,
        ratio(seconds, needed),
        default,
        ratio(seconds, default),
        f"{median(fits) / reached - 1:+.2%}",
        looped,
    )


def penalty_grid(name, X, rank, shape):
    """A grid of this `shape`, of strengths on `W` and on `H`."""
    grid = {on: np.geomspace(1e-6, 1e-3, count) for on, count in zip(["on_W", "on_H"], shape, strict=True)}
    points = list(itertools.product(*grid.values()))

    def make(on_W, on_H):  # scikit-learn's elastic net, at l1_ratio=0.5
        w, h = on_W * X.shape[1] / 2, on_H * X.shape[0] / 2
        return jnmf.frobenius() + jnmf.l1(w, "W") + jnmf.l2(w, "W") + jnmf.l1(h, "H") + jnmf.l2(h, "H")

    compare(
        f"{len(points)} penalties, {name}, rank {rank}",
        [delayed(scikit_learn_fit)(X, rank, alpha_W=w, alpha_H=h, l1_ratio=0.5) for w, h in points],
        lambda i, W, H: make(*points[i])(X, W, H),
        lambda **options: jnmf.sweep(X, rank, make, grid, **options).fits,
        lambda: [jnmf.factorize(X, rank, make(*point)) for point in points],
    )


def signatures():
    X = load("pcawg_breast")
    draws = np.random.default_rng(0).poisson(X, (1000, *X.shape)).astype(np.float32)
    compare(
        "1,000 resampled KL fits, pcawg_breast, rank 8",
        [
            delayed(scikit_learn_fit)(draw, 8, 1, init="random", random_state=i)
            for i, draw in enumerate(draws)
        ],
        lambda i, W, H: loss(draws[i], W, H, kl=True),
        lambda **options: jnmf.consensus(X, 8, jnmf.kl(), restarts=1000, resample="counts", **options).runs,
        lambda: [jnmf.factorize(draw, 8, jnmf.kl(), init="random", key=i) for i, draw in enumerate(draws)],
    )


def programs():
    X, runs = variable_genes(), list(itertools.product(range(5, 14), range(20)))
    compare(
        "ranks 5-13 x 20 starts, pbmc_facs",
        [delayed(scikit_learn_fit)(X, rank, init="random", random_state=i) for rank, i in runs],
        lambda i, W, H: loss(X, W, H, kl=False),
        lambda **options: jnmf.sweep(X, range(5, 14), restarts=20, init="random", **options).fits,
        lambda: [jnmf.factorize(X, rank, init="random", key=i) for rank, i in runs],
        lambda value: goal(X, value, kl=False),
    )


JOBS = {
    "resamples": signatures,
    "grid-24": lambda: penalty_grid("jasper", unit(load("jasper")), 12, (6, 4)),
    "grid-64": lambda: penalty_grid("mnist", unit(load("mnist")[:10_000]), 20, (8, 8)),
    "ranks": programs,
}


def main(arguments):
    jobs = chosen(JOBS, arguments.cases)
    header(
        "job",
        "scikit-learn s",
        "jnmf s to its median loss",
        "steps",
        "ratio",
        "jnmf default s",
        "ratio",
        "its median loss",
        "a jnmf loop s",
    )
    for job in jobs:
        job()
