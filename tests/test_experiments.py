"""Each experiment runs on its built-in data, and finds what that data is known to hold."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(as_a_user_has_it, tmp_path, monkeypatch, capsys):
    """Runs a script, and reads each line `row: name 1.0, name 2.0` as `printed[row][name]`."""
    monkeypatch.delenv("JNMF_DATA", raising=False)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
        assert [path.name for path in tmp_path.iterdir()] == [f"{name}.png"]
        assert Path(f"{name}.png").stat().st_size > 5_000
        return {
            row: {name: float(value) for name, value in re.findall(r"(\w[\w -]*) (-?\d+\.\d+)", rest)}
            for row, rest in re.findall(r"(.*): (.*)", capsys.readouterr().out)
        }

    yield run
    sys.modules.pop("datasets", None)


def test_pe_nmf_recovers_sources_that_plain_nmf_does_not(run):
    printed = run("separation")
    assert len(printed) == 3
    for angles in printed.values():
        assert angles["PE-NMF"] < 2 and angles["plain"] > 5


def test_components_are_parts_and_their_coefficients_recognise(run):
    printed = run("faces")
    nmf, pca = (printed[f"{name} components"]["percent of pixels in use"] for name in ("NMF", "PCA"))
    assert nmf < pca / 2
    for method in ("NMF", "PCA", "NMF, reweighted", "PCA, reweighted"):
        clean, occluded = (printed[f"{faces}, {method}"]["accuracy"] for faces in ("clean", "occluded"))
        assert clean > 85 and clean > occluded > 50


def test_weights_help_corrupted_digits_and_not_clean_ones(run):
    printed = run("mnist")
    least = printed.pop("least possible at this rank")["RMSE"]
    assert len(printed) == 8 and all(row["accuracy"] > 80 and row["RMSE"] > least for row in printed.values())
    for method in ("weights", "both"):
        assert printed[f"corrupted, {method}"]["RMSE"] < 0.9 * printed["corrupted, plain"]["RMSE"]
        assert printed[f"clean, {method}"]["RMSE"] > printed["clean, plain"]["RMSE"]


def test_weights_restore_damaged_images(run):
    printed = run("denoising")
    for damage in ("salt and pepper", "block"):
        psnr = printed[f"{damage}, dB"]
        assert psnr["both"] > psnr["plain"] + 1 and psnr["weights"] > psnr["graph"]


def test_the_graph_improves_the_clusters(run, optimised):
    printed = run("clustering")
    for score in ("accuracy", "NMI"):
        plain, graph = printed["NMF"][score], printed["graph NMF"][score]
        assert plain > 70 and graph > plain + 3


def test_planted_topics_are_coherent_and_classify(run):
    printed = run("newsgroups")
    assert printed["NMF on tf-idf"]["coherence"] > printed["LDA on counts"]["coherence"] > 0.1
    assert printed["KL NMF on counts"]["coherence"] > 0.1
    assert all(printed[method]["accuracy"] > 90 for method in ("plain", "tf-idf weights", "plain on tf-idf"))


def test_consensus_finds_the_planted_classes(run):
    found = run("genes")["rank 3"]
    assert found["NMF"] == 100 and found["cophenetic"] > 0.99


def test_planted_tastes_beat_the_biases(run, optimised):
    rmse = {name: row["RMSE"] for name, row in run("ratings").items()}
    # The noise in the ratings is 0.4, so a lower error would mean that the test had leaked.
    assert 0.4 < rmse["NMF"] < 0.75 * rmse["biases"]
    assert 0.4 < rmse["biases + NMF"] < 0.9 * rmse["biases"]
