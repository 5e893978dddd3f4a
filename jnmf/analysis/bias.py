"""How far noise has pushed the components on average, which no resample of the rows shows.

Noise carries samples out of the cone of the components, and a fit widens the cone in proportion to the noise,
however many samples there are. Adding as much noise again makes that √2 times as large, and the effect is
extrapolated back to no noise, as in simulation-extrapolation (SIMEX).
"""

import itertools

import numpy as np

from ..data import SparseMatrix, predictions, values_of
from .warm import WarmFits

# Each draw of noise is both added and taken away, so that all but the bias cancels.
PAIRS = 3
# The largest share of a component to which the bias is extrapolated. Noise that moves a component further has
# led to another minimum, where the effect is no longer linear.
MAX_BIAS = 0.1
# Combinations of components that are smaller than this share are taken to vanish.
INDEPENDENT = 1e-3


def _noise_sizes(fits: WarmFits, x: np.ndarray) -> np.ndarray:
    """For each stored entry, its residual, enlarged by what the fit has absorbed."""
    X, (W, H) = fits.job.X, fits.pair
    y = np.where(X.by_row.stored, predictions(X.by_row, W, H.T), 0) if isinstance(X, SparseMatrix) else W @ H
    absorbed = min(float((W > 0).sum() + (H > 0).sum()) / (X.shape[0] * X.shape[1]), 0.5)
    # A cell of weight zero may hold anything.
    sizes = np.nan_to_num(np.abs(x - y), posinf=0) / (1 - absorbed) ** 0.5
    return sizes if fits.job.objective.loss.takes_negative else np.minimum(sizes, np.nan_to_num(x, posinf=0))


def bias_of_H(fits: WarmFits, steps: int, rng: np.random.Generator) -> np.ndarray:
    x, H = np.asarray(values_of(fits.job.X)), fits.pair[1]
    sizes = _noise_sizes(fits, x)
    noises = (np.copysign(sizes, rng.random(x.shape, np.float32) - 0.5) for _ in range(PAIRS))
    noisier = (x + sign * noise for noise in noises for sign in (1, -1))
    # The model may still drift, which the fit to its own data tells apart.
    Hs = fits.run(map(fits.on, itertools.chain([x], noisier)), steps).H
    bias = (np.median(Hs[1:].reshape(PAIRS, 2, *H.shape).mean(axis=1), axis=0) - Hs[0]) / (2**0.5 - 1)
    length, limit = (np.linalg.norm(F * fits.scales, axis=1, keepdims=True) for F in (bias, MAX_BIAS * H))
    return bias * np.divide(limit, length, out=np.ones_like(length), where=length > limit)


def moved(
    Ws: np.ndarray, Hs: np.ndarray, centre: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Resamples whose components lie around this `centre`, and which predict much the same as before.

    Entries that their bound holds at zero stay there.
    """
    centre = np.maximum(centre, 0)
    shift = centre - np.median(Hs, axis=0)
    turn = np.linalg.lstsq((centre * scales).T, (shift * scales).T, INDEPENDENT)[0].T
    return Ws - Ws @ turn * (Ws > 0), Hs + shift * (Hs > 0)
