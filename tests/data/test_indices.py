import numpy as np
import pytest
import scipy.sparse

import jnmf
from jnmf.inputs.indices import SparseIndexError, check_indices

DENSE = np.arange(1.0, 25).reshape(6, 4)
FORMATS = ["csr", "csc", "coo", "bsr", "lil"]


def broken(layout, index):
    X = scipy.sparse.csr_array(DENSE).asformat(layout)
    (X.col if layout == "coo" else X.rows[0] if layout == "lil" else X.indices)[-1] = index
    return X


@pytest.mark.parametrize("layout", [*FORMATS, "dia", "dok"])
def test_a_valid_matrix_is_accepted(layout):
    X = jnmf.prepare(scipy.sparse.csr_array(DENSE).asformat(layout))
    np.testing.assert_array_equal(X.to_scipy().toarray(), DENSE)


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("index", [6, 10**9, -1])
def test_an_index_outside_the_shape_is_named(layout, index):
    with pytest.raises(SparseIndexError, match=f"X is not a valid sparse matrix.* index {index},"):
        jnmf.prepare(broken(layout, index))


@pytest.mark.parametrize(("place", "value"), [(0, 1), (2, 100), (2, -1), (-1, 25)])
def test_row_pointers_must_rise_within_the_entries(place, value):
    X = scipy.sparse.csr_array(DENSE)
    X.indptr[place] = value
    with pytest.raises(SparseIndexError, match="indptr"):
        check_indices(X, "X")


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(
    "call",
    [
        lambda X: jnmf.factorize(X, 2),
        lambda X: jnmf.factorize(DENSE, 2, jnmf.frobenius(X)),
        lambda X: jnmf.factorize_stream(X, 2),
        lambda X: jnmf.transform(X, DENSE[:2]),
        lambda X: jnmf.Model.from_data(X, 2),
        lambda X: jnmf.sweep(X, [2]),
        lambda X: jnmf.consensus(X, 2),
        lambda X: jnmf.select_rank(X, [1, 2]),
        lambda X: jnmf.shard(X),
        lambda X: jnmf.graph(X, 1.0, "W"),
        lambda X: jnmf.graphs.knn(X, 2),
        lambda X: jnmf.weights.sparse(X),
        lambda X: jnmf.weights.observed(X),
        lambda X: jnmf.weights.tfidf(X),
        lambda X: jnmf.weights.holdout(X),
        lambda X: jnmf.frobenius()(X, DENSE[:, :2], DENSE[:2]),
    ],
)
def test_every_entry_checks(call, layout):
    with pytest.raises(SparseIndexError, match=r"not a valid sparse matrix.* index 1000000000,"):
        call(broken(layout, 10**9))
