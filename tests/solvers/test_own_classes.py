"""A user's solver, loss and penalty work wherever the built-in ones do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import nnls

import jnmf
from examples.extensions import AdaptiveGradient, PseudoHuber, Roughness
from tests.helpers import RANK, close, distance, noisy, start

X = noisy()


class Idle(jnmf.HALS):
    """It changes nothing, so any improvement is the work of another solver."""

    def update(self, subproblem, F, memory):
        return F, memory


class Broken(jnmf.Solver):
    def update(self, subproblem, F, memory):
        return F * jnp.nan, memory


class Huber(jnmf.Loss):
    """With an `__init__` of its own, whose argument is not its field."""

    delta: float

    def __init__(self, percent):
        self.delta, self.weights, self.missing = percent / 100, None, "shrink"

    def entry(self, x, y):
        inner = jnp.clip(y - x, -self.delta, self.delta)
        return inner * (y - x - inner / 2)


def test_a_solver_is_never_swapped_for_another():
    W, H = start()
    fit = jnmf.factorize(X, RANK, solver=Idle(), init=(W, H), max_steps=20)
    assert fit.status is jnmf.Status.MAX_STEPS and distance(fit.W @ fit.H, W @ H) < 1e-5
    found, solved = jnmf.transform(X, H, solver=Idle(), max_steps=20, return_solved=True)
    assert not solved.any() and distance(found, jnmf.transform(X, H)) > 0.1
    member = jnmf.sweep(X, RANK, solver=Idle(), restarts=2, max_steps=20).fits[1]
    assert member.value == close(member.history.values[0], rel=1e-5)


def test_a_solver_that_fails_however_little_momentum_it_has_ends_as_diverged():
    W, H = start()
    fit = jnmf.factorize(X, RANK, solver=Broken(), init=(W, H), max_steps=1000)
    assert fit.status is jnmf.Status.DIVERGED and fit.steps < 200
    assert distance(fit.W @ fit.H, W @ H) < 1e-5


def test_a_solver_transforms_as_nnls_does(x64):
    H = start()[1]
    expected = np.array([nnls(H.T, x)[0] for x in X])
    assert distance(jnmf.transform(X.astype(float), H, solver=AdaptiveGradient(), tol=1e-6), expected) < 1e-4


def test_a_loss_gives_the_fit_of_the_built_in_one_that_it_copies():
    own, built_in = (jnmf.factorize(X, RANK, loss) for loss in (Huber(20), jnmf.huber(0.2)))
    assert own.converged and own.value == close(built_in.value, rel=2e-3)
    assert Huber(20)(X, own.W, own.H) == close(jnmf.huber(0.2)(X, own.W, own.H), rel=1e-6)
    assert distance(jnmf.transform(X, own.H, Huber(20)), own.W) < 1e-4


def fit_of(width, strength, data=X, **options):
    objective = PseudoHuber(width) + strength * Roughness(2, on="H")
    return jnmf.factorize(data, RANK, objective, solver=AdaptiveGradient(), **options)


def test_gradients_by_their_fields_match_central_differences(x64):
    def head(numbers):
        return jnp.sin(fit_of(*numbers, X.astype(float), tol=1e-6, adjoint=jnmf.Implicit(tol=1e-6)).W).sum()

    at, steps = np.array([0.3, 0.5]), 1e-3 * np.eye(2)
    expected = [(head(at + step) - head(at - step)) / 2e-3 for step in steps]
    np.testing.assert_allclose(jax.grad(head)(at), expected, rtol=1e-2)


def test_their_fields_are_swept_and_known_to_a_checkpoint(tmp_path, compilations):
    def sweep(widths, lag=2, **options):
        def make(width):
            return PseudoHuber(width) + Roughness(lag, strength=0.5, on="H")

        return jnmf.sweep(X, RANK, make, {"width": widths}, solver=AdaptiveGradient(), **options)

    first = sweep([0.1, 0.3], checkpoint=tmp_path)
    assert first.fits[1].value == close(fit_of(0.3, 0.5).value, rel=1e-3)
    compilations.clear()
    assert sweep([0.2, 0.4]).fits[0].value != first.fits[0].value and not compilations
    with pytest.raises(jnmf.CheckpointError, match="different sweep"):
        sweep([0.1, 0.3], lag=3, checkpoint=tmp_path)


def test_they_are_saved_by_name_and_fields(tmp_path):
    weights = np.random.default_rng(0).random(X.shape)
    for loss in (PseudoHuber(0.3, weights=weights), Huber(20)):
        objective = loss + Roughness(2, strength=0.5, on="H") + Roughness(strength=0.1, on="W")
        fit = jnmf.factorize(X, RANK, tol=0, max_steps=3)
        jnmf.save(tmp_path / "model.jnmf", fit, objective)
        classes = {kind.__name__: kind for kind in (PseudoHuber, Huber, Roughness)}
        loaded = jnmf.load(tmp_path / "model.jnmf", classes).objective
        assert loaded(X, fit.W, fit.H) == close(objective(X, fit.W, fit.H), rel=1e-6)
        assert [type(term) for term in loaded.terms] == [type(term) for term in objective.terms]
    bare = jnmf.load(tmp_path / "model.jnmf")
    np.testing.assert_array_equal(bare.H, fit.H)
    with pytest.raises(ValueError, match=r"needs your function or class.*'Huber'"):
        bare.transform(X)
    with pytest.raises(ValueError, match="a class with the fields 'delta'"):
        jnmf.load(tmp_path / "model.jnmf", {"Huber": PseudoHuber})


def test_the_estimator_a_model_and_a_layer_take_them():
    estimator = jnmf.NMF(RANK, objective=Huber(20))
    assert distance(estimator.fit_transform(X), estimator.transform(X)) < 1e-4
    model = jnmf.Model.from_data(X, RANK, Huber(20))
    assert distance(model.transform(X), model.W) < 1e-4
    assert distance(jnmf.nn.NMFLayer.from_fit(model.fit, Huber(20))(X[4]), model.fit.W[4]) < 1e-3


def test_mistakes_are_named():
    class Turned(jnmf.Solver):
        def update(self, subproblem, F, memory):
            return F.T, memory

    with pytest.raises(ValueError, match=r"update must return \(F, memory\), with F of shape \(3, 30\)"):
        jnmf.factorize(X, RANK, solver=Turned())
    with pytest.raises(ValueError, match='on must be "W"'):
        Roughness(on="V")
    with pytest.raises(ValueError, match="non-negative"):
        Roughness(strength=-1, on="H")
    with pytest.raises(TypeError, match="entry"):
        jnmf.Loss()


SCALE = 1.0


class Scaled(jnmf.Loss):
    def entry(self, x, y):
        return SCALE * (x - y) ** 2


def test_a_changed_global_is_seen_by_a_call_and_by_a_checkpoint(tmp_path, monkeypatch):
    before = Scaled()(X, *start())
    jnmf.sweep(X, RANK, Scaled(), checkpoint=tmp_path, tol=0, max_steps=1)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert Scaled()(X, *start()) == close(3 * before, rel=1e-5)
    with pytest.raises(jnmf.CheckpointError, match="different sweep"):
        jnmf.sweep(X, RANK, Scaled(), checkpoint=tmp_path, tol=0, max_steps=1)


def test_a_checkpoint_sees_an_edited_solver(tmp_path, monkeypatch):
    jnmf.sweep(X, RANK, solver=Idle(), checkpoint=tmp_path, tol=0, max_steps=1)
    monkeypatch.setattr(Idle, "update", lambda self, subproblem, F, memory: (2 * F, memory))
    with pytest.raises(jnmf.CheckpointError, match="different sweep"):
        jnmf.sweep(X, RANK, solver=Idle(), checkpoint=tmp_path, tol=0, max_steps=1)


def test_given_derivatives_are_used_and_new_fields_do_not_compile(compilations):
    class Opaque(jnmf.Loss):
        scale: float

        def entry(self, x, y):
            return jax.lax.stop_gradient(self.scale * (x - y) ** 2 / 2)

        def derivative(self, x, y):
            return self.scale * (y - x)

    best = jnmf.factorize(X, RANK).value
    assert jnmf.factorize(X, RANK, Opaque(1.0)).value == close(best, rel=2e-3)
    compilations.clear()
    assert jnmf.factorize(X, RANK, Opaque(2.0)).value == close(2 * best, rel=2e-3) and not compilations


@pytest.mark.parametrize("name", ["floor", "degree", "squared", "size", "name"])
def test_a_field_cannot_hide_what_jnmf_uses(name):
    with pytest.raises(TypeError, match=f"defines '{name}', which jnmf uses itself"):
        type(jnmf.Loss)("Own", (jnmf.Loss,), {"__annotations__": {name: float}, "__module__": __name__})


def test_memory_keeps_its_shape_and_is_made_anew_for_other_settings():
    class Remembering(jnmf.Solver):
        length: int
        first: bool = True

        def init(self, subproblem, F):
            return jnp.zeros(self.length) if self.first else None

        def update(self, subproblem, F, memory):
            return F, jnp.ones(self.length)

    fit = jnmf.factorize(X, RANK, solver=Remembering(2), tol=0, max_steps=1)
    assert jnmf.factorize(X, RANK, solver=Remembering(4), init=fit, tol=0, max_steps=1).steps == 2
    with pytest.raises(ValueError, match="Let init return one like that"):
        jnmf.factorize(X, RANK, solver=Remembering(2, first=False))
