"""The one loop: start, steps, stopping and status. Knows no particular solver."""

from .api import factorize, transform
from .result import Fit, History, Status

__all__ = ["Fit", "History", "Status", "factorize", "transform"]
