"""Copies and pickles of tables and columns."""

import copy
import multiprocessing
import pickle
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from test_arrow import every_type
from test_concat import INDEXES, frame_with

import pinframe

# pinframe 0.2.0 wrote this of `stored_sources()`. Later releases must open it, so never rewrite it.
STORED = Path(__file__).with_name("tables_v1.pickle")


def again(data):
    return pickle.loads(pickle.dumps(data))


def polars_types():
    return pl.DataFrame(
        [
            pl.Series("enum", ["c", None], pl.Enum(["c", "b", "a"])),
            pl.Series("signed", [-(2**100), None], pl.Int128),
            pl.Series("nested", [[2**127], []], pl.List(pl.UInt128)),
        ]
    )


def stored_sources():
    labelled = frame_with(INDEXES["levels"])
    labelled.attrs = {"unit": "m"}
    return [polars_types(), labelled, frame_with(INDEXES["named range"]), pa.array([1, None])]


def test_a_pickle_of_the_first_version_opens():
    wide, *frames, column = zip(pickle.loads(STORED.read_bytes()), stored_sources(), strict=True)
    assert_frame_equal(wide[0].to_polars(), wide[1])
    for table, frame in frames:
        pd.testing.assert_frame_equal(table.to_pandas(), frame)
        assert table.to_pandas().attrs == frame.attrs
    assert column[0].to_arrow().chunks == [column[1]]


def test_a_later_version_and_a_damaged_stream_are_refused():
    restore, (version, state) = pinframe.upload(every_type()).__reduce__()
    with pytest.raises(pinframe.InputError, match="upgrade pinframe"):
        restore(version + 1, state)
    with pytest.raises(pinframe.InputError):
        restore(version, state | {"ipc": state["ipc"][:-100]})


def test_a_dense_union_whose_offsets_are_not_aligned_is_refused():
    type_ids, offsets = pa.array([0, 0, 0], pa.int8()), pa.array([0, 1, 2], pa.int32())
    union = pa.UnionArray.from_dense(type_ids, offsets, [pa.array([7, 8, 9])])
    restore, (version, state) = pinframe.upload(union).__reduce__()
    # The stream gives each buffer's start and length, and the offsets follow the padded type ids.
    place, moved = struct.pack("<qq", 64, 12), struct.pack("<qq", 65, 12)
    assert state["ipc"].count(place) == 1
    with pytest.raises(pinframe.InputError):
        restore(version, state | {"ipc": state["ipc"].replace(place, moved)})


@pytest.mark.parametrize("rows", [slice(0, 5), slice(1, 5), slice(3, 4), slice(2, 2)])
def test_every_type_comes_back(rows):
    table = pinframe.upload(every_type())[rows]
    back = again(table).to_arrow()
    assert back.schema.equals(every_type().schema, check_metadata=True)
    assert back.to_pylist() == every_type().to_pylist()[rows]
    assert again(table["struct"]).to_arrow().equals(table["struct"].to_arrow())
    assert (again(table["struct"]).name, again(table[[]]).shape) == ("struct", (len(table), 0))


def test_polars_types_and_a_storage_type_come_back():
    assert_frame_equal(again(pinframe.upload(polars_types())).to_polars(), polars_types())
    metadata = {"ARROW:extension:name": "money", "pinframe:storage": "pinframe.int128"}
    source = pa.table([[bytes(16)]], pa.schema([pa.field("x", pa.binary(16), metadata=metadata)]))
    assert again(pinframe.upload(source)).to_arrow().equals(source, check_metadata=True)


def test_chunks_keep_their_dictionaries():
    chunks = [pa.array(it).dictionary_encode() for it in (["a", "b"], ["c"], ["c"], ["b", "a"])]
    lists = [pa.ListArray.from_arrays([0, len(it)], it) for it in chunks]
    for source in (chunks, lists):
        back = again(pinframe.upload(pa.chunked_array(source), merge=False))
        assert back.to_arrow().chunks == source


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("labels", [["n", "kind", "text"], [1, "a", 2.5]])
def test_pandas_labels_and_dtypes_come_back(index, labels):
    frame = frame_with(INDEXES[index]).set_axis(labels, axis=1)
    table, series = pinframe.upload(frame), frame[labels[0]]
    for cut in (lambda it: it, lambda it: it[2:5], lambda it: it.take([4, 0, 1])):
        pd.testing.assert_frame_equal(again(cut(table)).to_pandas(), cut(frame))
        for column in (pinframe.upload(series), table[str(labels[0])]):
            pd.testing.assert_series_equal(again(cut(column)).to_pandas(), cut(series))


def test_a_slice_pickles_only_its_own_rows():
    texts = [f"row {row:05} is longer than a view" for row in range(10_000)]
    lists = [[text] for text in texts]
    for source in (
        pa.array(texts),
        pa.array(texts, pa.string_view()),
        pa.array(lists, pa.list_(pa.string_view())),
        pa.array(lists, pa.list_view(pa.string())),
        pa.RunEndEncodedArray.from_arrays(np.arange(1, 10_001), texts),
        pd.DataFrame({"x": 1}, texts),
        pd.Series(1, texts),
    ):
        data = pinframe.upload(source)
        assert len(pickle.dumps(data[10:20])) < 4000
        # List views share their items unless they reach at most half of them.
        most = pickle.dumps(data[10 : 4000 if "ListView" in repr(data) else 9000])
        assert [f"row {it:05}".encode() in most for it in (5, 10, 9500)] == [False, True, False]
        assert b"row 00005" not in pickle.dumps(data.take([4, 6]))


def test_a_frame_opens_without_pandas_or_pyarrow(run_python):
    run_python(f"""
        import pickle, sys
        sys.modules.update(dict.fromkeys(["numpy", "pandas", "polars", "pyarrow"]))
        tables = pickle.loads(open({str(STORED)!r}, "rb").read())
        assert [len(it) for it in pickle.loads(pickle.dumps(tables))] == [2, 6, 6, 2]
    """)


def doubled(table):
    assert table.device == pinframe.default_device()
    return table.with_column("n", pinframe.col("n") * 2)


def test_a_spawned_worker_gets_a_table_and_returns_one(device):
    frame = frame_with(INDEXES["text"])
    table = pinframe.upload(frame, device=pinframe.Device("host"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        parts = pool.map_async(doubled, [table[:3], table[3:]]).get(100)
    assert parts[0].device == device
    back = pinframe.concat(parts).to_pandas()
    pd.testing.assert_frame_equal(back, frame.assign(n=frame["n"] * 2))


def test_a_copy_shares_and_a_deep_copy_does_not():
    device, frame = pinframe.Device(), frame_with(INDEXES["levels"])
    table = pinframe.upload(frame, device=device)
    for data in (table, table["n"]):
        used = device.statistics().device.used
        shallow = copy.copy(data)
        assert device.statistics().device.used == used
        deep, same = copy.deepcopy([data, data])
        assert device.statistics().device.used > used
        assert (deep is same, type(deep), deep.device) == (True, type(data), device)
        assert deep.to_pandas().equals(data.to_pandas())
        assert shallow.to_pandas().equals(data.to_pandas())
        del deep, same
