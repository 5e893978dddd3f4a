"""`factorize` and `transform`."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data import Weights, check_entries, name_unobserved, over_devices
from ..inputs import Table, all_non_negative, as_real, non_negative, numbered, scalar, whole_number
from ..numerics import is_traced
from ..objectives import FROBENIUS, H_SIDE, SIDES, W_SIDE, Objective, Profile
from ..programs import program
from ..solvers import Solver, default_solver
from .adjoint import Implicit, Rule, Unrolled, constant, like, solution
from .alignment import objective_for, with_features
from .arguments import read_factor, read_problem, read_steps
from .coefficients import ROW_LIMIT, solve_new_rows
from .job import Job
from .result import Fit, Status
from .solve import Controls, Inputs

IMPLICIT = Implicit()
UNROLLED_STEPS = 100


def factorize(
    X: Any,
    rank: int,
    objective: Objective = FROBENIUS,
    *,
    solver: Solver | None = None,
    init: Any = "auto",
    key: Any = None,
    normalize: str | None = "auto",
    fixed: Any = None,
    tol: Any = None,
    max_steps: Any = None,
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
    job = Job.of(
        X,
        rank,
        objective,
        solver=solver,
        init=init,
        key=key,
        normalize=normalize,
        fixed=fixed,
        tol=tol,
        max_steps=max_steps,
        allow_negative=allow_negative,
    )
    if isinstance(adjoint, Unrolled):
        fit = _unrolled(job, max_steps).run()
    elif isinstance(adjoint, Implicit):
        fit = constant(job).run()
        if is_traced(job.inputs):
            fit = _differentiable(Rule(adjoint, job.plan.order, SIDES), job.inputs, fit)
    else:
        raise ValueError(f"adjoint must be jnmf.Implicit() or jnmf.Unrolled(), not {adjoint!r}.")
    custom = [term.name for term in objective.terms if term.is_custom]
    if custom and fit.status is Status.INVALID_INPUT:
        raise ValueError(
            f"The objective is NaN or infinite at the start. Check that {' and '.join(custom)} "
            "stays finite where entries are exactly zero: add an offset inside a logarithm or a "
            "divisor, or use jax.scipy.special.xlogy."
        )
    return fit


def _unrolled(job: Job, max_steps: Any) -> Job:
    if not job.plan.solver.unrolls:
        raise ValueError(
            f"{type(job.plan.solver).__name__} cannot be unrolled, as its half-steps have no fixed "
            "length. Use HALS(), or adjoint=Implicit()."
        )
    steps = whole_number(UNROLLED_STEPS if max_steps is None else max_steps, "max_steps", 0)
    return replace(job, plan=replace(job.plan, unrolled=steps))


@jax.jit(static_argnums=0)
def _differentiable(rule: Rule, inputs: Inputs, fit: Fit) -> Fit:
    def attach(inputs: Inputs, fit: Fit) -> tuple[Any, Fit]:
        pair, value = solution(rule, inputs, (fit.W.T, fit.H), fit.value)
        problem = inputs.problem(rule.order)
        if problem.shrinkage is None:
            loss = like(fit.loss, value, -problem.penalty(pair))
        else:
            loss = like(fit.loss, problem.X.reduce(*pair, problem.loss.entries)[0].sum())
        return replace(fit, W=pair[W_SIDE].T, H=pair[H_SIDE], value=value, loss=loss).apart()

    by_sample, rest = over_devices(inputs.X, attach, inputs, fit)
    return rest.joined(by_sample)


def transform(
    X: Any,
    H: Any,
    objective: Objective = FROBENIUS,
    *,
    tol: Any = None,
    max_steps: Any = None,
    same_rows: bool = False,
    typical: Any = None,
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
    tied = [t.name for t in getattr(objective, "terms", ()) if t.tied_to_rows]
    if tied and not same_rows:
        raise ValueError(
            f"The objective holds values for particular rows, in {' and '.join(tied)}. Leave out "
            "those of the training rows; or build them for this X and pass same_rows=True."
        )
    table, objective = with_features(Table.of(X), objective, components.features)
    stored, objective, shapes = read_problem(
        table.X, len(H), objective_for(table, objective), allow_negative, new_rows=True
    )
    H = read_factor(H, "H", shapes.of(H_SIDE), shapes.dtype)
    kept = tuple(t for t in objective.terms if W_SIDE in getattr(t, "sides", (W_SIDE,)))
    checked = check_entries(stored, objective.loss.weights, allow_negative)
    name_unobserved(stored, objective.loss.weights, table.names, columns_too=False)
    if typical is not None:
        typical = non_negative(typical, "typical").astype(shapes.dtype)
        if typical.shape != (len(H),):
            raise ValueError(
                f"typical needs one coefficient for each of {len(H)} components, such as "
                f"fit.W.mean(axis=0), but has shape {typical.shape}."
            )
    valid = objective.valid() & all_non_negative((H, typical))
    quiet = return_solved or is_traced(tol) or tol == 0
    tol = scalar(objective.loss.row_tol if tol is None else tol, "tol").astype(shapes.dtype)
    controls = Controls(None, tol, read_steps(ROW_LIMIT if max_steps is None else max_steps), valid)
    screen = is_traced(checked)
    inputs = Inputs(stored, _without_unseen_features(Objective(kept), H), (None, None))
    given = inputs, H, typical, controls
    for newton in (True,) if is_traced(given) else (False, True):
        (W, solved), all_solved = _transform(Solve(screen and not allow_negative, newton), *given)
        if not is_traced(all_solved) and all_solved:
            break
    if not (quiet or is_traced(all_solved) or all_solved):
        rows = numbered("row", np.flatnonzero(~np.asarray(solved))) if solved.is_fully_addressable else "rows"
        warnings.warn(
            f"transform did not solve {rows} to its tolerance. Raise max_steps, or use float64.",
            RuntimeWarning,
            stacklevel=2,
        )
    return (W, solved) if return_solved else W


def _without_unseen_features(objective: Objective, H: Any) -> Objective:
    """A feature that no component holds cannot be predicted. Under a barrier, it would drown the others."""
    loss, H = objective.loss, H if is_traced(H) else np.asarray(H)
    seen = (loss.floor * H.mean(axis=1, keepdims=True) < H).any(axis=0)
    if not loss.barrier or (not is_traced(seen) and seen.all()):
        return objective
    return objective.with_weights((loss.weights or Weights()).times(columns=seen.astype(H.dtype)))


class Solve(eqx.Module):
    """Whether a `transform` has to `screen` its rows for negative entries, and can take `newton` steps."""

    screen: bool = eqx.field(static=True)
    newton: bool = eqx.field(static=True)


@program
def _transform(solve: Solve, inputs: Inputs, H: Array, typical: Any, controls: Controls) -> tuple[Any, Array]:
    return over_devices(inputs.X, functools.partial(_coefficients, solve), inputs, H, typical, controls)


def _coefficients(
    solve: Solve, inputs: Inputs, H: Array, typical: Any, controls: Controls
) -> tuple[Any, Array]:
    inputs = inputs._replace(profile=Profile.of_components(H, typical))
    given, held, tol = constant((inputs, H, controls.tol))
    solver = default_solver(inputs.objective)
    W, unsolved = solve_new_rows(
        given.problem(None), solver, (held, held), tol, controls.max_steps, warm=False, newton=solve.newton
    )
    (W, _), _ = solution(Rule(IMPLICIT, None, (W_SIDE,)), inputs, (W, H), jnp.zeros((), W.dtype))
    X = inputs.problem(None).X
    sums = X.row_sums(lambda x: jnp.where(x < 0, jnp.nan, x) if solve.screen else x)
    good = controls.valid & jnp.isfinite(sums) & jnp.isfinite(W).all(axis=0)
    solved = good & ~unsolved
    return (jnp.where(good[:, None], W.T, jnp.nan), solved), (~solved).sum(dtype=W.dtype) == 0
