"""Non-negative matrix factorization on JAX."""

import importlib
from typing import Any

from . import graphs, weights
from .data import prepare
from .fit import Fit, Implicit, Status, Unrolled, factorize, transform
from .objectives.custom import loss, penalty
from .objectives.losses import beta_divergence, frobenius, huber, itakura_saito, kl
from .objectives.penalties import (
    graph,
    kl_sparsity,
    l1,
    l2,
    overlap,
    pe_nmf,
    simplex,
    weighted_graph,
)
from .objectives.terms import Objective
from .solvers import ALS, HALS, MultiplicativeUpdates, ProjectedGradient
from .workflows.error_graph import error_graph_nmf
from .workflows.stability import consensus, select_rank
from .workflows.sweeps import sweep
from .workflows.tuning import tune

__all__ = [
    "ALS",
    "HALS",
    "Fit",
    "Implicit",
    "MultiplicativeUpdates",
    "Objective",
    "ProjectedGradient",
    "Status",
    "Unrolled",
    "beta_divergence",
    "error_graph_nmf",
    "factorize",
    "frobenius",
    "graph",
    "graphs",
    "huber",
    "itakura_saito",
    "kl",
    "kl_sparsity",
    "l1",
    "l2",
    "loss",
    "overlap",
    "pe_nmf",
    "penalty",
    "prepare",
    "simplex",
    "transform",
    "tune",
    "sweep",
    "consensus",
    "select_rank",
    "weighted_graph",
    "weights",
]

# The edges are imported on first use, as they bring in other libraries.
_MODULES = ("nn", "plot")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
