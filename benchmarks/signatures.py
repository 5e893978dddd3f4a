"""`refit` against SigProfilerAssignment on simulated genomes, and what `bootstrap` costs."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jnmf

from .cases import FOLDER
from .timing import fastest, header, once, ratio, row

FILES = Path(FOLDER or "", "files")
CATALOGUE = FILES / "mutations/COSMIC_v3.4_SBS_GRCh37.txt"
# It runs in a process of its own, and is timed without its imports, plots or tables of probabilities.
PEER = """
import sys, time
from SigProfilerAssignment import Analyzer
folder, start = sys.argv[1], time.perf_counter()
Analyzer.cosmic_fit(
    folder + "/genomes.txt", folder, cosmic_version=3.4, make_plots=False, export_probabilities=False,
    add_background_signatures=sys.argv[2] == "True",
)
print(time.perf_counter() - start)
"""
COLD = "import sys, jnmf; jnmf.refit(jnmf.io.read(sys.argv[1]).T, jnmf.io.read(sys.argv[2]))"


def genomes(cosmic, count, fewest, most, seed):
    """Each has 3 to 6 signatures in uniformly random shares, and a log-uniform number of mutations."""
    rng = np.random.default_rng(seed)
    truth = np.zeros((count, len(cosmic)))
    for amounts in truth:
        used = rng.choice(len(cosmic), rng.integers(3, 7), replace=False)
        amounts[used] = fewest * (most / fewest) ** rng.random() * rng.dirichlet(np.ones(len(used)))
    X = pd.DataFrame(rng.poisson(truth @ cosmic.to_numpy()), columns=cosmic.columns)
    return X.add_prefix("genome", axis=0), truth


def accuracy(amounts, truth):
    """The share of each genome's counts on false signatures, on average, and of true signatures found."""
    false = ((amounts * (truth == 0)).sum(axis=1) / amounts.sum(axis=1)).mean()
    return f"{false:.2%}", f"{(amounts[truth > 0] > 0).mean():.1%}"


def race(cosmic, python):
    X, truth = genomes(cosmic, 60, 1e3, 1e5, seed=100)
    header("60 genomes", "seconds", "over refit", "counts on false signatures", "true signatures found")
    ours, model = fastest(lambda: jnmf.refit(X, cosmic))
    row("refit", ours, "", *accuracy(model.amounts().to_numpy(), truth))
    with tempfile.TemporaryDirectory() as folder:
        X.T.sort_index().rename_axis("MutationType").to_csv(path := Path(folder, "genomes.txt"), sep="\t")
        cold = once(lambda: subprocess.run([sys.executable, "-c", COLD, path, CATALOGUE], check=True))[0]
        row("refit in a new process, with imports and files", cold, ratio(cold, ours), "", "")
        for name, background in [
            ("SigProfilerAssignment", True),
            ("without its background signatures", False),
        ]:
            done = subprocess.run(
                [python, "-c", PEER, folder, str(background)], capture_output=True, text=True
            )
            if done.returncode:
                return print(f"\nSigProfilerAssignment did not run: {done.stderr.splitlines()[-1]}")
            seconds = float(done.stdout.split()[-1])
            path = Path(folder, "Assignment_Solution/Activities/Assignment_Solution_Activities.txt")
            amounts = pd.read_csv(path, sep="\t", index_col=0).loc[X.index, cosmic.index].to_numpy()
            row(name, seconds, ratio(seconds, ours), *accuracy(amounts, truth))


def by_mutations(cosmic):
    header("mutations in each of 300 genomes", "counts on false signatures", "true signatures found")
    for seed, (fewest, most) in enumerate([(1e3, 1e5), *((n, n) for n in (300, 1e3, 3e3, 3e4))], 101):
        X, truth = genomes(cosmic, 300, fewest, most, seed)
        name = f"{fewest:,.0f}" + f" to {most:,.0f}" * (most > fewest)
        row(name, *accuracy(jnmf.refit(X, cosmic).amounts().to_numpy(), truth))


def resamples(cosmic):
    rng = np.random.default_rng(0)
    W, H = (rng.gamma(2, 1, shape) * (rng.random(shape) < 0.6) for shape in [(1_000, 6), (6, 100)])
    counts, measured = rng.poisson(W @ H), np.abs(rng.normal(W @ H, 0.5))
    breast = jnmf.io.read(FILES / "mutations/pcawg_breast_sbs.csv").T
    air, uncertainties = (jnmf.io.read(FILES / f"epa_pmf/Dataset-Baltimore_{x}.txt") for x in ("con", "unc"))
    weighted = jnmf.frobenius(jnmf.weights.uncertainty(uncertainties))
    fit = jnmf.Model.from_data
    header("data", "resample", "one fit s", "100 resamples s", "in fits")
    for name, X, make, kinds in [
        ("planted, 1,000 x 100, rank 6", measured, lambda X: fit(X, 6), ["rows"]),
        ("the same as counts, KL", counts, lambda X: fit(X, 6, jnmf.kl()), ["rows", "counts"]),
        ("pcawg_breast, rank 8, KL", breast, lambda X: fit(X, 8, jnmf.kl()), ["rows", "counts"]),
        ("Baltimore, rank 7, weighted", air, lambda X: fit(X, 7, weighted), ["rows"]),
        (
            "20 of pcawg_breast, refit",
            breast.labelling(breast.X)[:20],
            lambda X: jnmf.refit(X, cosmic),
            ["rows"],
        ),
    ]:
        model = make(X)
        one = fastest(functools.partial(make, X))[0]
        for kind in kinds:
            call = functools.partial(jnmf.bootstrap, X, model, resample=kind)
            call(repeats=4)
            many = fastest(call)[0]
            row(name, kind, one, many, many / one)


def main(arguments):
    cosmic = pd.read_csv(CATALOGUE, sep="\t", index_col=0).T
    parts = {
        "race": functools.partial(race, python=arguments.baseline or sys.executable),
        "accuracy": by_mutations,
        "bootstrap": resamples,
    }
    for name in arguments.cases or parts:
        parts[name](cosmic)
