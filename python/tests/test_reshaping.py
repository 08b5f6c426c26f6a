"""Tables and columns change on the device as pyarrow changes them."""

import datetime
import itertools
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import pinframe


@pytest.fixture(scope="module")
def flights(root):
    return pq.read_table(root / "datasets/flights.parquet")[:5000].combine_chunks()


@pytest.fixture(params=["merged", "in chunks"])
def table(request, flights):
    chunks = pa.Table.from_batches(flights.to_batches(max_chunksize=999))
    return pinframe.upload(chunks, merge=request.param == "merged")


@pytest.mark.parametrize(
    "rows", [slice(3, 2500), slice(-7, None), slice(0, 0), slice(9, 2), slice(5000, 9999)]
)
def test_a_slice(table, flights, rows):
    assert table[rows].to_arrow().to_pylist() == flights.to_pylist()[rows]
    assert table["tailnum"][rows].to_arrow().to_pylist() == flights["tailnum"].to_pylist()[rows]


def test_take_and_filter_accept_any_column(table, flights):
    for indices in ([4999, 0, 0], np.array([5, 1], "u1"), pa.array([1, None])):
        assert table.take(indices).to_arrow().equals(flights.take(indices))
    assert table.take([]).shape == table[:0].filter([]).shape == (0, 19)
    late = pc.greater(flights["dep_delay"], 30)
    for mask in (late, pinframe.upload(late), late.fill_null(False).to_numpy()):
        assert table.filter(mask).to_arrow().equals(flights.filter(late))
    delays = table["dep_delay"]
    assert delays.filter(delays.is_valid()).to_arrow().equals(flights["dep_delay"].drop_null())


def test_columns_are_chosen_renamed_and_added(table, flights):
    assert table[["dest", "day"]].to_arrow().equals(flights.select(["dest", "day"]))
    assert table.drop(["day"]).to_arrow().equals(flights.drop_columns("day"))
    swapped = table.rename({"origin": "dest", "dest": "origin"})
    assert swapped["dest"].to_arrow().equals(flights["origin"])
    longer = table.with_column("row", np.arange(5000)).with_column("day", table["dest"])
    assert longer.column_names == [*flights.column_names, "row"]
    assert longer["day"].to_arrow().equals(flights["dest"])
    assert "row" in longer
    assert "row" not in table


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("f4"), pa.float32()])
def test_a_cast(table, flights, dtype):
    expected = flights["dep_delay"].cast("f4")
    assert table["dep_delay"].cast(dtype).to_arrow().equals(expected)
    assert table[["dep_delay"]].cast(dtype).to_arrow()[0].equals(expected)
    some = table.cast({"dep_delay": dtype}).to_arrow()
    assert some.equals(flights.set_column(5, "dep_delay", expected))


def test_a_cast_that_changes_a_value_must_be_asked_for():
    column = pinframe.upload([1, 300])
    with pytest.raises(pinframe.InputError, match="row 1"):
        column.cast("int8")
    assert column.cast("int8", lossy=True).to_numpy().tolist() == [1, 44]


def test_nulls_are_filled(table, flights):
    fills = {"dep_delay": 0, "tailnum": "none"}
    back = table.fill_null(fills).to_arrow()
    for name in flights.column_names:
        assert back[name].equals(
            flights[name].fill_null(fills[name]) if name in fills else flights[name]
        )
    day = datetime.date(2013, 1, 1)
    for value in (day, b"x", True, 2.5):
        filled = pinframe.upload(pa.nulls(1, pa.scalar(value).type)).fill_null(value)
        assert filled.to_arrow().to_pylist() == [value]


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
        (pa.opaque(pa.timestamp("s"), "moment", "test"), NOON, JUST_PAST_NOON),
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


def test_times_among_pythons_values_arrive_unchanged_or_not_at_all():
    lists = pinframe.upload(pa.nulls(1, pa.list_(pa.timestamp("us"))))
    assert lists.fill_null([pd.Timestamp(NOON)]).to_arrow().to_pylist() == [[NOON]]
    with pytest.raises(pinframe.InputError, match="nanoseconds"):
        lists.fill_null([JUST_PAST_NOON])
    late, zoned = [NOON, JUST_PAST_NOON], NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo"))
    for values in (
        *(late, np.array(late, object), [{"at": late}], [{JUST_PAST_NOON}], [pd.Timedelta(1)]),
        *([NOON.date(), NOON], [NOON, zoned], [zoned, NOON], [zoned.timetz()], [NOON, 5]),
    ):
        with pytest.raises(pinframe.InputError, match="a time would change"):
            pinframe.upload(values)
    for values in (
        [zoned, None, zoned.astimezone(datetime.timezone.utc)],
        [{"at": [NOON], "n": 1}],
    ):
        assert pinframe.upload(values).to_arrow().to_pylist() == values
    for typed in (np.datetime64(NOON), pa.scalar(NOON)):
        assert pinframe.upload([typed]).to_arrow().to_pylist() == [NOON]


def test_an_array_fills_a_column_of_lists():
    for values in ([1], [1, 2]):
        filled = pinframe.upload([[0], None]).fill_null(np.array(values))
        assert filled.to_arrow().to_pylist() == [[0], values]


def test_a_fill_passes_over_columns_whose_nulls_were_filtered_out():
    text = pa.array(["a", None, "b"])
    table = pinframe.upload(pa.table({"t": text, "d": text.dictionary_encode(), "n": [None, 1, 2]}))
    for rest in (table.filter(table["t"].is_valid()), table[:1]):
        assert rest.fill_null(0).to_arrow().to_pylist()[0] == {"t": "a", "d": "a", "n": 0}
    runs = pa.RunEndEncodedArray.from_arrays([1, 2], [1, None])
    filled = pinframe.upload(pa.table({"runs": runs, "t": ["a", "b"]})).fill_null(0)
    assert filled.to_arrow()["runs"].to_pylist() == [1, 0]


@pytest.mark.parametrize("fill", [0, NOON])
def test_one_fill_need_not_suit_the_columns_without_nulls(fill):
    whole = {"text": ["a", "b"], "flag": [True, False]}
    table = pinframe.upload(pa.table(whole | {"gaps": [fill, None]}))
    assert table.fill_null(fill).to_arrow().to_pydict() == whole | {"gaps": [fill, fill]}
    for misfit in (lambda: table.fill_null("none"), lambda: table.fill_null({"text": fill})):
        with pytest.raises(pinframe.InputError, match="column"):
            misfit()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_matrix(table, flights, order):
    names = ["dep_delay", "distance", "month"]
    matrix = table[names].matrix("float32", order=order)
    assert (matrix.shape, matrix.dtype) == ((5000, 3), "float32")
    back = matrix.to_numpy()
    assert back.flags[order]
    np.testing.assert_array_equal(back, flights.select(names).to_pandas().to_numpy("f4"))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda table: table["nope"], KeyError, "no column is called 'nope'"),
        (lambda table: table[0], TypeError, "a name"),
        (lambda table: table[::2], TypeError, "take"),
        (lambda table: table.slice(4999, 2), IndexError, "5000 rows"),
        (lambda table: table.slice(-1), IndexError, "5000 rows"),
        (lambda table: table.take([5000]), IndexError, "5000"),
        (lambda table: table.take([-1]), IndexError, "position 0"),
        (lambda table: table.take(table), TypeError, "one column"),
        (lambda table: table.filter([True]), ValueError, "5000"),
        (lambda table: table.filter(table["day"]), TypeError, "Boolean"),
        (lambda table: table.cast("float32"), TypeError, "carrier"),
        (lambda table: table["day"].cast("text"), ValueError, "float64"),
        (lambda table: table["dep_delay"].fill_null("a"), ValueError, "dep_delay"),
        (lambda table: table["dep_delay"].fill_null(None), ValueError, "None"),
        (lambda table: table[["dep_delay"]].matrix("int64"), ValueError, "dep_delay"),
        (lambda table: table.rename({"day": "month"}), ValueError, "one name"),
        (lambda table: table[["day", "day"]]["day"], ValueError, "2 columns"),
        (lambda table: table.with_column("x", [1]), ValueError, "5000"),
        (lambda _: pinframe.from_columns({"x": [1], "y": [1, 2]}), ValueError, "y"),
    ],
)
def test_a_mistake_raises_the_built_in_kind(table, call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(table)
    assert isinstance(caught.value, pinframe.Error)


def test_reprs_say_what_and_where_without_a_download(device):
    table = pinframe.from_columns({"x": [1.5] * 1000, "a\nb": ["a"] * 1000})
    where, before = device.info.selector, device.statistics().downloads.transfers
    assert repr(table).splitlines() == [
        f"pinframe.Table: 1,000 rows, 2 columns, 13.0 kB on {where}",
        "  x: float64",
        "  'a\\nb': Utf8",
    ]
    assert repr(table["x"]) == f"<pinframe.Column 'x': float64, 1,000 rows, 8.0 kB on {where}>"
    assert repr(table["x"].tensor()) == f"<pinframe.Tensor float64 (1000,) on {where}>"
    assert device.statistics().downloads.transfers == before
