"""Each tutorial finds what its built-in data is known to hold, and gives the same from the reader's files."""

import re
import textwrap
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import jnmf
from examples import pictures
from jnmf import datasets
from tests.helpers import degrees, distance, matched

pytestmark = pytest.mark.usefixtures("as_a_user_has_it")


@pytest.fixture(autouse=True)
def built_in_data(monkeypatch):
    monkeypatch.delenv("JNMF_DATA", raising=False)


def run(name):
    variables = pictures.run(name)
    assert sorted(path.name for path in Path().glob("*.png")) == sorted(pictures.shown(name))
    return variables


def run_on_files(name, until="\0"):
    """With each marked line changed as the page's boxes say."""
    boxes = re.findall(
        r"(?ms)^    ```python\n(.*?)^    ```", pictures.PAGES[name].read_text(encoding="utf-8")
    )
    source, changed = re.subn(
        r"(?m)^.*# the line to change$", lambda _: textwrap.dedent(boxes.pop(0)), pictures.code(name)
    )
    assert changed and not boxes
    return pictures.run(name, source.partition(until)[0])


def test_topics():
    found, messages = run("topics"), datasets.newsgroups()
    by_group = found["shares"].groupby(messages.labels).mean().idxmax(axis=1)
    for group, words in by_group.items():
        assert set(words.split(", ")) <= set(datasets.GROUPS[group].split())
    pd.DataFrame({"text": messages.data}).to_csv("documents.csv")
    pd.testing.assert_frame_equal(run_on_files("topics")["shares"], found["shares"])


def test_single_cell():
    found, cells = run("single-cell"), datasets.blood_cells()
    markers = found["model"].top_features(10).groupby("component")["feature"]
    owners = markers.agg(lambda genes: "".join({gene.split("-")[0] for gene in genes}))
    assert sorted(owners) == [*"ABCDE", "SHARED"]
    largest = found["usage"].groupby(cells.labels).mean().idxmax(axis=1)
    assert list(owners[largest]) == [*"ABCDE"]
    obs, var = cells.labels.to_frame("cell_type"), pd.DataFrame(index=cells.data.features)
    anndata.AnnData(cells.data.X, obs, var).write_h5ad("cells.h5ad")
    again = run_on_files("single-cell")
    pd.testing.assert_frame_equal(again["usage"], found["usage"], atol=1e-4)
    assert list(again["types"]) == list(cells.labels)


def test_signatures():
    found, tumours = run("signatures"), datasets.breast_cancers()
    assert matched(found["model"].H, tumours.reference[:6].to_numpy()).min() > 0.99
    assert sorted(found["parts"].idxmax(axis=1)) == list(tumours.reference.index[:6])
    np.testing.assert_allclose(found["amounts"].sum(axis=1), tumours.data.sum(axis=1), rtol=1e-3)
    tumours.data.T.to_csv("mutations.csv")
    tumours.reference.T.to_csv("COSMIC_v3.4_SBS_GRCh37.txt", sep="\t")
    pd.testing.assert_frame_equal(run_on_files("signatures")["parts"], found["parts"], atol=1e-4)


def test_spectra():
    found, scene = run("spectra"), datasets.samson()
    penalised, plain = (degrees(found[name].H, scene.reference.to_numpy()) for name in ("model", "plain"))
    assert penalised.max() < 2 and plain.max() > 5
    np.save("image.npy", scene.data)
    scene.reference.to_csv("library.csv")
    pd.testing.assert_frame_equal(run_on_files("spectra")["matches"], found["matches"])


def test_jax():
    found, digits = run("jax"), datasets.digits()
    assert found["fits"].converged.all() and (np.diff(found["used"]) < 0).all()
    assert found["accuracies"][0] < 0.5 and min(found["accuracies"][-1], found["baseline"]) > 0.9
    assert distance(found["model"][0].H, found["plain"].H) > 0.1
    np.savez("images.npz", X=digits.data, y=digits.labels)
    np.testing.assert_array_equal(run_on_files("jax", until="rank = ")["X_train"], found["X_train"])


def test_the_pictures_are_made_with_a_palette_and_none_is_left_over(tmp_path):
    pictures.make("topics", tmp_path)
    assert (tmp_path / "topics-words.png").read_bytes()[25] == 3  # the colour type in a PNG's header
    shown = {picture for name in pictures.PAGES for picture in pictures.shown(name)}
    assert {path.name for path in (pictures.DOCS / "images").iterdir()} == shown | {"speed.png"}


def test_a_folder_that_lacks_the_data_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("JNMF_DATA", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"samson\.npz.*JNMF_DATA"):
        jnmf.datasets.samson()


def test_the_real_data_is_what_the_tutorials_say(data_folder, monkeypatch):
    monkeypatch.setenv("JNMF_DATA", str(data_folder))
    assert len(datasets.newsgroups().data) == 7908 and datasets.blood_cells().data.X.shape[0] == 3774
    assert datasets.breast_cancers().data.shape == (192, 96) and datasets.digits().data.shape == (3000, 784)
    scene = datasets.samson()
    assert scene.real and scene.data.shape == (95, 95, 156) and scene.reference.shape == (3, 156)
