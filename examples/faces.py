"""Learn the parts of CBCL's faces, and recognise ORL's, clean and occluded, against PCA."""

import itertools
from collections import defaultdict

import matplotlib.pyplot as plt
import numpy as np
from datasets import REAL, load
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances_argmin

import jnmf

SIDE, RANKS, SPLITS = (7, [20, 40, 80], 5) if REAL else (4, [16], 1)
REWEIGHINGS = 5

cbcl, orl = load("cbcl"), load("orl")
faces = (cbcl.X + 1) / 256
parts = {"NMF": jnmf.factorize(faces, SIDE**2).H, "PCA": PCA(SIDE**2).fit(faces).components_}
figure, axes = plt.subplots(1, 3, figsize=(14, 4.8), layout="constrained")
for axis, (name, H) in zip(axes, parts.items(), strict=False):
    H = np.asarray(H) / np.abs(H).max(axis=1, keepdims=True)
    in_use = abs(H) > 0.1  # of the component's peak
    print(f"{name} components: percent of pixels in use {100 * in_use.mean():.1f}")
    tiles = np.pad(H.reshape(-1, *cbcl.image_shape), [(0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    mosaic = np.block([list(tiles[i::SIDE]) for i in range(SIDE)])
    axis.imshow(mosaic, cmap="RdBu_r", vmin=-1, vmax=1)
    axis.set(title=f"{name} components", xticks=[], yticks=[], facecolor="gray")

height, width = (size // 2 for size in orl.image_shape)
clean = orl.X.reshape(-1, height, 2, width, 2).mean(axis=(2, 4)) / 255


def occlude(images, rng, size=width * 2 // 5):
    images = images.copy()
    for image in images:
        i, j = rng.integers([height - size + 1, width - size + 1])
        image[i : i + size, j : j + size] = 1
    return images


def by_pca(X, H, weights):
    return np.array([np.linalg.solve(H * w @ H.T, H @ (w * x)) for x, w in zip(X, weights, strict=True)])


def by_nmf(X, H, weights):
    return np.asarray(jnmf.transform(X, H, jnmf.frobenius(weights), same_rows=True))


def encode(solve, X, H, rounds=0):
    """Coefficients by least squares. Each round lowers the weight of the pixels that fit badly."""
    W = solve(X, H, np.ones_like(X))
    for _ in range(rounds):
        W = solve(X, H, np.asarray(jnmf.weights.from_errors(X - W @ H)))
    return W


scores = defaultdict(list)
for seed, rank in itertools.product(range(SPLITS), RANKS):
    rng = np.random.default_rng(seed)
    place = np.lexsort((rng.random(len(clean)), orl.labels)).argsort() % 10  # among a person's ten faces
    known, new, is_test = place < 5, place >= 5, place[place >= 5] >= 7
    gallery = clean[known].reshape(known.sum(), -1)
    probes = {"clean": clean[new], "occluded": occlude(clean[new], rng)}
    pca, nmf = PCA(rank, svd_solver="full").fit(gallery), jnmf.factorize(gallery, rank)
    models = {"PCA": (by_pca, pca.components_, pca.mean_), "NMF": (by_nmf, np.asarray(nmf.H), 0)}
    for name, (solve, H, mean) in models.items():
        references = encode(solve, gallery - mean, H)
        for rounds, (condition, images) in itertools.product([0, REWEIGHINGS], probes.items()):
            W = encode(solve, images.reshape(len(images), -1) - mean, H, rounds)
            for metric in ["euclidean", "cosine"]:
                nearest = pairwise_distances_argmin(W, references, metric=metric)
                right = orl.labels[known][nearest] == orl.labels[new]
                method = f"{name}, reweighted" if rounds else name
                scores[f"{condition}, {method}"].append([right[~is_test].mean(), right[is_test].mean()])

# In each split, the rank and the metric are chosen on the validation faces.
for name, found in sorted(scores.items()):
    validation, test = np.reshape(found, (SPLITS, -1, 2)).transpose(2, 0, 1)
    accuracy = 100 * test[range(SPLITS), validation.argmax(axis=1)]
    print(f"{name}: accuracy {accuracy.mean():.1f}, sd {accuracy.std():.1f}")
    bar = axes[2].barh(name, accuracy.mean(), color="C1" if "NMF" in name else "C0")
    axes[2].bar_label(bar, fmt="%.1f", padding=-30, color="white")
axes[2].set(title="recognition", xlabel="percent of test faces", xlim=(0, 100))
axes[2].invert_yaxis()
figure.savefig("faces.png")
