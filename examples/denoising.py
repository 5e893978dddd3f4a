"""Restore damaged faces with robust weights and the error graph, and show the map of errors."""

import matplotlib.pyplot as plt
import numpy as np
from datasets import REAL, load
from scipy.ndimage import median_filter

import jnmf

RANK, LAMS = (40, [0.03, 0.1, 0.3, 1, 3]) if REAL else (16, [0.1])

orl, rng = load("orl"), np.random.default_rng(0)
height, width = (size // 2 for size in orl.image_shape)
clean = orl.X.reshape(-1, height, 2, width, 2).mean(axis=(2, 4)) / 255
validation = orl.labels % 4 == 0  # a quarter of the people choose lam, and the others are scored

peppered = np.where(rng.random(clean.shape) < 0.2, rng.random(clean.shape) < 0.5, clean)
blocked, size = clean.copy(), round(width / 4)
for image in blocked:
    i, j = rng.integers([height - size + 1, width - size + 1])
    image[i : i + size, j : j + size] = 1


def psnr(images, rows):
    return -10 * np.log10(np.mean((images - clean)[rows] ** 2))


def restored(fit):
    return np.asarray(fit.W @ fit.H).reshape(clean.shape)


def with_best_lam(X, **options):
    fits = [jnmf.error_graph_nmf(X, RANK, lam=lam, **options) for lam in LAMS]
    return max(fits, key=lambda fit: psnr(restored(fit), validation))


damage = {"salt and pepper": peppered, "block": blocked, "none": clean}
figure, axes = plt.subplots(3, 6, figsize=(11, 6.8), layout="constrained")
shown = np.flatnonzero(~validation)[0]
for row, (name, images) in zip(axes, damage.items(), strict=True):
    X = images.reshape(len(images), -1)
    both = with_best_lam(X)
    results = {
        "plain": restored(jnmf.factorize(X, RANK)),
        "graph": restored(with_best_lam(X, mode=None)),
        "weights": restored(jnmf.error_graph_nmf(X, RANK, neighbours=None)),
        "both": restored(both),
        "median filter": median_filter(images, (1, 3, 3)),
    }
    scores = [f"{method} {psnr(found, ~validation):.1f}" for method, found in results.items()]
    print(f"{name}, dB: {', '.join(scores)}")

    for axis, picture in zip(row, [clean, images, results["plain"], results["both"]], strict=False):
        axis.imshow(picture[shown], cmap="gray", vmin=0, vmax=1)
    errors = row[4].imshow((images - results["both"])[shown], cmap="RdBu_r", vmin=-1, vmax=1)
    weights = row[5].imshow(both.weights[shown].reshape(height, width), vmin=0, vmax=1)
    row[0].set_ylabel(f"damage: {name}")

titles = ["clean", "input", "plain NMF", "error_graph_nmf", "its error map", "its weights"]
for axis, title in zip(axes[0], titles, strict=True):
    axis.set_title(title)
plt.setp(axes, xticks=[], yticks=[])
figure.colorbar(errors, ax=axes[:, 4], location="bottom", label="input − fit", pad=0.02)
figure.colorbar(weights, ax=axes[:, 5], location="bottom", label="weight", pad=0.02)
figure.savefig("denoising.png")
