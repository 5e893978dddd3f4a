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
    """The result of `tune`.

    Attributes:
        params: The values, by name, that had the lowest held-out error.
        fit: The `Fit` to all the data with those values.
        errors: The held-out error at each step of the search.

    Example:
        ```python
        def sparse_coefficients(strength):
            return jnmf.frobenius() + jnmf.l1(strength, on="W")

        params, best_fit, errors = jnmf.tune(X, 3, sparse_coefficients, {"strength": 0.1}, steps=3)
        ```
    """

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
    """Learn the numbers in an objective, such as penalty strengths, by gradient descent on held-out error.

    Some entries of `X` are hidden. Each step fits the others with `make_objective(**params)`, and moves
    `params` along the gradient of the error on the hidden entries. Unlike a grid search with `sweep`, this
    can learn many numbers at once.

    Args:
        X: The data, samples x features, in any form that `factorize` takes.
        rank: The number of components.
        make_objective: A function that takes the `params` as keyword arguments and returns an `Objective`.
        params: The starting values by name, as numbers or arrays. They must be positive, because their
            logarithms are what is learnt.
        holdout: The fraction of the entries to hide.
        steps: How many gradient steps to take. Each needs one fit.
        optimizer: An Optax optimiser. The default is Adam with a learning rate of 0.25.
        key: A JAX random key or an integer seed, which chooses the hidden entries and any random start.
        **options: Further arguments for `factorize`.

    Returns:
        A `Tuned`, which holds the best values and their fit to all the data.

    Example:
        ```python
        def sparse_coefficients(strength):
            return jnmf.frobenius() + jnmf.l1(strength, on="W")

        tuned = jnmf.tune(X, 3, sparse_coefficients, {"strength": 0.1}, steps=3)
        print(tuned.params["strength"])
        ```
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
