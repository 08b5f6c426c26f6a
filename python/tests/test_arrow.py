"""pyarrow and DuckDB, and each of Arrow's capsules."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pinframe


def every_type():
    text = ["a", None, "longer than twelve bytes", "", "ü"]
    numbers = [1, None, 3, 4, 5]
    lists = [[1], None, [], [2, None], [3]]
    columns = {
        "null": pa.nulls(5),
        "bool": pa.array([True, None, False, True, True]),
        "half": pa.array(np.arange(5, dtype="f2")),
        "decimal": pa.array(map(decimal.Decimal, "12345"), pa.decimal128(5, 2)),
        "fixed": pa.array([b"ab", None, b"cd", b"ef", b"gh"], pa.binary(2)),
        "pairs": pa.array([[1, 2], None, [3, None], [4, 5], [6, 7]], pa.list_(pa.int8(), 2)),
        "struct": pa.array([{"a": 1, "b": "x"}, None, {"a": None, "b": "y"}, {}, {"a": 2}]),
        "map": pa.array([{"k": 1}, None, {}, {"a": 2, "b": 3}, {}], pa.map_(pa.utf8(), pa.int8())),
        "dictionary": pa.array(text).dictionary_encode(),
        "runs": pa.RunEndEncodedArray.from_arrays([2, 5], ["x", None]),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((5, 2, 3))),
        "union": pa.UnionArray.from_sparse(
            pa.array([0, 1, 0, 1, 1], pa.int8()), [pa.array(numbers), pa.array(text)]
        ),
    }
    for values, kinds in [
        (numbers, [pa.uint8(), pa.int64(), pa.float32(), pa.date32(), pa.duration("s")]),
        (numbers, [pa.timestamp("ns", "Asia/Tokyo"), pa.time64("us")]),
        (text, [pa.utf8(), pa.large_utf8(), pa.string_view(), pa.binary()]),
        (lists, [pa.list_(pa.int8()), pa.large_list(pa.int8()), pa.list_view(pa.int8())]),
    ]:
        columns |= {str(kind): pa.array(values, kind) for kind in kinds}
    return pa.table(columns, metadata={"kept": "yes"})


@pytest.mark.parametrize("rows", [slice(0, 5), slice(1, 4), slice(2, 2)])
@pytest.mark.parametrize("pinned", [True, False])
def test_every_type_comes_back(rows, pinned):
    source = every_type()[rows]
    back = pinframe.upload(source).to_arrow(pinned=pinned)
    back.validate(full=True)
    assert back.equals(source, check_metadata=True)


@pytest.mark.parametrize("name", every_type().column_names)
def test_an_array_is_a_column_even_if_it_is_a_struct(name):
    chunks = every_type()[name]
    for source in (chunks, chunks.chunk(0)):
        column = pinframe.upload(source)
        assert isinstance(column, pinframe.Column)
        assert column.to_arrow().equals(chunks)


def test_a_large_table_comes_back_column_by_column():
    source = every_type().append_column("wide", pa.array([bytes(1 << 20)] * 5))
    table = pinframe.upload(source)
    assert table.to_arrow().equals(source, check_metadata=True)
    pieces = pa.table(pinframe.upload(source, device=pinframe.Device(host_budget=256 << 20)))
    assert (pieces[0].num_chunks > 1, pieces.to_pylist()) == (True, source.to_pylist())


def test_floats_keep_their_bits():
    bits = np.array([0x7FF8_0000_0000_0ABC, 0xFFF0_0000_0000_0001, 1 << 63], np.uint64)
    back = pinframe.upload(pa.array(bits.view("f8"))).to_arrow()
    assert back.to_numpy().view(np.uint64).tolist() == bits.tolist()


def test_real_flights_come_back(root):
    flights = pq.read_table(root / "datasets/flights.parquet")
    assert pinframe.upload(flights).to_arrow().equals(flights)


def test_chunks_merge_unless_asked_not_to(only):
    source = pa.concat_tables([every_type()[:2], every_type()[:0], every_type()[2:]])
    rows = every_type().to_pylist()  # pyarrow 18 misreads a slice of a sparse union.
    merged, apart = pinframe.upload(source), pinframe.upload(source, merge=False)
    assert merged.num_chunks == 1 < apart.num_chunks
    assert merged.num_rows == apart.num_rows == source.num_rows
    assert pinframe.upload(apart).num_chunks == 1 < pinframe.upload(apart, merge=False).num_chunks
    for table in (merged, apart, apart.contiguous(), pinframe.upload(apart)):
        assert table.to_arrow().to_pylist() == rows
    assert pa.record_batch(only("__arrow_c_array__", apart)).to_pylist() == rows


def test_chunks_that_cannot_merge_stay_apart():
    def chunk(first):
        values = pa.array(map(str, range(first, first + 100)))
        return pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), values)

    source = pa.chunked_array([chunk(0), chunk(100)])
    column = pinframe.upload(source)
    assert column.num_chunks == pinframe.upload(column).num_chunks == 2
    assert column.to_arrow().equals(source)


def test_rows_without_columns_and_a_reader_without_batches():
    assert pinframe.upload(every_type().to_batches()[0].select([])).shape == (5, 0)
    schema = pa.schema({"x": pa.int8(), "y": pa.utf8()})
    table = pinframe.upload(pa.RecordBatchReader.from_batches(schema, []))
    assert table.to_arrow().equals(schema.empty_table())


def test_a_readers_failure_is_passed_on():
    def batches():
        yield pa.record_batch({"x": [1]})
        raise OSError("the disk caught fire")

    reader = pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches())
    with pytest.raises(pinframe.InputError, match="the disk caught fire"):
        pinframe.upload(reader)


def test_null_rows_of_what_claims_to_be_a_table_are_not_lost(only):
    with pytest.raises(pinframe.InputError, match="null rows"):
        pinframe.upload(only("__arrow_c_array__", pa.array([{"a": 1}, None])))


def test_duckdb_gives_and_takes_tables():
    duckdb = pytest.importorskip("duckdb")
    resident = pinframe.upload(duckdb.sql("select i, i::text as s from range(300000) t(i)"))
    assert (resident.shape, resident.num_chunks) == ((300_000, 2), 1)
    assert duckdb.sql("select sum(i), max(s) from resident").fetchall() == [(44999850000, "99999")]


@pytest.mark.parametrize(
    "protocol",
    [
        "__arrow_c_array__",
        "__arrow_c_stream__",
        "__arrow_c_device_array__",
        "__arrow_c_device_stream__",
    ],
)
def test_each_protocol_carries_every_type_and_the_devices_copy_nothing(only, protocol, device):
    table = pinframe.upload(every_type())
    before = device.statistics().uploads.transfers
    again = pinframe.upload(only(protocol, table))
    assert (device.statistics().uploads.transfers == before) == ("device" in protocol)
    del table
    assert again.to_arrow().equals(every_type(), check_metadata=True)


def test_pyarrow_reads_the_host_protocols_and_the_schema():
    table = pinframe.upload(every_type())
    assert pa.schema(table).equals(every_type().schema, check_metadata=True)
    assert pa.field(table["tensor"]) == every_type().field("tensor")
    assert pa.table(table).equals(every_type())
    assert pa.RecordBatchReader.from_stream(table).read_all().equals(every_type())
    assert pa.chunked_array(table["struct"]).equals(every_type()["struct"])


def test_pyarrow_reads_the_host_devices_arrays_in_place(only):
    table = pinframe.upload(every_type(), device=pinframe.Device("host"))
    batch = pa.record_batch(only("__arrow_c_device_array__", table))
    assert table.device.statistics().downloads.transfers == 0
    del table
    assert batch.equals(every_type().to_batches()[0])


def test_requests_that_cannot_be_met_are_refused():
    table = pinframe.from_columns({"x": [1, 2]})
    two_columns = pa.schema({"a": pa.int8(), "b": pa.int8()})
    for protocol in ("array", "stream", "device_array", "device_stream"):
        with pytest.raises(pinframe.InputError, match="2 columns are requested"):
            getattr(table, f"__arrow_c_{protocol}__")(two_columns.__arrow_c_schema__())
    table.__arrow_c_device_array__(later=None)
    with pytest.raises(NotImplementedError, match="later"):
        table.__arrow_c_device_stream__(later=1)


def test_a_capsule_is_taken_once():
    capsules = pa.array([1]).__arrow_c_array__()
    source = type("Twice", (), {"__arrow_c_array__": lambda _: capsules})()
    assert len(pinframe.upload(source)) == 1
    with pytest.raises(pinframe.InputError):
        pinframe.upload(source)


def test_capsules_that_nobody_takes_release_their_memory(eventually):
    device = pinframe.Device()
    table = pinframe.upload(pa.table({"x": np.arange(1 << 20)}), device=device)
    before = device.statistics().host.used
    capsules = [
        table.__arrow_c_array__(),
        table.__arrow_c_stream__(),
        table.__arrow_c_device_array__(),
        table.__arrow_c_device_stream__(),
        table["x"].__dlpack__(),
        table["x"].__dlpack__(max_version=(1, 0)),
    ]
    del table
    assert device.statistics().device.used >= 8 << 20
    del capsules
    eventually(lambda: device.statistics().device.used == 0)
    eventually(lambda: device.statistics().host.used <= before)


def test_lists_and_other_arrays_are_columns():
    day = datetime.date(2013, 1, 1)
    for values in ([1, 2], [1.5], [True], ["a", None], [1, None], [day], [], (3,), range(3)):
        assert pinframe.upload(values).to_arrow().to_pylist() == list(values)
    assert pinframe.upload(np.array(["a", "bc"])).to_arrow().to_pylist() == ["a", "bc"]
    assert pinframe.upload(np.array([day], "M8[D]")).to_arrow().to_pylist() == [day]
    assert pinframe.upload(np.ma.array([1, 2], mask=[0, 1])).to_arrow().to_pylist() == [1, None]


@pytest.mark.parametrize("data", [None, 3, "text", {"x": [1]}, [1, "a"], np.ones(2, "c8")])
def test_what_is_no_data_is_a_type_error(data):
    with pytest.raises(pinframe.WrongTypeError):
        pinframe.upload(data)


@pytest.mark.parametrize(
    "call",
    [
        lambda: pinframe.upload(pa.table({"a\0b": [1]})),
        lambda: pinframe.upload(pa.record_batch({"a\0b": [1]})),
        lambda: pinframe.upload(pa.array([{"a\0b": 1}])),
        lambda: pinframe.load(pa.table({"a\0b": [1]}).to_reader()),
        lambda: pinframe.from_columns({"a\0b": [1]}),
        lambda: pinframe.from_columns({"x": [1]}).with_column("a\0b", [1]),
        lambda: pinframe.from_columns({"x": [1]}).rename({"x": "a\0b"}),
    ],
)
def test_a_name_is_not_cut_at_a_nul(call):
    with pytest.raises(pinframe.InputError, match="NUL"):
        call()


def test_pandas_metadata_comes_back_as_it_went():
    pandas = pytest.importorskip("pandas")
    for index in (range(5, 7), pandas.Index(["a", "b"], name="key")):
        source = pa.table(pandas.DataFrame({"x": [1, 2]}, index))
        assert pinframe.upload(source).to_arrow().equals(source, check_metadata=True)
