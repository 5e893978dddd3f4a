"""Checking the entries that count."""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..inputs import EntryError
from ..numerics import Flag, is_traced
from ..programs import eager_if_concrete, fetch, program
from .binding import bind
from .dense import Dense
from .devices import ShardedMatrix, devices_own, joined_parts, on_devices
from .layout import Chunks, SparseMatrix
from .platform import readable
from .sharded import Sharded
from .sparse import Sparse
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


@program
def _counted(X: Stored, weights: Weights | None) -> tuple[Array, Chunks | None]:
    """The values that count, and for sparse data where they are."""
    matrix = bind(X, weights)
    matrix = matrix.local if isinstance(matrix, Sharded) else matrix
    if isinstance(matrix, Dense):
        return matrix.values, None
    assert isinstance(matrix, Sparse)
    return matrix.parts[-1].values, matrix.parts[-1].chunks


@program
def _extremes(values: Array) -> tuple[Array, Array]:
    return values.min(), jnp.where(jnp.isnan(values), jnp.inf, values).max()  # XLA's extremes can skip NaN


def check_entries(
    X: Stored, weights: Weights | None, allow_negative: bool, first_row: int | None = None
) -> Flag:
    """Raise for entries that cannot be fitted. If they are traced, return whether they can.

    A block of a stream has a `first_row`.
    """
    stored = joined_parts(X)
    values, chunks = (stored.values, stored.by_row) if isinstance(stored, SparseMatrix) else (stored, None)
    limits = np.finfo(X.dtype)
    # Sums of squares, and squares of small residuals, must stay in range.
    largest = np.sqrt(float(limits.max) / 10 / values.size)
    smallest = np.sqrt(float(limits.tiny)) * 1e5

    def extremes(values: Array) -> Sequence[Array]:
        if isinstance(readable(values), np.ndarray):
            return np.asarray(values).min(), np.asarray(values).max()
        with eager_if_concrete(values):
            return list(map(fetch, _extremes(values)))

    def acceptable(low: Array, high: Array) -> Array:
        signs = (low >= -largest) if allow_negative else (low >= 0)
        visible = (high >= smallest) | (low <= -smallest) | ((high == 0) & (low == 0))
        return signs & (high <= largest) & visible

    if not is_traced(X) and acceptable(*extremes(values)):
        return np.True_
    if weights is not None:
        with eager_if_concrete(X, weights):
            values, chunks = on_devices(X, _counted, devices_own)(X, weights)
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


def _pieces(
    X: Stored, values: Array, chunks: Chunks | None, first_row: int
) -> Iterator[tuple[int, np.ndarray, Chunks | None]]:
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
    pieces: list[tuple[int, np.ndarray, Chunks | None]], allow_negative: bool, streamed: bool
) -> None:
    remedies = REMEDIES | ({"NaN": STREAMED_NAN} if streamed else {})
    tests: list[Callable[[np.ndarray], np.ndarray]] = [
        np.isnan,
        np.isinf,
        lambda x: (x < 0) & (not allow_negative),
    ]
    for what, test in zip(REMEDIES, tests, strict=True):
        for start, values, chunks in pieces:
            if (bad := test(values)).any():
                i, j = np.unravel_index(bad.argmax(), bad.shape)
                row, column = (i, j) if chunks is None else (chunks.rows[i], chunks.columns[i, j])
                count = sum(test(piece[1]).sum() for piece in pieces)
                raise EntryError(
                    "X",
                    (start + int(row), int(column)),
                    what,
                    f"{{entry}} is {what}{f' in {values.dtype}' if what == 'infinite' else ''} "
                    f"({count:,} such entries in {'its block' if streamed else 'all'}). {remedies[what]}",
                )
