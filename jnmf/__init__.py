"""Non-negative matrix factorization on JAX."""

from .data import prepare
from .fit import Fit, Status, factorize, transform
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
