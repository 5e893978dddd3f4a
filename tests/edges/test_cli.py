import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner
from sklearn.decomposition import NMF

import jnmf
from jnmf.cli import main
from tests.helpers import distance, laplacian, noisy

FRAME = pd.DataFrame(noisy(), [f"s{i}" for i in range(30)], [f"f{j}" for j in range(20)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jnmf.cli.commands.cache_compilations", lambda: None)  # no cache in the user's home
    FRAME.to_csv("data.csv")
    return tmp_path


def run(command, code=0):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def table(path):
    return pd.read_csv(path, index_col=0)


def assert_fits_as_scikit_learn_does(out):
    least = NMF(3, tol=1e-8, max_iter=5_000, random_state=0).fit(FRAME.astype(float)).reconstruction_err_
    found = table(f"{out}/W.csv").to_numpy() @ table(f"{out}/H.csv").to_numpy()
    assert np.linalg.norm(FRAME - found) == pytest.approx(least, rel=5e-3)


def test_fit_writes_labelled_results_and_transform_reproduces_them(folder):
    gappy = FRAME.copy()
    gappy.iloc[3, 4] = np.nan
    gappy.T.to_csv("genes.csv")
    output = run("fit genes.csv --transpose --rank 3 --loss kl --beta 0.01 --out out")
    assert "30 samples x 20 features, 1 missing cells" in output and "Converged" in output
    W, H = table("out/W.csv"), table("out/H.csv")
    assert distance((W @ H).loc[FRAME.index, FRAME.columns], FRAME) < 0.25
    assert "data:image/png;base64," in (folder / "out/report.html").read_text()
    gappy.iloc[:, ::-1].to_csv("new.csv")
    run("transform new.csv --model out --out new")
    pd.testing.assert_frame_equal(table("new/W.csv").drop("s3"), W.drop("s3"), atol=1e-3)
    assert distance(table("new/W.csv").loc["s3"], W.loc["s3"]) < 0.01  # it weighs its missing cell on its own
    assert "is an input" in run("transform new.csv --model out --out out --force", 1)


def test_uncertainties_are_matched_by_name():
    u = 0.1 + FRAME
    u.iloc[::-1, ::-1].to_csv("u.csv")
    run("fit data.csv --rank 3 --uncertainty u.csv --alpha 0.1 --lam 0.1 --out out")
    fit = jnmf.load("out/model.jnmf").fit
    assert fit.loss == pytest.approx((((FRAME - fit.W @ fit.H) / u) ** 2).sum().sum() / 2, rel=1e-3)
    overlap = (fit.H @ fit.H.T).sum() - (fit.H**2).sum()
    roughness = np.trace(fit.W.T @ laplacian(jnmf.graphs.knn(FRAME, 5)) @ fit.W)
    assert fit.value - fit.loss == pytest.approx(0.1 * (overlap + roughness) / 2, rel=1e-3)
    assert "--uncertainty" in run("transform data.csv --model out --out new", 1)
    assert "left out" in run("transform data.csv --model out --uncertainty u.csv --out new")


def test_sweep_rank_and_consensus():
    assert "beta 0, rank 3" in run("sweep data.csv --ranks 1,3 --beta 0,1 --out a")
    assert len(table("a/sweep.csv")) == 4
    assert "Recommended rank: 3" in run("rank data.csv --ranks 2-4 --out b")
    run("consensus data.csv --rank 3 --restarts 4 --out c")
    assert table("c/stability.csv").stability.min() > 0.9
    assert all(table(f"{out}/H.csv").shape == (3, 20) for out in "abc")
    for out in "abc":
        assert_fits_as_scikit_learn_does(out)


def test_results_are_never_replaced_unasked_or_left_half_written(folder, monkeypatch):
    run("fit data.csv --rank 3 --out out")
    (folder / "out/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in (folder / "out").iterdir()}
    assert "--force" in run("fit data.csv --rank 2 --out out", 1)

    def full_disk(*_):
        raise OSError("No space left")

    with monkeypatch.context() as patch:
        patch.setattr(jnmf, "save", full_disk)
        assert "No space left" in run("fit data.csv --rank 3 --beta 0.1 --out out --force", 1)
        run("fit data.csv --rank 3 --out other", 1)
    assert {path: path.read_bytes() for path in (folder / "out").iterdir()} == before
    assert sorted(path.name for path in folder.iterdir()) == ["data.csv", "out"]
    run("fit data.csv --rank 2 --out out --force")
    assert len(table("out/H.csv")) == 2 and (folder / "out/notes.txt").read_text() == "mine"


def test_labels_stay_text(folder):
    labels = {"f0": "=1+1", "f1": "<script>x</script>", "f2": "$\\bad$ 遺伝子"}
    FRAME.rename(columns=labels, index={"s0": "@cmd"}).rename_axis("+id").to_csv("<b>.csv")
    run("fit <b>.csv --rank 3 --out out")
    assert table("out/H.csv").columns[0] == "'=1+1"
    assert (table("out/W.csv").index.name, table("out/W.csv").index[0]) == ("'+id", "'@cmd")
    report = (folder / "out/report.html").read_text()
    assert "<script" not in report and "&lt;b&gt;.csv" in report
    assert jnmf.load("out/model.jnmf").features[:3].tolist() == list(labels.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("negative.csv", "the value for sample 's0', feature 'f0' is negative"),
        ("data.csv --loss l1", "--loss must be"),
        ("data.csv --beta -1", "non-negative"),
        ("data.csv --beta 1e9", "came out zero"),
        ("data.csv --uncertainty data.csv", "the uncertainty for sample 's0'"),
        ("data.csv --encoding nonsense", "unknown encoding"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(options, message, folder):
    (FRAME - 5).to_csv("negative.csv")
    last = run(f"fit {options} --rank 3 --out out", 1).splitlines()[-1]
    assert last.startswith("Error: ") and message in last
    assert not (folder / "out").exists()


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix], ids=["dense", "sparse"])
def test_stream_reads_a_layer_block_by_block(folder, form):
    cells = anndata.AnnData(FRAME - 1, layers={"counts": form(FRAME.to_numpy())})
    cells.write_h5ad("cells.h5ad")
    command = "fit cells.h5ad --stream --block-rows 16 --rank 3 --out out"
    assert "sample 's0', feature 'f1' is negative" in run(command, 1)
    assert "pass(es)" in run(f"{command} --layer counts --checkpoint saved")
    W, H = table("out/W.csv"), table("out/H.csv")
    assert distance((W @ H).loc[FRAME.index, FRAME.columns], FRAME) < 0.25
    assert_fits_as_scikit_learn_does("out")
    assert (folder / "saved/stream.npz").exists() and list(jnmf.load("out/model.jnmf").samples) == list(
        FRAME.index
    )


def test_stream_takes_a_transposed_npy_and_names_what_it_cannot_take():
    np.save("data.npy", FRAME.to_numpy().T)
    run("fit data.npy --stream --transpose --block-rows 16 --rank 3 --out out")
    assert distance(table("out/W.csv").to_numpy() @ table("out/H.csv").to_numpy(), FRAME) < 0.25
    assert_fits_as_scikit_learn_does("out")
    anndata.AnnData(scipy.sparse.csc_matrix(FRAME)).write_h5ad("columns.h5ad")
    for arguments, message in [
        ("data.csv --stream", "only npy, h5ad and 10x h5"),
        ("columns.h5ad --stream", "stored by columns"),
        ("data.npy --stream --lam 1", "--lam cannot be used with --stream"),
        ("data.npy --checkpoint saved", "--checkpoint needs --stream"),
    ]:
        assert message in run(f"fit {arguments} --rank 3 --out other", 1)


def test_sparsity_under_kl_gives_zeros_and_keeps_the_counts():
    rng = np.random.default_rng(0)
    amounts = rng.uniform(500, 2000, (40, 4)) * (rng.random((40, 4)).argsort(axis=1) < 2)
    counts = pd.DataFrame(rng.poisson(amounts @ rng.dirichlet(np.full(20, 0.2), 4)), None, FRAME.columns)
    counts.rename(index="s{}".format).to_csv("counts.csv")
    run("fit counts.csv --rank 4 --loss kl --beta 10 --out out")
    W, H = table("out/W.csv"), table("out/H.csv")
    assert (W == 0).to_numpy().mean() > 0.45 and (W @ H).to_numpy().sum() > 0.98 * counts.to_numpy().sum()


def test_missing_cells_are_filled_within_the_data_and_empty_samples_are_named():
    gappy = FRAME.mask(np.random.default_rng(0).random(FRAME.shape) < 0.2)
    gappy.iloc[4] = np.nan
    gappy.to_csv("gappy.csv")
    assert "no observed cell in row 's4'" in run("fit gappy.csv --rank 10 --out out")
    filled = table("out/W.csv") @ table("out/H.csv")
    assert filled.max().max() < 2 * FRAME.max().max()
    errors = [((guess - FRAME)[gappy.isna()].drop("s4") ** 2).sum().sum() for guess in (filled, gappy.mean())]
    assert errors[0] < errors[1]  # the gaps are filled better than by the features' means


def test_transform_reads_the_layer_that_the_model_was_fitted_to():
    anndata.AnnData(np.log1p(FRAME), layers={"counts": FRAME.to_numpy()}).write_h5ad("cells.h5ad")
    run("fit cells.h5ad --layer counts --rank 3 --out out")
    assert "layer 'counts'" in run("transform cells.h5ad --model out --out new")
    assert distance(table("new/W.csv"), table("out/W.csv")) < 1e-3
    run("transform cells.h5ad --layer X --model out --out logged")
    assert distance(table("logged/W.csv"), table("out/W.csv")) > 0.1


@pytest.mark.parametrize(
    "arguments",
    [
        "epa_pmf/Dataset-Baltimore_con.txt --rank 6",
        "epa_pmf/Dataset-StLouis-con.csv --uncertainty {}/epa_pmf/Dataset-StLouis-unc.csv --rank 5",
        "mutations/pcawg_breast_sbs.csv --transpose --loss kl --rank 8",
        "10x_v3 --loss kl --rank 4",
    ],
)
def test_real_files_are_fitted_to_convergence(data_folder, arguments):
    files = data_folder / "files"
    assert "Converged after" in run(f"fit {files}/{arguments.format(files)} --out out")
