"""What is minimised. Knows neither how `X` is stored nor which solvers exist."""

from .custom import CustomLoss, CustomPenalty, Function, loss, penalty
from .feasible import Fixed
from .losses import (
    FROBENIUS,
    BetaDivergence,
    Frobenius,
    Huber,
    ItakuraSaito,
    KullbackLeibler,
    beta_divergence,
    frobenius,
    huber,
    itakura_saito,
    kl,
)
from .missing import Profile, Shrunk, Slopes
from .penalties import (
    L1,
    L2,
    Graph,
    KLSparsity,
    LogSparsity,
    Overlap,
    graph,
    kl_sparsity,
    l1,
    l2,
    log_sparsity,
    overlap,
    simplex,
)
from .problem import ROUNDING, SIDES, Half, Problem, bend, positive, simplex_axes
from .row_losses import Size, Squares, above_tangent
from .scale import Order, Pin, pin_order
from .summary import Summary
from .terms import (
    H_SIDE,
    NAMES,
    W_SIDE,
    Loss,
    Model,
    Objective,
    Pair,
    Penalty,
    Shapes,
    Simplex,
    SplitLoss,
    acting,
    side_of,
)
