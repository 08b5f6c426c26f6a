"""Lists as tensors: equally long, padded, or as items and offsets."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import pinframe
from pinframe import TensorSpec

LIST_TYPES = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]


def chunked(rows, arrow_type, cuts):
    """Upload rows in chunks, as a slice that starts and ends within its outer chunks."""
    padded = [*rows[:1], *rows, *rows[:1]]
    ends = itertools.pairwise([0, *cuts, len(padded)])
    chunks = [pa.array(padded[start:end], arrow_type) for start, end in ends]
    column = pinframe.upload(pa.table({"x": pa.chunked_array(chunks)}), merge=False)["x"]
    return column[1:-1]


def ragged(count, longest=9):
    random = np.random.default_rng(count)
    rows = [random.integers(-99, 99, random.integers(longest)).tolist() for _ in range(count)]
    return [None if random.random() < 0.1 else row for row in rows]


@pytest.mark.parametrize("kind", [*LIST_TYPES, lambda item: pa.list_(item, 5)])
@pytest.mark.parametrize("cuts", [[], [3, 3, 700]])
def test_equally_long_lists_are_a_matrix(kind, cuts):
    expected = np.random.default_rng(0).random((1000, 5), "f4")
    column = chunked(expected.tolist(), kind(pa.float32()), cuts)
    for back in (column.to_numpy(), np.asarray(column)):
        assert_array_equal(back, expected, strict=True)
    # An older NumPy cannot ask for a tensor on the host.
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        assert_array_equal(np.from_dlpack(column, device="cpu"), expected, strict=True)
    assert_array_equal(column.tensor("float64").to_numpy(), expected.astype("f8"), strict=True)


def test_polars_lists_and_arrays_are_matrices():
    polars = pytest.importorskip("polars")
    rows = [[1.0, 2.0], [3.0, 4.0]]
    for dtype in (polars.List(polars.Float32), polars.Array(polars.Float32, 2)):
        assert pinframe.upload(polars.Series(rows, dtype=dtype)).to_numpy().tolist() == rows


def test_list_views_may_overlap_in_any_order():
    views = pa.ListViewArray.from_arrays([3, 0, 1], [2, 2, 2], pa.array(range(5)))
    column = pinframe.upload(views)
    assert column.to_numpy().tolist() == [[3, 4], [0, 1], [1, 2]]
    assert column.items().to_numpy().tolist() == [3, 4, 0, 1, 1, 2]
    assert column.offsets().to_numpy().tolist() == [0, 2, 4]


@pytest.mark.parametrize("outer", [pa.list_, lambda item: pa.list_(item, 3)])
@pytest.mark.parametrize("middle", [pa.list_view, lambda item: pa.list_(item, 2)])
@pytest.mark.parametrize("inner", [pa.large_list, lambda item: pa.list_(item, 4)])
def test_each_level_is_a_dimension_and_may_be_null(outer, middle, inner):
    expected = np.arange(50.0 * 24).reshape(50, 3, 2, 4)
    rows, kind = expected.tolist(), outer(middle(inner(pa.float64())))
    assert_array_equal(chunked(rows, kind, [20]).to_numpy(), expected, strict=True)
    rows[0] = rows[25][1] = rows[30][2][0] = rows[49][0][1][3] = None
    expected[0] = expected[25][1] = expected[30][2][0] = expected[49][0][1][3] = np.nan
    column = chunked(rows, kind, [20])
    assert_array_equal(column.to_numpy(), expected, strict=True)
    assert_array_equal(column.to_numpy("int16", fill=-1), np.nan_to_num(expected, nan=-1))
    for start, row in [(0, 0), (1, 24), (26, 4), (31, 18)]:
        with pytest.raises(pinframe.TensorError, match=f"row {row} of column .x. has a null"):
            column[start:].tensor("int16")
    assert_array_equal(column.items().to_numpy(), expected[1:].reshape(-1, 2, 4))
    assert_array_equal(column[1:].pad(4, value=7).to_numpy()[:, :3], expected[1:])
    assert (column.pad(4, value=7).to_numpy()[:, 3] == 7).all()


@pytest.mark.parametrize("kind", LIST_TYPES)
def test_the_first_list_of_another_length_is_named(kind):
    rows = [None, *[[1, 2]] * 70_000, None, [1], [1, 2, 3]]
    column = chunked(rows, kind(pa.int8()), [9])
    words = "row 70002 of column .x. has a list of length 1, .* have 2; `pad`"
    with pytest.raises(pinframe.TensorError, match=words):
        column.__dlpack__()
    with pytest.raises(pinframe.InputError, match=words):
        pinframe.from_columns({"x": column}).matrix("float32")


def test_errors_within_lists_count_the_tables_rows():
    rows = [[[1, 2]], [], None, [[3, 4], [5, 6], [7, 300]], [], [[8]]]
    column = chunked(rows, pa.list_(pa.list_(pa.int64())), [2])
    for make in (pinframe.Column.pad, pinframe.Column.items):
        with pytest.raises(pinframe.InputError, match=r"row 5 of .* length 1"):
            make(column)
        with pytest.raises(pinframe.InputError, match="Int8 cannot hold row 3 of"):
            make(column[:5], dtype="int8")
    assert column[:5].pad(2, dtype="int8").to_numpy()[3].tolist() == [[3, 4], [5, 6]]


@pytest.mark.parametrize("kind", LIST_TYPES)
@pytest.mark.parametrize("length", [None, 0, 1, 5, 300])
def test_pad_cuts_or_pads_each_list_at_its_end(kind, length):
    rows = ragged(700)
    width = 8 if length is None else length
    expected = np.array([([*(row or []), *[-7] * width])[:width] for row in rows], "i2")
    padded = chunked(rows, kind(pa.int16()), [1, 300]).pad(length, value=-7)
    assert_array_equal(padded.to_numpy(), expected, strict=True)


def test_padding_is_not_a_fill_and_is_not_scaled():
    column = pinframe.upload(pa.array([[1, None], None, [3]]))
    with pytest.raises(pinframe.InputError, match="row 0"):
        column.pad()
    assert column.pad(1).to_numpy().tolist() == [[1], [0], [3]]
    padded = column.pad(value=-1, fill=9, scale=2).to_numpy()
    assert padded.tolist() == [[2, 9], [-1, -1], [6, -1]]
    flags = pinframe.upload(pa.array([[False], []])).pad(2, value=True).to_numpy()
    assert_array_equal(flags, np.array([[False, True], [True, True]]), strict=True)
    fixed = pinframe.upload(pa.array([[1, 2], None], pa.list_(pa.int8(), 2)))
    assert fixed.pad(3).to_numpy().tolist() == [[1, 2, 0], [0, 0, 0]]


@pytest.mark.parametrize("kind", LIST_TYPES)
@pytest.mark.parametrize("cuts", [[], [1, 1, 2500]])
def test_lengths_items_and_offsets_describe_bags(kind, cuts):
    rows = ragged(5000)
    column = chunked(rows, kind(pa.int32()), cuts)
    lengths = np.array([len(row or []) for row in rows], "i8")
    ends = np.concatenate([[0], lengths.cumsum()])
    items = np.array([item for row in rows for item in row or []], "i4")
    assert_array_equal(column.lengths().to_numpy(), lengths, strict=True)
    assert_array_equal(column.items().to_numpy(), items, strict=True)
    assert_array_equal(column.offsets().to_numpy(), ends[:-1], strict=True)
    with_end = column.offsets(include_end=True, dtype="int32")
    assert_array_equal(with_end.to_numpy(), ends.astype("i4"), strict=True)
    with pytest.raises(pinframe.InputError, match=f"row {np.argmax(ends > 127)} of"):
        column.offsets(dtype="int8")


def test_what_lies_under_a_null_list_is_left_out():
    mask = pa.array([False, True, False])
    column = pinframe.upload(pa.ListArray.from_arrays([0, 1, 4, 5], [1, 2, 3, 4, 5], mask=mask))
    assert column.lengths().to_numpy().tolist() == [1, 0, 1]
    assert column.items().to_numpy().tolist() == [1, 5]
    assert column.to_numpy(fill=0).tolist() == [[1], [0], [5]]


def test_lists_of_text_have_lengths_but_no_items():
    column = pinframe.upload(pa.array([["a", "b"], []]))
    assert column.lengths().to_numpy().tolist() == [2, 0]
    with pytest.raises(pinframe.WrongTypeError):
        column.items()


@pytest.mark.parametrize("rows", [[], [[]], [None, None]])
def test_lists_without_items(rows):
    column = pinframe.upload(pa.array(rows, pa.list_(pa.float32())))
    count = len(rows)
    assert column.tensor().shape == column.pad().shape == (count, 0)
    assert_array_equal(column.pad(3, value=1).to_numpy(), np.ones((count, 3), "f4"), strict=True)
    assert column.items().shape == (0,)
    assert column.lengths().to_numpy().tolist() == [0] * count
    assert column.offsets(include_end=True).to_numpy().tolist() == [0] * (count + 1)


@pytest.mark.parametrize("order", ["C", "F"])
def test_lists_are_several_columns_of_a_matrix(order):
    expected = np.random.default_rng(1).integers(0, 2, (3000, 46)).astype("f4")
    table = pinframe.from_columns(
        {
            "a": expected[:, 0].astype("i1"),
            "b": expected[:, 1].astype("?"),
            "list": chunked(expected[:, 2:5].tolist(), pa.list_(pa.float64()), [1000]),
            "c": expected[:, 5].astype("u8"),
            "image": expected[:, 6:].reshape(-1, 4, 10),
        }
    )
    assert_array_equal(table.matrix("float32", order=order).to_numpy(), expected, strict=True)
    by_place, by_name = np.arange(46.0), np.array([1, 2, 3, 4, 5])
    scaled = table.matrix("float32", order=order, scale=by_place, shift=by_name).to_numpy()
    assert_array_equal(scaled, expected * by_place + by_name.repeat([1, 1, 3, 1, 40]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda table: table["n"].pad(), TypeError, "lists"),
        (lambda table: table["n"].offsets(), TypeError, "lists"),
        (lambda table: table["x"].pad(-1), ValueError, "length"),
        (lambda table: table["x"].pad(1 << 31), ValueError, "2\\^31"),
        (lambda table: table["x"].pad(value=0.5), ValueError, "0.5 cannot pad"),
        (lambda table: table["x"].pad(value=None), ValueError, "None"),
        (lambda table: table["x"].lengths(dtype="bool"), ValueError, "Booleans"),
        (lambda table: table["x"].tensor(copy=False), BufferError, "copy"),
        (lambda table: table.tensor(TensorSpec.items("y")), KeyError, "y"),
        (lambda table: table.tensor("x"), TypeError, "TensorSpec"),
    ],
)
def test_refusals(call, error, words):
    table = pinframe.from_columns({"n": [1], "x": pa.array([[1]])})
    with pytest.raises(error, match=words) as raised:
        call(table)
    assert isinstance(raised.value, pinframe.Error)
