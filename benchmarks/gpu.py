"""One GPU: steps against the card's own limits, PyTorch peers, sparse input with its transfer, and sweeps."""

import functools
import importlib.util

import jax
import numpy as np

import jnmf

from . import peers
from .cases import goal, loss, planted, scattered
from .timing import fastest, header, once, product_rate, ratio, row, step_seconds, time_to_reach

# Without a GPU every side is divided by this, which shows only that the command runs.
SHRINK = 1 if jax.default_backend() == "gpu" else 50


def sizes(*sides):
    return [max(side // SHRINK, 2) for side in sides]


def copy_rate(X):
    """Bytes per second, with reads and writes both counted."""
    copy = jax.jit(lambda X: X + 1)
    copy(X).block_until_ready()
    return 2 * X.nbytes / fastest(lambda: copy(X))[0]


def steps():
    (n, m), rank = sizes(200_000, 10_000), 32
    X = jax.random.uniform(jax.random.key(0), (n, m))
    bandwidth, rate = copy_rate(X), product_rate(*sizes(8192))
    print(
        f"{jax.devices()[0].device_kind}: {bandwidth / 1e12:.2f} TB/s, {rate / 1e12:.1f} TFLOP/s in float32"
    )
    header("step", "ms", "memory floor ms", "arithmetic floor ms", "of the larger")
    # Each half of a step reads X once, for one product with it or, under KL, two.
    for name, objective, products in [("Frobenius", jnmf.frobenius(), 2), ("KL", jnmf.kl(), 4)]:
        seconds, floors = (
            step_seconds(X, rank, objective),
            (2 * X.nbytes / bandwidth, 2 * products * X.size * rank / rate),
        )
        row(
            f"{n:,} x {m:,}, rank {rank}, {name}",
            1e3 * seconds,
            *(1e3 * f for f in floors),
            f"{seconds / max(floors):.2f}x",
        )
    S = jnmf.prepare(scattered(*sizes(200_000, 20_000, 100)))
    for name, objective in [("Frobenius", jnmf.frobenius()), ("KL", jnmf.kl())]:
        row(
            f"{S.shape[0]:,} x {S.shape[1]:,}, 0.5% stored, rank 20, {name}",
            1e3 * step_seconds(S, 20, objective),
            *"---",
        )


def race():
    header("case", "peer", "peer s", "jnmf s to its loss", "steps", "ratio")
    for shape, rank, kl in [(sizes(50_000, 2000), 32, False), (sizes(20_000, 2000), 20, True)]:
        X = planted(*shape, 2 * rank)
        fit = functools.partial(jnmf.factorize, X, rank, jnmf.kl() if kl else jnmf.frobenius())
        for name, module, peer in peers.ON_PYTORCH:
            if not importlib.util.find_spec(module):
                continue
            peer(X[:200, :100].copy(), 2, kl, gpu=SHRINK == 1)  # its first call loads kernels
            seconds, W, H = peer(X, rank, kl, gpu=SHRINK == 1)
            equal = goal(X, loss(X, W, H, kl), kl)
            needed, count = time_to_reach(fit, lambda fit, equal=equal: fit.loss <= equal, 512)
            case = f"{shape[0]:,} x {shape[1]:,}, rank {rank}, {'KL' if kl else 'Frobenius'}"
            row(
                case,
                name,
                seconds,
                needed,
                count,
                "its result is NaN" if np.isnan(equal) else ratio(seconds, needed),
            )


def jobs():
    header("job, from the host's memory", "first call s", "again s")
    S, X, grid = scattered(*sizes(5000, 40_000, 6600)), planted(*sizes(10_000, 800), 20), np.linspace(0, 1, 8)
    options = {"tol": 0, "max_steps": 50}
    for name, call in [
        (
            f"{S.shape[0]:,} x {S.shape[1]:,}, {S.nnz:,} stored, rank 20, 20 steps",
            lambda: jnmf.factorize(S, 20, tol=0, max_steps=20),
        ),
        (
            f"64 penalties on {len(X):,} x {X.shape[1]}, rank 20, 50 steps: sweep",
            lambda: jnmf.sweep(X, 20, jnmf.pe_nmf, {"alpha": grid, "beta": grid}, **options).fits,
        ),
        (
            "the same as a loop",
            lambda: [jnmf.factorize(X, 20, jnmf.pe_nmf(a, b), **options) for a in grid for b in grid],
        ),
    ]:
        row(name, once(call)[0], fastest(call)[0])


def main(arguments):
    steps()
    jobs()
    race()
