"""Where a stream starts: at a fit to few of its rows."""

from dataclasses import dataclass, replace

import numpy as np
from jax import Array

from ..data import Blocks, Placer, Weights, filled_up, stacked
from ..fit import Job, Online, read_job, run
from ..inputs import HostMatrix
from ..objectives import Objective
from ..solvers import ROUND
from .members import Options

# The sample has at least this many rows for each component.
ROWS_PER_COMPONENT = 20
# A row is unusual if the sample's components leave it this many times the mean loss.
UNUSUAL = 5
# Enough on the W of a row to tell how well it can be explained.
HALF_STEPS = np.int32(4 * ROUND)


@dataclass(frozen=True)
class Sample:
    """`rows`, which are a random `share` of the `blocks`."""

    rows: HostMatrix
    share: float
    blocks: Blocks
    place_block: Placer

    def components(self, rank: int, objective: Objective, options: Options) -> Array:
        return _components(self._job(self.rows, rank, objective, options))

    def _job(self, rows: HostMatrix, rank: int, objective: Objective, options: Options) -> Job:
        try:
            X = self.place_block(rows, rows.shape[0]).X
        except ValueError:
            for start, block in self.blocks():  # to name the entry by its row in the data
                self.place_block(block, self.blocks.size, start)
            raise
        # Penalties on H weigh against all the rows.
        shared = objective.with_strengths(self.share, lambda term: term.on == "H")
        return read_job(
            X, rank, shared, allow_negative=self.place_block.allow_negative, may_pad=False, **options
        )

    def with_unusual_rows(self, online: Online, H: Array, objective: Objective, options: Options) -> Array:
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
        candidates = opened, online.opening(_components(self._job(rows, rank, objective, options)), True)
        weights = np.where(np.arange(count) < self.rows.shape[0], 1, self.share).astype(H.dtype)
        weighted, X = objective.with_weights(Weights().times(rows=weights)), self.place_block(rows, count).X
        fits = []
        for start in candidates:
            W, _ = online.visit(X, np.int32(count), np.zeros((rank, count), H.dtype), start, HALF_STEPS)
            fits.append(run(self._job(rows, rank, weighted, options | {"init": (W.T, start)})))
        return min(fits, key=lambda fit: float(fit.value)).H

    def _unusual_rows(self, online: Online, H: Array, limit: int) -> HostMatrix:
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


def _components(job: Job) -> Array:
    """`H` alone, which spares the closing solve for `W`."""
    return run(replace(job, rule=job.rule._replace(row_tol=None))).H
