"""The loader."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import pinframe


@pytest.fixture
def flights(root):
    return root / "datasets/flights.parquet"


def test_columns_and_rows_are_chosen_and_cast(flights):
    names = ["tailnum", "dep_delay"]
    table = pinframe.load(
        flights, columns=names, rows=slice(7, 900), cast_types={"int64": np.int16}
    )
    assert table["dep_delay"].dtype == "int16"
    assert table.to_arrow().to_pylist() == pq.read_table(flights, columns=names)[7:900].to_pylist()


def test_batches_pass_through_a_budget_that_the_whole_does_not_fit(flights):
    device = pinframe.Device(device_budget=16 << 20)
    with pytest.raises(MemoryError, match="load_batches"):
        pinframe.load(flights, device=device)
    with pinframe.load_batches(flights, device=device) as batches:
        assert batches.num_rows == 336_776
        back = pa.concat_tables(batch.to_arrow() for batch in batches)
    assert back.equals(pq.read_table(flights).cast(back.schema))


def test_arrays_keep_their_shape(tmp_path):
    h5py = pytest.importorskip("h5py")
    array = np.arange(60.0).reshape(5, 4, 3)
    np.save(tmp_path / "a.npy", array)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"] = array, [1]
    twice = pinframe.load([tmp_path / "a.npy", str(tmp_path / "a.npy")])
    np.testing.assert_array_equal(twice["values"].to_numpy(), np.concatenate([array, array]))
    block = pinframe.load(tmp_path / "a.h5", dataset="x", block=np.s_[1:, :2])
    np.testing.assert_array_equal(block["x"].to_numpy(), array[1:, :2])


def test_pandas_files_come_back_as_frames(tmp_path):
    frame = pd.DataFrame({"x": pd.array([1, 2], "Int64")}, pd.Index(["a", "b"], name="key"))
    frame.to_parquet(tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(pinframe.load(tmp_path / "a.parquet").to_pandas(), frame)
    cast = pinframe.load(tmp_path / "a.parquet", cast_types={"int64": "float32"})
    pd.testing.assert_frame_equal(cast.to_pandas(), frame.astype("f4"))


def test_a_reader_of_csv_is_a_source(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,a\n2,b\n")
    table = pinframe.load(pyarrow.csv.open_csv(tmp_path / "a.csv"), columns="y")
    assert table.to_arrow().to_pydict() == {"y": ["a", "b"]}


def test_a_reader_that_needs_the_gil_can_be_dropped_half_read():
    batch = pa.record_batch({"x": np.arange(1 << 16)})
    reader = pa.RecordBatchReader.from_batches(batch.schema, (batch for _ in range(10_000)))
    batches = pinframe.load_batches(reader, batch_bytes=1 << 19)
    assert next(batches)["x"].to_numpy()[:2].tolist() == [0, 1]
    del batches


def test_batches_are_a_stream_for_others(flights):
    def batches():
        return pinframe.load_batches(flights, columns=["distance"], batch_bytes=1 << 18)

    expected = pq.read_table(flights, columns=["distance"])
    assert pa.schema(batches()).names == ["distance"]
    assert pa.table(batches())[0].equals(expected[0])
    assert pinframe.upload(batches()).to_arrow()[0].equals(expected[0])


def test_closed_batches_do_not_pass_for_ended_ones(flights):
    batches = pinframe.load_batches(flights)
    batches.close()
    with pytest.raises(pinframe.InputError, match="closed"):
        next(batches)


def test_bad_files_are_named(tmp_path, flights):
    with pytest.raises(FileNotFoundError, match=r"none\.arrow"):
        pinframe.load(tmp_path / "none.arrow")
    (tmp_path / "cut.parquet").write_bytes(flights.read_bytes()[:9999])
    with pytest.raises(pinframe.BadFileError, match=r"cut\.parquet"):
        pinframe.load(tmp_path / "cut.parquet")
    with pytest.raises(pinframe.BadFileError, match=r'no column "nope"; .* "year", "month"'):
        pinframe.load(flights, columns=["nope"])
    with pytest.raises(pinframe.InputError, match="from the start"):
        pinframe.load(flights, rows=slice(-5, None))
    for mistake, words in (({"rows": (0, 2)}, "a slice"), ({"cast_types": "int8"}, "maps")):
        with pytest.raises(pinframe.WrongTypeError, match=words):
            pinframe.load(flights, **mistake)


def test_rows_keep_the_labels_of_a_range_index(tmp_path):
    frame, path = pd.DataFrame({"x": range(50_000)}, range(100, 100_100, 2)), tmp_path / "x.parquet"
    frame.to_parquet(path)
    pd.testing.assert_frame_equal(pinframe.load(path, rows=slice(3, 6))[1:].to_pandas(), frame[4:6])
    batches = pinframe.load_batches(path, rows=slice(5, None), batch_bytes=1 << 16)
    frames = [batch.to_pandas() for batch in batches]
    assert len(frames) > 1
    pd.testing.assert_frame_equal(pd.concat(frames), frame[5:])
    assert pinframe.load([path, path])[49_999:50_001].to_pandas().x.to_dict() == {
        49_999: 49_999,
        50_000: 0,
    }


def test_batches_that_do_not_fit_together_raise_memory_error(flights):
    device = pinframe.Device(device_budget=8 << 20)
    with pytest.raises(MemoryError):
        pinframe.upload(pinframe.load_batches(flights, device=device))


def test_a_frame_keeps_its_range_and_its_casts_on_every_way(only):
    def through_the_device_capsule(batches):
        return pinframe.upload(only("__arrow_c_device_stream__", batches))

    frame = pd.DataFrame({"x": pd.array(range(10), "Int64")}, range(100, 120, 2))
    choices = {"rows": slice(2, 5), "cast_types": {"int64": "float32"}}
    whole, first = pinframe.load(frame, **choices), next(pinframe.load_batches(frame, **choices))
    takers = (pinframe.upload, pinframe.load, pa.table, through_the_device_capsule)
    for table in (whole, first, *(it(pinframe.load_batches(frame, **choices)) for it in takers)):
        pd.testing.assert_frame_equal(table.to_pandas(), frame[2:5].astype("float32"))


def test_a_file_written_in_parts_is_numbered_from_zero(tmp_path):
    part, path = pa.table(pd.DataFrame({"x": 1}, range(20_000, 40_000))), tmp_path / "x.parquet"
    with pq.ParquetWriter(path, part.schema) as writer:
        writer.write(part), writer.write(part)
    frames = [batch.to_pandas() for batch in pinframe.load_batches(path, batch_bytes=1 << 16)]
    pd.testing.assert_frame_equal(pd.concat(frames), pd.read_parquet(path))
    assert list(pinframe.load(path, rows=slice(5, 8)).to_pandas().index) == [5, 6, 7]


@pytest.mark.parametrize(("kept", "labels"), [(slice(None), [100, 101]), (slice(3, 6), [0, 1])])
def test_rows_keep_only_a_range_that_is_their_own(tmp_path, kept, labels):
    table = pa.table(pd.DataFrame({"x": 1}, range(100, 110)))[kept]
    pq.write_table(table, path := tmp_path / "x.parquet")
    for source in (table, path):
        for rows in (None, slice(2)):
            whole, batches = (
                it(source, rows=rows) for it in (pinframe.load, pinframe.load_batches)
            )
            assert [list(it.to_pandas().index[:2]) for it in (whole, next(batches))] == [labels] * 2
    assert list(pinframe.load(table.to_reader()).to_pandas().index[:2]) == labels


def test_a_cast_leaves_the_other_dtypes_alone():
    frame = pd.DataFrame({"x": 0.5, "n": [1, 2], "b": [True, None], "s": ["a", None]})
    frame = frame.astype({"n": "Int64", "b": "boolean", "s": "string"})
    cast = {"float64": "float32"}
    for table in (
        pinframe.load(frame, cast_types=cast),
        next(pinframe.load_batches(frame, cast_types=cast)),
    ):
        pd.testing.assert_frame_equal(table.to_pandas(), frame.astype({"x": "float32"}))


def test_labels_follow_their_rows_whoever_takes_the_batches():
    frame = pd.DataFrame({"x": np.arange(1 << 20)})
    batches = pinframe.load_batches(frame, batch_bytes=1 << 14, prefetch=8)
    skipped = len(pa.RecordBatchReader.from_stream(batches).read_next_batch())
    # Each starts its pass before any can reach the end.
    takers = [(table for table in batches) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        tables = [table for share in threads.map(list, takers) for table in share]
    taken = pd.concat(table.to_pandas() for table in tables).sort_values("x")
    pd.testing.assert_frame_equal(taken, frame[skipped:])


@pytest.mark.parametrize("rows", [slice(2, 5), slice(7, None), slice(8, 99), slice(20, 30)])
def test_chosen_rows_of_a_file_keep_the_default_index(tmp_path, rows):
    frame = pd.DataFrame({"x": range(10)})
    frame.to_parquet(path := tmp_path / "x.parquet")
    for table in (pinframe.load(path, rows=rows), pa.table(pinframe.load_batches(path, rows=rows))):
        pd.testing.assert_frame_equal(table.to_pandas(), frame[rows])


@pytest.mark.filterwarnings("ignore:the index 'id' is left out")
@pytest.mark.parametrize("rows", [None, slice(None)])
@pytest.mark.parametrize("kept", [slice(None), slice(3, 6)])
def test_a_whole_reader_gets_the_index_that_pyarrow_gives(rows, kept):
    source = pa.table(pd.DataFrame({"x": range(10)}, pd.RangeIndex(100, 110, name="id")))[kept]
    takers = (pinframe.upload, pinframe.load, pa.table)
    tables = [take(pinframe.load_batches(source.to_reader(), rows=rows)) for take in takers]
    for table in (*tables, pinframe.load(source.to_reader(), rows=rows)):
        assert list(table.to_pandas().index) == list(source.to_pandas().index)
        assert len(source) < 10 or table.to_pandas().index.name == "id"


@pytest.mark.parametrize("lossy", [False, True])
@pytest.mark.parametrize("levels", [["t"], ["t", "n"]])
def test_a_cast_passes_over_the_index(tmp_path, levels, lossy):
    columns = {"t": [1700000000.25, 1700000001.5], "n": [0.5, 1.0], "x": [0.5, 1.5]}
    frame = pd.DataFrame(columns).set_index(levels)
    frame.to_parquet(path := tmp_path / "x.parquet")
    choices = {"cast_types": {"float64": "float32"}, "lossy": lossy}
    for it in (frame, path):
        for table in (pinframe.load(it, **choices), next(pinframe.load_batches(it, **choices))):
            pd.testing.assert_frame_equal(
                table.to_pandas(), frame.astype("float32"), check_exact=True
            )


@pytest.mark.parametrize(
    "damage",
    [
        {"index_columns": [{"kind": "range"}]},
        {"index_columns": [{"kind": "range", "start": 0, "stop": 2, "step": 0}]},
        {"index_columns": [{"kind": "range", "start": 0, "stop": "2", "step": 1}]},
        {"index_columns": [{"kind": "range", "start": -(2**63), "stop": 2**63 - 1, "step": 1}]},
        {"index_columns": [["x"]]},
        {"columns": ["x"]},
        {"columns": [{"name": ["x"]}]},
        {"column_indexes": [7]},
    ],
)
def test_damaged_metadata_of_pandas_costs_no_data(damage):
    text = json.dumps({"index_columns": [], "columns": []} | damage)
    source = pa.table({"x": [1, 2]}, metadata={"pandas": text})
    for table in (pinframe.upload(source), pinframe.load(source), *pinframe.load_batches(source)):
        changed = table[1:].rename({"x": "y"}).cast("float32")
        assert changed.to_pandas().to_dict("list") == {"y": [2.0]}
        assert changed.to_arrow().schema.metadata == {b"pandas": text.encode()}


def test_a_table_that_was_shared_and_dropped_leaves_its_room_at_once(tmp_path):
    np.save(tmp_path / "values.npy", np.zeros(6 << 20, np.uint8))
    device = pinframe.Device(device_budget=10 << 20)
    for _ in range(4):
        table = pinframe.load(tmp_path / "values.npy", device=device)
        assert table.shape == (6 << 20, 1)
        capsule = table["values"].__dlpack__(copy=False)
        del table, capsule


def test_columns_name_the_datasets_at_the_top_of_an_hdf5_file(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"], file["labels"], file["names"] = np.eye(2), [3, 4], [0]
    table = pinframe.load(tmp_path / "a.h5", columns=["images", "labels"])
    assert table.to_arrow().to_pydict() == {"images": [[1, 0], [0, 1]], "labels": [3, 4]}


@pytest.mark.parametrize("decoder", ["host", "device"])
def test_either_decoder_gives_the_table_and_is_counted(flights, decoder):
    device, expected = pinframe.Device(), pq.read_table(flights)[:30_000]
    options = {"rows": range(30_000), "decoder": decoder, "device": device}
    whole = pinframe.load(flights, **options).to_arrow()
    batches = pa.concat_tables(it.to_arrow() for it in pinframe.load_batches(flights, **options))
    assert whole.equals(expected)
    assert batches.equals(expected)
    counted = device.statistics()
    ways = {"host": counted.bytes_decoded_on_host, "device": counted.bytes_decoded_on_device}
    assert ways.pop(decoder) > 2 * 30_000 * 8 * 14
    assert list(ways.values()) == [0]


def test_an_unknown_decoder_is_refused(flights):
    with pytest.raises(pinframe.InputError, match='"auto", "host" or "device"'):
        pinframe.load(flights, decoder="gpu")
