"""Checkpoints of every format resume, although the code that wrote them has changed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import jnmf
from jnmf.workflows import members, sampling
from jnmf.workflows.fingerprints import fingerprint
from tests.helpers import tall

FIXTURES = Path(__file__).parent / "fixtures"
CELLS = np.arange(40 * 30).reshape(40, 30)
X = scipy.sparse.csr_array((CELLS % 13 == 0) * (1 + CELLS % 5), dtype=np.float32)


def sweep(folder, X=X, beta=0.25, rank=2):
    return jnmf.sweep(X, rank, jnmf.pe_nmf, {"alpha": [0.5], "beta": [beta]}, checkpoint=folder).best


def stream(folder, X=X, beta=0.25, rank=2):
    return jnmf.factorize_stream(X, rank, jnmf.pe_nmf(0.5, beta), block_rows=20, checkpoint=folder)


FORMATS = [(sweep, 1), (sweep, 2), (sweep, 3), (stream, 1), (stream, 2)]


@pytest.mark.parametrize(("run", "version"), FORMATS)
def test_a_run_resumes_without_starting_again(tmp_path, monkeypatch, run, version):
    for module in (members, sampling):
        monkeypatch.delattr(module, "read_job")
    fit = run(shutil.copytree(FIXTURES / f"{run.__name__}-format-{version}", tmp_path / "run"))
    W, H = fit.W.astype(float), fit.H.astype(float)
    value = ((X - W @ H) ** 2).sum() / 2 + 0.5 * H[0] @ H[1] + 0.25 * W.sum()
    assert fit.converged and fit.value == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(
    "change",
    [{"X": X[::-1]}, {"X": X[:30]}, {"beta": 0.5}, {"rank": 3}],
    ids=["rows", "shape", "strength", "rank"],
)
@pytest.mark.parametrize(("run", "version"), FORMATS)
def test_another_problem_is_refused_and_changes_no_file(tmp_path, run, version, change):
    saved = FIXTURES / f"{run.__name__}-format-{version}"
    with pytest.raises(jnmf.CheckpointError, match="holds a different"):
        run(shutil.copytree(saved, tmp_path / "run"), **change)
    assert all(path.read_bytes() == (tmp_path / "run" / path.name).read_bytes() for path in saved.iterdir())


def test_a_fingerprint_depends_on_the_matrix_and_not_on_its_layout():
    assert fingerprint(jnmf.prepare(tall())) == fingerprint(tall()) == fingerprint(tall().tocsc())
    assert fingerprint(tall()) != fingerprint(2 * tall())


def test_a_fingerprint_does_not_depend_on_the_names_of_classes():
    objective = jnmf.kl(np.ones((3, 4))) + jnmf.l1(0.1, "W")
    kinds = {
        type(part): type(part).__name__ for part in (objective, objective.loss.weights, *objective.terms)
    }
    before = fingerprint(objective)
    try:
        for kind in kinds:
            kind.__name__ = "Renamed"
        assert fingerprint(objective) == before != fingerprint(jnmf.kl(np.ones((3, 4))) + jnmf.l2(0.1, "W"))
    finally:
        for kind, name in kinds.items():
            kind.__name__ = name
