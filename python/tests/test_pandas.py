"""pandas' frames come back as they went."""

import decimal
import json
import operator
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import pinframe

HOURS = pd.date_range("2013-03-10", periods=4, freq="h")


@pytest.fixture(autouse=True, params=["host", "device"])
def converter(request, monkeypatch):
    """The device converts only frames with many rows, unless it is told otherwise."""
    if request.param == "device":
        monkeypatch.setattr("pinframe._native.MIN_CONVERTED_ROWS", 1)


def every_dtype():
    return pd.DataFrame(
        {
            "int": np.arange(4, dtype="i2"),
            "float": [0.5, np.nan, -0.0, np.inf],
            "plain": [1.0, 2.0, 3.0, 4.0],
            "bool": [True, False, True, True],
            "text": ["a", None, "ü", ""],
            "nullable": pd.array([2**62 + 1, None, 3, 4], "Int64"),
            "full": pd.array([1, 2, 3, 4], "UInt8"),
            "maybe": pd.array([True, None, False, True], "boolean"),
            "Float": pd.array([1.5, None, 2, 3], "Float32"),
            "string": pd.array(["a", None, "b", "c"], "string"),
            "kind": pd.Categorical(["b", "a", None, "b"], ["c", "b", "a"], ordered=True),
            "coded": pd.Categorical([1, 2, 1, 2]),
            "naive": HOURS,
            "zoned": HOURS.tz_localize("UTC").tz_convert("America/New_York"),
            "gap": HOURS - HOURS[0],
            "month": pd.period_range("2013-01", periods=4, freq="M"),
            "span": pd.interval_range(0, 4),
            "price": [decimal.Decimal("1.50"), None, decimal.Decimal("2.25"), None],
            "arrow": pd.array([1, None, 3, 4], pd.ArrowDtype(pa.int8())),
        }
    )


INDEXES = [
    pd.RangeIndex(4),
    pd.RangeIndex(20, 0, -5, name="countdown"),
    pd.Index([7, 5, 5, 1]),
    pd.Index(list("wxyz"), name="key"),
    pd.DatetimeIndex(list(HOURS), tz="UTC", name="at"),
    pd.CategoricalIndex(list("abab")),
    pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["outer", None]),
]


def through(frame):
    return pinframe.upload(frame).to_pandas()


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: type(index).__name__)
def test_dtypes_and_the_index_come_back_and_follow_a_slice(index):
    frame = every_dtype().set_axis(index)
    table = pinframe.upload(frame)
    assert_frame_equal(table.to_pandas(), frame, check_exact=True, check_index_type=True)
    assert_frame_equal(table[1:3].to_pandas(), frame.iloc[1:3])
    assert_frame_equal(table.drop("int").to_pandas(), frame.drop(columns="int"))


@pytest.mark.parametrize(
    "labels", [pd.Index([3, 1]), pd.Index(["a", "b"], name="n"), INDEXES[-1][:2]], ids=str
)
def test_labels_come_back_and_take_a_new_one(labels):
    frame = pd.DataFrame(np.eye(2), columns=labels)
    table = pinframe.upload(frame)
    assert_frame_equal(table.to_pandas(), frame)
    longer = frame.copy()
    longer[("new", "") if labels.nlevels > 1 else "new"] = [1, 2]
    assert_frame_equal(table.with_column("new", [1, 2]).to_pandas(), longer)
    assert table.rename({table.column_names[0]: "new"}).to_pandas()["new"].tolist() == [1, 0]


def test_pandas_is_imported_only_when_it_is_needed(run_python):
    run_python("""
        import sys
        import pinframe
        table = pinframe.from_columns({"x": [1, 2]}).take([1])
        assert not {"numpy", "pandas", "pyarrow"} & set(sys.modules)
        assert table.to_pandas()["x"].tolist() == [2]
    """)


@pytest.mark.parametrize("library", ["pandas", "pyarrow"])
def test_a_missing_library_is_named(library, monkeypatch):
    table = pinframe.from_columns({"x": [1]})
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=f"needs {library}"):
        table.to_pandas()


def test_attrs_come_back():
    frame = pd.DataFrame({"x": [1]})
    frame.attrs["unit"] = "m"
    assert through(frame).attrs == {"unit": "m"}


def test_empty_frames_come_back():
    frame = pd.DataFrame({"x": [1], "y": pd.array([1], "Int8")})
    assert_frame_equal(through(frame[:0]), frame[:0])
    assert through(frame.set_axis(["a"])[[]]).index.tolist() == ["a"]
    assert through(frame[[]]).shape == (1, 0)


@pytest.mark.parametrize("name", every_dtype().columns)
def test_a_series_is_a_column(name):
    series = every_dtype()[name]
    assert_series_equal(pinframe.upload(series).to_pandas(), series)
    assert_series_equal(pinframe.upload(every_dtype())[name].to_pandas(), series)


def test_a_frame_with_a_column_called_dtype_is_still_a_table():
    assert pinframe.upload(pd.DataFrame({"dtype": [1], "type": [2], "tocsr": [3]})).shape == (1, 3)


def test_new_types_and_names_are_not_undone():
    table = pinframe.upload(every_dtype()[["full", "kind", "zoned"]].set_axis(INDEXES[3]))
    table = table.cast({"full": "float32"}).with_column("kind", [1, 2, 3, 4])
    back = table.rename({"zoned": "at", "key": "id"}).to_pandas()
    assert back.dtypes.to_dict() == {"full": "f4", "kind": "i8", "at": every_dtype().zoned.dtype}
    assert back.index.name == "id"


def test_an_index_is_no_feature_unless_it_is_selected():
    table = pinframe.upload(pd.DataFrame({"x": [1.0, np.nan]}, pd.Index([7, 8], name="id")))
    assert table.matrix("float32", fill=0).to_numpy().tolist() == [[1], [0]]
    assert table[["id", "x"]].matrix("float32", fill=0).to_numpy().tolist() == [[7, 1], [8, 0]]
    assert table.cast("float32").to_pandas().index.dtype == "i8"


def test_integers_with_nulls_are_not_rounded():
    back = through(pa.table({"x": [2**62 + 1, None], "y": pa.array([None, 1], pa.uint16())}))
    assert back.dtypes.to_dict() == {"x": "Int64", "y": "UInt16"}
    assert back.x[0] == 2**62 + 1


def test_every_cell_can_be_assigned():
    frame = every_dtype().dropna(axis="columns")
    back = through(frame)
    for position in range(frame.shape[1]):
        back.iloc[0, position] = frame.iloc[0, position] = frame.iloc[1, position]
    assert_frame_equal(back, frame)


@pytest.mark.parametrize("rows", [4, 1 << 18])
def test_a_column_that_is_there_twice_is_assigned_once(rows):
    column = pinframe.upload(np.arange(rows + 1))
    back = pinframe.from_columns({"a": column[:-1], "b": column[:-1], "c": column[1:]}).to_pandas()
    back.loc[1, "a"] = -1
    assert back[:2].to_dict("list") == {"a": [0, -1], "b": [0, 1], "c": [1, 2]}


@pytest.mark.parametrize("merge", [True, False])
def test_numbers_stay_in_the_downloads_memory(merge):
    device, values = pinframe.Device(), np.arange(1 << 20)
    source = pa.concat_tables([pa.table({"x": values, "y": values / 2})] * 2)
    table = pinframe.upload(source, device=device, merge=merge)
    table.to_pandas()
    before = device.statistics().host.used
    back = table.to_pandas()
    assert device.statistics().host.used - before >= source.nbytes
    assert_frame_equal(back, source.to_pandas())
    del back
    assert device.statistics().host.used == before


def test_an_index_is_known_where_a_tuple_names_the_columns_axis():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}, pd.Index([10, 25], name="k"))
    frame.columns.name = ("p", "q")
    table = pinframe.upload(frame)
    assert table.matrix("float32").shape == (2, 2)
    assert table.cast("float32").to_arrow()["k"].type == pa.int64()


@pytest.mark.parametrize("labels", [["a", "b"], [("a", "x"), ("b", "y")]])
def test_tuples_that_name_the_axes_come_back(labels):
    frame = pd.DataFrame([[1.0, 2.0]], pd.RangeIndex(5, 6, name=("r", ("s", 1))), pd.Index(labels))
    frame.columns.names = [("p", "q"), "plain"][: frame.columns.nlevels]
    assert_frame_equal(through(frame), frame)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([[2**53 + 1, None], [1]]),
        pa.array([{"n": 2**53 + 1}, {"n": None}]),
        pa.array(["a", None]).dictionary_encode(),
        pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
        pa.array([b"ab", None], pa.binary(2)),
    ],
    ids=lambda values: str(values.type),
)
@pytest.mark.parametrize("index", [pd.RangeIndex(100, 102), pd.Index([5, 3], name="k")])
def test_an_arrow_dtype_with_parameters_comes_back(values, index):
    columns = {0: pd.array([True, None]), 1: pd.arrays.ArrowExtensionArray(values)}
    frame = pd.DataFrame(columns, index)
    assert_frame_equal(through(frame), frame, check_exact=True)


def test_nested_integers_with_nulls_are_not_rounded():
    large = 2**53 + 1
    source = pa.table({"list": [[large, None], [1]], "struct": [{"n": large}, {"n": None}]})
    frame = pinframe.upload(source).to_pandas()
    assert [list(row) for row in frame["list"]] == source["list"].to_pylist()
    assert frame["struct"].tolist() == source["struct"].to_pylist()


ENTRY = {"name": "x", "field_name": "x", "pandas_type": "int64", "numpy_type": "int64"}


@pytest.mark.parametrize(
    "damage",
    [
        {"columns": [{"name": "x"}]},
        {"columns": [ENTRY | {"numpy_type": "bears"}]},
        {"columns": [ENTRY | {"numpy_type": 7}]},
        {"column_indexes": [{}]},
        {"column_indexes": [ENTRY, ENTRY]},
        {"index_columns": ["x"]},
        {"index_columns": [{"start": 0, "stop": 2, "step": 1}]},
    ],
)
@pytest.mark.filterwarnings("ignore:pandas")
def test_metadata_that_pyarrow_cannot_apply_costs_no_data(damage):
    text = json.dumps({"index_columns": [], "columns": []} | damage)
    table = pinframe.upload(
        pa.table({"x": [1, 2], "y": [2**53 + 1, None]}, metadata={"pandas": text})
    )
    frame = table.to_pandas()
    frame = frame.reset_index(drop="x" in frame)
    expected = pd.DataFrame({"x": [1, 2], "y": pd.array([2**53 + 1, None], "Int64")})
    assert_frame_equal(frame, expected, check_exact=True)


def test_an_unknown_dtype_warns_and_costs_nothing_else():
    frame = pd.DataFrame({"x": [1, 2], "n": pd.array([1, 2], "Int8")}, pd.Index([7, 5], name="k"))
    source = pa.table(frame)
    metadata = source.schema.pandas_metadata
    metadata["columns"][0]["numpy_type"] = "bears"
    table = pinframe.upload(source.replace_schema_metadata({"pandas": json.dumps(metadata)}))
    with pytest.warns(UserWarning, match="'bears' of the column 'x'") as caught:
        assert_frame_equal(table.to_pandas(), frame)
    assert caught[0].filename == __file__


def test_a_bug_of_pinframe_is_no_warning(monkeypatch):
    def broken_once(*_):
        monkeypatch.undo()
        raise KeyError("a bug")

    table = pinframe.upload(pd.DataFrame({"x": [[1]]}, pd.Index([7], name="k")))
    monkeypatch.setattr("pinframe._pandas.dtypes._without_views", broken_once)
    with pytest.raises(KeyError, match="a bug"):
        table.to_pandas()


def test_metadata_that_pandas_did_not_write_is_left_alone():
    source = pa.table({"x": [1, 2]}, metadata={"pandas": "[bears]"})
    table = pinframe.upload(source)[1:].cast("int8")
    assert table.to_arrow().schema.metadata == source.schema.metadata
    assert table.to_pandas().x.tolist() == [2]


def test_a_new_column_inherits_nothing_from_one_that_is_gone():
    frame = pd.DataFrame({"x": [0.1], "n": pd.array([1], "Float32")}, pd.Index([7], name="id"))
    table = pinframe.upload(frame)
    for narrowed in (table[["x"]], pinframe.upload(pa.table(frame).select(["x"]))):
        back = narrowed.rename({"x": "n"}).to_pandas().reset_index(drop=True)
        assert_frame_equal(back, pd.DataFrame({"n": [0.1]}))
    again = table.drop(["id", "n"]).with_column("id", [2.0])
    assert again.matrix("float64").to_numpy().tolist() == [[0.1, 2]]


@pytest.mark.parametrize("keys", [["nullable"], ["full"], ["string"], ["text", "nullable"]])
def test_a_nullable_index_is_exact(keys):
    frame = every_dtype()[["plain", *keys]].set_index(keys)
    assert_frame_equal(through(frame), frame, check_exact=True)


@pytest.mark.parametrize("keys", [["k"], ["k", "text"]])
def test_an_arrow_backed_index_is_exact(keys):
    large = pd.array([2**53 + 1, None], "int64[pyarrow]")
    frame = pd.DataFrame({"k": large, "text": ["a", "b"], "x": [1, 2]}).set_index(keys)
    assert_frame_equal(through(frame), frame, check_exact=True)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([[2**53 + 1, None], []]),
        pa.array([1, None], pa.time64("ns")),
        pa.array(["a", None]),
        pa.array(["a", None]).dictionary_encode(),
        pa.array([b"ab", None], pa.binary(2)),
    ],
    ids=lambda it: str(it.type),
)
def test_an_arrow_backed_index_keeps_its_type(values):
    frame = pd.DataFrame({"x": [1, 2]}, pd.Index(pd.arrays.ArrowExtensionArray(values), name="k"))
    index = through(frame).index
    assert (index.name, pa.array(index.array)) == ("k", values)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int64[pyarrow]", ["007", "08"]),
        ("int64[pyarrow]", [[1], [2]]),
        ("int64[pyarrow]", [1.5, 2.5]),
        ("float32[pyarrow]", [0.1, 16777217.0]),
        ("timestamp[s][pyarrow]", pa.array([1, 2], pa.timestamp("ms"))),
        ("timestamp[s][pyarrow]", pa.array([1, 2], pa.timestamp("s", "Asia/Tokyo"))),
        ("timestamp[s, tz=UTC][pyarrow]", pa.array([1, 2], pa.timestamp("s"))),
        ("Float32", [0.1, 16777217.0]),
        ("Int8", [1, 300]),
        ("string", [7, 8]),
    ],
)
def test_a_replaced_column_or_index_is_not_cast_to_the_dtype_that_it_had(dtype, values):
    old, new = pd.Index([1, 2], dtype=dtype, name="k"), pa.array(values)
    source = pa.table(pd.DataFrame({"x": old.array}, old))
    frame = pinframe.upload(source.set_column(0, "x", new).set_column(1, "k", new)).to_pandas()
    assert (pa.array(frame.x), pa.array(frame.index)) == (new, new)


def test_levels_that_pandas_cannot_hold_come_back_as_columns():
    keys = {"k": pd.array([1, 2], "int64[pyarrow]"), "j": ["a", "b"]}
    source = pa.table(pd.DataFrame({"x": [1, 2]} | keys).set_index(["k", "j"]))
    table = pinframe.upload(source.set_column(1, "k", pa.array([[1], [2]])))
    with pytest.warns(UserWarning, match="'k', 'j'.*new index"):
        frame = table.to_pandas()
    assert (list(frame.index), list(frame["x"]), list(frame["j"])) == ([0, 1], [1, 2], ["a", "b"])
    assert list(map(list, frame["k"])) == [[1], [2]]
    assert table.to_arrow()["k"].to_pylist() == [[1], [2]]


@pytest.mark.parametrize(("dtype", "since"), [("Int64", "18"), ("int64[pyarrow]", "23")])
def test_an_index_of_a_range_and_a_stored_level_is_exact(dtype, since):
    pytest.importorskip("pyarrow", minversion=since)
    frame = pd.DataFrame({"k": pd.array([2**53 + 1, None, 9], dtype), "x": [1.0, 2, 3]})
    appended = frame.set_index("k", append=True)
    for mixed in (appended, appended.swaplevel()):
        assert_frame_equal(through(mixed), mixed, check_exact=True)


@pytest.mark.parametrize("keys", [[], ["when"], ["x", "when"]])
@pytest.mark.parametrize("zone", ["Europe/Paris", "+02:00"])
def test_categories_keep_their_zone(keys, zone):
    when = pd.Categorical(HOURS.tz_localize(zone), ordered=True)[[2, 0, 2]]
    frame = pd.DataFrame({"x": [4, 9, 7], "when": when, "again": when})
    frame = frame.set_index(keys) if keys else frame
    assert_frame_equal(through(frame), frame, check_exact=True)


BINS = {
    "cut": pd.cut([1, 9, np.nan, 2], 3),
    "left": pd.cut([1, 9, 20, 2], [0, 2, 5, 10], right=False),
    "qcut": pd.qcut([1, 9, 5, 2], 2),
    "zoned": pd.cut(HOURS.tz_localize("Europe/Paris"), 2),
    "gaps": pd.cut(HOURS - HOURS[0], 2),
    "months": pd.Categorical(pd.PeriodIndex(["2020-03", None, "2020-01", "2020-03"], freq="M")),
    "weeks": pd.Categorical(pd.period_range("2020", periods=4, freq="2W-TUE"), ordered=True),
}


@pytest.mark.parametrize("keys", [[], ["bin"], ["x", "bin"]])
@pytest.mark.parametrize("kind", BINS)
def test_categories_of_intervals_and_periods_come_back(keys, kind):
    frame = pd.DataFrame({"x": [4, 9, 7, 1], "bin": BINS[kind], "again": BINS[kind]})
    frame = frame.set_index(keys) if keys else frame
    assert_frame_equal(through(frame), frame, check_exact=True)
    assert_frame_equal(pinframe.load(frame).to_pandas(), frame, check_exact=True)
    assert_frame_equal(pinframe.upload(frame).slice(1, 2).to_pandas(), frame.iloc[1:3])
    series = frame["again"].reset_index(drop=True)
    assert_series_equal(pinframe.upload(series).to_pandas(), series)


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("kind", ["cut", "months"])
def test_chunks_of_such_categories_hold_each_once(kind, merge):
    frame = pd.DataFrame({"bin": BINS[kind]})
    parts = [pinframe.upload(frame).to_arrow() for _ in range(2)]
    back = pinframe.upload(pa.concat_tables(parts), merge=merge).to_pandas()
    assert_frame_equal(back, pd.concat([frame, frame], ignore_index=True))


def test_a_column_that_replaced_such_categories_keeps_its_own_values():
    table = pinframe.upload(pd.DataFrame({"bin": BINS["months"]})).to_arrow()
    for values in (pa.array([1, 2, 3, 4]), pa.array(list("abab")).dictionary_encode()):
        back = through(table.set_column(0, "bin", values))
        assert back["bin"].tolist() == values.to_pylist()


@pytest.mark.parametrize("text", [pa.string(), pa.string_view()])
def test_a_dictionary_of_structs_is_refused(text):
    structs = pa.array([{"a": "x"}, {"a": "y"}], pa.struct({"a": text}))
    values = pa.DictionaryArray.from_arrays([1, None, 1], structs)
    table = pinframe.upload(pa.table({"x": values}))
    with pytest.raises(pinframe.WrongTypeError, match=r"no categories of struct.*'x'"):
        table.to_pandas()
    assert table.to_arrow()["x"].to_pylist() == [{"a": "y"}, None, {"a": "y"}]


@pytest.mark.parametrize("other", [pd.cut([900, 100, 500], 3), [9, 1, 5], ["c", "a", "b"]])
def test_levels_whose_names_are_positions_keep_their_own_categories(other):
    index = pd.MultiIndex.from_arrays([other, pd.cut([1, 9, 5], 3)], names=[1, 0])
    frame = pd.DataFrame({"x": [1, 2, 3]}, index)
    assert_frame_equal(through(frame), frame)


@pytest.mark.parametrize("keys", [pd.cut([1, 9, 5], 3), [9, 1, 5]])
@pytest.mark.parametrize(
    ("labels", "text"), [([0, 1], "1"), ([("a", "x"), ("a", "y")], "('a', 'y')")]
)
def test_an_index_may_be_named_after_a_column_whose_label_is_no_text(labels, text, keys):
    frame = pd.DataFrame([[1.5, 2.5], [3.5, 4.5], [5.5, 6.5]], columns=pd.Index(labels))
    frame.index = pd.Index(keys, name=labels[1])
    assert_frame_equal(through(frame), frame)
    assert pinframe.upload(frame).column_names[1:] == [text, "__index_level_0__"]
    assert frame.index.name == labels[1]


@pytest.mark.parametrize("keys", [pd.cut([1, 9], 2), [9, 1]])
@pytest.mark.parametrize("name", [np.nan, np.float32("nan"), pd.NA, pd.NaT])
def test_an_index_whose_name_is_missing_stays_the_index(name, keys):
    frame = pd.DataFrame([[1.5, 2.5], [3.5, 4.5]], pd.Index(keys, name=name), [1.5, np.nan])
    assert_frame_equal(through(frame), frame)


def test_an_empty_frame_with_categories_may_have_a_column_without_chunks():
    text = pd.arrays.ArrowExtensionArray(pa.chunked_array([], pa.string()))
    frame = pd.DataFrame({"kind": pd.Categorical([], ["a"]), "text": text})
    assert_frame_equal(through(frame), frame)


@pytest.mark.parametrize("keys", [[], ["kind"]])
def test_a_frame_without_rows_keeps_its_categories(keys):
    frame = pd.DataFrame({"kind": pd.Categorical(list("abab")), "bin": BINS["cut"], "x": 1})
    frame = (frame.set_index(keys) if keys else frame).iloc[:0]
    assert_frame_equal(through(frame), frame)
    assert_frame_equal(through(frame.drop(columns="bin")), frame.drop(columns="bin"))


def test_arrow_backed_text_keeps_its_dtype():
    frame = pd.DataFrame({"x": pd.array(["a", None], pd.ArrowDtype(pa.string()))})
    assert_frame_equal(through(frame), frame)


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_arrow_backed_times_get_back_the_unit_that_parquet_lacks(tmp_path, zone):
    times = pd.Index([1, 2], dtype=pd.ArrowDtype(pa.timestamp("s", zone)), name="k")
    frame = pd.DataFrame({"x": times.array}, times)
    frame.to_parquet(tmp_path / "frame.parquet")
    assert_frame_equal(pinframe.load(tmp_path / "frame.parquet").to_pandas(), frame)


def test_columns_of_one_name_keep_their_own_dtypes():
    columns = [[2**53 + 1, None], [1.5, 2.0], [3, 4], ["x", "y"]]
    frame = pinframe.upload(pa.table(columns, names=["a", "a", "b", "a"])).to_pandas()
    expected = pd.DataFrame(dict(enumerate([pd.array(columns[0], "Int64"), *columns[1:]])))
    assert_frame_equal(frame, expected.set_axis(["a", "a", "b", "a"], axis=1), check_exact=True)
    frame.iloc[0, 1] = 7.0
    assert frame.iloc[:, 1].tolist() == [7, 2]


def test_a_second_column_with_the_name_of_the_index_displaces_no_other():
    lists = pd.arrays.ArrowExtensionArray(pa.array([[1, None], [2]]))
    source = pa.table(pd.DataFrame({"a": lists}, pd.Index([5, 3], name="k")))
    frame = pinframe.upload(source.add_column(0, "k", pa.array([7, 8]))).to_pandas()
    assert [it.tolist() for _, it in frame.items()] == [[7, 8], [[1, None], [2]], [5, 3]]


@pytest.mark.parametrize("labels", [[True, False], [("a", True), ("a", False)]])
def test_boolean_labels_come_back(labels):
    frame = pd.DataFrame([[1, 2]], columns=pd.Index(labels))
    assert_frame_equal(through(frame), frame)


@pytest.mark.parametrize("names", [[1, 2], [1, 0], ["x", 0]])
def test_boolean_labels_come_back_from_levels_that_have_numbers_for_names(names):
    labels = pd.MultiIndex.from_tuples([("a", True), ("b", False)], names=names)
    frame = pd.DataFrame([[1, 2]], columns=labels)
    assert_frame_equal(through(frame), frame)


@pytest.mark.parametrize(
    "labels",
    [
        pd.CategoricalIndex(["a", "b"]),
        pd.period_range("2020", periods=2, freq="M"),
        pd.Index([0, "a"]),
        pd.MultiIndex.from_arrays([["a", "b"]]),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_labels_that_arrow_does_not_carry_come_back(labels):
    frame = pd.DataFrame([[1, 2]], columns=labels)
    assert_frame_equal(through(frame), frame)


@pytest.mark.parametrize("labels", [[3, 1], [True, False], [("a", True), ("a", False)]])
def test_a_files_labels_come_back(labels, tmp_path):
    frame = pd.DataFrame([[1, 2]], columns=pd.Index(labels))
    frame.to_parquet(tmp_path / "x.parquet")
    table = pinframe.load(tmp_path / "x.parquet")
    assert_frame_equal(table.to_pandas(), frame)
    assert_frame_equal(table[table.column_names[1:]].to_pandas(), frame.iloc[:, 1:])


def test_a_slice_ignores_the_range_of_other_rows():
    stale = pa.table(pd.DataFrame({"x": range(10)}, range(100, 110)))[3:6]
    assert pinframe.upload(stale)[1:].to_pandas().x.to_dict() == {0: 4, 1: 5}


@pytest.mark.parametrize(
    "make",
    [
        lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(2, 2, 3)),
        lambda: pa.array(["{}", None], pa.json_()),
        lambda: pa.RunEndEncodedArray.from_arrays([2], [7]),
    ],
    ids=["tensor", "json", "runs"],
)
def test_other_types_convert_as_in_pyarrow(make):
    pytest.importorskip("pyarrow", minversion="19")
    table = pinframe.upload(pa.table({"x": make(), "y": [1, 2]}))
    assert_frame_equal(table.to_pandas(), table.to_arrow().to_pandas())
    assert_series_equal(table["x"].to_pandas(), table.to_arrow().to_pandas()["x"])


def test_a_matrix_of_a_file_converts(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6).reshape(3, 2))
    rows = pinframe.load(tmp_path / "x.npy").to_pandas()["values"]
    assert [list(row) for row in rows] == [[0, 1], [2, 3], [4, 5]]


def test_a_value_that_pandas_cannot_hold_is_refused_by_column():
    table = pinframe.upload(pa.table({"x": [1], "at": pa.array([1], pa.time64("ns"))}))
    with pytest.raises(pinframe.InputError, match="'at'"):
        table.to_pandas()


@pytest.mark.parametrize("name", every_dtype().columns)
def test_pandas_own_arrays_are_columns(name):
    series = every_dtype()[name]
    for values in (series.array, pd.Index(series.array)):
        column = pinframe.upload(values)
        assert_series_equal(column.to_pandas(), series.rename(None))


@pytest.mark.parametrize("name", every_dtype().columns)
def test_a_column_takes_its_dtype_to_another_table(name):
    series, table = every_dtype()[name], pinframe.from_columns({"n": [1, 2, 3, 4]})
    for values in (series, pinframe.upload(every_dtype())[name]):
        assert_series_equal(table.with_column("x", values).to_pandas()["x"], series.rename("x"))


def test_big_endian_numbers_arrive():
    frame = pd.DataFrame({"n": np.array([1, 256], ">i4"), "x": np.array([0.5, np.nan], ">f8")})
    assert_frame_equal(through(frame), frame.astype({"n": "i4", "x": "f8"}))
    assert pinframe.upload(frame["n"]).to_numpy().tolist() == [1, 256]
    times = np.array(["2020-01-01"], ">M8[s]")
    assert pinframe.upload(times).to_arrow().to_pylist() == times.tolist()


@pytest.mark.parametrize("call", [pinframe.upload, pinframe.load, pinframe.load_batches])
@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "'a'"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "'1'"),
        (pd.DataFrame({"a\0b": [1]}), "NUL"),
        (pd.DataFrame({"a": [{"b\0c": 1}]}), "NUL"),
        (pd.DataFrame({"a": [1], "z": [1j]}), "'z'"),
        (pd.DataFrame({"a": [1], "z": pd.arrays.SparseArray([1])}), "'z'"),
        (pd.DataFrame({"a": [1], "z": [2**70]}), "'z'"),
        (pd.DataFrame({"a": [1, 2]}, pd.Index([1, "x"], name="z")), "'z'"),
    ],
)
def test_a_frame_that_arrow_cannot_hold_is_refused_by_column(call, frame, words):
    with pytest.raises(pinframe.Error, match=words):
        call(frame)


def test_a_frames_means_fill_its_nulls():
    frame = pd.DataFrame({0: [1.0, np.nan, 2], "n": [1, 2, 4], "b": [True, False, True]})
    frame["none"] = np.nan
    table, means = pinframe.upload(frame), frame.mean()
    assert_frame_equal(table.fill_null(means).to_pandas(), frame.fillna(means))
    assert table.fill_null({"n": 2.5})["n"].to_numpy().tolist() == [1, 2, 4]


def test_a_column_is_not_taken_for_one_value():
    frame = pd.DataFrame({"x": [1, 2], "text": ["a", "b"], "n": pd.array([1, None])})
    table = pinframe.upload(frame)
    for values in (table["x"], table["x"].tensor()):
        assert frame.assign(p=values)["p"].tolist() == [1, 2]
    for values in (table["text"], table["n"], table):
        with pytest.raises(TypeError):
            frame["p"] = values
    for compare in (operator.eq, operator.ne, operator.lt):
        assert compare(table["x"], 2).to_pandas().tolist() == compare(frame["x"], 2).tolist()
        with pytest.raises(TypeError):
            compare(table, 2)
    assert len({table, table}) == 1
