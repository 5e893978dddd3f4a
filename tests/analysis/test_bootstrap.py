"""Intervals hold the truth as often as they say, for every kind of model."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import jnmf
from jnmf.analysis import warm
from tests.analysis.test_references import KNOWN, mixtures

SAMPLES, FEATURES, RANK = 200, 40, 4


def planted(seed):
    """With so many zeros in both factors, the answer is unique."""
    rng = np.random.default_rng(seed)
    W, H = (rng.gamma(2, 2, s) * (rng.random(s) < 0.6) for s in [(SAMPLES, RANK), (RANK, FEATURES)])
    W[~W.any(axis=1), 0], H[0, ~H.any(axis=0)] = 1, 1
    lengths = np.linalg.norm(H, axis=1)
    return W * lengths, H / lengths[:, None], rng


def covered(result, W, H, level=0.9):
    """The share of the true entries above zero that the intervals hold: for H, W and the amounts."""
    order = cdist(result.model.H, H, "cosine").argmin(axis=1)
    truths = {"H": H[order], "W": W[:, order], "amounts": (W * H.sum(axis=1))[:, order]}
    ends = {what: np.array(result.interval(what, level)) for what in truths}
    return [((ends[what][0] <= T) & (ends[what][1] >= T))[T > 0].mean() for what, T in truths.items()]


def gaussian(Y, rng):
    return rng.normal(Y, 1), jnmf.frobenius()


def counts(Y, rng):
    return rng.poisson(Y), jnmf.kl()


def overdispersed(Y, rng):
    return 4 * rng.poisson(Y / 4), jnmf.kl()


def uncertain_with_gaps(Y, rng):
    uncertainties = 0.3 + 0.05 * Y
    X = np.where(rng.random(Y.shape) < 0.1, np.nan, rng.normal(Y, uncertainties))
    return X, jnmf.frobenius(jnmf.weights.uncertainty(uncertainties))


def correlated_in_time(Y, rng):
    return Y + rng.normal(size=(SAMPLES // 5, FEATURES)).repeat(5, axis=0), jnmf.frobenius()


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        (gaussian, {}),
        (counts, {}),
        (counts, {"resample": "counts"}),
        (overdispersed, {}),
        (uncertain_with_gaps, {}),
        (correlated_in_time, {"block": np.arange(SAMPLES) // 5}),
        (correlated_in_time, {"block": 20}),
    ],
)
def test_intervals_of_90_percent_cover_the_truth(noise, options):
    shares = []
    for seed in range(100, 108):
        W, H, rng = planted(seed)
        X, objective = noise(W @ H, rng)
        signed = {"allow_negative": objective.loss.takes_negative}
        result = jnmf.bootstrap(X, jnmf.Model.from_data(X, RANK, objective, **signed), **options | signed)
        assert (result.found == 1).all()
        shares.append(covered(result, W, H))
    assert np.abs(np.mean(shares, axis=0) - 0.9).max() <= 0.05


@pytest.mark.parametrize("resample", ["rows", "counts"])
def test_a_refit_keeps_its_components_and_covers_the_amounts(resample):
    X, W = mixtures(KNOWN, 80, seed=7)
    result = jnmf.bootstrap(X, jnmf.refit(X, KNOWN), 40, resample=resample)
    low, high = result.interval("amounts")
    assert 0.85 <= ((low <= W) & (high >= W)).to_numpy()[W > 0].mean() <= 0.95
    assert (result.present.to_numpy()[W > 0] == 1).all() and result.present.to_numpy()[W == 0].mean() < 0.02
    assert all(end.equals(result.model.H) for end in result.interval("H"))


@pytest.fixture(scope="module")
def table():
    W, H, rng = planted(0)
    return pd.DataFrame(rng.poisson(W @ H)).add_prefix("s", axis=0).add_prefix("f")


@pytest.fixture(scope="module")
def model(table):
    return jnmf.Model.from_data(table, RANK, jnmf.kl())


def width(result, what="H"):
    low, high = result.interval(what)
    return (high - low).to_numpy().mean()


def test_intervals_are_labelled_nested_and_in_the_units_of_the_data(table):
    model = jnmf.Model.from_data(table, RANK, jnmf.kl(), unit_variance=True)
    result = jnmf.bootstrap(table, model, 40)
    for what in ("H", "W", "amounts", "proportions", "profiles"):
        own = getattr(model, what) if what in "HW" else getattr(model, what)()
        (low, high), (inner_low, inner_high) = result.interval(what), result.interval(what, 0.5)
        assert ((low >= 0) & (low <= inner_low) & (inner_low <= own)).all(axis=None)
        assert ((own <= inner_high) & (inner_high <= high)).all(axis=None)
        assert 0 < width(result, what) < 0.5 * own.mean(axis=None)
    # Of 40 sorted draws, the second and the second last leave 2/41 of further draws on each side.
    low, high = result.interval("H", 37 / 41)
    ordered = np.sort(result.H, axis=0)
    np.testing.assert_allclose(low, np.minimum(ordered[1], model.H), rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(high, np.maximum(ordered[-2], model.H), rtol=1e-5, atol=1e-9)


def test_the_key_decides_and_the_order_of_named_data_does_not(table, model):
    first = jnmf.bootstrap(table, model, 5, key=1)
    assert np.array_equal(first.W, jnmf.bootstrap(table.iloc[::-1, ::-1], model, 5, key=1).W)
    assert not np.array_equal(first.H, jnmf.bootstrap(table, model, 5, key=2).H)


def test_large_fits_run_as_batches_with_the_same_result(table, model, monkeypatch):
    small = jnmf.bootstrap(table, model, 5)
    monkeypatch.setattr(warm, "SMALL_FIT", 0)
    np.testing.assert_allclose(jnmf.bootstrap(table, model, 5).H, small.H, atol=1e-4)


def test_a_spare_component_is_seldom_found_again():
    W, H, rng = planted(1)
    X = rng.normal(W[:, :3] @ H[:3], 1)
    model = jnmf.Model.from_data(X, RANK, allow_negative=True)
    found = jnmf.bootstrap(X, model, allow_negative=True).found
    assert found.idxmin() == model.amounts().sum().idxmin() and found.min() < 0.8


def test_fixed_entries_stay_and_a_penalty_does_not_empty_light_rows():
    W, H, rng = planted(2)
    X, known = rng.normal(W @ H, 1), np.array([H[0], np.where(H[1] == 0, 0, np.nan)], np.float32)
    model = jnmf.Model.from_data(
        X, RANK, jnmf.frobenius() + jnmf.l1(0.2, on="W"), fixed=known, allow_negative=True
    )
    result = jnmf.bootstrap(X, model, 30, allow_negative=True)
    assert np.array_equal(np.where(np.isnan(known), np.nan, result.H[:, :2]), [known] * 30, equal_nan=True)
    assert np.ptp(result.H[:, 1:], axis=0).any(axis=1).all()
    # Under noise of size one, least squares gives the coefficients this spread.
    expected = np.sqrt(np.linalg.inv(H @ H.T).diagonal()).mean()
    assert result.W.std(axis=0)[model.fit.W > 5].mean() == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("resample", ["rows", "counts"])
def test_sparse_data_gives_the_intervals_of_dense_data(table, resample, monkeypatch):
    X = np.random.default_rng(0).poisson(table / 10)
    model = jnmf.Model.from_data(X, RANK, jnmf.kl())
    dense = jnmf.bootstrap(X, model, resample=resample)
    monkeypatch.setattr("jnmf.data.stored.DENSE_IS_FASTER", 2)
    sparse = jnmf.bootstrap(scipy.sparse.csr_array(X), model, resample=resample)
    for what in "HW":
        assert width(sparse, what) == pytest.approx(width(dense, what), rel=0.05)


def test_other_data_is_noticed(table, model):
    with pytest.warns(RuntimeWarning, match="same data"):
        jnmf.bootstrap(2 * table, model, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": np.ones((2, 2))}, "jnmf.Model"),
        ({"X": np.ones((5, FEATURES))}, "200 samples"),
        ({"X": np.full((SAMPLES, FEATURES), 0.5), "resample": "counts"}, "whole numbers"),
        ({"repeats": 1}, "at least 2"),
        ({"resample": "columns"}, "resample must be"),
        ({"resample": "counts", "block": 5}, "block goes with"),
        ({"block": 0}, "at least 1"),
        ({"block": SAMPLES}, "at least 5"),
        ({"block": [1, 2]}, "label for each"),
        ({"init": "random"}, "no argument 'init'"),
    ],
)
def test_bad_arguments(table, model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jnmf.bootstrap(**{"X": table, "model": model} | arguments)


def test_bad_intervals(table, model):
    result = jnmf.bootstrap(table, model, 2)
    with pytest.raises(ValueError, match="intervals for"):
        result.interval("X")
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.interval("H", 90)
