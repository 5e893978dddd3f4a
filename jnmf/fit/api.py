"""`factorize` and `transform`."""

import operator
import warnings
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..data import Matrix, Weights, check_entries, name_unobserved, on_devices, resized
from ..inputs import (
    KeyLike,
    MatrixLike,
    Table,
    all_non_negative,
    as_real,
    non_negative,
    numbered,
    scalar,
    whole_number,
)
from ..numerics import Factor, Flag, is_traced
from ..objectives import FROBENIUS, H_SIDE, W_SIDE, NewRows, Objective, Term, as_objective, restrictions
from ..programs import array_module, as_jax, eager_if_concrete, fetch, is_tracing, possibly, program
from ..solvers import Solver, is_built_in
from .adjoint import Implicit, Unrolled, as_solution, constant, run_unrolled, with_derivatives
from .alignment import objective_for, with_features
from .arguments import read_data, read_factor, read_job, read_steps
from .coefficients import ROW_LIMIT, solve_new_rows
from .job import Job, by_sample
from .result import Fit, Init, Status
from .running import run
from .stopping import StoppingRule

IMPLICIT = Implicit()
UNROLLED_STEPS = 100


def factorize(
    X: MatrixLike,
    rank: int,
    objective: Objective | Term = FROBENIUS,
    *,
    solver: Solver | None = None,
    init: Init = "auto",
    key: KeyLike = None,
    normalize: str | None = "auto",
    fixed: MatrixLike = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    adjoint: Implicit | Unrolled = IMPLICIT,
    allow_negative: bool = False,
) -> Fit:
    """Find non-negative `W` and `H` that minimise `objective(X, W, H)`, so that `X ≈ W @ H`.

    Each row of `H` is a component, and each row of `W` holds one sample's coefficients for the components.
    The function works under `jax.jit`, `jax.vmap` and `jax.grad`. To keep the names of the samples and
    features, or to have NaN count as missing, use `Model.from_data`.

    Args:
        X: The data, samples x features. It may be a NumPy or JAX array, a SciPy sparse matrix, a pandas,
            Polars or Arrow table, an AnnData, or a result of `io.read`, `prepare` or `shard`. float32 is
            kept, and other types become JAX's default float. If `X` and another argument both have names for
            their rows or columns, they are matched by name.
        rank: The number of components.
        objective: What to minimise: one loss plus any penalties and constraints. The default is
            `frobenius()`.
        solver: The algorithm, such as `HALS()`. The default is the fastest one that can minimise the
            objective.
        init: Where the fit starts. `"auto"` and `"nndsvd"` start from the leading singular vectors of `X`,
            `"spa"` from the most extreme samples, and `"random"` from random numbers. A pair `(W, H)` is
            taken as the start, and an earlier `Fit` is continued exactly where it stopped.
        key: A JAX random key or an integer seed, for `init="random"`. With `None`, every call gets the same
            start.
        normalize: How the scale is divided between `W` and `H`. `"H"` holds each row of `H` at unit Euclidean
            length throughout the fit, so that a penalty cannot be escaped by shrinking one factor and growing
            the other. `"auto"` does the same unless the objective already sets the scale, as `bounds`,
            `simplex` or an `l1` or `l2` penalty on each factor do. `None` leaves the scale free.
        fixed: Known components, which become the first rows of `H` and are not changed. Any entry that is NaN
            is learnt. A pair `(W, H)` fixes entries of both factors, and either of the two may be `None`.
        tol: The fit stops once `fit.kkt` is this small and the objective has levelled off. A smaller value
            makes both tests stricter. The default is 5e-3 for `frobenius`, 1e-2 for `huber` and losses of
            your own, and 2e-2 for the others. With `0`, exactly `max_steps` steps are taken.
        max_steps: The most steps to take in this call. A step updates `W` and then `H`. The default depends
            on the solver.
        adjoint: How derivatives of the fit are computed: `Implicit()` or `Unrolled()`.
        allow_negative: Whether to accept negative entries in `X`, which noisy measurements can have.

    Returns:
        A `Fit`, which holds `W` and `H` and says how the fit ended.

    Raises:
        ValueError: If an argument cannot be used. The values of traced arrays cannot be checked in advance,
            so bad ones set `fit.status` to `Status.INVALID_INPUT` instead.

    Example:
        ```python
        fit = jnmf.factorize(X, 3)
        print(fit.W.shape, fit.H.shape, fit.converged)
        ```
    """
    if not isinstance(adjoint, Implicit | Unrolled):
        raise ValueError(f"adjoint must be jnmf.Implicit() or jnmf.Unrolled(), not {adjoint!r}.")
    options: dict[str, Any] = {"solver": solver, "init": init, "key": key, "normalize": normalize}
    options |= {"fixed": fixed, "tol": tol, "max_steps": max_steps, "allow_negative": allow_negative}
    job = read_job(X, rank, objective, may_pad=isinstance(adjoint, Implicit), **options)
    if isinstance(adjoint, Unrolled):
        steps = whole_number(UNROLLED_STEPS if max_steps is None else max_steps, "max_steps", 0)
        fit = run_unrolled(job, steps)
    elif is_traced((job.X, job.objective, job.fixed)):  # derivatives skip the steps, and are attached after
        fit = on_devices(job.X, with_derivatives, by_sample)(adjoint, job, _undifferentiated(job, X, options))
    else:
        fit = run(constant(job))
    custom = [term.name for term in job.objective.terms if term.holds_function]
    if custom and fit.status is Status.INVALID_INPUT:
        raise ValueError(
            f"The objective is NaN or infinite at the start. Check that {' and '.join(custom)} "
            "stays finite where entries are exactly zero: add an offset inside a logarithm or a "
            "divisor, or use jax.scipy.special.xlogy."
        )
    return fit


def _undifferentiated(job: Job, X: MatrixLike, options: dict[str, Any]) -> Fit:
    """Under `grad` alone the numbers are known, and this is the fit that a plain call would make."""
    job = constant(job)
    if is_traced(job) or not job.valid or not job.solver.treats_rows_alone:  # an optimiser may hide tracers
        return run(job)
    X, options = constant((X, options))
    with eager_if_concrete():
        return run(read_job(X, job.shapes.rank, job.objective, entries_checked=True, **options))


def transform(
    X: MatrixLike,
    H: MatrixLike,
    objective: Objective | Term = FROBENIUS,
    *,
    solver: Solver | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    same_rows: bool = False,
    typical: MatrixLike = None,
    allow_negative: bool = False,
    return_solved: bool = False,
) -> Any:
    """Find the coefficients `W` that minimise `objective(X, W, H)` for given components `H`.

    Use it to express new samples in the components of a fit. Each sample's result is independent of the other
    samples, unless a term such as a graph penalty joins them. Samples that are not solved within `max_steps`
    are named in a `RuntimeWarning`. A sample for which the solve fails, such as a traced one that holds NaN,
    gets NaN for all its coefficients.

    Args:
        X: The data, samples x features, in any form that `factorize` takes.
        H: The components, rank x features. If `H` and `X` both name their features, they are matched by name.
        objective: What to minimise, usually the objective of the fit. Terms on `H` alone are ignored.
        solver: A solver of your own. The built-in ones all lead to the same `W`, so the fastest is used in
            place of any of them.
        tol: How near each sample must come to its optimum, on the scale of `Fit.kkt`. The default is 1e-4 for
            `frobenius`, 1e-3 for `huber` and 5e-3 for the other losses.
        max_steps: The most iterations to take.
        same_rows: Set this to confirm that any weights, graph or other values for particular samples in
            `objective` were built for this `X`. Otherwise they are refused, because those of the training
            samples mean nothing for new ones.
        typical: The coefficients of a typical sample, such as `fit.W.mean(axis=0)`. The predictions for
            missing entries are drawn weakly towards the shape of that sample. The default is equal shares of
            all the components.
        allow_negative: Whether to accept negative entries in `X`, which noisy measurements can have.
        return_solved: Whether to return a flag for each sample in place of the warning. Use it under
            `jax.jit`, where no warning can be given.

    Returns:
        The coefficients `W`, samples x rank. With `return_solved=True`, the pair `(W, solved)`, where
        `solved` says for each sample whether it reached the tolerance.

    Example:
        ```python
        new_samples = X[::-1]
        W = jnmf.transform(new_samples, fit.H)
        ```
    """
    components = Table.of(H)
    H = as_real(components.X, "H")
    if H.ndim != 2 or len(H) == 0:
        raise ValueError(f"H must be rank x features, but has shape {H.shape}. Pass fit.H.")
    objective = as_objective(objective)
    if objective.loss.estimates:
        raise ValueError(
            "transform cannot estimate a dispersion, which would tie each row to the others. Pass that of "
            "the fit: jnmf.negative_binomial(fit.dispersion)."
        )
    tied = [term.name for term in objective.terms if term.tied_to_rows]
    if tied and not same_rows:
        raise ValueError(
            f"The objective holds values for particular rows, in {' and '.join(tied)}. Leave out "
            "those of the training rows; or build them for this X and pass same_rows=True."
        )
    table, objective = with_features(Table.of(X), objective, components.features)
    objective = objective_for(table, objective)
    job = read_data(table, len(H), objective, solver, allow_negative, [W_SIDE], new_rows=True)
    shapes, weights = job.shapes, job.objective.loss.weights
    H = read_factor(H, "H", shapes.of(H_SIDE), shapes.dtype)
    screen = is_traced(check_entries(job.X, weights, allow_negative)) and not allow_negative
    name_unobserved(job.X, weights, shapes[:2], table.names, columns_too=False)
    if typical is not None:
        typical = non_negative(typical, "typical").astype(shapes.dtype)
        if typical.shape != (len(H),):
            raise ValueError(
                f"typical needs one coefficient for each of {len(H)} components, such as "
                f"fit.W.mean(axis=0), but has shape {typical.shape}."
            )
    quiet = return_solved or is_traced(tol) or tol == 0
    tol = scalar(objective.loss.row_tol if tol is None else tol, "tol").astype(shapes.dtype)
    finishes = is_built_in(job.solver) and not restrictions(job.objective, W_SIDE)
    limit = ROW_LIMIT if finishes else job.solver.max_steps
    job = replace(
        job,
        objective=without_unseen_features(job.objective.without_penalties(on=["H"]), H),
        rule=StoppingRule(tol, 0.0, read_steps(limit if max_steps is None else max_steps)),
        valid=job.valid & all_non_negative((H, typical)),
        new_rows=NewRows(H, typical),
    )
    W, solved, all_solved = on_devices(job.X, _coefficients, _by_sample)(job, H, screen)
    if not (quiet or possibly(all_solved)):
        visible = isinstance(solved, np.ndarray) or solved.is_fully_addressable
        rows = numbered("row", np.flatnonzero(~np.asarray(solved))) if visible else "rows"
        warnings.warn(
            f"transform did not solve {rows} to its tolerance. Raise max_steps, or use float64.",
            RuntimeWarning,
            stacklevel=2,
        )
    return (as_jax(W), as_jax(solved)) if return_solved else as_jax(W)


def without_unseen_features(objective: Objective, H: Array) -> Objective:
    """A feature that no component holds cannot be predicted. Under a barrier, it would drown the others."""
    if not (loss := objective.loss).barrier:
        return objective
    H = (jnp if is_traced(H) else np).asarray(H)
    seen = (loss.floor * H.mean(axis=1, keepdims=True) < H).any(axis=0)
    if not is_traced(seen) and seen.all():
        return objective
    return objective.with_weights((loss.weights or Weights()).times(columns=seen.astype(H.dtype)))


_by_sample = operator.itemgetter(0, 1)


def _coefficients(job: Job, H: Factor, screen: bool) -> tuple[Array, Array, Flag]:
    given, held = constant((job, H))
    problem = given.problem()
    W, unsolved = solve_new_rows(
        problem, given.solver, (held, held), given.rule.tol, given.rule.max_steps, warm=False
    )
    if is_tracing():
        (W, _), _ = as_solution(IMPLICIT, job, (W, H), jnp.zeros((), W.dtype))
    if W.shape[1] > job.shapes.samples:  # padding is cut off on the host, which then does the rest
        return _screened(None, *resized((fetch(W), unsolved), job.shapes.samples), job.valid, screen)
    return program(_screened)(problem.X if is_tracing() else None, W, unsolved, job.valid, screen)


def _screened(
    X: Matrix | None, W: Factor, unsolved: Array, valid: Flag, screen: bool
) -> tuple[Array, Array, Flag]:
    """Rows become NaN if they failed, or an unchecked `X` is not finite or, to `screen`, negative there."""
    xp = array_module()
    good = valid & xp.isfinite(W).all(axis=0)
    if X is not None:
        good &= jnp.isfinite(X.row_sums(lambda x: jnp.where(x < 0, jnp.nan, x) if screen else x))
    solved = ~unsolved & good
    return xp.where(good[:, None], W.T, np.nan), solved, (~solved).sum(dtype=W.dtype) == 0
