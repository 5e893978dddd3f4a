"""A fit that has been checked but not run. It is a pytree, so that jobs can be batched."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from ..data import SparseMatrix, check_entries, name_unobserved, over_devices, whole
from ..inputs import Table, all_non_negative, scalar, whole_number
from ..numerics import is_traced
from ..objectives import Objective, pin_order
from ..programs import eagerly, program
from ..solvers import Solver, check_solver
from . import solve
from .alignment import objective_for, start_in_order
from .arguments import read_fixed, read_problem, read_start, read_steps
from .loop import State
from .result import CHECKS, Fit, Status
from .solve import Controls, Inputs, Plan
from .warmup import has_traps, is_uneven, warm_up, without_penalties


class Job(eqx.Module):
    plan: Plan = eqx.field(static=True)
    inputs: Inputs
    controls: Controls

    @classmethod
    def of(
        cls,
        X: Any,
        rank: int,
        objective: Objective,
        *,
        solver: Solver | None = None,
        init: Any = "auto",
        key: Any = None,
        normalize: str | None = "auto",
        fixed: Any = None,
        tol: Any = None,
        max_steps: Any = None,
        allow_negative: bool = False,
        entries_checked: bool = False,
    ) -> "Job":
        """From the arguments of `factorize`."""
        rank = whole_number(rank, "rank", 1)
        table = Table.of(X)
        init, fixed = start_in_order(init, table.names, "init"), start_in_order(fixed, table.names, "fixed")
        stored, objective, shapes = read_problem(
            table.X, rank, objective_for(table, objective), allow_negative
        )
        solver = check_solver(solver, objective)
        inputs = Inputs(stored, objective, read_fixed(fixed, shapes, objective))
        order = pin_order(objective, normalize)
        name, start = read_start(init, key, shapes, solve.signature(solver, order, objective))
        tol = scalar(objective.loss.tol if tol is None else tol, "tol").astype(shapes.dtype)
        steps = read_steps(solver.max_steps if max_steps is None else max_steps)
        given = None if name or isinstance(start, State) else start
        valid = objective.valid() & all_non_negative((inputs.fixed, given))
        if not entries_checked:
            valid &= check_entries(stored, objective.loss.weights, allow_negative)
            name_unobserved(stored, objective.loss.weights, table.names)
        controls = Controls(start, tol, steps, valid if is_traced(valid) else np.bool_(valid))
        return cls(Plan(rank, solver, name, order), inputs, controls)

    def run(self) -> Fit:
        job = self.warmed_up()
        fit, rough, put_off = _run(job.with_newton_steps() if is_traced(job) else job)
        if not is_traced(job) and is_traced(put_off):  # its arrays are concrete, but the call is under `jit`
            fit, rough, _ = _run(job.with_newton_steps())
        elif not is_traced(put_off) and put_off:
            fit, rough, _ = _run(job.continuing(fit).with_newton_steps())
        if not isinstance(whole(self.inputs.X), SparseMatrix) or not (is_traced(rough) or rough):
            return fit
        value, loss, _ = self.inputs.objective.evaluate(self.inputs.X, fit.W, fit.H)
        return replace(fit, value=value, loss=loss)

    def with_newton_steps(self) -> "Job":
        return replace(self, plan=replace(self.plan, newton=True))

    def components(self) -> Array:
        """`H` alone, which spares the last solve for `W`."""
        return _run(replace(self, controls=self.controls._replace(finish=np.False_)).warmed_up())[0].H

    def first_pair(self) -> tuple[Array, Array]:
        """The `(W, H)` that its named start stands for. Jobs that differ only in penalties can share it."""
        job = self.warmed_up()
        return job.controls.start if job.plan.init is None else _first_pair(self)

    def warmed_up(self) -> "Job":
        """The same job, from a fit to an easier problem if its named start needs one."""
        tol = self.controls.tol
        if self.plan.init is None or self.plan.unrolled is not None or not (is_traced(tol) or tol):
            return self
        plain = without_penalties(self.inputs)
        uneven, traps = eagerly(_is_uneven, plain), has_traps(self.inputs.objective)
        if not (is_traced(uneven) or uneven):
            if not (is_traced(traps) or traps):
                return self
            uneven = None
        # Without penalties the scale is free, and stays shared between the factors as the start has it.
        plan = replace(self.plan, order=1 if self.plan.order == 1 else None)
        return self.starting_from(_warm_up(Job(plan, plain, self.controls), uneven, traps))

    def starting_from(self, start: Any) -> "Job":
        """The same job, from a pair or from a fit's state."""
        return Job(replace(self.plan, init=None), self.inputs, self.controls._replace(start=start))

    def begun(self) -> "Job":
        """The same job, from a state. Begun and paused jobs then share one program."""
        return self.starting_from(_begin(self.warmed_up()))

    def continuing(self, paused: Fit) -> "Job":
        """What is left of it after it has paused."""
        taken = int(paused.steps) - int(getattr(self.controls.start, "steps", 0))
        left = self.controls._replace(max_steps=np.int32(int(self.controls.max_steps) - taken))
        return replace(self, controls=left).starting_from(paused.state)

    def is_paused(self, fit: Fit) -> bool:
        """Whether `fit`, this begun job's result, stopped only because of `pausing`."""
        end = int(self.controls.start.steps) + int(self.controls.max_steps)
        return bool(fit.steps == self.controls.pause < end) and fit.status != Status.DIVERGED

    def pausing(self, steps: int) -> "Job":
        """A begun job that returns at the first check `steps` or more from here, to be continued."""
        place = int(np.searchsorted(CHECKS, int(self.controls.start.steps) + steps))
        return replace(self, controls=self.controls._replace(pause=CHECKS[min(place, len(CHECKS) - 1)]))


@program
def _run(job: Job) -> tuple[Fit, Array, Array]:
    def run(job: Job) -> tuple[Any, Any]:
        fit, rough, put_off = solve.fit(job.plan, job.inputs, job.controls)
        by_sample, rest = fit.apart()
        return by_sample, (rest, rough, put_off)

    by_sample, (rest, rough, put_off) = over_devices(job.inputs.X, run, job)
    return rest.joined(by_sample), rough, put_off


@program
def _first_pair(job: Job) -> tuple[Array, Array]:
    def start(job: Job) -> tuple[Array, Array]:
        W, H = solve.first_pair(job.inputs.problem(job.plan.order), job.plan, job.controls.start)
        return W.T, H

    return over_devices(job.inputs.X, start, job)


@program
def _is_uneven(inputs: Inputs) -> Array:
    return over_devices(inputs.X, lambda inputs: (None, is_uneven(inputs)), inputs)[1]


@program
def _warm_up(job: Job, uneven: Array | None, traps: Array) -> tuple[Array, Array]:
    def start(job: Job, uneven: Array | None, traps: Array) -> tuple[Array, Array]:
        W, H = warm_up(job.plan, job.inputs, job.controls, uneven, traps)
        return W.T, H

    return over_devices(job.inputs.X, start, job, uneven, traps)


@program
def _begin(job: Job) -> State:
    def begin(job: Job) -> tuple[State, None]:
        problem = job.inputs.problem(job.plan.order)
        return solve.initial_state(problem, job.plan, job.inputs, job.controls.start), None

    return over_devices(job.inputs.X, begin, job)[0]
