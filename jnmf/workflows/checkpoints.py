"""A folder that keeps each finished member of a sweep, so that a killed one can resume."""

import contextlib
import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..files import replacing
from ..fit import Fit

FORMAT = 2
FIELDS = ("W", "H", "value", "loss", "kkt", "steps", "_status", "_history")
# A fit that is redone counts as the same if it differs by no more than this share.
SAME = 1e-4


class CheckpointError(ValueError):
    """The checkpoint at `path` is damaged, or belongs to another problem."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Damage to a file surfaces as any kind of exception."""
    try:
        yield
    except (CheckpointError, PermissionError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            path, f"is cut short or damaged ({error}). Delete it to redo that work."
        ) from error


class Checkpoint:
    """`label` is what `sweep.json` holds. A sweep of a function notes its `surroundings` there."""

    def __init__(self, folder: Any, identity: str, surroundings: str | None) -> None:
        self.folder, self.surroundings = Path(folder), surroundings
        path, expected = self.folder / "sweep.json", {"format": FORMAT, "sweep": identity}
        if not path.exists():
            if any(self.folder.glob("member-*.npz")):
                raise CheckpointError(self.folder, "holds fits but no sweep.json. Use an empty folder.")
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(
                    json.dumps(
                        expected | {"surroundings": surroundings, "jnmf": importlib.metadata.version("jnmf")}
                    ).encode()
                )
        with reading(path):
            self.label = json.loads(path.read_text())
            if self.label["format"] > FORMAT:
                raise CheckpointError(path, "was written by a later jnmf. Upgrade jnmf.")
            if self.label["sweep"] != identity:
                raise self._different(
                    "the data, objective, grid, ranks, restarts, key or options have changed"
                )

    def _different(self, why: str) -> CheckpointError:
        return CheckpointError(
            self.folder, f"holds a different sweep: {why}. Use another folder, or delete that one."
        )

    def in_doubt(self, settings: dict[int, Any]) -> set[int]:
        """Which of the stored fits, by number with their settings, must be redone to prove the rest.

        A function can depend on anything, so one always is; and one of each setting if what it reaches has
        changed. Another version of jnmf would not give the same fits, and its own stand.
        """
        if self.surroundings is None or not settings:
            return set()
        changed = self.label.get("surroundings", self.surroundings) != self.surroundings
        if self.label.get("jnmf") != importlib.metadata.version("jnmf"):
            if changed:
                raise self._different("something that fit uses has changed")
            return set()
        return set({setting if changed else None: index for index, setting in settings.items()}.values())

    def confirm(self, stored: Fit, again: Fit) -> None:
        for name in ("W", "H", "value"):
            before, now = (np.nan_to_num(getattr(fit, name)) for fit in (stored, again))
            if before.shape != now.shape or np.linalg.norm(now - before) > SAME * np.linalg.norm(before):
                raise self._different("fit now gives other results, so something that it uses has changed")

    def load(self) -> Iterator[tuple[int, Fit]]:
        for path in sorted(self.folder.glob("member-*.npz")):
            with reading(path), path.open("rb") as content, np.load(content) as file:
                index, parts = int(path.stem.split("-")[1]), {name: file[name.strip("_")] for name in FIELDS}
            yield index, Fit(**parts, state=None)

    def save(self, index: int, fit: Fit) -> None:
        with replacing(self.folder / f"member-{index}.npz") as file:
            np.savez(file, **{name.strip("_"): getattr(fit, name) for name in FIELDS})
