"""For each sample, the few known components that explain it. Knows nothing of labels or of `Model`."""

from .samples import Subsets, fit_subsets, resample_subsets
