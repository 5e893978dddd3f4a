"""The passes of a streamed fit, and the file from which they resume."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from ..data import Block, Blocks, Placer, filled_up, has_cancelled
from ..files import replacing
from ..fit import CHECKS, MAX_STEPS, Fit, Online, StoppingRule, Tally, Values, recorded, status_of
from ..numerics import ROUNDING, AnyArray, Factor, Flag, epsilon
from ..objectives import Objective, Score, Summary
from ..programs import array_module
from ..solvers import ROUND, Momentum
from .checkpoints import CheckpointError, reading

if TYPE_CHECKING:
    from tqdm import tqdm

FORMAT = 2
SAVE_SECONDS = 60
ZERO: Any = np.float32(0)


class Place(NamedTuple):
    """Where a run is: `done` blocks into a pass at `H`, after `passes` whole ones.

    `tally` covers those blocks, and in the others `W` is still to be multiplied by `growth`. A `last`
    pass may end the run. `rough` says that the loss from products has cancelled.
    """

    H: Factor
    previous: Factor
    growth: AnyArray
    momentum: Momentum
    history: Values
    last: bool
    tally: Tally = Tally(Summary(ZERO, ZERO, ZERO, ZERO), ZERO, ZERO, ZERO)
    passes: int = 0
    done: int = 0
    rough: bool = False

    @classmethod
    def opening(cls, H: Any, last: bool) -> "Place":
        growth, history = np.ones((len(H), 1), H.dtype), array_module().full(len(CHECKS), np.inf, H.dtype)
        return cls(H, H, growth, Momentum.start((), H.dtype), history, last)


@dataclass
class Store:
    """A checkpoint, which only a run of the same `identity`, on rows with the same `digest`, may resume."""

    file: Path
    identity: str
    digest: str
    saved_at: float = 0.0

    def load(self) -> tuple[Place, np.ndarray, bool] | None:
        """Also whether the run has to prove itself: the first format's identity cannot be taken again."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.saved_at = time.monotonic()
        if not self.file.exists():
            return None
        with reading(self.file), self.file.open("rb") as content, np.load(content) as file:
            W, needs_proof = file["W"], bool(file["format"] == 1)
            self.require(needs_proof or (file["format"], file["identity"]) == (FORMAT, self.identity))
            self.require(file.get("digest", self.digest) == self.digest)
            blank = Place.opening(W[:1], False)
            return (
                jax.tree.map_with_path(lambda path, _: file[jax.tree_util.keystr(path)], blank),
                W,
                needs_proof,
            )

    def require(self, same: bool) -> None:
        if not same:
            raise CheckpointError(
                self.file.parent,
                "holds a different run: the data, rank, objective, blocks or start have changed. Use "
                "another folder, or delete that one.",
            )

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
    progress_bar: "tqdm"
    checked: bool = False

    def run(self, place: Place, tol: float, limit: int) -> Fit:
        rule = StoppingRule.of(self.online.objective.loss, tol, np.int32(min(limit, MAX_STEPS)))
        while True:
            place = self._read_all(place, solve=place.last and tol > 0)
            score = jax.device_get(self.online.measure(place.tally, place.H))
            self.progress_bar.set_postfix_str(
                f"pass {place.passes + 1}, objective {score.value:.6g}, kkt {score.kkt:.1e} of {tol:.1e}"
            )
            history = recorded(place.history, np.int32(place.passes), score.value)
            settled = rule.is_met(score, history, 0, np.int32(place.passes))
            if not np.isfinite(score.value) or (place.last and (settled or place.passes >= limit)):
                return self._result(place._replace(history=history), score, settled)
            last = bool(settled) or place.passes + 1 >= limit
            place = self._next(place, bool(score.value > place.history[-1]), last)._replace(history=history)
            if self.store is not None:
                self.store.save(place, self.W)

    def reproduces(self, place: Place) -> bool:
        """Whether the saved factors have the saved objective on this data, or between passes less."""
        objective, size = self.online.objective, self.blocks.size
        by_row, H = objective.without_penalties(on=["H"]), place.H if place.done else place.previous
        value = 0.0 if place.done else sum(float(t.total((H, H))) for t in objective.penalties if t.on == "H")
        for start, rows in itertools.islice(self.blocks(), int(place.done) or None):
            W = filled_up(self.W[start : start + size], size, rows.shape[0]) * (
                1 if place.done else place.growth.T
            )
            value += float(by_row(self.place_block(rows, size, start).X, W, H))
        saved = place.tally.loss + place.tally.penalty if place.done else place.history[-1]
        # A loss from products was rounded in proportion to the data, for which the prediction stands in.
        mass = (
            ((self.W.T @ self.W) * (H @ H.T)).sum()
            if objective.loss.squared
            else self.W.sum(axis=0) @ H.sum(axis=1)
        )
        slack = 1e-3 * abs(saved) + ROUNDING * epsilon(H) * mass
        return bool(value <= saved + slack and (value >= saved - slack or not place.done))

    def _next(self, place: Place, rose: bool, last: bool) -> Place:
        H, growth, _ = self.online.improve(place.tally.summary, place.H)
        ahead, momentum = self.online.ahead(H, place.previous, place.momentum, np.bool_(rose), np.bool_(last))
        rough = bool(has_cancelled(place.tally.loss, place.tally.summary.mass.sum()))
        return Place(
            ahead, H, np.asarray(growth), momentum, place.history, last, passes=place.passes + 1, rough=rough
        )

    def _read_all(self, place: Place, solve: bool) -> Place:
        whole = not place.done
        for block, (W, tally) in self._visits(place, solve):
            W, tally = jax.device_get((W, tally))
            self.W[block.start : block.start + block.length] = W.T[: block.length]
            place = place._replace(tally=jax.tree.map(np.add, place.tally, tally), done=place.done + 1)
            self.progress_bar.update(block.length)
            if self.store is not None and time.monotonic() - self.store.saved_at > SAVE_SECONDS:
                self.store.save(place, self.W)
        self.checked |= whole
        return place

    def _visits(self, place: Place, solve: bool) -> Iterator[tuple[Block, tuple[Factor, Tally]]]:
        """One block behind, so that the next is read while the device works."""
        pending: list[tuple[Block, tuple[Factor, Tally]]] = []
        size = self.blocks.size
        limit = None if solve else np.int32(ROUND)
        for start, rows in self.blocks(int(place.done)):
            block = self.place_block(rows, size, start, check=not self.checked)
            yield from pending
            W = np.zeros((len(place.H), size), self.W.dtype)
            W[:, : block.length] = self.W[start : start + size].T * place.growth
            new, tally = self.online.visit(block.X, np.int32(block.length), W, place.H, limit)
            if place.last and place.rough:
                tally = tally._replace(loss=Objective((self.online.objective.loss,))(block.X, new.T, place.H))
            pending = [(block, (new, tally))]
        yield from pending

    def _result(self, place: Place, score: Score, settled: Flag) -> Fit:
        H, loss, value, kkt = np.array(place.H), np.maximum(score.loss, 0), score.value, score.kkt
        status = status_of(score, settled, np.False_)
        return Fit(self.W, H, value, loss, kkt, np.int32(place.passes), status, place.history, state=None)  # type: ignore[arg-type]
