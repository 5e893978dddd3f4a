"""A folder that keeps each finished member of a sweep, so that a killed one can resume."""

import contextlib
import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..files import replacing
from ..fit import Fit
from ..inputs import PathLike

FORMAT = 3
FIELDS = ("W", "H", "value", "loss", "kkt", "steps", "_status", "_history")


class CheckpointError(ValueError):
    """A checkpoint is damaged, or was written by a call with other data or arguments. It is a `ValueError`.

    Delete the checkpoint, or choose another folder, to do the work afresh.

    Attributes:
        path: The file or folder that cannot be used.
        reason: What is wrong, in words.

    Example:
        ```python
        jnmf.sweep(X, 3, restarts=3, checkpoint="runs")
        try:
            jnmf.sweep(2 * X, 3, restarts=3, checkpoint="runs")
        except jnmf.CheckpointError as error:
            print(error.reason)
        ```
    """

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
    """`identity` is a fingerprint of the call, and `surroundings` one of what its function reaches, if any.

    The fingerprints of formats 1 and 2 cannot be taken again, so their fits must prove themselves.
    """

    def __init__(self, folder: PathLike, identity: str, surroundings: str | None) -> None:
        self.folder, self.label_file = Path(folder), Path(folder, "sweep.json")
        version = importlib.metadata.version("jnmf")
        self.label = {"format": FORMAT, "sweep": identity, "surroundings": surroundings, "jnmf": version}
        if not self.label_file.exists():
            if any(self.folder.glob("member-*.npz")):
                raise CheckpointError(self.folder, "holds fits but no sweep.json. Use an empty folder.")
            self.folder.mkdir(parents=True, exist_ok=True)
            self.write_label()
        with reading(self.label_file):
            saved = json.loads(self.label_file.read_text())
            if saved["format"] > FORMAT:
                raise CheckpointError(self.label_file, "was written by a later jnmf. Upgrade jnmf.")
            self.needs_proof, self.same_version = saved["format"] < FORMAT, saved.get("jnmf") == version
            self.require(self.needs_proof or saved["sweep"] == identity)
            self.same_surroundings = saved.get("surroundings") == surroundings

    def write_label(self) -> None:
        with replacing(self.label_file) as file:
            file.write(json.dumps(self.label).encode())

    def require(
        self, same: bool, why: str = "the data, objective, grid, ranks, restarts, key or options have changed"
    ) -> None:
        if not same:
            raise CheckpointError(
                self.folder, f"holds a different sweep: {why}. Use another folder, or delete that one."
            )

    def load(self) -> Iterator[tuple[int, Fit]]:
        for path in sorted(self.folder.glob("member-*.npz")):
            with reading(path), path.open("rb") as content, np.load(content) as file:
                index, parts = int(path.stem.split("-")[1]), {name: file[name.strip("_")] for name in FIELDS}
                dispersion = file.get("dispersion")
            yield index, Fit(**parts, state=None, dispersion=dispersion)

    def save(self, index: int, fit: Fit) -> None:
        with replacing(self.folder / f"member-{index}.npz") as file:
            fields = FIELDS if fit.dispersion is None else (*FIELDS, "dispersion")
            np.savez(file, **{name.strip("_"): getattr(fit, name) for name in fields})
