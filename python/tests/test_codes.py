"""Categories and text as tensors of codes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import pinframe
from pinframe import TensorSpec

WORDS = ["", "a", "twelve bytes", "thirteen byte", "thirteen bytf", "é" * 40, "a\0"]
TEXT_TYPES = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()]


def upload(*chunks):
    return pinframe.upload(pa.table({"x": pa.chunked_array(chunks)}), merge=False)["x"]


def test_a_categorical_gives_the_codes_that_pandas_has():
    series = pd.Series(pd.Categorical(["b", None, "c", "b"], categories=["c", "unused", "b"]))
    column = pinframe.upload(series)
    assert_array_equal(column.codes(fill=-1).to_numpy(), series.cat.codes.astype("i8"), strict=True)
    assert_array_equal(column.codes(dtype="float32").to_numpy(), [2, np.nan, 0, 2])
    assert column[2:].codes(dtype="uint8").to_numpy().tolist() == [0, 2]
    with pytest.raises(pinframe.InputError, match="row 1 of"):
        column.codes()


def test_categories_of_any_type_have_codes():
    binned = pd.Series(pd.cut([5, 25, 15], [0, 10, 20, 30]))
    assert pinframe.upload(binned).codes().to_numpy().tolist() == [0, 2, 1]


def test_an_enum_gives_the_order_of_its_type():
    polars = pytest.importorskip("polars")
    series = polars.Series("x", ["low", "high", None], polars.Enum(["high", "mid", "low"]))
    assert pinframe.upload(series).codes(fill=9).to_numpy().tolist() == [2, 0, 9]
    # A file's dictionary has only the values that it met, in their order.
    met = pa.array(["low", "high"]).dictionary_encode()
    field = pa.field("x", met.type, metadata={"_PL_ENUM_VALUES2": "4;high3;mid3;low"})
    table = pinframe.upload(pa.table([met], pa.schema([field])))
    assert table["x"].codes().to_numpy().tolist() == [2, 0]


def test_chunks_with_different_dictionaries_have_one_set_of_codes():
    column = upload(*(pa.array(list(it)).dictionary_encode() for it in ("bab", "cb", "ac")))
    assert column.codes().to_numpy().tolist() == [0, 1, 0, 2, 0, 1, 2]


def test_a_null_among_a_dictionarys_values_is_a_null():
    column = upload(pa.DictionaryArray.from_arrays([0, 1, None], ["a", None]))
    for categories in (None, ["a"]):
        assert column.codes(categories, fill=5).to_numpy().tolist() == [0, 5, 5]
        with pytest.raises(pinframe.InputError, match=r"row 1 of .* null"):
            column.codes(categories)


@pytest.mark.parametrize("arrow_type", TEXT_TYPES)
@pytest.mark.parametrize("encoding", ["plain", "dictionary", "runs"])
def test_text_of_any_layout_is_looked_up(arrow_type, encoding):
    values = pa.array([*WORDS, "other", "another long value", None], arrow_type)
    expected = np.random.default_rng(0).integers(0, len(values), 5000)
    if encoding == "plain":
        rows = pa.array([values[it].as_py() for it in expected], arrow_type)
    elif encoding == "dictionary":
        rows = pa.DictionaryArray.from_arrays(expected.astype("u1"), values)
    else:
        expected = np.arange(len(values)).repeat(500)
        rows = pa.RunEndEncodedArray.from_arrays(np.arange(1, 11) * 500, values)
    codes = upload(rows[:3], rows[3:2100], rows[2100:])[1:].codes(WORDS, unknown=-1, fill=-2)
    assert_array_equal(codes.to_numpy(), np.array([*range(7), -1, -1, -2])[expected[1:]])


def test_an_unknown_value_is_an_error_only_in_a_row():
    rows = pa.array(["a", "b", "a", "c"]).dictionary_encode()
    column = upload(rows[:2], rows[2:])
    assert column[:3].codes(["b", "a"]).to_numpy().tolist() == [1, 0, 1]
    with pytest.raises(pinframe.InputError, match=r"row 3 of column .x. is none .*`unknown`"):
        column.codes(["b", "a"])
    assert column.codes([], unknown=0).to_numpy().tolist() == [0] * 4


def test_integers_are_looked_up_by_their_values():
    signed, unsigned = upload(pa.array([-1, 5], pa.int8())), upload(pa.array([2**64 - 1, 5], "u8"))
    for categories, expected in [([5, -1], [[1, 0], [9, 0]]), ([5, 2**64 - 1], [[9, 0], [1, 0]])]:
        found = [it.codes(categories, unknown=9).to_numpy().tolist() for it in (signed, unsigned)]
        assert found == expected


def test_a_long_list_is_uploaded_once():
    device = pinframe.Device()
    categories = np.array([f"user {number}" for number in range(150_000)])
    expected = np.random.default_rng(0).integers(0, len(categories), 20_000)
    table = pinframe.upload(pa.table({"x": categories[expected]}), device=device)
    spec = TensorSpec.codes("x", categories, dtype="int32")
    assert_array_equal(table.tensor(spec).to_numpy(), expected.astype("i4"), strict=True)
    before = device.statistics().uploads
    assert_array_equal(table[5:].tensor(spec).to_numpy(), expected[5:])
    assert device.statistics().uploads == before
    assert_array_equal(table.copy_to(pinframe.Device("host")).tensor(spec).to_numpy(), expected)


def test_columns_without_values():
    assert upload(pa.array([], pa.string())).codes(["a"]).shape == (0,)
    assert upload(pa.array([], pa.string()).dictionary_encode()).codes().shape == (0,)
    assert upload(pa.nulls(2)).codes(["a"], fill=3).to_numpy().tolist() == [3, 3]


def test_a_code_is_never_rounded():
    column = upload(pa.array(range(300)).dictionary_encode())
    for dtype, row in (("int8", 128), ("bfloat16", 257)):
        with pytest.raises(pinframe.InputError, match=f"row {row} of"):
            column.codes(dtype=dtype)
        with pytest.raises(pinframe.InputError, match="300 categories"):
            column[:1].codes(range(300), dtype=dtype)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ([], {}, TypeError, "list of categories"),
        ([["a", "b", "a"]], {}, ValueError, '"a" twice, at the positions 0 and 2'),
        ([["a", None]], {}, ValueError, "null"),
        ([["a", 1]], {}, ValueError, "all text"),
        ([[1.5]], {}, ValueError, "all text"),
        ([[1, 2]], {}, TypeError, "integers, as the categories are"),
        (["ab"], {}, TypeError, "a list"),
        ([{"a", "b"}], {}, TypeError, "a list"),
        ([["a"]], {"unknown": -1, "dtype": "uint8"}, ValueError, "-1 cannot be a code"),
        ([["a"]], {"unknown": "a"}, ValueError, "integer"),
        ([["a"]], {"fill": "a"}, ValueError, "cannot fill"),
        ([], {"unknown": 0}, ValueError, "list of categories"),
    ],
)
def test_refusals(arguments, options, error, words):
    with pytest.raises(error, match=words) as raised:
        upload(pa.array(["a"])).codes(*arguments, **options)
    assert isinstance(raised.value, pinframe.Error)
