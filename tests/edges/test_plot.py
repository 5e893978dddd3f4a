import io
import itertools
from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.linalg import block_diag

import jnmf
from jnmf.channels import as_channels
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
    np.testing.assert_array_equal(drawn(plot.convergence({"a": fit}))[0].lines[0].get_data(), fit.history)
    np.testing.assert_array_equal(drawn(plot.components(fit))[1].lines[0].get_ydata(), H[1])
    np.testing.assert_array_equal(
        drawn(plot.components(fit, shape=(4, 5)))[2].images[0].get_array(), H[2].reshape(4, 5)
    )
    names = [f"${i}^$" for i in range(20)]  # not valid as mathematics
    top = drawn(plot.components(fit, names=names, top=3))[0].get_yticklabels()[-1].get_text()
    assert top == rf"\${H[0].argmax()}^\$"
    errors = X - np.asarray(fit.W) @ H
    np.testing.assert_allclose(
        drawn(plot.error_map(scipy.sparse.coo_array(X), fit))[0].images[0].get_array(), errors, atol=1e-5
    )
    np.testing.assert_allclose(
        drawn(plot.error_map(X, fit, shape=(4, 5), samples=[3]))[2].images[0].get_array().ravel(),
        errors[3],
        atol=1e-5,
    )
    weighted = drawn(plot.error_map(X, fit, weights=1 / (1 + X) ** 2))[0].images[0].get_array()
    np.testing.assert_allclose(weighted, errors / (1 + X), atol=1e-5)
    with pytest.raises(ValueError, match="covers 9 features"):
        plot.components(fit, shape=(3, 3))


def test_pictures_of_many_fits_show_their_numbers():
    result = jnmf.sweep(X, RANK, jnmf.pe_nmf, {"alpha": [0, 1.0], "beta": [0.3, 0.1, 0.0]})
    expected = result.table().loss.to_numpy().reshape(2, 3).T
    np.testing.assert_array_equal(drawn(jnmf.plot.sweep(result))[0].images[0].get_array(), expected)
    # Over the parameter that is not drawn, each cell shows the lowest loss.
    over_beta = drawn(jnmf.plot.sweep(result, "alpha", "rank"))[0].images[0].get_array()
    np.testing.assert_array_equal(over_beta, [expected.min(axis=0)])
    ranks = jnmf.select_rank(X, [2, 3], restarts=2)
    (errors, stabilities), table = drawn(jnmf.plot.rank_selection(ranks)), ranks.table()
    for line, column in zip(
        [errors.lines[0], *stabilities.lines[:2]], ["heldout", "stability", "least_stability"], strict=True
    ):
        np.testing.assert_allclose(line.get_xydata(), table[["rank", column]])
    agreed = jnmf.consensus(X, RANK, restarts=3)
    shown = drawn(jnmf.plot.consensus_matrix(agreed))[0].images[0].get_array()
    assert shown.sum() == pytest.approx(agreed.coclustering().sum())
    # The runs agree, so in cluster order each group of samples is one square on the diagonal.
    sizes = np.bincount((agreed.W * agreed.H.sum(axis=1)[None]).argmax(axis=1))
    squares = (block_diag(*(np.ones((n, n)) for n in order)) for order in itertools.permutations(sizes))
    assert any(np.array_equal(shown, expected) for expected in squares)


def model_with(H, features=None, samples=None, W=None, **fields):
    """A model with these factors, whatever they fit."""
    W = np.random.default_rng(0).random((30, len(H))) if W is None else W
    fit = jnmf.factorize(X, RANK).but(W=np.asarray(W, float), H=np.asarray(H, float))
    return jnmf.Model(fit, jnmf.frobenius(), samples, features, **fields)


def resamples_of(model):
    """Stands for a bootstrap, with intervals from half to twice the estimate at a level of 0.8."""

    def interval(what, level):
        assert level == 0.8
        return getattr(model, what)() / 2, getattr(model, what)() * 2

    return SimpleNamespace(interval=interval)


def heights(bars):
    return [bar.get_height() for bar in sorted(bars, key=lambda bar: bar.get_x())]


def flipped(bases):
    return bases.translate(str.maketrans("ACGT", "TGCA"))


MUTATIONS = [(b, o, n, a) for o in "CT" for n in "ACGT" if n != o for b in "ACGT" for a in "ACGT"]
SPELLINGS = [
    lambda b, o, n, a: f"{b}[{o}>{n}]{a}",
    lambda b, o, n, a: f"{b}.{o}.{n}.{a}".lower(),
    lambda b, o, n, a: f"{o}>{n} {b}{o}{a}",
    lambda b, o, n, a: (f"{o}>{n}", f"{b}{o}{a}"),
    lambda b, o, n, a: f"{b}{o}{a}_{o}>{n}",
    lambda b, o, n, a: f"{b}{o}{a}>{b}{n}{a}",
    lambda b, o, n, a: f"{b}{o}{a}{n}",
    lambda b, o, n, a: f"{o}{n} {b}.{a}",
    lambda b, o, n, a: flipped(f"{a}[{o}>{n}]{b}"),
]


@pytest.mark.parametrize("spell", SPELLINGS)
def test_mutation_channels_come_in_their_order_and_colours_however_they_are_spelled(spell):
    order = np.random.default_rng(0).permutation(96)
    model = model_with([order + 1], pd.Index([spell(*MUTATIONS[i]) for i in order]))
    (axis,) = drawn(jnmf.plot.profiles(model))
    bars = sorted(axis.containers[0], key=lambda bar: bar.get_x())
    np.testing.assert_allclose(heights(bars), np.arange(1, 97) / (96 * 97 / 2))
    colours = [matplotlib.colors.to_hex(bar.get_facecolor()) for bar in bars]
    assert colours == list(np.repeat(["#03bdef", "#010101", "#e42926", "#cbcaca", "#a2cf63", "#ecc7c5"], 16))
    assert [label.get_text() for label in axis.get_xticklabels()] == [b + o + a for b, o, _, a in MUTATIONS]


def test_other_names_made_of_bases_are_not_taken_for_channels():
    assert as_channels(["".join(word) for word in itertools.product("ACGT", repeat=4)][:96]) is None
    assert as_channels(["A[C>A]A"] * 96) is None and as_channels(["ACGT", "CATG"]) is None


def test_categories_are_bars_and_ordered_numbers_are_a_line():
    H = np.random.default_rng(0).random((2, 20))
    species = model_with(H, [f"species {j}" for j in range(20)])
    axis = drawn(jnmf.plot.components(species))[1]
    assert not axis.lines and heights(axis.containers[0]) == H[1].tolist()
    assert axis.get_xticklabels()[3].get_text() == "species 3"
    axis = drawn(jnmf.plot.components(model_with(H, [f"{400 + 5 * j} nm" for j in range(20)])))[1]
    np.testing.assert_array_equal(axis.lines[0].get_data(), [400 + 5 * np.arange(20), H[1]])
    genes = model_with([np.arange(300)], [f"gene{j}" for j in range(300)])
    leading = drawn(jnmf.plot.profiles(genes, top=2))[0].get_yticklabels()
    assert [label.get_text() for label in leading] == ["gene298", "gene299"]


def test_amounts_are_stacked_and_unused_components_are_left_out():
    model = model_with([[1, 1], [1, 0], [0, 3]], samples=["b", "a"], W=[[1, 0, 2], [3, 0, 1]])
    figure = jnmf.plot.amounts(model)
    absolute, relative = drawn(figure)
    assert [heights(bars) for bars in absolute.containers] == [[2, 6], [6, 3]]
    assert [bar.get_y() for bar in absolute.containers[1]] == [2, 6]
    np.testing.assert_allclose(heights(relative.containers[0]), [2 / 8, 6 / 9])
    assert [label.get_text() for label in relative.get_xticklabels()] == ["b", "a"]
    assert [label.get_text() for label in figure.legends[0].get_texts()] == ["nmf0", "nmf2"]
    assert heights(drawn(jnmf.plot.amounts(model, only=["nmf2"]))[0].containers[1]) == [2, 6]
    with pytest.raises(ValueError, match="which are 'nmf0'"):
        jnmf.plot.amounts(model, only=["nmf7"])


def test_many_samples_and_components_keep_their_totals():
    table = pd.DataFrame(np.random.default_rng(0).random((150, 25)))
    layers = drawn(jnmf.plot.amounts(table))[0].collections
    assert len(layers) == len({tuple(layer.get_facecolor()[0]) for layer in layers}) == 19
    outline = layers[-1].get_paths()[0].vertices[:, 1]
    assert all(np.isclose(outline, total).any() for total in table.sum(axis=1))


@pytest.mark.parametrize("form", ["%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y %H:%M", "%Y-%m-%dT%H:%M:%S", None])
def test_amounts_over_dates_are_lines_that_break_at_a_gap(form):
    # No day is past the twelfth, so only the order tells which number is the month.
    dates = pd.date_range("2001-03-01", periods=12).append(pd.date_range("2001-04-01", periods=12))[::-1]
    model = model_with(np.ones((2, 1)), samples=dates.strftime(form) if form else dates, W=X[:24, :2])
    days, values = drawn(jnmf.plot.amounts(model))[1].lines[0].get_data()
    assert np.flatnonzero(np.isnan(values)).tolist() == [12]
    np.testing.assert_array_equal(np.delete(days, 12), matplotlib.dates.date2num(dates[::-1]))
    np.testing.assert_array_equal(np.delete(values, 12), X[:24, 1][::-1])


def test_dates_that_can_be_read_in_two_ways_stay_names():
    names = ["01/02/2024", "01/03/2024", "01/04/2024"]
    axes = drawn(jnmf.plot.amounts(pd.DataFrame({"a": [1, 2, 3]}, names)))
    assert [label.get_text() for label in axes[1].get_xticklabels()] == names


def test_intervals_and_matches_are_drawn_and_labels_stay_text():
    names = ["$a^$", "_b"]  # not valid as mathematics, and what a legend would hide
    model = model_with(X[:2], [f"${j}^$\n" for j in range(20)], [f"${i}^$" for i in range(30)], names=names)
    matches = pd.DataFrame({"component": names, "match": ["$x_$", "y"], "cosine": [0.9, 0.5]})
    options = {"intervals": resamples_of(model), "level": 0.8, "matches": matches}
    figure = jnmf.plot.amounts(model, **options)
    assert figure.legends[0].get_texts()[1].get_text() == "_b ≈ y (cosine 0.50)"
    for axis, values in [
        (drawn(figure)[2], model.amounts()[names[0]]),
        (drawn(jnmf.plot.profiles(model, **options))[0], model.profiles().loc[names[0]]),
    ]:
        assert axis.get_title("left") == r"\$a^\$ ≈ \$x_\$ (cosine 0.90)"
        ends = np.array(axis.collections[0].get_segments())[..., 1]
        np.testing.assert_allclose(ends, np.outer(values, [0.5, 2]))
    axis = drawn(jnmf.plot.top_features(model, 3, only="_b"))[0]
    np.testing.assert_array_equal(
        [bar.get_width() for bar in axis.patches], model.top_features(3).score[:2:-1]
    )
