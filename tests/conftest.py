import contextlib
import gc
import os
import sys
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse

from tests.helpers import own_programs

# Nearly all of the time here goes on compiling programs that then run for a millisecond, so XLA is asked to
# skip its optimiser and to build each program in one piece. Each of pytest's workers has one core.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
jax.config.update("jax_numpy_rank_promotion", "raise")
plt.switch_backend("Agg")
# Tracing makes millions of objects and few cycles.
gc.set_threshold(200_000, 20, 20)


# The quick tier: a module or two for each layer, and all those that compile little.
QUICK = """
    test_layers data/test_indices data/test_input objectives/test_values objectives/test_steps
    solvers/test_formulas fit/test_fit fit/test_starts weights/test_builders workflows/test_sketches
    analysis/test_references edges/test_models edges/test_saved_labels edges/test_plot edges/test_read
    edges/test_read_tables edges/test_read_matrices
""".split()  # noqa: SIM905


def pytest_configure(config):
    """The workers and the processes that tests start share what they compile, for this run only."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="jnmf-programs-")
        config.add_cleanup(folder.cleanup)
        settings = {"compilation_cache_dir": folder.name, "persistent_cache_min_compile_time_secs": 0.1}
        for name, value in settings.items():
            jax.config.update(f"jax_{name}", value)
            os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        module = item.path.relative_to(Path(__file__).parent).with_suffix("").as_posix()
        if module in QUICK and "data_folder" not in item.fixturenames:
            item.add_marker(pytest.mark.quick)
    # The longest test starts first, so that no worker waits for it at the end.
    items.sort(key=lambda item: item.name != "test_eight_simulated_devices")


@pytest.fixture
def optimised():
    """For a test that spends longer in its programs than in compiling them."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each kernel of a program maps memory, and Linux allows a process 65,530 maps."""
    yield
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > 35_000:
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
