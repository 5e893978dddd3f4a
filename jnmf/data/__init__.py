"""Products with `X`, whatever its storage and weights. Knows nothing of losses."""

from .binding import bind
from .entries import check_entries
from .layout import SparseMatrix
from .matrix import VANISHES, Factor, Matrix, Sum
from .numerics import divide, dot, gram, tiny
from .shards import ShardedMatrix
from .splitting import shard
from .stored import Stored, as_stored, prepare
from .weighting import Weights, as_weights

__all__ = [
    "VANISHES",
    "Factor",
    "Matrix",
    "ShardedMatrix",
    "SparseMatrix",
    "Stored",
    "Sum",
    "Weights",
    "as_stored",
    "as_weights",
    "bind",
    "check_entries",
    "divide",
    "dot",
    "gram",
    "prepare",
    "shard",
    "tiny",
]
