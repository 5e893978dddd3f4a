"""From the command's files to an answer: amounts, known components, intervals and Q."""

import re

import numpy as np
import pandas as pd
import pytest

import jnmf
from tests.edges.test_cli import FRAME, folder, run, table  # noqa: F401
from tests.helpers import distance

rng = np.random.default_rng(0)
KNOWN = pd.DataFrame(rng.dirichlet(np.full(20, 0.3), 5), ["=a", "<b>", "$c^$", "d", "e"], FRAME.columns)
# Each sample holds two of the first three.
AMOUNTS = rng.uniform(2_000, 8_000, (30, 3)) * (rng.random((30, 3)).argsort(axis=1) < 2)
COUNTS = pd.DataFrame(rng.poisson(AMOUNTS @ KNOWN[:3].to_numpy()), FRAME.index, FRAME.columns)
WRITTEN = ["'=a", "<b>", "$c^$"]


@pytest.fixture(autouse=True)
def known(folder):  # noqa: F811
    COUNTS.to_csv("counts.csv")
    KNOWN.T[::-1].to_csv("known.csv")  # the other way round, and in another order


def printed_q(output):
    return [float(value.replace(",", "")) for value in re.findall(r"Q\(\w+\) = ([\d,]+(?:\.\d+)?)", output)]


def test_refit_gives_named_amounts_with_intervals_and_quality(tmp_path):
    assert "Used 3 of 5" in run("refit counts.csv --reference known.csv --bootstrap 20 --out out")
    amounts = table("out/amounts.csv")
    assert distance(amounts[WRITTEN], AMOUNTS) < 0.03 and not amounts[["d", "e"]].any(axis=None)
    np.testing.assert_allclose(table("out/proportions.csv").sum(axis=1), 1)
    np.testing.assert_allclose(
        table("out/proportions.csv"), amounts.div(amounts.sum(axis=1), axis=0), rtol=1e-6
    )
    summary = table("out/components.csv").loc[WRITTEN]
    np.testing.assert_allclose(summary.share, AMOUNTS.sum(axis=0) / AMOUNTS.sum(), rtol=0.02)
    assert summary.samples.tolist() == np.count_nonzero(AMOUNTS, axis=0).tolist()
    assert table("out/quality.csv").cosine.min() > 0.99
    intervals = pd.read_csv("out/amount_intervals.csv").pivot(index="sample", columns="component")
    low, amount, high = (intervals[name].loc[FRAME.index, WRITTEN] for name in ("low", "amount", "high"))
    np.testing.assert_allclose(amount, amounts[WRITTEN])
    assert ((low <= AMOUNTS) & (high >= AMOUNTS)).mean(axis=None) > 0.75 and (high - low).max(axis=None) < 800
    report = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;" in report and "<b>" not in report and "90% intervals" in report
    run("transform counts.csv --model out --out again")
    assert distance(table("again/amounts.csv"), amounts) < 1e-3
    run("refit counts.csv --reference out --only d --only =a --out two")
    assert table("two/W.csv").columns.tolist() == ["'=a", "d"]


def test_found_components_are_matched_and_fixed_ones_keep_their_names():
    options = "--rank 3 --loss kl --fixed known.csv --only <b> --reference known.csv"
    run(f"fit counts.csv {options} --bootstrap 10 --level 0.8 --out out")
    matches, profiles = table("out/matches.csv"), table("out/profiles.csv")
    assert matches.index.tolist() == ["<b>", "nmf0", "nmf1"] and set(matches.match) == set(WRITTEN)
    assert matches.cosine.min() > 0.99 and table("out/components.csv").found.min() == 1
    np.testing.assert_allclose(profiles.loc["<b>"], KNOWN.loc["<b>"], atol=1e-7)
    assert distance(table("out/amounts.csv") @ profiles, COUNTS) < 0.03
    intervals = table("out/profile_intervals.csv")
    widths = (intervals.high - intervals.low).groupby("component").max()
    assert widths["<b>"] < 1e-7 < widths["nmf0"] < 0.05


def test_a_reference_may_name_its_features_by_numbers_and_lack_some():
    wavelengths = pd.Index(range(400, 500, 5), name="nm")
    COUNTS.set_axis(wavelengths, axis=1).to_csv("spectra.csv")
    KNOWN.set_axis(wavelengths, axis=1).T[1:].to_csv("pure.csv")
    assert "pure.csv lacks 1 of the features" in run(
        "refit spectra.csv --header --reference pure.csv --out out"
    )
    assert distance(table("out/W.csv")[WRITTEN], AMOUNTS) < 0.03


def test_q_is_that_of_epa_pmf(tmp_path):
    data, u = FRAME.copy(), 0.02 + 0.05 * FRAME
    data.iloc[0, 0], u.iloc[1, 1] = np.nan, np.nan
    data.to_csv("gappy.csv"), u.to_csv("u.csv")
    output = run("fit gappy.csv --uncertainty u.csv --rank 3 --out out")
    errors = data - table("out/W.csv") @ table("out/H.csv")
    outlying = (errors / u).abs() > 4
    widened = u.mask(outlying, u * np.sqrt((errors / u).abs() / 4))
    expected = [((errors / u) ** 2).sum().sum(), ((errors / widened) ** 2).sum().sum(), 598 - 3 * (30 + 20)]
    assert outlying.any(axis=None) and printed_q(output) == pytest.approx(expected, rel=1e-3)
    np.testing.assert_allclose(table("out/Q.csv").sum()[:3], expected, rtol=1e-4)
    assert table("out/Q.csv").outliers.tolist() == outlying.sum().tolist()
    assert "<td>448</td>" in (tmp_path / "out/report.html").read_text()
    data.iloc[:, 1:].to_csv("fewer.csv")
    true, _, freedom = printed_q(run("transform fewer.csv --model out --uncertainty u.csv --out new"))
    errors = data - table("new/W.csv") @ table("out/H.csv")
    assert (
        true == pytest.approx(((errors / u).iloc[:, 1:] ** 2).sum().sum(), rel=1e-3) and freedom == 569 - 90
    )


def test_fixed_components_are_not_parameters_of_q():
    np.sqrt(COUNTS + 1).to_csv("u.csv")
    options = "--rank 3 --fixed known.csv --only <b> --max-steps 0"
    assert printed_q(run(f"fit counts.csv --uncertainty u.csv {options} --out out"))[2] == 600 - 90 - 2 * 20


def test_new_samples_are_prepared_like_the_models_own_and_may_lack_features():
    COUNTS.assign(f20=COUNTS.sum(axis=1) // 20).to_csv("cells.csv")
    run("consensus cells.csv --rank 3 --restarts 4 --variable-genes 20 --unit-variance --out out")
    W, H = table("out/W.csv"), table("out/H.csv")
    assert (
        H.shape == (3, 20)
        and distance(W @ H, (table("cells.csv") / table("cells.csv").std())[H.columns]) < 0.15
    )
    assert table("out/top_features.csv").index.unique().tolist() == H.index.tolist()
    table("cells.csv").drop(columns=H.columns[:2]).to_csv("fewer.csv")
    assert "2 of the model's 20 features are absent" in run("transform fewer.csv --model out --out new")
    assert distance(table("new/amounts.csv"), table("out/amounts.csv")) < 0.05
    assert "--max-absent sets" in run("transform fewer.csv --model out --max-absent 0.05 --out other", 1)


def test_uncertainties_without_names_follow_the_features_that_were_kept():
    counts = np.column_stack([np.zeros(30), COUNTS])
    np.save("counts.npy", counts), np.save("u.npy", np.sqrt(counts + 1))
    fitted = printed_q(run("fit counts.npy --uncertainty u.npy --variable-genes 20 --rank 3 --out out"))
    again = printed_q(run("transform counts.npy --uncertainty u.npy --model out --out new"))
    assert again[0] == pytest.approx(fitted[0], rel=1e-3) and 0.7 < fitted[0] / fitted[2] < 1.3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit counts.csv --rank 3 --block 5", "--block needs --bootstrap"),
        ("fit counts.csv --rank 3 --bootstrap 9 --block 30", "less than the number of samples"),
        ("fit counts.csv --rank 3 --only d", "--only needs --fixed"),
        (
            "fit counts.csv --rank 3 --uncertainty data.csv --unit-variance",
            "cannot be used with --uncertainty",
        ),
        ("fit counts.csv --rank 3 --stream --bootstrap 9", "--bootstrap cannot be used with --stream"),
        ("fit counts.csv --rank 3 --fixed known.csv", "gives 5 components"),
        ("fit counts.csv --rank 3 --reference strange.csv", "strange.csv"),
        ("fit counts.csv --rank 3 --bootstrap 9 --resample counts", "needs --loss kl"),
        ("refit counts.csv --reference gap.csv", "zero or more for 'd', feature 'f0'"),
        ("refit counts.csv --reference known.csv --only f", "known.csv has no component 'f'"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_fit(command, message, tmp_path):
    KNOWN.add_prefix("other ").to_csv("strange.csv")
    KNOWN.assign(f0=[1, 1, 1, np.nan, 1]).to_csv("gap.csv")
    output = run(f"{command} --out out", 1)
    assert message in output.splitlines()[-1] and "Converged" not in output
    assert not (tmp_path / "out").exists()


def test_breast_genomes_to_named_signatures(data_folder):
    files = data_folder / "files/mutations"
    cosmic = f"--transpose --reference {files}/COSMIC_v3.4_SBS_GRCh37.txt"
    run(f"refit {files}/Samples_SBS.txt {cosmic} --bootstrap 10 --out out")
    totals = pd.read_csv(files / "Samples_SBS.txt", sep="\t", index_col=0).sum()
    np.testing.assert_allclose(table("out/amounts.csv").sum(axis=1), totals, rtol=0.01)
    assert {"SBS2", "SBS13", "SBS3"} <= set(table("out/components.csv").amount.nlargest(6).index)
    run(f"refit {files}/csv_example.csv {cosmic} --out spelled")  # its channels are like "C>A,ACA"
    assert table("spelled/quality.csv").cosine.median() > 0.95


def test_blood_cells_to_programs_and_held_back_cells(real):
    cells = real("pbmc_facs")
    X, genes, held = cells["X"], cells["feature_names"], np.arange(len(cells["labels"])) % 5 == 0
    some = np.random.default_rng(0).random(len(genes)) > 0.1
    for name, part, names in [("cells", X[~held], genes), ("held", X[held][:, some], genes[some])]:
        np.savez(
            name,
            feature_names=names,
            **{key: getattr(part, key) for key in ("data", "indices", "indptr", "shape")},
        )
    run("consensus cells.npz --rank 6 --restarts 3 --variable-genes 2000 --unit-variance --out out")
    top = table("out/top_features.csv").query("rank <= 10")
    assert {"CD79A", "GNLY", "S100A8"} <= set(top.feature)
    assert "are absent" in run("transform held.npz --model out --out new")
    b_cells = cells["label_names"][cells["labels"][held]] == "B cell"
    leading = table("new/proportions.csv").idxmax(axis=1) == top.index[top.feature == "CD79A"][0]
    assert (leading == b_cells).mean() > 0.95


def test_baltimore_to_sources_with_intervals_and_q(data_folder):
    files = data_folder / "files/epa_pmf/Dataset-Baltimore"
    output = run(
        f"fit {files}_con.txt --uncertainty {files}_unc.txt --rank 6 --bootstrap 10 --block 7 --out out"
    )
    true, robust, expected = printed_q(output)
    assert true == pytest.approx(2 * jnmf.load("out/model.jnmf").fit.loss, rel=1e-3)
    assert robust < true and expected == 630 * 26 - 6 * (630 + 26)
    intervals = table("out/profile_intervals.csv")
    assert len(intervals) == 6 * 26 and (intervals.low < intervals.high).mean() > 0.8
