"""The KL cases to a settled answer: the default solver against a baseline, from the same start.

Each side makes a long run, and is timed on the call that first comes within `SETTLED` of where that ends. The
two can end in different minima, and a run that is cut off flatters its side, whose own end is then easier to
reach. So both are also timed to the higher of the two ends, which is one task for both.
"""

import functools
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jnmf

from .cases import CASES, chosen, loss
from .peers import scikit_learn_fit
from .timing import Run, geometric_mean, header, ratio, row

SETTLED = 2e-5
# A long run ends within these bounds, once its last three quarters have gained less than `SETTLED`.
LEAST_SECONDS, MOST_SECONDS = 2, 25
# Where 100 steps of fastTopics end on pbmc_facs-kl: 0.11% below the default fit of jnmf 0.2.1.
FASTTOPICS_LOSS = (1 - 0.0011) * 5_319_058
# The most steps that jnmf may take to get there.
FASTTOPICS_LIMIT = 256
# The baseline's jnmf is imported before this clone is on the path.
PROGRAM = f"""
import pickle, sys, jnmf
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from benchmarks.counts import Side
*problem, other_end = pickle.load(sys.stdin.buffer)
pickle.dump(Side(*problem).result(other_end), sys.stdout.buffer)
"""


class Result(NamedTuple):
    """A long run's `end` and `steps`, the `fall` in its last half, and the seconds and steps to both ends."""

    end: float
    steps: int
    fall: float
    to_own: tuple[float, int]
    to_higher: tuple[float, int]


class Side:
    """One solver's long run."""

    def __init__(self, X, rank, start, solver=None):
        self.run = Run(functools.partial(jnmf.factorize, X, rank, jnmf.kl(), init=start, solver=solver))
        self.loss = functools.cache(lambda steps: loss(X, self.run[steps].W, self.run[steps].H, kl=True))
        self.steps = 8
        self.run[2], self.run[self.steps]  # compiles, for a first call and for one that goes on
        began = time.perf_counter()
        while not self.is_over(time.perf_counter() - began):
            self.steps += max(2, 2 ** self.steps.bit_length() // 8)  # four stretches to each doubling
            self.run[self.steps].W.block_until_ready()
        self.end = self.loss(self.steps)

    def is_over(self, seconds):
        level = self.run[self.steps // 4].loss <= (1 + SETTLED) * self.run[self.steps].loss
        return seconds > (LEAST_SECONDS if level else MOST_SECONDS / 1.1)

    def result(self, other_end):
        @functools.cache
        def time_to(end):
            return self.run.time_to(lambda steps: self.loss(steps) <= (1 + SETTLED) * end, self.steps)

        fall = self.loss(self.steps // 2) / self.end - 1
        return Result(self.end, self.steps, fall, time_to(self.end), time_to(max(self.end, other_end)))


def baseline_result(baseline, problem, other_end):
    """The `baseline` is a Python that has another jnmf, a folder that holds one, or `None`."""
    if baseline is None:
        return Side(*problem, jnmf.MultiplicativeUpdates()).result(other_end)
    python, path = (sys.executable, baseline) if Path(baseline).is_dir() else (baseline, "")
    given, environment = pickle.dumps((*problem, other_end)), os.environ | {"PYTHONPATH": path}
    return pickle.loads(subprocess.check_output([python, "-P", "-c", PROGRAM], input=given, env=environment))


def compare(case, baseline):
    """Print both sides. Return the ratios of their times to their own ends, and to the higher one."""
    X = case.data()
    problem = X, case.rank, scikit_learn_fit(X, case.rank, 1, max_iter=1)[:2]  # a start that is neither's own
    side = Side(*problem)
    theirs = baseline_result(baseline, problem, side.end)
    ours = side.result(theirs.end)
    for name, each in [("baseline", theirs), ("default", ours)]:
        row(
            case.name,
            name,
            each.steps,
            f"{each.fall:.4%}",
            f"{each.end / theirs.end - 1:+.3%}",
            *each.to_own,
            ratio(theirs.to_own[0], each.to_own[0]),
            *each.to_higher,
            ratio(theirs.to_higher[0], each.to_higher[0]),
        )
    return theirs.to_own[0] / ours.to_own[0], theirs.to_higher[0] / ours.to_higher[0]


def to_fasttopics(case):
    X = case.data()
    run = Run(functools.partial(jnmf.factorize, X, case.rank, jnmf.kl()))
    gap = functools.cache(lambda steps: loss(X, run[steps].W, run[steps].H, kl=True) / FASTTOPICS_LOSS - 1)
    seconds, steps = run.time_to(lambda steps: gap(steps) <= 0, FASTTOPICS_LIMIT)
    header("case", "jnmf s from its own start to the loss of fastTopics' 100 steps", "steps", "jnmf's loss")
    taken = steps or FASTTOPICS_LIMIT
    row(case.name, seconds if steps else "not reached", taken, f"{gap(taken):+.3%}")


def main(arguments):
    cases = chosen({name: case for name, case in CASES.items() if case.kl}, arguments.cases)
    print(f"The baseline is {arguments.baseline or 'MultiplicativeUpdates()'}.")
    header(
        "case",
        "side",
        "long run, steps",
        "fall in its last half",
        "its end",
        "s to its own end",
        "steps",
        "ratio",
        "s to the higher end",
        "steps",
        "ratio",
    )
    results = [compare(case, arguments.baseline) for case in cases]
    print()
    for end, ratios in zip(["each side's own end", "the higher end"], np.transpose(results), strict=True):
        print(f"to {end}, geometric mean: {geometric_mean(ratios):.1f}x; least: {min(ratios):.1f}x")
    if CASES.get("pbmc_facs-kl") in cases:
        to_fasttopics(CASES["pbmc_facs-kl"])
