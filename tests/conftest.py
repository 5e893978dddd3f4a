import contextlib
import gc
import os
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse

from tests.helpers import own_programs

# Nearly all of the time here goes on compiling programs that then run for a millisecond, so XLA is asked to
# skip its optimiser and to build each program in one piece. Later versions of JAX lack the last option.
IN_ONE_PIECE = jax.__version_info__ < (0, 11)
FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS + ["--xla_cpu_use_fusion_emitters=false"] * IN_ONE_PIECE))
# The workers that pytest starts inherit these. Each has one core, and after thousands of compilations its
# heap is so fragmented that glibc's allocator, at its default settings, takes a quarter of the time.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=2000:glibc.malloc.mxfast=0")
jax.config.update("jax_numpy_rank_promotion", "raise")
plt.switch_backend("Agg")
# Tracing makes millions of objects and few cycles.
gc.set_threshold(200_000, 20, 20)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each piece of a program maps memory, and a process may hold only so many maps."""
    yield
    if not IN_ONE_PIECE:
        jax.clear_caches()


@pytest.fixture
def as_a_user_has_it(tmp_path, monkeypatch):
    """For examples, which write their files to the current folder and rely on JAX's defaults."""
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        yield
    plt.close("all")


@pytest.fixture
def retrace():
    """Call it after patching what jnmf reads while it traces, so that no earlier program is used."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(own_programs())


@pytest.fixture
def accelerator(monkeypatch, retrace):
    """Call it, and from then on jnmf makes the choices that it makes for a GPU."""

    def pretend():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        retrace()

    return pretend


@pytest.fixture
def compilations():
    """A list that grows by one each time XLA compiles."""
    seen = []

    def note(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture(scope="session")
def data_folder():
    if "JNMF_DATA" not in os.environ:
        pytest.skip("JNMF_DATA is not set")
    return Path(os.environ["JNMF_DATA"])


@pytest.fixture(scope="session")
def real(data_folder):
    def load(name):
        file = dict(np.load(data_folder / f"{name}.npz"))
        if "X" not in file:
            parts = file["data"], file["indices"].astype(int), file["indptr"].astype(int)
            file["X"] = scipy.sparse.csr_array(parts, shape=tuple(file["shape"]))
        return file | {"X": file["X"].astype(np.float32)}

    return load
