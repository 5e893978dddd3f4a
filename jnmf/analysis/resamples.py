"""The bootstrap: what is drawn anew, and how the fits to it become resamples of `W` and `H`."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy.sparse
from tqdm import tqdm

from ..data import index_of, require_memory
from ..fit import Job
from ..inputs import KeyLike, MatrixLike, Table, places, read_key, taken, whole_number
from ..labelled import Model, host_matrix, shares
from ..objectives import H_SIDE, W_SIDE, KullbackLeibler, Shapes, nearest_allowed
from ..subsets import resample_subsets
from ..workflows import resampling
from .bias import bias_of_H, moved
from .intervals import Bootstrap
from .noise import error_roots
from .warm import PILOTS, WarmFits

FEWEST_BLOCKS = 5
# A row of less weight would lose its coefficients to rounding.
LEAST_WEIGHT = 1e-3


def bootstrap(
    X: MatrixLike,
    model: Model,
    repeats: int = 100,
    *,
    resample: str = "rows",
    block: int | MatrixLike = None,
    key: KeyLike = None,
    progress: bool | None = None,
    **options: Any,
) -> Bootstrap:
    """Fit a model again to resamples of its data, to get confidence intervals for its factors.

    Each fit starts from the model, and keeps fixed whatever the model kept fixed. For a model from `refit`,
    `H` stays as it is and each sample's components are chosen again. A model with batches cannot be
    resampled.

    Args:
        X: The data that the model was fitted to, as it was given then.
        model: The `Model`.
        repeats: The number of resamples.
        resample: How the data is resampled. `"rows"` gives the samples random weights, and estimates the
            noise in each sample's coefficients from its residuals. `"counts"`, which needs the loss `kl` and
            whole numbers, redraws each entry from a Poisson distribution with that mean.
        block: For `resample="rows"` with samples that are not independent. A number makes that many
            consecutive samples share a weight, as suits a time series. A label for each sample, such as its
            patient, makes samples with the same label share one. There must be at least five blocks.
        key: A JAX random key or an integer seed. With `None`, every call draws the same resamples.
        progress: Whether to show a progress bar. By default it is shown only on a terminal.
        **options: The further arguments of `factorize` that the model was fitted with, such as
            `allow_negative`.

    Returns:
        A `Bootstrap`, whose `interval` method gives the intervals.

    Example:
        ```python
        resamples = jnmf.bootstrap(table, model, repeats=20)
        low, high = resamples.interval("proportions")
        ```
    """
    if not isinstance(model, Model):
        raise ValueError(f"model must be a jnmf.Model, as Model.from_data and refit give, not {model!r}.")
    if model.batch is not None:
        raise ValueError(
            "bootstrap cannot take a model with batches, as it does not learn their factors again."
        )
    repeats, key = whole_number(repeats, "repeats", 2), read_key(key)
    table = _own_samples(model.prepared(X), model)
    _check_resample(resample, block, table, model)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())
    W, H = np.asarray(model.fit.W), np.asarray(model.fit.H)
    require_memory(3.0 * repeats * (W.nbytes + H.nbytes), f"Keeping the factors of {repeats:,} resamples")
    hidden = None if progress is None else not progress

    if model.sparsity is not None:
        poisson = resample == "counts"
        rows = resample_subsets(
            table, (W, H), model.objective, model.sparsity, repeats, poisson, rng, **options
        )
        Ws = np.stack(list(tqdm(rows, total=len(W), unit="sample", disable=hidden)), axis=1, dtype=W.dtype)
        return Bootstrap(model, Ws, np.broadcast_to(H, (repeats, *H.shape)), np.ones((repeats, len(H)), bool))

    fits = WarmFits.of(table, model, resample == "rows", options)
    if not fits.has_loss(float(model.fit.loss)):
        warnings.warn(
            "The model's loss on X is not the one that it was fitted to, so the intervals are not its own. "
            "Pass the same data as for the fit.",
            RuntimeWarning,
            stacklevel=2,
        )
    if resample == "rows":
        draw_weights = _row_weights(block, model, rng)
        weights = np.array([draw_weights() for _ in range(repeats)], fits.job.X.dtype)
        jobs: Iterator[Job] = map(fits.weighted, weights)
    else:
        redraw = resampling("counts", model.objective, key)
        assert redraw is not None
        jobs = (replace(fits.job, X=redraw(number, fits.job.X, None)[0]) for number in range(repeats))
    with tqdm(total=repeats, unit="fit", disable=hidden) as progress_bar:
        steps = fits.enough_steps(pilots := list(itertools.islice(jobs, PILOTS)))
        done = fits.run(itertools.chain(pilots, jobs), steps, progress_bar.update)
    Ws, Hs = fits.unweighted(done, weights) if resample == "rows" else done.W, done.H
    # Only every other resample is corrected for the bias, since its estimate is rough. An interval then spans
    # both centres, and the tail that it loses on one side it gains on the other.
    Ws[::2], Hs[::2] = moved(Ws[::2], Hs[::2], H - bias_of_H(fits, steps, rng), fits.scales)
    if resample == "rows":
        roots = error_roots(fits.job.X, fits.job.objective.loss, *fits.pair).astype(Ws.dtype)
        Ws += (roots @ rng.standard_normal((*W.shape, repeats), Ws.dtype)).transpose(2, 0, 1)
    return Bootstrap(model, _allowed(Ws, W_SIDE, model), _allowed(Hs, H_SIDE, model), done.matched)


def _own_samples(table: Table, model: Model) -> Table:
    """In the model's order, and as numbers on the host."""
    X = taken(host_matrix(table), places(table.samples, model.samples, "samples"), None)
    if X.shape[0] != len(model.fit.W):
        raise ValueError(
            f"The model has {len(model.fit.W)} samples, but X has {X.shape[0]}. Pass the data that it was "
            "fitted to."
        )
    return Table(X, model.samples, table.features)


def _check_resample(resample: str, block: int | MatrixLike, table: Table, model: Model) -> None:
    if not isinstance(resample, str) or resample not in ("rows", "counts"):
        raise ValueError(f'resample must be "rows" or "counts", not {resample!r}.')
    if block is not None and model.sparsity is not None:
        raise ValueError("A refit treats each sample alone, so block has no meaning for it.")
    if resample == "rows":
        return
    if block is not None:
        raise ValueError('block goes with resample="rows". Counts are redrawn one by one.')
    values = table.X.data if scipy.sparse.issparse(table.X) else table.X
    if not isinstance(model.objective.loss, KullbackLeibler) or (np.abs(values - values.round()) > 0).any():
        raise ValueError(
            'resample="counts" models Poisson noise, so it needs the loss jnmf.kl() and unscaled whole '
            'numbers. Use resample="rows".'
        )


def _row_weights(block: int | MatrixLike, model: Model, rng: np.random.Generator) -> Callable[[], np.ndarray]:
    """Draws of the Bayesian bootstrap, which leaves no row out, so that each has its coefficients."""
    count, length = len(model.fit.W), 1
    if np.ndim(block) == 0:
        length = 1 if block is None else whole_number(block, "block", 1)
        groups = np.arange(count) // length
    else:
        order = places(index_of(block), model.samples, "samples of block")
        groups = pd.factorize(np.asarray(block).ravel()[slice(None) if order is None else order])[0]
        if len(groups) != count or (groups < 0).any():
            raise ValueError(f"block must be a number of rows, or hold a label for each of {count} samples.")
    if (blocks := groups.max() + 1) < FEWEST_BLOCKS:
        raise ValueError(
            f"Resampling rows needs at least {FEWEST_BLOCKS} samples or blocks, but there are {blocks}."
        )

    def draw() -> np.ndarray:
        # With this shape, a weighted mean has the variance of Student's t, which matters for few blocks.
        weights = np.maximum(rng.gamma(1 - 4 / blocks, size=blocks), LEAST_WEIGHT)[groups]
        # Blocks begin anywhere, so that no two neighbours are always apart.
        weights = np.roll(weights, rng.integers(length))
        return weights / weights.mean()

    return draw


def _allowed(factors: np.ndarray, side: int, model: Model) -> np.ndarray:
    """Resamples that have been moved: within their constraints again, and with their fixed entries."""
    factors = np.maximum(factors, 0)
    if side in model.objective.simplex_sides:
        factors = np.array([shares(F) for F in factors], factors.dtype)
    shapes = Shapes(len(model.fit.W), model.fit.H.shape[1], len(model.fit.H), factors.dtype)
    if model.objective.constraints:
        factors = np.array([nearest_allowed(model.objective, side, F, shapes) for F in factors])
    known = None if model.fixed is None else model.fixed[side]
    return factors if known is None else np.where(np.isnan(known), factors, known.astype(factors.dtype))
