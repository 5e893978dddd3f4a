"""The cost of a constrained step, and the race with pyMCR and TensorLy, which must be installed for it."""

import functools
import importlib.util
import logging

import jax.numpy as jnp
import numpy as np

import jnmf
from jnmf.data import as_stored

from .cases import load, unit
from .timing import fastest, header, once, ratio, row, time_to_reach

F, KL = jnmf.frobenius(), jnmf.kl()


def chromatogram(times=300, channels=400, rank=6):
    """Peaks that elute one after another, each with a spectrum of a few bands."""
    rng = np.random.default_rng(0)
    W = np.exp(-(((np.linspace(0, 1, times)[:, None] - np.linspace(0.2, 0.8, rank)) / 0.1) ** 2))
    bands = np.exp(-(((np.linspace(0, 1, channels) - rng.random((rank, 4, 1))) / 0.08) ** 2))
    X = W * rng.uniform(0.3, 1, rank) @ bands.sum(axis=1)
    return np.abs(rng.normal(X, 0.02 * X.std())).astype(np.float32)


def growth(times=500, channels=200, rank=4):
    """Products that build up at different times."""
    rng = np.random.default_rng(0)
    W = 1 / (1 + np.exp(-(np.linspace(0, 1, times)[:, None] - np.linspace(0.2, 0.8, rank)) / 0.05))
    X = W @ rng.gamma(0.5, 1, (rank, channels))
    return np.abs(rng.normal(X, 0.02 * X.std())).astype(np.float32)


def stepper(X, rank, objective, count):
    """A function that times `count` steps with their checks, on data that is already on the device."""
    rng = np.random.default_rng(0)
    start = rng.random((X.shape[0], rank), np.float32), rng.random((rank, X.shape[1]), np.float32)
    fit = functools.partial(jnmf.factorize, X, rank, objective, tol=0)
    begun = fit(init=start, max_steps=10)
    fit(init=begun, max_steps=0)
    return lambda: [once(lambda steps=steps: fit(init=begun, max_steps=steps))[0] for steps in (0, count)]


def step_ratio(slow, fast):
    """They take turns, since the speed of a shared machine drifts."""
    least = np.min([[slow(), fast()] for _ in range(3)], axis=0)
    return ratio(*(least[:, 1] - least[:, 0]))


def steps():
    # Each case has a rank, a loss, and the shapes of the images that its components may be.
    cases = {
        "jasper": (unit(load("jasper")), 4, F, {"W": (100, 100)}),
        "cbcl": (unit(load("cbcl")), 49, F, {"H": (19, 19)}),
        "pbmc_facs": (load("pbmc_facs"), 10, KL, {}),
    }
    terms = {
        "bounds": lambda on: jnmf.bounds(0, 0.5, on),
        "constraint": lambda on: jnmf.constraint(lambda A: jnp.clip(A, 0, 0.5), on),
        "monotone": jnmf.monotone,
        "unimodal": jnmf.unimodal,
        "top_k": lambda on: jnmf.top_k(3 if on == "W" else 100, on),
        "group_lasso": functools.partial(jnmf.group_lasso, 0.1),
        "total_variation": functools.partial(jnmf.total_variation, 0.1),
    }
    header("case", "factor", *terms, "over an image")
    for name, (X, rank, loss, images) in cases.items():
        timed = functools.partial(stepper, as_stored(X), rank, count=10 if loss is KL else 50)
        plain = timed(loss)
        for on in "HW":
            chosen = [term(on) for term in terms.values()]
            chosen += [jnmf.total_variation(0.1, on, images[on])] if on in images else []
            times = [step_ratio(timed(loss + term), plain) for term in chosen]
            row(name, on, *times, *([] if on in images else ["-"]))


def by_pymcr(X, H, on_W=(), on_H=()):
    from pymcr import constraints
    from pymcr.mcr import McrAR

    logging.disable(logging.INFO)  # it prints why it stops

    def chosen(terms):
        return [
            constraints.ConstraintNonneg(),
            *(getattr(constraints, name)(*given) for name, *given in terms),
        ]

    solver = McrAR(c_regr="NNLS", st_regr="NNLS", c_constraints=chosen(on_W), st_constraints=chosen(on_H))
    solver.fit(X, ST=H.copy())
    return solver.C_opt_, solver.ST_opt_


def by_tensorly(X, H, **constraints):
    from tensorly.decomposition import constrained_parafac

    _, (W, H) = constrained_parafac(X, len(H), **constraints)
    return W, H.T


def races():
    samson, jasper = unit(load("samson")), unit(load("jasper"))
    capped = [("ConstraintCompressAbove", 1.0)]
    # Peers are judged by the loss of what they return, although TensorLy lets shaped factors be negative.
    cases = [
        (
            "samson, bounds",
            samson,
            3,
            jnmf.bounds(0, 1, "W") + jnmf.bounds(0, 1, "H"),
            "pymcr",
            {"on_W": capped, "on_H": capped},
        ),
        (
            "jasper, bounds and simplex",
            jasper,
            4,
            jnmf.simplex("W") + jnmf.bounds(0, 1, "H"),
            "pymcr",
            {"on_W": [("ConstraintNorm",)], "on_H": capped},
        ),
        ("chromatogram, bounds", chromatogram(), 6, jnmf.bounds(0, 1, "W"), "pymcr", {"on_W": capped}),
        (
            "chromatogram, unimodal",
            chromatogram(),
            6,
            jnmf.unimodal("W"),
            "tensorly",
            {"unimodality": {0: True}, "non_negative": {1: True}},
        ),
        (
            "growth, monotone",
            growth(),
            4,
            jnmf.monotone("W"),
            "tensorly",
            {"monotonicity": {0: True}, "non_negative": {1: True}},
        ),
        (
            "jasper, simplex",
            jasper,
            4,
            jnmf.simplex("H"),
            "tensorly",
            {"non_negative": {0: True}, "simplex": {1: 1.0}},
        ),
    ]
    header("case", "peer", "peer s", "its loss", "jnmf steps", "sooner", "loss of jnmf's default")
    for name, X, rank, terms, peer, options in cases:
        if importlib.util.find_spec(peer) is None:
            continue
        start = np.asarray(jnmf.factorize(X, rank, init="spa", tol=0, max_steps=0).H)  # pyMCR has no start
        solve = {"pymcr": by_pymcr, "tensorly": by_tensorly}[peer]
        seconds, (W, H) = fastest(
            functools.partial(solve, X, start / start.max(axis=1, keepdims=True), **options)
        )
        loss = ((X - np.float64(W) @ H) ** 2).sum() / 2
        fit = functools.partial(jnmf.factorize, X, rank, F + terms)
        ours, count = time_to_reach(fit, lambda found, loss=loss: found.loss <= 1.001 * loss)
        row(name, peer, seconds, loss, count, ratio(seconds, ours), float(fit().loss))


def main(arguments):
    for name, part in {"steps": steps, "races": races}.items():
        if name in (arguments.cases or [name]):
            part()
