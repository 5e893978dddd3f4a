"""The examples, the manual's code blocks and the benchmark command all run."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from jnmf.cli import main
from tests.manual_files import write_files
from tests.test_reference import PUBLIC

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.usefixtures("as_a_user_has_it")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


# The tutorials and the reference have tests of their own.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if page.parent.name not in ("tutorials", "reference")
    and (blocks(page, "python") or any("jnmf " in block for block in blocks(page, "sh")))
]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_and_the_commands_in_the_manual_run(page, monkeypatch):
    monkeypatch.setattr("jnmf.cli.commands.cache_compilations", lambda: None)  # no cache in the user's home
    write_files()
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    for line in re.findall(r"^jnmf (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0 and Path(line.split()[-1], "W.csv").exists(), result.output


def test_no_code_hides_from_the_tests_behind_another_fence():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        fences = re.findall(r"^ *```(.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        assert set(fences[::2]) <= {"python", "sh", "text"}, page


def test_the_manual_builds_strictly_and_shows_every_name(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, check=True)
    pages = "".join(page.read_text(encoding="utf-8") for page in tmp_path.glob("reference/**/*.html"))
    assert not [name for name in PUBLIC if f'id="{name}"' not in pages]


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
