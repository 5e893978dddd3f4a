"""Running a job, from its start to its result."""

import operator
from collections.abc import Callable

import jax
import numpy as np

from ..data import ShardedMatrix, on_devices
from ..objectives import W_SIDE, Pair
from .job import Job, by_sample, outcome, report
from .loop import State, Watch, iterate, start
from .result import Fit
from .warmup import could_be_uneven, warmed_up


def run(job: Job, watch: Watch = None) -> Fit:
    return on_devices(job.X, _fit, by_sample)(job, could_be_uneven(job), watch)


def run_on_host(job: Job, watch: Watch = None) -> Fit:
    """For a concrete job: its fit as NumPy arrays, without a state."""
    if isinstance(job.X, ShardedMatrix):
        return jax.tree.map(np.array, run(job, watch).but(state=None))
    return _fit(job, could_be_uneven(job), watch, _host_report)


def _fit(job: Job, may_be_uneven: bool, watch: Watch, end: Callable[[Job, State], Fit] = report) -> Fit:
    problem = job.problem()
    state = start(problem, job.solver, job.rule, warmed_up(job, may_be_uneven, watch, problem))
    return end(job, iterate(problem, job.solver, job.rule, state, watch, job.fused))


def _host_report(job: Job, state: State) -> Fit:
    return jax.tree.map(np.array, outcome(job, state.but(best=jax.tree.map(np.asarray, state.best))))


def shared_start(job: Job) -> Pair | State:
    """Where a job begins. Jobs that differ only in their strengths can share that."""
    return on_devices(job.X, warmed_up, _of_W)(job, could_be_uneven(job), None)


_of_W = operator.itemgetter(W_SIDE)
