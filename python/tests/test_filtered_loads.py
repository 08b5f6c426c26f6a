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


def test_categories_stay_though_no_row_passes(tmp_path):
    grades = pd.Categorical(["a", "b"], ["b", "a", "z"], ordered=True)
    pd.DataFrame({"grade": grades, "x": [1, 3]}).to_parquet(tmp_path / "grades.parquet")
    for condition in (col("x") == 2, col("x") > 5):
        loaded = pinframe.load(tmp_path / "grades.parquet", filter=condition).to_pandas()
        assert (len(loaded), loaded["grade"].dtype) == (0, grades.dtype)
