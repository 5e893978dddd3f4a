"""How a fit is differentiated."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ..data import on_devices
from ..numerics import ROUNDING, Factor, epsilon, root, with_derivative_of
from ..objectives import H_SIDE, SIDES, W_SIDE, LossTerm, Pair, Problem, restrictions
from ..programs import Skeleton, large_program, split_arrays
from ..solvers import independence, precise_solver
from .coefficients import solve_new_rows
from .job import Job, by_sample, report
from .loop import State, Walk, check, iterate, one_step, start
from .result import Fit
from .sensitivity import gradients_at, sensitivity, snap, step_to
from .stopping import STRIDE, StoppingRule, next_check

# Components count as dependent if their `independence` is under this many rounding errors.
DEPENDENT_ROUNDINGS = 100


@dataclass(frozen=True)
class Implicit:
    """Differentiate a fit as a converged solution. This is the default `adjoint` of `factorize`.

    The derivative comes from the conditions that hold at a minimum, so its memory does not grow with the
    number of steps. A loosely converged fit would give a poor derivative, so a copy of the factors is first
    converged further. The factors that the fit returns do not change.

    Args:
        tol: The `kkt` to which that copy is converged. The default is 1e-5 for the squared loss, and 1e-4 for
            the others.
        max_steps: The most steps to take for that.
        max_iterations: The most conjugate-gradient iterations to take in the linear solve for the derivative.

    Example:
        ```python
        def least_loss(X):
            return jnmf.factorize(X, 3, adjoint=jnmf.Implicit(tol=1e-4)).value

        slope = jax.grad(least_loss)(X)
        ```
    """

    tol: float | None = None
    max_steps: int = 5_000
    max_iterations: int = 2_000

    def tol_for(self, loss: LossTerm) -> float:
        return self.tol or (1e-5 if loss.squared else 1e-4)


@dataclass(frozen=True)
class Unrolled:
    """Differentiate a fit through its steps, for a fit that is cut short on purpose.

    With this `adjoint`, `factorize` takes exactly `max_steps` steps (100 by default) and does not use `tol`.
    The derivative is that of those steps and of the start. Its memory grows with the number of steps. It
    takes no arguments, and cannot be used with the solver `ALS`.

    Example:
        ```python
        def loss_after_five_steps(X):
            return jnmf.factorize(X, 3, max_steps=5, adjoint=jnmf.Unrolled()).value

        gradient_of = jax.grad(loss_after_five_steps)  # a function of X
        ```
    """


def constant[Tree](tree: Tree) -> Tree:
    """`stop_gradient` that leaves concrete leaves concrete."""
    return jax.tree.map(lambda a: lax.stop_gradient(a) if isinstance(a, jax.core.Tracer) else a, tree)


def run_unrolled(job: Job, steps: int) -> Fit:
    if not job.solver.unrolls:
        raise ValueError(
            f"{type(job.solver).__name__} cannot be unrolled, as its half-steps have no fixed "
            "length. Use HALS(), or adjoint=Implicit()."
        )
    return on_devices(job.X, _unrolled, by_sample)(job, steps)


@large_program
def _unrolled(job: Job, steps: int) -> Fit:
    """`iterate`, in loops of fixed length that reverse mode can differentiate."""
    problem, solver = job.problem(), job.solver
    state = job.first_state(problem)
    last_step = state.steps + steps

    def stretch(state: State, _: None) -> tuple[State, None]:
        due = jnp.minimum(next_check(state.checked), jnp.minimum(state.steps + STRIDE, last_step))
        advance = functools.partial(one_step, problem.holding(state.anchor.parameters), solver, False)

        def once(walk: Walk, i: Array) -> tuple[Walk, None]:
            return lax.cond(state.steps + i < due, advance, lambda _, walk: walk, i, walk), None

        walk, _ = lax.scan(jax.checkpoint(once, prevent_cse=False), state.walk, jnp.arange(STRIDE))
        return check(problem, solver, job.rule, state.but(walk=walk, steps=due)), None

    # One stretch measures the start, and one may be cut short by a check.
    state, _ = lax.scan(jax.checkpoint(stretch, prevent_cse=False), state, length=steps // STRIDE + 3)
    fit, near = report(job, state), problem.holding(state.best.parameters)
    value = near.value(state.best.pair, loss := near.loss_at(state.best.pair).sum())
    return replace(fit, value=with_derivative_of(fit.value, value), loss=with_derivative_of(fit.loss, loss))


def with_derivatives(adjoint: Implicit, job: Job, fit: Fit) -> Fit:
    """The `fit`, with the derivatives that it has as the solution of the `job`."""
    pair, value = as_solution(adjoint, job, (fit.W.T, fit.H), fit.value)
    problem = job.problem()
    if problem.shrinkage is None and not problem.loss.estimates:
        loss = with_derivative_of(fit.loss, value - problem.penalty(pair))
    else:
        parameters = problem.parameters_at(pair)
        loss = with_derivative_of(fit.loss, problem.holding(parameters).loss_at(pair).sum())
        fit = fit.but(dispersion=jax.tree.map(with_derivative_of, fit.dispersion, parameters.dispersion))
    return replace(fit, W=pair[W_SIDE].T, H=pair[H_SIDE], value=value, loss=loss)


def as_solution(adjoint: Implicit, job: Job, pair: Pair, value: Array) -> tuple[Pair, Array]:
    """`pair` and its `value`, with their derivatives. For new rows, `H` is given and not solved for."""
    arrays, skeleton = split_arrays(
        replace(job, init="auto", key=None, rule=constant(job.rule), solver=constant(job.solver))
    )
    return _solution(adjoint, skeleton, arrays, pair, value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solution(
    adjoint: Implicit, skeleton: Skeleton, arrays: list[Array], pair: Pair, value: Array
) -> tuple[Pair, Array]:
    return pair, value


@functools.partial(_solution.defjvp, symbolic_zeros=True)
def _solution_jvp(adjoint: Implicit, skeleton: Skeleton, primals: PyTree, tangents: PyTree) -> PyTree:
    arrays, pair, _ = primals
    moving = _moving((tangents[0], tangents[1][H_SIDE]))
    return _solution(adjoint, skeleton, *primals), _tangents(adjoint, skeleton, arrays, pair, moving)


def _moving(tangents: PyTree) -> list[Array | None]:
    """The leaves, with `None` for those that are known to be zero, so they cost nothing."""
    zero = jax.custom_derivatives.SymbolicZero
    leaves = jax.tree.leaves(tangents, is_leaf=lambda t: isinstance(t, zero))
    return [None if isinstance(t, zero) or t.dtype == jax.dtypes.float0 else t for t in leaves]


def _pushforward[Result](fn: Callable[[PyTree], Result], point: PyTree, moving: list[Array | None]) -> Result:
    """The change of `fn(point)` for the changes in `moving`."""
    leaves, structure = jax.tree.flatten(point)

    def of_moving(values: list[Array | None]) -> Result:
        merged = [leaf if value is None else value for leaf, value in zip(leaves, values, strict=True)]
        return fn(jax.tree.unflatten(structure, merged))

    at = [None if t is None else leaf for leaf, t in zip(leaves, moving, strict=True)]
    return jax.jvp(of_moving, (at,), (moving,))[1]


@large_program
def _tangents(
    adjoint: Implicit, skeleton: Skeleton, arrays: list[Array], pair: Pair, moving: list[Array | None]
) -> tuple[Pair, Array]:
    job = skeleton.filled(arrays)
    sides = SIDES if job.new_rows is None else (W_SIDE,)
    held, held_pair = constant((job, pair))
    polished, kkt, uncertainty = (_polished_fit if sides == SIDES else _polished_rows)(
        adjoint, held, held_pair
    )
    polished = snap(held.problem().near(polished), polished, sides)
    if sides != SIDES:
        polished = polished[W_SIDE], pair[H_SIDE]
    # For higher derivatives, the polished point moves with the inputs too.
    polished, _ = as_solution(replace(adjoint, max_steps=0), job, polished, kkt.sum())

    steps = {s: step_to(job.problem(), polished, s) for s in sides if restrictions(job.objective, s)}

    def entered(problem: Problem, side: int, F: Factor) -> Factor:
        """It moves with its fixed entries and its constraints."""
        feasible = problem.feasible[side]
        return with_derivative_of(F, feasible.project(*steps[side])) if side in steps else feasible.enter(F)

    def conditions(point: tuple[list[Array], Array]) -> tuple[Pair, tuple[Array, ...], Array]:
        problem = skeleton.filled(point[0]).problem()
        W, H = polished[W_SIDE], polished[H_SIDE] if sides == SIDES else point[1]
        at = entered(problem, W_SIDE, W), entered(problem, H_SIDE, H)
        near = problem.near(at)
        read = problem.pinned(at) if H_SIDE in steps else at  # where the penalties are read
        return at, gradients_at(near, at, sides), near.value(read, near.loss_at(read))

    # The objective is level in the factors, so its own change needs no solve.
    direct, forces, value = _pushforward(conditions, (arrays, pair[H_SIDE]), moving)
    changes = sensitivity(
        job.problem(), polished, sides, forces, direct, kkt, uncertainty, adjoint.max_iterations
    )
    moved = dict(zip(sides, changes, strict=True))
    return (direct[W_SIDE] + moved[W_SIDE], direct[H_SIDE] + moved.get(H_SIDE, 0)), value


def _polished_rows(adjoint: Implicit, job: Job, pair: Pair) -> tuple[Pair, Array, Array]:
    """`W` solved tightly, with each row's residual against its misfit and against its size."""
    problem, limit = job.problem(), np.int32(adjoint.max_steps)
    pair = (
        solve_new_rows(problem, job.solver, pair, adjoint.tol_for(problem.loss), limit, warm=True)[0],
        pair[H_SIDE],
    )
    (loss, gain), size = (
        problem.near(pair).subproblem(W_SIDE, pair).survey(pair[W_SIDE]),
        problem.sizes[W_SIDE],
    )
    return (
        pair,
        root(gain / jnp.maximum(size.misfit(loss), 1e-37)),
        root(gain / jnp.maximum(size.mass, 1e-37)),
    )


def _polished_fit(adjoint: Implicit, job: Job, pair: Pair) -> tuple[Pair, Array, Array]:
    """The pair solved tightly, with its residual against the misfit and against the data's size."""
    problem, solver = job.problem(), precise_solver(job.solver, job.objective)
    near = problem.near(pair)
    size, loss = near.sizes[W_SIDE].total(), near.loss_at(pair).sum()
    share = root(size.misfit(loss) / jnp.maximum(size.mass, 1e-37))
    reachable = jnp.maximum(adjoint.tol_for(problem.loss), ROUNDING * epsilon(loss) / share)
    rule = StoppingRule(reachable, jnp.inf, np.int32(adjoint.max_steps))

    def stage(extra: Array, state: State) -> State:
        # The residual cannot see the flattest directions, which shape the derivative most. They
        # keep converging, so the steps go on for half as long again.
        last_step = jnp.where(extra, jnp.minimum(state.steps * 3 // 2, rule.max_steps), rule.max_steps)
        state = state.but(last_step=last_step, finished=np.False_)
        return iterate(problem, solver, rule._replace(tol=jnp.where(extra, 0, reachable)), state)

    best = lax.fori_loop(0, 2, stage, start(problem, solver, rule, pair)).best
    # Components that are dependent to within rounding have no unique solution, however small the residual.
    blur = DEPENDENT_ROUNDINGS * epsilon(loss)
    dependent = jnp.minimum(*map(independence, best.pair)) < blur
    return best.pair, best.score.kkt, jnp.maximum(best.score.kkt * share, blur * dependent)
