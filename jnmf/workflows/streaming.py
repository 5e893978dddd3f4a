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
    """Factorize data that is larger than memory, by reading a block of rows at a time.

    Only a few blocks and the two factors are held in memory. The start is a fit to a random subset of the
    rows, together with the rows which that fit explains worst. Each pass over the data then improves `W`
    block by block, and `H` from sums over all the blocks. A final pass solves for `W`, or with `tol=0` only
    improves it. This function cannot be used under `jax.jit`, `jax.vmap` or `jax.grad`.

    Args:
        X: The data, samples x features. It may be anything that has a `shape` and whose rows can be sliced,
            such as a memory map, an HDF5 dataset or a backed AnnData. It may also be an iterable of dense or
            sparse blocks of any size, or a function that returns one. These must give the same rows in the
            same order on every pass.
        rank: The number of components.
        objective: A built-in loss without weights, with any of `l1`, `l2` and `overlap` on `W` and smooth
            penalties on `H`. It is summed over all the rows, so strengths mean what they do in `factorize`.
        block_rows: The number of rows in a block. The default gives blocks of about 8 million entries.
        init: The name of the start for the fit to the subset, as for `factorize`. Alternatively an array `H`,
            a pair `(W, H)` or a `Fit`, whose `H` is then the start.
        key: A JAX random key or an integer seed, for `init="random"`.
        normalize: How the scale is divided between `W` and `H`, as for `factorize`.
        fixed: Known components, as for `factorize`. Entries of `W` cannot be fixed.
        tol: The tolerance at which the fit stops, as for `factorize`.
        max_passes: The most passes to make over the data, not counting the final one.
        start_steps: The most steps to take in the fit to the subset.
        allow_negative: Whether to accept negative entries in `X`, which noisy measurements can have.
        checkpoint: A folder to which the run is saved after each pass and every minute, so that the same call
            resumes after an interruption.
        progress: Whether to show a progress bar. By default it is shown only on a terminal.

    Returns:
        A `Fit`, whose `steps` is the number of passes before the final one.

    Example:
        ```python
        np.save("large.npy", X)
        streamed = jnmf.factorize_stream(np.load("large.npy", mmap_mode="r"), 3)
        ```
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
