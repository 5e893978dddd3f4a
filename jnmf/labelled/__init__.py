"""Fits that keep the names of their samples and features, and remember how their input was prepared."""

from .absent import MAX_ABSENT
from .annotated import factorize_anndata
from .batches import batch_columns, numbered, read_batch
from .distinctive import shares
from .model import Model
from .preparation import Preparation, Prepared, host_matrix, prepare_input
from .workflows import Consensus, RankSelection, consensus, select_rank
