"""Small simulated files, under the names that the how-to guides read.

Their shapes are those of the guides' other examples, so that the fits share compiled programs.
"""

import anndata
import numpy as np
import pandas as pd

from jnmf.channels import CHANNELS


def mixed(rng, samples, components, amount):
    """Samples that each hold some of the `components`, and at least one."""
    rank = len(components)
    used = (rng.random((samples, rank)) < 0.4) | (np.arange(samples)[:, None] % rank == np.arange(rank))
    return rng.gamma(5, amount / 5, (samples, rank)) * used @ components


def write_counts(rng):
    counts = rng.poisson(mixed(rng, 200, rng.dirichlet(np.full(64, 0.5), 6), 200))
    table = pd.DataFrame(counts, dtype=np.float32).add_prefix("f").add_prefix("s", axis=0)
    table.to_csv("counts.csv")
    table.to_csv("new.csv")
    (table / table.max(axis=None)).to_excel("spectra.xlsx")
    anndata.AnnData(table).write_h5ad("cells.h5ad")
    anndata.AnnData(table).write_h5ad("held_back.h5ad")


def write_mutations(rng):
    catalogue = pd.DataFrame(rng.dirichlet(np.full(96, 0.5), 10), columns=CHANNELS).add_prefix("SBS", axis=0)
    counts = pd.DataFrame(rng.poisson(mixed(rng, 40, catalogue[:8].to_numpy(), 1500)), columns=CHANNELS)
    counts.add_prefix("SP", axis=0).T.to_csv("pcawg_breast_sbs.csv", index_label="SBS")
    catalogue.T.sort_index().to_csv("COSMIC_v3.4_SBS_GRCh37.txt", sep="\t", index_label="Type")


def write_air(rng):
    true = mixed(rng, 60, rng.dirichlet(np.full(26, 0.3), 7), 3) + 0.01
    days = pd.date_range("2001-01-01", periods=len(true), freq="3D", name="Date")
    for kind, values in [("con", true * rng.gamma(100, 0.01, true.shape)), ("unc", true / 10)]:
        table = pd.DataFrame(values, days).add_prefix("species ")
        table.to_csv(f"Dataset-Baltimore_{kind}.txt", sep="\t")


def write_files():
    """Into the current folder."""
    rng = np.random.default_rng(0)
    write_counts(rng)
    write_mutations(rng)
    write_air(rng)
