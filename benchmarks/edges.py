"""What the estimator and the command add to `factorize`."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jnmf

from .cases import digits
from .timing import fastest, header, once, row


def main(arguments):
    rng = np.random.default_rng(0)
    large = rng.poisson(rng.gamma(0.5, 1, (10_000, 20)) @ rng.gamma(0.5, 1, (20, 500))).astype(np.float32)
    header("input", "factorize s", "estimator", "command on a CSV, first s", "again s")
    with tempfile.TemporaryDirectory() as folder:

        def command(*words):
            environment = os.environ | {"XDG_CACHE_HOME": folder}
            call = [sys.executable, "-m", "jnmf", *map(str, words)]
            return once(lambda: subprocess.run(call, env=environment, check=True, capture_output=True))[0]

        for X, rank in [(digits()[:100], 5), (digits(), 16), (large, 20)]:
            calls = (
                functools.partial(jnmf.factorize, X, rank),
                functools.partial(jnmf.NMF(rank).fit_transform, X),
            )
            core, estimator = np.min([[fastest(call)[0] for call in calls] for _ in range(3)], axis=0)
            pd.DataFrame(X).add_prefix("x").to_csv(Path(folder, "X.csv"))
            words = "fit", Path(folder, "X.csv"), "--rank", rank, "--out", Path(folder, "out"), "--force"
            name = f"{X.shape[0]:,} x {X.shape[1]}, rank {rank}"
            row(name, core, f"{estimator / core - 1:+.0%}", command(*words), command(*words))
        print(f"\njnmf --help: {command('--help'):.2f} s")
