"""The passes of a streamed fit, and the file from which they resume."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ..data import Block, Blocks, Placer
from ..files import replacing
from ..fit import CHECKS, ROUGH, Fit, Online, Score, Tally, Tolerance, is_settled, status_of
from ..objectives import ROUNDING, Objective, Summary
from ..solvers import ROUND, Momentum
from .checkpoints import CheckpointError, reading

FORMAT = 1
SAVE_SECONDS = 60
ZERO: Any = np.float32(0)


class Place(NamedTuple):
    """Where a run is: `done` blocks into a pass at `H`, after `passes` whole ones.

    `tally` covers those blocks, and in the others `W` is still to be multiplied by `growth`. A `last`
    pass may end the run. `rough` says that the loss from products has cancelled.
    """

    H: Any
    previous: Any
    growth: Any
    momentum: Momentum
    history: Any
    last: Any
    tally: Tally = Tally(Summary(ZERO, ZERO, ZERO, ZERO), ZERO, ZERO, ZERO)
    passes: Any = 0
    done: Any = 0
    rough: Any = False

    @classmethod
    def opening(cls, H: Any, last: bool) -> "Place":
        growth, history = np.ones((len(H), 1), H.dtype), np.full(len(CHECKS), np.inf, H.dtype)
        return cls(H, H, growth, Momentum.start((), H.dtype), history, last)


@dataclass
class Store:
    """A checkpoint, which only a run of the same `identity`, on rows with the same `digest`, may resume."""

    file: Path
    identity: str
    digest: str
    saved_at: float = 0.0

    def load(self) -> tuple[Place, np.ndarray] | None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.saved_at = time.monotonic()
        if not self.file.exists():
            return None
        with reading(self.file), self.file.open("rb") as content, np.load(content) as file:
            saved = file["format"], file["identity"], file.get("digest", self.digest)
            if saved != (FORMAT, self.identity, self.digest):
                raise CheckpointError(
                    self.file.parent,
                    "holds a different run: the data, rank, objective, blocks or start have changed. Use "
                    "another folder, or delete that one.",
                )
            W = file["W"]
            blank = Place.opening(W[:1], False)
            return jax.tree.map_with_path(lambda path, _: file[jax.tree_util.keystr(path)], blank), W

    def save(self, place: Place, W: np.ndarray) -> None:
        named = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(place)}
        with replacing(self.file) as file:
            np.savez(file, format=FORMAT, identity=self.identity, digest=self.digest, W=W, **named)
        self.saved_at = time.monotonic()


@dataclass
class Passes:
    """`W` stays on the host, and is the only thing that grows with the rows."""

    blocks: Blocks
    place_block: Placer
    online: Online
    W: np.ndarray
    store: Store | None
    bar: Any
    checked: bool = False

    def run(self, place: Place, tol: float, limit: int) -> Fit:
        tolerance = Tolerance.of(tol, self.online.objective.loss.tol)
        while True:
            place = self._read_all(place, solve=place.last and tol > 0)
            score = jax.device_get(self.online.measure(place.tally, place.H))
            self.bar.set_postfix_str(
                f"pass {place.passes + 1}, objective {score.value:.6g}, kkt {score.kkt:.1e} of {tol:.1e}"
            )
            history = np.where(place.passes <= CHECKS, score.value, place.history)
            settled = is_settled(score, history, 0, place.passes, tolerance)
            if not np.isfinite(score.value) or (place.last and (settled or place.passes >= limit)):
                return self._result(place._replace(history=history), score, settled)
            last = settled or place.passes + 1 >= limit
            place = self._next(place, score.value > place.history[-1], last)._replace(history=history)
            if self.store is not None:
                self.store.save(place, self.W)

    def _next(self, place: Place, rose: bool, last: bool) -> Place:
        H, growth, _ = self.online.improve(place.tally.summary, place.H)
        ahead, momentum = self.online.ahead(H, place.previous, place.momentum, np.bool_(rose), np.bool_(last))
        noise = ROUNDING * np.finfo(self.W.dtype).eps * place.tally.summary.mass.sum()
        rough = noise > ROUGH * place.tally.loss
        return Place(
            ahead, H, np.asarray(growth), momentum, place.history, last, passes=place.passes + 1, rough=rough
        )

    def _read_all(self, place: Place, solve: bool) -> Place:
        whole = not place.done
        for block, (W, tally) in self._visits(place, solve):
            W, tally = jax.device_get((W, tally))
            self.W[block.start : block.start + block.length] = W.T[: block.length]
            place = place._replace(tally=jax.tree.map(np.add, place.tally, tally), done=place.done + 1)
            self.bar.update(block.length)
            if self.store is not None and time.monotonic() - self.store.saved_at > SAVE_SECONDS:
                self.store.save(place, self.W)
        self.checked |= whole
        return place

    def _visits(self, place: Place, solve: bool) -> Iterator[tuple[Block, tuple[Any, Tally]]]:
        """One block behind, so that the next is read while the device works."""
        pending: list[Any] = []
        size = self.blocks.size
        limit = None if solve else np.int32(ROUND)
        for start, rows in self.blocks(int(place.done)):
            block = self.place_block(rows, size, start, check=not self.checked)
            yield from pending
            W = np.zeros((len(place.H), size), self.W.dtype)
            W[:, : block.length] = self.W[start : start + size].T * place.growth
            W, tally = self.online.visit(block.X, np.int32(block.length), W, place.H, limit)
            if place.last and place.rough:
                tally = tally._replace(loss=Objective((self.online.objective.loss,))(block.X, W.T, place.H))
            pending = [(block, (W, tally))]
        yield from pending

    def _result(self, place: Place, score: Score, settled: Any) -> Fit:
        H, loss, value, kkt = np.array(place.H), np.maximum(score.loss, 0), score.value, score.kkt
        status = status_of(self.W.T, H, place.tally.summary.mass.sum(), settled, ~np.isfinite(value))
        return Fit(self.W, H, value, loss, kkt, np.int32(place.passes), status, place.history, state=None)  # type: ignore[arg-type]
