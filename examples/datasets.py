"""The experiments' data: `NAME.npz` from the folder JNMF_DATA, or without it a small stand-in."""

import os
from types import SimpleNamespace

import numpy as np
import scipy.sparse

from jnmf.datasets import arrays, bundled_digits, simulated_documents, simulated_scene

REAL = bool(os.environ.get("JNMF_DATA"))


def load(name):
    """`X` in float32 with samples as rows, and whatever else the set has, such as `labels`."""
    return SimpleNamespace(**arrays(name, STAND_INS[name]))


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


STAND_INS = dict.fromkeys(["cbcl", "mnist", "coil20"], bundled_digits) | {
    "orl": lambda: bundled_digits(4),
    "samson": lambda: simulated_scene(0),
    "jasper": lambda: simulated_scene(1),
    "20news": simulated_documents,
    "golub": expression,
    "movielens_small": ratings,
}
