"""Whole jobs: short programs over `factorize`."""

from .incremental import Learnt, learn
from .single import fit_once, transform_once
