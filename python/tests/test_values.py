"""Python's and NumPy's values, in lists and as fills, arrive unchanged or not at all."""

import datetime
import itertools
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pinframe

NOON = datetime.datetime(2013, 1, 1, 12)
JUST_PAST_NOON = pd.Timestamp(NOON) + pd.Timedelta(1, "ns")


@pytest.mark.parametrize(
    ("dtype", "fits", "misfit"),
    [
        (pa.timestamp("s"), NOON, NOON.replace(microsecond=1)),
        (pa.timestamp("us"), pd.Timestamp(NOON), JUST_PAST_NOON),
        (pa.timestamp("ns"), JUST_PAST_NOON, pd.NaT),
        (pa.timestamp("ms", "Asia/Tokyo"), NOON.replace(tzinfo=datetime.timezone.utc), NOON),
        (pa.date64(), NOON.date(), NOON),
        (pa.time32("s"), NOON.time(), datetime.time(microsecond=1)),
        (pa.duration("s"), datetime.timedelta(1), datetime.timedelta(milliseconds=1)),
        (pa.decimal128(5, 2), Decimal("1.5"), Decimal("1.555")),
        (pa.dictionary(pa.int8(), pa.timestamp("s")), NOON, Decimal(1)),
    ],
    ids=str,
)
def test_a_time_or_a_decimal_fills_any_unit_that_it_fits_exactly(dtype, fits, misfit):
    table = pinframe.upload(pa.table({"x": pa.nulls(1, dtype)}))
    for filled in (table.fill_null(fits)["x"], table["x"].fill_null(fits)):
        assert (filled.to_arrow().type, filled.to_arrow().to_pylist()) == (dtype, [fits])
    with pytest.raises(pinframe.InputError, match="column 'x' exactly"):
        table["x"].fill_null(misfit)


@pytest.mark.parametrize("fold", [0, 1])
def test_a_time_in_the_hour_that_a_zone_repeats_fills_as_its_instant(fold):
    local = datetime.datetime(2021, 11, 7, 1, 30, tzinfo=ZoneInfo("America/New_York"), fold=fold)
    for zone, given in itertools.product(
        ("UTC", "America/New_York"), (local, local.astimezone(datetime.timezone.utc))
    ):
        filled = pinframe.upload(pa.nulls(1, pa.timestamp("s", zone))).fill_null(given)
        assert filled.to_arrow()[0].value == local.timestamp()


def test_a_duration_of_numpy_keeps_its_unit():
    five = np.timedelta64(5, "ns")
    assert pinframe.upload(pa.nulls(1, pa.duration("ns"))).fill_null(five).to_arrow()[0].value == 5
    with pytest.raises(pinframe.InputError, match="Int64"):
        pinframe.upload([1, None]).fill_null(five)
    with pytest.raises(pinframe.InputError, match="could change"):
        pinframe.upload(pa.nulls(1, pa.duration("s"))).fill_null(np.timedelta64(5, "15s"))


LATE = [NOON, JUST_PAST_NOON]
ZONED = NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo"))
HALF_MASKED = np.ma.array([1, 2], mask=[False, True])
NO_TIME = np.datetime64("NaT", "s")
REQUIRED_TIME = pa.field("at", pa.timestamp("s"), nullable=False)
TEXT_MAP = pa.map_(pa.string(), pa.string())
LABELLED = pa.struct({"a": pa.dictionary(pa.int8(), pa.string())})
AB = [("a", "1"), ("b", "2")]
NO_PAIR = pa.nulls(1, pa.list_(pa.int8(), 2))[0]


@pytest.mark.parametrize(
    "values",
    [
        *(LATE, np.array(LATE, object), [{"at": LATE}], [{JUST_PAST_NOON}], [pd.Timedelta(1)]),
        *([NOON.date(), NOON], [NOON, ZONED], [ZONED, NOON], [ZONED.timetz()], [NOON, 5]),
        [NOON.date(), np.float64(5.5)],
        [NOON.time(), np.int64(5)],
        [np.array([1], "m8[s]"), np.array([1], "m8[ms]")],
        [[datetime.timedelta(1)], np.array([1], "m8[ns]")],
        [np.array([5], "M8[10ms]")],
        [np.timedelta64(5, "15s")],
        np.array([5], "M8[10ms]"),
        np.array([2**40], "M8[D]"),
        np.array(["a\0b"]),
        np.array([b"a\0b"]),
        [{"at": NOON}, {b"at": NOON}],
        [HALF_MASKED],
        ["text", b"bytes"],
        [pd.DateOffset(day=3)],
    ],
)
def test_a_value_that_pyarrow_could_change_is_refused(values):
    with pytest.raises(pinframe.InputError, match="could change"):
        pinframe.upload(values)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([ZONED, None, ZONED.astimezone(datetime.timezone.utc)], [ZONED, None, ZONED]),
        ([{"at": [NOON], "n": 1}, {"n": 2}], [{"at": [NOON], "n": 1}, {"at": None, "n": 2}]),
        ([np.datetime64(NOON), np.datetime64("NaT", "us")], [NOON, None]),
        ([pa.scalar(NOON)], [NOON]),
        ([np.int8(1), 2.5, None, 3], [1, 2.5, None, 3]),
        ([np.float16(1.5)], [1.5]),
        ([np.str_("a\0b"), np.str_("c")], ["a\0b", "c"]),
        ([[1.5], np.array([1, 2])], [[1.5], [1, 2]]),
        ([np.array([NOON], "M8[s]"), None], [[NOON], None]),
        ([np.array(["a\0b"])], [["a\0b"]]),
        ([Decimal("1.5"), 2], [Decimal("1.5"), 2]),
        (np.array([NOON, "NaT"], "M8[s]"), [NOON, None]),
        (np.array([NOON], "M8[D]"), [NOON.date()]),
        (np.array(["a", "bc"]), ["a", "bc"]),
        (np.ma.array(["a", "b"], mask=[False, True]), ["a", None]),
        (np.ma.array([NOON, 5], object, mask=[False, True]), [NOON, None]),
        (HALF_MASKED, [1, None]),
    ],
)
def test_other_values_arrive(values, expected):
    assert pinframe.upload(values).to_arrow().to_pylist() == expected


def test_nan_is_a_value_among_other_numbers():
    back = pinframe.upload([1, float("nan"), np.float32("nan")]).to_arrow()
    assert back.is_nan().to_pylist() == [False, True, True]


def test_a_time_need_not_be_one_that_python_can_show():
    last = datetime.datetime(9999, 12, 31, 23, tzinfo=ZoneInfo("America/New_York"))
    assert pinframe.upload([last]).to_arrow()[0].value == int(last.timestamp()) * 10**6
    assert pinframe.upload([np.datetime64(2**40, "s")]).to_arrow()[0].value == 2**40


@pytest.mark.parametrize(
    ("dtype", "fits", "expected", "misfit"),
    [
        (pa.list_(pa.timestamp("us")), [pd.Timestamp(NOON)], [NOON], [JUST_PAST_NOON]),
        (pa.list_(pa.timestamp("s")), np.array([NOON], "M8[s]"), [NOON], np.array([1], "M8[ms]")),
        (pa.list_(pa.int64()), np.array([1]), [1], HALF_MASKED),
        (pa.list_(pa.int8()), [], [], [1.5]),
        (pa.large_list(pa.int8()), np.array([1, 2]), [1, 2], [300]),
        (pa.list_(pa.float32(), 2), (3, 4.5), [3, 4.5], [3]),
        (pa.list_(pa.string()), ["a", None], ["a", None], [b"a"]),
        (pa.list_(pa.list_(pa.string())), [["ab"]], [["ab"]], ["ab"]),
        (pa.struct({"a": pa.int8(), "b": pa.string()}), {"a": 1}, {"a": 1, "b": None}, {"c": 1}),
        (pa.map_(pa.string(), pa.int8()), [("a", 1)], [("a", 1)], [("a", 1.5)]),
        (pa.map_(pa.string(), pa.int8()), {"a": 1}, [("a", 1)], {"a": 1.5}),
        (pa.list_(pa.int64()), [2, 1], [2, 1], pd.Series([2, 1]).sort_values()),
        (pa.list_(pa.float64(), 2), np.ones(2), [1, 1], np.ones((2, 1))),
        (pa.list_(pa.field("item", pa.int8(), nullable=False)), [1], [1], [None]),
        (pa.struct([pa.field("a", pa.int8(), nullable=False)]), {"a": 1}, {"a": 1}, {}),
        (pa.list_(REQUIRED_TIME), np.array([NOON], "M8[s]"), [NOON], np.array([NO_TIME])),
        (pa.list_(REQUIRED_TIME), [pa.scalar(NOON, "timestamp[s]")], [NOON], [pa.scalar(NO_TIME)]),
        (pa.struct([REQUIRED_TIME]), {"at": NOON}, {"at": NOON}, {"at": NO_TIME}),
        (pa.list_(LABELLED), [None, {"a": "x"}], [None, {"a": "x"}], [None]),
        (TEXT_MAP, AB, AB, [("a", "1"), None]),
        (TEXT_MAP, AB[::-1], AB[::-1], [{"key": "a", "val": "1"}]),
        (pa.list_(TEXT_MAP), [{}], [[]], [""]),
        (pa.list_(pa.int64()), [np.int64(1)], [1], [np.ones(1, "int64")]),
        (pa.list_(NO_PAIR.type), [[1, 2], None], [[1, 2], None], [NO_PAIR]),
        (pa.list_(TEXT_MAP), [AB, None], [AB, None], [[None]]),
        (pa.map_(pa.string(), pa.string(), keys_sorted=True), dict(AB), AB, dict(AB[::-1])),
    ],
    ids=str,
)
def test_a_list_or_a_dict_fills_any_type_that_it_fits_exactly(dtype, fits, expected, misfit):
    column = pinframe.upload(pa.nulls(1, dtype))
    filled = column.fill_null(fits).to_arrow()
    assert (filled.type, filled.to_pylist()) == (dtype, [expected])
    with pytest.raises(pinframe.InputError, match="exactly"):
        column.fill_null(misfit)


def test_a_series_of_polars_is_no_number():
    series = pytest.importorskip("polars").Series([1])
    with pytest.raises(pinframe.InputError, match="exactly"):
        pinframe.upload(pa.nulls(1, pa.struct({"a": pa.int8()}))).fill_null({"a": series})


def test_a_misfit_inside_runs_does_not_abort():
    runs = pa.RunEndEncodedArray.from_arrays([1], pa.array([AB], TEXT_MAP))
    column = pinframe.upload(pa.ListArray.from_arrays([0, 1], runs, mask=pa.array([True])))
    with pytest.raises(pinframe.InputError, match="with a pyarrow scalar"):
        column.fill_null([[None]])


def test_an_array_fills_tensors_of_its_shape():
    def nulls(**order):
        return pinframe.upload(pa.nulls(1, pa.fixed_shape_tensor(pa.int64(), [2, 3], **order)))

    rows = np.arange(6).reshape(2, 3)
    for given in (rows, np.asfortranarray(rows)):
        assert nulls().fill_null(given).to_arrow().to_pylist() == [[0, 1, 2, 3, 4, 5]]
    for column, given in ((nulls(), rows.T), (nulls(permutation=[1, 0]), rows)):
        with pytest.raises(pinframe.InputError, match="exactly"):
            column.fill_null(given)


@pytest.mark.parametrize("other", [{"shape": [3, 2]}, {"shape": [2, 3], "permutation": [1, 0]}])
def test_a_table_checks_a_fill_against_each_tensor_that_is_stored_alike(other):
    kinds = [pa.fixed_shape_tensor(pa.int64(), [2, 3]), pa.fixed_shape_tensor(pa.int64(), **other)]
    table = pinframe.upload(pa.table([pa.nulls(1, kind) for kind in kinds], ["a", "b"]))
    flat = list(range(6))
    assert table.fill_null(flat).to_arrow().to_pylist() == [{"a": flat, "b": flat}]
    with pytest.raises(pinframe.InputError, match="column 'b' exactly"):
        table.fill_null(np.reshape(flat, (2, 3)))


def test_uuids_arrive_and_fill():
    pytest.importorskip("pyarrow", minversion="24")
    first, second = UUID(int=1), UUID(int=2)
    column = pinframe.upload([first, None])
    assert column.fill_null(second).to_arrow().to_pylist() == [first, second]


def test_a_type_that_pyarrow_cannot_make_asks_for_a_scalar():
    labels = pa.DictionaryArray.from_arrays([0], pa.array(["a"], pa.string_view()))
    rows = pa.ListArray.from_arrays([0, 1, 1], labels, mask=pa.array([False, True]))
    column = pinframe.upload(rows)
    with pytest.raises(pinframe.InputError, match="with a pyarrow scalar"):
        column.fill_null(["a"])
    assert column.fill_null(rows[0]).to_arrow().to_pylist() == [["a"], ["a"]]


def test_a_scalar_of_an_extension_fills_where_pyarrow_can_repeat_it():
    scalar = pa.ExtensionArray.from_storage(pa.uuid(), pa.array([bytes(16)], pa.binary(16)))[0]
    column = pinframe.upload(pa.nulls(1, pa.uuid()))
    if int(pa.__version__.split(".")[0]) >= 21:
        assert column.fill_null(scalar).to_arrow().to_pylist() == [UUID(int=0)]
    else:
        with pytest.raises(pinframe.WrongTypeError, match="makes no array"):
            column.fill_null(scalar)


def test_a_day_of_numpy_fills_dates():
    filled = pinframe.upload(pa.nulls(1, pa.date32())).fill_null(np.datetime64(NOON, "D"))
    assert filled.to_arrow().to_pylist() == [NOON.date()]


def test_a_masked_fill_is_none():
    column = pinframe.upload([1.5, None])
    np.testing.assert_array_equal(column.to_numpy(fill=np.ma.masked), [1.5, np.nan])
    with pytest.raises(pinframe.InputError, match="None"):
        column.fill_null(np.ma.masked)


MIXED = [
    [NOON.date(), NOON],
    [NOON, 5],
    ["a", b"b"],
    [pd.Timedelta(1500, "ns")],
    [JUST_PAST_NOON],
    [NOON, ZONED],
    [1.5, True],
    [[NOON.date()], [NOON]],
    [{"at": "a"}, {"at": b"b"}],
]


@pytest.mark.parametrize("values", MIXED, ids=str)
def test_one_rule_refuses_lists_and_object_columns_by_name(values):
    series = pd.Series(values, dtype=object, name="mixed")
    frame = pd.DataFrame({"n": 1, "mixed": series})
    calls = [
        lambda: pinframe.from_columns({"mixed": values}),
        lambda: pinframe.from_columns({"n": frame["n"]}).with_column("mixed", values),
        lambda: pinframe.upload(series),
        lambda: pinframe.upload(frame),
        lambda: pinframe.load(frame),
        lambda: pinframe.upload(frame[["n"]].set_axis(pd.Index(series, dtype=object))),
    ]
    for call in calls:
        with pytest.raises(pinframe.Error, match="'mixed'"):
            call()


def test_categories_of_objects_follow_the_same_rule():
    kinds = pd.Categorical.from_codes([0, 1], pd.Index(["a", b"b"], object))
    with pytest.raises(pinframe.InputError, match="'kind'"):
        pinframe.upload(pd.DataFrame({"kind": kinds}))


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT], ids=str)
@pytest.mark.parametrize(
    "value", ["a", b"a", 1, 1.5, True, NOON, NOON.date(), Decimal("1.5"), datetime.timedelta(1)]
)
def test_an_object_columns_missing_values_are_nulls_at_any_depth(value, missing):
    columns = {"flat": [value, missing], "nested": [[value, missing], missing]}
    back = pinframe.upload(pd.DataFrame(columns, dtype=object)).to_arrow()
    assert back.to_pydict() == {"flat": [value, None], "nested": [[value, None], None]}


@pytest.mark.parametrize("kind", [pa.decimal128(5, 2), pa.decimal256(50, 2)])
def test_a_number_fills_decimals(kind):
    table = pinframe.from_columns({"x": pa.nulls(1, kind)})
    for fill in (0, 7, 1.5):
        assert table.fill_null(fill)["x"].to_arrow().to_pylist() == [Decimal(str(fill))]
    with pytest.raises(pinframe.InputError, match='"x"'):
        table.fill_null(0.001)
