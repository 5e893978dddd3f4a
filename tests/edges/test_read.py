import gzip

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import jnmf

X = np.array([[1.5, 2000, 3], [0, np.nan, 6.25], [7, 1, 0.125]])
ROWS, COLUMNS = ["007", "NA", "s 3"], ["a", "é", "c"]
CLEAN = "id,a,é,c\n007,1.5,2000,3\nNA,0,,6.25\ns 3,7,1,0.125\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return jnmf.io.read(tmp_path / name, **options)


def assert_clean(table):
    np.testing.assert_array_equal(table.X, X)
    assert table.samples.tolist() == ROWS and table.features.tolist() == COLUMNS


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        SEMICOLONS,
        SEMICOLONS.replace("2000", "2.000,0"),
        CLEAN.replace("2000", '"2,000"'),
        CLEAN.replace(",,", ",NA,"),
        CLEAN.replace("id,", ","),
        CLEAN.replace("id,", ""),
        "Results, final\n\n" + CLEAN + "\n,,,\nSource: the lab\n",
        "Results;;;\n;;;\n" + SEMICOLONS,
        CLEAN.replace("\nNA", "\n\n,,,\nNA"),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert_clean(read(tmp_path, content))


def test_gzip_workbooks_and_encodings(tmp_path):
    assert_clean(read(tmp_path, gzip.compress(CLEAN.encode()), "table.CSV.gz"))
    assert_clean(read(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16"))
    frame = pd.DataFrame(X, ROWS, COLUMNS)
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        frame.to_excel(book, sheet_name="data", startrow=2, startcol=1)
        frame.T.to_excel(book, sheet_name="other")
    assert_clean(jnmf.io.read(tmp_path / "book.xlsx", sheet="data"))
    with pytest.raises(ValueError, match="'data', 'other'"):
        jnmf.io.read(tmp_path / "book.xlsx")


def test_no_header_and_label_columns_are_noted(tmp_path):
    table = read(tmp_path, "3,1,2\n4,6,5\n")
    assert (
        table.X.tolist() == [[3, 1, 2], [4, 6, 5]]
        and table.features is None
        and table.notes == ("there is no header",)
    )
    table = read(tmp_path, "Date,x,site,y\n01.02.2024,1,north,2\n02.02.2024,3,south,4\n")
    assert table.X.tolist() == [[1, 2], [3, 4]] and table.samples[1] == "02.02.2024 south"
    assert table.notes == ("rows are labelled by 'Date', 'site'",)
    assert read(tmp_path, "400,410,420\n3,1,2\n", header=True).features.tolist() == ["400", "410", "420"]


@pytest.mark.parametrize(
    ("content", "features"),
    [
        ("sample,7157,672\nx,1.5,2\ny,3,4\n", ["7157", "672"]),
        ("Date,NO,NO2\n2020-01-01,1.5,2\n2020-01-02,3,4\n", ["NO", "NO2"]),
        ("Refractive index,Na\n1.5,2\n3,4\n", ["Refractive index", "Na"]),
        ("SampleID,a,b\n10452,1.5,2\n10017,3,4\n", ["a", "b"]),
        ("well,a,b\n1_1,1.5,2\n2_1,3,4\n", ["a", "b"]),
        ("doc,time,cat\nx,1.5,2\ny,3,4\n", ["time", "cat"]),
        ("gene,a,b\nTP53|7157,1.5,2\nx;y|1,3,4\n", ["a", "b"]),
    ],
)
def test_features_and_labels_are_told_apart(tmp_path, content, features):
    table = read(tmp_path, content)
    assert table.X.tolist() == [[1.5, 2], [3, 4]] and table.features.tolist() == features


def test_nothing_is_dropped_without_a_note(tmp_path):
    notes = read(tmp_path, "5,,1,2\n,,,\n2,,2,9\n").notes
    assert notes[:2] == ("empty lines are skipped: 2", "empty columns are skipped: 2")
    assert read(tmp_path, "u1,5,,,,\nu2,1,2,3,4,5\n").samples.tolist() == ["u1", "u2"]


@pytest.mark.parametrize("content", ['id,a,b\nx,"-1,234.5",-2.5\n', "id;a;b\nx;-1.234,5;-2,5\n"])
def test_numbers_with_grouped_thousands_keep_their_sign(tmp_path, content):
    assert read(tmp_path, content).X.tolist() == [[-1234.5, -2.5]]


def test_numbers_keep_every_digit(tmp_path):
    values = np.random.default_rng(0).lognormal(0, 10, (20, 3))
    pd.DataFrame(values, columns=COLUMNS).to_csv(tmp_path / "table.csv")
    np.testing.assert_array_equal(jnmf.io.read(tmp_path / "table.csv").X, values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        (CLEAN.replace("6.25", "<0.1"), r"line 3, 'c', holds '<0\.1'"),
        ("id,a,b\nx,5%,1\ny,6%,2\n", r"line 2, 'a', holds '5%'"),
        ("id,a,b\nx,ND,1\ny,ND,2\nz,3,2\n", "holds 'ND'"),
        (CLEAN.replace("0,,6.25", "0,6.25"), "line 3 has 3 cells"),
        ("a;b\n1,234;2\n3;4\n", "'1,234' on line 2.*decimal"),
        ("400,410,420\n3,1,2\n", "could be data or could name"),
        ("n,a,b\n1,5,2\n2,3,1\n3,9,9\n4,1,1\n", "'n' could be a feature"),
        ("who,450,520,630,700\nx,300,0,100,200\n", "could be data or could name"),
        (",31,7,19\n5,.5,.2,1\n", "could be data or could name"),
        ("doc,cat,when\nx,2,1999\ny,4,1987\n", "'when' could be a feature"),
        ("code,a\n10452,1\n10017,3\n10388,2\n10090,0\n", "'code' could be a feature"),
        ("As,Pb\nND,1\n0.4,3\nND,2\n", "holds 'ND'"),
        ("id,a,b\nx,<LOD,1\ny,<LOD,2\n", "holds '<LOD'"),
        ("id,a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "sum of the others"),
        (CLEAN.encode("cp1252"), "give its encoding"),
        (CLEAN.encode("utf-16-le"), "give its encoding"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["x.xlsx", "x.npy", "x.npz", "x.mtx", "x.h5", "x.h5ad", "x.csv.gz", "x.pdf"])
def test_a_file_that_is_not_what_it_says_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=name):
        read(tmp_path, b"nonsense", name)


def test_array_files(tmp_path):
    full = np.nan_to_num(X)
    sparse = scipy.sparse.csr_array(full)
    np.save(tmp_path / "a.npy", full)
    np.savez(tmp_path / "b.npz", full)
    scipy.sparse.save_npz(tmp_path / "c.npz", sparse.tocsc())
    scipy.io.mmwrite(tmp_path / "d.mtx", sparse)
    anndata.AnnData(scipy.sparse.csr_matrix(full)).write_h5ad(tmp_path / "e.h5ad")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(scipy.sparse.csr_array(jnmf.io.read(path).X).toarray(), full)


def test_cell_ranger_output_has_cells_as_rows(tmp_path):
    counts = scipy.sparse.csc_array(np.array([[1, 0], [2, 3], [0, 4]]))
    ids, symbols, cells = ["E1", "E2", "E3"], ["NA", "TWIN", "TWIN"], ["AAC-1", "AAG-1"]
    scipy.io.mmwrite(tmp_path / "matrix.mtx", counts)
    pd.DataFrame({"id": ids, "symbol": symbols}).to_csv(
        tmp_path / "features.tsv.gz", sep="\t", header=False, index=False
    )
    (tmp_path / "barcodes.tsv").write_text("\n".join(cells))
    with h5py.File(tmp_path / "counts.h5", "w") as file:
        parts = {
            "data": counts.data,
            "indices": counts.indices,
            "indptr": counts.indptr,
            "shape": counts.shape,
        }
        for name, value in (
            parts | {"barcodes": cells, "features/id": ids, "features/name": symbols}
        ).items():
            file[f"matrix/{name}"] = value
    for path in (tmp_path, tmp_path / "counts.h5"):
        table = jnmf.io.read(path)
        assert table.X.toarray().tolist() == [[1, 2, 0], [0, 3, 4]]
        assert jnmf.io.read(tmp_path / "counts.h5", stream=True).X[1:].toarray().tolist() == [[0, 3, 4]]
        assert table.samples.tolist() == cells and table.features.tolist() == ["NA", "TWIN E2", "TWIN E3"]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mutations/Samples_SBS.txt", (96, 21)),
        ("mutations/pcawg_breast_sbs.csv", (96, 192)),
        ("epa_pmf/Dataset-Baltimore_con.txt", (630, 26)),
        ("epa_pmf/Dataset-BatonRouge-con.csv", (307, 41)),
        ("mutations/COSMIC_v3.4_SBS_GRCh37.txt", (96, 86)),
        ("mutations/csv_example.csv", (96, 9)),
        ("epa_pmf/Dataset-BatonRouge-unc.csv", (307, 41)),
        ("epa_pmf/Dataset-StLouis-con.csv", (418, 13)),
        ("10x_v3", (1107, 507)),
        ("10x_v3_filtered_feature_bc_matrix.h5", (1107, 507)),
    ],
)
def test_real_files(data_folder, name, shape):
    table = jnmf.io.read(data_folder / "files" / name)
    assert table.X.shape == (len(table.samples), len(table.features)) == shape
    if name.endswith((".txt", ".csv")):
        frame = pd.read_csv(data_folder / "files" / name, sep="," if name.endswith(".csv") else "\t")
        np.testing.assert_allclose(table.X, frame.dropna(how="all").select_dtypes("number"), rtol=1e-10)
