"""Null means one thing in every layout, and an extension type is never taken for its storage."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pinframe


@pytest.mark.parametrize(
    "array",
    [
        pa.array([7, None, None]),
        pa.DictionaryArray.from_arrays([0, 1, None], [7, None]),
        pa.RunEndEncodedArray.from_arrays([1, 3], [7, None]),
    ],
    ids=lambda array: str(array.type),
)
def test_each_call_sees_the_same_nulls(array):
    column = pinframe.upload(array)
    assert column.null_count == 2
    assert column.is_valid().to_numpy().tolist() == [True, False, False]
    assert column.fill_null(0).to_arrow().to_pylist() == [7, 0, 0]


def test_a_column_of_the_null_type_counts_fills_and_casts():
    table = pinframe.upload(pa.table({"fare": [2.5, None], "fee": pa.nulls(2)}))
    fee = table["fee"]
    assert (fee.null_count, fee.is_valid().to_numpy().tolist()) == (2, [False, False])
    assert table.fill_null(0).to_arrow().to_pydict() == {"fare": [2.5, 0], "fee": [0, 0]}
    for fill in (1.5, "none", datetime.date(2020, 1, 1), [1]):
        assert fee.fill_null(fill).to_arrow().to_pylist() == [fill, fill]
    assert table.cast("float32").to_arrow()["fee"] == pa.chunked_array([[None] * 2], pa.float32())
    assert table.matrix("float32", fill=-1).to_numpy().tolist() == [[2.5, -1], [-1, -1]]
    assert fee.to_numpy(fill=3).tolist() == [3, 3]
    assert np.isnan(fee.to_numpy()).all()


def periods(freq="M"):
    return pd.Series(pd.PeriodIndex(["2020-03", None], freq=freq), name="month")


@pytest.mark.parametrize(
    "call",
    [
        lambda table: table.fill_null(0),
        lambda table: table["month"].fill_null(np.int64(0)),
        lambda table: table["month"].fill_null(pa.scalar(0)),
        lambda table: table["month"].fill_null(pa.array(periods("D"))[0]),
        lambda table: table.cast("float64"),
        lambda table: table.matrix("float64"),
        lambda table: table["month"][:1].to_numpy(),
        lambda table: table["month"][:1].__dlpack__(),
        lambda table: pinframe.upload(np.arange(1000)).take(table["month"]),
    ],
)
def test_periods_are_not_their_ordinals(call):
    pytest.importorskip("pyarrow", minversion="21")
    with pytest.raises(pinframe.Error, match=r"pandas\.period"):
        call(pinframe.upload(periods().to_frame()))


@pytest.mark.parametrize(
    ("call", "arguments"), [("for_cudf", []), ("to_polars", []), ("fill_null", [0])]
)
def test_categories_of_periods_are_not_their_ordinals(call, arguments):
    table = pinframe.upload(periods().astype("category").to_frame())
    for rows in (table, table["month"]):
        with pytest.raises(pinframe.WrongTypeError, match="'month'"):
            getattr(rows, call)(*arguments)


def test_a_period_fills_only_periods():
    pytest.importorskip("pyarrow", minversion="21")
    march = pa.array(periods())[0]
    assert pinframe.upload(periods()).fill_null(march).to_pandas().tolist() == [periods()[0]] * 2
    with pytest.raises(pinframe.InputError, match="cannot fill"):
        pinframe.upload([1, None]).fill_null(march)


def test_periods_come_back_in_a_process_where_pandas_has_converted_none(run_python, tmp_path):
    periods().to_frame().to_parquet(path := tmp_path / "x.parquet")
    said = run_python(f"""
        import pinframe
        column = pinframe.load({str(path)!r})["month"]
        print(pinframe.from_columns({{"x": column}}).to_pandas().x[0])
    """)
    assert said.strip() == "2020-03"


def test_what_an_unknown_type_is_stored_as_is_no_value():
    opaque = pa.opaque(pa.timestamp("s"), "moment", "test")
    marked = pa.field("x", pa.timestamp("s"), metadata={"ARROW:extension:name": "test.moment"})
    for field in (pa.field("x", opaque), marked):
        table = pinframe.upload(pa.table([pa.nulls(1, field.type)], schema=pa.schema([field])))
        with pytest.raises(pinframe.InputError, match="'x'"):
            table.fill_null(datetime.datetime(2020, 1, 1))
        with pytest.raises(pinframe.WrongTypeError, match="'x'"):
            table.to_pandas()


def test_a_dictionary_of_an_extension_type_is_refused():
    bins = pa.table(pd.DataFrame({"bin": pd.cut([1, 9], 2)}))
    with pytest.raises(pinframe.InputError, match=r'"bin".*pandas\.interval'):
        pinframe.upload(bins)


def test_bytes_that_are_booleans_reach_pandas_as_booleans():
    table = pinframe.upload(pa.table({"x": pa.array([2, 0], pa.bool8())}))
    assert table.to_pandas()["x"].tolist() == [True, False]


def test_polars_wide_integers_reach_pandas_as_integers():
    pl = pytest.importorskip("polars")
    values = {"signed": [-(2**100), None, 0], "unsigned": [2**128 - 1, None, 0]}
    frame = pl.DataFrame(values, {"signed": pl.Int128, "unsigned": pl.UInt128})
    table = pinframe.upload(frame)
    assert table.to_pandas().to_dict("list") == values
    assert table.fill_null(7).to_polars().row(1) == (7, 7)
    with pytest.raises(pinframe.WrongTypeError, match="'signed'"):
        pinframe.upload(frame.select(pl.concat_list("signed"))).to_pandas()
