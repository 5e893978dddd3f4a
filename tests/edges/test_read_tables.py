"""Tables whose layout has to be worked out, or is given."""

import csv
import gzip
import pickle
import re
import time
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import jnmf
from jnmf.io import AmbiguousFileError, CellError, ChoiceError, DamagedFileError, FileTooLargeError
from tests.edges.test_read import read

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.poisson(20 * RANDOM.gamma(1, 1, (30, 2)) @ RANDOM.gamma(1, 1, (2, 4)))
AMOUNTS = RANDOM.lognormal(1, 1, (30, 4)).round(3)
TISSUES, SERIES = ["liver", "brain", "heart", "lung"], ["s1", "s2", "s3", "s4"]
GENES = [f"{stem}{i}" for i, stem in enumerate(["TP", "BRCA", "Myc"] * 10)]


def assert_table(table, X, samples, features):
    np.testing.assert_array_equal(table.X, X)
    for found, names in [(table.samples, samples), (table.features, features)]:
        assert found is None if names is None else found.tolist() == [str(name) for name in names]


def read_or_answer(tmp_path, content, **answer):
    """What is read with a note, or else after the one question that `answer` settles."""
    try:
        table = read(tmp_path, content)
    except AmbiguousFileError as error:
        ((option, value),) = answer.items()
        assert error.option == option and f"{option}={value}" in str(error) and f"--{option}" in str(error)
        table = read(tmp_path, content, **answer)
    else:
        assert table.notes
    return table


@pytest.mark.parametrize("values", [COUNTS, AMOUNTS], ids=["counts", "amounts"])
@pytest.mark.parametrize("headings", [TISSUES, SERIES], ids=["words", "series"])
@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("entrez", RANDOM.choice(100_000, 30, replace=False)),
        ("patient", 1000 + RANDOM.permutation(90)[:30]),
        ("OTU", RANDOM.permutation(30) + 1),
        ("Tier", RANDOM.choice(np.arange(20_000, 20_008), 30)),
        ("visit", np.repeat([1, 2, 3], 10)),
        ("wavenumber", np.linspace(4000, 400, 30).round(2)),
        ("n", np.arange(30)),
        ("plot", [f"{i:03}" for i in RANDOM.integers(0, 20, 30)]),
    ],
)
def test_a_first_column_of_labels_is_never_fitted(tmp_path, values, headings, name, labels):
    content = pd.DataFrame(values, pd.Index(labels, name=name), headings).to_csv()
    assert_table(read_or_answer(tmp_path, content, labels=1), values, labels, headings)
    assert read(tmp_path, content, labels=0).X.shape == (30, 5)


@pytest.mark.parametrize("values", [COUNTS, AMOUNTS], ids=["counts", "amounts"])
@pytest.mark.parametrize("rows", [GENES, [a + b for a in "bcdfgh" for b in "aeiou"]], ids=["codes", "words"])
@pytest.mark.parametrize("header", ["gene,0,6,24,48", "compound,0.1,1,10,100", "dose,0,0,5,5", ",3,1,2,7"])
def test_a_header_of_numbers_is_never_fitted(tmp_path, values, rows, header):
    content = f"{header}\n" + pd.DataFrame(values, rows).to_csv(header=False)
    assert_table(read_or_answer(tmp_path, content, header=True), values, rows, header.split(",")[1:])


@pytest.mark.parametrize(
    ("name", "column"),
    [("Wavelength (nm)", np.linspace(901.85, 1700, 30).round(2)), ("labels", RANDOM.integers(0, 3, 30))],
)
@pytest.mark.parametrize("width", [2, 3, 4])
def test_a_second_label_column_is_never_fitted(tmp_path, name, column, width):
    frame = pd.DataFrame(X := COUNTS[:, :width])
    frame.insert(0, name, column)
    samples = [f"{i} {label}" for i, label in enumerate(column)]
    assert_table(read_or_answer(tmp_path, frame.to_csv(), labels=2), X, samples, range(width))
    assert_table(read(tmp_path, frame.to_csv(), drop=name), X, range(30), range(width))


@pytest.mark.parametrize("place", [0, 4])
@pytest.mark.parametrize("name", ["Total", "Mass"])
def test_a_sum_of_the_others_is_pointed_out(tmp_path, place, name):
    frame = pd.DataFrame(AMOUNTS, GENES, TISSUES)
    frame.insert(place, name, AMOUNTS.sum(axis=1).round(3))
    if (place, name) == (4, "Mass"):
        assert "drop='Mass'" in read(tmp_path, frame.to_csv()).notes[0]
    else:
        with pytest.raises(AmbiguousFileError, match=f"drop='{name}'"):
            read(tmp_path, frame.to_csv())
    assert_table(read(tmp_path, frame.to_csv(), drop=name), AMOUNTS, GENES, TISSUES)
    with pytest.raises(AmbiguousFileError, match=rf"skip=\[{place + 2}\]"):
        read(tmp_path, frame.T.to_csv())
    assert_table(read(tmp_path, frame.T.to_csv(), skip=[place + 2]), AMOUNTS.T, TISSUES, GENES)


@pytest.mark.parametrize("headings", [None, TISSUES, SERIES])
@pytest.mark.parametrize(
    "values",
    [
        COUNTS,
        AMOUNTS,
        AMOUNTS * [100, 1, 0.01, 1],
        COUNTS * [300, 1, 2, 5],
        np.column_stack([RANDOM.integers(20, 40, 30), AMOUNTS[:, 1:]]),
        RANDOM.integers(0, 10**6, (30, 4)),
        RANDOM.permuted(np.tile(np.arange(1, 31), (4, 1)), axis=1).T,
        np.arange(1, 13).reshape(3, 4),
    ],
    ids=["counts", "amounts", "units", "depths", "ages", "large", "ranks", "toy"],
)
def test_ordinary_tables_are_just_read(tmp_path, values, headings):
    content = pd.DataFrame(values, columns=headings).to_csv(index=False, header=headings is not None)
    assert_table(read(tmp_path, content), values, None, headings)


def test_a_very_wide_table_with_quoted_names(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(1).poisson(2, (3, 20_000)), ["x", "y", "z"]).add_prefix(
        "gene "
    )
    content = frame.to_csv(sep="\t", quoting=csv.QUOTE_NONNUMERIC)
    assert_table(read(tmp_path, content), frame, frame.index, frame.columns)


def test_gene_names_are_no_series_with_exceptions(tmp_path):
    names = ["MYC", "ACTB", "KRAS", "EGFR", *(f"RPL{j}" for j in range(36))]
    X = np.random.default_rng(1).poisson(5, (30, 40))
    assert_table(read(tmp_path, pd.DataFrame(X, columns=names).to_csv(index=False)), X, None, names)


def test_labels_columns_and_lines_can_be_named(tmp_path):
    content = "Run 4,2,3,9,1\nx,site,plate,y,note\nmg,,,mg,\n1,north,17,2,8\n3,south,4,4,ok\n"
    table = read(tmp_path, content, skip=[1, 3], labels=["plate", "site"], drop="note")
    assert_table(table, [[1, 2], [3, 4]], ["17 north", "4 south"], ["x", "y"])
    table = read(tmp_path, content, skip=3, labels="column 2", drop=["column 3", "column 5"])
    assert_table(table, [[1, 2], [3, 4]], ["north", "south"], None)
    with pytest.raises(ChoiceError, match="drop names the column 'Note'") as caught:
        read(tmp_path, content, skip=[1, 3], drop="Note")
    assert caught.value.choices == ("x", "site", "plate", "y", "note")
    np.save(tmp_path / "x.npy", COUNTS)
    with pytest.raises(ChoiceError, match="drop applies only to tables"):
        jnmf.io.read(tmp_path / "x.npy", drop="a")


def test_errors_have_fields_and_cross_processes(tmp_path):
    with pytest.raises(ValueError) as caught:
        read(tmp_path, "id,a,b\n\nx,1,2\ny,3,?\n")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, CellError) and str(error) == str(caught.value)
    assert (error.path, error.line, error.column, error.text) == (tmp_path / "table.csv", 4, 3, "?")


FEATURE_COUNTS = (
    '# Program:featureCounts v2.0.1; Command:"featureCounts" "-a" "genes.gtf" "s1" "s2"\n'
    "Geneid\tChr\tStart\tEnd\tStrand\tLength\ts1\ts2\n"
    "7157\t17\t100\t900\t-\t801\t5\t0\n672\t17\t1000\t1500\t+\t501\t2\t9\n"
)
GCT = "#1.2\n2\t2\nNAME\tDescription\ts1\ts2\n7157\tna\t5\t0\n672\trepair, early onset\t2\t9\n"
GCT_3 = (
    "#1.3\n2\t2\t2\t1\nid\tchr\tlength\ts1\ts2\ndose\tna\tna\t1\t10\n"
    "7157\t17\t801\t5\t0\n672\t17\t501\t2\t9\n"
)
GEO = (
    '!Series_title\t"A 5" disk, and more"\n\n!Sample_title\t"one"\t"two"\n!Sample_taxid_ch1\t"9606"\t"9606"\n'
    '!series_matrix_table_begin\n"ID_REF"\t"s1"\t"s2"\n7157\t5\t0\n"672"\t2\t9\n!series_matrix_table_end\n'
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("counts.txt", FEATURE_COUNTS),
        ("counts.txt", FEATURE_COUNTS.split("\n", 1)[1]),
        ("counts.txt", FEATURE_COUNTS.replace("17\t100\t900\t-", "17;17\t100;400\t300;900\t-;-")),
        ("x.gct", GCT),
        ("x.gct", GCT.replace("#1.2\n2\t2\n", "#1.2\t\t\t\n2\t2\t\t\n").replace("\n", "\r\n")),
        ("x.gct.gz", gzip.compress(GCT_3.encode(), mtime=0)),
        ("GSE1_series_matrix.txt.gz", gzip.compress(GEO.encode(), mtime=0)),
    ],
)
def test_formats_that_announce_themselves(tmp_path, name, content):
    table = read(tmp_path, content, name)
    assert_table(table, [[5, 0], [2, 9]], [7157, 672], ["s1", "s2"])
    assert any("columns are samples" in note for note in table.notes)


@pytest.mark.parametrize("content", [GCT, GEO])
def test_such_a_format_shows_that_it_is_cut_short(tmp_path, content):
    with pytest.raises(DamagedFileError, match="cut short"):
        read(tmp_path, content.rsplit("\n", 2)[0], "x.txt")


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("names", [TISSUES, ["400", "410", "420", "430"], None])
@pytest.mark.parametrize("options", [{}, {"fmt": "%8.3f", "footer": "the end"}])
def test_savetxt(tmp_path, delimiter, names, options):
    header = "Made by hand\n" + (delimiter.join(names) if names else "with no names for the columns")
    np.savetxt(tmp_path / "x.txt", AMOUNTS, delimiter=delimiter, header=header, **options)
    assert_table(jnmf.io.read(tmp_path / "x.txt"), AMOUNTS, None, names)


@pytest.mark.parametrize(
    ("ending", "samples"),
    [
        ("s3,,\n", ["s3"]),
        ("blank well,,\ns4,,\nSource: the lab,,\n", ["blank well", "s4"]),
        ("\nNotes,,\n", []),
        ("Confidential\n", []),
        ("All values are in grams,,\n", []),
    ],
)
def test_a_last_sample_with_no_values_is_no_footnote(tmp_path, ending, samples):
    table = read(tmp_path, "name,a,b\ns1,1,2\ns2,3,4\n" + ending)
    assert_table(table, [[1, 2], [3, 4]] + [[np.nan] * 2] * len(samples), ["s1", "s2", *samples], "ab")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,ND,2\ny,3,4\nz,5,1\n", "line 1, 'column 2', holds 'ND'"),
        ('id,a,b\n"x,1,2\ny,3,4\n', "line 2 opens a quotation mark"),
        ('id,a,b\nw,1,2\n",1,2\n",3,4\nz,5,6\n', "line 3 opens a quotation mark"),
        ("id;a;b\nx;1,5;2,5\ny;3.5;4,5\n", "holds '3.5'.*another decimal mark"),
        ("id,a,b\ns1,1,2\ns2,3,4\ns3", "line 4 has 1 cells"),
        pytest.param('id,a\n"x,1\n' + "y,2\n" * 50_000 + 'z",3\n', "line 2 ", id="a long quotation"),
        ("id,a,b\n,mg,mg\nx,1,2\ny,3,4\n", r"skip=\[2\]"),
    ],
)
def test_faults_that_would_lose_a_row_are_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_point_among_counts_could_group_thousands(tmp_path):
    content = "id\ta\tb\n" + "".join(f"s{i}\t{i % 7}\t{i % 5}\n" for i in range(500)) + "last\t1.885\t2\n"
    with pytest.raises(AmbiguousFileError, match=r"'1\.885' on line 502"):
        read(tmp_path, content)
    assert [read(tmp_path, content, decimal=mark).X[-1, 0] for mark in ".,"] == [1.885, 1885]
    assert read(tmp_path, "id\ta\tb\nx\t1.885\t2\ny\t12.500\t1\n").X.tolist() == [[1.885, 2], [12.5, 1]]


def workbook(tmp_path, rows, edit=None, **cells):
    """`edit` is a pattern and its replacement in the sheet's XML."""
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, re.sub(*edit, text) if edit and "worksheets" in name else text)
    return path


SHEET = [["name", "a", "b"], ["x", 1.234, 2], ["y", 12.125, 4]]
NO_RESULT = r"<v ?/>|<v></v>"


def test_typed_cells_are_not_parsed_again(tmp_path):
    path = workbook(tmp_path, SHEET, C2="0,5")
    for options in ({}, {"decimal": ","}):
        assert_table(jnmf.io.read(path, **options), [[1.234, 0.5], [12.125, 4]], "xy", "ab")


@pytest.mark.parametrize(
    ("value", "edit", "message"),
    [
        ("=B3*2", None, "no stored result"),
        ("=B3*2", (NO_RESULT, "<v>0</v>"), "no stored result"),
        ("#DIV/0!", None, "#DIV/0!"),
        ("=B3/0", ('r="C3"(><f>.*</f>)<v.*?</c>', r'r="C3" t="e"\1<v>#DIV/0!</v></c>'), "#DIV/0!"),
        ("high", None, "'high'"),
    ],
)
def test_a_cell_with_no_number_is_named(tmp_path, value, edit, message):
    path = workbook(tmp_path, SHEET, edit, C3=value)
    with pytest.raises(CellError, match=f"book.xlsx: cell C3.*{message}"):
        jnmf.io.read(path)
    assert_table(jnmf.io.read(path, drop="b"), [[1.234], [12.125]], "xy", "a")


def test_a_formula_gives_its_stored_result(tmp_path):
    path = workbook(tmp_path, SHEET, (NO_RESULT, "<v>24.25</v>"), C3="=B3*2", C2="#N/A")
    assert_table(jnmf.io.read(path), [[1.234, np.nan], [12.125, 24.25]], "xy", "ab")


@pytest.mark.parametrize("edit", [None, ("1048576", "4000000000")])
def test_an_oversized_sheet_is_refused_before_it_is_filled(tmp_path, edit):
    path = workbook(tmp_path, SHEET, edit, XFD1048576=1)
    start = time.process_time()
    with pytest.raises(FileTooLargeError, match=r"book\.xlsx: .*(XFD1048576|past a sheet's last)"):
        jnmf.io.read(path)
    assert time.process_time() - start < 2
    tracemalloc.start()
    try:
        with pytest.raises(FileTooLargeError, match=r"book\.xlsx"):
            jnmf.io.read(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
