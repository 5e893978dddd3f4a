"""The examples, the manual's code blocks and the benchmark command all run."""

import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import anndata
import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import jnmf
from jnmf.cli import main
from tests.helpers import noisy

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.fixture(autouse=True)
def as_a_user_has_it(tmp_path, monkeypatch):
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


def test_the_code_in_the_docstrings_runs():
    X = noisy()
    names = {"jax": jax, "jnmf": jnmf, "X": X, "fit": jnmf.factorize(X, 10)}
    texts = [path.read_text() for path in ROOT.glob("jnmf/**/*.py")]
    blocks = [block for text in texts for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]
    assert blocks
    for block in blocks:
        exec(textwrap.dedent(block), names)


def test_the_commands_in_the_manual_run(monkeypatch):
    monkeypatch.setattr("jnmf.cli.commands.cache_compilations", lambda: None)  # no cache in the user's home
    table = pd.DataFrame(np.round(10 * noisy())).add_prefix("f").add_prefix("s", axis=0)
    table.to_csv("counts.csv")
    table.to_csv("new.csv")
    table.to_excel("spectra.xlsx")
    table.T.to_csv("mutations.tsv", sep="\t")
    anndata.AnnData(table).write_h5ad("cells.h5ad")
    (block,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/how-to/command-line.md").read_text(), re.DOTALL)
    for line in block.splitlines():
        result = CliRunner().invoke(main, line.split()[1:], catch_exceptions=False)
        assert result.exit_code == 0 and Path(line.split()[-1], "W.csv").exists(), result.output


def test_the_manual_builds_strictly_and_shows_every_name(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, check=True)
    page = (tmp_path / "api/index.html").read_text()
    modules = {"": jnmf} | {
        f"{name}.": getattr(jnmf, name) for name in ("graphs", "io", "nn", "plot", "weights")
    }
    names = [f"jnmf.{prefix}{name}" for prefix, module in modules.items() for name in module.__all__]
    assert not [name for name in names if f'id="{name}"' not in page]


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
