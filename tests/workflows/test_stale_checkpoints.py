"""A checkpoint never returns a fit of another problem, and a damaged one is named."""

import re

import numpy as np
import pandas as pd
import pytest

import jnmf
from tests.helpers import RANK, noisy

X = noisy()
STRENGTHS = {"weak": 0.01, "middling": 0.1, "strong": 1.0}
SETTINGS = pd.DataFrame({"scale": [1.0]})


def penalty(name):
    return jnmf.l1(STRENGTHS[name] * SETTINGS.scale[0], "W")


def fit(X, rank, key, name, file):
    return jnmf.factorize(X, rank, jnmf.frobenius() + float(file.read_text()) * penalty(name))


def sweep(folder):
    return jnmf.sweep(
        X, RANK, fit=fit, grid={"name": list(STRENGTHS)}, file=folder / "factor", checkpoint=folder
    )


@pytest.mark.parametrize("change", ["one entry of a dictionary", "table", "function", "file", "nothing"])
def test_a_change_to_what_a_function_uses_is_seen(change, tmp_path, monkeypatch):
    (tmp_path / "factor").write_text("1")
    first = sweep(tmp_path)
    if change == "nothing":
        assert sweep(tmp_path).table().equals(first.table())
        return
    if change == "table":
        monkeypatch.setitem(globals(), "SETTINGS", SETTINGS * 2)
    elif change == "function":
        monkeypatch.setitem(globals(), "penalty", lambda name: jnmf.l2(STRENGTHS[name], "W"))
    elif change == "file":
        (tmp_path / "factor").write_text("2")
    else:
        monkeypatch.setitem(STRENGTHS, "middling", 0.2)
    with pytest.raises(jnmf.CheckpointError, match="holds a different sweep"):
        sweep(tmp_path)


def stream(folder, X=X):
    return jnmf.factorize_stream(X, 1, block_rows=10, checkpoint=folder, tol=0, max_passes=2)


def test_a_stream_sees_a_change_in_any_row(tmp_path):
    stream(tmp_path)
    for row in range(len(X)):
        changed = X.copy()
        changed[row, 0] = -1
        with pytest.raises(jnmf.CheckpointError, match="holds a different run"):
            stream(tmp_path, changed)


def test_a_resumed_stream_checks_its_entries(tmp_path, monkeypatch):
    """A checkpoint from before there were checksums knows its data only by a sample."""
    stream(tmp_path)
    saved = dict(np.load(tmp_path / "stream.npz"))
    np.savez(
        tmp_path / "stream.npz", **{name: saved[name] for name in saved if name != "digest"} | {"format": 1}
    )
    for row in range(len(X)):
        changed = X.copy()
        changed[row, 0] = -1
        with pytest.raises(
            (jnmf.CheckpointError, jnmf.EntryError), match=rf"different run|X\[{row}, 0\] is negative"
        ):
            stream(tmp_path, changed)


@pytest.mark.parametrize("name", ["sweep.json", "member-1.npz", "stream.npz"])
def test_a_damaged_file_is_named(name, tmp_path):
    def run():
        return (
            stream(tmp_path) if name == "stream.npz" else jnmf.sweep(X, RANK, restarts=2, checkpoint=tmp_path)
        )

    run()
    good = (tmp_path / name).read_bytes()
    for content in (b"", good[:-20], good[:20] + bytes(200) + good[220:], b"[1]"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(
            jnmf.CheckpointError, match=rf"{re.escape(name)} is cut short or damaged"
        ) as caught:
            run()
        assert caught.value.path == tmp_path / name
