"""How well missing cells are predicted, against the column means, at low and at high ranks."""

import numpy as np

import jnmf

from .cases import digits, load
from .models import air_quality
from .timing import header, row

SHARES = (0.1, 0.3, 0.5)


def cases():
    rng = np.random.default_rng(0)
    _, baltimore, weights = next(air_quality())
    yield "digits", digits(), jnmf.frobenius, (5, 20, 42)
    yield "digits, KL", digits(), jnmf.kl, (5, 20, 42)
    yield "pcawg_breast, KL", load("pcawg_breast"), jnmf.kl, (8, 64)
    yield "golub", load("golub"), jnmf.frobenius, (5, 25)
    yield "Baltimore, weighted", baltimore, lambda known: jnmf.frobenius(known * weights), (6, 17)
    yield "uniform noise, 100 x 60", rng.random((100, 60), np.float32), jnmf.frobenius, (10, 40)


def errors(X, rank, loss, share):
    """The fit's root-mean-square error on the missing cells over that of the column means, and its status."""
    known = np.random.default_rng(1).random(X.shape) >= share
    fit = jnmf.factorize(X, rank, loss(known))
    means = np.broadcast_to(X.mean(axis=0, where=known), X.shape)
    ours, theirs = (np.linalg.norm((Y - X)[~known]) for Y in (np.asarray(fit.W @ fit.H), means))
    return f"{ours / theirs:.2f}" + ("" if fit.converged else f" ({fit.status.name})")


def main(arguments):
    header("data", "rank", *(f"{share:.0%} missing" for share in SHARES))
    for name, X, loss, ranks in cases():
        for rank in ranks:
            row(name, rank, *(errors(X, rank, loss, share) for share in SHARES))
