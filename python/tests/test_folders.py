"""Datasets as people store them: folders that several libraries wrote, and other sources."""

import datetime
import gzip
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import pinframe

pytestmark = pytest.mark.filterwarnings("error")

ROWS = pa.table(
    {
        "n": [1, 2, 3, 4],
        "city": ["a b/c+é", None, "x=y", "x=y"],
        "zip": ["01234", "98765", "01234", "10001"],
        "year": [2020, 2020, 2021, -1],
    }
)


def loaded(source, **choices):
    """The table, which must be the same whole and in batches."""
    whole = pinframe.load(source, **choices).to_arrow()
    parts = [it.to_arrow() for it in pinframe.load_batches(source, batch_bytes=64, **choices)]
    assert all(part.schema.equals(whole.schema) for part in parts)
    assert [row for part in parts for row in part.to_pylist()] == whole.to_pylist()
    return whole


def write_frames(folder, *frames):
    for number, frame in enumerate(frames):
        frame.to_parquet(folder / f"{number}.parquet")


KEYS = ["city", "zip", "year"]


def duckdb():
    return pytest.importorskip("duckdb")


PARTITIONERS = {
    "pyarrow": lambda path: pq.write_to_dataset(ROWS, path, partition_cols=KEYS),
    "pandas": lambda path: (
        ROWS.to_pandas()
        .astype({"year": "Int16", "zip": "category"})
        .to_parquet(path, partition_cols=KEYS)
    ),
    "polars": lambda path: pl.from_arrow(ROWS).write_parquet(path, partition_by=KEYS),
    "duckdb": lambda path: duckdb().from_arrow(ROWS).write_parquet(str(path), partition_by=KEYS),
}


@pytest.mark.parametrize("writer", PARTITIONERS)
def test_partitions_come_back_as_they_were_written(tmp_path, writer):
    PARTITIONERS[writer](tmp_path / "t")
    for source in (tmp_path / "t", f"{tmp_path}/t/**/*.parquet", list(tmp_path.rglob("*.parquet"))):
        assert sorted(loaded(source).to_pylist(), key=lambda it: it["n"]) == ROWS.to_pylist()
    frame = pinframe.load(tmp_path / "t").to_pandas().sort_values("n", ignore_index=True)
    assert_frame_equal(frame, ROWS.to_pandas(), check_dtype=writer != "pandas")
    own = ROWS.column_names if writer == "polars" else ["n"]
    assert loaded(tmp_path / "t", partitions=False).column_names == own


def test_months_from_four_writers_are_one_table(tmp_path):
    noon = datetime.datetime(2024, 1, 1, 12)
    row = {"id": 1, "fare": 2, "kind": "cab", "at": noon, "stops": [{"x": 1}], "note": None}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "1.parquet")
    frame = pd.DataFrame([row | {"fare": 2.5, "note": np.nan}])
    frame.astype({"id": "int8", "kind": "category", "at": "M8[ns]"}).to_parquet(
        tmp_path / "2.parquet"
    )
    pl.DataFrame([row | {"note": "late"}]).select(reversed(row)).write_ipc(tmp_path / "3.arrow")
    query = (
        "select 1::int id, 'cab' kind, timestamp_ms '2024-01-01 12:00' as \"at\", [{x: 1}] stops"
    )
    duckdb().sql(query + ", null note").write_parquet(str(tmp_path / "4.parquet"))
    expected = [row, row | {"fare": 2.5}, row | {"note": "late"}, row | {"fare": None}]
    assert loaded(tmp_path).to_pylist() == expected
    assert pinframe.load(tmp_path).to_polars().to_dicts() == expected
    assert pinframe.load(tmp_path).to_pandas()["at"].tolist() == [noon] * 4


def test_polars_maps_join_those_of_other_writers(tmp_path):
    maps = pa.table({"m": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int32()))})
    pq.write_table(maps, tmp_path / "1.parquet")
    pl.DataFrame({"m": [[{"key": "b", "value": 2}]]}).write_parquet(tmp_path / "2.parquet")
    expected = [[{"key": "a", "value": 1}], None, [{"key": "b", "value": 2}]]
    assert loaded(tmp_path)["m"].to_pylist() == expected


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc"])
@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (["low", "high", "top"], pl.Enum(["low", "high", "top"])),
        (["top", "low", "high"], pl.Enum(["top", "low", "high"])),
        (["top", *map(str, range(300)), "low", "high"], None),
        (["high", "top", "low"], pl.Categorical),
    ],
)
def test_an_enum_that_gains_a_category_keeps_every_value(tmp_path, write, later, expected):
    files = [(["high", None, "low"], ["low", "high"]), (["top", "low"], later)]
    for number, (values, categories) in enumerate(files):
        frame = pl.DataFrame({"e": pl.Series(values, dtype=pl.Enum(categories))})
        getattr(frame.with_columns(inner=pl.concat_list("e")), write)(tmp_path / str(number))
    batches = [it.to_polars() for it in pinframe.load_batches(tmp_path, batch_bytes=1)]
    for frame in (pinframe.load(tmp_path).to_polars(), pl.concat(batches)):
        assert frame["e"].to_list() == ["high", None, "low", "top", "low"]
        assert frame["inner"].list.first().to_list() == frame["e"].to_list()
        assert frame["e"].dtype == (expected or pl.Enum(later))


def test_pandas_dtypes_follow_the_common_types(tmp_path):
    first = pd.DataFrame({"a": [1], "b": [2**60 + 1], "c": [1], "d": ["x"], "e": ["p"]})
    second = pd.DataFrame(
        {"a": [0.5], "b": pd.array([None], "Int32"), "c": [2**40], "d": ["y"], "e": ["q"]}
    )
    write_frames(
        tmp_path,
        first.astype({"a": "Int8", "c": "int8", "d": "category", "e": "category"}),
        second.astype({"e": "category"}),
    )
    expected = pd.DataFrame(
        {
            "a": pd.array([1, 0.5], "Float64"),
            "b": pd.array([2**60 + 1, None], "Int64"),
            "c": [1, 2**40],
            "d": ["x", "y"],
            "e": pd.Categorical(["p", "q"]),
        }
    )
    assert_frame_equal(pinframe.load(tmp_path).to_pandas(), expected)


def test_an_index_is_one_whether_pandas_stored_it_as_a_range_or_a_column(tmp_path):
    frames = [pd.DataFrame({"x": ids}, index=ids).rename_axis("id") for ids in ([9, 4, 7], [1, 2])]
    frames[1].index = pd.RangeIndex(1, 3, name="id")
    for order in (frames, frames[::-1]):
        write_frames(tmp_path, *order)
        assert_frame_equal(pinframe.load(tmp_path).to_pandas(), pd.concat(order))
        chosen = pinframe.load(tmp_path, columns=["x"], rows=slice(1, 4))
        assert_frame_equal(chosen.to_pandas(), pd.concat(order)[1:4])


def test_an_index_that_only_some_files_have_is_a_column_unless_it_only_numbers_rows(tmp_path):
    plain = pd.DataFrame({"x": [1]})
    write_frames(tmp_path, plain, pd.DataFrame({"x": [2, 3]}, pd.RangeIndex(7, 9, name="id")))
    assert loaded(tmp_path).to_pydict() == {"x": [1, 2, 3], "id": [None, 7, 8]}
    assert loaded(tmp_path, columns=["x"]).column_names == ["x"]
    filtered = pd.DataFrame({"x": [2, 3, 4]}, [9, 4, 7])
    for order in ([plain, filtered], [filtered, plain]):
        write_frames(tmp_path, *order)
        assert_frame_equal(pinframe.load(tmp_path).to_pandas(), pd.concat(order, ignore_index=True))


def test_a_range_that_partitions_have_shuffled_labels_no_row(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3], "k": ["b", "a", "b"]}, pd.RangeIndex(1, 4, name="id"))
    frame.to_parquet(tmp_path / "t", partition_cols=["k"])
    with pytest.warns(UserWarning, match='"id" is left out'):
        table = pinframe.load(tmp_path / "t")
    assert table.to_pandas().reset_index().to_dict("list") == {
        "index": [0, 1, 2],
        "x": [2, 1, 3],
        "k": ["a", "b", "b"],
    }


def test_bytes_and_open_files_load(tmp_path):
    written = io.BytesIO()
    pq.write_table(ROWS, written)
    contents = written.getvalue()
    (tmp_path / "t").write_bytes(contents)
    (tmp_path / "t.gz").write_bytes(gzip.compress(contents))
    with Path.open(tmp_path / "t", "rb") as file, gzip.open(tmp_path / "t.gz") as unzipped:
        sources = [contents, bytearray(contents), memoryview(contents), pa.py_buffer(contents)]
        sources += [
            written,
            file,
            unzipped,
            pa.BufferReader(contents),
            pa.memory_map(f"{tmp_path}/t"),
        ]
        for source in sources:
            assert loaded(source, columns=["n"]).equals(ROWS.select(["n"]))
        assert loaded([contents, tmp_path / "t", file]).equals(pa.concat_tables([ROWS] * 3))
    assert written.tell() == len(contents)
    with (tmp_path / "t").open() as text, pytest.raises(pinframe.WrongTypeError, match="rb"):
        pinframe.load(text)


LAZY = {
    "dataset": lambda: pyarrow.dataset.dataset(ROWS),
    "scanner": lambda: pyarrow.dataset.dataset(ROWS).scanner(batch_size=1),
    "lazy frame": lambda: pl.from_arrow(ROWS).lazy(),
    "generator": lambda: (batch for batch in ROWS.to_batches(1)),
    "list of tables": lambda: [ROWS[:1], ROWS[1:]],
    "Polars frames": lambda: pl.from_arrow(ROWS).iter_slices(3),
    "pandas chunks": lambda: pd.read_csv(
        io.StringIO(ROWS.to_pandas().to_csv(index=False)),
        dtype={"zip": str, "city": str},
        chunksize=3,
    ),
}


@pytest.mark.parametrize("kind", LAZY)
def test_sources_of_batches_load(kind):
    assert pinframe.load(LAZY[kind]()).to_arrow().to_pylist() == ROWS.to_pylist()
    batches = pinframe.load_batches(LAZY[kind](), columns=["year", "n"], rows=slice(1, 3))
    assert pa.table(batches).to_pydict() == {"year": [2020, 2021], "n": [2, 3]}
    with pytest.raises(pinframe.NoSuchColumnError):
        pinframe.load(LAZY[kind](), columns=["n", "other"])


def test_a_generator_is_pulled_only_as_far_as_it_is_read():
    source = iter(ROWS.to_batches(1))
    with pinframe.load_batches(source) as batches:
        next(batches)
    assert len(list(source)) == 3


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (7, "int"),
        ({"x": [1]}, "dict"),
        (np.ones(3), "float64"),
        ([ROWS, "a"], "str"),
        ([ROWS, ROWS.drop("n")], "batch 1"),
        ([], "no file"),
    ],
)
def test_other_sources_are_refused(source, named):
    with pytest.raises(pinframe.Error, match=named):
        pinframe.load(source)


@pytest.mark.parametrize(
    "text",
    ["a,b\n1,2\n", "a;b\n1;2\n", "a\tb\n1\t2\n", '{"a": 1, "b": 2}\n', '[{"a": 1, "b": 2}]'],
)
def test_text_is_refused_with_the_line_that_loads_it(tmp_path, text):
    path = tmp_path / "it's text"
    path.write_text(text)
    with pytest.raises(pinframe.BadFileError) as refusal:
        pinframe.load(path)
    (line,) = re.findall("`(.*?)`", str(refusal.value))
    table = eval(line, {"pinframe": pinframe, "pyarrow": pa, "polars": pl})
    assert table.to_arrow().to_pylist() == [{"a": 1, "b": 2}]


def test_an_error_names_the_option_that_loads_the_file():
    nanoseconds = pa.table({"t": pa.array([1001], pa.timestamp("ns"))})
    times, stream = io.BytesIO(), io.BytesIO()
    pq.write_table(nanoseconds, times, use_deprecated_int96_timestamps=True, store_schema=False)
    with pa.ipc.new_stream(stream, nanoseconds.schema) as writer:
        writer.write(nanoseconds)
    with pytest.raises(pinframe.BadFileError, match="int96_nanoseconds=True"):
        pinframe.load(times)
    assert pinframe.load(times, int96_nanoseconds=True).to_arrow().equals(nanoseconds)
    cut = stream.getvalue()[:-8]
    with pytest.raises(pinframe.BadFileError, match="allow_unterminated=True"):
        pinframe.load(cut)
    with pytest.warns(UserWarning, match="end marker"):
        assert pinframe.load(cut, allow_unterminated=True).to_arrow().equals(nanoseconds)


def test_frames_in_turn_keep_their_labels_and_the_values_that_they_had_then():
    def frames():
        frame = pd.DataFrame({"x": np.zeros(2), "n": [1, 2]})
        for ids in (pd.RangeIndex(7, 9), pd.Index([30, 10]), pd.RangeIndex(2)):
            frame.loc[:, "x"], frame.index = float(ids[0]), ids.rename("id")
            yield frame
        yield pd.DataFrame({"n": [np.nan, 5], "x": [1, 2]}, pd.Index([4, 5], name="id"))

    expected = pd.concat(frame.copy() for frame in frames()).astype({"n": "Int64"})
    assert_frame_equal(pinframe.load(frames()).to_pandas(), expected)
    batches = pinframe.load_batches(frames(), columns=["x"])
    assert_frame_equal(pd.concat(it.to_pandas() for it in batches), expected[["x"]])
    with pytest.raises(pinframe.InputError, match=r"'n' is double in batch 1, and int64.*0\.5"):
        pinframe.load([pd.DataFrame({"n": [1]}), pd.DataFrame({"n": [0.5]})])


def test_a_value_that_an_enum_lacks_never_becomes_null():
    frames = [
        pl.DataFrame({"e": pl.Series(it[-1:], dtype=pl.Enum(it))}) for it in (["x"], ["x", "y"])
    ]
    table = pinframe.load(frames)
    assert table.to_arrow()["e"].to_pylist() == ["x", "y"]
    with pytest.raises(pinframe.InputError, match='"y"'):
        table.to_polars()


def test_a_stray_file_is_named_with_the_way_around_it(tmp_path):
    pq.write_table(ROWS, tmp_path / "a.parquet")
    (tmp_path / "state.json").write_text('{"a": 1}')
    with pytest.raises(pinframe.BadFileError, match=r"state\.json.*JSON; a glob"):
        pinframe.load(tmp_path)


def test_an_empty_frame_has_no_say_in_the_labels(tmp_path):
    write_frames(tmp_path, pd.DataFrame(), ROWS.to_pandas())
    assert_frame_equal(pinframe.load(tmp_path).to_pandas(), ROWS.to_pandas())


def test_the_process_ends_cleanly_beside_an_unfinished_scan(tmp_path):
    for number in range(20):
        pq.write_table(pa.table({"x": np.arange(500_000)}), tmp_path / f"{number}.parquet")
    script = f"""
import pinframe, pyarrow.dataset
batches = pinframe.load_batches(pyarrow.dataset.dataset({str(tmp_path)!r}))
next(batches)
"""
    for _ in range(3):
        assert (
            subprocess.run([sys.executable, "-c", script], check=False, timeout=120).returncode == 0
        )
