"""A new process, imports and compilation included."""

import pickle
import subprocess
import sys

from .cases import CASES
from .timing import header, row

OPENING = """
import pickle, sys, time, warnings, numpy, scipy.sparse
X, rank, counts = pickle.load(sys.stdin.buffer)
warnings.simplefilter("ignore")
start = time.perf_counter()
"""
# A call of no steps runs the same program, so two of them show what compiling took.
OURS = """
from jnmf import factorize, frobenius, kl
def seconds(**options):
    start = time.perf_counter()
    factorize(X, rank, kl() if counts else frobenius(), **options).W.block_until_ready()
    return time.perf_counter() - start
imports = time.perf_counter() - start
compiling = seconds(tol=0, max_steps=0) - seconds(tol=0, max_steps=0)
print(imports + compiling + seconds(), compiling)
"""
THEIRS = """
from sklearn.decomposition import NMF
NMF(rank, random_state=0, **({"solver": "mu", "beta_loss": 1} if counts else {})).fit_transform(X)
print(time.perf_counter() - start, 0)
"""


def main(arguments):
    header("case", "scikit-learn s", "jnmf s", "of which compiling")
    for name in arguments.cases or CASES:
        case = CASES[name]
        data = pickle.dumps((case.data(), case.rank, case.kl))
        (theirs, _), (ours, compiling) = (
            map(
                float,
                subprocess.run(
                    [sys.executable, "-c", OPENING + program], input=data, capture_output=True, check=True
                ).stdout.split(),
            )
            for program in (THEIRS, OURS)
        )
        row(name, theirs, ours, compiling)
