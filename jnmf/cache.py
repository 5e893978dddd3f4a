"""The cache of compiled programs on disk, kept whole and within a size.

JAX writes an entry in place and never replaces it, so one that a killed run cut short would stay broken.
"""

import atexit
import contextlib
import json
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from .files import replacing
from .inputs import PathLike

LIMIT_BYTES = 256 * 2**20
# The size of each entry that a run has seen to its end.
RECORD = "sizes.json"
# How JAX names its entries. No other file is touched.
ENTRIES = f"*-{'[0-9a-f]' * 64}-cache"


def cache_compilations(folder: PathLike | None = None) -> Path:
    """Keep compiled programs on disk, so that later Python processes start their fits sooner.

    JAX compiles a program the first time that it meets a kind of problem. This function turns on JAX's
    persistent cache of such programs for the whole process. When the process ends, the programs that were
    used longest ago are removed until at most 256 MB are left.

    Args:
        folder: Where to keep them. The default is `jnmf` in the user's cache folder. Choose a folder that
            others cannot write to, because JAX runs what it finds there. Programs in it that jnmf has not
            recorded as completely written are removed.

    Returns:
        The folder.

    Example:
        ```python
        folder = jnmf.cache_compilations("compiled")
        ```
    """
    path = Path(platformdirs.user_cache_dir("jnmf") if folder is None else folder).expanduser().absolute()
    if jax.config.jax_compilation_cache_dir != str(path):  # type: ignore[attr-defined]
        path.mkdir(parents=True, exist_ok=True)
        remove_unrecorded(path)
        jax.config.update("jax_compilation_cache_dir", str(path))
        reset_cache()  # JAX looks for a folder only once
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    atexit.register(trim_and_record, path)
    return path


def remove_unrecorded(folder: Path) -> None:
    try:
        sizes = dict(json.loads((folder / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        sizes = {}
    for entry in folder.glob(ENTRIES):
        with contextlib.suppress(OSError):  # another run may have removed it
            if entry.stat().st_size != sizes.get(entry.name):
                entry.unlink()


def trim_and_record(folder: Path) -> None:
    """The entries that were used last are kept."""
    with contextlib.suppress(OSError):  # results do not depend on the cache
        stats = {entry: entry.stat() for entry in folder.glob(ENTRIES)}
        sizes, total = {}, 0
        for entry in sorted(stats, key=lambda e: max(stats[e].st_atime, stats[e].st_mtime), reverse=True):
            total += stats[entry].st_size
            if total > LIMIT_BYTES:
                entry.unlink(missing_ok=True)
            else:
                sizes[entry.name] = stats[entry].st_size
        with replacing(folder / RECORD) as file:
            file.write(json.dumps(sizes).encode())
