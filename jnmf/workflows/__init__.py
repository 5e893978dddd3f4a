"""Whole jobs: short programs over `factorize`."""
