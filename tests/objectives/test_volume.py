import numpy as np
import pytest

import jnmf

from ..helpers import close, degrees, planted


def test_its_value_is_relative_to_the_data():
    W, H = planted()
    X, unit = W @ H + 0.1, H / np.linalg.norm(H, axis=1, keepdims=True)
    volume = np.linalg.slogdet(np.eye(3) + 10 * unit @ unit.T)[1]
    for loss, size in (jnmf.frobenius(), (X**2).sum()), (jnmf.kl(), X.sum()):
        assert (loss + jnmf.min_volume(0.1))(X, W, H) - loss(X, W, H) == close(0.1 * size * volume, 1e-4)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_it_finds_sources_of_which_no_sample_is_pure(unit):
    rng = np.random.default_rng(0)
    sources, W = rng.uniform(0.2, 1, (4, 40)) ** 2, rng.uniform(0.3, 1, (300, 4))
    W *= rng.random(W.shape).argsort(axis=1) < 2
    X = np.float32(unit * W @ sources * rng.normal(1, 0.02, (300, 40)))
    plain, tight = (
        jnmf.factorize(X, 4, jnmf.frobenius() + jnmf.min_volume(*given)) for given in [(0.0,), ()]
    )
    assert tight.converged and degrees(tight.H, sources).max() < 2 < degrees(plain.H, sources).max() / 2


@pytest.mark.parametrize(("name", "radians"), [("samson", 0.06), ("jasper", 0.13)])
def test_the_default_finds_the_reference_spectra(real, name, radians):
    data = real(name)
    fit = jnmf.factorize(data["X"], len(data["true_components"]), jnmf.frobenius() + jnmf.min_volume())
    assert fit.converged and np.radians(degrees(fit.H, data["true_components"])).mean() < radians
