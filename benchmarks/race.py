"""jnmf against the installed peers, to equal loss and default against default."""

import functools
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import NullFormatter, PercentFormatter

import jnmf

from . import peers
from .cases import CASES, Case, chosen, goal, loss
from .timing import Run, fastest, geometric_mean, header, once, product_rate, ratio, row, step_seconds


class Heat(NamedTuple):
    """A peer's `seconds` and `loss`, jnmf's lead to that loss and at its defaults, and the `gap` in loss."""

    case: Case
    peer: str
    seconds: float
    loss: float
    lead: float
    default_lead: float
    gap: float


def fit_of(case, X):
    return functools.partial(jnmf.factorize, X, case.rank, jnmf.kl() if case.kl else jnmf.frobenius())


def race(case, rivals):
    """Print one line per peer, and yield the heats of those that have a result."""
    X = case.data()
    fit = fit_of(case, X)
    once(fit)
    (own_time, own), run = fastest(fit), Run(fit)
    own_loss, status = loss(X, own.W, own.H, case.kl), "" if own.converged else f" ({own.status.name})"
    for name, peer in rivals.items():
        if (result := peer(X, case.rank, case.kl)) is None:
            continue
        seconds, reached = result[0], loss(X, *result[1:], case.kl)
        if np.isnan(reached):
            row(case.name, name, seconds, "its result is NaN", *["-"] * 6)
            continue
        equal, gap = goal(X, reached, case.kl), own_loss / reached - 1
        needed, steps = run.time_to(lambda steps, equal=equal: run[steps].loss <= equal, 500)
        row(
            case.name,
            name,
            seconds,
            needed,
            steps,
            ratio(seconds, needed),
            ratio(stopped_early(X, case, equal), needed) if name == "scikit-learn" else "-",
            own_time,
            ratio(seconds, own_time),
            f"{gap:+.2%}{status}",
        )
        yield Heat(case, name, seconds, reached, seconds / needed, seconds / own_time, gap)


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


def race_all(cases, rivals):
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
    heats = [heat for case in cases for heat in race(case, rivals)]
    print()
    if usual := [heat for heat in heats if heat.peer == "scikit-learn"]:
        summarise(usual)
    if len(usual) < len(heats):
        closest = min(heats, key=lambda heat: heat.lead)
        print(
            f"to any peer's loss, least: {closest.lead:.1f}x, on {closest.case.name} against {closest.peer}"
        )
    return heats


def summarise(heats):
    for group in dict.fromkeys(heat.case.group for heat in heats):
        leads = [heat.lead for heat in heats if heat.case.group == group]
        reached = [lead for lead in leads if lead]
        print(
            f"{group}, to scikit-learn's loss, reached on {len(reached)} of {len(leads)}"
            + (
                f"; geometric mean: {geometric_mean(reached):.1f}x; least: {min(reached):.1f}x"
                if reached
                else ""
            )
        )
    leads, gaps = [heat.default_lead for heat in heats], [heat.gap for heat in heats]
    print(
        f"default against default, medians: {np.median(leads):.1f}x at a loss of {np.median(gaps):+.2%}; "
        f"least: {min(leads):.1f}x; highest loss: {max(gaps):+.2%}"
    )


def draw(cases, heats, path):
    """jnmf's loss against time, up to where its default fit ends, and where each peer ends."""
    columns = min(len(cases), 5)
    rows = -(-len(cases) // columns)
    size = (max(2.3 * columns, 5), 2.1 * rows + 0.7)
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    names, lines = list(dict.fromkeys(heat.peer for heat in heats)), {}
    for case, axis in zip(cases, axes.ravel(), strict=False):
        fit = fit_of(case, case.data())
        settled = fit()
        counts = np.unique(np.geomspace(1, int(settled.steps), 7).round().astype(int))
        times, fits = zip(*(fastest(functools.partial(fit, tol=0, max_steps=n)) for n in counts), strict=True)
        excess = [float(each.loss / settled.loss) - 1 for each in fits]
        (lines["jnmf, stopped after more and more steps"],) = axis.plot(times, excess, marker=".")
        for heat in (heat for heat in heats if heat.case is case):
            point, colour = (heat.seconds, heat.loss / float(settled.loss) - 1), 1 + names.index(heat.peer)
            (lines[f"{heat.peer}, at its defaults"],) = axis.plot(*point, "o", color=f"C{colour}", ms=8)
            axis.axhline(point[1], color=f"C{colour}", linestyle=":", linewidth=1)
        axis.set(title=case.name, xscale="log")
        axis.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    figure.supxlabel("seconds, once compiled")
    figure.supylabel("loss above jnmf's default fit")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main(arguments):
    cases = chosen(CASES, arguments.cases)
    rivals = {name: peer for name, peer in peers.installed().items() if name in (arguments.peers or [name])}
    heats = race_all(cases, rivals)
    step_rates(cases)
    if arguments.figure:
        draw(cases, heats, arguments.figure)
