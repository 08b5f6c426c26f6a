"""Polars' frames come back as they went."""

import datetime
import decimal

import numpy as np
import pytest

import pinframe

pl = pytest.importorskip("polars")
from polars.testing import assert_frame_equal, assert_series_equal  # noqa: E402


def every_dtype():
    grades = pl.Enum(["low", "unused", "high"])
    columns = {
        "null": ([None] * 3, pl.Null),
        "bool": ([True, None, False], pl.Boolean),
        "int": ([1, None, -3], pl.Int8),
        "wide": ([2**100, None, -(2**127)], pl.Int128),
        "unsigned": ([2**128 - 1, None, 0], pl.UInt128),
        "float": ([0.5, None, float("nan")], pl.Float32),
        "price": ([decimal.Decimal("1.50"), None, decimal.Decimal(2)], pl.Decimal(5, 2)),
        "text": (["a", None, "longer than twelve bytes"], pl.String),
        "bytes": ([b"a", None, b""], pl.Binary),
        "grade": (["high", None, "low"], grades),
        "kind": (["b", None, "a"], pl.Categorical),
        "day": ([1, None, 3], pl.Date),
        "zoned": ([1, None, 3], pl.Datetime("ms", "Asia/Tokyo")),
        "gap": ([1, None, 3], pl.Duration("ns")),
        "time": ([datetime.time(1), None, datetime.time(2)], pl.Time),
        "nulls": ([[None], None, []], pl.List(pl.Null)),
        "wides": ([[2**100], None, []], pl.List(pl.Int128)),
        "grades": ([["low"], None, []], pl.List(grades)),
        "pairs": ([[1, 2], None, [3, 4]], pl.Array(pl.Int16, 2)),
        "struct": ([{"a": 1}, None, {"a": None}], pl.Struct({"a": pl.Int128, "b": pl.Null})),
    }
    return pl.DataFrame([pl.Series(name, *described) for name, described in columns.items()])


@pytest.mark.parametrize("rows", [slice(0, 3), slice(1, 3), slice(0, 0)])
def test_every_dtype_comes_back(rows):
    frame = every_dtype()[rows]
    if rows.start and pl.__version__.startswith("1.43."):
        # That version exports a slice of an Array with nulls as invalid Arrow.
        with pytest.raises(pinframe.InputError, match="FixedSizeList"):
            pinframe.upload(frame)
        frame = frame.drop("pairs")
    assert_frame_equal(pinframe.upload(frame).to_polars(), frame, check_exact=True)


@pytest.mark.parametrize("merge", [True, False])
def test_chunks_come_back(merge):
    frame = pl.concat([every_dtype(), every_dtype()[1:]], rechunk=False)
    assert_frame_equal(pinframe.upload(frame, merge=merge).to_polars(), frame)


@pytest.mark.parametrize("name", every_dtype().columns)
def test_a_series_is_a_column(name):
    series = every_dtype()[name]
    assert_series_equal(pinframe.upload(series).to_polars(), series)


def test_a_large_frame_comes_back_column_by_column():
    frame = every_dtype().select(pl.all().gather([0, 1, 2] * 10_000)).rename({"int": ""})
    table = pinframe.upload(frame)
    assert_frame_equal(table.to_polars(), frame)
    assert_frame_equal(pinframe.upload(table.to_arrow()).to_polars(), frame)
    with pytest.raises(pinframe.InputError, match="two columns called 'text'"):
        table[["text", "text"]].to_polars()


def test_dtypes_survive_reshaping():
    frame = every_dtype()
    table = pinframe.upload(frame)
    assert_frame_equal(table.take([2, 0]).to_polars(), frame[[2, 0]])
    assert_frame_equal(table.filter(table["int"].is_valid()).to_polars(), frame[[0, 2]])
    joined = pinframe.from_columns({name: table[name] for name in frame.columns})
    assert_frame_equal(joined.to_polars(), frame)


def test_pyarrow_reads_what_it_would_refuse_from_polars():
    back = pinframe.upload(every_dtype()).to_arrow()
    assert back["wide"][0].as_py() == (2**100).to_bytes(16, "little")
    assert_frame_equal(pinframe.upload(back).to_polars(), every_dtype())


def test_numbers_stay_in_the_downloads_memory():
    device, frame = pinframe.Device(), pl.DataFrame({"x": np.arange(1 << 20)})
    table = pinframe.upload(frame, device=device)
    table.to_polars()
    before = device.statistics().host.used
    back = table.to_polars()
    assert device.statistics().host.used - before >= 8 << 20
    assert_frame_equal(back, frame)


def test_it_needs_neither_pyarrow_nor_numpy(run_python):
    run_python("""
        import sys
        sys.modules.update(pyarrow=None, numpy=None, pandas=None)
        import pinframe, polars
        table = pinframe.upload(polars.DataFrame({"x": [1, None, 3]}))
        assert table.take([2, 1]).fill_null(0).to_polars()["x"].to_list() == [3, 0]
    """)


def test_nested_text_reaches_pandas():
    kinds = pl.Series([["a"], None], dtype=pl.List(pl.Categorical))
    frame = pl.DataFrame({"l": [["a"], None], "s": [{"b": [b"c"]}, None], "k": kinds})
    back = pinframe.upload(frame).to_pandas()
    assert (list(back.l[0]), list(back.s[0]["b"]), list(back.k[0])) == (["a"], [b"c"], ["a"])


def test_objects_are_refused():
    series = pl.Series("things", [object()], pl.Object)
    for source in (series, series.to_frame()):
        with pytest.raises(pinframe.WrongTypeError, match="things"):
            pinframe.upload(source)
    with pytest.raises(pinframe.WrongTypeError, match="things"):
        pinframe.load(series.to_frame())
