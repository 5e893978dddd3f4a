import numpy as np
import pytest
import scipy.sparse

import jnmf
from jnmf.workflows import sketches
from tests.helpers import distance, matched, planted

W, H = planted((200, 150), 4)
X = np.random.default_rng(0).poisson(3 * W @ H).astype(np.float32)


@pytest.fixture(autouse=True)
def small_data_is_sketched(monkeypatch):
    monkeypatch.setattr(sketches, "LEAST_WORK", 0)
    monkeypatch.setattr(sketches, "fits_per_device", lambda: None)  # as on a CPU


def count_fits(result):
    return len({id(fit) for fit in result.runs})


@pytest.mark.parametrize("given", [X, scipy.sparse.csr_array(X), 1e-6 * X], ids=["dense", "sparse", "small"])
def test_restarts_that_share_a_minimum_share_a_settled_fit(given):
    result, dense = jnmf.consensus(given, 4, restarts=6), scipy.sparse.csr_array(given).toarray()
    assert count_fits(result) < 6 and all(fit.converged for fit in result.runs)
    for fit in (result.fit, *result.runs):
        assert float(fit.value) == pytest.approx(
            float(((dense - np.matmul(fit.W, fit.H)) ** 2).sum()) / 2, rel=1e-4
        )
    plain = jnmf.consensus(given, 4, restarts=3, sketch=False)
    assert count_fits(plain) == 3 and matched(result.H, plain.H).min() > 0.999
    assert result.fit.value < 1.001 * plain.fit.value


def test_a_spare_component_is_still_unstable():
    stability = np.sort(jnmf.consensus(X, 5, restarts=10).stability)
    assert stability[0] < 0.8 < stability[2]


def test_a_sketched_consensus_resumes_exactly(tmp_path):
    whole = jnmf.consensus(X, 4, restarts=6, checkpoint=tmp_path)
    for member in (0, 4):
        (tmp_path / f"member-{member}.npz").unlink()
    resumed = jnmf.consensus(X, 4, restarts=6, checkpoint=tmp_path)
    assert all(distance(a.H, b.H) == 0 for a, b in zip(whole.runs, resumed.runs, strict=True))
    with pytest.raises(jnmf.CheckpointError, match="holds a different sweep"):
        jnmf.consensus(X, 4, restarts=6, checkpoint=tmp_path, sketch=False)


def test_only_plain_fits_of_even_data_are_sketched(monkeypatch):
    def first_source(source, *_):
        raise StopIteration(type(source))

    def is_sketched(X, *objective, **options):
        with pytest.raises(StopIteration) as caught:
            jnmf.consensus(X, 4, *objective, **options)
        return caught.value.value is sketches.OfSketch

    monkeypatch.setattr("jnmf.workflows.stability.collect", first_source)
    assert is_sketched(X, tol=None, allow_negative=False)
    assert not is_sketched(np.where(np.arange(150) == 0, 1e4, 1) * X)
    assert not is_sketched(np.where(np.eye(200, 150), np.nan, X))
    assert not is_sketched(X, jnmf.kl()) and not is_sketched(X, jnmf.frobenius() + jnmf.l1(0.1, "W"))
    for options in [{"tol": 0}, {"fixed": H[:1]}, {"init": "spa"}, {"resample": "rows"}]:
        assert not is_sketched(X, **options)
    with pytest.raises(ValueError, match="negative"):
        jnmf.consensus(X - 1, 4)
