"""Checking the entries that count."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..inputs import EntryError
from ..numerics import is_traced
from ..programs import eagerly
from .binding import bind
from .dense import Dense
from .devices import ShardedMatrix, whole
from .layout import SparseMatrix
from .platform import readable
from .sharded import Sharded
from .stored import Stored
from .weighting import Weights

REMEDIES = {
    "NaN": "To treat NaN as missing, give the loss weights=jnmf.weights.observed(X).",
    "infinite": "Remove or rescale such values, or give them weight zero.",
    "negative": "Use data that is not centred or, for noisy measurements, pass {allow_negative}.",
}
STREAMED_NAN = (
    "Learning from blocks of rows cannot take missing values. Fill them in, or fit all rows at once."
)


@jax.jit
def _counted(X: Stored, weights: Weights | None) -> Any:
    """The values that count, and for sparse data where they are."""

    def counted(X: Stored, weights: Weights | None) -> Any:
        matrix: Any = bind(X, weights)
        matrix = matrix.local if isinstance(matrix, Sharded) else matrix
        if isinstance(matrix, Dense):
            return (matrix.values, None), None
        return (matrix.parts[-1].values, matrix.parts[-1].chunks), None

    sharded = isinstance(X, ShardedMatrix)
    return (X.split.run(counted, X, weights, parts=True) if sharded else counted(X, weights))[0]  # type: ignore[union-attr]


@jax.jit
def _extremes(values: Any) -> tuple[Any, Any]:
    return values.min(), jnp.where(jnp.isnan(values), jnp.inf, values).max()  # XLA's extremes can skip NaN


def check_entries(
    X: Stored, weights: Weights | None, allow_negative: bool, first_row: int | None = None
) -> Any:
    """Raise for entries that cannot be fitted. If they are traced, return whether they can.

    A block of a stream has a `first_row`.
    """
    stored = whole(X)
    values, chunks = (stored.values, stored.by_row) if isinstance(stored, SparseMatrix) else (stored, None)
    limits = np.finfo(X.dtype)
    # Sums of squares, and squares of small residuals, must stay in range.
    largest = np.sqrt(float(limits.max) / 10 / values.size)
    smallest = np.sqrt(float(limits.tiny)) * 1e5

    def extremes(values: Any) -> Any:
        if isinstance(values := readable(values), np.ndarray):
            return values.min(), values.max()
        return _extremes(values) if is_traced(values) else jax.device_get(eagerly(_extremes, values))

    def acceptable(low: Any, high: Any) -> Any:
        signs = (low >= -largest) if allow_negative else (low >= 0)
        visible = (high >= smallest) | (low <= -smallest) | ((high == 0) & (low == 0))
        return signs & (high <= largest) & visible

    if not is_traced(X) and acceptable(*extremes(values)):
        return True
    if weights is not None:
        values, chunks = eagerly(_counted, X, weights)
    low, high = extremes(values)
    if is_traced(values) or acceptable(low, high):
        return acceptable(low, high)
    with jax.ensure_compile_time_eval():
        _name_a_bad_entry(
            list(_pieces(X, values, chunks, first_row or 0)), allow_negative, first_row is not None
        )
    if high == np.inf or (low < 0 and not allow_negative):
        raise ValueError(
            "The rows of another process hold a negative, NaN or infinite entry. It names the place."
        )
    raise ValueError(
        f"The largest entry of X is {max(-low, high):.1e}, but {X.dtype} can fit only "
        f"{smallest:.0e} to {largest:.0e} at this size. Rescale X, or use float64 with JAX's x64 mode."
    )


def _pieces(X: Stored, values: Any, chunks: Any, first_row: int) -> Iterator[tuple[int, np.ndarray, Any]]:
    """What this process can see, each piece with the number of its first row."""
    if not isinstance(X, ShardedMatrix):
        yield first_row, np.asarray(values), chunks
        return
    placed = jax.device_put((values, chunks), X.split.sharding)
    size = len(values) // X.split.count
    starts = {piece.index[0].start or 0: i for i, piece in enumerate(placed[0].addressable_shards)}
    for start, i in sorted(starts.items()):
        own, places = jax.tree.map(lambda a, i=i: np.asarray(a.addressable_data(i)), placed)
        yield start // size * X.split.each, own, places


def _name_a_bad_entry(
    pieces: list[tuple[int, np.ndarray, Any]], allow_negative: bool, streamed: bool
) -> None:
    remedies = REMEDIES | ({"NaN": STREAMED_NAN} if streamed else {})
    tests: list[Any] = [np.isnan, np.isinf, lambda x: (x < 0) & (not allow_negative)]
    for what, test in zip(REMEDIES, tests, strict=True):
        for start, values, chunks in pieces:
            if (bad := test(values)).any():
                i, j = np.unravel_index(bad.argmax(), bad.shape)
                row, column = (i, j) if chunks is None else (chunks.rows[i], chunks.columns[i, j])
                count = sum(test(piece[1]).sum() for piece in pieces)
                raise EntryError(
                    "X",
                    (start + int(row), column),
                    what,
                    f"{{entry}} is {what}{f' in {values.dtype}' if what == 'infinite' else ''} "
                    f"({count:,} such entries in {'its block' if streamed else 'all'}). {remedies[what]}",
                )
