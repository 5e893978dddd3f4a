"""What each command does."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import matplotlib
import pandas as pd

import jnmf

from ..fit import objective_for
from ..inputs import EntryError
from ..io import Table
from ..objectives import Objective
from ..workflows import fit_once
from .cache import use_cache
from .inputs import check_streaming, in_terms_of, objective_builder, read_data, read_weights, say
from .outputs import Results, check_folder


@dataclass
class Task:
    a: SimpleNamespace
    table: Table
    build: Callable[..., Objective]
    results: Results

    @property
    def strengths(self) -> dict[str, Any]:
        return {
            name: value for name in ("alpha", "beta", "lam") if (value := getattr(self.a, name)) is not None
        }

    @property
    def options(self) -> dict[str, Any]:
        a = self.a
        return {
            "restarts": a.restarts,
            "key": a.seed,
            "tol": a.tol,
            "max_steps": a.max_steps,
            "allow_negative": a.allow_negative,
        }

    def masked(self, **strengths: Any) -> Objective:
        return objective_for(self.table, self.build(**strengths), nan_is_missing=True)


def fit(task: Task, rank: int | None = None) -> tuple[Any, dict[str, Any]]:
    a, X, objective = task.a, task.table.X, task.build(**task.strengths)
    if not a.stream:
        return fit_once(task.table, rank or a.rank, objective, progress=None, **task.options), task.strengths
    options = {name: getattr(a, name) for name in ("block_rows", "tol", "allow_negative", "checkpoint")}
    options |= {} if a.max_steps is None else {"max_passes": a.max_steps}
    return jnmf.factorize_stream(X, a.rank, objective, **options), task.strengths


def sweep(task: Task) -> tuple[Any, dict[str, Any]]:
    a = task.a
    result = jnmf.sweep(
        task.table,
        a.ranks,
        task.masked,
        task.strengths,
        holdout=a.holdout,
        checkpoint=a.checkpoint,
        **task.options,
    )
    best = result.best_params
    say(f"Lowest held-out error: {', '.join(f'{name} {value:g}' for name, value in best.items())}.")
    task.results.add("Sweep", jnmf.plot.sweep(result), "sweep.csv", result.table())
    return result.best, {name: best[name] for name in task.strengths}


def rank(task: Task) -> tuple[Any, dict[str, Any]]:
    a = task.a
    result = jnmf.select_rank(
        task.table,
        a.ranks,
        task.masked(**task.strengths),
        holdout=a.holdout,
        checkpoint=a.checkpoint,
        **task.options,
    )
    edge = " It is the highest that was tried, so try higher ones." if result.rank == max(a.ranks) else ""
    say(f"Recommended rank: {result.rank}.{edge}")
    task.results.add("Choice of rank", jnmf.plot.rank_selection(result), "ranks.csv", result.table())
    return fit(task, result.rank)


def consensus(task: Task) -> tuple[Any, dict[str, Any]]:
    a, objective = task.a, task.masked(**task.strengths)
    result = jnmf.consensus(
        task.table, a.rank, objective, resample=a.resample, checkpoint=a.checkpoint, **task.options
    )
    say(
        f"Kept {result.kept.sum()} of {a.restarts} runs. The least stability is {result.stability.min():.2f}."
    )
    names = jnmf.Model(result.fit, objective).components
    table = pd.DataFrame({"component": names, "stability": result.stability, "spread": result.spread})
    picture = jnmf.plot.consensus_matrix(result) if len(result.W) > 2 else None
    task.results.add("Consensus", picture, "stability.csv", table)
    return result.fit, task.strengths


def _factorize(name: str, a: SimpleNamespace, table: Table, weights: Any, results: Results) -> None:
    task = Task(a, table, objective_builder(a, table.X, weights), results)
    found, strengths = {"fit": fit, "sweep": sweep, "rank": rank, "consensus": consensus}[name](task)  # type: ignore[operator]
    if found.status is jnmf.Status.COLLAPSED:
        raise ValueError("Every component came out zero. Use a smaller --beta or --alpha.")
    if found.status not in (jnmf.Status.CONVERGED, jnmf.Status.MAX_STEPS):
        raise ValueError(f"The fit failed as {found.status.name}. Rescale the data, or try another loss.")
    ending = "Converged after" if found.converged else "Warning: not converged after (see --max-steps)"
    say(f"{ending} {found.steps} {'pass(es)' if a.stream else 'steps'}, at a loss of {found.loss:.6g}.")
    if found.dead.any():
        say(f"Warning: {found.dead.sum()} components are zero. A lower rank would do.")
    model = jnmf.Model(found, task.build(**strengths), table.samples, table.features, a.layer)
    results.add_model(model, None if a.stream else table.X, {"loss function": a.loss, **strengths})


def _transform(a: SimpleNamespace, model: Any, table: Table, weights: Any, results: Results) -> None:
    loss = model.objective.loss
    if loss.tied_to_rows and weights is None:
        raise ValueError("The model was fitted with weights. Give these samples' --weights or --uncertainty.")
    terms = tuple(term for term in model.objective.terms if term is loss or not term.tied_to_rows)
    if len(terms) < len(model.objective.terms):
        say("Penalties over the training samples, such as their graph, are left out.")
    objective = (
        Objective(terms)
        if weights is None
        else Objective(terms).with_weights(jnmf.frobenius(weights).loss.weights)
    )
    results.tables["W.csv"] = model.transform(
        table, objective, same_rows=True, allow_negative=a.allow_negative
    )


def run(name: str, arguments: dict[str, Any]) -> None:
    a = SimpleNamespace(**{"stream": False} | arguments)
    if name == "fit":
        check_streaming(a)
    check_folder(a.out, a.force, [a.file, a.weights, a.uncertainty, getattr(a, "model", None)])
    matplotlib.use("Agg")
    use_cache()
    model = None
    if name == "transform":
        model = jnmf.load(a.model / "model.jnmf" if a.model.is_dir() else a.model)
        if a.layer is None and model.layer is not None and a.file.suffix.lower() == ".h5ad":
            a.layer = model.layer
            say(f"Reading the layer {a.layer!r}, which the model was fitted to. --layer picks another.")
    table, summary = read_data(a, model and model.features)
    results = Results(summary)
    try:
        with warnings.catch_warnings(action="default", category=RuntimeWarning):
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
            weights = read_weights(a, table)
            if model is None:
                _factorize(name, a, table, weights, results)
            else:
                _transform(a, model, table, weights, results)
    except EntryError as error:
        raise in_terms_of(table, error) from None
    say(f"Wrote {', '.join(results.write(a.out, a.force))} to {a.out}.")
