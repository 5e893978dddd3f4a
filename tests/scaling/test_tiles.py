"""Many rows are worked on a tile at a time, which saves memory and changes no result."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jnmf
from jnmf import programs
from jnmf.data import layout, platform, sparse
from jnmf.fit import loop, read_job
from tests.helpers import LOSSES, RANK, close, distance, noisy, own_programs, ring, start, stored

SHAPE = (61, 20)
X = 100 * noisy(SHAPE, dtype=float)
OMEGA = np.random.default_rng(0).integers(0, 4, SHAPE).astype(float)
X[14:28], OMEGA[35:49] = 0, 0  # whole tiles that are empty, or have no weight
LISTED = jnmf.weights.sparse(scipy.sparse.csr_array(OMEGA), 0.3)
KNOWN = np.where(OMEGA[:, :RANK] == 0, 0.5, np.nan)


@contextlib.contextmanager
def as_if_large():
    """Tiles of 7 rows, of which the last overlaps, and every other measure for large input."""
    with pytest.MonkeyPatch.context() as patch, own_programs():
        patch.setattr(platform, "LARGE_FACTOR", 30)
        patch.setattr(platform, "FACTOR_TILE", 21)
        patch.setattr(programs, "COPIED", 30)
        patch.setattr(platform, "MANY_ROWS", 5)
        patch.setattr(layout, "BAND", 8)
        patch.setattr(layout, "MANY_CHUNKS", 1)
        patch.setattr(sparse, "FUSED_SLOTS", 1)
        patch.setattr(sparse, "tile_chunks", lambda: 8)
        yield


CASES = {
    "squared": ("sparse", jnmf.pe_nmf(0.1, 0.1), {}),
    "weighted, fixed": ("dense", jnmf.frobenius(OMEGA) + jnmf.l1(0.1, on="W"), {"fixed": (KNOWN, None)}),
    "weighted KL": ("dense", jnmf.kl(OMEGA), {}),
    "KL over a background": ("sparse", jnmf.kl(LISTED) + jnmf.l1(0.1, on="W"), {}),
    "beta": ("sparse", LOSSES["beta"](), {}),
    "simplex": ("sparse", jnmf.kl() + jnmf.simplex(on="W"), {"solver": jnmf.ProjectedGradient()}),
    # Solving for W would end on its kinks, where a rounding error decides each step.
    "a loss with no curvature": ("dense", jnmf.loss(lambda x, y: abs(x - y)), {"tol": 0}),
    "a smooth function": ("dense", jnmf.loss(lambda x, y: jnp.hypot(x - y, 100)), {}),
    "coupled rows": ("dense", jnmf.frobenius() + jnmf.graph(ring(61), 0.1, on="W"), {}),
    "a strength per row": ("dense", jnmf.frobenius() + jnmf.l1(OMEGA[:, :1] / 9, on="W"), {}),
    "an optimiser": ("dense", jnmf.kl(), {"solver": jnmf.ProjectedGradient(optax.adam(0.01))}),
}


@pytest.mark.filterwarnings("ignore::jnmf.UnobservedWarning")
def test_tiles_change_no_fit(x64):
    def fits():
        return {
            (name, steps): jnmf.factorize(
                stored(X, storage), RANK, objective, init=start(SHAPE), max_steps=steps, **{"tol": tol} | more
            )
            for name, (storage, objective, more) in CASES.items()
            for tol, steps in [(0, 0), (0, 3), (0.01, 12)]
        }

    with as_if_large():
        tiled = fits()
    for case, whole in fits().items():
        fit = tiled[case]
        assert distance(fit.W, whole.W) < 1e-9 and distance(fit.H, whole.H) < 1e-9, case
        assert fit.value == close(whole.value, 1e-9) and fit.kkt == close(whole.kkt, 1e-6), case


def test_tiles_change_no_gradient(x64):
    def gradients():
        S = stored(X, "sparse")

        def total(values, adjoint):
            return (jnmf.factorize(S.with_values(values), RANK, max_steps=8, adjoint=adjoint).W ** 2).sum()

        return [jax.grad(total)(S.values, adjoint) for adjoint in (jnmf.Implicit(), jnmf.Unrolled())]

    with as_if_large():
        tiled = gradients()
    assert all(distance(a, b) < 1e-6 for a, b in zip(tiled, gradients(), strict=True))


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_a_tall_fit_holds_few_copies_of_w(loss):
    rows, rank = 400_000, 20
    tall = scipy.sparse.csr_array((np.ones(rows, np.float32), (np.arange(rows), np.arange(rows) % 500)))
    job = read_job(tall, rank, LOSSES[loss](), may_pad=False)
    problem = job.problem()
    state = job.first_state(problem)
    steps = jax.jit(lambda *arrays: loop.step(*skeleton.filled(arrays)))
    arguments = problem, job.solver, state.walk, state.anchor.parameters, np.int32(10)
    arrays, skeleton = programs.split_arrays(arguments)
    memory = steps.lower(*arrays).compile().memory_analysis()
    # Beside what the steps hold, there are the walk that they start from and the anchor.
    held = 4 * rows * rank + sum(a.nbytes for a in jax.tree.leaves(state.walk))
    assert held + memory.temp_size_in_bytes + memory.output_size_in_bytes < 9 * 4 * rows * rank
