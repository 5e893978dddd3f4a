"""jnmf against the installed peers, to equal loss and default against default."""

import functools
from collections import defaultdict

import matplotlib.pyplot as plt
import numpy as np

import jnmf

from . import peers
from .cases import CASES, goal, loss
from .timing import fastest, header, once, product_rate, ratio, row, step_seconds, time_to_reach


def race(case, rivals, axis):
    """Print one line per peer. Against scikit-learn, return the two ratios and the gap in loss."""
    X = case.data()
    fit = functools.partial(jnmf.factorize, X, case.rank, jnmf.kl() if case.kl else jnmf.frobenius())
    once(fit)
    own_time, own = fastest(fit)
    own_loss, summary = loss(X, own.W, own.H, case.kl), None
    counts = np.unique(np.geomspace(1, 1.5 * own.steps + 10, 7).astype(int))
    curve = [
        (seconds, float(fit.loss))
        for seconds, fit in (once(functools.partial(fit, tol=0, max_steps=n)) for n in counts)
    ]
    axis.plot(*zip(*curve, strict=True), marker=".", label="jnmf")
    for name, peer in rivals.items():
        if (result := peer(X, case.rank, case.kl)) is None:
            continue
        seconds, reached = result[0], loss(X, *result[1:], case.kl)
        if np.isnan(reached):
            row(case.name, name, seconds, "its result is NaN", *["-"] * 6)
            continue
        equal = goal(X, reached, case.kl)
        needed, steps = time_to_reach(fit, lambda fit, equal=equal: fit.loss <= equal, 500)
        stopped = "-"
        if name == "scikit-learn":
            stopped = ratio(stopped_early(X, case, equal), needed)
            summary = seconds / needed, seconds / own_time, own_loss / reached - 1
        status = "" if own.converged else f" ({own.status.name})"
        gap = f"{own_loss / reached - 1:+.2%}{status}"
        row(
            case.name,
            name,
            seconds,
            needed,
            steps,
            ratio(seconds, needed),
            stopped,
            own_time,
            ratio(seconds, own_time),
            gap,
        )
        axis.plot(seconds, reached, "o", color=f"C{1 + list(rivals).index(name)}", label=name)
    axis.set(title=case.name, xscale="log", xlabel="seconds", ylabel="loss")
    axis.tick_params(axis="x", which="minor", labelbottom=False)
    axis.legend(fontsize=7)
    return summary


def stopped_early(X, case, equal):
    """scikit-learn's time if it is stopped at the loss that counts as equal to its own."""
    beta = 1 if case.kl else 2
    start = functools.partial(peers.scikit_learn_fit, X, case.rank, beta, tol=0)
    W, H, _ = start(max_iter=1)
    count = 1
    while loss(X, W, H, case.kl) > equal and count < 200:  # going on from the last factors
        more = max(5, count // 5)
        W, H, _ = continued(X, case.rank, beta, W, H, more)
        count += more
    return fastest(functools.partial(start, max_iter=min(count, 200)))[0]


def continued(X, rank, beta, W, H, steps):
    from sklearn.decomposition import non_negative_factorization

    return non_negative_factorization(
        X,
        W,
        H,
        rank,
        init="custom",
        solver="cd" if beta == 2 else "mu",
        beta_loss=beta,
        tol=0,
        max_iter=steps,
    )


def step_rates(cases):
    """A step needs two products with the stored entries of X or, under KL, four."""
    rate = product_rate(2048)
    print(f"\nA float32 matrix product runs at {rate / 1e9:.0f} GFLOP/s.")
    header("case", "step ms", "GFLOP/s", "share")
    for case in cases:
        X = case.data()
        seconds = step_seconds(X, case.rank, jnmf.kl() if case.kl else jnmf.frobenius())
        own = (8 if case.kl else 4) * X.size * case.rank / seconds
        row(case.name, 1e3 * seconds, own / 1e9, f"{own / rate:.0%}")


def main(arguments):
    cases = [CASES[name] for name in arguments.cases or CASES]
    rivals = {name: peer for name, peer in peers.installed().items() if name in (arguments.peers or [name])}
    columns = min(len(cases), 5)
    rows = -(-len(cases) // columns)
    figure, axes = plt.subplots(
        rows, columns, figsize=(3.4 * columns, 3 * rows), layout="constrained", squeeze=False
    )
    header(
        "case",
        "peer",
        "peer s",
        "jnmf s to its loss",
        "steps",
        "ratio",
        "peer stopped there",
        "jnmf default s",
        "ratio",
        "jnmf's loss",
    )
    groups = defaultdict(list)
    for case, axis in zip(cases, axes.ravel(), strict=False):
        if summary := race(case, rivals, axis):
            groups[case.group].append(summary)
    print()
    for group, results in groups.items():
        mean = np.prod([result[0] for result in results]) ** (1 / len(results))
        print(f"{group}, to scikit-learn's loss, geometric mean: {mean:.1f}x")
    if groups:
        _, speed, gap = np.median([r for results in groups.values() for r in results], axis=0)
        print(f"default against default, medians: {speed:.1f}x at a loss of {gap:+.2%}")
    step_rates(cases)
    figure.savefig(arguments.figure, dpi=110)
