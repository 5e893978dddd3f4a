"""Many fits in one call: a grid of hyperparameters, several ranks and several starts."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..data import Stored, Weights, as_matrix, as_source, as_stored, as_weights, memory_limit, require_memory
from ..fit import Fit, Status, factorize, start_in_order
from ..inputs import KeyLike, MatrixLike, PathLike, Table, read_key, whole_number
from ..numerics import Real
from ..objectives import FROBENIUS, Objective, frobenius
from ..weights import comparable_error
from ..weights import holdout as split
from .checkpoints import Checkpoint
from .fingerprints import fingerprint, surroundings
from .members import Design, Member, OfFunction, OfObjectives, Options, objectives_by_rank

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("rank", "start", "objective", "loss", "heldout", "score", "steps", "status")
# The default budget for a batch, as a share of the device's memory.
MEMORY_SHARE = 0.25


def failed(fit: Fit) -> bool:
    return fit.status not in (Status.CONVERGED, Status.MAX_STEPS)


@dataclass(frozen=True, repr=False)
class Sweep:
    """The result of `sweep`: all its fits, a table that compares them, and the best one.

    A setting is one rank with one value of each parameter in the grid.

    Attributes:
        fits: Every `Fit`, with NumPy arrays as factors. `fits[i]` belongs to row `i` of `table()`. With a
            hold-out, these were fitted without the hidden entries.

    Example:
        ```python
        result = jnmf.sweep(X, 3, restarts=3)
        print(result.table()[["start", "objective", "status"]])
        H = result.best.H
        ```
    """

    fits: list[Fit]
    _design: Design
    _heldout: list[float] | None
    _scores: list[float] | None
    _refit: Callable[[Member, Fit], Fit]

    def table(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each fit.

        It has a column for each parameter of the grid, and these:

        - `rank` and `start`: the rank, and the number of the start, counting from 0.
        - `objective` and `loss`: the fit's `value` and `loss`.
        - `heldout`: the error on the hidden entries, or NaN without a hold-out.
        - `score`: the result of the function `score`, if there was one.
        - `steps` and `status`: how many steps the fit took, and the name of its `Status`.
        """
        import pandas as pd

        table = pd.DataFrame(
            [self._design.points[m.point] for m in self._design.members], index=range(len(self.fits))
        )
        table["rank"], table["start"] = (
            [m.rank for m in self._design.members],
            [m.start for m in self._design.members],
        )
        table["objective"], table["loss"] = (
            [float(f.value) for f in self.fits],
            [float(f.loss) for f in self.fits],
        )
        table["heldout"] = self._heldout or np.nan
        if self._scores is not None:
            table["score"] = self._scores
        table["steps"], table["status"] = (
            [int(f.steps) for f in self.fits],
            [f.status.name for f in self.fits],
        )
        return table

    def best_starts(self) -> list[int]:
        """Return, for each setting, the row of `table()` whose start reached the lowest objective.

        Fits that collapsed, diverged or had invalid input are left out, as is a setting with no others.
        """
        settings: dict[tuple[int, int], list[int]] = {}
        for m in self._design.members:
            if not failed(self.fits[m.index]):
                settings.setdefault((m.point, m.rank), []).append(m.index)
        return [min(rows, key=lambda i: self.fits[i].value) for rows in settings.values()]

    @property
    def best_index(self) -> int:
        """The row of `table()` that `best` comes from."""
        rows = self.best_starts()
        if len({(m.point, m.rank) for m in self._design.members}) > 1:
            if self._scores is None and self._heldout is None:
                raise ValueError(
                    "Objectives at different ranks or strengths cannot be compared. Pass sweep "
                    "holdout=0.1, or score= a function of a fit; or pick a row of result.fits."
                )
            costs = np.negative(self._scores) if self._scores is not None else np.array(self._heldout)
            rows = sorted((i for i in rows if not np.isnan(costs[i])), key=lambda i: costs[i])
        if not rows:
            raise ValueError("Every fit failed, or scored NaN. See the status in result.table().")
        return rows[0]

    @property
    def best_params(self) -> Options:
        """The parameters of the best setting by name, including its `rank`."""
        best = self._design.members[self.best_index]
        return self._design.points[best.point] | {"rank": best.rank}

    @functools.cached_property
    def best(self) -> Fit:
        """The best start of the best setting, as a `Fit` to all the data.

        The best setting has the highest score, or without a `score` the lowest held-out error. If there are
        several settings and neither of those, this raises a `ValueError`. After a hold-out, the fit to all
        the data is made on first use.
        """
        return self._refit(self._design.members[self.best_index], self.fits[self.best_index])

    def __repr__(self) -> str:
        return f"Sweep({len(self.fits)} fits, {sum(map(failed, self.fits))} failed)"


def sweep(
    X: MatrixLike,
    ranks: int | Iterable[int],
    make_objective: Callable[..., Objective] | Objective = frobenius,
    grid: Options | None = None,
    *,
    restarts: int = 1,
    holdout: float | None = None,
    score: Callable[[Fit], Real] | None = None,
    fit: Callable[..., Fit] | None = None,
    key: KeyLike = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Sweep:
    """Fit every combination of some ranks, a grid of parameters and several starts.

    The fits share compiled programs and run together, which is faster than a loop over `factorize`. A fit
    that fails does not stop the others, and is marked by its status.

    Args:
        X: The data, samples x features, in any form that `factorize` takes.
        ranks: One rank, or several.
        make_objective: A function that returns the objective. It is called with one value of each parameter
            in `grid`, as keyword arguments. Without a grid, an objective itself will do.
        grid: A dictionary from the name of each parameter to a list of its values, such as
            `{"strength": [0.1, 1.0]}`.
        restarts: The number of starts for each combination. All but the first are random.
        holdout: The fraction of the entries to hide from the fits. The error on those entries then decides
            which rank and parameters are best.
        score: A function that takes a `Fit` and returns a number that is higher for a better one. It decides
            which is best in place of the held-out error.
        fit: A function `(X, rank, key, **params)` that returns a `Fit`, such as `error_graph_nmf`, to run in
            place of `factorize` with an objective. With a hold-out it must take `weights=`, and its held-out
            error is the squared error.
        key: A JAX random key or an integer seed, for the starts and the hidden entries. Start `i` gets the
            key `jax.random.fold_in(key, i)`.
        memory: The bytes that the fits which run together may use. The default is a quarter of the device's
            memory.
        checkpoint: A folder in which finished fits are kept, so that the same call resumes after an
            interruption.
        progress: Whether to show a progress bar. By default it is shown only on a terminal.
        **options: Further arguments for `factorize`, or for `fit`. Here `init` must be a name, and applies
            only to the first start.

    Returns:
        A `Sweep`, which holds all the fits, a `table()` of them and the `best` one.

    Example:
        ```python
        def sparse_coefficients(strength):
            return jnmf.frobenius() + jnmf.l1(strength, on="W")

        result = jnmf.sweep(X, 3, sparse_coefficients, {"strength": [0.1, 1.0]}, holdout=0.1)
        print(result.best_params)
        ```
    """
    design = plan(X, ranks, grid, restarts, key, memory, options, densify=fit is None)
    X, options, members = design.X, design.options, design.members
    if fit is None:
        by_rank = objectives_by_rank(make_objective, design)
        objectives = by_rank[members[0].rank]
        given = objectives[0].loss.weights
    else:
        if make_objective is not frobenius:
            raise ValueError("Pass either make_objective or fit, not both.")
        objectives, given = [FROBENIUS], options.get("weights")
        if (weights := as_weights(given)) is not None and weights.names:
            given = options["weights"] = weights.in_order(design.table.names)
    train = test = None
    if holdout is not None:
        _check_holdout(fit)
        # All fits are scored alike: with the loss and the weights of the first.
        train, test = split(X, holdout, design.key, given)

    def hide(start: int, X: Stored, weights: Weights | None) -> tuple[Stored, Weights | None]:
        return X, train if weights is given else split(X, holdout, design.key, weights)[0]  # type: ignore[arg-type]

    def refit(m: Member, found: Fit) -> Fit:
        if fit is not None:
            return OfFunction(design, fit, None).call(m)
        return (
            found
            if holdout is None
            else factorize(X, m.rank, by_rank[m.rank][m.point], init=found, **options)
        )

    source = (
        OfObjectives(design, by_rank, None if holdout is None else hide)
        if fit is None
        else OfFunction(design, fit, train)
    )
    fits = collect(source, checkpoint, progress, (holdout, fit or objectives))
    if fit is not None:
        _check_restarts(members, fits)

    def each(measure: Callable[[Fit], Real]) -> list[float]:
        return [
            np.nan if f.status in (Status.DIVERGED, Status.INVALID_INPUT) else float(measure(f)) for f in fits
        ]

    errors = None if holdout is None else each(lambda f: comparable_error(X, f, test, objectives[0]))
    return Sweep(fits, design, errors, score and each(score), refit)


def plan(
    X: MatrixLike,
    ranks: int | Iterable[int],
    grid: Options | None,
    restarts: int,
    key: KeyLike,
    memory: float | None,
    options: Options,
    densify: bool = True,
) -> Design:
    ranks = list(
        dict.fromkeys(
            whole_number(rank, "Each rank", 1) for rank in (ranks if np.iterable(ranks) else [ranks])
        )
    )
    axes = {name: _axis(name, values) for name, values in (grid or {}).items()}
    table = Table.of(X)
    restarts, X = whole_number(restarts, "restarts", 1), as_matrix(table, "X", sharded=True)
    if not ranks:
        raise ValueError("ranks is empty. Give at least one.")
    count = np.prod([len(values) for values in axes.values()], dtype=float) * restarts
    require_memory(
        count * (sum(ranks) * sum(X.shape) * 4 + len(ranks) * 2_000),
        f"Keeping the factors of {count * len(ranks):,.0f} fits",
    )
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    places = itertools.product(range(len(points)), ranks, range(restarts))
    options = dict(options)
    if "fixed" in options:
        options["fixed"] = start_in_order(options["fixed"], table.names, "fixed")
    first_init = options.pop("init", None)
    if not isinstance(first_init, str | None):
        raise ValueError('Among many fits, init names the first start, such as "auto" or "random".')
    budget = MEMORY_SHARE * memory_limit() if memory is None else memory
    members = [Member(index, *place) for index, place in enumerate(places)]
    return Design(as_stored(X, densify), table, members, points, read_key(key), first_init, options, budget)


def _axis(name: str, values: MatrixLike) -> list[object]:
    if name in COLUMNS:
        raise ValueError(
            f'The grid cannot have a parameter "{name}", which is a column of the table. Rename it.'
        )
    if getattr(values, "ndim", None) == 1:
        values = values.tolist()
    found = [] if isinstance(values, str) or not np.iterable(values) else list(values)
    if not found:
        raise ValueError(f'grid["{name}"] must be a list of at least one value.')
    return found


def collect(
    source: OfObjectives | OfFunction, checkpoint: PathLike | None, progress: bool | None, arguments: object
) -> list[Fit]:
    """Every member's fit: from the checkpoint if it is there, and otherwise from the `source`.

    `arguments` are those of the call that its design does not hold.
    """
    from tqdm import tqdm

    design, fits, folder = source.design, {}, None
    if checkpoint is not None:
        X = as_source(as_matrix(design.table, "X", sharded=True)).astype(design.X.dtype, copy=False)
        grid = design.points, [(m.point, m.rank, m.start) for m in design.members]
        identity = fingerprint(
            arguments, X, grid, jax.random.key_data(design.key), design.first_init, design.options
        )
        folder = Checkpoint(
            checkpoint, identity, surroundings(source.fit) if isinstance(source, OfFunction) else None
        )
        fits = dict(folder.load())
        shapes = {m.index: ((X.shape[0], m.rank), (m.rank, X.shape[1])) for m in design.members}
        folder.require(all(shapes.get(index) == (fit.W.shape, fit.H.shape) for index, fit in fits.items()))
        source.confirm(folder, fits)
        if folder.needs_proof:
            folder.write_label()
    hidden = None if progress is None else not progress
    with (
        tqdm(total=len(design.members), initial=len(fits), unit="fit", disable=hidden) as progress_bar,
        contextlib.closing(source.run({m.index for m in design.members} - set(fits))) as results,
    ):
        for index, fit in results:
            fits[index] = fit
            if folder is not None:
                folder.save(index, fit)
            progress_bar.update()
    return [fits[m.index] for m in design.members]


def _check_holdout(fit: Callable[..., Fit] | None) -> None:
    if fit is None:
        return
    parameters = inspect.signature(fit).parameters.values()
    if not any(p.name == "weights" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise ValueError("For a hold-out, fit must take weights= and give them to its loss.")


def _check_restarts(members: list[Member], fits: list[Fit]) -> None:
    for first, second in ((fits[m.index - 1], fits[m.index]) for m in members if m.start == 1):
        if first.history.values[0] == second.history.values[0] and np.array_equal(first.H, second.H):
            raise ValueError(
                'The restarts are identical, since fit ignores its key. Have it pass init="random" '
                "and the key to factorize."
            )
