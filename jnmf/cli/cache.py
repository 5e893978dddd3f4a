"""The command's cache of compiled programs, kept whole and within a size.

JAX writes an entry in place and never replaces it, so one that a killed run cut short would stay broken.
"""

import contextlib
import json
from pathlib import Path

import click
import jax
import platformdirs

from ..files import replacing

LIMIT_BYTES = 256 * 2**20
# The size of each entry that a run has seen to its end.
RECORD = "sizes.json"


def use_cache() -> None:
    """Unless the user has given JAX a cache of their own."""
    folder = platformdirs.user_cache_dir("jnmf")
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir == folder:  # type: ignore[attr-defined]
        remove_unrecorded(Path(folder))
        click.get_current_context().call_on_close(lambda: trim_and_record(Path(folder)))


def remove_unrecorded(folder: Path) -> None:
    try:
        sizes = dict(json.loads((folder / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        sizes = {}
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(OSError):  # another run may have removed it
            if entry.stat().st_size != sizes.get(entry.name):
                entry.unlink()


def trim_and_record(folder: Path) -> None:
    """The entries that were used last are kept."""
    with contextlib.suppress(OSError):  # results do not depend on the cache
        stats = {entry: entry.stat() for entry in folder.glob("*-cache")}
        sizes, total = {}, 0
        for entry in sorted(stats, key=lambda e: max(stats[e].st_atime, stats[e].st_mtime), reverse=True):
            total += stats[entry].st_size
            if total > LIMIT_BYTES:
                entry.unlink(missing_ok=True)
            else:
                sizes[entry.name] = stats[entry].st_size
        with replacing(folder / RECORD) as file:
            file.write(json.dumps(sizes).encode())
