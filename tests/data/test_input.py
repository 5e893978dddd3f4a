import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jnmf
from tests.helpers import RANK, SHAPE, distance, noisy, start

X = noisy()


def spoiled(value):
    bad = X.copy()
    bad[7, 4] = value
    return bad


@pytest.mark.parametrize(
    "storage", [np.asarray, scipy.sparse.coo_array, lambda X: jnmf.prepare(scipy.sparse.csr_array(X))]
)
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, r"X\[7, 4\] is negative.*allow_negative"),
        (np.nan, r"X\[7, 4\] is NaN.*observed"),
        (np.inf, r"X\[7, 4\] is infinite"),
    ],
)
def test_a_bad_entry_is_named_with_its_place_and_a_remedy(storage, value, message):
    with pytest.raises(ValueError, match=message):
        jnmf.factorize(storage(spoiled(value)), RANK)
    with pytest.raises(ValueError, match=message):
        jnmf.transform(storage(spoiled(value)), start()[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.zeros((0, 3))}, "empty"),
        ({"X": X[0]}, "2-D"),
        ({"X": X[None]}, "2-D"),
        ({"X": scipy.sparse.coo_array(X[0])}, "2-D"),
        ({"X": X + 0j}, "real numbers"),
        ({"X": [["a", "b"]]}, "real numbers"),
        ({"X": [[1, 2], [3]]}, "only numbers"),
        ({"X": pd.DataFrame({"name": ["a", "b"], "x": [1, 2]})}, "only numbers"),
        ({"X": pd.DataFrame({"x": pd.array([1, None], "Int64"), "y": [1.0, 2.0]})}, r"X\[1, 0\] is NaN"),
        ({"X": X * 1e25}, "Rescale"),
        ({"X": X * 1e-25}, "Rescale"),
        ({"X": X.astype(float) * 1e-60}, "Rescale"),
        ({"X": X.astype(float) * 1e60}, "infinite in float32"),
        *(({"rank": rank}, "rank must be an integer") for rank in (0, -1, 2.5, "3", True, None, [2])),
        ({"init": "svd"}, "init must be one of"),
        ({"init": start()[::-1]}, r"init's W must have shape \(30, 3\)"),
        ({"init": (start()[0], -start()[1])}, r"init's H\[0, 0\]"),
        ({"tol": -1}, "tol must be"),
        ({"max_steps": 1.5}, "max_steps must be"),
        ({"normalize": "W"}, "normalize must be"),
        ({"solver": "hals"}, "solver must be"),
        ({"adjoint": "implicit"}, "adjoint must be"),
        ({"objective": "kl"}, "objective must be"),
        ({"objective": jnmf.l1(1, "W")}, "no loss"),
        ({"objective": jnmf.kl(), "allow_negative": True}, "not defined for negative"),
        ({"init": "random", "key": 0.5}, "key must be"),
        ({"fixed": np.ones((4, 20))}, "fixed H must have shape"),
        ({"fixed": -np.ones((1, 20))}, "non-negative"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, compilations):
    with pytest.raises(ValueError, match=message):
        jnmf.factorize(**{"X": X, "rank": RANK} | arguments)
    assert not compilations


def test_concrete_data_is_checked_even_inside_jit():
    with pytest.raises(ValueError, match="negative"):
        jax.jit(lambda s: jnmf.factorize(spoiled(-1), RANK, jnmf.frobenius() + jnmf.l1(s, "W")))(1.0)


@pytest.mark.parametrize(
    ("huge", "rank"),
    [
        (np.broadcast_to(np.float32(1), (10**6, 10**6)), 2),
        (scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(10**11, 10**11)), 2),
        (X, 10**7),
    ],
)
def test_a_problem_past_memory_is_refused_with_its_size(huge, rank):
    with pytest.raises(MemoryError, match=r"needs about [\d,.]+ GiB"):
        jnmf.factorize(huge, rank)


@pytest.mark.parametrize(
    "convert",
    [
        lambda A: A.astype(np.uint8),
        lambda A: A.astype(np.float16),
        lambda A: A.astype(np.float64),
        lambda A: A.astype(">f4"),
        np.asfortranarray,
        lambda A: np.broadcast_to(A, A.shape),  # read-only
        lambda A: A.tolist(),
        pd.DataFrame,
        jax.numpy.asarray,
    ],
)
def test_any_array_gives_the_float32_result_and_is_left_alone(convert):
    counts = np.minimum(np.round(X * 150), 255)
    given = convert(counts.copy())
    fit = jnmf.factorize(given, RANK)
    assert fit.W.dtype == fit.H.dtype == fit.value.dtype == np.float32
    np.testing.assert_array_equal(fit.W, jnmf.factorize(counts, RANK).W)
    np.testing.assert_array_equal(np.asarray(given), counts)


def test_booleans_count_as_zeros_and_ones():
    np.testing.assert_array_equal(jnmf.factorize(X > 0, RANK).H, jnmf.factorize((X > 0) * 1.0, RANK).H)


def test_the_dtype_of_x_decides_in_x64_mode(x64):
    W, H = start()
    objective = jnmf.frobenius(np.ones(SHAPE)) + jnmf.l1(0.1, "W")
    assert jnmf.factorize(X, RANK, objective, init=(W, H)).H.dtype == np.float32
    assert jnmf.transform(X, H).dtype == np.float32
    assert jnmf.transform(X.astype(int), H.astype(np.float32)).dtype == np.float64


@pytest.mark.parametrize("loss", [jnmf.frobenius, jnmf.kl])
def test_every_scipy_format_gives_the_dense_result(loss):
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(0, 60, 150), rng.integers(0, 50, 150)
    values = rng.integers(0, 200, 150).astype(np.uint8) * (np.arange(150) % 10 > 0)
    # Each entry comes twice, and the sums overflow uint8.
    messy = scipy.sparse.coo_array(
        (np.tile(values, 2), (np.tile(rows, 2), np.tile(columns, 2))), shape=(60, 50)
    )
    dense = np.zeros((60, 50))
    np.add.at(dense, (rows, columns), 2.0 * values)
    order = np.argsort(messy.row, kind="stable")
    indptr = np.searchsorted(messy.row[order], np.arange(61))
    unsorted = scipy.sparse.csr_matrix(
        (messy.data[order], messy.col[order].astype(np.int64), indptr), shape=(60, 50)
    )
    indices = unsorted.indices.copy()
    clean = scipy.sparse.csr_array(dense)
    options = {"init": start((60, 50)), "tol": 0, "max_steps": 5}
    expected = jnmf.factorize(dense, RANK, loss(), **options)
    for A in (messy, unsorted, clean.tocsc(), clean.tolil(), clean.todok(), clean.tobsr((1, 1))):
        assert distance(jnmf.factorize(A, RANK, loss(), **options).W, expected.W) < 1e-4
    np.testing.assert_array_equal(unsorted.indices, indices)


def test_a_prepared_array_does_not_follow_later_changes():
    buffer = np.ones(64 * 64 + 16, np.float32)
    prepared = [
        jnmf.prepare(buffer[shift : shift + 64 * 64].reshape(64, 64)) for shift in range(16)
    ]  # every alignment
    buffer[:] = 2
    assert np.max(prepared) == 1
