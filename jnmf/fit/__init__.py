"""The one loop: start, steps, stopping and status. Knows no particular solver."""

from .adjoint import Implicit, Unrolled
from .alignment import objective_for, start_in_order, with_features
from .api import factorize, transform, without_unseen_features
from .arguments import FACTOR_COPIES, check_negative, read_factor, read_job
from .job import Job, report
from .loop import State, Watch, iterate_traced
from .online import Online, Tally
from .result import Fit, Init, Status, status_of
from .running import run, run_changing, run_on_host, shared_start
from .stopping import CHECKS, MAX_STEPS, STRIDE, StoppingRule, Values, next_check, recorded
from .warmup import has_traps
