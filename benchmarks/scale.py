"""Time and memory as the data grows. Each line is measured in a process of its own."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import jnmf

from .cases import planted, scattered
from .timing import header, once, row, step_seconds

RANK, MB = 20, 1e6


def peak():
    """Linux's own count, which unlike `getrusage` does not inherit the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def alone(job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def in_memory(rows, columns, per_row, kl):
    def data(rows, columns):
        return planted(rows, columns, RANK) if per_row is None else scattered(rows, columns, per_row)

    objective = jnmf.kl() if kl else jnmf.frobenius()
    jnmf.factorize(data(200, 2000), RANK, objective, max_steps=1).W.block_until_ready()
    runtime, X = peak(), data(rows, columns)
    jnmf.factorize(X, RANK, objective, max_steps=2).W.block_until_ready()
    used = peak()
    size = X.nbytes if per_row is None else X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    factors = 4 * RANK * (rows + columns)
    return (
        step_seconds(X, RANK, objective, 10),
        size / MB,
        used / MB,
        runtime / MB,
        (used - runtime - factors) / size,
    )


def write(path):
    planted(
        1_000_000, 1000, RANK, out=np.lib.format.open_memmap(path, "w+", np.float32, (1_000_000, 1000))
    ).flush()


def streamed(path):
    seconds, fit = once(lambda: jnmf.factorize_stream(np.load(path, mmap_mode="r"), RANK))
    return peak() / MB, seconds, f"{fit.steps}, {fit.status.name}"


def main(arguments):
    header(
        "input",
        "loss",
        "step s",
        "input MB",
        "peak MB",
        "runtime MB",
        "the rest, less the factors, in inputs",
    )
    for kl in (False, True):
        for rows, columns, per_row in [
            (50_000, 1000, None),
            (500_000, 1000, None),
            (100_000, 20_000, 50),
            (1_000_000, 20_000, 50),
            (100_000, 20_000, 500),
        ]:
            stored = "dense" if per_row is None else f"{rows * per_row / 1e6:.0f}M stored"
            step, *sizes, share = alone(in_memory, rows, columns, per_row, kl)
            row(
                f"{rows:,} x {columns:,}, {stored}",
                "KL" if kl else "Frobenius",
                step,
                *map(round, sizes),
                f"{share:.1f}x",
            )
    header("streamed file MB", "peak MB", "ratio", "seconds", "passes")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "X.npy")
        alone(write, path)
        size, (used, *rest) = path.stat().st_size / MB, alone(streamed, path)
        row(round(size), round(used), f"{size / used:.1f}x", *rest)
