"""However a file is spelled or damaged, the result is the clean one, or an error naming file and cause."""

import csv
import gzip
import io

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import jnmf
from tests.edges.test_read_matrices import COUNTS, write_folder, write_h5

LABELS = [
    lambda i: f"s{i}",
    lambda i: f"2021-03-{i + 1:02} 10:00",
    lambda i: f"{i + 1:02}.03.2021",
    lambda i: f"{7 * i + 3:04}",
    lambda i: f"#{i}",
    lambda i: ["NA", 'a "b"', "c, d", "é;f", "two\nlines", "x|y"][i] if i < 6 else f"gene {i}",
]


def random_table(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    shape = random.integers(6, 25), random.integers(2, 7)
    X = pick(random.poisson(3, shape), random.lognormal(2, 3, shape).round(2), random.lognormal(0, 9, shape))
    X = np.where(random.random(shape) < pick(0, 0.1), np.nan, X)
    samples = [*map(pick(*LABELS), range(shape[0]))]
    features = pick([f"f{j}" for j in range(6)], ["Na", "PM2.5", "NO", "a b", "µ, dry", "time"])[: shape[1]]
    return pick, X, samples, features


def spelled(pick, X, samples, features):
    delimiter, decimal = pick(*",;\t| "), pick(*"..,")
    gap, grouping = pick("NA", "NaN", "null", *["", ""] * (delimiter != " ")), pick("", "", ",")

    def cell(value):
        text = format(int(value) if value.is_integer() else value, grouping) if value == value else gap
        return text.translate(str.maketrans(".,", ",.")) if decimal == "," else text

    corner = pick(["name"], [], *[[""]] * (delimiter != " "))
    rows = [
        [*corner, *features],
        *([name, *map(cell, row.tolist())] for name, row in zip(samples, X, strict=True)),
    ]
    if delimiter != " ":
        rows = [[*row, ""] for row in rows] if corner and pick(0, 0, 1) else rows
        pad = [""] * pick(0, len(rows[1]) - 1)
        rows = pick([], [["Results of the trial", *pad], []], [["# a comment"]]) + rows
        rows += pick([], [[], []], [[], ["Source: the lab", *pad]])
    file = io.StringIO()
    quoting, ending = pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), pick("\n", "\r\n", "\r\r\n")
    csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows(rows)
    return (pick("", "\ufeff") + pick(file.getvalue(), file.getvalue().rstrip("\r\n"))).encode(), decimal


def assert_clean(table, X, samples, features):
    np.testing.assert_array_equal(table.X, X)
    assert table.samples.tolist() == samples and table.features.tolist() == features


def test_any_spelling_gives_the_clean_table(tmp_path):
    path, questions = tmp_path / "table.txt", 0
    for seed in range(400):
        pick, *clean = random_table(np.random.default_rng(seed))
        content, decimal = spelled(pick, *clean)
        path.write_bytes(content)
        try:
            table = jnmf.io.read(path)
        except jnmf.io.AmbiguousFileError as error:
            assert "table.txt" in str(error) and f"--{error.option}" in str(error)
            table, questions = jnmf.io.read(path, labels=1, decimal=decimal), questions + 1
        assert_clean(table, *clean)
    assert questions < 20


def test_any_sheet_gives_the_clean_table(tmp_path):
    for seed in range(25):
        pick, X, samples, features = random_table(np.random.default_rng(seed))
        X = np.vectorize(lambda value: float(f"{value:.12g}"), [float])(np.ma.masked_invalid(X)).filled(
            np.nan
        )
        book, margin = openpyxl.Workbook(), [None] * pick(0, 2)
        for row in [*pick([], [["Results"], []]), [*margin, pick("name", None), *features]]:
            book.active.append(row)
        for name, row in zip(samples, X.tolist(), strict=True):
            book.active.append([*margin, name, *(pick(v, v, repr(v)) if v == v else None for v in row)])
        book.save(tmp_path / "book.xlsx")
        assert_clean(jnmf.io.read(tmp_path / "book.xlsx"), X, samples, features)


FRAME = pd.DataFrame(COUNTS, ["x", "y", "z"], ["a", "b", "c", "d"])
SPARSE = scipy.sparse.csr_matrix(COUNTS)
TEXT = FRAME.to_csv(sep="\t")
WRITERS = {
    "x.tsv": lambda path: path.write_text(TEXT),
    "x.csv.gz": FRAME.to_csv,
    "x.gct": lambda path: path.write_text("#1.3\n3\t4\t0\t0\nid" + TEXT),
    "x.txt": lambda path: path.write_text(
        f"!Series_title\tx\n!series_matrix_table_begin\nID_REF{TEXT}!series_matrix_table_end\n"
    ),
    "x.xlsx": FRAME.to_excel,
    "x.npy": lambda path: np.save(path, COUNTS),
    "dense.npz": lambda path: np.savez(path, X=COUNTS, sample_names=["x", "y", "z"]),
    "sparse.npz": lambda path: scipy.sparse.save_npz(path, SPARSE),
    "x.mtx": lambda path: scipy.io.mmwrite(path, SPARSE),
    "x.h5ad": lambda path: anndata.AnnData(SPARSE).write_h5ad(path),
    "x.h5": write_h5,
    "10x/matrix.mtx": lambda path: write_folder(path.parent),
    "10x/features.tsv.gz": lambda path: write_folder(path.parent),
}
# Other formats have no checksum, so that a changed number is just another number.
CHECKSUMMED = (".gz", ".xlsx", ".npz")


def damaged(content, random, checksummed, text):
    for _ in range(40):
        at = random.integers(len(content))
        # Text that is cut within its last number, or after a whole row, is just another table.
        if not text or (content[at - 1 : at] == b"\n" and text == "counted"):
            yield content[:at]
        if text:
            yield content[:at] + bytes(4) + content[at + 4 :]
        if checksummed:
            yield content[:at] + bytes([content[at] ^ 1 << random.integers(8)]) + content[at + 1 :]
    yield from (b"", b"<html>Not found</html>", gzip.compress(content)[:-9], random.bytes(200))


@pytest.mark.parametrize("name", WRITERS)
def test_any_damage_is_named_or_harmless(tmp_path, name):
    path, source = tmp_path / name, tmp_path / name.split("/")[0]
    WRITERS[name](path)
    clean, refused = jnmf.io.read(source), 0
    text = {".tsv": "plain", ".gct": "counted", ".txt": "counted", ".mtx": "counted"}.get(path.suffix)
    for content in damaged(path.read_bytes(), np.random.default_rng(0), path.suffix in CHECKSUMMED, text):
        path.write_bytes(content)
        try:
            table = jnmf.io.read(source)
        except jnmf.io.ReadError as error:
            assert str(error).startswith(str(source)) and error.reason.count(" ") > 1
            refused += 1
        else:
            assert (scipy.sparse.csr_array(table.X) != scipy.sparse.csr_array(clean.X)).nnz == 0
            assert all(np.array_equal(a, b) for a, b in zip(table[1:3], clean[1:3], strict=True))
    assert refused > 30
