"""Blind separation of dependent sources with PE-NMF, over a grid of α and β that includes plain NMF."""

import matplotlib.pyplot as plt
import numpy as np
from datasets import REAL, load
from scipy.optimize import linear_sum_assignment

import jnmf

ALPHAS = [0, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2] if REAL else [0, 1e-5, 1e-3]
BETAS = [0, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1] if REAL else [0, 3e-3, 1e-1]
STARTS, MIXTURES = (3, 5) if REAL else (1, 1)


def mixture(seed):
    """Three sources under one envelope, so that they are dependent. No sample is close to pure."""
    rng = np.random.default_rng(seed)
    sources = rng.gamma(2, 1, 100) * rng.uniform(0.5, 1, (3, 100)) * (rng.random((3, 100)) < 0.6)
    X = rng.uniform(0.3, 1, (200, 3)) @ sources
    return np.abs(rng.normal(X, 0.01 * X.mean())).astype(np.float32), sources


def angle(H, sources):
    """The mean angle, in degrees, between each source and the component matched with it."""
    cosines = H @ sources.T / np.linalg.norm(sources, axis=1)  # rows of H have unit length
    angles = np.degrees(np.arccos(np.clip(cosines, 0, 1)))
    return angles[linear_sum_assignment(angles)].mean()


def recovery(X, sources):
    """The angle at each α and β. Rows are scaled to about unit length, and α is per sample."""
    result = jnmf.sweep(
        X / np.sqrt((X**2).sum(axis=1).mean()),
        len(sources),
        lambda alpha, beta: jnmf.pe_nmf(alpha * len(X), beta),
        {"alpha": ALPHAS, "beta": BETAS},
        restarts=STARTS,
        init="random",
    )
    angles = [angle(fit.H, sources) for fit in result.fits]
    return np.reshape(angles, (len(ALPHAS), len(BETAS), STARTS)).mean(axis=2)


mixtures = [recovery(*mixture(seed)) for seed in range(2 * MIXTURES)]
samson, jasper = (recovery(scene.X, scene.true_components) for scene in map(load, ["samson", "jasper"]))

# α and β are chosen on other data: more mixtures, or the other scene.
cases = {
    "synthetic": (np.mean(mixtures[:MIXTURES], axis=0), np.mean(mixtures[MIXTURES:], axis=0)),
    "samson": (jasper, samson),
    "jasper": (samson, jasper),
}
figure, axes = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
for axis, (name, (validation, test)) in zip(axes, cases.items(), strict=True):
    i, j = np.unravel_index(validation.argmin(), validation.shape)
    chosen = f"chose alpha={ALPHAS[i]:g}, beta={BETAS[j]:g}"
    print(f"{name}, degrees off: plain {test[0, 0]:.1f}, PE-NMF {test[i, j]:.1f} ({chosen})")
    axis.imshow(test, origin="lower", aspect="auto", cmap="RdBu_r", vmin=-test[0, 0], vmax=3 * test[0, 0])
    for (row, column), value in np.ndenumerate(test):
        note = {(i, j): "\nchosen", (0, 0): "\nplain"}.get((row, column), "")
        colour = "white" if value > 2.2 * test[0, 0] else "black"
        axis.text(column, row, f"{value:.1f}{note}", ha="center", va="center", color=colour)
    axis.set_xticks(range(len(BETAS)), [f"{beta:g}" for beta in BETAS])
    axis.set_yticks(range(len(ALPHAS)), [f"{alpha:g}" for alpha in ALPHAS])
    axis.set(title=f"{name}: degrees from the sources", xlabel="β", ylabel="α per sample")
figure.savefig("separation.png")
