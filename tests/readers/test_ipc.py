"""Compare IPC input and `--output` with pyarrow, pandas, Polars and DuckDB."""

import datetime
import decimal
import os
import subprocess
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

COMMAND = os.environ.get("PINFRAME_BIN", Path(__file__).parents[2] / "target/debug/pinframe")
WORDS = ["a", None, "a word that is too long for a view", "a"]
BYTES = [None if word is None else word.encode() for word in WORDS]
COUNTS = [1, None, 0, 100]
LISTS = [[1, None], None, [], [2]]
PRICES = [decimal.Decimal("1.25"), None, decimal.Decimal("-7"), decimal.Decimal(0)]
LABEL = pa.dictionary(pa.int8(), pa.string())
NUMBERS = [*(f"{u}int{bits}" for u in ["", "u"] for bits in [8, 16, 32, 64]), "f2", "f4", "f8"]

FOR_PARQUET = {
    **{name: pa.array(COUNTS).cast(name) for name in NUMBERS},
    **{f"time_{unit}": pa.array(COUNTS, pa.timestamp(unit)) for unit in ["s", "ms", "us"]},
    "time_ns": pa.array([1000, None, 0, -5000], pa.timestamp("ns")),
    "zoned": pa.array(COUNTS, pa.timestamp("s", "Asia/Tokyo")),
    "clock_s": pa.array(COUNTS, pa.time32("s")),
    "clock_us": pa.array(COUNTS, pa.time64("us")),
    "date": pa.array(COUNTS, pa.date32()),
    "null": pa.nulls(4),
    "bool": pa.array([True, None, False, True]),
    **{name: pa.array(WORDS, name) for name in ["string", "large_string", "string_view"]},
    **{name: pa.array(BYTES, name) for name in ["binary", "large_binary", "binary_view"]},
    "fixed_binary": pa.array([b"ab", None, b"cd", b"ef"], pa.binary(2)),
    "decimal32": pa.array(PRICES, pa.decimal32(7, 2)),
    "decimal64": pa.array(PRICES, pa.decimal64(15, 2)),
    "decimal128": pa.array(PRICES, pa.decimal128(38, 2)),
    "decimal256": pa.array(PRICES, pa.decimal256(30, 2)),
    "list": pa.array(LISTS),
    "large_list": pa.array(LISTS, pa.large_list(pa.int8())),
    "list_view": pa.array(LISTS, pa.list_view(pa.int8())),
    "list_of_times": pa.array(LISTS, pa.list_(pa.timestamp("s"))),
    "fixed_list": pa.array([[1, 2], None, [3, None], [5, 6]], pa.list_(pa.int8(), 2)),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(16.0).reshape(4, 2, 2)),
    "struct": pa.array([{"a": 1, "b": "x"}, None, {"a": None, "b": "y"}, {"a": 2, "b": None}]),
    "labels": pa.array(WORDS, LABEL),
    "list_of_labels": pa.array([["a", None], None, ["b"], []], pa.list_(LABEL)),
    "coded_numbers": pa.array(COUNTS).dictionary_encode(),
    "null_label": pa.array(WORDS).dictionary_encode("encode"),
    "runs": pc.run_end_encode(pa.array([1, 1, None, 2])),
}
DURATIONS = {
    "duration": pa.array(COUNTS, pa.duration("us")),
    "nested_duration": pa.array(LISTS, pa.list_(pa.duration("s"))),
}
NOT_FOR_PARQUET = {
    "interval": pa.array([(1, 2, 3), None, (0, 0, 1), (4, 5, 6)], pa.month_day_nano_interval()),
    "date64": pa.array([0, None, 86_400_000, 0], pa.date64()),
    "long_decimal": pa.array(PRICES, pa.decimal256(60, 2)),
    "hundreds": pa.array([decimal.Decimal(100)] * 4, pa.decimal128(5, -2)),
    "ordered": pa.DictionaryArray.from_arrays([1, 0, None, 1], ["low", "high"], ordered=True),
    "no_members": pa.array([{}, None, {}, {}], pa.struct([])),
    "union": pa.UnionArray.from_sparse(
        pa.array([0, 1, 1, 0], "int8"), [pa.array(COUNTS), pa.array(WORDS, LABEL)]
    ),
}
MAPS = pa.array([[("k", 1)], None, [], [("a", None), ("b", 2)]], pa.map_(pa.string(), pa.int8()))


def needs_null_fixed_size_lists():
    pytest.importorskip("pyarrow", "27", "pyarrow 25 reads no null fixed-size list from Parquet")


def run(*arguments):
    return subprocess.run(
        [COMMAND, *arguments], capture_output=True, text=True, timeout=120, check=False
    )


def convert(source, output, *flags, command="load"):
    result = run(command, source, *flags, "--output", output)
    assert (result.returncode, result.stderr) == (0, "")
    return output


def write(path, batches, **options):
    new = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
    with new(path, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write(batch)
    return path


def read(path):
    reader = pa.ipc.open_stream if path.suffix == ".arrows" else pa.ipc.open_file
    table = reader(path.read_bytes()).read_all()
    table.validate(full=True)
    return table


@pytest.mark.parametrize("suffix", [".arrow", ".arrows"])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_every_type_of_pyarrow(tmp_path, suffix, compression):
    batch = pa.record_batch({**FOR_PARQUET, **DURATIONS, **NOT_FOR_PARQUET, "map": MAPS})
    source = write(tmp_path / f"in{suffix}", [batch, batch.slice(1)], compression=compression)
    expected = read(source)
    for command in ["load", "roundtrip"]:
        found = read(convert(source, tmp_path / f"out{suffix}", command=command))
        assert found.schema == expected.schema
        assert found.to_pydict() == expected.to_pydict()
    chosen = batch.schema.names[::-3]
    found = read(convert(source, tmp_path / "some.arrow", *(f"--column={it}" for it in chosen)))
    assert found.to_pydict() == expected.select(chosen).to_pydict()


def test_a_frame_of_pandas(tmp_path):
    frame = pd.DataFrame(
        {
            "text": WORDS,
            "count": pd.array(COUNTS, "Int16"),
            "flags": pd.Categorical([True, False, None, True]),
            "sizes": pd.Categorical([5, 1, 5, None], [1, 3, 5], ordered=True),
            "time": pd.date_range("2020-01-01", periods=4, tz="Asia/Tokyo"),
            "wait": pd.to_timedelta(COUNTS, "s"),
            "month": pd.period_range("2020-01", periods=4, freq="M"),
            "span": pd.interval_range(0, 4),
        },
        index=pd.Index([4, 2, 7, 1], name="id"),
    )
    frame.to_feather(source := tmp_path / "in.feather")
    found = pd.read_feather(convert(source, tmp_path / "out.feather"))
    pd.testing.assert_frame_equal(found, pd.read_feather(source))


def polars_frame():
    return pl.DataFrame(
        [
            pl.Series("text", WORDS),
            pl.Series("bytes", BYTES),
            pl.Series("kind", WORDS, pl.Categorical),
            pl.Series("enum", ["low", None, "high", "low"], pl.Enum(["low", "mid", "high"])),
            pl.Series("kinds", [["a"], None, ["b", "a"], []], pl.List(pl.Categorical)),
            pl.Series("half", COUNTS, pl.Float16),
            pl.Series("price", PRICES, pl.Decimal(10, 2)),
            pl.Series("time", COUNTS, pl.Datetime("us", "Asia/Tokyo")),
            pl.Series("clock", [datetime.time(1), None, datetime.time(2), datetime.time(3)]),
            pl.Series("array", [[1, 2], None, [3, None], [5, 6]], pl.Array(pl.Int8, 2)),
            pl.Series("struct", [{"a": "x"}, None, {"a": None}, {"a": "y"}]),
            pl.Series("null", [None] * 4),
        ]
    )


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
@pytest.mark.parametrize("level", [pl.CompatLevel.oldest(), pl.CompatLevel.newest()])
def test_a_frame_of_polars(tmp_path, compression, level):
    frame = pl.concat([polars_frame(), polars_frame().reverse()], rechunk=False)
    frame.write_ipc(file := tmp_path / "in.arrow", compression=compression, compat_level=level)
    stream = tmp_path / "in.arrows"
    frame.write_ipc_stream(stream, compression=compression, compat_level=level)
    for source in [file, stream]:
        assert_frame_equal(pl.read_ipc(convert(source, tmp_path / "out.arrow")), frame)
        assert_frame_equal(pl.read_ipc_stream(convert(source, tmp_path / "out.arrows")), frame)


@pytest.mark.parametrize("writer", [pl.DataFrame.write_ipc, pl.DataFrame.write_ipc_stream])
def test_the_wide_integers_of_polars(tmp_path, writer):
    signed, unsigned = [-(2**127), None, 7], [2**128 - 1, 0, None]
    frame = pl.DataFrame(
        [pl.Series("signed", signed, pl.Int128), pl.Series("unsigned", unsigned, pl.UInt128)]
    ).with_columns(nested=pl.concat_list(pl.struct("signed")), plain=pl.int_range(3))
    writer(frame, source := tmp_path / "in")
    table = read(convert(source, tmp_path / "out.arrow"))

    def integers(values, *, signed):
        return [it and int.from_bytes(it, "little", signed=signed) for it in values]

    assert integers(table["signed"].to_pylist(), signed=True) == signed
    assert integers(table["unsigned"].to_pylist(), signed=False) == unsigned
    assert integers([it[0]["signed"] for it in table["nested"].to_pylist()], signed=True) == signed
    assert table["plain"].to_pylist() == [0, 1, 2]
    fields = [table.field("signed"), table.field("unsigned")]
    fields.append(table.field("nested").type.value_type.field("signed"))
    names = [field.metadata[b"ARROW:extension:name"] for field in fields]
    assert names == [b"pinframe.int128", b"pinframe.uint128", b"pinframe.int128"]
    assert "128-bit integers" in run("load", source, "-o", tmp_path / "out.parquet").stderr


@pytest.mark.parametrize("suffix", [".arrow", ".arrows"])
@pytest.mark.parametrize("kind", ["string", "string_view", "int64"])
def test_dictionary_deltas(tmp_path, suffix, kind):
    values = pa.array(range(10**14, 10**14 + 50)).cast("string").cast(kind)
    batches = [
        pa.record_batch({"x": pa.DictionaryArray.from_arrays([n, None, n // 2], values[: n + 1])})
        for n in range(50)
    ]
    source = write(tmp_path / f"in{suffix}", batches, emit_dictionary_deltas=True)
    expected = pa.Table.from_batches(batches).to_pydict()["x"]
    assert read(convert(source, tmp_path / "out.arrow")).to_pydict()["x"] == expected
    some = convert(source, tmp_path / "out.arrow", "--rows", "70..80")
    assert read(some).to_pydict()["x"] == expected[70:80]


@pytest.mark.parametrize("command", [["load", "--budget", "2MB"], ["roundtrip"]])
def test_files_with_different_dictionaries_become_one(tmp_path, command):
    (folder := tmp_path / "in").mkdir()
    expected = []
    for part in range(4):
        words = [f"word {60 * part + row % 100}" for row in range(100_000)]
        labels = pa.array(words, LABEL)
        table = pa.table({"x": labels, "inner": pa.StructArray.from_arrays([labels], ["x"])})
        write(folder / f"{part}.arrow", table.to_batches())
        expected += words
    readers = {
        "out.arrow": (read, pl.read_ipc),
        "out.arrows": (read, pl.read_ipc_stream),
        "out.parquet": (pq.read_table, pl.read_parquet),
    }
    for name, (with_pyarrow, with_polars) in readers.items():
        output = convert(folder, tmp_path / name, *command[1:], command=command[0])
        own = read(convert(output, tmp_path / "again.arrows"))
        for table in [with_pyarrow(output), own, with_polars(output).to_arrow()]:
            assert table["x"].cast("string").to_pylist() == expected
            assert pc.struct_field(table["inner"], "x").cast("string").to_pylist() == expected


@pytest.mark.parametrize("name", FOR_PARQUET)
def test_every_reader_gets_the_same_values_from_parquet(tmp_path, name):
    if name == "fixed_list":
        needs_null_fixed_size_lists()
    batch = pa.record_batch({"x": FOR_PARQUET[name]})
    source = write(tmp_path / "in.arrows", [batch, batch.slice(1)])
    expected = read(source)["x"].to_pylist()
    output = convert(source, tmp_path / "out.PARQUET")
    assert pq.read_table(output)["x"].to_pylist() == expected
    assert pl.read_parquet(output)["x"].to_list() == expected
    assert duckdb.read_parquet(str(output)).to_arrow_table()["x"].to_pylist() == expected
    assert read(convert(output, tmp_path / "again.arrow"))["x"].to_pylist() == expected


def test_durations_in_parquet_are_as_pyarrow_writes_them(tmp_path):
    source = write(tmp_path / "in.arrow", [pa.record_batch(DURATIONS)])
    output = convert(source, tmp_path / "out.parquet")
    expected = read(source).to_pydict()
    assert pq.read_table(output).to_pydict() == expected
    assert read(convert(output, tmp_path / "again.arrow")).to_pydict() == expected
    assert pl.read_parquet(output)["duration"].to_list() == expected["duration"]


def test_many_columns_that_share_one_long_enum(tmp_path):
    kind = pl.Enum([f"category {number}" for number in range(2000)])
    frame = pl.DataFrame({f"c{at}": pl.Series(["category 7"], dtype=kind) for at in range(300)})
    frame.write_ipc(tmp_path / "in.arrow")
    assert_frame_equal(pl.read_ipc(convert(tmp_path / "in.arrow", tmp_path / "out.arrow")), frame)


@pytest.mark.parametrize("suffix", [".arrow", ".parquet"])
def test_a_folder_becomes_one_file(tmp_path, suffix):
    for month, (kind, fare) in enumerate([("cab", pa.array([7], "int8")), ("van", [8.5])], 1):
        (folder := tmp_path / f"trips/month={month}").mkdir(parents=True)
        pq.write_table(pa.table({"kind": pa.array([kind], LABEL), "fare": fare}), folder / "0")
    (tmp_path / "trips/_SUCCESS").touch()
    for source in ["trips", "trips/*/0"]:
        output = convert(tmp_path / source, tmp_path / f"all{suffix}")
        table = pq.read_table(output) if suffix == ".parquet" else read(output)
        assert table.to_pydict() == {"kind": ["cab", "van"], "fare": [7, 8.5], "month": [1, 2]}


def test_a_choice_of_columns_or_rows_leaves_a_frame_that_pandas_reads(tmp_path):
    frame = pd.DataFrame({"x": [5, 6, 7]}, pd.RangeIndex(100, 103, name="id"))
    (tmp_path / "in").mkdir()
    for name in "ab":
        frame.to_parquet(tmp_path / "in" / name)
    output = convert(tmp_path / "in", tmp_path / "out.parquet", "--column=x")
    assert pd.read_parquet(output).to_dict("list") == {"x": [5, 6, 7] * 2}
    assert pd.read_parquet(convert(tmp_path / "in/a", output, "--rows=1..")).equals(frame[1:])
    ids = pq.read_table(convert(tmp_path / "in/a", output, "--column=id"))
    assert ids.to_pydict() == {"id": [100, 101, 102]}


def test_maps_and_a_frame_of_polars_in_parquet(tmp_path):
    source = write(tmp_path / "in.arrow", [pa.record_batch({"x": MAPS})])
    output = convert(source, tmp_path / "out.pq", command="roundtrip")
    for table in [pq.read_table(output), duckdb.read_parquet(str(output)).to_arrow_table()]:
        assert table["x"].to_pylist() == MAPS.to_pylist()
    polars_frame().write_ipc(source)
    output = convert(source, tmp_path / "out.parq")
    assert_frame_equal(pl.read_parquet(output), polars_frame())
    needs_null_fixed_size_lists()
    assert pq.read_table(output).to_pydict() == polars_frame().to_dict(as_series=False)


def test_a_long_batch_of_runs_and_list_views_in_parquet(tmp_path):
    rows = np.arange(50_000)
    views = pa.ListViewArray.from_arrays(rows[::-1], np.ones_like(rows), rows)
    batch = pa.record_batch({"runs": pc.run_end_encode(pa.array(rows // 7)), "views": views})
    output = convert(write(tmp_path / "in.arrow", [batch]), tmp_path / "out.parquet")
    assert pq.read_table(output).to_pydict() == batch.to_pydict()


CHANGED_VALUES = {
    "far_time": pa.array([2**62] * 4, pa.timestamp("s")),
    "too_many_digits": pa.array([decimal.Decimal(2**40)] * 4).view(pa.decimal128(5)),
}


@pytest.mark.parametrize("name", [*NOT_FOR_PARQUET, *CHANGED_VALUES])
def test_what_parquet_would_change_is_refused_by_column(tmp_path, name):
    column = {**NOT_FOR_PARQUET, **CHANGED_VALUES}[name]
    source = write(tmp_path / "in.arrow", [pa.record_batch({"fine": COUNTS, name: column})])
    result = run("load", source, "--output", tmp_path / "out.parquet")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f'column "{name}"' in result.stderr
    assert list(tmp_path.iterdir()) == [source]
