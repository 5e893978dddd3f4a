"""Products with `X`, whatever its storage and weights. Knows nothing of losses."""

from .binding import bind
from .blocks import Block, Blocks, Placer, stacked
from .coverage import is_complete, name_unobserved
from .devices import ShardedMatrix, Split, as_sharded, over_devices, split_of, whole
from .distribute import shard, split_like
from .entries import check_entries
from .layout import SparseMatrix, bucket, take, take_slots
from .limits import host_memory, memory_limit, require_memory
from .matrix import VANISHES, Matrix, Sum
from .platform import across, on_cpu, put, readable, tile_cells, tile_chunks
from .reweighted import Reweighted
from .sources import as_source, filled_up, read_rows
from .sparse import Sparse, predictions
from .stored import (
    Stored,
    as_matrix,
    as_stored,
    canonical,
    on_host,
    prepare,
    stored_bytes,
    values_of,
    with_values,
)
from .tiles import Rows, in_tiles
from .weighting import (
    Weights,
    adjacency_in_order,
    as_weights,
    check_symmetric,
    index_of,
    is_sparse,
    non_negative_matrix,
    read_adjacency,
    reordered,
)
