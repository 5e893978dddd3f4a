"""The data that the benchmarks run on: the standard cases from JNMF_DATA, or built-in data."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import kl_div

FOLDER = os.environ.get("JNMF_DATA")


def load(name, field="X"):
    file = np.load(Path(FOLDER) / f"{name}.npz")
    if field in file:
        return file[field].astype(np.float32) if field == "X" else file[field]
    parts = (
        file["data"].astype(np.float32),
        file["indices"].astype(np.int32),
        file["indptr"].astype(np.int32),
    )
    return scipy.sparse.csr_matrix(parts, shape=tuple(file["shape"]))


def unit(X):
    return X / X.max()


def tfidf(X):
    from sklearn.feature_extraction.text import TfidfTransformer

    return TfidfTransformer().fit_transform(X).astype(np.float32)


def digits():
    from sklearn.datasets import load_digits

    return load_digits().data.astype(np.float32)


def topics():
    """Word counts drawn from a topic model."""
    rng = np.random.default_rng(0)
    means = rng.dirichlet(np.full(10, 0.2), 2000) @ rng.dirichlet(np.full(3000, 0.05), 10)
    return scipy.sparse.csr_matrix(rng.poisson(80 * means).astype(np.float32))


class Case(NamedTuple):
    name: str
    group: str
    rank: int
    data: Callable

    @property
    def kl(self):
        return self.group == "KL"


DENSE, SPARSE = "dense Frobenius", "sparse Frobenius"
STANDARD = [
    Case("cbcl", DENSE, 49, lambda: unit(load("cbcl"))),
    Case("orl", DENSE, 25, lambda: unit(load("orl"))),
    Case("jasper", DENSE, 4, lambda: unit(load("jasper"))),
    Case("mnist", DENSE, 50, lambda: unit(load("mnist")[:20_000])),
    Case("20news", SPARSE, 20, lambda: tfidf(load("20news"))),
    Case("pbmc_facs", SPARSE, 20, lambda: load("pbmc_facs").log1p()),
    Case("mnist-kl", "KL", 20, lambda: unit(load("mnist")[:10_000])),
    Case("20news-kl", "KL", 20, lambda: load("20news")),
    Case("pbmc_facs-kl", "KL", 10, lambda: load("pbmc_facs")),
    Case("pcawg_breast-kl", "KL", 8, lambda: load("pcawg_breast")),
]
BUILT_IN = [
    Case("digits", DENSE, 16, lambda: unit(digits())),
    Case("topics", SPARSE, 10, lambda: tfidf(topics())),
    Case("topics-kl", "KL", 10, topics),
]
CASES = {case.name: case for case in (STANDARD if FOLDER else BUILT_IN)}


def chosen(choices, names):
    """The values of the `choices` with these `names`, or all if there are none."""
    if unknown := set(names or ()) - set(choices):
        raise SystemExit(f"This suite has no {', '.join(sorted(unknown))}. It has {', '.join(choices)}.")
    return [choices[name] for name in names or choices]


def loss(X, W, H, kl):
    """The yardstick for every library: float64, in NumPy."""
    W, H = np.asarray(W, float), np.asarray(H, float)
    if not scipy.sparse.issparse(X):
        return kl_div(X, np.maximum(W @ H, 1e-15)).sum() if kl else ((X - W @ H) ** 2).sum() / 2
    X = X.astype(float)
    if not kl:
        return ((X.data**2).sum() - 2 * (W * (X @ H.T)).sum() + ((W.T @ W) * (H @ H.T)).sum()) / 2
    X = X.tocoo()
    y = np.maximum(sum(w[X.row] * h[X.col] for w, h in zip(W.T, H, strict=True)), 1e-15)
    return (kl_div(X.data, y) - y).sum() + W.sum(axis=0) @ H.sum(axis=1)


def goal(X, reached, kl):
    """A loss that counts as equal: within 0.1% of it or, for Frobenius, of the explained part."""
    if kl:
        return 1.001 * reached
    values = X.data if scipy.sparse.issparse(X) else X
    return reached + 0.001 * min(reached, (values.astype(float) ** 2).sum() / 2 - reached)


def planted(rows, columns, rank, seed=0, out=None):
    """Sparse factors times noise, made a few rows at a time so that nothing else takes memory."""
    rng = np.random.default_rng(seed)
    H = rng.random((rank, columns), np.float32) ** 4
    X = np.empty((rows, columns), np.float32) if out is None else out
    for start in range(0, rows, 1000):
        block = X[start : start + 1000]
        block[:] = (
            rng.random((len(block), rank), np.float32) ** 4 @ H * (0.5 + rng.random(block.shape, np.float32))
        )
    return X


def scattered(rows, columns, per_row, seed=0):
    """CSR with one entry in each of `per_row` bands of columns. Ten groups of rows favour different ones."""
    rng, band = np.random.default_rng(seed), columns // per_row
    indices, data = np.empty((rows, per_row), np.int32), np.empty((rows, per_row), np.float32)
    for start in range(0, rows, 1000):
        shape = indices[start : start + 1000].shape
        places = (band * (rng.random(shape) ** 3 + rng.integers(10, size=(shape[0], 1)) / 10)).astype(
            int
        ) % band
        indices[start : start + 1000] = band * np.arange(per_row) + places
        data[start : start + 1000] = 1 + rng.poisson(1, shape)
    indptr = per_row * np.arange(rows + 1, dtype=np.int32)
    return scipy.sparse.csr_matrix((data.ravel(), indices.ravel(), indptr), (rows, columns))
