"""A new process, imports and compilation included."""

import pickle
import subprocess
import sys

from .cases import CASES
from .timing import header, row

PROGRAM = """
import time, warnings
import pickle, sys, numpy, scipy.sparse
X, rank, kl = pickle.load(sys.stdin.buffer)
warnings.simplefilter("ignore")
start = time.perf_counter()
{imports}
times = [time.perf_counter()]
for _ in range({calls}):
    {call}
    times.append(time.perf_counter())
print(times[1] - start, 2 * times[1] - times[0] - times[-1])
"""
OURS = PROGRAM.format(
    imports="import jnmf",
    calls=2,
    call="jnmf.factorize(X, rank, jnmf.kl() if kl else jnmf.frobenius()).W.block_until_ready()",
)
THEIRS = PROGRAM.format(
    imports="from sklearn.decomposition import NMF",
    calls=1,
    call="NMF(rank, random_state=0, **({'solver': 'mu', 'beta_loss': 1} if kl else {})).fit_transform(X)",
)


def main(arguments):
    header("case", "scikit-learn s", "jnmf s", "of which compiling")
    for name in arguments.cases or CASES:
        case = CASES[name]
        data = pickle.dumps((case.data(), case.rank, case.kl))
        (theirs, _), (ours, compiling) = (
            map(
                float,
                subprocess.run(
                    [sys.executable, "-c", program], input=data, capture_output=True, check=True
                ).stdout.split(),
            )
            for program in (THEIRS, OURS)
        )
        row(name, theirs, ours, compiling)
