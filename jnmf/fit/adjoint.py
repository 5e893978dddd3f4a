"""How a fit is differentiated."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics import epsilon, root
from ..objectives import H_SIDE, ROUNDING, SIDES, W_SIDE, Order, Pair
from ..solvers import default_solver, independence
from .coefficients import solve_new_rows
from .loop import Run, advance, begin, resume
from .sensitivity import sensitivity, snap
from .solve import Inputs
from .stopping import Tolerance

# Components count as dependent if their `independence` is under this many rounding errors.
DEPENDENT_ROUNDINGS = 100


@dataclass(frozen=True)
class Implicit:
    """Differentiate the conditions that hold at a solution. Memory does not grow with the steps.

    The derivative of a loosely converged fit is poor, so the rule first polishes its own copy of
    the factors. What the fit returns does not change.

    Attributes:
        tol: The `kkt` to polish to. The default is 1e-5 for a squared loss and otherwise 1e-4.
        max_steps: The limit on polishing steps.
        max_iterations: The limit on conjugate-gradient iterations.
    """

    tol: float | None = None
    max_steps: int = 5_000
    max_iterations: int = 2_000


@dataclass(frozen=True)
class Unrolled:
    """Take exactly `max_steps` steps, and differentiate through them, with checkpoints.

    This is the derivative of a truncated fit, start included.
    """


@dataclass(frozen=True)
class Rule:
    """An `Implicit` for one problem: `sides` are the factors that were solved for."""

    adjoint: Implicit
    order: Order
    sides: tuple[int, ...]


def constant(tree: Any) -> Any:
    """`stop_gradient` that leaves concrete leaves concrete."""
    return jax.tree.map(lambda a: lax.stop_gradient(a) if isinstance(a, jax.core.Tracer) else a, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solution(rule: Rule, inputs: Inputs, pair: Pair, value: Array) -> tuple[Pair, Array]:
    """`pair` and its `value`, with the derivatives that they have as the solution for `inputs`."""
    return pair, value


@functools.partial(solution.defjvp, symbolic_zeros=True)
def _solution_jvp(rule: Rule, primals: Any, tangents: Any) -> Any:
    inputs, pair, _ = primals
    moving = _moving((tangents[0], tangents[1][H_SIDE]))
    return solution(rule, *primals), _tangents(rule, inputs, pair, moving)


def _moving(tangents: Any) -> list[Any]:
    """The leaves, with `None` for those that are known to be zero, so they cost nothing."""
    zero = jax.custom_derivatives.SymbolicZero
    leaves = jax.tree.leaves(tangents, is_leaf=lambda t: isinstance(t, zero))
    return [None if isinstance(t, zero) or t.dtype == jax.dtypes.float0 else t for t in leaves]


def _pushforward(fn: Any, point: Any, moving: list[Any]) -> Any:
    """The change of `fn(point)` for the changes in `moving`."""
    leaves, structure = jax.tree.flatten(point)

    def of_moving(values: list[Any]) -> Any:
        merged = [leaf if value is None else value for leaf, value in zip(leaves, values, strict=True)]
        return fn(jax.tree.unflatten(structure, merged))

    at = [None if t is None else leaf for leaf, t in zip(leaves, moving, strict=True)]
    return jax.jvp(of_moving, (at,), (moving,))[1]


@jax.jit(static_argnums=0)
def _tangents(rule: Rule, inputs: Inputs, pair: Pair, moving: list[Any]) -> tuple[Pair, Array]:
    fixed_inputs, fixed_pair = constant((inputs, pair))
    polished, kkt, doubt = _polish(rule, fixed_inputs, fixed_pair)
    polished = snap(fixed_inputs.problem(rule.order).near(polished), polished, rule.sides)
    if rule.sides != SIDES:
        polished = polished[W_SIDE], pair[H_SIDE]
    # For higher derivatives, the polished point moves with the inputs too.
    again = replace(rule, adjoint=replace(rule.adjoint, max_steps=0))
    polished, _ = solution(again, inputs, polished, kkt.sum())

    def conditions(point: tuple[Inputs, Array]) -> tuple[Pair, tuple[Array, ...], Array]:
        problem = point[0].problem(rule.order)
        W, H = polished[W_SIDE], polished[H_SIDE] if rule.sides == SIDES else point[1]
        at = problem.feasible[W_SIDE].enter(W), problem.feasible[H_SIDE].enter(H)
        near = problem.near(at)
        gradients = tuple(near.half(side, at).gradient(at[side]) for side in rule.sides)
        return (at, gradients, problem.value(at, problem.X.reduce(*at, problem.loss.entries)[0]))

    # The objective is level in the factors, so its own change needs no solve.
    direct, forces, value = _pushforward(conditions, (inputs, pair[H_SIDE]), moving)
    limit = rule.adjoint.max_iterations
    changes = sensitivity(inputs.problem(rule.order), polished, rule.sides, forces, kkt, doubt, limit)
    moved = dict(zip(rule.sides, changes, strict=True))
    return (direct[W_SIDE] + moved[W_SIDE], direct[H_SIDE] + moved.get(H_SIDE, 0)), value


def _polish(rule: Rule, inputs: Inputs, pair: Pair) -> tuple[Pair, Array, Array]:
    """The pair solved tightly, with its residual against the misfit and against the data's size."""
    problem, objective = inputs.problem(rule.order), inputs.objective
    tol = rule.adjoint.tol or (1e-5 if problem.loss.squared else 1e-4)
    size, solver = problem.sizes[W_SIDE], default_solver(objective)
    if rule.sides != SIDES:
        pair = (
            solve_new_rows(problem, solver, pair, tol, rule.adjoint.max_steps, warm=True)[0],
            pair[H_SIDE],
        )
        loss, gain = problem.near(pair).half(W_SIDE, pair).survey(pair[W_SIDE])
        return (
            pair,
            root(gain / jnp.maximum(size.misfit(loss), 1e-37)),
            root(gain / jnp.maximum(size.mass, 1e-37)),
        )
    size = size.total()
    loss = problem.X.reduce(*pair, problem.loss.entries)[0].sum()
    share = root(size.misfit(loss) / jnp.maximum(size.mass, 1e-37))
    reachable = jnp.maximum(tol, ROUNDING * epsilon(loss) / share)
    limit = jnp.int32(rule.adjoint.max_steps)

    def stage(extra: Array, run: Run) -> Run:
        # The residual cannot see the flattest directions, which shape the derivative most. They
        # keep converging, so the steps go on for half as long again.
        end = jnp.where(extra, jnp.minimum(run.state.steps * 3 // 2, limit), limit)
        return advance(problem, solver, run, Tolerance(jnp.where(extra, 0, reachable), jnp.inf), end)

    run = lax.fori_loop(0, 2, stage, resume(begin(problem, solver, pair, None)))
    # Components that are dependent to within rounding have no unique solution, however small the residual.
    blur = DEPENDENT_ROUNDINGS * epsilon(loss)
    dependent = jnp.minimum(*map(independence, run.best)) < blur
    return run.best, run.score.kkt, jnp.maximum(run.score.kkt * share, blur * dependent)


@jax.custom_jvp
def like(value: Array, *parts: Array) -> Array:
    """`value`, with the derivative of the sum of `parts`."""
    return value


@like.defjvp
def _like_jvp(primals: Any, tangents: Any) -> Any:
    return like(*primals), sum(tangents[1:])
