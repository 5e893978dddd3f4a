from . import graphs, io, nn, plot, weights
from .data import prepare, shard
from .estimator import NMF
from .fit import Fit, Implicit, Status, Unrolled, factorize, transform
from .inputs import EntryError, NameMatchError, UnobservedWarning
from .io.models import load, save
from .labelled import Model, factorize_anndata
from .objectives.custom import loss, penalty
from .objectives.losses import beta_divergence, frobenius, huber, itakura_saito, kl
from .objectives.penalties import (
    graph,
    kl_sparsity,
    l1,
    l2,
    log_sparsity,
    overlap,
    pe_nmf,
    simplex,
    weighted_graph,
)
from .objectives.terms import Objective
from .solvers import ALS, HALS, MultiplicativeUpdates, ProjectedGradient
from .workflows.checkpoints import CheckpointError
from .workflows.error_graph import error_graph_nmf
from .workflows.ranks import select_rank
from .workflows.stability import consensus
from .workflows.streaming import factorize_stream
from .workflows.sweeps import sweep
from .workflows.tuning import tune

__all__ = [
    "ALS",
    "HALS",
    "NMF",
    "CheckpointError",
    "EntryError",
    "Fit",
    "Implicit",
    "Model",
    "MultiplicativeUpdates",
    "NameMatchError",
    "Objective",
    "ProjectedGradient",
    "Status",
    "UnobservedWarning",
    "Unrolled",
    "beta_divergence",
    "consensus",
    "error_graph_nmf",
    "factorize",
    "factorize_anndata",
    "factorize_stream",
    "frobenius",
    "graph",
    "graphs",
    "huber",
    "io",
    "itakura_saito",
    "kl",
    "kl_sparsity",
    "l1",
    "l2",
    "load",
    "log_sparsity",
    "loss",
    "nn",
    "overlap",
    "pe_nmf",
    "penalty",
    "plot",
    "prepare",
    "save",
    "select_rank",
    "shard",
    "simplex",
    "sweep",
    "transform",
    "tune",
    "weighted_graph",
    "weights",
]
