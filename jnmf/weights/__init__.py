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
from .errors import agreement, error_scale, from_errors, read_errors, read_graph, reweigh, widths
from .holdouts import comparable_error, heldout_error, holdout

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
