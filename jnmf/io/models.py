"""Saving and loading a model: a zip of NumPy arrays with a JSON header, and no pickle.

Terms are stored by their public names and arguments, so that the format does not follow the classes.
"""

import dataclasses
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import jax
import numpy as np
import scipy.sparse
from jaxtyping import PyTree

from ..data import ShardedMatrix, Weights, as_source, is_sparse, prepare
from ..files import replacing
from ..fit import CHECKS, Fit, Status
from ..inputs import PathLike, listed
from ..labelled import Model
from ..objectives import BUILDERS, Function, LossTerm, Objective, Term, as_objective, recipe
from .arrays import check_archive
from .errors import ReadError, decoding, naming
from .saved_labels import restore_labels, store_labels
from .saved_parts import restore_parts, store_parts

FORMAT = 3
Json = dict[str, Any]
ARGUMENTS_OF_BASES = {"weights", "missing", "strength", "on"}

BY_NAME = {build.__name__: build for build in BUILDERS.values()}


def save(path: PathLike, model: Model | Fit, objective: Objective | Term | None = None) -> None:
    """Write a model to a file, with its factors, its names and its objective.

    The file is a NumPy npz archive that holds no code. A function of your own in the objective is therefore
    saved only by its name, and a class by its name and its fields, and `load` needs to be given them. If the
    writing is interrupted, any earlier file at `path` is left as it was.

    Args:
        path: The file to write.
        model: A `Model`, or a `Fit`.
        objective: For a `Fit`, the objective that it minimised. A `Model` already has its own.

    Example:
        ```python
        jnmf.save("model.npz", model)
        jnmf.save("fit.npz", fit, jnmf.frobenius())
        ```
    """
    if isinstance(model, Fit):
        objective = objective or getattr(model, "objective", None)
        if objective is None:
            raise ValueError("A fit does not know its objective. Pass it: save(path, fit, objective).")
        model = Model(model, as_objective(objective))
    elif not isinstance(model, Model) or objective is not None:
        raise ValueError("save takes a Model alone, or a Fit and its objective. Pickle an estimator.")
    arrays: Json = {}

    def store(value: PyTree) -> PyTree:
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, Weights):
            return {"weights": {name: store(part) for name, part in value.parts().items()}}
        if isinstance(value, tuple | list):
            return {"items": list(map(store, value))}
        if is_sparse(value):
            csr = as_source(value)
            return {"csr": [store(part) for part in (csr.data, csr.indices, csr.indptr)], "shape": csr.shape}
        array = value.gathered() if isinstance(value, ShardedMatrix) else np.asarray(value)
        if array.dtype == object:
            raise ValueError(
                f"A term's fields can be saved if they are numbers, arrays or text, but one is {value!r}."
            )
        arrays[f"array{len(arrays)}"] = array
        return {"array": f"array{len(arrays) - 1}"}

    terms: list[Json] = []
    for term in model.objective.terms:
        name, arguments = recipe(term)
        entry: Json = {"term": name if type(term) in BUILDERS else "class"}
        if term.holds_function:
            shared = type(term) in BUILDERS and term.name in (earlier.get("function") for earlier in terms)
            entry["function"] = f"{term.name} {len(terms)}" if shared else term.name
            entry["kind"] = "loss" if isinstance(term, LossTerm) else "penalty"
        if type(term) in BUILDERS:
            if "step_fn" in arguments:
                step = arguments["step_fn"].name
                taken = step in (name for e in [*terms, entry] for name in (e.get("function"), e.get("step")))
                entry["step"] = f"{step} step {len(terms)}" if taken else step
            arguments = {name: value for name, value in arguments.items() if not isinstance(value, Function)}
        entry |= {name: arguments.pop(name) for name in ("on", "missing") if name in arguments}
        terms.append(entry | {"arguments": {name: store(value) for name, value in arguments.items()}})
    fit = model.fit
    header = {
        "jnmf": FORMAT,
        "objective": terms,
        "samples": store_labels(model.samples),
        "features": store_labels(model.features),
        "layer": model.layer,
        "parts": store_parts(model, store),
        "status": fit.status.name,
    }
    arrays |= {name: getattr(fit, name) for name in ("W", "H", "value", "loss", "kkt", "steps")}
    arrays |= {"history_steps": fit.history.steps, "history_values": fit.history.values}
    arrays |= {} if fit.dispersion is None else {"dispersion": fit.dispersion}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    # The level of `np.savez_compressed` takes nearly twice as long, to make factors 2% smaller.
    with replacing(Path(path)) as file, ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def load(path: PathLike, functions: dict[str, Callable[..., object]] | None = None) -> Model:
    """Read a model from a file that `save` wrote.

    Args:
        path: The file to read.
        functions: Any functions and classes of your own that the objective uses, by their names, such as
            `{"roughness": roughness}`. Without them the factors still load, but using the objective is an
            error.

    Returns:
        A `Model`, also if a `Fit` was saved. That is then its `fit`.

    Raises:
        ReadError: If the file is damaged, is not a model, or needs a newer version of jnmf.

    Example:
        ```python
        jnmf.save("model.npz", model)
        loaded = jnmf.load("model.npz")
        ```
    """
    content = io.BytesIO(Path(path).read_bytes())
    with naming(Path(path)):
        with decoding("it is not a jnmf model, or is cut short or damaged"):
            check_archive(content)
            content.seek(0)
            arrays = dict(np.load(content))
            header = json.loads(arrays["header"].tobytes())
            if header["jnmf"] <= FORMAT:
                # What was saved in float64 stays so.
                with jax.enable_x64(True):
                    return _model(header, arrays, functions or {})
        raise ReadError(f"it has format {header['jnmf']}, and this jnmf reads up to {FORMAT}. Upgrade jnmf.")


def _model(header: Json, arrays: Json, functions: Json) -> Model:
    def fetch(stored: PyTree) -> PyTree:
        if not isinstance(stored, dict):
            return stored
        if "items" in stored:
            return tuple(map(fetch, stored["items"]))
        if "weights" in stored:
            parts: Json = {name: fetch(part) for name, part in stored["weights"].items()}
            entries = parts.pop("entries")
            return Weights(entries=None if entries is None else prepare(entries), **parts)
        if "csr" in stored:
            matrix = scipy.sparse.csr_array(tuple(map(fetch, stored["csr"])), tuple(stored["shape"]))
            matrix.check_format(full_check=True)
            return matrix
        return arrays[stored["array"]]

    terms: list[Term] = []
    for entry in header["objective"]:
        arguments = {name: fetch(value) for name, value in entry["arguments"].items()}
        arguments |= {name: entry[name] for name in ("on", "missing") if name in entry}
        if "weights" in arguments and "missing" not in entry:  # format 1 ignored cells of weight zero
            arguments["missing"] = "ignore" if _has_missing_cells(arguments["weights"]) else "shrink"
        given = functions.get(entry.get("function"))
        if entry["term"] == "class" and given is not None:
            terms.append(_instance(given, arguments))
            continue
        if "function" in entry:  # without its class, a term is kept as a function that asks for it
            arguments = {name: arguments[name] for name in ARGUMENTS_OF_BASES & set(arguments)}
            arguments["project" if entry["term"] == "constraint" else "fn"] = given or _absent(
                entry["function"]
            )
        if "step" in entry:
            arguments["step_fn"] = functions.get(entry["step"]) or _absent(entry["step"])
        terms += BY_NAME[entry["kind"] if entry["term"] == "class" else entry["term"]](**arguments).terms
    steps, values = arrays["history_steps"], arrays["history_values"]
    history = values[np.minimum(np.searchsorted(steps, CHECKS), len(steps) - 1)]
    numbers = {name: arrays[name] for name in ("W", "H", "value", "loss", "kkt", "steps")}
    numbers |= {"_status": np.array(Status[header["status"]], np.int32), "_history": history}
    fit = Fit(**numbers, state=None, dispersion=arrays.get("dispersion"))
    return Model(
        fit,
        Objective(tuple(terms)),
        restore_labels(header["samples"]),
        restore_labels(header["features"]),
        header.get("layer"),
        **restore_parts(header.get("parts", {}), fetch),
    )


def _has_missing_cells(weights: Weights | None) -> bool:
    """Sparse weights without a background count as having some."""
    if weights is None or weights.entries is None:
        return weights is not None and weights.can_miss_cells
    if is_sparse(weights.entries):
        return weights.background is None or not as_source(weights.entries).data.all()
    return not np.asarray(weights.entries).all()


def _instance(kind: type[Term], saved: Json) -> Term:
    """A user's term, made without its `__init__`, whose arguments need not be its fields."""
    is_term = isinstance(kind, type) and issubclass(kind, Term)
    if not is_term or {field.name for field in dataclasses.fields(kind)} != set(saved):
        raise ReadError(
            f"functions must give a class with the fields {listed(sorted(saved), 9)}, not {kind!r}."
        )
    static = {field.name for field in dataclasses.fields(kind) if field.metadata.get("static")}
    numbers = {name: saved[name].item() for name in static if isinstance(saved[name], np.ndarray)}
    return object.__new__(kind).but(**saved | numbers)


def _absent(name: str) -> Callable[..., object]:
    def ask(*_: object) -> None:
        raise ValueError(
            f"This model's objective needs your function or class: load(path, functions={{{name!r}: ...}})."
        )

    ask.__name__ = name
    return ask
