"""Products with `X`, whatever its storage and weights. Knows nothing of losses."""

from .binding import bind
from .blocks import Block, Blocks, Placer, stacked
from .buckets import padded_shape, padded_weights, resized
from .coverage import is_complete, name_unobserved
from .descent import Coupling, descend, descent_for
from .devices import ShardedMatrix, Split, as_sharded, on_devices, split_of
from .distribute import shard, split_like
from .entries import check_entries
from .layout import SparseMatrix, bucket, take, take_slots
from .limits import host_memory, memory_limit, require_memory
from .matrix import VANISHES, Matrix, Sum, has_cancelled
from .platform import (
    across,
    each_line,
    fits_per_device,
    light_program,
    local_devices,
    put,
    readable,
    tile_cells,
    tile_numbers,
)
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
from .tiles import Rows, pick, place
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
