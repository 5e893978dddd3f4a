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

    Args:
        X: Samples x features: a NumPy or JAX array, a SciPy sparse matrix, a table, an AnnData, or a
            result of `io.read`, `prepare` or `shard`. float32 is kept; other types become JAX's default
            float. Other arguments that carry names are aligned with those of `X`.
        rank: The number of components.
        objective: A loss plus any penalties.
        solver: `None` picks the fastest that can minimise the objective.
        init: `"auto"`, `"nndsvd"`, `"random"` or `"spa"`; a pair `(W, H)` to start from; or an
            earlier `Fit`, which is continued exactly.
        key: A JAX key or an integer, for `init="random"`. `None` is a fixed key.
        normalize: `"auto"` holds each row of `H` at unit length, as part of the problem, unless
            the objective has its own hold on scale. `"H"` always does, and `None` never.
        fixed: Known components: the first rows of `H`, with NaN in any entry to be learnt. A pair
            `(W, H)` fixes entries of both factors; either may be `None`.
        tol: Stop once `fit.kkt` is this small and the objective has levelled off, by a bound in
            proportion. The default depends on the loss. With `0`, exactly `max_steps` steps are taken
            and nothing more is done.
        max_steps: The most steps to take in this call. The default depends on the solver.
        adjoint: How the fit is differentiated.
        allow_negative: Accept negative entries in `X`, as noisy measurements have.

    Raises:
        ValueError: For bad input. Traced input that is bad sets `fit.status` instead.
    """
    options: dict[str, Any] = {"solver": solver, "init": init, "key": key, "normalize": normalize}
    options |= {"fixed": fixed, "tol": tol, "max_steps": max_steps, "allow_negative": allow_negative}
    job = read_job(X, rank, objective, may_pad=isinstance(adjoint, Implicit), **options)
    if isinstance(adjoint, Unrolled):
        steps = whole_number(UNROLLED_STEPS if max_steps is None else max_steps, "max_steps", 0)
        fit = run_unrolled(job, steps)
    elif not isinstance(adjoint, Implicit):
        raise ValueError(f"adjoint must be jnmf.Implicit() or jnmf.Unrolled(), not {adjoint!r}.")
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
    """The coefficients `W` that minimise `objective(X, W, H)` for given components `H`.

    Unless a term couples the rows, each row's result is independent of the others. A row that
    failed, such as a traced one holding NaN, is all NaN. Rows that are not solved within `max_steps`
    are named in a warning.

    Args:
        X: Samples x features, in any form that `factorize` takes.
        H: The components, rank x features. If they and `X` both name their features, those are matched.
        objective: As in `factorize`. Terms on `H` alone are constant, and ignored.
        solver: One of your own. The built-in ones all lead to the same `W`, so the fastest stands in.
        tol: The bound on each row's stationarity residual. The default depends on the loss.
        max_steps: The most iterations to take.
        same_rows: Confirms that entry weights, row weights or a sample graph in `objective` were
            built for this `X`. Without it they are refused, as those of a fit mean nothing here.
        typical: The coefficients of a typical sample, such as `fit.W.mean(axis=0)`, towards whose shape
            missing cells are drawn. The default is equal shares of all the components.
        allow_negative: Accept negative entries in `X`.
        return_solved: Return `(W, solved)`, with a flag for each row in place of the warning, which
            traced input cannot give.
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
