"""From a fit to an answer: known components, and error bars."""

from .intervals import Bootstrap
from .references import in_common, match, oriented, read_reference
from .refitting import refit
from .resamples import bootstrap
