"""Pictures of fits. Each function returns a Matplotlib figure."""

from .features import components, profiles, top_features
from .fits import convergence, error_map
from .runs import consensus_matrix, rank_selection, sweep
from .samples import amounts

__all__ = [
    "amounts",
    "components",
    "consensus_matrix",
    "convergence",
    "error_map",
    "profiles",
    "rank_selection",
    "sweep",
    "top_features",
]
