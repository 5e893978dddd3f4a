"""The one loop: start, steps, stopping and status. Knows no particular solver."""

from .adjoint import Implicit, Unrolled
from .api import factorize, transform
from .result import Fit, History, Status

__all__ = ["Fit", "History", "Implicit", "Status", "Unrolled", "factorize", "transform"]
