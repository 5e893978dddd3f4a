"""What each command does."""

import warnings

import jax
import matplotlib
import pandas as pd
from jaxtyping import ScalarLike

import jnmf

from ..cache import cache_compilations
from ..fit import Fit, objective_for
from ..inputs import EntryError, HostMatrix, Table
from ..labelled import Model
from ..objectives import Objective
from ..workflows import fit_once
from .inputs import Arguments, check_streaming, in_terms_of, objective_builder, read_data, read_weights, say
from .outputs import Results, check_folder

# What every workflow takes, under the names that the command's parameters have too.
FIT_OPTIONS = ("restarts", "key", "tol", "max_steps", "allow_negative")


class Task:
    """A table to factorize, with a method for each command that does so."""

    def __init__(
        self, arguments: Arguments, table: Table, weights: HostMatrix | None, results: Results
    ) -> None:
        self.arguments, self.table, self.results = arguments, table, results
        self.build = objective_builder(arguments, table.X, weights)
        # For a sweep these are lists, until it has found the best of each.
        strengths = arguments.named("alpha", "beta", "lam")
        self.strengths = {name: value for name, value in strengths.items() if value is not None}

    def masked(self, **strengths: ScalarLike) -> Objective:
        return objective_for(self.table, self.build(**strengths), nan_is_missing=True)

    def fit(self, rank: int | None = None) -> Fit:
        arguments, objective, rank = self.arguments, self.build(**self.strengths), rank or self.arguments.rank
        if not arguments.stream:
            return fit_once(self.table, rank, objective, progress=None, **arguments.named(*FIT_OPTIONS))
        options = arguments.named("block_rows", "tol", "allow_negative", "checkpoint")
        options |= {} if arguments.max_steps is None else {"max_passes": arguments.max_steps}
        return jnmf.factorize_stream(self.table.X, rank, objective, **options)

    def sweep(self) -> Fit:
        options = self.arguments.named(*FIT_OPTIONS, "holdout", "checkpoint")
        result = jnmf.sweep(self.table, self.arguments.ranks, self.masked, self.strengths, **options)
        best = result.best_params
        say(f"Lowest held-out error: {', '.join(f'{name} {value:g}' for name, value in best.items())}.")
        self.results.add("Sweep", jnmf.plot.sweep(result), "sweep.csv", result.table())
        self.strengths = {name: best[name] for name in self.strengths}
        return result.best

    def rank(self) -> Fit:
        ranks, options = self.arguments.ranks, self.arguments.named(*FIT_OPTIONS, "holdout", "checkpoint")
        result = jnmf.select_rank(self.table, ranks, self.masked(**self.strengths), **options)
        edge = " It is the highest that was tried, so try higher ones." if result.rank == max(ranks) else ""
        say(f"Recommended rank: {result.rank}.{edge}")
        self.results.add("Choice of rank", jnmf.plot.rank_selection(result), "ranks.csv", result.table())
        return self.fit(result.rank)

    def consensus(self) -> Fit:
        objective = self.masked(**self.strengths)
        options = self.arguments.named(*FIT_OPTIONS, "resample", "checkpoint")
        result = jnmf.consensus(self.table, self.arguments.rank, objective, **options)
        kept, least = result.kept.sum(), result.stability.min()
        say(f"Kept {kept} of {self.arguments.restarts} runs. The least stability is {least:.2f}.")
        names = Model(result.fit, objective).components
        table = pd.DataFrame({"component": names, "stability": result.stability, "spread": result.spread})
        picture = jnmf.plot.consensus_matrix(result) if len(result.W) > 2 else None
        self.results.add("Consensus", picture, "stability.csv", table)
        return result.fit

    def run(self, command: str) -> None:
        found: Fit = getattr(self, command)()
        arguments, table, stream = self.arguments, self.table, self.arguments.stream
        if found.status is jnmf.Status.COLLAPSED:
            raise ValueError("Every component came out zero. Use a smaller --beta or --alpha.")
        if found.status not in (jnmf.Status.CONVERGED, jnmf.Status.MAX_STEPS):
            raise ValueError(f"The fit failed as {found.status.name}. Rescale the data, or try another loss.")
        ending = "Converged after" if found.converged else "Warning: not converged after (see --max-steps)"
        say(f"{ending} {found.steps} {'pass(es)' if stream else 'steps'}, at a loss of {found.loss:.6g}.")
        if found.dead.any():
            say(f"Warning: {found.dead.sum()} components are zero. A lower rank would do.")
        model = Model(found, self.build(**self.strengths), table.samples, table.features, arguments.layer)
        settings = {"loss function": arguments.loss, **self.strengths}
        self.results.add_model(model, None if stream else table.X, settings)


def _transform(arguments: Arguments, model: Model, table: Table, weights: HostMatrix | None) -> pd.DataFrame:
    loss = model.objective.loss
    if loss.tied_to_rows and weights is None:
        raise ValueError("The model was fitted with weights. Give these samples' --weights or --uncertainty.")
    terms = tuple(term for term in model.objective.terms if term is loss or not term.tied_to_rows)
    if len(terms) < len(model.objective.terms):
        say("Penalties over the training samples, such as their graph, are left out.")
    objective = Objective(terms)
    if weights is not None:
        objective = objective.with_weights(jnmf.frobenius(weights).loss.weights)
    return model.transform(table, objective, same_rows=True, allow_negative=arguments.allow_negative)


def run(name: str, values: dict[str, object]) -> None:
    arguments = Arguments(**values)
    if name == "fit":
        check_streaming(arguments)
    inputs = [arguments.file, arguments.weights, arguments.uncertainty, arguments.model]
    check_folder(arguments.out, arguments.force, inputs)
    matplotlib.use("Agg")
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        cache_compilations()
    model = None
    if arguments.model is not None:
        model = jnmf.load(arguments.model / "model.jnmf" if arguments.model.is_dir() else arguments.model)
        if arguments.layer is None and model.layer is not None and arguments.file.suffix.lower() == ".h5ad":
            arguments.layer = model.layer
            say(f"Reading the layer {model.layer!r}, which the model was fitted to. --layer picks another.")
    table, summary = read_data(arguments, model and model.features)
    results = Results(summary)
    try:
        with warnings.catch_warnings(action="default", category=RuntimeWarning):
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
            weights = read_weights(arguments, table)
            if model is None:
                Task(arguments, table, weights, results).run(name)
            else:
                results.tables["W.csv"] = _transform(arguments, model, table, weights)
    except EntryError as error:
        raise in_terms_of(table, error) from None
    say(f"Wrote {', '.join(results.write(arguments.out, arguments.force))} to {arguments.out}.")
