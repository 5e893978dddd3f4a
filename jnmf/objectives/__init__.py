"""What is minimised. Knows neither how `X` is stored nor which solvers exist."""

from .allowed import check_fixed, check_together, feasible_for, nearest_allowed, restrictions, simplex_axes
from .bases import Loss, Penalty
from .constraints import bounds, group_lasso, monotone, top_k, total_variation, unimodal
from .custom import Function, loss, penalty
from .divergences import WithUnits
from .feasible import Feasible, Fixed, Proximal
from .losses import FROBENIUS, KullbackLeibler, beta_divergence, frobenius, huber, itakura_saito, kl
from .missing import NewRows, Slopes
from .overdispersion import negative_binomial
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
from .problem import FixedPair, Parameters, Point, Problem, Score
from .proximal import constraint, prox
from .quadratic import Quadratic
from .recipes import BUILDERS, recipe
from .row_losses import ShrunkRowLoss, SquaredRowLoss, above_tangent
from .scale import Norm, Pin, check_no_escape, pinned_norm
from .sides import H_SIDE, NAMES, SIDES, W_SIDE, Pair, Shapes, side_of
from .sizes import Size
from .subproblem import Subproblem
from .summary import Summary
from .terms import ConstraintTerm, LossTerm, Objective, Simplex, SplitLoss, Term, acting, as_objective
from .volume import min_volume
