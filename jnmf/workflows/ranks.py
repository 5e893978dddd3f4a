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
# A stable rank is preferred if its error is higher by at most this share. Without a bound, data whose
# components are real but not unique would get rank 2, which is nearly always stable.
PRICE_OF_STABILITY = 0.1


@dataclass(frozen=True, repr=False)
class RankSelection:
    """The result of `select_rank`: the recommended `rank`, the `reason` in a sentence, and the `table()`."""

    rank: int
    _columns: Mapping[str, object]
    reason: str

    def table(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each rank and these columns.

        - `rank`: the rank.
        - `heldout`: the median held-out error of its runs.
        - `standard_error`: the standard error of the difference between that error and the lowest one.
        - `stability` and `least_stability`: the mean and the lowest stability of its components.
        - `failed`: how many of its runs failed.
        """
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
    """`jnmf.select_rank`, for data that is already prepared."""
    if not -1 <= min_stability <= 1:
        raise ValueError(f"min_stability must be a silhouette, from -1 to 1, not {min_stability!r}.")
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
    least = np.array([s.min() for s in stability])
    rank, reason = stable_rank([m.rank for m in members[::restarts]], medians, least >= min_stability, chosen)
    return RankSelection(rank, columns, reason)


def stable_rank(ranks: list[int], errors: np.ndarray, stable: np.ndarray, supported: int) -> tuple[int, str]:
    """The highest stable rank that predicts nearly as well as `ranks[supported]`, or that one; and why."""
    near = errors <= errors[supported] + PRICE_OF_STABILITY * abs(errors[supported])
    choices = np.flatnonzero((stable & near)[: supported + 1])
    best = ranks[supported]
    if not len(choices):
        return best, f"Held-out error needs rank {best}, but its components vary from run to run."
    if (rank := ranks[choices[-1]]) == best:
        return best, f"Held-out error supports rank {best}, and its components are stable."
    return (
        rank,
        f"Held-out error supports rank {best}, but rank {rank} is stable and predicts nearly as well.",
    )
