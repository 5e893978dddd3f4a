"""Where a stream starts: at a fit to few of its rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data import Blocks, Placer, Weights, filled_up, stacked
from ..fit import Job, Online
from ..objectives import H_SIDE, Objective
from ..solvers import ROUND

# The sample has at least this many rows for each component.
ROWS_PER_COMPONENT = 20
# A row is unusual if the sample's components leave it this many times the mean loss.
UNUSUAL = 5
# Enough on the W of a row to tell how well it can be explained.
HALF_STEPS = np.int32(4 * ROUND)


@dataclass(frozen=True)
class Sample:
    """`rows`, which are a random `share` of the `blocks`."""

    rows: Any
    share: float
    blocks: Blocks
    place_block: Placer

    def components(self, rank: int, objective: Objective, options: dict[str, Any]) -> Any:
        return self._job(self.rows, rank, objective, options).components()

    def _job(self, rows: Any, rank: int, objective: Objective, options: dict[str, Any]) -> Job:
        try:
            X = self.place_block(rows, rows.shape[0]).X
        except ValueError:
            for start, block in self.blocks():  # to name the entry by its row in the data
                self.place_block(block, self.blocks.size, start)
            raise
        # Penalties on H weigh against all the rows.
        terms: Any = objective.terms
        shared = (
            replace(t, strength=t.strength * self.share) if getattr(t, "sides", ()) == (H_SIDE,) else t
            for t in terms
        )
        return Job.of(
            X, rank, Objective(tuple(shared)), allow_negative=self.place_block.allow_negative, **options
        )

    def with_unusual_rows(self, online: Online, H: Any, objective: Objective, options: dict[str, Any]) -> Any:
        """`H`, or better components if rows that the sample missed deserve one of their own."""
        opened, limit = online.opening(H, True), ROWS_PER_COMPONENT * len(H)
        unusual = self._unusual_rows(online, opened, limit)
        if not unusual.shape[0]:
            return H
        # Filled up with empty rows, they have one shape and need one program, however many they are.
        rows, rank = stacked([self.rows, filled_up(unusual, limit, unusual.shape[0])]), len(H)
        count = rows.shape[0]
        # Counted as if they were sampled, they can win a component. Each candidate then shows its worth where
        # they count as themselves.
        candidates = opened, online.opening(self._job(rows, rank, objective, options).components(), True)
        weights = np.where(np.arange(count) < self.rows.shape[0], 1, self.share).astype(H.dtype)
        weighted, X = objective.with_weights(Weights().times(rows=weights)), self.place_block(rows, count).X
        fits = []
        for start in candidates:
            W, _ = online.visit(X, np.int32(count), np.zeros((rank, count), H.dtype), start, HALF_STEPS)
            fits.append(self._job(rows, rank, weighted, options | {"init": (W.T, start)}).run())
        return min(fits, key=lambda fit: float(fit.value)).H

    def _unusual_rows(self, online: Online, H: Any, limit: int) -> Any:
        """Read everything once, for up to `limit` rows that `H` explains far worse than the rest."""
        kept, losses, total = self.rows[:0], np.empty(0), 0.0
        for start, rows in self.blocks():
            block = self.place_block(rows, self.blocks.size, start)
            own = np.asarray(online.row_losses(block.X, H, HALF_STEPS))[: block.length]
            worst = np.sort(np.argsort(-own)[:limit])
            kept, losses = stacked([kept, rows[worst]]), np.append(losses, own[worst])
            total += own.sum()
            worst = np.sort(np.argsort(-losses)[:limit])
            kept, losses = kept[worst], losses[worst]
        return kept[np.flatnonzero(losses > UNUSUAL * total / self.blocks.rows)]
