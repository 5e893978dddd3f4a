"""How good the answers are: chosen ranks and gene programs."""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

import jnmf

from .sweeps import variable_genes
from .timing import header, row


def ranks():
    header("select_rank over 2-15, 200 x 100", "planted", "found")
    for noise in ("Gaussian", "Poisson"):
        found = []
        for rank in range(3, 13):
            rng = np.random.default_rng(rank)
            mean = rng.gamma(0.7, 2, (200, rank)) @ rng.gamma(0.7, 2, (rank, 100))
            X = rng.poisson(mean) if noise == "Poisson" else rng.normal(mean, 0.3 * mean.std())
            objective = jnmf.kl() if noise == "Poisson" else jnmf.frobenius()
            found.append(
                jnmf.select_rank(X, range(2, 16), objective, allow_negative=noise == "Gaussian").rank
            )
        row(noise, "3 to 12", found)


def gene_programs(rank=8, runs=20):
    import anndata
    from cnmf import cNMF

    X = variable_genes()
    with tempfile.TemporaryDirectory() as folder:
        data = anndata.AnnData(X.astype(float))
        data.write_h5ad(Path(folder, "counts.h5ad"))
        Path(folder, "genes.txt").write_text("\n".join(data.var_names))
        peer = cNMF(folder, "run")
        peer.prepare(f"{folder}/counts.h5ad", [rank], n_iter=runs, seed=0, genes_file=f"{folder}/genes.txt")
        peer.factorize()
        peer.combine()
        peer.consensus(rank, density_threshold=0.1, show_clustering=False)
        theirs = np.load(peer.paths["consensus_spectra"] % (rank, "0_1"))["data"]
    correlations = np.corrcoef(theirs, jnmf.consensus(X, rank, restarts=runs).H)[:rank, rank:]
    header("consensus against cnmf", "matched correlations")
    row(
        f"pbmc_facs, rank {rank}, {runs} runs",
        np.sort(correlations[linear_sum_assignment(-correlations)]).round(3).tolist(),
    )


def main(arguments):
    ranks()
    if importlib.util.find_spec("cnmf"):
        gene_programs()
