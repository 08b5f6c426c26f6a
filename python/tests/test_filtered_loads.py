"""A filter at load, and tables that grow."""

import datetime as dt
import math
import threading
from decimal import Decimal

import pytest

import pinframe
from pinframe import col

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")

ROWS = 1000


def read_bytes(device):
    statistics = device.statistics()
    return statistics.bytes_decoded_on_device + statistics.bytes_decoded_on_host


@pytest.fixture
def groups(tmp_path):
    """Ten row groups whose columns all ascend."""
    rows = range(ROWS)
    table = pa.table(
        {
            "id": rows,
            "unsigned": pa.array([2**31 - 500 + it for it in rows], pa.uint32()),
            "real": [math.nan if it == 5 else float(it) for it in rows],
            "price": pa.array([Decimal(it - 500) / 100 for it in rows], pa.decimal128(9, 2)),
            "day": [dt.date(2020, 1, 1) + dt.timedelta(it) for it in rows],
            "at": pa.array(rows, pa.timestamp("s")),
            "text": [f"é{it:04}" for it in rows],
            "rare": [1 if it == 750 else None for it in rows],
        }
    )
    path = tmp_path / "groups.parquet"
    pq.write_table(table, path, row_group_size=100, store_decimal_as_integer=True)
    return path


@pytest.mark.parametrize("decoder", ["host", "device"])
@pytest.mark.parametrize(
    ("condition", "groups_read"),
    [
        (col("id") >= 900, 1),
        (col("id").is_between(99, 100), 2),
        (~(col("id") * -2 + 1 < -100) | col("id").is_in([512, 10**6]), 2),
        (col("id") > 899.5, 1),
        (col("id") % 100 == 7, 10),
        (col("id") < 0, 0),
        (col("unsigned") >= 2**31 + 400, 1),
        (col("real") < 50, 1),
        (col("price") < -4.005, 1),
        (col("price") >= Decimal("3.995"), 1),
        (col("day") < dt.datetime(2020, 1, 5, 12), 1),
        (col("at") >= dt.datetime(1970, 1, 1, 0, 15), 1),
        (col("text") == "é0345", 1),
        (col("rare").is_not_null(), 1),
        (col("rare").fill_null(0) == 0, 10),
    ],
)
def test_row_groups_that_cannot_pass_are_not_read(groups, device, decoder, condition, groups_read):
    whole = pinframe.load(groups)
    expected = whole.filter(condition).select(["id"]).to_arrow()
    names = sorted({"id", *condition._native.names()})
    before = read_bytes(device)
    loaded = pinframe.load(groups, columns=["id"], filter=condition, decoder=decoder)
    read = read_bytes(device) - before
    assert loaded.to_arrow() == expected
    assert round(10 * read / whole.select(names).nbytes) == groups_read


def test_nan_is_not_dropped_though_the_statistics_leave_it_out(groups):
    for condition in (
        col("real") > 5000,
        col("real").is_nan(),
        ~(col("real") < 5000),
        col("real").is_in([math.nan]),
    ):
        assert pinframe.load(groups, filter=condition)["id"].to_arrow().to_pylist() == [5]


def test_partitions_and_files_without_the_column_are_skipped(tmp_path, device):
    for month, table in [
        (1, {"x": [1], "y": [1]}),
        (11, {"x": [2, 3]}),
        (12, {"x": [4], "y": [4]}),
    ]:
        (tmp_path / f"month={month}").mkdir()
        pq.write_table(pa.table(table), tmp_path / f"month={month}/0.parquet")
    before = read_bytes(device)
    loaded = pinframe.load(tmp_path, columns=["x"], filter=(col("month") >= 11) & (col("y") != 0))
    assert (loaded.to_arrow().to_pydict(), read_bytes(device) - before <= 3 * 9) == (
        {"x": [4]},
        True,
    )
    assert pinframe.load(tmp_path, filter=col("y").is_null())["x"].to_arrow().to_pylist() == [2, 3]


def test_errors_count_the_rows_of_the_source(groups):
    with pytest.raises(pinframe.InputError, match="row 701 "):
        pinframe.load(
            groups, columns=["id"], filter=col("id").is_in([3, 701]), cast_types={"int64": "int8"}
        )
    with pytest.raises(pinframe.OutOfRangeError, match="at row 900"):
        pinframe.load(
            groups, filter=((col("id") < 5) | (col("id") >= 900)) & (col("id") * 2**60 != 1)
        )
    with pytest.raises(pinframe.WrongTypeError, match='"text"'):
        pinframe.load_batches(groups, filter=col("text") > 1)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(ROWS),
        pd.RangeIndex(5000, 5000 - 3 * ROWS, -3, name="n"),
        pd.Index([f"r{it}" for it in range(ROWS)], name="key"),
        pd.date_range("2020", periods=ROWS, name="day"),
    ],
)
def test_pandas_labels_count_the_rows_of_the_source(tmp_path, index):
    frame = pd.DataFrame({"x": range(ROWS), "y": 0.5}, index=index)
    frame.to_parquet(tmp_path / "frame.parquet", row_group_size=100)
    wanted = [3, 150, 151, 420, 998]
    expected = frame.iloc[wanted[1:]][["y"]]
    choices = {"columns": ["y"], "rows": slice(50, None), "filter": col("x").is_in(wanted)}
    for source in (tmp_path / "frame.parquet", frame, pinframe.upload(frame)):
        pd.testing.assert_frame_equal(pinframe.load(source, **choices).to_pandas(), expected)
        batches = [
            it.to_pandas() for it in pinframe.load_batches(source, batch_bytes=2000, **choices)
        ]
        assert all(map(len, batches))
        pd.testing.assert_frame_equal(pd.concat(batches), expected, check_freq=False)


def test_only_the_rows_that_pass_need_to_fit(tmp_path, device):
    np = pytest.importorskip("numpy")
    pq.write_table(pa.table({"x": np.arange(2_000_000)}), tmp_path / "x.parquet")
    small = pinframe.Device(device.info.selector, device_budget=4 << 20)
    loaded = pinframe.load(tmp_path / "x.parquet", filter=col("x") % 1000 == 0, device=small)
    assert loaded["x"].to_numpy().tolist() == list(range(0, 2_000_000, 1000))


def test_a_snapshot_is_a_run_of_rows_whatever_happens_meanwhile():
    grown, problems, is_done = pinframe.GrowingTable(pa.table({"x": [0]})), [], threading.Event()
    first = grown.snapshot()

    def read():
        while not is_done.is_set():
            count, low, high = grown.snapshot().reduce(
                col("x").count(), col("x").min(), col("x").max()
            )
            if count != high - low + 1:
                problems.append((count, low, high))

    reader = threading.Thread(target=read)
    reader.start()
    for start in range(1, 900, 3):
        grown.append(pd.DataFrame({"x": range(start, start + 3)}))
        grown.keep_newest(500)
    is_done.set()
    reader.join()
    with pytest.raises(pinframe.InputError):
        grown.append(pa.table({"x": ["text"]}))
    assert (problems, len(first), len(grown)) == ([], 1, 500)
    assert grown.snapshot()["x"].to_numpy().tolist() == list(range(401, 901))
    assert grown.snapshot().num_chunks < 25
    grown.drop_oldest(10**9)
    assert grown.snapshot().to_arrow().to_pydict() == {"x": []}


def test_skipped_row_groups_add_no_categories_as_in_pyarrow(tmp_path):
    groups = [
        pa.table({"n": [n], "kind": pa.array([kind]).dictionary_encode()})
        for n, kind in enumerate("abc")
    ]
    path = tmp_path / "kinds.parquet"
    pq.write_table(pa.concat_tables(groups), path, row_group_size=1)
    loaded = pinframe.load(path, filter=col("n") > 0).to_arrow()
    expected = pq.read_table(path, filters=[("n", ">", 0)]).combine_chunks()
    assert loaded["kind"].to_pylist() == ["b", "c"]
    assert loaded["kind"].chunk(0).dictionary == expected["kind"].chunk(0).dictionary


def test_categories_stay_though_no_row_passes(tmp_path):
    grades = pd.Categorical(["a", "b"], ["b", "a", "z"], ordered=True)
    pd.DataFrame({"grade": grades, "x": [1, 3]}).to_parquet(tmp_path / "grades.parquet")
    for condition in (col("x") == 2, col("x") > 5):
        loaded = pinframe.load(tmp_path / "grades.parquet", filter=condition).to_pandas()
        assert (len(loaded), loaded["grade"].dtype) == (0, grades.dtype)


def reader_of(table):
    return pa.RecordBatchReader.from_batches(table.schema, table.to_batches(3))


@pytest.mark.parametrize("name", [None, "n"])
def test_a_readers_rows_keep_the_labels_of_its_range(name):
    frame = pd.DataFrame({"x": range(10)}, index=pd.RangeIndex(100, 130, 3, name=name))
    table, passes = pa.Table.from_pandas(frame), col("x") >= 8
    whole = pinframe.load(reader_of(table), filter=passes)
    collected = pinframe.upload(pinframe.load_batches(table, filter=passes))
    assert whole.to_pandas().index.tolist() == collected.to_pandas().index.tolist() == [124, 127]
    assert whole.column_names == pinframe.load(reader_of(table)).column_names
    if name is None:
        collected = pinframe.upload(pinframe.load_batches(reader_of(table), filter=passes))
        assert collected.to_pandas().index.tolist() == [124, 127]
        # This range is that of a longer frame, though as many rows pass as it has numbers.
        longer = reader_of(pa.concat_tables([table, table]))
        loaded = pinframe.load(longer, filter=col("x") >= 5)
        assert loaded.to_pandas().index.tolist() == [*range(5, 10), *range(15, 20)]


@pytest.mark.parametrize("columns", [None, ["x"], ["n", "x"]])
@pytest.mark.parametrize("rows", [None, slice(2, 9), slice(20, None)])
def test_a_filter_names_a_range_index(tmp_path, columns, rows):
    frame = pd.DataFrame({"x": range(10), "y": 0.5}, index=pd.RangeIndex(130, 100, -3, name="n"))
    frame.to_parquet(tmp_path / "frame.parquet", row_group_size=4)
    frame.to_feather(tmp_path / "frame.feather")
    passes = (col("n") < 120) & (col("x") != 5)
    labels = [it for it in frame.index[rows or slice(None)] if it < 120 and it != 115]
    for source in (*tmp_path.iterdir(), frame, pa.Table.from_pandas(frame), pinframe.upload(frame)):
        expected = pinframe.load(source, rows=rows).filter(passes)
        expected = expected.select(columns) if columns else expected
        loaded = pinframe.load(source, columns=columns, rows=rows, filter=passes)
        assert loaded.to_arrow().to_pydict() == expected.to_arrow().to_pydict()
        assert loaded.to_pandas().index.tolist() == expected.to_pandas().index.tolist() == labels
        assert loaded.to_pandas().index.name == "n"
        batches = pinframe.load_batches(source, columns=columns, rows=rows, filter=passes)
        assert [label for it in batches for label in it.to_pandas().index] == labels


def test_a_filter_names_a_readers_range_only_if_that_fits():
    table = pa.Table.from_pandas(pd.DataFrame({"x": range(10)}, pd.RangeIndex(5, 15, name="n")))
    loaded = pinframe.load(reader_of(table), filter=col("n") > 12)
    assert loaded.to_arrow().to_pydict() == {"x": [8, 9], "n": [13, 14]}
    for load, source in [
        (pinframe.load, table[:4]),
        (pinframe.load, reader_of(table[:4])),
        (pinframe.load_batches, reader_of(table)),
    ]:
        with pytest.raises(pinframe.NoSuchColumnError, match="not known to fit"):
            load(source, filter=col("n") > 12)


def graded(*dictionaries):
    """A batch for each dictionary, with a row for each of its categories."""
    batches = []
    for part, names in enumerate(dictionaries):
        keys = pa.array(range(len(names)), pa.int8())
        grades = pa.DictionaryArray.from_arrays(keys, list(names), ordered=True)
        batches.append(pa.record_batch({"grade": grades, "part": [part] * len(names)}))
    return pa.Table.from_batches(batches)


@pytest.mark.parametrize("decoder", ["host", "device"])
@pytest.mark.parametrize(
    ("dictionaries", "above_m"),
    [
        (["z", "zma", "zm"], "a"),
        (["zma", "zma", "zma"], "aaa"),
        # These have no common order, so their text is compared.
        (["zm", "amz", "z"], "zzz"),
    ],
)
def test_ordered_categories_are_those_of_the_dataset(tmp_path, decoder, dictionaries, above_m):
    table = graded(*dictionaries)
    (tmp_path / "parts").mkdir()
    with (
        pq.ParquetWriter(tmp_path / "one.parquet", table.schema) as groups,
        pa.ipc.new_stream(tmp_path / "one.arrows", table.schema) as stream,
    ):
        for part, batch in enumerate(table.to_batches()):
            groups.write(batch)
            stream.write(batch)
            pq.write_table(pa.table(batch), tmp_path / f"parts/{part}.parquet")
    above, below = col("grade") > "m", col("grade") <= "m"
    for source in (*tmp_path.iterdir(), table):
        whole = pinframe.load(source)
        assert "".join(whole.filter(above)["grade"].to_arrow().to_pylist()) == above_m
        for passes in (above, below, below & (col("part") == 0), above & (col("part") > 5)):
            expected = whole.filter(passes).to_arrow()
            loaded = pinframe.load(source, filter=passes, decoder=decoder)
            assert loaded.to_arrow().to_pydict() == expected.to_pydict()
            assert loaded.to_arrow().schema == expected.schema
            assert loaded.count(col("grade") < "a") == whole.count(passes & (col("grade") < "a"))
            for size in (1, None):
                batches = pinframe.load_batches(
                    source, filter=passes, decoder=decoder, batch_bytes=size
                )
                rows = [row for it in batches for row in it.to_arrow().to_pylist()]
                assert rows == expected.to_pylist()
        if expected.schema.field("grade").type.ordered:
            with pytest.raises(pinframe.InputError, match='"q" is not among the categories'):
                pinframe.load(source, filter=(col("grade") > "q") & (col("part") > 5))


def test_a_reader_is_refused_where_its_later_categories_would_matter():
    passes = col("grade") > "m"
    loaded = pinframe.load(reader_of(graded("zm", "z", "zma")), filter=passes)
    assert loaded.to_arrow().to_pydict() == {"grade": ["a"], "part": [2]}
    for dictionaries in (["z", "zma"], ["zm", "mz"]):
        with pytest.raises(pinframe.InputError, match="filter the loaded table"):
            pinframe.load(reader_of(graded(*dictionaries)), filter=passes)
