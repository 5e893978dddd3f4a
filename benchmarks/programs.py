"""From a file of single-cell counts to consensus programs with their top genes, against the cnmf package.

Each side is a new process, so imports, reading and compilation count. `CNMF_PYTHON` names a Python that has
cnmf, if this one does not.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from .cases import load
from .timing import header, once, ratio, row

RANKS, RESTARTS, GENES = [6, 8, 10], 100, 2000

# One worker for each core, and none of its optional pictures and references.
THEIRS = """
import os, cnmf
run = cnmf.cNMF(".", "peer")
run.prepare("counts.h5ad", {ranks}, n_iter={restarts}, seed=0, num_highvar_genes={genes})
run.factorize_multi_process(len(os.sched_getaffinity(0)))
run.combine()
for rank in {ranks}:
    run.consensus(rank, density_threshold=0.1, show_clustering=False, build_ref=False)
    usage, _, _, top = run.load_results(rank, 0.1)
    usage.to_csv(f"theirs-{{rank}}.csv")
"""
OURS = """
import jnmf
counts = jnmf.io.read("counts.h5ad")
for rank in {ranks}:
    agreed = jnmf.consensus(counts, rank, restarts={restarts}, variable_genes={genes}, unit_variance=True)
    agreed.model.top_features(100).to_csv(f"genes-{{rank}}.csv")
    agreed.model.proportions().to_csv(f"ours-{{rank}}.csv")
"""


def write_counts(path):
    genes = anndata.utils.make_index_unique(pd.Index(load("pbmc_facs", "feature_names")))
    anndata.AnnData(load("pbmc_facs"), var=pd.DataFrame(index=genes)).write_h5ad(path)


def seconds(python, program, folder, **environment):
    code = program.format(ranks=RANKS, restarts=RESTARTS, genes=GENES)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)} | environment
    options = {"cwd": folder, "env": environment, "check": True, "stdout": subprocess.DEVNULL}
    return once(lambda: subprocess.run([python, "-W", "ignore", "-c", code], **options).returncode)[0]


def purity(usage):
    """The share of cells that are of the commonest sorted type among those with their leading program."""
    table = pd.crosstab(usage.argmax(axis=1), load("pbmc_facs", "labels"))
    return table.max(axis=1).sum() / len(usage)


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        write_counts(Path(folder, "counts.h5ad"))
        peer = os.environ.get("CNMF_PYTHON", sys.executable)
        theirs = seconds(peer, THEIRS, folder, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        ours = seconds(sys.executable, OURS, folder)
        header("pbmc_facs", "cnmf s", "jnmf s", "ratio")
        row(f"ranks {RANKS}, {RESTARTS} restarts", theirs, ours, ratio(theirs, ours))
        header("rank", "cnmf's purity", "jnmf's purity", "correlations of the matched programs' usage")
        for rank in RANKS:
            both = [
                pd.read_csv(f"{folder}/{side}-{rank}.csv", index_col=0).values for side in ("theirs", "ours")
            ]
            correlations = np.corrcoef(*both, rowvar=False)[:rank, rank:]
            matched = np.sort(correlations[linear_sum_assignment(-correlations)])
            row(rank, *map(purity, both), matched.round(2).tolist())
