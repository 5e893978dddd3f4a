import os
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse

# Nearly all of the time here goes on compiling programs that then run for a millisecond.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each one maps memory, and a process may hold only so many maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def accelerator(monkeypatch):
    """Call it, and from then on jnmf makes the choices that it makes for a GPU."""

    def pretend():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield pretend
    jax.clear_caches()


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
