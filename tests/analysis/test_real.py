"""Two whole analyses of real data, as the manual gives them."""

import numpy as np
import pandas as pd
import pytest

import jnmf
from benchmarks.signatures import genomes

COSMIC = "files/mutations/COSMIC_v3.4_SBS_GRCh37.txt"


def test_simulated_genomes(data_folder):
    cosmic = pd.read_csv(data_folder / COSMIC, sep="\t", index_col=0).T
    X, truth = genomes(cosmic, 150, 1e3, 1e5, seed=2024)
    amounts = jnmf.refit(X, cosmic).amounts().to_numpy()
    assert ((amounts * (truth == 0)).sum(axis=1) / amounts.sum(axis=1)).mean() < 0.01
    assert (amounts[truth > 0] > 0).mean() >= 0.9


def test_breast_cancers_to_named_signatures(data_folder):
    counts = jnmf.io.read(data_folder / "files/mutations/pcawg_breast_sbs.csv").T
    cosmic = jnmf.io.read(data_folder / COSMIC)
    learnt = jnmf.match(jnmf.Model.from_data(counts, 8, jnmf.kl()), cosmic)
    model = jnmf.refit(counts, cosmic)
    mutations = model.amounts()
    low, high = jnmf.bootstrap(counts, model, 10).interval("amounts")

    assert {"SBS2", "SBS13"} <= set(learnt.match[learnt.cosine > 0.95])
    np.testing.assert_allclose(mutations.sum(axis=1), np.sum(np.asarray(counts.X), axis=1), rtol=1e-4)
    assert model.quality.cosine.min() > 0.95
    # Ageing marks nearly every tumour, and the two APOBEC signatures go together.
    assert (mutations.SBS1 > 0).mean() > 0.9 and mutations.SBS2.corr(mutations.SBS13, "spearman") > 0.8
    assert ((high - low) / mutations).SBS2[mutations.SBS2 > 1_000].between(0.005, 0.3).all()


def test_air_pollution_to_sources(data_folder):
    air = jnmf.io.read(data_folder / "files/epa_pmf/Dataset-Baltimore_con.txt")
    uncertainties = jnmf.io.read(data_folder / "files/epa_pmf/Dataset-Baltimore_unc.txt")
    model = jnmf.Model.from_data(air, 7, jnmf.frobenius(jnmf.weights.uncertainty(uncertainties)))
    Q = 2 * float(model.fit.loss)
    resamples = jnmf.bootstrap(air, model, block=4)
    low, high = resamples.interval("profiles")

    residuals = (np.asarray(air.X) - model.fit.W @ model.fit.H) / np.asarray(uncertainties.X)
    assert pytest.approx((residuals**2).sum(), rel=1e-4) == Q
    for marker in ("Sulfate", "Total Nitrate"):  # each has a source of its own
        source = model.profiles()[marker].idxmax()
        assert resamples.found[source] >= 0.95
        assert (
            0.2 < low.at[source, marker] < model.profiles().at[source, marker] < high.at[source, marker] < 0.6
        )
