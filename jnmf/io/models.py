"""Saving and loading a model: a zip of NumPy arrays with a JSON header, and no pickle.

Terms are stored by their public names and arguments, so that the format does not follow the classes.
"""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse

from ..data import ShardedMatrix, Weights, as_source, is_sparse, prepare
from ..files import replacing
from ..fit import CHECKS, Fit, Status
from ..labelled import Model
from ..objectives import (
    L1,
    L2,
    NAMES,
    BetaDivergence,
    CustomLoss,
    CustomPenalty,
    Frobenius,
    Graph,
    Huber,
    ItakuraSaito,
    KLSparsity,
    KullbackLeibler,
    LogSparsity,
    Loss,
    Objective,
    Overlap,
    Simplex,
    beta_divergence,
    frobenius,
    graph,
    huber,
    itakura_saito,
    kl,
    kl_sparsity,
    l1,
    l2,
    log_sparsity,
    loss,
    overlap,
    penalty,
    simplex,
)
from .arrays import check_archive
from .errors import ReadError, decoding, naming
from .saved_labels import restore_labels, store_labels

FORMAT = 2

# For each class, the function that builds it and the arguments that it keeps as fields.
TERMS: dict[type, tuple[Callable[..., Objective], tuple[str, ...]]] = {
    Frobenius: (frobenius, ("weights",)),
    KullbackLeibler: (kl, ("weights",)),
    ItakuraSaito: (itakura_saito, ("weights",)),
    BetaDivergence: (beta_divergence, ("beta", "weights")),
    Huber: (huber, ("delta", "weights")),
    CustomLoss: (loss, ("weights",)),
    L1: (l1, ("strength",)),
    L2: (l2, ("strength",)),
    LogSparsity: (log_sparsity, ("strength",)),
    Overlap: (overlap, ("strength",)),
    KLSparsity: (kl_sparsity, ("strength", "target")),
    Graph: (graph, ("adjacency", "strength")),
    CustomPenalty: (penalty, ("strength",)),
    Simplex: (simplex, ()),
}
BUILDERS = {build.__name__: build for build, _ in TERMS.values()}


def save(path: Any, model: Model | Fit, objective: Objective | None = None) -> None:
    """Write a `Model`, or a `Fit` with its `objective`. An interrupted write changes nothing.

    A function of your own is saved only by name, and `load` asks for it again.
    """
    if isinstance(model, Fit):
        objective = objective or getattr(model, "objective", None)
        if objective is None:
            raise ValueError("A fit does not know its objective. Pass it: save(path, fit, objective).")
        model = Model(model, objective)
    elif not isinstance(model, Model) or objective is not None:
        raise ValueError("save takes a Model alone, or a Fit and its objective. Pickle an estimator.")
    arrays: dict[str, Any] = {}

    def store(value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, Weights):
            return {
                "weights": {
                    name: store(getattr(value, name)) for name in ("rows", "columns", "entries", "background")
                }
            }
        if is_sparse(value):
            csr = as_source(value)
            return {"csr": [store(part) for part in (csr.data, csr.indices, csr.indptr)], "shape": csr.shape}
        arrays[f"array{len(arrays)}"] = (
            value.gathered() if isinstance(value, ShardedMatrix) else np.asarray(value)
        )
        return {"array": f"array{len(arrays) - 1}"}

    terms: list[dict[str, Any]] = []
    for term in model.objective.terms:
        build, fields = TERMS[type(term)]
        entry: dict[str, Any] = {
            "term": build.__name__,
            "arguments": {name: store(getattr(term, name)) for name in fields},
        }
        sides: Any = (term.side,) if isinstance(term, Simplex) else getattr(term, "sides", ())
        if len(sides) == 1:
            entry["on"] = NAMES[sides[0]]
        if isinstance(term, Loss):
            entry["missing"] = "shrink" if term.shrinks else "ignore"
        if term.is_custom:
            taken = term.name in (earlier.get("function") for earlier in terms)
            entry["function"] = f"{term.name} {len(terms)}" if taken else term.name
        terms.append(entry)
    fit = model.fit
    header = {
        "jnmf": FORMAT,
        "objective": terms,
        "samples": store_labels(model.samples),
        "features": store_labels(model.features),
        "layer": model.layer,
        "status": fit.status.name,
    }
    arrays |= {name: getattr(fit, name) for name in ("W", "H", "value", "loss", "kkt", "steps")}
    arrays |= {"history_steps": fit.history.steps, "history_values": fit.history.values}
    with replacing(Path(path)) as file:
        np.savez_compressed(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def load(path: Any, functions: dict[str, Callable[..., Any]] | None = None) -> Model:
    """Read what `save` wrote. `functions` gives back custom functions by name.

    Without them the factors still load, and only using the objective is an error.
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


def _model(header: dict[str, Any], arrays: dict[str, Any], functions: dict[str, Any]) -> Model:
    def fetch(stored: Any) -> Any:
        if stored is None:
            return None
        if "weights" in stored:
            parts: dict[str, Any] = {name: fetch(part) for name, part in stored["weights"].items()}
            entries = parts.pop("entries")
            return Weights(entries=None if entries is None else prepare(entries), **parts)
        if "csr" in stored:
            matrix = scipy.sparse.csr_array(tuple(map(fetch, stored["csr"])), tuple(stored["shape"]))
            matrix.check_format(full_check=True)
            return matrix
        return arrays[stored["array"]]

    terms: list[Any] = []
    for entry in header["objective"]:
        arguments = {name: fetch(value) for name, value in entry["arguments"].items()}
        if "on" in entry:
            arguments["on"] = entry["on"]
        if "weights" in arguments:  # in format 1, every loss ignored the cells of weight zero
            masked = arguments["weights"] is not None and arguments["weights"].has_missing_cells()
            arguments["missing"] = entry.get("missing", "ignore" if masked else "shrink")
        if "function" in entry:
            arguments["fn"] = functions.get(entry["function"]) or _absent(entry["function"])
        terms += BUILDERS[entry["term"]](**arguments).terms
    steps, values = arrays["history_steps"], arrays["history_values"]
    history = values[np.minimum(np.searchsorted(steps, CHECKS), len(steps) - 1)]
    numbers = {name: arrays[name] for name in ("W", "H", "value", "loss", "kkt", "steps")}
    numbers |= {"_status": np.array(Status[header["status"]], np.int32), "_history": history}
    fit = Fit(**numbers, state=None)
    return Model(
        fit,
        Objective(tuple(terms)),
        restore_labels(header["samples"]),
        restore_labels(header["features"]),
        header.get("layer"),
    )


def _absent(name: str) -> Callable[..., Any]:
    def ask(*_: Any) -> Any:
        raise ValueError(
            f"This model's objective needs your function: load(path, functions={{{name!r}: ...}})."
        )

    ask.__name__ = name
    return ask
