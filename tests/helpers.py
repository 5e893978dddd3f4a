"""Seeded inputs, and oracles written in NumPy from the formulas."""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import huber, kl_div

import jnmf
from jnmf import programs

SHAPE, RANK = (30, 20), 3

ENTRY = {
    "frobenius": lambda x, y: (x - y) ** 2 / 2,
    "kl": kl_div,
    "itakura_saito": lambda x, y: x / y - np.log(x / y) - 1,
    "beta": lambda x, y, b=1.5: (x**b + (b - 1) * y**b - b * x * y ** (b - 1)) / (b * (b - 1)),
    "huber": lambda x, y: huber(0.2, x - y),
    "custom": lambda x, y: np.log(np.cosh(x - y)),
}
SLOPE = {
    "frobenius": lambda x, y: y - x,
    "kl": lambda x, y: 1 - x / np.maximum(y, 1e-300),
    "itakura_saito": lambda x, y: (y - x) / y**2,
    "beta": lambda x, y: (y - x) / np.sqrt(np.maximum(y, 1e-300)),
    "huber": lambda x, y: np.clip(y - x, -0.2, 0.2),
    "custom": lambda x, y: np.tanh(y - x),
}


def log_cosh(x, y):
    return jnp.logaddexp(x - y, y - x) - jnp.log(2.0)


LOSSES = {
    "frobenius": jnmf.frobenius,
    "kl": jnmf.kl,
    "itakura_saito": jnmf.itakura_saito,
    "beta": functools.partial(jnmf.beta_divergence, 1.5),
    "huber": functools.partial(jnmf.huber, 0.2),
    "custom": functools.partial(jnmf.loss, log_cosh),
}


def planted(shape=SHAPE, rank=RANK, seed=0):
    """Sparse factors with a pure sample and a pure feature per component, so they are unique."""
    rng = np.random.default_rng(seed)
    W, H = (rng.uniform(0.3, 1, (size, rank)) * (rng.random((size, rank)) < 0.6) for size in shape)
    W[:rank], H[:rank] = np.eye(rank), np.eye(rank)
    W[W.sum(axis=1) == 0, 0], H[H.sum(axis=1) == 0, 1 % rank] = 0.5, 0.5
    return W, H.T


def noisy(shape=SHAPE, rank=RANK, seed=0, dtype=np.float32):
    """Planted data with noise. Its zeros stay zeros."""
    W, H = planted(shape, rank, seed)
    return (W @ H * np.random.default_rng(seed + 1).gamma(20, 1 / 20, shape)).astype(dtype)


def tall():
    row = np.arange(280_000)
    return scipy.sparse.csr_array((1 + row % 5, (row, row * row % 31)), dtype=np.float32)


def start(shape=SHAPE, rank=RANK, seed=2):
    rng = np.random.default_rng(seed)
    return rng.uniform(0.1, 1, (shape[0], rank)), rng.uniform(0.1, 1, (rank, shape[1]))


def ring(nodes):
    step = np.roll(np.eye(nodes), 1, axis=1)
    return scipy.sparse.csr_array(step + step.T)


def laplacian(A):
    A = A.toarray() if scipy.sparse.issparse(A) else A
    return np.diag(A.sum(axis=1)) - A


def stored(X, storage):
    """`prepare` keeps the sparse layout however full the matrix is."""
    return jnmf.prepare(scipy.sparse.csr_array(X)) if storage == "sparse" else X


def factors(fit):
    return np.asarray(fit.W, float), np.asarray(fit.H, float)


def close(expected, rel=0, abs=0):
    return pytest.approx(float(expected), rel=rel, abs=float(abs))


def distance(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def cosine(a, b):
    a, b = np.asarray(a, float).ravel(), np.asarray(b, float).ravel()
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def matched(H, truth):
    """The cosine of each true component with its partner."""
    cosines = np.array([[cosine(t, h) for h in np.asarray(H)] for t in truth])
    return cosines[linear_sum_assignment(-cosines)]


def violation(F, gradient):
    """Of the Kuhn-Tucker conditions: zero only if `gradient ≥ 0` and `F ∘ gradient = 0`."""
    return np.abs(np.minimum(F, gradient)).max()


def degrees(H, truth):
    return np.degrees(np.arccos(np.minimum(matched(H, truth), 1)))


def peaks(rank, width, features=120):
    """Spectra that overlap more, and so have a larger condition number, the wider they are."""
    centres = np.linspace(0.15, 0.85, rank)[:, None]
    return (1 / (1 + ((np.linspace(0, 1, features) - centres) / width) ** 2) ** 2).astype(np.float32)


def mixtures(seed=0, samples=150):
    """Noisy mixtures of three sources, none of them near pure, so that only a penalty picks the solution."""
    rng = np.random.default_rng(seed)
    sources = rng.gamma(2, 1, 60) * rng.uniform(0.5, 1, (3, 60)) * (rng.random((3, 60)) < 0.6)
    X = rng.uniform(0.25, 1, (samples, 3)) @ sources
    X = np.abs(rng.normal(X, 0.01 * X.mean()))
    return (X / np.sqrt((X**2).sum(axis=1).mean())).astype(np.float32), sources


@contextlib.contextmanager
def own_programs():
    """Within this, jnmf traces everything anew. Afterwards it has its earlier programs again."""
    with pytest.MonkeyPatch.context() as patch:
        for kind in (programs.program, programs.large_program):
            patch.setattr(kind, "kept", functools.cache(kind.kept.__wrapped__))
        yield
