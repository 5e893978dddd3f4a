"""Choosing the rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data import Weights
from ..fit import objective_for
from ..inputs import KeyLike, MatrixLike, PathLike, whole_number
from ..objectives import FROBENIUS, Objective, Term
from ..weights import comparable_error, heldout_error
from ..weights import holdout as split
from .members import OfObjectives, objectives_by_rank
from .stability import align, feature_scales
from .sweeps import collect, failed, plan

if TYPE_CHECKING:
    import pandas as pd

# Errors below this share of what halving the prediction would give are all as good as exact.
EXACT_ERROR = 1e-7
# The least silhouette of a stable component.
MIN_STABILITY = 0.8


@dataclass(frozen=True, repr=False)
class RankSelection:
    """The result of `select_rank`: the recommended `rank`, the `reason` in a sentence, and the `table()`."""

    rank: int
    _columns: Mapping[str, object]
    reason: str

    def table(self) -> "pd.DataFrame":
        """Per rank: the median held-out error, the standard error of its gap to the lowest one, the
        mean and the least stability of the components, and how many runs failed."""
        import pandas as pd

        return pd.DataFrame(self._columns)

    def __repr__(self) -> str:
        return f"RankSelection(rank={self.rank})"


def select_rank(
    X: MatrixLike,
    ranks: int | Sequence[int],
    objective: Objective | Term = FROBENIUS,
    *,
    restarts: int = 5,
    holdout: float = 0.1,
    min_stability: float = MIN_STABILITY,
    key: KeyLike = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> RankSelection:
    """Recommend a rank: from the one with the lowest held-out error, step down for as long as the
    next is within one standard error of that.

    Each of the `restarts` hides different entries, and the same ones from every rank. The other
    arguments are those of `sweep`.
    """
    restarts = whole_number(restarts, "restarts", 2)
    design = plan(X, sorted(np.atleast_1d(ranks).tolist()), None, restarts, key, memory, options)

    members, objectives = design.members, objectives_by_rank(objective, design)
    objective = objective_for(design.table, objective)

    def parts(start: int) -> tuple[Weights, Weights]:
        return split(design.X, holdout, design.key_of(restarts + start), objective.loss.weights)

    source = OfObjectives(design, objectives, lambda start, X, _: (X, parts(start)[0]))
    fits = collect(source, checkpoint, progress, ("rank", holdout, objectives))
    by_rank = [fits[i : i + restarts] for i in range(0, len(fits), restarts)]
    errors = np.full((len(by_rank), restarts), np.inf)
    for start in range(restarts):
        test = parts(start)[1]
        for row, runs in zip(errors, by_rank, strict=True):
            if not failed(runs[start]):
                row[start] = np.nan_to_num(
                    comparable_error(design.X, runs[start], test, objective), nan=np.inf, posinf=np.inf
                )
    medians = np.median(errors, axis=1)
    if not np.isfinite(medians).any():
        raise ValueError("No rank has a held-out error: its fits failed, or X has too few entries to hide.")
    # Gaps are paired by hold-out, since which entries are hidden matters more than the rank.
    usable = np.isfinite(errors[medians.argmin()])
    with np.errstate(invalid="ignore"):
        gaps = errors[:, usable] - errors[medians.argmin(), usable]
        gap = np.median(gaps, axis=1)
        # For normal scatter, a median's standard error is 1.86 median deviations over root n.
        standard_error = 1.86 * np.median(np.abs(gaps - gap[:, None]), axis=1) / np.sqrt(usable.sum())
    good = [[fit for fit in runs if not failed(fit)] for runs in by_rank]
    scales = feature_scales(design.X, objective, good[medians.argmin()][0].H)
    stability = [align(runs, scales).stability() if len(runs) > 1 else np.full(1, np.nan) for runs in good]
    columns = {
        "rank": [m.rank for m in members[::restarts]],
        "heldout": np.where(np.isfinite(medians), medians, np.nan),
        "standard_error": standard_error,
        "stability": [s.mean() for s in stability],
        "least_stability": [s.min() for s in stability],
        "failed": [restarts - len(runs) for runs in good],
    }
    chosen = int(medians.argmin())
    halved = replace(good[chosen][0], W=good[chosen][0].W / 2)
    rounding = EXACT_ERROR * heldout_error(design.X, halved, test, objective)
    while chosen and (gap[chosen - 1] <= standard_error[chosen - 1] or medians[chosen - 1] < rounding):
        chosen -= 1
    rank, reason = stable_rank(columns["rank"], chosen, np.array(columns["least_stability"]), min_stability)
    return RankSelection(rank, columns, reason)


def stable_rank(ranks: list[int], supported: int, least: np.ndarray, bound: float) -> tuple[int, str]:
    """The highest rank up to `ranks[supported]` whose `least` stability reaches the `bound`, and why."""
    stable = np.flatnonzero(least[: supported + 1] >= bound)
    error = f"Held-out error supports up to rank {ranks[supported]}"
    if not len(stable):
        return ranks[supported], f"{error}, but no rank up to it is stable, so the components are uncertain."
    if stable[-1] == supported:
        return ranks[supported], f"{error}, and all of its components are stable."
    return ranks[
        stable[-1]
    ], f"{error}, but {ranks[stable[-1]]} is the highest whose components are all stable."
