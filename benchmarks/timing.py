"""Timing, and printing what was timed."""

import functools
import time

import jax
import numpy as np

import jnmf
from jnmf.data import as_stored

# Short calls are repeated for about this long, and the fastest counts.
REPEAT_SECONDS, MAX_REPEATS = 1.5, 10


def once(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def fastest(call):
    """The least time, and the result. A slow call runs once, so compile it first."""
    seconds, result = once(call)
    for _ in range(min(int(REPEAT_SECONDS / seconds), MAX_REPEATS)):
        seconds = min(seconds, once(call)[0])
    return seconds, result


def fewest_steps(reaches, limit):
    """The least count up to `limit` for which `reaches(count)` holds, by doubling and bisection."""
    low, high = 0, 8
    while not reaches(min(high, limit)):
        if high >= limit:
            return None
        low, high = high, 2 * high
    high = min(high, limit)
    while high - low > max(1, high // 50):
        middle = (low + high) // 2
        low, high = (low, middle) if reaches(middle) else (middle, high)
    return high


class Run(dict):
    """The result of `fit(tol=0, max_steps=steps)` by `steps`. Each goes on from the nearest one before it."""

    def __init__(self, fit):
        self.fit = functools.partial(fit, tol=0)

    def __missing__(self, steps):
        done = max((count for count in self if count < steps), default=0)
        self[steps] = self.fit(max_steps=steps - done, **({"init": self[done]} if done else {}))
        return self[steps]

    def time_to(self, reaches, limit):
        """The time and steps of one whole call, with the fewest steps for which `reaches(steps)` holds."""
        steps = fewest_steps(reaches, limit)
        return (np.inf if steps is None else fastest(lambda: self.fit(max_steps=steps))[0]), steps


def time_to_reach(fit, reaches, limit=2_000):
    """The time and steps of the call `fit(tol=0, max_steps=...)` that first satisfies `reaches`."""
    run = Run(fit)
    return run.time_to(lambda steps: reaches(run[steps]), limit)


def geometric_mean(ratios):
    return np.prod(ratios) ** (1 / len(ratios))


def ratio(slow, fast):
    return "not reached" if np.isinf(fast) else f"{slow / fast:.1f}x"


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print(
        "| " + " | ".join(f"{c:.3g}" if isinstance(c, float | np.floating) else str(c) for c in cells) + " |",
        flush=True,
    )


def step_seconds(X, rank, objective, steps=20):
    """A step on data that is already on the device, with its share of the convergence checks."""
    X = as_stored(X)
    rng = np.random.default_rng(0)
    start = rng.random((X.shape[0], rank), np.float32), rng.random((rank, X.shape[1]), np.float32)

    def fit(count):
        return jnmf.factorize(X, rank, objective, init=start, tol=0, max_steps=count)

    fit(0).W.block_until_ready()
    return (fastest(lambda: fit(steps))[0] - fastest(lambda: fit(0))[0]) / steps


def product_rate(side):
    """Operations per second in a square float32 matrix product."""
    A = jax.random.uniform(jax.random.key(0), (side, side))
    product = jax.jit(lambda A: jax.numpy.dot(A, A, precision="highest"))
    product(A).block_until_ready()
    return 2 * side**3 / fastest(lambda: product(A))[0]
