"""The course of every command: check, read, work, and write."""

import warnings

import jax
import matplotlib

from ..cache import cache_compilations
from ..inputs import EntryError, HostMatrix, Table
from ..labelled import Model
from .answers import add_q, add_samples
from .inputs import (
    Arguments,
    about,
    check_options,
    in_terms_of,
    read_batches,
    read_data,
    read_model,
    read_weights,
    say,
)
from .objective import for_new_samples
from .outputs import Results, check_folder
from .tasks import Task


def _transform(
    arguments: Arguments, model: Model, data: Table, weights: HostMatrix | None, results: Results
) -> None:
    if arguments.uncertainty and model.preparation.scales is not None:
        raise ValueError("--uncertainty cannot be used with a model that was fitted with --unit-variance.")
    if weights is not None:  # without names, only the model knows which columns it kept
        weights = model.preparation.selected(data._replace(X=weights), model.features).X
        data = model.preparation.selected(data, model.features)
    absent = arguments.given("max_absent")
    options = {"same_rows": True, "allow_negative": arguments.allow_negative}
    if model.batch is not None and (arguments.batch or model.batch.name) is None:
        raise ValueError("The model was fitted with batches. Name the column of these samples' with --batch.")
    batch = read_batches(arguments, data, arguments.batch or getattr(model.batch, "name", None))
    W = model.transform(data, for_new_samples(model, weights), batch=batch, **absent, **options)
    add_samples(results, model, W)
    if arguments.uncertainty and model.batch is None:  # a new batch's factors are not kept
        table, aligned = (model.prepared(given, **absent) for given in (data, data._replace(X=weights)))
        add_q(results, table, W @ model.H, aligned.X, W.size)


def run(name: str, values: dict[str, object]) -> None:
    arguments = Arguments(**values)
    if name == "refit" and arguments.loss is None:
        arguments.loss = "frobenius" if arguments.uncertainty else "kl"
    check_options(name, arguments)
    inputs = arguments.given("file", "weights", "uncertainty", "model", "fixed", "reference")
    check_folder(arguments.out, arguments.force, list(inputs.values()))
    matplotlib.use("Agg")
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        cache_compilations()
    model = None
    if arguments.model is not None:
        model = read_model(arguments.model)
        if arguments.layer is None and model.layer is not None and arguments.file.suffix.lower() == ".h5ad":
            arguments.layer = model.layer
            say(f"Reading the layer {model.layer!r}, which the model was fitted to. --layer picks another.")
    table, summary = read_data(arguments)
    results = Results(summary)
    try:
        with warnings.catch_warnings(action="default", category=RuntimeWarning):
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
            weights = read_weights(arguments, table)
            if model is None:
                Task(arguments, table, weights, results).run(name)
            else:
                with about(arguments.file):
                    _transform(arguments, model, table, weights, results)
    except EntryError as error:
        raise in_terms_of(table, error) from None
    say(f"Wrote {', '.join(results.write(arguments.out, arguments.force))} to {arguments.out}.")
