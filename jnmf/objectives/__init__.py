"""What is minimised. Knows neither how `X` is stored nor which solvers exist."""

from .bases import Loss, Penalty
from .custom import Function, loss, penalty
from .feasible import Feasible, Fixed
from .losses import FROBENIUS, KullbackLeibler, beta_divergence, frobenius, huber, itakura_saito, kl
from .missing import NewRows, Slopes
from .penalties import (
    Graph,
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
from .problem import FixedPair, Point, Problem, Score, simplex_axes
from .quadratic import Quadratic
from .recipes import BUILDERS, recipe
from .row_losses import ShrunkRowLoss, SquaredRowLoss, above_tangent
from .scale import Norm, Pin, pinned_norm
from .sides import H_SIDE, NAMES, SIDES, W_SIDE, Pair, Shapes, side_of
from .sizes import Size
from .subproblem import Subproblem
from .summary import Summary
from .terms import LossTerm, Objective, SplitLoss, Term, acting, as_objective
