"""pandas' labels follow their rows, and only `to_pandas` shows them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import pinframe

INDEXES = {
    "default": pd.RangeIndex(5),
    "range": pd.RangeIndex(50, 0, -10),
    "named range": pd.RangeIndex(101, 106, name="id"),
    "row numbers": pd.Index([7, 5, 9, 1, 3]),
    "named": pd.Index([7, 5, 9, 1, 3], name="id"),
    "text": pd.Index(list("vwxyz")),
    "days": pd.date_range("2020-01-01", periods=5, name="id"),
    "levels": pd.MultiIndex.from_arrays([list("aabbc"), [4, 3, 2, 1, 0]], names=["id", None]),
}


@pytest.fixture(params=INDEXES)
def frame(request):
    columns = {"x": [30, 10, 50, 20, 40], "y": [0.5, np.nan, 2.5, 3.5, 4.5]}
    return pd.DataFrame(columns, INDEXES[request.param])


@pytest.fixture(params=["frame", "arrow", "chunks", "file", "batches"])
def table(request, frame, tmp_path):
    if request.param == "frame":
        return pinframe.upload(frame)
    if request.param == "arrow":
        return pinframe.upload(pa.table(frame))
    if request.param == "chunks":
        return pinframe.upload(pa.Table.from_batches(pa.table(frame).to_batches(2)), merge=False)
    frame.to_parquet(path := tmp_path / "x.parquet")
    if request.param == "file":
        return pinframe.load(path)
    return pinframe.upload(pinframe.load_batches(path, batch_bytes=32))


def assert_same(result, expected):
    if isinstance(expected, pd.Series):
        assert_series_equal(result.to_pandas(), expected, check_freq=False)
    else:
        assert_frame_equal(result.to_pandas(), expected, check_freq=False)


def test_labels_follow_every_choice_of_columns(table, frame):
    assert_same(table["x"], frame["x"])
    assert_same(table[["y"]], frame[["y"]])
    assert_same(table.drop(set(table.column_names) - {"x"}), frame[["x"]])
    assert_same(table["y"].fill_null(0), frame["y"].fillna(0))
    assert_same(table["y"].is_valid(), frame["y"].notna().rename(None))
    assert_same(table["x"].cast("int8"), frame["x"].astype("int8"))
    assert_same(table.for_cudf(), frame)
    joined = pinframe.from_columns({"x": frame["x"].to_numpy(), "y": table["y"]})
    assert_same(joined, frame)


def test_labels_follow_every_choice_of_rows(table, frame):
    mask = (frame["x"] > 15).to_numpy()
    for ours, theirs in ((table, frame), (table[["x"]], frame[["x"]]), (table["x"], frame["x"])):
        assert_same(ours[1:4], theirs.iloc[1:4])
        assert_same(ours.take([4, 0, 0]), theirs.iloc[[4, 0, 0]])
        assert_same(ours.filter(mask), theirs[mask])
        assert ours.filter([False] * 5).to_pandas().index.equals(theirs.index[:0])
        chained = ours[1:].filter(mask[1:]).take(np.array([2, 0, 1], "u1"))[1:].contiguous()
        assert_same(chained.copy_to(pinframe.Device("host")), theirs.iloc[[2, 3]])


def test_a_series_comes_back_to_its_own_rows(frame):
    ordered = frame.sort_values("x")
    ordered["z"] = pinframe.upload(ordered)["x"].to_pandas()
    assert ordered["z"].tolist() == ordered["x"].tolist()
    assert_same(pinframe.upload(ordered["y"]), ordered["y"])


def test_a_series_labels_follow_several_choices_of_rows(frame):
    chosen = pinframe.upload(frame["x"])[1:].take([3, 0, 1]).filter([True, False, True])
    assert_same(chosen.contiguous(), frame["x"].iloc[[4, 2]])


def test_a_null_index_gives_a_missing_label():
    back = pinframe.upload(pd.DataFrame({"x": [1, 2]}, range(10, 14, 2))).take([1, None])
    assert back.to_pandas().index.tolist() == [12, pd.NA]


def test_rows_that_never_had_labels_are_numbered_anew():
    table = pinframe.from_columns({"x": [1, 2, 3]})
    assert table.filter([False, True, True]).to_pandas().index.tolist() == [0, 1]


def test_a_frequency_lasts_while_it_holds():
    frame = pd.DataFrame({"x": range(5)}, INDEXES["days"])
    table = pinframe.upload(frame)
    assert_frame_equal(table[1:].to_pandas(), frame[1:], check_freq=True)
    assert table.take([0, 3, 4]).to_pandas().index.freq is None


def test_an_index_is_a_column_unless_it_is_row_numbers(table, frame):
    is_text = frame.index.inferred_type == "string"
    shown = ["id"] if "id" in frame.index.names else ["__index_level_0__"] if is_text else []
    for rows, expected in ((table, frame), (table.take([3, 1]), frame.iloc[[3, 1]])):
        assert rows.column_names == pa.table(rows).column_names == ["x", "y", *shown]
        assert rows.to_arrow().column_names == pa.schema(rows).names == ["x", "y", *shown]
        if shown == ["id"]:
            assert rows.to_arrow()["id"].to_pylist() == expected.index.get_level_values(0).tolist()
    assert table.matrix("float64").shape == (5, 2)


def test_consecutive_ids_reach_polars():
    pytest.importorskip("polars")
    frame = pd.DataFrame({"id": [101, 102, 103], "x": [1, 2, 3]}).set_index("id")
    back = pinframe.upload(frame).to_polars()
    assert back.to_dict(as_series=False) == {"x": [1, 2, 3], "id": [101, 102, 103]}


def test_row_numbers_do_not_make_rows_distinct():
    duckdb = pytest.importorskip("duckdb")
    frame = pd.DataFrame({"x": [1, 1, 0, 1, 1]})
    resident = pinframe.upload(frame[frame["x"] > 0])
    assert duckdb.sql("select distinct * from resident").fetchall() == [(1,)]
    assert resident.to_pandas().index.tolist() == [0, 1, 3, 4]


def test_a_series_is_aligned_with_the_rows(table, frame):
    ordered = frame.sort_values("x")
    for series in (ordered["x"], pinframe.upload(ordered["x"]), pinframe.upload(ordered)["x"]):
        assert_same(table.with_column("z", series), frame.assign(z=ordered["x"]))
        assert_same(table[:2].with_column("z", series), frame[:2].assign(z=ordered["x"]))
    mask = ordered["x"] > 25
    for given in (mask, pinframe.upload(mask)):
        assert_same(table.filter(given), frame[frame["x"] > 25])
        assert_same(table["x"].filter(given), frame["x"][frame["x"] > 25])


def test_a_series_that_cannot_be_aligned_is_refused(table, frame):
    x = frame["x"]
    for series, words in ((x.iloc[1:], "lacks"), (x.iloc[[0, 0, 1, 2, 3, 4]], "twice")):
        with pytest.raises(pinframe.InputError, match=f"'z'.*{words}"):
            table.with_column("z", series)
        with pytest.raises(pinframe.InputError, match=f"mask.*{words}"):
            table.filter(series > 0)
    for first in (x, table["x"]):
        with pytest.raises(pinframe.InputError, match=r"'z'.*index"):
            pinframe.from_columns({"x": first, "z": x.sort_values()})
        assert_same(pinframe.from_columns({"x": first, "y": frame["y"]}), frame)


def test_equal_labels_may_repeat():
    frame = pd.DataFrame({"x": [1, 2, 3]}, [7, 7, 5])
    assert_same(pinframe.upload(frame).with_column("z", frame["x"]), frame.assign(z=frame["x"]))


def test_positions_and_a_tables_own_columns_are_not_aligned(table, frame):
    assert_same(table.take(pd.Series([4, 0], [1, 0])), frame.iloc[[4, 0]])
    lagged = pinframe.from_columns({"now": table["x"][1:], "before": table["x"][:-1]})
    assert lagged.to_arrow().to_pydict() == {"now": [10, 50, 20, 40], "before": [30, 10, 50, 20]}
    reverse = table.with_column("z", table["x"].take([4, 3, 2, 1, 0]))
    assert reverse["z"].to_numpy().tolist() == [40, 20, 50, 10, 30]


def test_a_column_under_the_name_of_the_index_leaves_it(table, frame):
    values = [1.5] * 5
    changed = table.with_column("z", values).with_column("id", values)
    assert_same(changed, frame.assign(z=values, id=values))
    assert_same(changed.take([3]), frame.assign(z=values, id=values).iloc[[3]])
    assert changed.matrix("float64").shape == (5, 4)


@pytest.mark.parametrize("kind", ["named", "named range"])
def test_the_index_changes_only_where_its_column_is_named(kind):
    frame = pd.DataFrame({"x": range(5)}, INDEXES[kind])
    table = pinframe.upload(frame)
    assert_same(table.rename({"id": "key"}).drop("key"), frame.rename_axis("key"))
    assert_same(table.cast({"id": "int16"})[["x"]], frame.set_axis(frame.index.astype("int16")))
    assert_same(table[["id"]].cast("int16"), frame.index.to_frame().astype("int16"))


def test_labels_that_are_numbers_stay_numbers():
    frame = pd.DataFrame(np.eye(2))
    table = pinframe.upload(frame)
    assert_same(table.with_column("new", [1, 2]), frame.assign(new=[1, 2]))
    assert_same(table.rename({"0": "new"}), frame.rename(columns={0: "new"}))
    assert list(table.with_column("1", [1, 2]).to_pandas().columns) == [0, 1]
    assert table["1"].to_pandas().name == 1


def test_a_load_of_some_columns_keeps_the_labels(frame, tmp_path):
    frame.to_parquet(path := tmp_path / "x.parquet")
    for source in (path, frame, pa.table(frame)):
        choices = {"columns": ["y"], "rows": slice(1, 4)}
        whole, first = (
            pinframe.load(source, **choices),
            next(pinframe.load_batches(source, **choices)),
        )
        for table in (whole, first):
            assert table.column_names == ["y"]
            assert_same(table, frame[["y"]].iloc[1:4])
        if "id" in frame.index.names:
            table = pinframe.load(source, columns=["id", "x"])
            assert table.column_names == ["id", "x"]
            assert_same(table, frame[["x"]])


def test_a_load_keeps_two_ranges_apart():
    ranges = {"a": range(3), "b": range(10, 16, 2)}
    frame = pd.DataFrame(
        {"x": [1, 2, 3]}, pd.MultiIndex.from_arrays([*ranges.values()], names=[*ranges])
    )
    levels = [
        {"kind": "range", "name": name, "start": it.start, "stop": it.stop, "step": it.step}
        for name, it in ranges.items()
    ]
    metadata = {"pandas": json.dumps({"index_columns": levels, "columns": []})}
    source = pa.table({"x": [1, 2, 3]}, metadata=metadata)
    assert_same(pinframe.load(source), frame)
    assert_same(next(pinframe.load_batches(source, rows=slice(1, 3))), frame.iloc[1:3])
    assert pinframe.load(source, columns=["b"]).to_arrow().to_pydict() == {"b": [10, 12, 14]}


def test_files_whose_indexes_differ_still_give_their_columns(tmp_path):
    paths = [tmp_path / "filtered.parquet", tmp_path / "plain.parquet"]
    pd.DataFrame({"x": [1, 2, 3]}, [9, 4, 7]).to_parquet(paths[0])
    pd.DataFrame({"x": [4]}).to_parquet(paths[1])
    assert pinframe.load(paths, columns=["x"]).to_arrow().to_pydict() == {"x": [1, 2, 3, 4]}


@pytest.mark.filterwarnings("ignore:the index 'id' is left out")
def test_a_range_of_other_rows_is_no_column():
    stale = pa.table(pd.DataFrame({"x": range(5)}, INDEXES["named range"]))[2:]
    for table in (pinframe.upload(stale), pinframe.load(stale), *pinframe.load_batches(stale)):
        assert table.column_names == ["x"]
    with pytest.raises(pinframe.NoSuchColumnError, match="'id'"):
        pinframe.load(stale, columns=["id"])


def test_batches_pass_a_named_index_through_their_stream():
    frame = pd.DataFrame({"x": range(5)}, INDEXES["named range"])
    back = pa.table(pinframe.load_batches(frame, batch_bytes=16))
    assert back["id"].to_pylist() == frame.index.tolist()
    assert_frame_equal(back.to_pandas(), frame)


def test_choosing_a_column_does_not_read_or_write_the_frames_metadata(monkeypatch):
    table = pinframe.upload(pd.DataFrame(np.eye(50)).add_prefix("c"))
    for name in ("loads", "dumps"):
        monkeypatch.setattr(json, name, None)
    assert [len(table[name][1:]) for name in table.column_names] == [49] * 50


def test_columns_of_two_files_are_aligned(frame, tmp_path):
    frame.to_parquet(tmp_path / "a.parquet")
    frame.iloc[::-1].to_parquet(tmp_path / "b.parquet")
    first, second = (pinframe.load(tmp_path / f"{name}.parquet") for name in "ab")
    assert_same(first.with_column("z", second["x"]), frame.assign(z=frame["x"]))
    with pytest.raises(pinframe.InputError, match="'z'"):
        pinframe.from_columns({"x": first["x"], "z": second["x"]})


def test_a_load_of_a_resident_table_keeps_its_labels(frame):
    table, expected = pinframe.upload(frame).take([4, 2, 0, 1]), frame.iloc[[4, 2, 0, 1]]
    assert_same(pinframe.load(table, device=pinframe.Device("host")), expected)
    assert_same(pinframe.load(table, columns=["y"], rows=slice(1, 3)), expected[["y"]].iloc[1:3])
    parts = [batch.to_pandas() for batch in pinframe.load_batches(table, batch_bytes=32)]
    assert_frame_equal(pd.concat(parts), expected, check_freq=False)


def test_a_load_of_batches_that_would_lose_their_labels_is_refused():
    batches = pinframe.load_batches(pd.DataFrame({"x": range(5)}, INDEXES["row numbers"]))
    with pytest.raises(pinframe.InputError, match="upload"):
        pinframe.load(batches)
    assert pinframe.upload(batches).to_pandas().index.equals(INDEXES["row numbers"])


@pytest.mark.parametrize("rows", [slice(None), slice(2, 5), slice(3, 4), slice(9, None)])
def test_each_files_own_range_of_ids_arrives(tmp_path, rows):
    ranges = [range(101, 104), range(0), range(209, 200, -3)]
    frames = [pd.DataFrame({"x": np.array(it, int)}, pd.RangeIndex(it, name="id")) for it in ranges]
    paths = [tmp_path / f"{number}.parquet" for number in range(3)]
    for frame, path in zip(frames, paths, strict=True):
        frame.to_parquet(path)
    ids = [number for numbers in ranges for number in numbers][rows]
    table = pinframe.load(paths, rows=rows)
    assert table.to_arrow().to_pydict() == {"x": ids, "id": ids}
    assert table.to_pandas().index.tolist() == ids
    batches = pinframe.load_batches(paths, columns=["id", "x"], rows=rows, batch_bytes=16)
    assert pa.table(batches).to_pydict() == {"id": ids, "x": ids}


def test_a_readers_range_of_ids_is_not_dropped_in_silence():
    source = pa.table(pd.DataFrame({"x": range(5)}, INDEXES["named range"]))
    with pytest.warns(UserWarning, match="'id' is left out"):
        pinframe.load_batches(source.to_reader())
    with pytest.warns(UserWarning, match="'id' is left out"):
        pinframe.load(source.to_reader(), rows=slice(1, 3))


def test_a_series_keeps_an_index_that_arrow_cannot_hold():
    series = pd.Series([3, 4, 7], [1, 2, "All"], name="n")
    column = pinframe.upload(series)
    assert_same(column[1:], series.iloc[1:])
    assert_same(pinframe.from_columns({"n": series}).take([2, 0]), series.to_frame().iloc[[2, 0]])
    assert column.take([2, None]).to_pandas().index.fillna("none").tolist() == ["All", "none"]
    with pytest.raises(pinframe.WrongTypeError, match="the index"):
        pinframe.upload(series.to_frame())
    with pytest.raises(pinframe.WrongTypeError, match="MultiIndex"):
        pinframe.upload(INDEXES["levels"])
