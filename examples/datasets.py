"""The experiments' data: `NAME.npz` from the folder JNMF_DATA, or without it a small stand-in."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import scipy.sparse
from sklearn.datasets import load_digits

FOLDER = os.environ.get("JNMF_DATA")
REAL = bool(FOLDER)


def load(name):
    """`X` in float32 with samples as rows, and whatever else the set has, such as `labels`."""
    if not REAL:
        print(f"JNMF_DATA is not set, so small built-in data stands in for {name}")
    data = dict(np.load(Path(FOLDER, f"{name}.npz"))) if REAL else STAND_INS[name]()
    if "X" not in data:
        parts = data["data"], data["indices"], data["indptr"]
        data["X"] = scipy.sparse.csr_array(parts, shape=tuple(data["shape"]))
    if "image_shape" in data:
        data["image_shape"] = tuple(map(int, data["image_shape"]))
    return SimpleNamespace(**data | {"X": data["X"].astype(np.float32)})


def digits(zoom=2):
    """Forty of each of scikit-learn's digits, enlarged, from 0 to 255."""
    data = load_digits()
    rows = np.concatenate([np.flatnonzero(data.target == digit)[:40] for digit in range(10)])
    images = np.kron(data.images[rows], np.ones((zoom, zoom))) * 255 / 16
    return {"X": images.reshape(400, -1), "labels": data.target[rows], "image_shape": images.shape[1:]}


def scene(seed):
    """Three smooth spectra on a common floor, with some nearly pure pixels."""
    rng, bands = np.random.default_rng(seed), np.linspace(0, 1, 100)
    spectra = 0.3 + np.exp(-(((bands - rng.normal([[0.2], [0.5], [0.8]], 0.05)) / 0.2) ** 2))
    X = rng.dirichlet([0.3] * 3, 200) @ spectra
    return {"X": np.abs(rng.normal(X, 0.01)), "true_components": spectra}


def documents():
    """Word counts of four groups, each with its own topic, over words that all groups use."""
    rng, labels = np.random.default_rng(0), np.arange(400) % 4
    topics, common = rng.dirichlet(np.full(300, 0.05), 4), rng.dirichlet(np.full(300, 0.5))
    return {
        "X": scipy.sparse.csr_array(rng.poisson(12 * topics[labels] + 18 * common)),
        "labels": labels,
        "is_test": np.arange(400) >= 300,
        "feature_names": np.array([f"word{i}" for i in range(300)]),
    }


def expression():
    """Three classes of samples, of which the first two are related."""
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [19, 8, 11])
    profiles = np.array([[1, 0.7, 0, 0], [1, 0, 0.7, 0], [0, 0, 0, 1.7]]) @ rng.gamma(1, 100, (4, 200))
    X = rng.gamma(10, profiles[labels] / 10)
    return {"X": X, "labels": labels, "label_names": np.array(["ALL-B", "ALL-T", "AML"])}


def ratings():
    """A third of the half-star ratings that 150 people with three tastes would give 120 films."""
    rng = np.random.default_rng(0)
    liking = rng.dirichlet([0.5] * 3, 150) @ rng.uniform(1, 5, (3, 120))
    stars = np.clip(np.round(2 * rng.normal(liking, 0.4)) / 2, 0.5, 5)
    return {"X": scipy.sparse.csr_array(stars * (rng.random(stars.shape) < 1 / 3))}


STAND_INS = dict.fromkeys(["cbcl", "mnist", "coil20"], digits) | {
    "orl": lambda: digits(4),
    "samson": lambda: scene(0),
    "jasper": lambda: scene(1),
    "20news": documents,
    "golub": expression,
    "movielens_small": ratings,
}
