"""`factorize` and `transform`."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..data import check_entries
from ..data.checks import all_non_negative, as_real, is_traced, whole_number
from ..data.shards import over_devices
from ..objectives.losses import FROBENIUS, scalar
from ..objectives.problem import SIDES
from ..objectives.terms import H_SIDE, W_SIDE, Objective
from ..solvers import Solver
from . import solve
from .adjoint import Implicit, Rule, Unrolled, constant, like, solution
from .arguments import read_factor, read_problem, read_steps
from .job import Job
from .result import Fit, Status
from .solve import ROW_LIMIT, Controls, Inputs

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
        X: Samples x features: a NumPy or JAX array, a SciPy sparse matrix, a DataFrame, or a
            result of `prepare` or `shard`. float32 is kept; other types become JAX's default float.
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
        tol: Stop once `fit.kkt` is this small. The default depends on the loss. With `0`, exactly
            `max_steps` steps are taken and nothing more is done.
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
        loss = like(fit.loss, value, *(-term.value(pair) for term in inputs.objective.penalties))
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
    allow_negative: bool = False,
) -> Array:
    """The coefficients `W` that minimise `objective(X, W, H)` for given components `H`.

    Unless a term couples the rows, each row's result is independent of the others. A row that
    failed, such as a traced one holding NaN, is all NaN.

    Args:
        X: Samples x features, in any form that `factorize` takes.
        H: The components, rank x features.
        objective: As in `factorize`. Terms on `H` alone are constant, and ignored.
        tol: The bound on each row's stationarity residual. The default depends on the loss.
        max_steps: The most iterations to take.
        same_rows: Confirms that entry weights, row weights or a sample graph in `objective` were
            built for this `X`. Without it they are refused, as those of a fit mean nothing here.
        allow_negative: Accept negative entries in `X`.
    """
    H = as_real(H, "H")
    if H.ndim != 2 or len(H) == 0:
        raise ValueError(f"H must be rank x features, but has shape {H.shape}. Pass fit.H.")
    tied = [t.name for t in getattr(objective, "terms", ()) if t.tied_to_rows]
    if tied and not same_rows:
        raise ValueError(
            f"The objective holds values for particular rows, in {' and '.join(tied)}. Leave out "
            "those of the training rows; or build them for this X and pass same_rows=True."
        )
    stored, objective, shapes = read_problem(X, len(H), objective, allow_negative)
    H = read_factor(H, "H", shapes.of(H_SIDE), shapes.dtype)
    kept = tuple(t for t in objective.terms if W_SIDE in getattr(t, "sides", (W_SIDE,)))
    checked = check_entries(stored, objective.loss.weights, allow_negative)
    valid = objective.valid() & all_non_negative(H)
    tol = scalar(objective.loss.row_tol if tol is None else tol, "tol").astype(shapes.dtype)
    controls = Controls(None, tol, read_steps(ROW_LIMIT if max_steps is None else max_steps), valid)
    screen = is_traced(checked)
    return _transform(
        Inputs(stored, Objective(kept), (None, None)), H, controls, screen and not allow_negative
    )


@jax.jit(static_argnums=3)
def _transform(inputs: Inputs, H: Array, controls: Controls, screen: bool) -> Array:
    return over_devices(inputs.X, functools.partial(_coefficients, screen), inputs, H, controls)[0]


def _coefficients(screen: bool, inputs: Inputs, H: Array, controls: Controls) -> tuple[Array, None]:
    W = solve.coefficients(constant(inputs), constant(H), constant(controls.tol), controls.max_steps)
    (W, _), _ = solution(Rule(IMPLICIT, None, (W_SIDE,)), inputs, (W, H), jnp.zeros((), W.dtype))
    X = inputs.problem(None).X
    sums = X.row_sums(lambda x: jnp.where(x < 0, jnp.nan, x) if screen else x)
    good = controls.valid & jnp.isfinite(sums) & jnp.isfinite(W).all(axis=0)
    return jnp.where(good[:, None], W.T, jnp.nan), None
