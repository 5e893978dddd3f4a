"""Predict held-out film ratings with NMF on the observed entries, against a bias-only baseline."""

from collections import defaultdict

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse
from datasets import REAL, load

import jnmf

RANKS, SPLITS = ([1, 3, 10], 5) if REAL else ([3], 1)
STRENGTHS = [0.1, 0.5, 1, 2, 4, 8, 12, 16, 32]
GRID = [(rank, strength) for rank in RANKS for strength in STRENGTHS]

stored = load("movielens_small").X.tocoo()
users, films, stars = stored.row, stored.col, stored.data


def biases(train, strength):
    """The mean, plus a ridge-penalised offset for each user and each film."""
    u, f, rest = users[train], films[train], stars[train] - stars[train].mean()
    (n, m), by_user = stored.shape, np.zeros(stored.shape[0])
    for _ in range(50):
        by_film = np.bincount(f, rest - by_user[u], m) / (np.bincount(f, minlength=m) + strength)
        by_user = np.bincount(u, rest - by_film[f], n) / (np.bincount(u, minlength=n) + strength)
    return stars[train].mean() + by_user[users] + by_film[films]


def nmf(values, train, rank, strength):
    X = scipy.sparse.csr_array((values[train], (users[train], films[train])), stored.shape)
    loss = jnmf.frobenius(jnmf.weights.observed(X))
    objective = loss + jnmf.l2(strength, on="W") + jnmf.l2(strength, on="H")
    fit = jnmf.factorize(X, rank, objective, init="random", allow_negative=True)
    return (np.asarray(fit.W)[users] * np.asarray(fit.H).T[films]).sum(axis=1)


def rmse(predictions, part):
    return np.sqrt(np.mean((np.clip(predictions, 0.5, 5) - stars)[..., part] ** 2, axis=-1))


curves, errors = defaultdict(list), defaultdict(list)
for seed in range(SPLITS):
    tenth = np.random.default_rng(seed).permutation(len(stars)) % 10
    train, validation, test = tenth > 1, tenth == 0, tenth == 1
    candidates = {"biases": [biases(train, s) for s in STRENGTHS]}
    baseline = candidates["biases"][rmse(candidates["biases"], validation).argmin()]
    rated = np.isin(films, films[train])  # NMF alone knows nothing of a film with no rating
    candidates["NMF"] = [np.where(rated, nmf(stars, train, *point), baseline) for point in GRID]
    candidates["biases + NMF"] = [baseline + nmf(stars - baseline, train, *point) for point in GRID]
    for name, predictions in candidates.items():
        curves[name].append(rmse(predictions, validation))
        errors[name].append(rmse(predictions[curves[name][-1].argmin()], test))

figure, axis = plt.subplots(layout="constrained")
for name, found in errors.items():
    wins = np.sum(np.less(found, errors["biases"]))
    note = "" if name == "biases" else f" (beats the biases in {wins} of {SPLITS} splits)"
    print(f"{name}: RMSE {np.mean(found):.3f}{note}")
    by_rank = np.mean(curves[name], axis=0).reshape(-1, len(STRENGTHS))
    axis.semilogx(STRENGTHS, by_rank.min(axis=0), marker="o", label=name)
axis.set(xlabel="strength of the l2 penalty", ylabel="validation RMSE in stars, at the best rank")
lowest = min(np.mean(curve, axis=0).min() for curve in curves.values())
axis.set_ylim(0.99 * lowest, 1.1 * np.mean(curves["biases"]))
axis.legend()
figure.savefig("ratings.png")
