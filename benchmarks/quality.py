"""How good the answers are: clusters, restored faces, chosen ranks and gene programs."""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics import confusion_matrix, normalized_mutual_info_score

import jnmf

from .cases import load
from .sweeps import variable_genes
from .timing import header, row


def clusters():
    X, labels = load("coil20"), np.unique(load("coil20", "labels"), return_inverse=True)[1]
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    objective = jnmf.frobenius() + jnmf.graph(jnmf.graphs.knn(X, 5), 100, on="W")

    def scores(key, **options):
        fit = jnmf.factorize(X, 20, objective, init="random", key=key, **options)
        found = KMeans(20, n_init=20, random_state=0).fit_predict(np.asarray(fit.W))
        table = confusion_matrix(labels, found)
        return table[linear_sum_assignment(-table)].sum() / len(X), normalized_mutual_info_score(
            labels, found, average_method="max"
        )

    header("coil20, graph NMF, mean of 5 starts", "accuracy", "NMI")
    for name, options in [
        ("300 steps", {"tol": 0, "max_steps": 300}),
        ("3,000 steps", {"tol": 0, "max_steps": 3000}),
        ("defaults", {}),
    ]:
        row(
            name,
            *(f"{s:.1%}" for s in np.mean([scores(key, **options) for key in range(5)], axis=0)),
        )


def faces():
    clean = load("orl").reshape(400, 56, 2, 46, 2).mean(axis=(2, 4)) / 255
    rng, blocked = np.random.default_rng(3), clean.copy()
    for face, (i, j) in zip(blocked, rng.integers(0, (45, 35), (400, 2)), strict=True):
        face[i : i + 12, j : j + 12] = 1
    peppered = np.where(rng.random(clean.shape) < 0.2, rng.integers(0, 2, clean.shape), clean)
    header(
        "orl, rank 40, dB against the clean faces",
        "plain",
        "error_graph_nmf",
        "weights only",
        "graph only",
    )
    for name, images in [
        ("20% salt and pepper", peppered),
        ("a 12 x 12 block", blocked),
        ("no damage", clean),
    ]:
        X = images.reshape(400, -1)
        fits = [
            jnmf.factorize(X, 40),
            *(jnmf.error_graph_nmf(X, 40, **o) for o in ({}, {"neighbours": None}, {"mode": None})),
        ]
        row(
            name,
            *(
                f"{-10 * np.log10(((fit.W @ fit.H - clean.reshape(400, -1)) ** 2).mean()):.1f}"
                for fit in fits
            ),
        )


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
    clusters()
    faces()
    ranks()
    if importlib.util.find_spec("cnmf"):
        gene_programs()
