"""A new process at the defaults, imports and compilation included."""

import pickle
import subprocess
import sys
import tempfile

from .cases import BUILT_IN, CASES, Case, chosen, scattered
from .timing import header, row

PROGRAM = """
import pickle, sys, time, warnings, numpy, scipy.sparse
X, rank, kl = pickle.load(sys.stdin.buffer)
warnings.simplefilter("ignore")
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
THEIRS = """from sklearn.decomposition import NMF
NMF(rank, random_state=0, **({"solver": "mu", "beta_loss": 1} if kl else {})).fit_transform(X)"""
FUNCTION = """import jnmf
jnmf.factorize(X, rank, jnmf.kl() if kl else jnmf.frobenius()).W.block_until_ready()"""
ESTIMATOR = """import jnmf
jnmf.NMF(rank, beta_loss=1 if kl else 2).fit_transform(X)"""
# The worst case: the largest program, and next to no work for scikit-learn.
TINY = Case("tiny-sparse-kl", "KL", 4, lambda: scattered(300, 1000, 5))


def seconds(code, data):
    """The fastest of three, unless it is slow."""

    def once():
        command = [sys.executable, "-c", PROGRAM.format(code)]
        return float(subprocess.check_output(command, input=data))

    first = once()
    return first if first > 4 else min(first, once(), once())


def main(arguments):
    header("case", "scikit-learn s", "`factorize` s", "ahead by s", "with a warm cache s", "`NMF` s")
    cases = {case.name: case for case in [*CASES.values(), *BUILT_IN, TINY]}
    for case in chosen(cases, arguments.cases):
        data = pickle.dumps((case.data(), case.rank, case.kl))
        theirs, ours = seconds(THEIRS, data), seconds(FUNCTION, data)
        with tempfile.TemporaryDirectory() as folder:
            program = f"import jnmf; jnmf.cache_compilations({folder!r})\n{FUNCTION}"
            seconds(program, data)  # fills the cache
            cached = seconds(program, data)
        row(case.name, theirs, ours, f"{theirs - ours:+.2f}", cached, seconds(ESTIMATOR, data))
