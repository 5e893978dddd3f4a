"""Running a job, from its start to its result."""

import operator
from collections.abc import Callable

import jax
import numpy as np

from ..data import ShardedMatrix, on_devices
from ..objectives import W_SIDE, Pair, Problem
from .job import Job, by_sample, outcome, report
from .loop import State, Watch, iterate, start
from .result import Fit
from .stopping import STRIDE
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


def run_changing(job: Job, changed: Callable[[Problem, Pair], Job], watch: Watch = None) -> Fit:
    """For a concrete job with parameters of its own. Every few steps, `changed` suits it to the pair.

    The stopping rule sees what those changes gain, as well as the steps.
    """
    problem = job.problem()
    init: Pair | State = warmed_up(job, could_be_uneven(job), watch, problem)
    left, has_changed = int(job.rule.max_steps), False
    while True:
        rule = job.rule._replace(max_steps=np.int32(min(STRIDE, left)), row_tol=None)
        state = start(problem, job.solver, rule, init)
        if has_changed and isinstance(init, State):
            state = state.but(history=init.history, unchanged_since=init.unchanged_since, settled=np.False_)
        before, state = state.steps, iterate(problem, job.solver, rule, state, watch)
        left -= int(state.steps - before)
        if (has_changed and state.settled and rule.tol > 0) or state.diverged or left == 0:
            last = state.but(last_step=state.steps + np.int32(left), finished=np.False_)
            return report(job, iterate(problem, job.solver, job.rule, last, watch))
        init, has_changed = state, True
        job = changed(problem, state.best.pair)
        problem = job.problem()


def _host_report(job: Job, state: State) -> Fit:
    return jax.tree.map(np.array, outcome(job, state.but(best=jax.tree.map(np.asarray, state.best))))


def shared_start(job: Job) -> Pair | State:
    """Where a job begins. Jobs that differ only in their strengths can share that."""
    return on_devices(job.X, warmed_up, _of_W)(job, could_be_uneven(job), None)


_of_W = operator.itemgetter(W_SIDE)
