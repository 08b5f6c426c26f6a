"""The device converts large tables for pandas and Polars, with the results that the host gives."""

import gc
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import pinframe
from pinframe import _native

ROWS = _native.MIN_CONVERTED_ROWS + 5


@contextmanager
def on_the_host():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "MIN_CONVERTED_ROWS", sys.maxsize)
        yield


def every_kind(rows=ROWS):
    random = np.random.default_rng(0)
    numbers, is_null = random.integers(0, 100, rows), random.random(rows) < 0.1
    floats = np.where(is_null, np.nan, numbers / 4)
    times = pd.Series(numbers.astype("M8[s]")).mask(is_null)
    words = pd.Series(numbers).astype(str).mask(is_null)
    return pd.DataFrame(
        {
            "int": numbers,
            "byte": numbers.astype("u1"),
            "float": floats,
            "single": floats.astype("f4"),
            "half": floats.astype("f2"),
            "full": numbers / 2,
            "bool": is_null,
            "naive": times.astype("M8[ns]"),
            "zoned": times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
            "gap": times - pd.Timestamp(0),
            "Int": pd.arrays.IntegerArray(numbers.astype("i2"), is_null),
            "Full": pd.array(numbers, "UInt64"),
            "Float": pd.arrays.FloatingArray(floats[::-1].copy(), is_null),
            "maybe": pd.arrays.BooleanArray(numbers < 50, is_null),
            "kind": words.astype("category"),
            "bins": pd.cut(floats, 3),
            "text": words,
            "arrow": pd.array(pa.array(numbers, mask=is_null), pd.ArrowDtype(pa.int64())),
            "month": pd.PeriodIndex.from_ordinals(numbers, freq="M"),
            "none": np.full(rows, None),
            "nearly": np.array([None] * (rows - 1) + [1.5], object),
        }
    )


def assert_uploads_as_on_the_host(data, **options):
    actual = pinframe.upload(data, **options)
    with on_the_host():
        expected = pinframe.upload(data, **options)
    assert actual.num_chunks == expected.num_chunks
    # Chunks may share a byte of a bitmap.
    assert actual.nbytes == pytest.approx(expected.nbytes, abs=16)
    actual, expected = actual.to_arrow(), expected.to_arrow()
    if isinstance(expected, pa.ChunkedArray):
        actual, expected = pa.table([actual], ["x"]), pa.table([expected], ["x"])
    assert actual.schema.equals(expected.schema, check_metadata=True)
    for left, right in zip(actual, expected, strict=True):
        left.validate(full=True)
        if pa.types.is_floating(left.type):
            # NaN differs from itself.
            bits = pa.binary(left.type.byte_width)
            left, right = (it.combine_chunks().view(bits) for it in (left, right))
        assert left.equals(right)


def assert_downloads_as_on_the_host(table):
    with on_the_host():
        expected = table.to_pandas()
    assert_frame_equal(table.to_pandas(), expected, check_exact=True)


def test_a_frame_goes_up_as_on_the_host():
    frame = every_kind()
    assert_uploads_as_on_the_host(frame)
    assert_uploads_as_on_the_host(frame.set_index(["zoned", "kind"]))
    assert_uploads_as_on_the_host(frame.set_axis([0, *frame.columns[1:]], axis=1)[3:])
    for name in frame.columns:
        assert_uploads_as_on_the_host(frame[name])


@pytest.mark.parametrize("step", [2, -1, 9])
def test_strided_columns_go_up_as_on_the_host(step):
    frame = every_kind(ROWS * abs(step)).drop(columns=["text", "nearly"])
    assert_uploads_as_on_the_host(frame[::step])


@pytest.mark.parametrize("merge", [True, False])
def test_a_frame_with_chunks_of_text_goes_up_as_on_the_host(merge):
    frame = every_kind(ROWS // 2 + 1)
    assert_uploads_as_on_the_host(pd.concat([frame, frame], ignore_index=True), merge=merge)


def test_pyarrow_converts_no_row_that_a_kernel_can(monkeypatch):
    from pinframe._pandas import dtypes, inbound

    frame = every_kind().drop(columns=["half", "bins", "arrow", "month", "nearly"])
    if frame["text"].dtype == object:
        # Before version 3, pandas keeps text as Python's objects, which no kernel can make.
        del frame["text"]
    matrix = pd.DataFrame(np.ones((ROWS, 3)), copy=False)
    rows = []

    def counting(function):
        return lambda data, *rest: rows.append(len(data)) or function(data, *rest)

    monkeypatch.setattr(inbound, "convert_columns", counting(inbound.convert_columns))
    monkeypatch.setattr("pinframe._pandas.outbound.to_arrays", counting(dtypes.to_arrays))
    monkeypatch.setattr("pinframe._pandas.device_outbound.to_arrays", counting(dtypes.to_arrays))
    for data in (frame, matrix):
        assert pinframe.upload(data).to_pandas().shape == data.shape
    assert set(rows) == {0}


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "u1", "bool", "M8[ns]"])
@pytest.mark.parametrize(
    "part", [np.s_[:, :], np.s_[2:, 1:], np.s_[:, ::-2], np.s_[:-1, 4:5], np.s_[::-1]], ids=str
)
def test_a_frame_over_a_row_major_matrix_goes_up_as_on_the_host(dtype, part):
    matrix = np.random.default_rng(0).integers(0, 9, (ROWS, 11)).astype(dtype)
    if matrix.dtype.kind in "fM":
        matrix[::7, 3] = None
    frame = pd.DataFrame(matrix[part], copy=False)
    assert np.shares_memory(frame.iloc[:, 0].to_numpy(), matrix)
    assert_uploads_as_on_the_host(frame)


def test_no_byte_past_a_matrix_is_sent():
    from pinframe._pandas.sent import _matrix_around

    assert _matrix_around(np.zeros(30)[::3]).row_bytes == 24
    assert _matrix_around(np.zeros(29)[::3]) is None
    assert _matrix_around(np.zeros(31)[3::3]) is None


def test_a_table_keeps_only_the_columns_of_a_matrix(eventually):
    device, matrix = pinframe.Device(), np.ones((ROWS, 8))
    table = pinframe.upload(pd.DataFrame(matrix, copy=False), device=device)
    assert table.nbytes == matrix.nbytes
    eventually(lambda: device.statistics().device.used < 1.1 * matrix.nbytes)


def test_a_table_comes_down_as_on_the_host():
    frame = every_kind()
    table = pinframe.upload(frame)
    assert_downloads_as_on_the_host(table)
    assert_downloads_as_on_the_host(table[3:])
    assert_downloads_as_on_the_host(table.take(np.arange(ROWS)[::-1]))
    assert_downloads_as_on_the_host(table.take(frame["naive"].dropna().index.repeat(2)))
    exact = frame.drop(columns=["Float", "nearly"])
    assert_frame_equal(table.drop(["Float", "nearly"]).to_pandas(), exact, check_exact=True)
    assert_series_equal(table["zoned"].to_pandas(), frame["zoned"])


@pytest.mark.parametrize("merge", [True, False])
def test_arrows_own_types_come_down_as_on_the_host(merge):
    source = pa.table(every_kind().drop(columns="bins")).replace_schema_metadata()
    source = source.append_column("short", source["text"].cast(pa.string()))
    source = source.append_column("coded", source["text"].dictionary_encode())
    table = pinframe.upload(pa.concat_tables([source[:1001], source[1001:]]), merge=merge)
    assert_downloads_as_on_the_host(table)
    assert_downloads_as_on_the_host(table[3:])


@pytest.mark.filterwarnings("ignore:The 'future.infer_string' option")
def test_text_follows_pandas_options():
    table = pinframe.upload(pa.table({"x": pa.repeat("a", ROWS)}))
    for option in [("future.infer_string", False), ("mode.string_storage", "python")]:
        table.to_pandas()
        with pd.option_context(*option):
            assert_downloads_as_on_the_host(table)


def test_every_cell_can_be_assigned_and_no_other_changes():
    frame = every_kind().drop(columns=["Float", "nearly"])
    table = pinframe.upload(frame)
    back = table[table.column_names * 2].to_pandas()
    expected = pd.concat([frame, frame], axis=1)
    row = int(frame["float"].notna().argmax())
    for position in range(frame.shape[1]):
        value = "x" if frame.columns[position] == "none" else frame.iloc[row, position]
        back.iloc[-1, position] = expected.iloc[-1, position] = value
        back.iloc[:, position].array[0] = expected.iloc[:, position].array[0] = value
    assert_frame_equal(back, expected, check_exact=True)
    assert_frame_equal(table.to_pandas(), frame, check_exact=True)


def test_a_column_of_none_counts_its_references():
    table = pinframe.upload(pa.table({"x": pa.nulls(5 * ROWS)}))
    table.to_pandas()
    gc.collect()
    before, other = sys.getrefcount(None), object()
    frame = table.to_pandas()
    assert frame["x"].tolist() == [None] * (5 * ROWS)
    frame.iloc[0, 0] = other
    del frame
    gc.collect()
    assert abs(sys.getrefcount(None) - before) < 1000
    assert sys.getrefcount(other) == 2


def test_the_host_converts_where_the_device_has_no_room():
    matrix = np.ones((ROWS, 32))
    matrix[::3] = np.nan
    frame = pd.DataFrame(matrix, copy=False)
    device = pinframe.Device(device_budget=matrix.nbytes * 5 // 4)
    assert_frame_equal(pinframe.upload(frame, device=device).to_pandas(), frame)


@pytest.mark.parametrize("place", ["column", "index"])
def test_a_refused_frame_holds_no_device_memory_while_its_error_lives(place, eventually):
    device = pinframe.Device()
    frame = pd.DataFrame({"good": np.arange(ROWS), "bad": object()})
    with pytest.raises(pinframe.Error) as refusal:
        pinframe.upload(frame.set_index("bad") if place == "index" else frame, device=device)
    # The thread of the upload may let go of its memory a moment after the upload has ended.
    eventually(lambda: device.statistics().device.used == 0)
    assert refusal.value.__traceback__ is not None


def test_a_conversion_that_has_no_room_does_not_wait_for_any():
    pl = pytest.importorskip("polars")
    # A call that waited would not return.
    device = pinframe.Device(threads=2, host_budget=110_000_000, memory_timeout=1e6)
    source = pa.table({"x": pa.array(["a"]).take(np.zeros(4_000_000, int))})
    held = pinframe.upload(pa.table({"x": np.zeros(5_000_000)}), device=device).to_arrow()
    assert pinframe.upload(source, device=device).to_polars().equals(pl.from_arrow(source))
    assert len(held) == 5_000_000


def text_table(rows):
    words = pa.array([None, "", "twelve bytes", "thirteen byte", "ü" * 40])
    text = words.take(np.random.default_rng(0).integers(0, 5, rows))
    short = words[:3].take(np.arange(rows) % 3)
    kinds = {"large": pa.large_string(), "bytes": pa.binary(), "more": pa.large_binary()}
    return pa.table({"text": text, "short": short} | {it: text.cast(kinds[it]) for it in kinds})


@pytest.mark.parametrize("merge", [True, False])
def test_polars_gets_views_from_the_device(merge, eventually):
    pl = pytest.importorskip("polars")
    source = text_table(3 * ROWS)
    table = pinframe.upload(pa.concat_tables([source[:1001], source[1001:]]), merge=merge)
    # A GPU that others share may leave a conversion to the host.
    made = []
    eventually(lambda: made.append(table._handle.for_polars()) or made[-1] is not None)
    assert made[-1].types() == ["Utf8View"] * 3 + ["BinaryView"] * 2
    for rows in (slice(None), slice(3, None), slice(997, 997 + ROWS)):
        assert table[rows].to_polars().equals(pl.from_arrow(source[rows]))
    assert table["text"].to_polars().equals(pl.from_arrow(source["text"]))


@pytest.mark.parametrize("budget", ["device_budget", "host_budget"])
def test_polars_makes_the_views_that_a_budget_has_no_room_for(budget):
    pl = pytest.importorskip("polars")
    source = pa.table({"x": pa.array(["a"]).take(np.zeros(4_000_000, int))})
    device = pinframe.Device(threads=2, **{budget: 60_000_000})
    assert pinframe.upload(source, device=device).to_polars().equals(pl.from_arrow(source))


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("chunks", ["alike", "different", "empty"])
def test_a_table_of_many_chunks_arrives_as_its_stream_does(chunks, merge, only):
    source = pa.table(every_kind(1000).drop(columns=["bins", "Float", "half"]).set_index("int"))
    batches = source.to_batches(7)
    source = pa.Table.from_batches([batches[0][:0]] * (chunks == "empty") + batches)
    if chunks == "different":
        source = source.set_column(1, source.field(1), source[1].combine_chunks())
    table = pinframe.upload(source, merge=merge)
    assert table.to_arrow().equals(
        pinframe.upload(only("__arrow_c_stream__", source)).to_arrow(), check_metadata=True
    )
    assert table.num_chunks == (1 if merge else len(source.to_batches()))
    assert table.to_pandas().index.name == "int"


def test_many_chunks_may_name_their_children_otherwise_than_the_schema():
    schema = pa.schema([("a", pa.int64()), ("b", pa.list_(pa.field("element", pa.int64())))])
    chunks = pa.concat_tables([pa.table({"a": [1], "b": [[1]]})] * 100)
    source = pa.table(chunks.columns, schema=schema)
    assert pinframe.upload(source).to_arrow().equals(source)


def test_a_table_of_many_chunks_is_released(eventually):
    gc.collect()
    before = pa.total_allocated_bytes()
    chunks = [pa.array(range(1000)) for _ in range(100)]
    table = pinframe.upload(pa.table({name: pa.chunked_array(chunks) for name in "ab"}))
    del chunks
    eventually(lambda: pa.total_allocated_bytes() <= before)
    assert table.shape == (100_000, 2)
