"""MNIST with and without the error graph and its weights: reconstruction, and an SVM on the coefficients."""

import matplotlib.pyplot as plt
import numpy as np
from datasets import REAL, load
from sklearn.svm import SVC

import jnmf

RANK, LAMS = (50, [0.1, 1, 10]) if REAL else (16, [0.1])

data, rng = load("mnist"), np.random.default_rng(0)
# 6,000 images train the SVM and 2,000 choose lam. The last 2,000, from MNIST's own test set, are scored.
rows = np.r_[:8_000, 60_000:62_000] if REAL else rng.permutation(len(data.X))
train, validation, test = np.split(np.arange(len(rows)), [len(rows) * 3 // 5, len(rows) * 4 // 5])
clean, labels = data.X[rows] / 255, data.labels[rows]
corrupted = np.where(rng.random(clean.shape) < 0.2, rng.random(clean.shape) < 0.5, clean)


def candidates(X):
    """Each method's fits. A factorization sees all the images, and no labels."""
    yield "plain", [jnmf.factorize(X, RANK)]
    yield "graph", [jnmf.error_graph_nmf(X, RANK, lam=lam, mode=None) for lam in LAMS]
    yield "weights", [jnmf.error_graph_nmf(X, RANK, neighbours=None)]
    yield "both", [jnmf.error_graph_nmf(X, RANK, lam=lam) for lam in LAMS]


def measure(fit):
    """The validation accuracy, the test accuracy and the test images as they are reconstructed."""
    W, H = np.asarray(fit.W), np.asarray(fit.H)
    svm = SVC().fit(W[train], labels[train])
    return svm.score(W[validation], labels[validation]), svm.score(W[test], labels[test]), W[test] @ H


beyond = np.linalg.svd(clean[test], compute_uv=False)[RANK:]
print(f"least possible at this rank: RMSE {np.sqrt((beyond**2).sum() / clean[test].size):.3f}")

figure, axes = plt.subplots(5, 2, figsize=(12, 4.5), layout="constrained")
for column, (condition, X) in zip(axes.T, {"clean": clean, "corrupted": corrupted}.items(), strict=True):
    pictures = {"input": X[test]}
    for name, fits in candidates(X):
        results = [measure(fit) for fit in fits]
        best = np.argmax([result[0] for result in results])
        _, accuracy, pictures[name] = results[best]
        rmse = np.sqrt(np.mean((pictures[name] - clean[test]) ** 2))
        chosen = f" (chose lam={LAMS[best]})" if len(fits) > 1 else ""
        print(f"{condition}, {name}: RMSE {rmse:.3f}, accuracy {100 * accuracy:.1f}{chosen}")
    for axis, (name, images) in zip(column, pictures.items(), strict=True):
        axis.imshow(np.hstack(images[:8].reshape(8, *data.image_shape)), cmap="gray_r", vmin=0, vmax=1)
        axis.set(ylabel=name, xticks=[], yticks=[])
    column[0].set_title(condition)
figure.savefig("mnist.png")
