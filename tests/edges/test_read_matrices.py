"""10x output, Matrix Market, and NumPy's and HDF5's files."""

import gzip
import io
import zipfile

import anndata
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import jnmf
from jnmf.io import AmbiguousFileError, ChoiceError, DamagedFileError, FileTooLargeError, ReadError
from tests.edges.test_read import read

COUNTS = np.array([[1, 0, 2, 900], [0, 3, 4, 800], [5, 6, 0, 0]])
CELLS = ["AAC-1", "AAG-1", "AAT-1"]
FEATURES = {
    "id": ["E1", "E2", "E3", "CD3"],
    "name": ["TWIN", "TWIN", "Ígf", "CD3 antibody"],
    "feature_type": ["Gene Expression"] * 3 + ["Antibody Capture"],
    "genome": ["human", "human", "mouse", ""],
}


def write_folder(folder, counts=COUNTS, prefix=""):
    folder.mkdir(exist_ok=True)
    scipy.io.mmwrite(folder / f"{prefix}matrix.mtx", scipy.sparse.coo_array(counts.T))
    lines = ["\t".join(row[:3]) + "\n" for row in zip(*FEATURES.values(), strict=True)]
    (folder / f"{prefix}features.tsv.gz").write_bytes(gzip.compress("".join(lines).encode()))
    (folder / f"{prefix}barcodes.tsv.gz").write_bytes(gzip.compress("\n".join(CELLS).encode()))
    return folder


def write_h5(path, counts=COUNTS, group="matrix", names=None):
    matrix = scipy.sparse.csr_array(counts)
    names = names or {f"features/{key}": value for key, value in FEATURES.items()}
    with h5py.File(path, "a") as file:
        for part in ("data", "indices", "indptr"):
            file[f"{group}/{part}"] = getattr(matrix, part)
        file[f"{group}/shape"] = matrix.shape[::-1]
        for name, texts in (names | {"barcodes": CELLS}).items():
            file[f"{group}/{name}"] = np.array([text.encode() for text in texts])
    return path


@pytest.mark.parametrize("source", ["folder", "h5", "streamed"])
@pytest.mark.parametrize(
    ("options", "columns", "names"),
    [
        ({}, [0, 1, 2], ["TWIN E1", "TWIN E2", "Ígf"]),
        ({"gex_only": False, "var_names": "gene_ids"}, [0, 1, 2, 3], FEATURES["id"]),
        ({"feature_types": "Antibody Capture"}, [3], ["CD3 antibody"]),
        ({"make_unique": False}, [0, 1, 2], FEATURES["name"][:3]),
    ],
)
def test_10x_features_are_chosen(tmp_path, source, options, columns, names):
    path = write_folder(tmp_path) if source == "folder" else write_h5(tmp_path / "x.h5")
    (tmp_path / "._barcodes.tsv.gz").write_bytes(b"\0\5\26\7")
    table = jnmf.io.read(path, stream=source == "streamed", **options)
    np.testing.assert_array_equal(table.X[:].toarray(), COUNTS[:, columns])
    assert table.samples.tolist() == CELLS and table.features.tolist() == names
    assert any("left out" in note for note in table.notes) == (len(columns) < 4)


def test_10x_genomes_are_chosen(tmp_path):
    table = jnmf.io.read(write_h5(tmp_path / "new.h5"), genome="mouse")
    assert table.features.tolist() == ["Ígf"] and table.X.toarray().tolist() == [[2], [4], [0]]
    for genome, columns in [("human", [0, 1]), ("mouse", [2, 3])]:
        old = write_h5(tmp_path / "old.h5", COUNTS[:, columns], genome, {"genes": "ab", "gene_names": "AB"})
    np.testing.assert_array_equal(jnmf.io.read(old, genome="mouse").X.toarray(), COUNTS[:, 2:])
    with pytest.raises(AmbiguousFileError, match="genome='human'"):
        jnmf.io.read(old)
    for path in (old, tmp_path / "new.h5"):
        with pytest.raises(ChoiceError) as caught:
            jnmf.io.read(path, genome="rat")
        assert (caught.value.option, caught.value.choices) == ("genome", ("human", "mouse"))


def test_10x_with_names_but_no_ids(tmp_path):
    table = jnmf.io.read(write_h5(tmp_path / "x.h5", names={"features/name": FEATURES["name"]}))
    assert table.features.tolist() == ["TWIN 1", "TWIN 2", "Ígf", "CD3 antibody"]
    np.testing.assert_array_equal(table.X.toarray(), COUNTS)


def test_10x_samples_in_one_folder(tmp_path):
    write_folder(tmp_path, COUNTS, "a_"), write_folder(tmp_path, 2 * COUNTS, "b_")
    with pytest.raises(AmbiguousFileError, match="prefix='a_'"):
        jnmf.io.read(tmp_path)
    np.testing.assert_array_equal(jnmf.io.read(tmp_path, prefix="b_").X.toarray(), 2 * COUNTS[:, :3])


def market(field, *lines, layout="coordinate"):
    return "\n".join([f"%%MatrixMarket matrix {layout} {field} general", "% made by hand", *lines])


def test_matrix_market_numbers_are_read_whole(tmp_path):
    table = read(tmp_path, market("integer", "2 2 2", "1 1 1.7", "2 1 1e+05"), "x.mtx")
    assert table.X.toarray().tolist() == [[1.7, 0], [1e5, 0]]
    with pytest.raises(DamagedFileError, match="line 5 holds ','"):
        read(tmp_path, market("real", "2 2 2", "1 1 1", "2 1 1,7"), "x.mtx")


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_sparse_parts_are_never_transposed(tmp_path, layout):
    def saved(dense, **more):
        matrix = scipy.sparse.coo_array(dense).asformat(layout)
        parts = {part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
        np.savez(tmp_path / "x.npz", **parts, **more)
        return jnmf.io.read(tmp_path / "x.npz").X.toarray()

    np.testing.assert_array_equal(saved(COUNTS), COUNTS)
    np.testing.assert_array_equal(saved(COUNTS[:, :3], format=layout), COUNTS[:, :3])
    with pytest.raises(ReadError, match="by rows or by columns"):
        saved(COUNTS[:, :3])


@pytest.mark.parametrize("index", [4, 10**9, -1])
def test_an_index_outside_the_shape_is_refused(tmp_path, index):
    matrix = scipy.sparse.csr_matrix(COUNTS)
    anndata.AnnData(matrix, layers={"counts": matrix}).write_h5ad(tmp_path / "x.h5ad")
    for path, place in [(tmp_path / "x.h5ad", "X"), (write_h5(tmp_path / "x.h5"), "matrix")]:
        with h5py.File(path, "a") as file:
            file[f"{place}/indices"][2] = index
    matrix.indices[2] = index
    scipy.sparse.save_npz(tmp_path / "x.npz", matrix)
    for path in tmp_path.iterdir():
        for stream in {False, path.suffix != ".npz"}:
            with pytest.raises(DamagedFileError, match=f"{path.name}: .*column index {index},"):
                jnmf.io.read(path, stream=stream).X[:]


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(80)


@pytest.mark.parametrize("side", [10**7, 10**12, 10**30])
def test_absurd_sizes_are_refused_by_name(tmp_path, side):
    (tmp_path / "a.npy").write_bytes(npy_header((side, side)))
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as archive:
        archive.writestr("X.npy", npy_header((side, side)))
    (tmp_path / "c.mtx").write_text(market("real", f"{side} {side}", "1", layout="array"))
    (tmp_path / "d.mtx").write_text(market("real", f"3 3 {side}", "1 1 1"))
    (tmp_path / "e.mtx").write_text(market("real", f"{side * 1000} 3 1", "1 1 1"))
    (tmp_path / "f.gct").write_text(f"#1.2\n{side}\t1\nNAME\tDescription\ts1\nx\tna\t1\n")
    huge = min(side * 1000, 10**15)
    np.savez(tmp_path / "g.npz", format="coo", data=[1.0], row=[0], col=[0], shape=[huge, 3])
    anndata.AnnData(COUNTS).write_h5ad(tmp_path / "h.h5ad")
    with h5py.File(tmp_path / "h.h5ad", "a") as file:
        del file["X"]
        file.create_dataset("X", (huge, 400), "f4", chunks=(10, 4))
    with h5py.File(write_h5(tmp_path / "i.h5"), "a") as file:
        del file["matrix/barcodes"]
        file.create_dataset("matrix/barcodes", (huge * 100,), "S18", chunks=(10,))
    for path in tmp_path.iterdir():
        with pytest.raises((FileTooLargeError, DamagedFileError), match=path.name) as caught:
            jnmf.io.read(path)
        assert not isinstance(caught.value.__cause__, MemoryError)
