"""What `save` accepts, `load` returns; and damage is named."""

import datetime

import dateutil.tz
import numpy as np
import pandas as pd
import pytest

import jnmf
from jnmf.io import DamagedFileError
from jnmf.io.saved_labels import restore_labels, store_labels
from tests.helpers import RANK, noisy


@pytest.fixture(scope="module")
def fit():
    return jnmf.factorize(noisy(), RANK)


def reloaded(fit, samples, path):
    jnmf.save(path / "model", jnmf.Model(fit, jnmf.frobenius(), samples))
    return jnmf.load(path / "model").samples


def days(zone):
    """They span the start of summer time."""
    return pd.date_range("2020-03-15", periods=30, tz=zone, name="day")


@pytest.mark.parametrize(
    "samples",
    [
        days("Europe/Berlin").as_unit("s"),
        days("UTC"),
        days("Europe/Berlin")[:29].insert(3, pd.NaT),
        days(datetime.timezone(datetime.timedelta(hours=-3.5))),
        pd.MultiIndex.from_arrays([days("Asia/Tokyo"), range(30)], names=["day", "run"]),
        pd.Index([*np.arange(29), "blank"], dtype=object),
        pd.to_timedelta(np.arange(30), "min"),
    ],
)
def test_labels_come_back_as_they_were(fit, samples, tmp_path):
    pd.testing.assert_index_equal(reloaded(fit, samples, tmp_path), samples)


def test_a_named_zone_of_dateutil(fit, tmp_path):
    stored = store_labels(days("Europe/Berlin"))
    stored[0]["type"] = "datetime64[ns, tzfile('/usr/share/zoneinfo/Europe/Berlin')]"  # as 0.2.1 wrote it
    assert [*map(str, restore_labels(stored))] == [*map(str, days("Europe/Berlin"))]


@pytest.mark.parametrize(
    "zone",
    [
        dateutil.tz.tzoffset(None, 3600),
        dateutil.tz.tzoffset("IST", 19_800),
        dateutil.tz.tzutc(),
        dateutil.tz.tzlocal(),
        datetime.timezone(datetime.timedelta(hours=10), "EST"),
    ],
    ids=repr,
)
def test_a_zone_that_no_name_defines_keeps_its_clock_times(fit, zone, tmp_path):
    assert [*map(str, reloaded(fit, days(zone), tmp_path))] == [*map(str, days(zone))]


def test_any_damage_to_a_model_is_named_or_harmless(fit, tmp_path):
    reloaded(fit, days("UTC"), tmp_path)
    path, random, refused = tmp_path / "model", np.random.default_rng(0), 0
    good = path.read_bytes()
    # Most of the ways to fail are in the zip's directory, at its end.
    for at in [*random.integers(len(good), size=50), *(len(good) - random.integers(1, 500, 150))]:
        path.write_bytes(good[:at] + bytes([good[at] ^ 1 << random.integers(8)]) + good[at + 1 :])
        try:
            model = jnmf.load(path)
        except DamagedFileError as error:
            assert error.path == path and "damaged" in str(error)
            refused += 1
        else:
            assert np.array_equal(model.fit.W, fit.W) and np.array_equal(model.fit.H, fit.H)
    assert refused > 80
