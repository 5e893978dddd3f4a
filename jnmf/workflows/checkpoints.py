"""A folder that keeps each finished member of a sweep, so that a killed one can resume."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..files import replacing
from ..fit import Fit

FORMAT = 1
FIELDS = ("W", "H", "value", "loss", "kkt", "steps", "_status", "_history")


def fingerprint(*parts: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(parts):
        if isinstance(leaf, np.ndarray | jax.Array):
            digest.update(f"{leaf.shape}".encode())
            digest.update(np.ascontiguousarray(leaf).data)
        else:  # a function's or an object's address differs from run to run
            plain = isinstance(leaf, str | int | float | np.generic)
            digest.update(
                str(leaf if plain else getattr(leaf, "__qualname__", type(leaf).__name__)).encode() + b"\0"
            )
    return digest.hexdigest()


class Checkpoint:
    def __init__(self, folder: Any, identity: str) -> None:
        self.folder, expected = Path(folder), {"format": FORMAT, "sweep": identity}
        label = self.folder / "sweep.json"
        if not label.exists():
            if any(self.folder.glob("member-*.npz")):
                raise ValueError(f"{self.folder} holds fits but no sweep.json. Use an empty folder.")
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(label) as file:
                file.write(json.dumps(expected).encode())
        elif json.loads(label.read_text()) != expected:
            raise ValueError(
                f"{self.folder} holds a different sweep: the data, objective, grid, ranks, restarts, "
                "key or options have changed. Use another folder, or delete that one."
            )

    def load(self) -> Iterator[tuple[int, Fit]]:
        for path in self.folder.glob("member-*.npz"):
            with np.load(path) as file:
                yield (
                    int(path.stem.split("-")[1]),
                    Fit(**{name: file[name.strip("_")] for name in FIELDS}, state=None),
                )

    def save(self, index: int, fit: Fit) -> None:
        with replacing(self.folder / f"member-{index}.npz") as file:
            np.savez(file, **{name.strip("_"): getattr(fit, name) for name in FIELDS})
