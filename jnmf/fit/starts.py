"""Where a fit starts."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool

from ..data import Matrix
from ..numerics import Count, Factor, Gram, PerRow, divide, dot, epsilon, gram, hashed_noise, indicator, root
from ..objectives import H_SIDE, W_SIDE, Feasible, Objective, Pair, Problem
from ..programs import program
from ..solvers import even_start

OVERSAMPLING = 10
# Power steps end when the leading singular values have settled, which a flat spectrum delays.
SETTLED, MAX_POWER_STEPS = 1e-2, 8
# The share of its size that an entry keeps where a start has no use for it.
FAINT = 1e-3
# The rounds of a rotation, and the steps by which each makes its matrix orthogonal.
ROTATIONS, ORTHOGONALISING_STEPS = 12, 8
# Where zeros are a trap, entries of a rotated start are raised to this share of their component's mean.
ROTATED_FLOOR = 0.1


def _in_use(problem: Problem, rank: int) -> Bool[Array, "rank 1"] | np.ndarray:
    """Components up to the last one that is not switched off, by fixing its row of `H` at zero."""
    fixed = problem.feasible[H_SIDE].fixed
    if fixed is None:
        return np.ones((rank, 1), bool)
    return lax.cummax((fixed.free + fixed.values).sum(axis=1, keepdims=True), reverse=True) > 0


def _line_scales(problem: Problem) -> tuple[Array | int, Array | int]:
    """Factors for the rows and the columns of `X` that stand in for its weights, where a start has none."""
    if problem.weight_sums is None:
        return 1, 1
    columns = problem.weight_sums[H_SIDE]
    rows = problem.X.project_weights(divide(1, columns)[None])[0]
    weights = [jnp.where(w > 0, divide(w, w.max()), 1)[None] for w in (rows, columns)]
    # Weighing a squared error by w is scaling the data by its root, and a KL divergence by w itself.
    return (weights[0], weights[1]) if problem.loss.of_counts else (root(weights[0]), root(weights[1]))


def from_svd(problem: Problem, rank: int, rotated: bool) -> Pair:
    """The larger non-negative part of each singular pair (NNDSVD; Boutsidis and Gallopoulos 2008).

    If the pairs are first `rotated` towards non-negative ones, much less of them is cut off.
    """
    scales = _line_scales(problem)
    if rotated and problem.loss.of_counts:
        scales = (
            scales[0] * _tempering(problem.sizes[W_SIDE].mass),
            scales[1] * _tempering(problem.sizes[H_SIDE].mass),
        )
    U, values, V = leading_svd(problem.X.unweighted(), rank, _in_use(problem, rank).sum(), scales)
    values = values * _in_use(problem, rank)

    # The vectors have unit length, so the negative part is what the positive part leaves.
    positive = sum((jnp.maximum(F, 0) ** 2).sum(axis=1, keepdims=True) for F in (U, V)) >= 1
    signs = jnp.where(positive, 1, -1) * indicator(values)
    turn = jnp.eye(rank, dtype=U.dtype) * signs
    turn = _towards_non_negative(turn, U, V) if rotated else turn
    W, H = (jnp.maximum(dot("kl,ln->kn", turn * root(values).T, F), 0) for F in (U, V))
    balance = root(divide(_lengths(H), _lengths(W)))
    # A component that the SVD has no use for gets a direction, from which it can come to life.
    occupied = indicator(problem.sizes[H_SIDE].mass)[None]
    spare = divide(root(values[0, 0]) * occupied, root(occupied.sum())) * hashed_noise(V.shape, V.dtype) ** 2
    return balance * W / scales[0], jnp.where(balance > 0, divide(H, balance), spare) / scales[1]


def _tempering(mass: PerRow) -> Array:
    """Scales for the rows or the columns of counts, so that the largest do not take every singular pair.

    They are the root of those that would equalise Poisson noise, which give too much say to the smallest.
    """
    return divide(1, root(root(divide(mass, mass.max()))), 1)[None]


def _towards_non_negative(turn: Gram, U: Factor, V: Factor) -> Gram:
    """From `turn`, the orthogonal matrix that makes the cubes of the positive entries of both bases large.

    As in varimax, each round takes the orthogonal matrix nearest to the gradient.
    """

    def nearer_orthogonal(_: Array, A: Gram) -> Gram:  # Newton and Schulz's iteration
        return 1.5 * A - 0.5 * dot("kl,lm->km", gram(A), A)

    def one_round(_: Array, turn: Gram) -> Gram:
        by_U, by_V = (dot("kn,ln->kl", jnp.maximum(dot("kl,ln->kn", turn, F), 0) ** 2, F) for F in (U, V))
        A = divide(by_U + by_V, _lengths(by_U + by_V))
        A = divide(A, root(jnp.abs(gram(A)).sum(axis=1).max()))  # no singular value now exceeds one
        return lax.fori_loop(0, ORTHOGONALISING_STEPS, nearer_orthogonal, A)

    return lax.fori_loop(0, ROTATIONS, one_round, turn)


def leading_svd(
    X: Matrix, rank: int, used: ArrayLike, scales: tuple[Array | int, Array | int] = (1, 1)
) -> tuple[Factor, Array, Factor]:
    """A randomised SVD from products alone, of `X` with its rows and columns multiplied by `scales`.

    Vectors are rows, and those past the rank of `X` are zero. The first `used` of them are what a call with
    that `rank` would give.
    """
    n, m = X.shape
    width = rank + OVERSAMPLING
    place, tall = np.arange(width)[:, None], X.tile_rows(width, n) < n

    def orthonormal(
        X: Matrix, G: Factor, own: Array | int, other: Array | int
    ) -> tuple[Factor, Array, Array]:
        B = own * X.project(G * other)
        squares, turn = _eigh(X.gram(B))
        squares, turn = squares[::-1, None], turn.T[::-1]
        values = root(jnp.where(squares > 4 * epsilon(B) * squares[0, 0], squares, 0))
        mixing = divide(turn, values)
        # A tall basis is formed and kept with its rows side by side, as a sparse product wants it.
        return dot("ln,kl->nk", B, mixing).T if tall else dot("kl,ln->kn", mixing, B), values, turn

    def power_step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        V, before, *_ = carry
        U, _, _ = orthonormal(X, V, *scales)
        V, values, turn = orthonormal(X.T, U, *scales[::-1])
        moving = ((values - before - SETTLED * values * (place > 0)) * (place < used)).sum() > 0
        return V, values, turn, U.T if tall else U, moving

    blank = (
        jnp.zeros(shape, X.dtype)
        for shape in [(width, 1), (width, width), (n, width) if tall else (width, n)]
    )
    start = (
        hashed_noise((width, m), X.dtype) * (place < used + OVERSAMPLING) / m**0.5,
        *blank,
        jnp.array(True),
    )
    # A bounded loop, since `Unrolled` differentiates it.
    V, values, turn, U, _ = lax.fori_loop(
        0, MAX_POWER_STEPS, lambda _, carry: lax.cond(carry[-1], power_step, lambda c: c, carry), start
    )
    return dot("kl,ln->kn", turn[:rank], U.T if tall else U), values[:rank], V[:rank]


@jax.custom_jvp
def _eigh(A: Array) -> tuple[Array, Array]:
    """With a derivative that stays finite where eigenvalues coincide."""
    values, vectors = jnp.linalg.eigh(A, symmetrize_input=False)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(primals: tuple[Gram], tangents: tuple[Gram]) -> tuple[tuple[Array, Gram], tuple[Array, Gram]]:
    values, vectors = _eigh(*primals)
    turned = dot("ik,il->kl", vectors, dot("ij,jl->il", tangents[0], vectors))
    gaps = values[None] - values[:, None]
    apart = jnp.abs(gaps) > 16 * epsilon(values) * values[-1]
    mixing = jnp.where(apart, turned / jnp.where(apart, gaps, 1), 0)
    return (values, vectors), (jnp.diag(turned), dot("ik,kl->il", vectors, mixing))


def _lengths(F: Factor) -> Array:
    return root((F * F).sum(axis=1, keepdims=True))


def random(problem: Problem, rank: int, key: Array, samples: Count | None) -> Pair:
    """Uniform entries, scaled to the data. Component `k` gets the same ones whatever the rank."""
    X, (n, m) = problem.X, problem.X.shape
    keys = jax.vmap(lambda k: jax.random.fold_in(key, k))(jnp.arange(rank))
    draws = 1 - jax.vmap(lambda key: jax.random.uniform(key, (n + m,), X.dtype))(keys)
    scales = _line_scales(problem)
    # Those for H follow those for the true `samples`, so that any padding changes no draw.
    for_H = draws[:, n:] if samples is None else lax.dynamic_slice_in_dim(draws, samples, m, 1)
    mass = X.row_sums(jnp.abs)
    W = draws[:, :n] / scales[0] * (mass > 0)[None]
    H = problem.feasible[H_SIDE].mask(for_H / scales[1] * (X.T.row_sums(jnp.abs) > 0)[None])
    size = root(divide(mass.sum(), (W * X.project_weights(H)).sum(), 1))
    if problem.loss.takes_negative:
        # Where much of the data is negative, no sample may have any use for a flat component. Each then
        # starts as the positive part of one sample, which alone has much of it.
        sums = X.row_sums(lambda x: x)
        chosen = jax.nn.one_hot((draws[:, :n] * (sums + mass > 0)[None]).argmax(axis=1), n, dtype=X.dtype)
        parts = jnp.maximum(X.unweighted().T.project(chosen), 0)
        signed = sums.sum() < mass.sum() / 2
        H *= jnp.where(signed, divide(parts, parts.max(axis=1, keepdims=True)) + FAINT, 1)
        W *= jnp.where(signed, chosen + FAINT, 1)
    return size * W, size * H


def spa(problem: Problem, rank: int) -> Pair:
    """Successive projection: the components start as the most extreme samples."""
    X = problem.X.unweighted()
    (n, m), shrink = X.shape, divide(1, X.row_sums(jnp.abs))

    def pick(k: Array, carry: tuple[Factor, Factor, Array]) -> tuple[Factor, Factor, Array]:
        H, basis, left = carry
        sample = X.T.project(jax.nn.one_hot(left.argmax()[None], n, dtype=X.dtype) * shrink[None])
        new = sample - dot("jk,km->jm", dot("jm,km->jk", sample, basis), basis)
        new = divide(new, _lengths(new))
        left = left - (X.project(new)[0] * shrink) ** 2
        return H.at[k].set(jnp.maximum(sample[0], 0)), basis.at[k].set(new[0]), left

    blank = jnp.zeros((rank, m), X.dtype)
    H = lax.fori_loop(0, rank, pick, (blank, blank, X.row_sums(jnp.square) * shrink**2))[0]
    W = even_start(problem.subproblem(W_SIDE, (blank, H * _in_use(problem, rank))))
    balance = root(divide(_lengths(W), _lengths(H), 1))
    return divide(W, balance), H * balance


STARTS = ("auto", "nndsvd", "random", "spa")


def named_start(
    problem: Problem, name: str, rank: int, key: Array | None, samples: Count | None, positive: bool
) -> Pair:
    """Rows and columns that are empty start at zero. With `positive`, the others do not."""
    if name != "spa":  # the others ignore penalties and constraints, so one program can serve all of them
        feasible = Feasible(), Feasible(problem.feasible[H_SIDE].fixed)
        problem = replace(problem, objective=Objective((problem.loss,)), feasible=feasible, pin=None)
    return _named_start(problem, name, rank, key, samples, positive)


@program
def _named_start(
    problem: Problem, name: str, rank: int, key: Array | None, samples: Count | None, positive: bool
) -> Pair:
    used = _in_use(problem, rank)
    if key is not None:  # only a random start has one
        W, H = random(problem, rank, key, samples)
        return W * used, H
    # An SVD says too little about losses that weigh small entries far above large ones.
    rotated = name == "auto" and (problem.loss.of_counts or not problem.loss.barrier)
    W, H = spa(problem, rank) if name == "spa" else from_svd(problem, rank, rotated)
    # "nndsvd" keeps its zeros, as published, unless they could make the loss infinite.
    if problem.loss.barrier or (positive and name != "nndsvd"):
        seen = [X.row_sums(jnp.abs)[None] > 0 for X in (problem.X, problem.X.T)]
        W, H = (
            jnp.where(lines, _filled(F * scale, lines, ROTATED_FLOOR if rotated else 1) / scale, 0)
            for F, scale, lines in zip((W, H), _line_scales(problem), seen, strict=True)
        )
    return W * used, H


def _filled(F: Factor, seen: Array, share: float) -> Factor:
    means = divide(F.sum(axis=1, keepdims=True), seen.sum(dtype=F.dtype))
    return jnp.maximum(F, jnp.where(means > 0, share * means, FAINT * means[0, 0]))
