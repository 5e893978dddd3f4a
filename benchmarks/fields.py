"""How well the models for particular fields do on real data: unmixing, overdispersed counts and batches."""

from pathlib import Path

import anndata
import numpy as np
from scipy.optimize import linear_sum_assignment, minimize_scalar
from scipy.stats import nbinom, poisson
from sklearn.neighbors import NearestNeighbors

import jnmf

from .cases import FOLDER, load
from .timing import header, row

# Added to each prediction of a held-out count, so that none is impossible.
SMOOTHING = 1e-3


def unmixing():
    header("scene", "plain, rad", "min_volume(), rad")
    for name in "samson", "jasper":
        truth, angles = load(name, "true_components"), []
        for objective in jnmf.frobenius(), jnmf.frobenius() + jnmf.min_volume():
            H = np.float64(jnmf.factorize(load(name), len(truth), objective).H)
            between = np.arccos(truth @ H.T / np.linalg.norm(truth, axis=1, keepdims=True))
            angles.append(between[linear_sum_assignment(between)].mean())
        row(name, *angles)


def overdispersion():
    X = load("pbmc_facs")
    X = X[:, np.argsort(-X.sum(axis=0).A1)[:2000]].toarray()
    test = np.random.default_rng(0).random(X.shape) < 0.1
    fits = [
        jnmf.factorize(X, 10, loss(weights=np.float32(~test))) for loss in (jnmf.kl, jnmf.negative_binomial)
    ]
    by_kl, own = (np.float64(fit.W @ fit.H)[test] + SMOOTHING for fit in fits)

    def surprise(dispersion, means):
        return -nbinom.logpmf(X[test], 1 / dispersion, 1 / (1 + dispersion * means)).mean()

    best = minimize_scalar(surprise, bounds=(1e-4, 1), args=(by_kl,))
    header("fit", "scored at the dispersion", "negative log-likelihood of a held-out count")
    row("kl()", 0, f"{-poisson.logpmf(X[test], by_kl).mean():.5f}")
    row("kl()", best.x, f"{best.fun:.5f}")
    row("negative_binomial()", dispersion := float(fits[1].dispersion), f"{surprise(dispersion, own):.5f}")


def batches():
    rng, cells = np.random.default_rng(0), anndata.read_h5ad(Path(FOLDER) / "files" / "ifnb_small.h5ad")
    X, kinds = load("pbmc_facs"), load("pbmc_facs", "labels")
    cases = [
        ("ifnb_small", cells, cells.obs["batch"].to_numpy(str), None),
        ("pbmc_facs as it is", X, None, kinds),
    ]
    for name, chances in [
        ("planted", np.full(5, 0.5)),
        ("planted, types uneven", np.array([0.85, 0.15, 0.8, 0.2, 0.5])),
    ]:
        batch, thinned = (rng.random(len(kinds)) < chances[kinds]).astype(int), X.copy()
        kept = rng.uniform(0.15, 1, (2, X.shape[1]))[batch[X.tocoo().row], X.indices]
        thinned.data = np.float32(rng.binomial(X.data.astype(int), kept))
        cases.append((name, thinned, batch, kinds))
    header("data", "batch=", "neighbours from the other batch", "neighbours of the same type")
    for name, data, batch, types in cases:
        for given in [None] if batch is None else [None, batch]:
            shares = jnmf.Model.from_data(data, 10, jnmf.kl(), batch=given).proportions().to_numpy()
            near = NearestNeighbors(n_neighbors=20).fit(shares).kneighbors(return_distance=False)
            mixed = "-" if batch is None else (batch[near] != batch[:, None]).mean()
            row(
                name,
                "no" if given is None else "yes",
                mixed,
                "-" if types is None else (types[near] == types[:, None]).mean(),
            )


def main(arguments):
    for part in unmixing, overdispersion, batches:
        if part.__name__ in (arguments.cases or [part.__name__]):
            part()
