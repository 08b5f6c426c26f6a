"""SciPy's sparse matrices."""

import numpy as np
import pytest

import pinframe

sparse = pytest.importorskip("scipy.sparse")
DENSE = np.array([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, 0, 4]])


@pytest.mark.parametrize(
    "kind", ["csr_array", "csc_array", "csr_matrix", "csc_matrix", "coo_array"]
)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "?"])
def test_a_matrix_comes_back(kind, dtype):
    matrix = pinframe.upload(getattr(sparse, kind)(DENSE.astype(dtype)))
    assert (matrix.shape, matrix.nnz) == ((3, 4), 4)
    back = matrix.to_scipy()
    assert back.format == matrix.format == ("csc" if "csc" in kind else "csr")
    assert (
        type(back).__name__
        == type(matrix.slice(1).to_scipy()).__name__
        == kind.replace("coo", "csr")
    )
    np.testing.assert_array_equal(back.toarray(), DENSE.astype(dtype), strict=True)


def test_wide_indices_no_values_and_a_slice():
    wide = sparse.csr_array(([1.0], [2**33], [0, 1]), shape=(1, 2**34))
    assert pinframe.upload(wide).to_scipy().indices.tolist() == [2**33]
    assert pinframe.upload(sparse.csr_array((2, 3))).to_scipy().toarray().tolist() == [[0] * 3] * 2
    rows = pinframe.upload(sparse.csr_array(DENSE)).slice(1, 2)
    np.testing.assert_array_equal(rows.to_scipy().toarray(), DENSE[1:])


def test_an_index_beyond_the_shape_is_refused():
    matrix = sparse.csr_array(DENSE)
    matrix.indices[0] = 4
    with pytest.raises(pinframe.Error):
        pinframe.upload(matrix)


def test_unused_space_is_left_behind():
    source = sparse.csr_array(DENSE)
    source.indices, source.data = np.append(source.indices, 0), np.append(source.data, 9)
    matrix = pinframe.upload(source)
    assert pinframe.upload(matrix) is matrix
    np.testing.assert_array_equal(matrix.slice(1).to_scipy().toarray(), DENSE[1:])
