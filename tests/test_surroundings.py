"""What jnmf takes from the process and the libraries around it."""

import functools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
import scipy.sparse

import jnmf
from jnmf import programs
from jnmf.data import limits
from jnmf.workflows import batches
from tests.helpers import RANK, close, distance, noisy, start

X = noisy()


def output_of(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="it needs fork")
def test_a_forked_worker_is_told_to_use_spawn():
    assert '"spawn"' in output_of("""
import multiprocessing, numpy as np, jnmf
def fit(rank): return float(jnmf.factorize(np.eye(3), rank, tol=0, max_steps=1).value)
fit(1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    try: pool.map_async(fit, [2]).get(100)
    except RuntimeError as error: print(error)
""")


@pytest.mark.skipif(sys.platform != "linux", reason="it needs CPU affinity")
def test_threads_follow_the_cpu_affinity():
    assert output_of(f"""
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.cpu_count = lambda: 64
from {batches.__name__} import batch_size
print(batch_size((10, 10), 2, 4, False, 0, 1e12))
""").split() == ["2"]


def test_a_containers_limit_counts(tmp_path, monkeypatch, request):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text(f"{2**30}\n")
    monkeypatch.setattr(
        limits, "CONTAINER_LIMITS", [tmp_path / name for name in ("unlimited", "limited", "no")]
    )
    limits.host_memory.cache_clear()
    request.addfinalizer(limits.host_memory.cache_clear)
    with pytest.raises(MemoryError, match=r"the device has 1\.0 GiB"):
        jnmf.factorize(scipy.sparse.eye_array(10**6), 30)


def test_the_default_device_sets_the_limit(monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 123})
    monkeypatch.setattr(limits, "jax", SimpleNamespace(config=SimpleNamespace(jax_default_device=device)))
    assert limits.memory_limit() == 123


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_loop_over_shapes_does_not_pile_up_memory_maps(monkeypatch):
    monkeypatch.setattr(programs.program, "kept", functools.lru_cache(10)(programs.program.kept.__wrapped__))
    counts = []
    for rank in range(1, 8):
        jnmf.factorize(X, rank, tol=0, max_steps=1)
        counts.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert min(counts[-2:]) < min(counts[1:3]) + 200  # each program that stayed would add about 500


def test_every_integer_is_its_own_key():
    keys = [1, 2**32 + 1, 2**33 + 1, 2**70 + 1, np.uint64(2**40 + 1)]
    starts = [jnmf.factorize(X, RANK, init="random", key=key, tol=0, max_steps=0).H for key in keys]
    assert min(distance(a, b) for i, a in enumerate(starts) for b in starts[:i]) > 0.1


def test_an_optimiser_that_estimates_curvature_works_and_lookahead_is_refused():
    solver = jnmf.ProjectedGradient(optax.contrib.sophia(0.01))
    fit = jnmf.factorize(X, RANK, solver=solver, max_steps=3000)
    assert fit.value == close(jnmf.factorize(X, RANK).value, rel=0.05)
    with pytest.raises(ValueError, match="lookahead keeps two copies"):
        jnmf.factorize(X, RANK, solver=jnmf.ProjectedGradient(optax.lookahead(optax.sgd(0.1), 5, 0.5)))


def test_a_penalty_can_be_multiplied_by_a_number():
    (W, H), terms = start(), jnmf.l1(0.2, "W") + jnmf.l2(3.0, "H")
    expected = 0.1 * W.sum() + 0.75 * (H**2).sum()
    for halved in (0.5 * terms, terms * 0.5, np.float32(0.5) * terms):
        assert halved(X, W, H) == close(expected, rel=1e-5)
    assert jax.grad(lambda factor: (factor * terms)(X, W, H))(0.5) == close(2 * expected, rel=1e-5)
    with pytest.raises(TypeError, match="Dividing the penalties"):
        0.5 * jnmf.kl()
    with pytest.raises(ValueError, match="non-negative"):
        -1 * terms


def test_likely_mistakes_get_advice():
    with pytest.raises(TypeError, match="no argument 'resample'"):
        jnmf.select_rank(X, [2, 3], resample="rows")
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jnmf.factorize(np.stack([X, X]), RANK)


def test_a_models_convergence_is_drawn():
    model = jnmf.Model.from_data(X, RANK)
    figure = jnmf.plot.convergence(model)
    plt.close(figure)
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), model.fit.history.values)


def test_a_bad_entry_is_an_error_with_fields():
    bad = X.copy()
    bad[3, 4] = -1
    for call in (lambda: jnmf.factorize(bad, RANK), lambda: jnmf.NMF(RANK).fit(bad)):
        with pytest.raises(jnmf.EntryError) as caught:
            call()
        assert (caught.value.array, caught.value.index, caught.value.fault) == ("X", (3, 4), "negative")


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_stops_fits_that_would_never_end():
    calls = [
        "jnmf.factorize(X, 3, **endless)",
        "jnmf.Model.from_data(X, 3, **endless)",
        "jnmf.NMF(3, tol=0, max_iter=10**9).fit(X)",
        "list(batches.on_threads(enumerate([job(1), job(10**9), job(10**9), job(10**9)]), 2))",
        "jnmf.sweep(X, 3, restarts=1000, tol=0, max_steps=10**5)",
    ]
    assert output_of(f"""
import signal, threading, numpy as np, jnmf
from jnmf.fit import read_job
from jnmf.workflows import batches
X, endless = np.random.default_rng(0).random((30, 20), np.float32), dict(tol=0, max_steps=10**9)
job = lambda steps: read_job(X, 3, jnmf.frobenius(), tol=0, max_steps=steps)
jnmf.NMF(3, tol=0, max_iter=1).fit(X)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for call in {calls}:
    signal.alarm(1)
    try: eval("lambda: " + call)()
    except KeyboardInterrupt: print("stopped", threading.active_count() < 3)
""") == "stopped True\n" * len(calls)


def test_a_later_process_finds_its_programs_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    program = f"""
import jax, numpy as np, jnmf
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
jax.numpy.ones(3).sum()  # so that JAX has already looked for a cache
assert jnmf.cache_compilations({str(tmp_path / "new")!r}).is_dir()
jnmf.factorize(np.eye(3), 2, tol=0, max_steps=1)
print("cache_misses" in events, "cache_hits" in events)
"""
    assert [output_of(program).split() for _ in range(2)] == [["True", "False"], ["False", "True"]]


def test_newton_steps_on_many_threads_do_not_deadlock():
    assert output_of("""
import concurrent.futures, numpy as np, jnmf
rng = np.random.default_rng(0)
H = rng.random((17, 40), np.float32)
H[16] = H[0] + H[1]
X = rng.random((256, 17), np.float32) @ H
solve = lambda _: np.asarray(jnmf.transform(X, H, return_solved=True)[0])
first = solve(0)
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    print(all(np.array_equal(W, first) for W in pool.map(solve, range(60))))
""").split() == ["True"]
