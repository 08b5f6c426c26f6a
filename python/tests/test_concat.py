"""Tables and columns, one below another."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from test_arrow import every_type

import pinframe

INDEXES = {
    "range": pd.RangeIndex(6),
    "named range": pd.RangeIndex(10, 22, 2, name="id"),
    "integers": pd.Index([5, 3, 9, 1, 1, 0]),
    "text": pd.Index(list("abcdef"), name="key"),
    "days": pd.date_range("2024-01-01", periods=6, tz="Europe/Oslo", name="day"),
    "levels": pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]], names=["letter", None]),
}
CUTS = {
    "in order": lambda it: [it[:2], it[2:2], it[2:3], it[3:]],
    "swapped": lambda it: [it[3:], it[:3]],
    "twice": lambda it: [it, it],
    "taken": lambda it: [it.take(np.array([4, 0], "i1")), it[1:]],
    "alone": lambda it: [it],
    "empty": lambda it: [it[:0], it[:0]],
}


def frame_with(index):
    columns = {
        "n": pd.array([1, None, 3, 4, 5, 6], "Int64"),
        "kind": pd.Categorical(list("xyxyzz"), list("zyx"), ordered=True),
        "text": list("uvwxyz"),
    }
    return pd.DataFrame(columns, index)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("ignore_index", [False, True])
def test_labels_and_dtypes_follow_as_in_pandas(index, cut, ignore_index):
    frame = frame_with(INDEXES[index])
    for source, check in (
        (frame, pd.testing.assert_frame_equal),
        (frame["n"], pd.testing.assert_series_equal),
    ):
        joined = pinframe.concat(CUTS[cut](pinframe.upload(source)), ignore_index=ignore_index)
        expected = pd.concat(CUTS[cut](source), ignore_index=ignore_index)
        # pandas 2 infers the type of an empty level from values that no row has.
        options = {"check_index_type": "equiv" if len(expected) else False}
        check(joined.to_pandas(), expected, **options)
        check(joined[1:].to_pandas(), expected[1:], **options)


@pytest.mark.parametrize("merge", [True, False])
def test_every_type_and_the_first_metadata(merge):
    source = every_type()
    first, other = pinframe.upload(source), pinframe.upload(source.replace_schema_metadata())
    joined = pinframe.concat(iter([first[1:], other[other.column_names[::-1]]]), merge=merge)
    assert joined.num_chunks == (1 if merge else 2)
    assert joined.to_arrow().schema.equals(source.schema, check_metadata=True)
    assert joined.to_arrow().to_pylist() == source.to_pylist()[1:] + source.to_pylist()
    assert pinframe.concat([first[[]], other[[]]], merge=merge).shape == (10, 0)


def test_frames_of_different_uploads():
    plain, masked = pd.DataFrame({7: [1, 2]}), pd.DataFrame({7: pd.array([3], "Int64")}, [9])
    plain.attrs = {"unit": "m"}
    for frames in ([plain, masked], [masked, plain], [plain, plain]):
        joined, expected = pinframe.concat(map(pinframe.upload, frames)), pd.concat(frames)
        pd.testing.assert_frame_equal(joined.to_pandas(), expected)
        assert joined.to_pandas().attrs == expected.attrs
    series = [pd.Series([1], ["a"], name="x"), pd.Series([2], [0.5], name="y")]
    joined = pinframe.concat(map(pinframe.upload, series))
    pd.testing.assert_series_equal(joined.to_pandas(), pd.concat(series))


def test_a_field_is_nullable_if_any_is_and_categories_are_united():
    strict = pa.table([[1]], pa.schema([pa.field("x", pa.int64(), nullable=False)]))
    joined = pinframe.concat(map(pinframe.upload, [strict, pa.table({"x": [None, 2]})]))
    assert joined.to_arrow().equals(pa.table({"x": [1, None, 2]}))
    kinds = [pd.Categorical(["b"]), pd.Categorical(["a", "b"])]
    united = pinframe.concat(map(pinframe.upload, kinds)).to_pandas().array
    pd.testing.assert_extension_array_equal(united, pd.api.types.union_categoricals(kinds))


def ordered(categories):
    return pd.DataFrame({"x": pd.Categorical(["a"], categories, ordered=True)})


ONE = pd.DataFrame({"x": [1]})


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (ONE, ONE.astype(float), 'items 0 and 1, the column "x" has the types int64 and float64'),
        (ONE, ONE.assign(y=1), "item 1 has the column 'y', and item 0 lacks it"),
        (ONE, ONE.set_axis([[1], [2]]), "numbers of levels"),
        (ONE.rename_axis("i"), ONE.assign(i=1), "same level"),
        (ONE, ONE.set_axis(pd.Index([1], "int8")), "indexes differ.*ignore_index"),
        (ONE.astype("Int64"), ONE.astype("int64[pyarrow]"), "differing pandas dtypes"),
        (ordered(["a", "b"]), ordered(["b", "a"]), "order"),
        (ordered(["a"]), pd.DataFrame({"x": pd.Categorical(["a"])}), "ordered and unordered"),
        (*(pl.Series(["a"], dtype=pl.Enum(["a", it])) for it in "bc"), "Enum categories"),
        (*(pl.Series([1], dtype=it) for it in (pl.Int128, pl.UInt128)), "extension types"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
@pytest.mark.parametrize("merge", [True, False])
def test_what_differs_is_named(first, second, words, merge):
    with pytest.raises(pinframe.InputError, match=words):
        pinframe.concat([pinframe.upload(first), pinframe.upload(second)], merge=merge)


def test_wrong_items():
    table = pinframe.upload(ONE)
    for items in (table, None, [table, ONE], [table, table["x"]]):
        with pytest.raises(pinframe.WrongTypeError):
            pinframe.concat(items)
    for items in ([], [table, table.copy_to(pinframe.Device("host"))]):
        with pytest.raises(pinframe.InputError):
            pinframe.concat(items)
