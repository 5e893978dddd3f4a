"""Factorizing data that is larger than memory."""

from pathlib import Path

import jax
import numpy as np

from ..data import Blocks, Placer
from ..fit import Fit, Init, Online, check_negative, read_factor, start_in_order
from ..inputs import KeyLike, MatrixLike, Names, PathLike, read_key, scalar, whole_number
from ..numerics import is_traced
from ..objectives import FROBENIUS, Objective, Shapes, Term, as_objective
from .fingerprints import fingerprint
from .passes import Passes, Place, Store
from .sampling import ROWS_PER_COMPONENT, Sample


def factorize_stream(
    X: MatrixLike,
    rank: int,
    objective: Objective | Term = FROBENIUS,
    *,
    block_rows: int | None = None,
    init: Init | MatrixLike = "auto",
    key: KeyLike = None,
    normalize: str | None = "auto",
    fixed: MatrixLike = None,
    tol: float | None = None,
    max_passes: int = 2_000,
    start_steps: int | None = None,
    allow_negative: bool = False,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Fit:
    """Factorize `X` a block of rows at a time. Memory holds a few blocks and the factors.

    It starts from a fit to a sample of the rows, and to the rows that this explains worst. Each pass then
    improves `W` block by block, and `H` from sums over the blocks. One more pass solves for `W`, or with
    `tol=0` only improves it. The result's `steps` counts the others.

    Args:
        X: MatrixLikething with a `shape` whose rows can be sliced, such as a memory map, an HDF5 dataset or
            a backed AnnData. Or an iterable of dense or sparse blocks of any size, or a function
            that returns one, which gives the same rows in the same order each time.
        objective: A built-in loss without weights, with `l1`, `l2` or `overlap` on `W` and any
            terms on `H`. It counts over all the rows, as in `factorize`.
        block_rows: How many rows are in memory at once. The default is about 8 million entries.
        init: The name of the sample's start, as in `factorize`; or `H`, `(W, H)` or a `Fit`, to
            go on from that `H`.
        start_steps: The limit on steps in the fit to the sample.
        checkpoint: A folder to which the run is saved, after each pass and every minute, so that
            the same call resumes.
        progress: Whether to show a bar. The default is to do so on a terminal.

    The other arguments are those of `factorize`.
    """
    from tqdm import tqdm

    if is_traced((objective, init, fixed, tol)) or isinstance(X, jax.core.Tracer):
        raise ValueError("factorize_stream reads its data as it goes, so it cannot be traced. Use factorize.")
    rank, max_passes = whole_number(rank, "rank", 1), whole_number(max_passes, "max_passes", 0)
    objective = as_objective(objective)
    check_negative(objective, allow_negative)
    blocks = Blocks(X, None if block_rows is None else whole_number(block_rows, "block_rows", 1))
    names = Names(None, blocks.feature_names)
    objective = objective.in_order(names)
    init, fixed = start_in_order(init, names, "init"), start_in_order(fixed, names, "fixed")
    online = Online.of(objective, Shapes(2, blocks.features, rank, blocks.dtype), fixed, normalize)
    tol = float(scalar(objective.loss.tol if tol is None else tol, "tol"))
    sample, share = blocks.sample(max(blocks.size, ROWS_PER_COMPONENT * rank), digest=checkpoint is not None)
    place_block = Placer(blocks.dtype, allow_negative)
    init = init.H if isinstance(init, Fit) else init[-1] if isinstance(init, tuple) and init else init

    store, needs_proof = None, False
    if checkpoint is not None:
        start = init, jax.random.key_data(read_key(key)), start_steps
        identity = fingerprint(blocks.rows, blocks.size, rank, online.objective, fixed, normalize, start)
        store = Store(Path(checkpoint, "stream.npz"), identity, blocks.digest)
    if store is not None and (saved := store.load()) is not None:
        place, W, needs_proof = saved
        store.require((W.shape, place.H.shape) == ((blocks.rows, rank), (rank, blocks.features)))
    else:
        W = np.zeros((blocks.rows, rank), blocks.dtype)
        if isinstance(init, str):
            options = {
                "init": init,
                "key": key,
                "normalize": normalize,
                "fixed": fixed,
                "max_steps": start_steps,
            }
            drawn = Sample(sample, share, blocks, place_block)
            H = drawn.components(rank, objective, options)
            if tol > 0 and share < 1:
                H = drawn.with_unusual_rows(online, H, objective, options)
            del drawn
        else:
            H = read_factor(init, "init", (rank, blocks.features), blocks.dtype)
        place = Place.opening(online.opening(H, isinstance(init, str)), last=max_passes == 0)
    del sample
    with tqdm(
        unit=" rows", unit_scale=True, disable=None if progress is None else not progress
    ) as progress_bar:
        passes = Passes(blocks, place_block, online, W, store, progress_bar)
        if store is not None and needs_proof:
            store.require(passes.reproduces(place))
        return passes.run(place, tol, max_passes)
