"""Checkpoints of every format resume, although the code that wrote them has changed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import jnmf
from jnmf.fit.job import Job
from jnmf.workflows.fingerprints import fingerprint
from tests.helpers import tall

FIXTURES = Path(__file__).parent / "fixtures"
CELLS = np.arange(40 * 30).reshape(40, 30)
X = scipy.sparse.csr_array((CELLS % 13 == 0) * (1 + CELLS % 5), dtype=np.float32)


def sweep(folder):
    return jnmf.sweep(X, 2, jnmf.pe_nmf, {"alpha": [0.5], "beta": [0.25]}, checkpoint=folder).best


def stream(folder):
    return jnmf.factorize_stream(X, 2, jnmf.pe_nmf(0.5, 0.25), block_rows=20, checkpoint=folder)


@pytest.mark.parametrize(("run", "version"), [(sweep, 1), (sweep, 2), (stream, 1)])
def test_a_run_resumes_without_starting_again(tmp_path, monkeypatch, run, version):
    monkeypatch.delattr(Job, "of")
    fit = run(shutil.copytree(FIXTURES / f"{run.__name__}-format-{version}", tmp_path / "run"))
    W, H = fit.W.astype(float), fit.H.astype(float)
    value = ((X - W @ H) ** 2).sum() / 2 + 0.5 * H[0] @ H[1] + 0.25 * W.sum()
    assert fit.converged and fit.value == pytest.approx(value, rel=1e-5)


def test_a_tall_matrix_keeps_its_fingerprint():
    expected = "b1bb9d8b2a300413b5ea1414942d34f3036c9be5df23cffd5302eb94b5cb6f62"
    assert fingerprint(jnmf.prepare(tall())) == expected
