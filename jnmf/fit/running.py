"""Running a job, from its start to its result."""

import operator

from ..data import on_devices
from ..objectives import W_SIDE, Pair
from .job import Job, by_sample, report
from .loop import State, Watch, iterate, start
from .result import Fit
from .warmup import could_be_uneven, warmed_up


def run(job: Job, watch: Watch = None) -> Fit:
    return on_devices(job.X, _fit, by_sample)(job, could_be_uneven(job), watch)


def _fit(job: Job, may_be_uneven: bool, watch: Watch) -> Fit:
    problem = job.problem()
    state = start(problem, job.solver, job.rule, warmed_up(job, may_be_uneven, watch, problem))
    return report(job, iterate(problem, job.solver, job.rule, state, watch))


def shared_start(job: Job) -> Pair | State:
    """Where a job begins. Jobs that differ only in their strengths can share that."""
    return on_devices(job.X, warmed_up, _of_W)(job, could_be_uneven(job), None)


_of_W = operator.itemgetter(W_SIDE)
