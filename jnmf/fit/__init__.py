"""The one loop: start, steps, stopping and status. Knows no particular solver."""

from .adjoint import Implicit, Unrolled
from .alignment import objective_for, start_in_order, with_features
from .api import factorize, transform
from .arguments import FACTOR_COPIES, check_objective, read_factor
from .job import Job
from .online import Online, Tally
from .result import CHECKS, Fit, Status, status_of
from .solve import ROUGH
from .stopping import Score, Tolerance, is_settled
from .warmup import has_traps
