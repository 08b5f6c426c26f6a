"""Tables and columns change on the device as pyarrow changes them."""

import datetime

import numpy as np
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


def test_a_fill_passes_over_columns_whose_nulls_were_filtered_out():
    text = pa.array(["a", None, "b"])
    table = pinframe.upload(pa.table({"t": text, "d": text.dictionary_encode(), "n": [None, 1, 2]}))
    for rest in (table.filter(table["t"].is_valid()), table[:1]):
        assert rest.fill_null(0).to_arrow().to_pylist()[0] == {"t": "a", "d": "a", "n": 0}
    runs = pa.RunEndEncodedArray.from_arrays([1, 2], [1, None])
    filled = pinframe.upload(pa.table({"runs": runs, "t": ["a", "b"]})).fill_null(0)
    assert filled.to_arrow()["runs"].to_pylist() == [1, 0]


@pytest.mark.parametrize("fill", [0, datetime.datetime(2013, 1, 1, 12)])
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
        (lambda table: table.take([-1]), IndexError, "position 0.*negative"),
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


def test_a_tensors_repr_says_what_and_where_without_a_download(device):
    tensor = pinframe.upload([1.5] * 1000).tensor()
    where, before = device.info.selector, device.statistics().downloads.transfers
    assert repr(tensor) == f"<pinframe.Tensor float64 (1000,) on {where}>"
    assert device.statistics().downloads.transfers == before
