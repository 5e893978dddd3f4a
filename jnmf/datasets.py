"""The data of the tutorials: real data from the folder `JNMF_DATA`, or else small built-in data.

Nothing is downloaded. If the environment variable `JNMF_DATA` is not set, each function returns built-in
data of the same form, and says so on the standard error stream.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from .channels import CHANNELS
from .inputs import Table
from .io import read

__all__ = ["Dataset", "blood_cells", "breast_cancers", "digits", "newsgroups", "samson"]

Arrays = dict[str, Any]

# The newsgroups that are used, each with the leading words of its simulated topic.
GROUPS = {
    "comp.graphics": "image pixel colour render polygon format shading texture",
    "misc.forsale": "sale offer price shipping condition boxed bargain buyer",
    "rec.motorcycles": "bike ride helmet engine throttle road rider gear",
    "rec.sport.hockey": "hockey team game goal season puck playoff coach",
    "sci.crypt": "key cipher encryption secret chip privacy code security",
    "sci.med": "doctor patient disease treatment pain diet drug clinic",
    "sci.space": "orbit launch moon rocket shuttle planet satellite mission",
    "soc.religion.christian": "church faith prayer bible gospel belief worship priest",
}
CATALOGUE = Path("files", "mutations", "COSMIC_v3.4_SBS_GRCh37.txt")


@dataclass(frozen=True, repr=False, eq=False)
class Dataset[Data]:
    """Data to factorize, with whatever is known about it.

    Attributes:
        data: The input, in the form that the function which loaded it describes.
        real: Whether it came from the folder `JNMF_DATA`. If not, it is the built-in data.
        labels: The known class of each sample, or `None`.
        reference: Known components to compare a fit with, one in each row, or `None`.
        image_shape: The height and width of a sample, if the samples are images, or `None`.

    Example:
        ```python
        example = jnmf.datasets.blood_cells()
        print(example.real, example.labels.value_counts())
        ```
    """

    data: Data
    real: bool
    labels: pd.Series | None = None
    reference: pd.DataFrame | None = None
    image_shape: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        known = [name for name in ("labels", "reference", "image_shape") if getattr(self, name) is not None]
        return f"Dataset({'real' if self.real else 'built-in'}, with {', '.join(['data', *known])})"


def newsgroups() -> Dataset[list[str]]:
    """Messages that were posted to eight discussion groups, from the 20 Newsgroups collection.

    The file holds word counts, so each text is the words of its message in alphabetical order. The built-in
    data is 400 simulated messages on eight topics.

    Returns:
        A data set whose `data` is a list of texts, and whose `labels` name the group of each.

    Example:
        ```python
        example = jnmf.datasets.newsgroups()
        print(example.labels[0], example.data[0][:60])
        ```
    """
    file = arrays("20news", lambda: simulated_documents(len(GROUPS)))
    groups = _labels(file, "newsgroup")
    kept = groups.isin(list(GROUPS)).to_numpy()
    counts, words = file["X"][kept], file["feature_names"].astype(object)
    tokens = words[counts.indices.repeat(counts.data.astype(int))]
    ends = counts.sum(axis=1).astype(int).cumsum()
    texts = [" ".join(message) for message in np.split(tokens, ends[:-1])]
    return Dataset(texts, _is_real(), groups[kept].reset_index(drop=True))


def blood_cells() -> Dataset[Table]:
    """Counts of RNA molecules in 3,774 human blood cells that were sorted by type (Zheng et al. 2017).

    The built-in data is 500 simulated cells of five types. Each type has its own program of genes, and a
    sixth program is active in all of them.

    Returns:
        A data set whose `data` is a sparse table of cells by genes, as `jnmf.io.read` would return it, and
            whose `labels` give the type of each cell.

    Example:
        ```python
        cells = jnmf.datasets.blood_cells().data
        print(cells.X.shape, cells.features[:3])
        ```
    """
    file = arrays("pbmc_facs", _simulated_cells)
    types = _labels(file, "cell type").add_prefix("cell")
    return Dataset(Table(file["X"], types.index, pd.Index(file["feature_names"])), _is_real(), types)


def breast_cancers() -> Dataset[pd.DataFrame]:
    """Counts of 96 kinds of mutation in 192 breast cancers, from the PCAWG consortium.

    The built-in data is 60 simulated tumours. They are made of the first six signatures of an invented
    catalogue of twenty, which are named `Sim1`, `Sim2` and so on.

    Returns:
        A data set whose `data` is a table of tumours by kinds of mutation, and whose `reference` is the
            catalogue of known signatures: version 3.4 of COSMIC's, for the real data.

    Example:
        ```python
        example = jnmf.datasets.breast_cancers()
        print(example.data.sum(axis=1).median(), example.reference.index[:3])
        ```
    """
    file = arrays("pcawg_breast", _simulated_tumours)
    if _is_real():
        known = read(_path(CATALOGUE)).T
        catalogue = pd.DataFrame(np.asarray(known.X), known.samples, known.features)
    else:
        catalogue = file["catalogue"]
    counts = pd.DataFrame(file["X"].astype(int), file["sample_names"], file["feature_names"])
    return Dataset(counts, _is_real(), reference=catalogue)


def samson() -> Dataset[np.ndarray]:
    """The Samson scene: an image of a shore, with 95 x 95 pixels and 156 bands of wavelength.

    The built-in data is a simulated scene of 30 x 30 pixels and 100 bands, which also has three materials.

    Returns:
        A data set whose `data` is an array of height x width x bands, and whose `reference` holds the
            spectra of the three materials (Zhu 2017).

    Example:
        ```python
        example = jnmf.datasets.samson()
        print(example.data.shape, list(example.reference.index))
        ```
    """
    file = arrays("samson", simulated_scene)
    cube = file["X"].reshape(*file["image_shape"], -1) / file["X"].max()
    names = ["soil", "trees", "water"] if _is_real() else ["material A", "material B", "material C"]
    return Dataset(cube, _is_real(), reference=pd.DataFrame(file["true_components"], names))


def digits() -> Dataset[np.ndarray]:
    """The first 3,000 handwritten digits of MNIST, with 28 x 28 pixels each.

    The built-in data is 400 of the digits that come with scikit-learn, with 8 x 8 pixels each.

    Returns:
        A data set whose `data` has a row of pixels between 0 and 1 for each image. Its `labels` are the
            digits, and its `image_shape` turns a row back into an image.

    Example:
        ```python
        example = jnmf.datasets.digits()
        image = example.data[0].reshape(example.image_shape)
        ```
    """
    file = arrays("mnist", lambda: bundled_digits(zoom=1))
    labels = pd.Series(file["labels"][:3000].astype(int), name="digit")
    return Dataset(file["X"][:3000] / 255, _is_real(), labels, image_shape=file["image_shape"])


def arrays(name: str, stand_in: Callable[[], Arrays]) -> Arrays:
    """The contents of `NAME.npz` or of its stand-in, with the matrix as `X` in float32."""
    if _is_real():
        with np.load(_path(f"{name}.npz")) as stored:
            file = dict(stored)
    else:
        logging.getLogger(__name__).warning(
            "JNMF_DATA is not set, so small built-in data stands in for the real data set %r.", name
        )
        file = stand_in()
    if "X" not in file:
        parts = file.pop("data"), file.pop("indices"), file.pop("indptr")
        file["X"] = scipy.sparse.csr_array(parts, shape=tuple(file.pop("shape")))
    if "image_shape" in file:
        file["image_shape"] = tuple(map(int, file["image_shape"]))
    return file | {"X": file["X"].astype(np.float32)}


def _is_real() -> bool:
    return bool(os.environ.get("JNMF_DATA"))


def _path(name: str | Path) -> Path:
    path = Path(os.environ["JNMF_DATA"], name)
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. Set JNMF_DATA to the folder that holds {name}, or unset it to use "
            "the built-in data."
        )
    return path


def _labels(file: Arrays, name: str) -> pd.Series:
    return pd.Series(file["label_names"][file["labels"]], name=name)


def bundled_digits(zoom: int = 2) -> Arrays:
    """Forty of each of scikit-learn's digits, enlarged, from 0 to 255."""
    from sklearn.datasets import load_digits

    data = load_digits()
    rows = np.concatenate([np.flatnonzero(data.target == digit)[:40] for digit in range(10)])
    images = np.kron(data.images[rows], np.ones((zoom, zoom))) * 255 / 16
    return {"X": images.reshape(400, -1), "labels": data.target[rows], "image_shape": images.shape[1:]}


def simulated_documents(groups: int = 4) -> Arrays:
    """Word counts of some groups, each with its own topic, over words that all groups use."""
    rng, labels = np.random.default_rng(0), np.arange(400) % groups
    topics, common = rng.dirichlet(np.full(300, 0.05), groups), rng.dirichlet(np.full(300, 0.5))
    words = np.array([f"word{i}" for i in range(300)], object)
    for k, theme in zip(range(groups), GROUPS.values(), strict=False):
        leading = np.argsort(topics.sum(axis=0) - 2 * topics[k])  # by their lead over all the other topics
        words[leading[: len(theme.split())]] = theme.split()
    return {
        "X": scipy.sparse.csr_array(rng.poisson(12 * topics[labels] + 18 * common)),
        "labels": labels,
        "label_names": np.array(list(GROUPS)[:groups]),
        "is_test": np.arange(400) >= 300,
        "feature_names": words.astype(str),
    }


def simulated_scene(seed: int = 0) -> Arrays:
    """Three smooth spectra on a common floor, in patches that are nearly pure at their centres."""
    rng, bands = np.random.default_rng(seed), np.linspace(0, 1, 100)
    spectra = 0.3 + np.exp(-(((bands - rng.normal([[0.2], [0.5], [0.8]], 0.05)) / 0.2) ** 2))
    pixels, centres = np.indices((30, 30)).reshape(2, -1).T, np.array([[5, 6], [11, 25], [25, 11]])
    nearness = np.exp(-((pixels[:, None] - centres[None]) ** 2).sum(axis=2) / 100)
    X = nearness / nearness.sum(axis=1, keepdims=True) @ spectra
    return {"X": np.abs(rng.normal(X, 0.01)), "true_components": spectra, "image_shape": (30, 30)}


def _simulated_cells() -> Arrays:
    """Each program raises thirty genes, which are named after it. Cells differ in depth."""
    rng, labels = np.random.default_rng(0), np.arange(500) % 5
    owners = np.arange(400) // 30
    programs = rng.gamma(2, 1, 400) * np.where(owners == np.arange(6)[:, None], 20, 1)
    shared = rng.beta(0.7, 2, (500, 1))
    usage = np.hstack([(1 - shared) * np.eye(5)[labels], shared])
    rates = rng.gamma(10, 60, (500, 1)) * usage @ (programs / programs.sum(axis=1, keepdims=True))
    prefixes = [*"ABCDE", "SHARED"]
    return {
        "X": scipy.sparse.csr_array(rng.poisson(rates)),
        "labels": labels,
        "label_names": np.array([f"type {letter}" for letter in "ABCDE"]),
        "feature_names": np.array([f"{prefixes[k] if k < 6 else 'GENE'}-{j}" for j, k in enumerate(owners)]),
    }


def _simulated_tumours() -> Arrays:
    """Each signature favours one or two of the six substitutions, as real ones do."""
    rng = np.random.default_rng(0)
    favoured = 0.02 + np.eye(6)[np.arange(20) % 6] + rng.dirichlet([0.2] * 6, 20) / 2
    signatures = favoured.repeat(16, axis=1) * rng.gamma(0.6, 1, (20, 96))
    signatures /= signatures.sum(axis=1, keepdims=True)
    active = (rng.random((60, 6)) < 0.4) | np.eye(6, dtype=bool)[np.arange(60) % 6]
    return {
        "X": rng.poisson(rng.gamma(3, 400, (60, 6)) * active @ signatures[:6]),
        "sample_names": np.array([f"tumour{i + 1}" for i in range(60)]),
        "feature_names": CHANNELS,
        "catalogue": pd.DataFrame(signatures, [f"Sim{k + 1}" for k in range(20)], CHANNELS),
    }
