import numpy as np
import pytest

import jnmf
from tests.helpers import close, planted

W, H = planted((40, 30), 3)
X = W @ H + np.random.default_rng(0).normal(0, 0.4, (40, 30))


def ridge(strength):
    """On the bare masked loss, so that nothing else regularises the fit."""
    return jnmf.frobenius(missing="ignore") + jnmf.l2(strength, "W") + jnmf.l2(strength, "H")


def test_tuning_finds_what_a_grid_finds():
    tuned = jnmf.tune(X, 8, ridge, {"strength": 0.1}, holdout=0.3, allow_negative=True)
    train, test = jnmf.weights.holdout(X, 0.3)
    fits = (
        jnmf.factorize(X, 8, ridge(s).with_weights(train), allow_negative=True)
        for s in np.geomspace(0.1, 10, 15)
    )
    grid = [jnmf.weights.heldout_error(X, fit, test) for fit in fits]
    assert tuned.errors.min() < 0.8 * tuned.errors[0]
    assert tuned.errors.min() < 1.02 * min(grid)
    assert tuned.fit.value == close(ridge(**tuned.params)(X, tuned.fit.W, tuned.fit.H), rel=1e-5)


def test_values_that_have_no_logarithm_are_refused():
    with pytest.raises(ValueError, match="positive"):
        jnmf.tune(np.abs(X), 2, ridge, {"strength": 0.0})
