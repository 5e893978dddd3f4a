"""The examples, the manual's code blocks and the benchmark command all run."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.fixture(autouse=True)
def as_a_user_has_it(tmp_path, monkeypatch):
    import jax

    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        yield
    plt.close("all")


def figures(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    return [float(number) for number in re.findall(r"\d+\.\d+", capsys.readouterr().out)]


def test_digits(capsys):
    assert figures("digits", capsys)[-1] < 0.3
    assert Path("digits.png").stat().st_size > 5_000


def test_end_to_end(capsys):
    apart, together = figures("end_to_end", capsys)
    assert together > apart + 0.03


def test_strength_per_feature(capsys):
    one, each, on_signal, on_noise = figures("strength_per_feature", capsys)
    assert each < one and on_noise > 3 * on_signal


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Flax's own
def test_flax_model(capsys):
    assert figures("flax_model", capsys)[0] > 0.85


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_manual_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {})


def test_the_race_runs_on_built_in_data(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JNMF_DATA"}
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "--cases",
        "digits",
        "--peers",
        "scikit-learn",
        "--figure",
        tmp_path / "race.png",
    ]
    output = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert "| digits | scikit-learn |" in output and (tmp_path / "race.png").exists()
