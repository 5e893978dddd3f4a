"""Text matrices other than the standard one, as tf-idf under the squared loss, against scikit-learn."""

import numpy as np

from .cases import Case, chosen, load, tfidf
from .peers import scikit_learn
from .race import race_all


def corpus(name, documents=None, classes=None):
    """So many `documents` drawn from these `classes`, with the words that two or more of them use."""
    X = load(name)
    X = X if classes is None else X[np.isin(load(name, "labels"), classes)]
    X = X[np.sort(np.random.default_rng(0).permutation(X.shape[0])[:documents])]
    return tfidf(X[:, X.getnnz(axis=0) >= 2])


TEXTS = [
    Case("20news-400", "text", 20, lambda: corpus("20news", 400)),
    Case("20news-2000", "text", 30, lambda: corpus("20news", 2000)),
    Case("20news-science", "text", 25, lambda: corpus("20news", classes=range(11, 15))),
    Case("20news-10000", "text", 25, lambda: corpus("20news", 10_000)),
    Case("20news-all", "text", 30, lambda: corpus("20news")),
    Case("classic-1000", "text", 25, lambda: corpus("classic", 1000)),
    Case("classic-3000", "text", 30, lambda: corpus("classic", 3000)),
    Case("classic-all", "text", 20, lambda: corpus("classic")),
]


def main(arguments):
    race_all(chosen({case.name: case for case in TEXTS}, arguments.cases), {"scikit-learn": scikit_learn})
