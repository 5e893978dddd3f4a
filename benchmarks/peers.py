"""Other libraries at their defaults. Each returns seconds, `W` and `H`, or `None` if it cannot."""

import contextlib
import importlib.util
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

from .timing import fastest


def scikit_learn_fit(X, rank, beta=2, **options):
    from sklearn.decomposition import NMF

    model = NMF(rank, beta_loss=beta, solver="cd" if beta == 2 else "mu", **{"random_state": 0} | options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it has not converged
        return model.fit_transform(X), model.components_, model.n_iter_


def scikit_learn(X, rank, kl):
    seconds, (W, H, _) = fastest(lambda: scikit_learn_fit(X, rank, 1 if kl else 2))
    return seconds, W, H


def nmf_torch(X, rank, kl, gpu=False):
    import nmf

    if scipy.sparse.issparse(X):
        return None
    options = {"beta_loss": "kullback-leibler", "algo": "mu"} if kl else {}
    with contextlib.redirect_stdout(None):
        seconds, (W, H, _) = fastest(lambda: nmf.run_nmf(X, rank, use_gpu=gpu, **options))
    return seconds, W, H


def torchnmf(X, rank, kl, gpu=False):
    import torch
    from torchnmf.nmf import NMF

    def fit():
        torch.manual_seed(0)
        model, device = NMF(X.shape, rank=rank), "cuda" if gpu else "cpu"
        if scipy.sparse.issparse(X):
            listed = X.tocoo()
            data = torch.sparse_coo_tensor(
                np.array(listed.coords), listed.data, X.shape, check_invariants=False
            ).coalesce()
        else:
            data = torch.from_numpy(X)
        model.to(device).fit(data.to(device), beta=1 if kl else 2)
        return model.H.detach().cpu().numpy(), model.W.detach().cpu().numpy().T

    seconds, (W, H) = fastest(fit)
    return seconds, W, H


ON_PYTORCH = [("nmf-torch", "nmf", nmf_torch), ("torchnmf", "torchnmf", torchnmf)]

RCPPML = """
arguments <- commandArgs(TRUE); setwd(arguments[1]); size <- as.integer(arguments[2:4])
library(Matrix); invisible(loadNamespace("RcppML"))
A <- if (file.exists("X.mtx")) t(as(readMM("X.mtx"), "CsparseMatrix")) else
  matrix(readBin("X.bin", "double", size[1] * size[2]), size[2])
seconds <- system.time(model <- RcppML::nmf(A, size[3], verbose = FALSE, seed = 1))[["elapsed"]]
writeBin(c(seconds, model$d * model$h, model$w), "result.bin")
"""


def rcppml(X, rank, kl):
    if kl:
        return None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if scipy.sparse.issparse(X):
            scipy.io.mmwrite(folder / "X.mtx", X)
        else:
            X.astype(float).tofile(folder / "X.bin")
        (folder / "fit.R").write_text(RCPPML)
        subprocess.run(
            ["Rscript", folder / "fit.R", name, *map(str, (*X.shape, rank))], check=True, capture_output=True
        )
        seconds, W, H = np.split(np.fromfile(folder / "result.bin"), [1, 1 + X.shape[0] * rank])
    return seconds[0], W.reshape(-1, rank), H.reshape(rank, -1)


def installed():
    peers = {"scikit-learn": scikit_learn}
    for name, module, peer in ON_PYTORCH:
        if importlib.util.find_spec(module):
            peers[name] = peer
    if (
        shutil.which("Rscript")
        and not subprocess.run(["Rscript", "-e", "library(RcppML)"], capture_output=True).returncode
    ):
        peers["RcppML"] = rcppml
    return peers
