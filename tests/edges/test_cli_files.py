"""What the command reads, replaces, prints and keeps."""

import os
import subprocess
import sys

import pytest

from jnmf import cache
from tests.edges.test_cli import FRAME, folder, run, table  # noqa: F401
from tests.edges.test_read_matrices import write_folder, write_h5


def test_a_question_is_answered_with_the_options_that_it_names():
    frame = FRAME.assign(Total=FRAME.sum(axis=1)).set_axis(FRAME.index.str[1:].astype(int) ** 2 + 50)
    lines = frame.rename_axis("plot").to_csv().splitlines(keepends=True)
    with open("odd.csv", "w") as file:
        file.writelines(["1," * 21 + "1\n", lines[0], ",mg" * 21 + "\n", *lines[1:]])
    frame.iloc[:, :-1].rename_axis("plot").add(1).to_csv("u.csv")
    assert "--skip-line 3" in run("fit odd.csv --skip 1 --labels 1 --rank 3 --out out", 1)
    assert "--drop 'Total'" in run("fit odd.csv --skip 1 --skip-line 3 --labels plot --rank 3 --out out", 1)
    run("fit odd.csv --skip 1 --skip-line 3 --labels plot --drop Total --rank 3 --out out")
    assert table("out/W.csv").index.tolist() == frame.index.tolist()
    assert table("out/H.csv").columns.tolist() == FRAME.columns.tolist()
    frame.rename_axis("plot").to_csv("total.csv")
    run("fit total.csv --labels plot --drop Total --uncertainty u.csv --rank 3 --out weighted")


def test_10x_choices(tmp_path):
    write_folder(tmp_path / "cells", prefix="a_"), write_folder(tmp_path / "cells", prefix="b_")
    run("fit cells --prefix a_ --no-gex-only --var-names gene_ids --rank 1 --out a")
    assert table("a/H.csv").columns.tolist() == ["E1", "E2", "E3", "CD3"]
    write_h5(tmp_path / "cells.h5")
    assert "left out: 1 of 'Antibody Capture'" in run("fit cells.h5 --genome human --rank 1 --out b")
    assert table("b/H.csv").columns.tolist() == ["TWIN E1", "TWIN E2"]


def test_force_replaces_only_what_the_run_writes(tmp_path):
    run("fit data.csv --rank 3 --out model")
    assert "earlier run" not in run("fit data.csv --rank 3 --out old --force")
    before = {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    FRAME[:7].to_csv("new.csv")
    output = run("transform new.csv --model model --out old --force")
    assert "keeps H.csv, profiles.csv" in output and "model.jnmf, report.html from an earlier run" in output
    assert len(table("old/W.csv")) == 7
    changed = {name for name in before if (tmp_path / "old" / name).read_bytes() != before[name]}
    assert changed == {"W.csv", "amounts.csv", "proportions.csv"}


@pytest.mark.parametrize("command", [[], ["fit"]])
def test_help_in_a_windows_encoding(command):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    arguments = [sys.executable, "-m", "jnmf", *command, "--help"]
    output = subprocess.run(arguments, env=environment, check=True, capture_output=True).stdout.decode(
        "cp1252"
    )
    assert ("lambda: draws" if command else "FILE ~ W H") in output


@pytest.mark.skipif(sys.platform != "linux", reason="the cache's place is set through XDG")
def test_compilations_are_cached_for_the_user_and_a_cut_entry_is_compiled_again(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-m", "jnmf", "fit", "data.csv", "--rank", "3", "--out", "out", "--force"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    *whole, cut = sorted((tmp_path / "cache/jnmf").glob("*-cache"), key=lambda path: path.stat().st_size)
    size, written = cut.stat().st_size, [path.stat().st_mtime_ns for path in whole]
    os.truncate(cut, size // 2)
    assert b"cache" not in subprocess.run(command, env=environment, check=True, capture_output=True).stderr
    assert cut.stat().st_size > size // 2 and [path.stat().st_mtime_ns for path in whole] == written


KEY = "0f" * 32


def test_the_cache_keeps_the_latest_entries_that_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 250)
    for day in range(4):
        (tmp_path / f"{day}-{KEY}-cache").write_bytes(bytes(100))
        os.utime(tmp_path / f"{day}-{KEY}-cache", (86_400 * day,) * 2)
    (tmp_path / "own-cache").write_bytes(bytes(300))
    cache.trim_and_record(tmp_path)
    (tmp_path / f"killed-{KEY}-cache").write_bytes(bytes(10))
    cache.remove_unrecorded(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*-cache")) == [
        f"2-{KEY}-cache",
        f"3-{KEY}-cache",
        "own-cache",
    ]
    assert (tmp_path / "data.csv").exists()
