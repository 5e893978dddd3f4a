"""The commands that make a model."""

from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import ScalarLike

import jnmf

from ..fit import Fit, objective_for
from ..inputs import HostMatrix, Table, listed, taken
from ..labelled import Model, numbered, prepare_input
from ..objectives import FROBENIUS, Objective
from ..workflows import fit_once, fit_with_batches
from .answers import Answer, add_q
from .inputs import Arguments, read_batches, say
from .known import fixed_components, names_with, reference_components
from .objective import objective_builder
from .outputs import Results

# The terminal names the components that a smaller share of the resamples found again.
WELL_FOUND = 0.8
# What every workflow takes, under the names that the command's parameters have too.
FIT_OPTIONS = ("restarts", "key", "tol", "max_steps", "allow_negative")


class Task:
    """A table to explain, with a method for each command that makes a model of it."""

    def __init__(
        self, arguments: Arguments, data: Table, weights: HostMatrix | None, results: Results
    ) -> None:
        self.arguments, self.data, self.results = arguments, data, results
        if arguments.block is not None and arguments.block >= data.X.shape[0]:
            raise ValueError(
                f"--block must be less than the number of samples, which is {data.X.shape[0]:,}."
            )
        self.weights = weights
        self.prepared = prepare_input(data, FROBENIUS, **arguments.named("variable_genes", "unit_variance"))
        self.table = self.prepared.table
        if (chosen := self.prepared.preparation.chosen) is not None:
            say(f"Kept the {chosen.sum():,} features that vary most.")
            weights = None if weights is None else taken(weights, None, np.flatnonzero(chosen))
        self.build = objective_builder(arguments, self.table.X, weights)
        # For a sweep these are lists, until it has found the best of each.
        self.strengths = arguments.given("alpha", "beta", "lam")
        self.fixed = fixed_components(arguments, self.prepared)
        self.reference = reference_components(arguments, data, self.table)

    def masked(self, **strengths: ScalarLike) -> Objective:
        return objective_for(self.table, self.build(**strengths), nan_is_missing=True)

    def options(self, *more: str) -> dict:
        fixed = {} if self.fixed is None else {"fixed": self.fixed.to_numpy()}  # else ranks share a program
        return self.arguments.named(*FIT_OPTIONS, *more) | fixed

    def model_of(self, found: Fit) -> Model:
        arguments = self.arguments
        if found.status is jnmf.Status.COLLAPSED:
            raise ValueError("Every component came out zero. Use a smaller --beta or --alpha.")
        if found.status not in (jnmf.Status.CONVERGED, jnmf.Status.MAX_STEPS):
            raise ValueError(f"The fit failed as {found.status.name}. Rescale the data, or try another loss.")
        ending = "Converged after" if found.converged else "Warning: not converged after (see --max-steps)"
        unit = "pass(es)" if arguments.stream else "steps"
        say(f"{ending} {found.steps} {unit}, at a loss of {found.loss:.6g}.")
        if found.dead.any():
            say(f"Warning: {found.dead.sum()} components are zero. A lower rank would do.")
        prepared = self.prepared._replace(objective=self.build(**self.strengths))
        model = Model.of(found, prepared, self.options().get("fixed"))
        return model if self.fixed is None else replace(model, names=names_with(self.fixed, len(found.H)))

    def fit(self) -> Model:
        arguments, objective, rank = self.arguments, self.build(**self.strengths), self.arguments.rank
        if (batch := read_batches(arguments, self.data, arguments.batch)) is not None:
            codes = numbered(batch, batch[:0])
            fit, factors = fit_with_batches(
                self.table, rank, objective, codes, progress=None, **self.options()
            )
            model = replace(self.model_of(fit), batch=batch, batch_factors=factors)
            self.results.tables["batch_factors.csv"] = model.batch_factors
            return model
        if not arguments.stream:
            return self.model_of(fit_once(self.table, rank, objective, progress=None, **self.options()))
        options = arguments.named("block_rows", "tol", "allow_negative", "checkpoint")
        options |= {} if arguments.max_steps is None else {"max_passes": arguments.max_steps}
        return self.model_of(jnmf.factorize_stream(self.table.X, rank, objective, **options))

    def sweep(self) -> Model:
        options = self.options("holdout", "checkpoint")
        result = jnmf.sweep(self.table, self.arguments.ranks, self.masked, self.strengths, **options)
        best = result.best_params
        say(f"Lowest held-out error: {', '.join(f'{name} {value:g}' for name, value in best.items())}.")
        self.results.add("Sweep", jnmf.plot.sweep(result), self.results.keep("sweep.csv", result.table()))
        self.strengths = {name: best[name] for name in self.strengths}
        return self.model_of(result.best)

    def rank(self) -> Model:
        ranks, options = self.arguments.ranks, self.options("holdout", "checkpoint")
        result = jnmf.select_rank(self.table, ranks, self.masked(**self.strengths), **options)
        edge = " It is the highest that was tried, so try higher ones." if result.rank == max(ranks) else ""
        say(f"Recommended rank: {result.rank}.{edge} {result.reason}")
        table = self.results.keep("ranks.csv", result.table())
        self.results.add("Choice of rank", result.reason, jnmf.plot.rank_selection(result), table)
        return self.model_of(result.model.fit)

    def consensus(self) -> Model:
        options = self.options("resample", "checkpoint")
        result = jnmf.consensus(self.table, self.arguments.rank, self.masked(**self.strengths), **options)
        kept, least = result.kept.sum(), result.stability.min()
        say(f"Kept {kept} of {self.arguments.restarts} runs. The least stability is {least:.2f}.")
        model = self.model_of(result.fit)
        table = self.results.keep("stability.csv", result.table().assign(component=model.components))
        picture = jnmf.plot.consensus_matrix(result) if len(result.W) > 2 else None
        self.results.add("Consensus", picture, table)
        return model

    def refit(self) -> Model:
        options = self.arguments.given("sparsity", "max_absent", "allow_negative")
        model = jnmf.refit(self.table, self.reference, self.build(), **options)
        used, cosines = model.W > 0, model.quality["cosine"]  # type: ignore[index]
        each = f"{used.sum(axis=1).mean():.1f} in the average sample"
        say(f"Used {used.any().sum()} of {used.shape[1]} known components, and {each}.")
        say(f"The samples' cosines with their fits are {cosines.min():.3f} to {cosines.max():.3f}.")
        return model

    def answer(self, model: Model) -> Answer:
        """With the matches and the intervals that were asked for."""
        arguments, matches, resamples = self.arguments, None, None
        if self.reference is not None and model.sparsity is None:
            matches = jnmf.match(model, self.reference, **arguments.given("max_absent"))
            pairs = [f"{own} to {known} ({cosine:.2f})" for own, known, cosine in matches.dropna().to_numpy()]
            say(f"Matched {', '.join(pairs) or 'no component'}.")
        if arguments.bootstrap is not None:
            options = arguments.given("resample", "block", "key", "allow_negative")
            resamples = jnmf.bootstrap(self.data, model, arguments.bootstrap, **options)
            if len(doubtful := resamples.found[lambda found: found < WELL_FOUND]):
                names = f"{len(doubtful)} component(s), {listed(doubtful.index)}"
                say(f"Found again in under {WELL_FOUND:.0%} of the resamples: {names}. See components.csv.")
        return Answer(model, matches, resamples, **arguments.given("level"))

    def run(self, command: str) -> None:
        arguments, results, refitted = self.arguments, self.results, command == "refit"
        model = replace(getattr(self, command)(), layer=arguments.layer)
        fit, answer = model.fit, self.answer(model)
        facts = {"known components" if refitted else "rank": len(fit.H), "loss function": arguments.loss}
        facts |= {"variable genes": fit.H.shape[1]} if arguments.variable_genes else {}
        facts |= {"scaling": "unit variance"} if arguments.unit_variance else {}
        if refitted:
            facts["sparsity"] = model.sparsity
        else:
            facts |= self.strengths | {"status": fit.status.name, "steps": int(fit.steps)}
            facts["objective"] = float(fit.value)
        facts |= {
            f"on {on}": ", ".join(terms)
            for on, terms in [("W", arguments.on_w), ("H", arguments.on_h)]
            if terms
        }
        if fit.dispersion is not None:
            facts["dispersion"] = float(fit.dispersion)
            say(f"The estimated dispersion is {fit.dispersion:.3g}.")
        results.add("Fit", pd.DataFrame([facts | {"loss": float(fit.loss)}]), first=True)
        table, weights = None if arguments.stream else model.prepared(self.data), None
        if table is not None and arguments.uncertainty:
            known = 0 if self.fixed is None else self.fixed.count().sum()
            learnt = np.count_nonzero(fit.W) if refitted else fit.W.size + fit.H.size - known
            learnt += 0 if model.batch_factors is None else model.batch_factors[1:].size
            weights = model.prepared(self.data._replace(X=self.weights)).X
            add_q(results, table, model.prediction(), weights, int(learnt))
        answer.add_tables(results)
        answer.add_sections(results)
        if table is not None:
            results.add(
                "Residual", jnmf.plot.error_map(table, fit if model.batch is None else model, weights=weights)
            )
        if command not in ("refit", "consensus"):  # those have no one run to show
            results.add("Convergence", jnmf.plot.convergence(fit))
