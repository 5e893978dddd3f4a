import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse

import jnmf
from tests.helpers import RANK, noisy

matplotlib.use("Agg")
X = noisy()


def drawn(figure):
    figure.savefig(io.BytesIO())
    plt.close(figure)
    return figure.axes


def test_pictures_of_a_fit_show_its_numbers():
    fit, plot = jnmf.factorize(X, RANK), jnmf.plot
    H = np.asarray(fit.H)
    np.testing.assert_array_equal(
        drawn(plot.convergence({"a": fit}))[0].lines[0].get_ydata(), fit.history.values
    )
    np.testing.assert_array_equal(drawn(plot.components(fit))[1].lines[0].get_ydata(), H[1])
    np.testing.assert_array_equal(
        drawn(plot.components(fit, shape=(4, 5)))[2].images[0].get_array(), H[2].reshape(4, 5)
    )
    names = [f"${i}^$" for i in range(20)]  # not valid as mathematics
    top = drawn(plot.components(fit, names=names, top=3))[0].get_yticklabels()[-1].get_text()
    assert top == rf"\${H[0].argmax()}^\$"
    errors = X - fit.W @ H
    np.testing.assert_allclose(
        drawn(plot.error_map(scipy.sparse.coo_array(X), fit))[0].images[0].get_array(), errors, atol=1e-5
    )
    np.testing.assert_allclose(
        drawn(plot.error_map(X, fit, shape=(4, 5), samples=[3]))[2].images[0].get_array().ravel(),
        errors[3],
        atol=1e-5,
    )
    with pytest.raises(ValueError, match="covers 9 features"):
        plot.components(fit, shape=(3, 3))


def test_pictures_of_many_fits_show_their_numbers():
    result = jnmf.sweep(X, RANK, jnmf.pe_nmf, {"alpha": [0, 1.0], "beta": [0.3, 0.1, 0.0]})
    expected = result.table().loss.to_numpy().reshape(2, 3).T
    np.testing.assert_array_equal(drawn(jnmf.plot.sweep(result))[0].images[0].get_array(), expected)
    ranks = jnmf.select_rank(X, [2, 3], restarts=2)
    np.testing.assert_allclose(
        drawn(jnmf.plot.rank_selection(ranks))[1].lines[0].get_ydata(), ranks.table().stability
    )
    agreed = jnmf.consensus(X, RANK, restarts=3)
    shown = drawn(jnmf.plot.consensus_matrix(agreed))[0].images[0].get_array()
    assert shown.sum() == pytest.approx(agreed.coclustering().sum())
