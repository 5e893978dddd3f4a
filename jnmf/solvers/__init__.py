"""Half-steps: improving one factor with the other fixed. Knows nothing of when a fit stops."""

from .als import ALS
from .base import Solver
from .choice import check_solver, default_solver
from .finish import finish_rows, independence, with_exact_zeros
from .gradient import ProjectedGradient
from .hals import HALS
from .momentum import Momentum
from .multiplicative import MultiplicativeUpdates
from .rows import ROUND, even_start, solve_rows
