"""Half-steps: improving one factor with the other fixed. Knows nothing of when a fit stops."""

from .als import ALS
from .base import Solver, as_move, is_built_in
from .choice import check_solver, default_solver, precise_solver
from .finishing import finish_rows, independence, with_exact_zeros
from .gradient import ProjectedGradient
from .hals import HALS
from .momentum import Momentum
from .multiplicative import MultiplicativeUpdates
from .newton import Newton
from .rows import ROUND, even_start, solve_rows
