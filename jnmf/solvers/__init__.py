"""Half-steps: improving one factor with the other fixed. Knows nothing of when a fit stops."""

from .als import ALS
from .base import Solver
from .choice import check_solver, default_solver
from .gradient import ProjectedGradient
from .hals import HALS
from .multiplicative import MultiplicativeUpdates

__all__ = [
    "ALS",
    "HALS",
    "MultiplicativeUpdates",
    "ProjectedGradient",
    "Solver",
    "check_solver",
    "default_solver",
]
