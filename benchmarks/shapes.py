"""Many shapes in one process, and how soon Ctrl-C stops a fit."""

import itertools
import signal
import time

import numpy as np
import psutil

import jnmf

from .cases import planted, scattered
from .timing import header, row


def loop(name, shapes):
    X, process = planted(*np.max(shapes, axis=0), 5), psutil.Process()
    start, peak = time.perf_counter(), 0
    for rows, columns in shapes:
        jnmf.factorize(X[:rows, :columns], 5).W.block_until_ready()
        peak = max(peak, process.memory_info().rss)
    row(name, time.perf_counter() - start, peak / 1e9)


def delay(fit):
    """The longest wait for Ctrl-C to take effect, over three moments, once all is compiled."""
    fit(max_steps=1).W.block_until_ready()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    waits = []
    for moment in (0.3, 1.1, 2.3):
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, moment)
        try:
            fit(max_steps=10**9)
        except KeyboardInterrupt:
            waits.append(time.perf_counter() - start - moment)
    return max(waits)


def main(arguments):
    header("loop", "s in all", "peak GB")
    loop("220 row counts from 50 to 750", [(rows, 40) for rows in np.linspace(50, 750, 220).astype(int)])
    loop(
        "2,000 shapes from 50 x 10 to 743 x 105",
        list(itertools.product(range(50, 750, 7), range(10, 110, 5))),
    )
    header("fit", "s until Ctrl-C stops it")
    for name, X, rank, objective in [
        ("100 x 40, rank 5", planted(100, 40, 5), 5, jnmf.frobenius()),
        ("50,000 x 2,000, rank 50, KL", planted(50_000, 2_000, 50), 50, jnmf.kl()),
        ("sparse 500,000 x 20,000, rank 20", scattered(500_000, 20_000, 20), 20, jnmf.frobenius()),
    ]:
        row(
            name, delay(lambda X=X, rank=rank, o=objective, **more: jnmf.factorize(X, rank, o, tol=0, **more))
        )
