"""Whole jobs: short programs over `factorize`."""

from .incremental import Learnt, learn
from .ranks import RankSelection
from .single import fit_once, transform_once
from .stability import Consensus
from .sweeps import Sweep
