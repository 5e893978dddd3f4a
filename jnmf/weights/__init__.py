"""Builders for the `weights=` of a loss."""

from .builders import (
    information_gain,
    inverse_density,
    local_variance,
    neighbourhood,
    observed,
    sparse,
    tfidf,
    uncertainty,
    variance,
)
from .errors import from_errors
from .holdouts import heldout_error, holdout

__all__ = [
    "from_errors",
    "heldout_error",
    "holdout",
    "information_gain",
    "inverse_density",
    "local_variance",
    "neighbourhood",
    "observed",
    "sparse",
    "tfidf",
    "uncertainty",
    "variance",
]
