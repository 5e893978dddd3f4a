"""Hiding part of the data from a fit, and scoring the fit on that part."""

import math
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data import ShardedMatrix, Weights, as_matrix, as_weights, is_sparse, values_of, with_values
from ..fit import objective_for
from ..inputs import Factors, KeyLike, MatrixLike, Table, read_key
from ..numerics import divide, is_traced
from ..objectives import FROBENIUS, Objective, Term, as_objective, frobenius
from ..programs import program

# Each group of rows in a block hold-out costs one Gram matrix.
MAX_GROUPS = 10
# The shares of the row x column model that may be mixed into a prediction before it is scored.
SMOOTHINGS = (0.0, 0.001, 0.01, 0.05, 0.2)


def holdout(
    X: MatrixLike, fraction: float = 0.1, key: KeyLike = None, weights: MatrixLike | None = None
) -> tuple[Weights, Weights]:
    """Split the entries at random into some to fit on and some to test on, as two sets of weights.

    Usually single entries are hidden. If `X` is sharded, or is sparse with zeros that count as data, that
    would need a mask as large as the dense matrix. The rows are then split into random groups instead, and
    each group has a different `fraction` of the columns hidden.

    Args:
        X: The data, samples x features, in any form that `factorize` takes.
        fraction: The share of the entries to hide, between 0 and 1.
        key: A JAX random key or an integer seed. With `None`, every call hides the same entries.
        weights: Weights that the entries already have. The default is all ones.

    Returns:
        A pair `(train, test)` of `Weights`. `train` is zero on the hidden entries and `test` on all the
        others. Give `train` to the loss, and `test` to `heldout_error`.

    Example:
        ```python
        train, test = jnmf.weights.holdout(X, 0.1)
        objective = jnmf.frobenius(weights=train)
        ```
    """
    if not 0 < fraction < 1:
        raise ValueError(f"The fraction to hold out must lie between 0 and 1, not {fraction}.")
    table = Table.of(X)
    X = as_matrix(table, "X", sharded=True)
    base = objective_for(table, frobenius(weights)).loss.weights or Weights()
    base.check(X.shape)
    entries = base.entries
    blocks = is_sparse(X) or isinstance(X, ShardedMatrix) if entries is None else base.background is not None
    given = base, (int(X.shape[0]), int(X.shape[1])), float(fraction), read_key(key)
    groups = min(max(math.floor(1 / fraction), 2), MAX_GROUPS)
    train, test = _hide_blocks(*given, groups) if blocks else _hide_entries(*given)
    return train.named(table.names), test.named(table.names)


@program
def _hide_entries(
    base: Weights, shape: tuple[int, int], fraction: float, key: Array
) -> tuple[Weights, Weights]:
    entries = jnp.ones(shape, jnp.float32) if base.entries is None else base.entries
    values = values_of(entries)
    hidden = jax.random.uniform(key, values.shape, jnp.float32) < fraction
    train, test = (replace(base, entries=with_values(entries, values * part)) for part in (~hidden, hidden))
    return train, test


@program
def _hide_blocks(
    base: Weights, shape: tuple[int, int], fraction: float, key: Array, groups: int
) -> tuple[Weights, Weights]:
    row_place, column_place = (
        jax.random.permutation(k, size) / size for k, size in zip(jax.random.split(key), shape, strict=True)
    )
    group = jnp.arange(groups)[:, None]
    rows = jnp.floor(row_place[None] * groups) == group
    hidden = (column_place[None] - group / groups) % 1 < fraction
    train, test = (
        base.by_groups(rows.astype(jnp.float32), part.astype(jnp.float32)) for part in (~hidden, hidden)
    )
    return train, test


def heldout_error(
    X: MatrixLike, fit: Factors, test: Weights | MatrixLike, objective: Objective | Term = FROBENIUS
) -> Array:
    """Measure how well a fit predicts the entries that were hidden from it.

    Args:
        X: The whole data, including the hidden entries.
        fit: A `Fit`, a `Model`, or anything else with the attributes `W` and `H`.
        test: Weights that are zero except on the hidden entries, such as the second result of `holdout`.
        objective: The objective whose loss measures the error. Its own weights and its penalties are ignored.
            Under `negative_binomial("estimate")`, pass a `Fit`, whose dispersion is then used.

    Returns:
        The mean loss of a hidden entry, weighted by `test`. It is NaN if no entry is hidden.

    Example:
        ```python
        train, test = jnmf.weights.holdout(X, 0.1)
        trained = jnmf.factorize(X, 3, jnmf.frobenius(weights=train))
        error = jnmf.weights.heldout_error(X, trained, test)
        ```
    """
    loss = as_objective(objective).given(getattr(fit, "dispersion", None)).loss
    only = Objective((loss.but(weights=as_weights(test), missing="ignore"),))
    total, _, weight = only.evaluate(X, fit.W, fit.H)
    return divide(total, weight, jnp.nan)


def comparable_error(
    X: MatrixLike, fit: Factors, test: Weights | MatrixLike, objective: Objective
) -> Array | np.floating:
    """The held-out error by which fits are compared.

    Under a divergence, a few hidden counts whose prediction is next to zero would outweigh all the others,
    and favour the fit that is vaguest. So each prediction is mixed with the product of its own row and
    column means, in whichever of the `SMOOTHINGS` suits it best.
    """
    if not objective.loss.barrier:
        return heldout_error(X, fit, test, objective)
    objective = objective.given(getattr(fit, "dispersion", None))
    xp = jnp if is_traced((X, fit, test, objective)) else np
    W, H = xp.asarray(fit.W), xp.asarray(fit.H)
    rows, columns = (W * H.mean(axis=1)[None]).sum(axis=1), (H * W.mean(axis=0)[:, None]).sum(axis=0)
    # One average cell more in each row and column leaves none of them at zero.
    mean = rows.mean()
    rows, columns = rows + mean / len(columns), (columns + mean / len(rows)) / xp.where(mean > 0, mean, 1)
    H = xp.concatenate([H, columns[None]])
    mixed = (xp.column_stack([(1 - share) * W, share * rows]) for share in SMOOTHINGS)
    return xp.stack([heldout_error(X, SimpleNamespace(W=W, H=H), test, objective) for W in mixed]).min()
