"""Learning an objective's hyperparameters by gradient descent on held-out error."""

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..data import Stored, Weights, as_matrix, prepare
from ..fit import Fit, Implicit, factorize, objective_for, start_in_order
from ..inputs import KeyLike, MatrixLike, Table, UnobservedWarning, non_negative, whole_number
from ..numerics import AnyArray
from ..objectives import Objective, Pair
from ..weights import comparable_error
from ..weights import holdout as split

if TYPE_CHECKING:
    import optax

# Adam on logarithms: a step changes each value by up to about 30%.
LEARNING_RATE = 0.25
# Each step starts from the last one's factors, so a little polishing at a time is enough.
ADJOINT = Implicit(tol=1e-4, max_steps=500, max_iterations=300)


class Tuned(NamedTuple):
    """The best `params` seen, their `fit` to all the data, and the held-out error at each step."""

    params: dict[str, np.ndarray]
    fit: Fit
    errors: np.ndarray


def tune(
    X: MatrixLike,
    rank: int,
    make_objective: Callable[..., Objective],
    params: Mapping[str, ArrayLike],
    *,
    holdout: float = 0.1,
    steps: int = 40,
    optimizer: "optax.GradientTransformation | None" = None,
    key: KeyLike = None,
    **options: Any,
) -> Tuned:
    """Minimise the held-out error of `factorize(X, rank, make_objective(**params))` over `params`.

    Args:
        params: Positive starting values by name, numbers or arrays. Their logarithms are learnt.
        holdout: The fraction of the entries that is hidden from the fits, to score them on.
        steps: How many fits to try.
        optimizer: An Optax optimiser. The default is Adam.
        key: Chooses the hidden entries, and a random start if there is one.
        options: Passed on to `factorize`.
    """
    import optax  # slow to import

    start = {name: non_negative(value, name) for name, value in params.items()}
    if not start or not all(np.all(value > 0) for value in start.values()):
        raise ValueError(
            "params needs at least one value, and all must be positive: their logarithms are learnt."
        )
    steps, optimizer = whole_number(steps, "steps", 1), optimizer or optax.adam(LEARNING_RATE)
    adjoint = options.pop("adjoint", ADJOINT)

    table = Table.of(X)
    X = as_matrix(table, "X", sharded=True)
    for name in {"init", "fixed"} & set(options):
        options[name] = start_in_order(options[name], table.names, name)

    def build(values: Mapping[str, AnyArray]) -> Objective:
        return objective_for(table, make_objective(**values))

    def weights(objective: Objective) -> tuple[Weights, Weights]:
        return split(X, holdout, key, objective.loss.weights)

    first = build(start)
    # The test weights stay as they were at the start, or learning could shrink the yardstick.
    train, test = weights(first)
    with warnings.catch_warnings(action="ignore", category=UnobservedWarning):  # the last fit names its own
        fit = factorize(X, rank, first.with_weights(train), key=key, **options)
    options.pop("init", None)

    def log_error(logs: dict[str, Array], X: Stored, test: Weights, pair: Pair) -> tuple[Array, Pair]:
        objective = build(jax.tree.map(jnp.exp, logs))
        fit = factorize(
            X, rank, objective.with_weights(weights(objective)[0]), init=pair, adjoint=adjoint, **options
        )
        return jnp.log(comparable_error(X, fit, test, first)), (fit.W, fit.H)

    @jax.jit
    def step(logs: dict[str, Array], state: optax.OptState, X: Stored, test: Weights, pair: Pair) -> PyTree:
        (value, pair), slope = jax.value_and_grad(log_error, has_aux=True)(logs, X, test, pair)
        updates, state = optimizer.update(slope, state, logs)
        return optax.apply_updates(logs, updates), state, pair, jnp.exp(value)

    logs, data, pair = jax.tree.map(jnp.log, start), prepare(X), (fit.W, fit.H)
    state, tried, errors = optimizer.init(logs), [], np.empty(steps)
    for i in range(steps):
        following, state, pair, errors[i] = jax.block_until_ready(step(logs, state, data, test, pair))
        tried.append(logs)
        if errors[i] <= np.nanmin(errors[: i + 1], initial=np.inf):
            best_pair = pair
        logs = following
    if np.isnan(errors).all():
        raise ValueError(
            "The held-out error is NaN at every step. Check the objective, and that X has entries to hide."
        )
    best = {name: np.exp(np.asarray(log)) for name, log in tried[np.nanargmin(errors)].items()}
    return Tuned(best, factorize(X, rank, build(best), init=best_pair, **options), errors)
