"""SciPy's sparse matrices."""

import numpy as np
import pytest

import pinframe
from pinframe import SparseMatrix, col

sparse = pytest.importorskip("scipy.sparse")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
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


def features(rows=60, dtype="f4", index="i4", width=17):
    """Return a matrix whose first, last and some other rows are empty."""
    rng = np.random.default_rng(rows)
    dense = rng.integers(1, 9, (rows, width)) * (rng.random((rows, width)) < 0.2)
    dense[:2] = dense[-2:] = dense[::7] = 0
    matrix = sparse.csr_array(dense.astype(dtype))
    matrix.indptr, matrix.indices = matrix.indptr.astype(index), matrix.indices.astype(index)
    return matrix


def assert_same(matrix, expected):
    """Compare the parts themselves, as CuPy and PyTorch get them through DLPack."""
    assert (matrix.format, matrix.shape, matrix.nnz) == ("csr", expected.shape, expected.nnz)
    assert matrix.indptr.dtype == matrix.indices.dtype
    for name in ("indptr", "indices", "data"):
        part = getattr(matrix, name)
        values = part.to_numpy() if matrix.device.is_gpu else np.from_dlpack(part)
        assert values.tolist() == getattr(expected, name).tolist(), name
    np.testing.assert_array_equal(matrix.to_scipy().toarray(), expected.toarray(), strict=True)


@pytest.fixture(params=[("f4", "i4"), ("f8", "i8"), ("i1", "i4"), ("?", "i4")], ids="-".join)
def source(request):
    return features(60, *request.param)


def test_rows_are_sliced(source):
    matrix = pinframe.upload(source)
    for bounds in [(None, None), (1, -1), (5, 31), (-9, 99), (0, 2), (8, 8), (9, 3), (70, None)]:
        rows = slice(*bounds)
        assert_same(matrix[rows], source[rows])
        assert_same(matrix[rows][3:-2][1:], source[rows][3:-2][1:])
        assert_same(SparseMatrix.from_column(matrix.to_column()[rows]), source[rows])
        assert_same(SparseMatrix.from_column(matrix.to_column()[rows])[1:], source[rows][1:])
    for wrong in (3, [1], (slice(None), 1), slice(None, None, 2)):
        with pytest.raises(pinframe.WrongTypeError, match="take"):
            matrix[wrong]
    with pytest.raises(pinframe.OutOfBoundsError):
        matrix.slice(1, 2**70)


def test_rows_are_taken(source):
    matrix, rows = pinframe.upload(source), [59, 3, 3, 0, 41, 8]
    chunked = pinframe.upload(pa.chunked_array([rows[:2], rows[2:]]), merge=False)
    masked = pa.array([None, *rows])[1:]
    for given in (rows, np.array(rows, "u1"), masked, pinframe.upload(rows), chunked):
        assert_same(matrix.take(given), source[rows])
    assert_same(matrix[3:].take(range(5, 50)).take([7, 1]), source[[15, 9]])
    assert_same(matrix.take([]), source[:0])
    for wrong, error in [
        ([60], pinframe.OutOfBoundsError),
        ([-1], pinframe.OutOfBoundsError),
        ([1, None], pinframe.InputError),
        ([None], pinframe.InputError),
        ([0.5], pinframe.WrongTypeError),
    ]:
        with pytest.raises(error):
            matrix.take(wrong)


def test_matrices_are_stacked(source):
    matrix = pinframe.upload(source)
    parts = [source[40:], source[:0], features(9, source.dtype, "i8"), source]
    assert_same(SparseMatrix.vstack(map(pinframe.upload, parts)), sparse.vstack(parts))
    assert_same(SparseMatrix.vstack([matrix[:9], matrix[9:9], matrix[9:]]), source)
    assert_same(SparseMatrix.vstack([matrix[:0]]), source[:0])
    for wrong, message in [
        ([], "no matrix"),
        ([matrix, pinframe.upload(features(width=3))], "does not stack"),
        ([matrix, pinframe.upload(features(dtype="u2"))], "UInt16 do not stack"),
        ([matrix, pinframe.upload(source, device=pinframe.Device("host"))], "another Device"),
    ]:
        with pytest.raises(pinframe.InputError, match=message):
            SparseMatrix.vstack(wrong)
    for wrong in (matrix, [matrix, source]):
        with pytest.raises(pinframe.WrongTypeError):
            SparseMatrix.vstack(wrong)


@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (3, 0), (3, 4)])
def test_a_matrix_without_values_keeps_its_shape(shape):
    source = sparse.csr_array(shape)
    matrix = pinframe.upload(source)
    assert_same(SparseMatrix.from_column(pinframe.from_columns({"x": matrix})["x"]), source)
    assert_same(matrix.take(range(shape[0]))[1:], source[1:])
    assert_same(SparseMatrix.vstack([matrix, matrix]), sparse.csr_array((2 * shape[0], shape[1])))


def test_the_rows_of_csc_are_refused_on_the_device_and_converted_before():
    source = features()
    matrix = pinframe.upload(source.tocsc())
    for call in (
        lambda: matrix[1:],
        lambda: matrix.take([0]),
        lambda: SparseMatrix.vstack([matrix, matrix]),
        lambda: pinframe.from_columns({"x": matrix}),
    ):
        with pytest.raises(pinframe.InputError, match="upload it as CSR"):
            call()
    assert_same(SparseMatrix.from_column(pinframe.from_columns({"x": source.tocsc()})["x"]), source)


@pytest.mark.parametrize("decoder", ["host", "device"])
def test_a_matrix_follows_the_rows_of_its_table(tmp_path, source, decoder):
    table = pinframe.from_columns({"id": range(60)}).with_column("x", pinframe.upload(source))
    order = np.random.default_rng(0).permutation(60)
    assert_same(SparseMatrix.from_column(table.take(order)["x"]), source[order])
    assert_same(SparseMatrix.from_column(table.filter(col("id") % 3 == 1)["x"]), source[1::3])
    assert_same(SparseMatrix.from_column(table.filter(col("id") < 0)["x"]), source[:0])

    path = tmp_path / "features.parquet"
    pq.write_table(table.to_arrow(), path, row_group_size=16)
    loaded = pinframe.load(path, filter=col("id") >= 21, decoder=decoder)
    assert_same(SparseMatrix.from_column(loaded["x"]), source[21:])
    batches = pinframe.load_batches(path, batch_bytes=200, decoder=decoder)
    assert_same(SparseMatrix.vstack(SparseMatrix.from_column(it["x"]) for it in batches), source)
    chunked = pinframe.upload(pq.read_table(path), merge=False)[5:]
    assert chunked.num_chunks > 1
    assert_same(SparseMatrix.from_column(chunked["x"]), source[5:])


def test_a_column_shares_the_memory_of_its_matrix():
    matrix = pinframe.upload(features())
    back = SparseMatrix.from_column(pinframe.from_columns({"x": matrix})["x"])
    parts = pinframe.from_columns({"old": matrix.data, "new": back.data})
    assert parts.retained_bytes == matrix.data.retained_bytes


def test_null_rows_are_refused_until_they_are_filled():
    source = features()
    column = pinframe.from_columns({"x": source}).take([3, None, 4])["x"]
    with pytest.raises(pinframe.InputError, match="null"):
        SparseMatrix.from_column(column)
    assert_same(SparseMatrix.from_column(column[2:]), source[[4]])
    assert_same(SparseMatrix.from_column(column.fill_null([])), source[[3, 0, 4]])


def test_any_column_of_entries_is_checked():
    def matrix_of(*entries, **choices):
        return SparseMatrix.from_column(pinframe.upload(pa.array([list(entries), []])), **choices)

    for entry in ({"index": 2, "value": 1}, {"value": 1, "index": 2}):
        assert matrix_of(entry, width=3).to_scipy().toarray().tolist() == [[0, 0, 1], [0, 0, 0]]
    good = {"index": 0, "value": 1.0}
    for index in (3, -1, 2**32, None):
        with pytest.raises(pinframe.InputError, match="no sparse matrix"):
            matrix_of(good, {"index": index, "value": 1.0}, width=3)
    for entry in (None, {"index": 1, "value": None}):
        with pytest.raises(pinframe.InputError, match="null"):
            matrix_of(good, entry, width=3)
    for choices in ({}, {"width": -1}):
        with pytest.raises(pinframe.InputError, match="width"):
            matrix_of(good, **choices)
    for entry in (1.0, {"index": 0.5, "value": 1}, {"index": 0, "value": "a"}):
        with pytest.raises(pinframe.WrongTypeError):
            matrix_of(entry, width=3)
    column = pinframe.upload(features()).to_column()
    assert SparseMatrix.from_column(column, width=99).shape == (60, 99)
    with pytest.raises(pinframe.InputError, match="not below 5"):
        SparseMatrix.from_column(column, width=5)
