"""JAX fixes its devices as it starts, so these tests start processes of their own."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from examples.two_processes import free_address

ROOT = Path(__file__).parents[2]
ON_CPU = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}


def test_eight_simulated_devices():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/scaling/on_eight_devices.py",
    ]
    run = subprocess.run(
        command, cwd=ROOT, env=ON_CPU | {"JAX_NUM_CPU_DEVICES": "8"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-8000:]


def test_the_example_gives_the_loss_of_one_process(tmp_path):
    command = [sys.executable, ROOT / "examples" / "two_processes.py"]
    output = subprocess.run(
        command, cwd=tmp_path, env=ON_CPU, capture_output=True, text=True, check=True, timeout=300
    ).stdout
    first, second, alone = map(float, re.findall(r"the loss is (\d+\.\d)", output))
    assert output.count("850 of 1700 rows") == 2 and first == second == pytest.approx(alone, rel=1e-4)


WORKER = """
import sys, jax, numpy as np, pytest, scipy.sparse, jnmf
from examples.two_processes import join
from tests.helpers import noisy

jax.config.update("jax_enable_x64", True)
join(sys.argv[1], process := int(sys.argv[2]))
X = noisy((61, 20), dtype=float)
X[:31, 10:] = 0  # so that the two need layouts of different sizes

class OwnRows:
    shape = X.shape
    def __getitem__(self, rows):
        assert (rows.start, rows.stop) == [(0, 31), (31, 61)][process]
        return scipy.sparse.csr_array(X[rows])

with pytest.raises(ValueError, match=["another process", r"X\\[40, 2\\] is negative"][process]):
    jnmf.factorize(jnmf.shard(np.where(np.arange(X.size).reshape(X.shape) == 802, -1, X)), 3)
sharded = jnmf.shard(OwnRows())
fit, alone = (jnmf.factorize(data, 3, jnmf.kl()) for data in (sharded, X))
np.savez(f"{process}.npz", W=fit.W, H=fit.H, W_alone=alone.W, H_alone=alone.H)
print("fitted", flush=True)
jnmf.factorize(sharded, 3, jnmf.kl(), tol=0, max_steps=10**9).W.block_until_ready()
"""


@pytest.mark.parametrize("victim", [0, 1])
def test_two_processes_agree_with_one_and_neither_outlives_the_other(tmp_path, victim):
    address, options = (
        free_address(),
        {"cwd": tmp_path, "env": ON_CPU, "stdout": subprocess.PIPE, "text": True},
    )
    with (
        subprocess.Popen([sys.executable, "-c", WORKER, address, "0"], **options) as first,
        subprocess.Popen([sys.executable, "-c", WORKER, address, "1"], **options) as second,
    ):
        both = first, second
        try:
            assert all(any("fitted" in line for line in process.stdout) for process in both)
            time.sleep(1)
            assert first.poll() is None and second.poll() is None
            both[victim].kill()
            assert both[1 - victim].wait(timeout=90) != 0
        finally:
            first.kill()
            second.kill()
    for process in range(2):
        with np.load(tmp_path / f"{process}.npz") as found:
            np.testing.assert_allclose(found["W"], found["W_alone"], atol=1e-6)
            np.testing.assert_allclose(found["H"], found["H_alone"], atol=1e-6)
