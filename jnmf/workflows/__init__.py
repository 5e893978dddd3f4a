"""Whole jobs: short programs over `factorize`."""

from .batches import batch_size, run_jobs
from .checkpoints import CheckpointError
from .error_graph import error_graph_nmf
from .incremental import Learnt, learn
from .members import Options
from .ranks import MIN_STABILITY, RankSelection, select_rank
from .single import fit_once, fit_with_batches, transform_once
from .stability import Consensus, consensus, feature_scales, resampling
from .streaming import factorize_stream
from .sweeps import MEMORY_SHARE, Sweep, failed, sweep
from .tuning import tune
