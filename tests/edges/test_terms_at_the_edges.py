"""Constraints and the newer losses in saved models, the command, and workflows that combine fits."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import kneighbors_graph

import jnmf
from jnmf.cli.inputs import Arguments
from jnmf.cli.objective import objective_builder
from tests.edges.test_cli import folder, run, table  # noqa: F401
from tests.fit.test_constraints import FEATURES, RANK, SAMPLES, X, has_one_peak, soft_threshold, symmetric
from tests.helpers import close, distance

FRAME = pd.DataFrame(X).add_prefix("f").add_prefix("s", axis=0)
F, LINE = jnmf.frobenius(), np.linspace(0.1, 1, FEATURES)


def test_every_built_in_term_is_saved_with_its_arguments(tmp_path):
    fit = jnmf.factorize(X, RANK)
    terms = [
        jnmf.bounds(0.01, None, "W")
        + jnmf.bounds(0, LINE)
        + jnmf.monotone("W", increasing=False)
        + jnmf.unimodal(),
        jnmf.top_k(2) + jnmf.top_k(5, "H") + jnmf.min_volume(0.01) + jnmf.log_sparsity(0.1),
        jnmf.total_variation(0.1) + jnmf.total_variation(0.2, "W", (5, 6)) + jnmf.group_lasso(0.3),
        jnmf.group_lasso(0.4, "H")
        + jnmf.constraint(symmetric)
        + jnmf.prox(jnp.sum, soft_threshold, 0.5, "W"),
    ]
    losses = [jnmf.huber(0.01 + X), jnmf.negative_binomial(LINE), jnmf.huber(np.ones((SAMPLES, 1)) / 50), F]
    functions = {"symmetric": symmetric, "sum": jnp.sum, "soft_threshold": soft_threshold}
    for objective in map(sum, zip(losses, terms, strict=True)):
        jnmf.save(tmp_path / "model", fit, objective)
        loaded = jnmf.load(tmp_path / "model", functions).objective
        assert loaded(X, fit.W, fit.H) == close(objective(X, fit.W, fit.H), 1e-5)
        for before, after in zip(objective.constraints, loaded.constraints, strict=True):
            assert type(before) is type(after)
            np.testing.assert_equal(vars(before), vars(after))


def test_a_model_keeps_its_estimated_dispersion(tmp_path):
    counts = np.float32(np.random.default_rng(0).negative_binomial(4, 4 / (4 + 100 * X)))
    jnmf.save(tmp_path / "model", jnmf.Model.from_data(counts, RANK, jnmf.negative_binomial()))
    model = jnmf.load(tmp_path / "model")
    assert model.fit.dispersion == close(0.25, 0.25) and distance(model.transform(counts), model.W) < 0.02


def test_bounds_go_by_name():
    low = pd.Series(LINE / 10, FRAME.columns)
    fit = jnmf.factorize(FRAME, RANK, F + jnmf.bounds(low[::-1], 2 * low[::-1]), tol=0, max_steps=3)
    assert (np.float32(low)[None] <= fit.H).all() and (np.float32(2 * low)[None] >= fit.H).all()


def test_a_consensus_and_its_resamples_keep_the_constraints():
    model = jnmf.consensus(X, RANK, F + jnmf.unimodal("W") + jnmf.unimodal("H"), restarts=4).model
    resamples = jnmf.bootstrap(X, model, 4)
    assert has_one_peak(model.fit.H) and all(map(has_one_peak, [*resamples.H, *resamples.W.swapaxes(1, 2)]))
    assert 0 < distance(resamples.H.mean(axis=0), model.fit.H) < 0.1


@pytest.mark.usefixtures("folder")
def test_the_command_builds_terms():
    FRAME.to_csv("peaks.csv")
    run("fit peaks.csv --rank 3 --on-w unimodal --on-h unimodal --out out")
    assert has_one_peak(table("out/H.csv").to_numpy()) and has_one_peak(table("out/W.csv").to_numpy().T)
    run(
        "fit peaks.csv --rank 3 --on-w top-k:2 --on-h total-variation:0.5,4,6 --on-h min-volume "
        "--max-steps 0 --out more"
    )
    _, top, flat, volume = jnmf.load("more/model.jnmf").objective.terms
    assert (top.k, top.on, flat.strength, flat.shape, volume.name) == (2, "W", 0.5, (4, 6), "MinVolume")


OPTIONS = {
    "bounds:0.1,2": lambda on: jnmf.bounds(0.1, 2, on),
    "increasing": lambda on: jnmf.monotone(on, increasing=True),
    "decreasing": lambda on: jnmf.monotone(on, increasing=False),
    "simplex": jnmf.simplex,
    "kl-sparsity:0.5,0.2": lambda on: jnmf.kl_sparsity(0.5, on, target=0.2),
    "group-lasso:0.5": lambda on: jnmf.group_lasso(0.5, on),
    "l1:0.5": lambda on: jnmf.l1(0.5, on),
    "l2:0.5": lambda on: jnmf.l2(0.5, on),
    "log-sparsity:0.5": lambda on: jnmf.log_sparsity(0.5, on),
    "overlap:0.5": lambda on: jnmf.overlap(0.5, on),
}


@pytest.mark.parametrize("text", OPTIONS)
def test_each_option_of_the_command_builds_the_term_that_it_names(text):
    arguments = Arguments(loss="frobenius", on_w=(text,), on_h=(text,))
    _, *terms = objective_builder(arguments, X, None)().terms
    for found, expected in zip(terms, (OPTIONS[text]("W") + OPTIONS[text]("H")).terms, strict=True):
        assert type(found) is type(expected)
        np.testing.assert_equal(vars(found), vars(expected))


def test_the_commands_graph_joins_as_many_neighbours_as_asked():
    _, term = objective_builder(Arguments(loss="frobenius", lam=0.1, neighbours=2), X, None)(lam=0.1).terms
    near = kneighbors_graph(X, 2).toarray()
    np.testing.assert_array_equal(term.adjacency.to_scipy().toarray(), np.maximum(near, near.T))


@pytest.mark.usefixtures("folder")
def test_the_robust_mode_lowers_robust_q_and_goes_on_to_new_samples():
    u = 0.05 * FRAME + 0.01
    (FRAME + 50 * u * (np.random.default_rng(0).random(X.shape) < 0.02)).to_csv("measured.csv")
    u.to_csv("u.csv")
    for loss in "frobenius", "robust":
        run(f"fit measured.csv --uncertainty u.csv --rank 3 --loss {loss} --out {loss}")
    plain, robust = (table(f"{loss}/Q.csv").sum() for loss in ("frobenius", "robust"))
    assert robust["Q(robust)"] < plain["Q(robust)"] and robust["Q(true)"] > plain["Q(true)"]
    run("transform measured.csv --uncertainty u.csv --model robust --out again")
    assert distance(table("again/W.csv"), table("robust/W.csv")) < 0.01
