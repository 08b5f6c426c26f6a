"""Expressions, reductions and top rows against Polars, on real tables and at the extremes."""

import datetime as dt
import math
import operator
import os
import random
import re
from decimal import Decimal

import pytest

import pinframe
from pinframe import col, lit, when

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
np = pytest.importorskip("numpy")

CASES = int(os.environ.get("PINFRAME_TEST_CASES", "40"))
INF, NAN = math.inf, math.nan
WORDS = [
    "",
    "a",
    "ab",
    "b",
    "näme",
    "LAX",
    "twelve bytes",
    "thirteen byte",
    "thirteen bytes, and more",
]
GRADES = ["low", "mid", "high", "best"]
INTEGERS = {
    f"{sign}{bits}": getattr(pl, f"{'UInt' if sign == 'u' else 'Int'}{bits}")
    for sign in "iu"
    for bits in (8, 16, 32, 64)
}
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def extremes_of(name):
    bits = int(name[1:])
    low, high = (0, 2**bits - 1) if name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return [low, low + 1, 0, 1, 2, 7, high - 1, high] + ([-1, -7] if low else [])


def mixed_frame(rng, rows):
    def column(values, dtype):
        return pl.Series([rng.choice([*values, None]) for _ in range(rows)], dtype=dtype)

    def ticks(dtype, step):
        return column([step * it + it % 3 for it in range(-9, 9)], pl.Int64).cast(dtype)

    floats = [0.0, -0.0, 0.1, -2.5, 7.0, 1e30, -1e-30, INF, -INF, NAN]
    cents = [Decimal(it) / 100 for it in (0, 5, -135, 250, 125, 99999, -1)]
    return pl.DataFrame(
        {
            name: column([1, 2, 3, 5] + ([-1, -4, 0] if name[0] == "i" else []), it)
            for name, it in INTEGERS.items()
        }
        | {
            "f32": column(floats, pl.Float32),
            "f64": column([*floats, 1.7e308, 5e-324], pl.Float64),
            "cents": column(cents, pl.Decimal(15, 2)),
            "fine": column(
                [Decimal("0.123456789012345678"), Decimal(-70), Decimal("2.5")], pl.Decimal(38, 18)
            ),
            "flag": column([True, False], pl.Boolean),
            "text": column(WORDS, pl.String),
            "label": column(WORDS, pl.Categorical),
            "grade": column(GRADES, pl.Enum(GRADES)),
            "day": ticks(pl.Date, 1),
            "at": ticks(pl.Datetime("us"), 40_000_000_000),
            "wait": ticks(pl.Duration("ms"), 30_000_000),
            "clock": column([dt.time(0), dt.time(9, 30), dt.time(23, 59, 59, 999999)], pl.Time),
        }
    )


def in_chunks(frame, rng):
    """Uploads a frame as slices of several chunks, with its text in one of the layouts."""
    arrow = pa.table(frame)
    if "text" in frame.columns:
        layout = rng.choice([pa.string(), pa.large_string(), pa.string_view()])
        text = pa.array(frame["text"].to_list(), layout)
        arrow = arrow.set_column(frame.columns.index("text"), "text", text)
    whole, grown = pinframe.upload(arrow), pinframe.GrowingTable()
    cuts = sorted(rng.randrange(len(frame) + 1) for _ in range(rng.choice([0, 1, 4])))
    for start, end in zip([0, *cuts], [*cuts, len(frame)], strict=True):
        grown.append(whole[start:end])
    return grown.snapshot()


class Builder:
    """Builds the same random expression from the same seed, with either library."""

    def __init__(self, library, seed):
        self.library, self.rng = library, random.Random(seed)

    def pick(self, depth, leaves, branches):
        return self.rng.choice(leaves if depth <= 0 else leaves[:1] + branches)()

    def column(self, *names):
        return lambda: self.library.col(self.rng.choice(names))

    def one_of(self, *values):
        return self.rng.choice(values)

    def choice(self, make, depth):
        started = self.library.when(self.boolean(depth - 1)).then(make(depth - 1))
        return started.otherwise(make(depth - 1) if self.rng.random() < 0.7 else None)

    def integer(self, depth):
        def inner():
            return self.integer(depth - 1)

        def binary():
            apply = self.one_of(
                operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod
            )
            return apply(inner(), inner() if self.rng.random() < 0.6 else self.one_of(0, 3, 300))

        return self.pick(
            depth,
            [self.column(*(name for name in INTEGERS if name != "u64"))],
            [
                binary,
                binary,
                lambda: 100 - inner(),
                lambda: inner().abs(),
                lambda: inner().fill_null(inner()),
                lambda: inner().clip(2, self.one_of(4, None)),
                lambda: inner().cast(self.one_of(pl.Int64, pl.Int16)),
                lambda: inner() * self.boolean(depth - 1),
                lambda: self.choice(self.integer, depth),
            ],
        )

    def real(self, depth):
        def inner():
            return self.real(depth - 1)

        def binary():
            apply = self.one_of(operator.add, operator.sub, operator.mul)
            return apply(
                inner(), self.one_of(inner, lambda: self.integer(depth - 1), lambda: 0.7)()
            )

        return self.pick(
            depth,
            [self.column("f32", "f64")],
            [
                binary,
                binary,
                lambda: self.one_of(operator.truediv, operator.floordiv, operator.mod)(
                    inner(), inner()
                ),
                lambda: self.integer(depth - 1) / self.integer(depth - 1),
                lambda: -inner().abs().sqrt(),
                lambda: inner().fill_null(self.one_of(0, 0.1)),
                lambda: inner().clip(-1, 2.5),
                lambda: inner().cast(pl.Float32),
                lambda: self.decimal(depth - 1) * 0.5,
                lambda: self.choice(self.real, depth),
            ],
        )

    def decimal(self, depth):
        def inner():
            return self.decimal(depth - 1)

        return self.pick(
            depth,
            [self.column("cents", "fine")],
            [
                lambda: self.one_of(operator.add, operator.sub, operator.mul)(inner(), inner()),
                lambda: self.one_of(operator.truediv, operator.floordiv, operator.mod)(
                    inner(), self.library.col("fine")
                ),
                lambda: inner() / self.one_of(3, Decimal("-0.7")),
                lambda: -inner() * self.library.col("i32"),
                lambda: self.choice(self.decimal, depth),
            ],
        )

    def time(self, depth):
        col = self.library.col
        return self.one_of(
            lambda: col("day") + self.duration(depth - 1),
            lambda: col("at") - self.duration(depth - 1),
            lambda: col("at").fill_null(col("day")),
            lambda: col("at").cast(pa.date32() if self.library is pinframe else pl.Date),
        )()

    def duration(self, depth):
        col = self.library.col
        return self.pick(
            depth,
            [self.column("wait")],
            [
                lambda: self.time(depth - 1) - col("at"),
                lambda: self.duration(depth - 1) * self.one_of(-3, 0.5),
                lambda: self.duration(depth - 1).abs() / col("i8"),
                lambda: self.duration(depth - 1) + dt.timedelta(hours=5),
            ],
        )

    def text(self, depth):
        def word():
            return self.library.lit(self.one_of(*WORDS))

        def inner():
            return self.text(depth - 1)

        return self.pick(
            depth,
            [self.column("text")],
            [lambda: inner().fill_null(word()), lambda: self.choice(self.text, depth)],
        )

    def boolean(self, depth):
        col, compare, less = self.library.col, self.one_of(*COMPARISONS), depth - 1

        def inner():
            return self.boolean(less)

        return self.pick(
            depth,
            [self.column("flag"), lambda: compare(col("i16"), 2)],
            [
                lambda: inner() & inner(),
                lambda: inner() | ~inner(),
                lambda: compare(inner(), inner()),
                lambda: compare(self.integer(less), self.integer(less)),
                lambda: compare(
                    self.real(less), self.one_of(lambda: self.real(less), lambda: 0.1)()
                ),
                lambda: compare(
                    self.decimal(less), self.one_of(lambda: self.decimal(less), lambda: 1)()
                ),
                lambda: compare(self.time(less), self.one_of(col("at"), dt.date(1970, 1, 2))),
                lambda: compare(col("clock"), dt.time(9, 30)),
                lambda: compare(self.text(less), self.one_of(col("text"), *WORDS)),
                lambda: compare(col("label"), self.one_of(col("text"), "b")),
                lambda: compare(col("grade"), self.one_of(*GRADES)),
                lambda: self.one_of(col("label"), self.text(less)).is_in(
                    ["a", "thirteen byte", "z"]
                ),
                lambda: self.integer(less).is_in([1, 5, 100]) | col("f64").is_in([NAN, 0.0]),
                lambda: self.integer(less).is_between(1, 3, self.one_of("both", "left", "none")),
                lambda: getattr(
                    self.text(less).str, self.one_of("starts_with", "ends_with", "contains")
                )(self.one_of("", "a", "byte")),
                lambda: self.real(less).is_nan(),
                lambda: self.any(less).is_null(),
                lambda: self.choice(self.boolean, depth),
            ],
        )

    def any(self, depth):
        kinds = [self.integer, self.real, self.decimal, self.time, self.duration, self.text]
        return self.one_of(self.boolean, self.boolean, *kinds)(depth)


def both(seed, kind="any", depth=3):
    return [getattr(Builder(library, seed), kind)(depth) for library in (pinframe, pl)]


def assert_same(ours, theirs, context=None):
    assert ours.dtype == theirs.dtype, context
    if ours.dtype == pl.Float64 and pl.__version__.startswith("1."):
        # Polars 1 does not always convert a decimal to the nearest float.
        theirs = ours.zip_with(ours.is_close(theirs, rel_tol=1e-15).fill_null(False), theirs)
    assert ours.eq_missing(theirs).all(), (
        context,
        pl.DataFrame({"a": ours, "b": theirs}).filter(ours.ne_missing(theirs)),
    )


def evaluated(table, expression):
    return table.with_column("result", expression)["result"].to_polars()


@pytest.mark.parametrize("seed", range(CASES))
def test_random_expressions_give_what_polars_does(seed):
    rng = random.Random(seed)
    frame = mixed_frame(rng, rng.choice([2, 33, 300, 2500]))
    table, compared = in_chunks(frame, rng), 0
    for case in range(20):
        ours, theirs = both(100 * seed + case, depth=rng.choice([1, 2, 3, 4]))
        try:
            result = evaluated(table, ours)
        except pinframe.OutOfRangeError as error:
            # Polars wraps around, so all that can be checked is that this row is the first.
            row = int(re.search(r"at row (\d+)", str(error))[1])
            evaluated(table[:row], ours)
            with pytest.raises(pinframe.OutOfRangeError, match="at row 0"):
                evaluated(table[row : row + 1], ours)
            continue
        try:
            expected = frame.with_columns(result=theirs)["result"]
        except pl.exceptions.PolarsError:
            # Polars also fails for a value that no row needs.
            continue
        assert_same(result, expected, theirs)
        compared += 1
    assert compared >= 8


@pytest.mark.parametrize("seed", range(CASES // 2))
def test_random_filters_reductions_and_top_rows_give_what_polars_does(seed):
    rng = random.Random(seed)
    frame = mixed_frame(rng, rng.choice([0, 1, 70, 9000])).with_row_index("row")
    table = in_chunks(frame, rng)
    ours, theirs = both(seed, "boolean", depth=1)
    kept = frame.filter(theirs)
    assert table.filter(ours)["row"].to_polars().to_list() == kept["row"].to_list()
    assert table.count(ours) == len(kept)

    questions = [(name, it) for name in frame.columns for it in ("count", "min", "max")]
    questions += [
        (name, it) for name in [*INTEGERS, "cents", "flag"] for it in ("sum", "mean", "std")
    ]
    questions += [
        ("flag", "any"),
        ("flag", "all"),
        ("wait", "sum"),
        ("fine", "sum"),
        ("f32", "sum"),
    ]
    answers = table.reduce(*(getattr(col(name), it)() for name, it in questions), where=ours)
    for (name, it), answer in zip(questions, answers, strict=True):
        expected = kept.select(getattr(pl.col(name), it)()).item()
        close = (
            pytest.approx(expected, 1e-5, nan_ok=True) if isinstance(expected, float) else expected
        )
        assert (answer, type(answer)) == (close, type(expected)), (name, it)

    for name in rng.sample(frame.columns, 5):
        k, is_top = rng.choice([0, 1, 10, 700, 10**6]), rng.random() < 0.5
        expected = frame.sort(name, descending=is_top, nulls_last=True, maintain_order=True).head(k)
        found = (table.top_k if is_top else table.bottom_k)(k, by=name)
        assert found["row"].to_polars().to_list() == expected["row"].to_list(), (name, k)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_at_their_extremes_are_exact_or_overflow(name):
    values = extremes_of(name)
    pairs = [(a, b) for a in values for b in values]
    frame = pl.DataFrame(pairs, {"a": INTEGERS[name], "b": INTEGERS[name]}, orient="row")
    table = pinframe.upload(frame)
    for apply in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod):
        divides = apply in (operator.floordiv, operator.mod)
        exact = [None if divides and b == 0 else apply(a, b) for a, b in pairs]
        fits = [it is None or min(values) <= it <= max(values) for it in exact]
        guarded = when(col("fits")).then(apply(col("a"), col("b")))
        result = evaluated(table.with_column("fits", fits), guarded).to_list()
        assert result == [it if fit else None for it, fit in zip(exact, fits, strict=True)]
        for row in [row for row, fit in enumerate(fits) if not fit][:6]:
            with pytest.raises(pinframe.OutOfRangeError, match="at row 0"):
                evaluated(table[row:], apply(col("a"), col("b")))
    assert table["a"].sum() == sum(values) * len(values)
    assert (table["a"].min(), table["a"].max()) == (min(values), max(values))


@pytest.mark.parametrize("compare", COMPARISONS)
def test_integers_compare_exactly_with_other_integers_and_floats(compare):
    floats = [2.0**63, -(2.0**63), 2.0**64, 2.0**53, 0.5, -1.0, INF, -INF]
    rows = [
        (a, b, c)
        for a in [*extremes_of("i64"), 2**53 + 1]
        for b in extremes_of("u64")
        for c in floats
    ]
    table = pinframe.upload(
        pl.DataFrame(rows, {"a": pl.Int64, "b": pl.UInt64, "c": pl.Float64}, orient="row")
    )
    for left, right in ["ab", "ac", "cb"]:
        expected = [compare(row["abc".index(left)], row["abc".index(right)]) for row in rows]
        assert evaluated(table, compare(col(left), col(right))).to_list() == expected
    assert evaluated(table, compare(col("c"), 2**53 + 1)).to_list() == [
        compare(c, 2**53 + 1) for _, _, c in rows
    ]


def test_decimals_use_all_38_digits_and_no_more():
    most, third = Decimal("9" * 20 + "." + "9" * 18), Decimal("0." + "3" * 18)
    table = pinframe.from_columns({"d": pa.array([third, most], pa.decimal128(38, 18))})
    assert evaluated(table, col("d") * third).to_list() == [
        Decimal("0." + "1" * 18),
        Decimal("33333333333333333300.000000000000000000"),
    ]
    assert evaluated(table, col("d") / col("d")).to_list() == [1, 1]
    assert evaluated(table, col("d") < 10**30).to_list() == [True, True]
    for expression in (
        col("d") + col("d"),
        col("d") * 2,
        col("d") / third,
        third / (col("d") - most),
    ):
        with pytest.raises(pinframe.OutOfRangeError, match="at row 1"):
            evaluated(table, expression)
    with pytest.raises(pinframe.OutOfRangeError, match="the total of"):
        table["d"].sum()


def test_an_overflow_matters_only_where_the_result_depends_on_it():
    table = pinframe.from_columns({"x": pa.array([1, 2**62, None])})
    small, scaled = col("x") < 10, col("x") * 4
    assert table.count((scaled > 0) & small) == table.count(small & (scaled > 0)) == 1
    assert evaluated(table, (scaled > 0) | ~small).to_list() == [True, True, None]
    assert table.reduce(scaled.sum(), where=small) == (4,)
    for ask in (
        lambda: table.count(scaled > 0),
        lambda: table.top_k(1, by=scaled),
        lambda: table.reduce(col("x").min(), scaled.max()),
    ):
        with pytest.raises(OverflowError, match=r'col\("x"\) \* 4.* at row 1'):
            ask()


def test_functions_of_floats_are_close_to_polars():
    frame = pl.DataFrame({"x": [0.0, -1.0, 0.3, 700.0, INF, NAN, None]})
    table = pinframe.upload(frame)
    for make in (
        lambda x: x.log(),
        lambda x: x.log(10),
        lambda x: x.exp(),
        lambda x: x**2.5,
        lambda x: 2**x,
    ):
        ours, theirs = evaluated(table, make(col("x"))), frame.select(make(pl.col("x"))).to_series()
        np.testing.assert_allclose(ours.to_numpy(), theirs.to_numpy(), rtol=1e-14)
        assert ours.null_count() == 1
    assert evaluated(table, lit(3) ** when(col("x") > 0).then(4).otherwise(1)).to_list() == [
        3,
        3,
        81,
        81,
        81,
        81,
        3,
    ]


def test_the_flights_answer_as_in_polars(root):
    path = root / "datasets/flights.parquet"
    flights = pinframe.load(path, filter=col("month") >= 11)
    late = flights.filter((col("arr_delay") - col("dep_delay") > 30) & ~(col("dest") == "LAX"))
    late = late.with_column("speed", col("distance") / col("air_time") * 60)

    c = pl.col
    expected = pl.read_parquet(path).filter(
        c("month") >= 11, c("arr_delay") - c("dep_delay") > 30, c("dest") != "LAX"
    )
    expected = expected.with_columns(speed=c("distance") / c("air_time") * 60)
    assert late["speed"].mean() == pytest.approx(expected["speed"].mean(), 1e-12)
    assert late["speed"].std() == pytest.approx(expected["speed"].std(), 1e-12)
    assert len({late["speed"].sum() for _ in range(5)}) == 1
    top = expected.sort("arr_delay", descending=True, maintain_order=True).head(10)
    assert late.top_k(10, by="arr_delay").to_polars().rows() == top.rows()
    assert flights["time_hour"].max() == pl.read_parquet(path)["time_hour"].max()


def test_ordered_categories_keep_their_order_and_the_rows_their_labels():
    pd = pytest.importorskip("pandas")
    grades = pd.Categorical(["high", None, "low", "best"], GRADES, ordered=True)
    frame = pd.DataFrame({"grade": grades, "x": [1, 2, 3, 4]}, index=[10, 20, 30, 40])
    table = pinframe.upload(frame)
    pd.testing.assert_frame_equal(
        table.filter(col("grade") > "mid").to_pandas(), frame.iloc[[0, 3]]
    )
    assert table.bottom_k(4, by="grade").to_pandas().index.tolist() == [30, 10, 40, 20]
    filled = table.with_column("filled", col("grade").fill_null("mid"))
    assert (
        filled["filled"].min(),
        filled["filled"].max(),
        filled.count(col("filled") < "high"),
    ) == ("low", "best", 2)
    with pytest.raises(pinframe.InputError, match='"worst" is not among the categories of "grade"'):
        table.filter(col("grade") > "worst")


def test_a_column_has_the_same_operators():
    table = pinframe.from_columns(
        {"a": [1, None, 3], "b": [10.0, 20.0, 30.0], "s": ["x", "yz", None]}
    )
    a, b = table["a"], table["b"]
    assert (a * b + 1).to_polars().to_list() == [11.0, None, 91.0]
    assert (np.float64(6) / a).to_polars().to_list() == [6.0, None, 2.0]
    assert (b - np.array([1, 2, 3])).clip(a, 20).to_polars().to_list() == [9.0, 18.0, 20.0]
    assert table.filter((a > 1) | table["s"].starts_with("y"))["b"].to_polars().to_list() == [
        20.0,
        30.0,
    ]
    assert (a.count(), a.sum(), (a == 1).any(), b.top_k(1).to_polars().item()) == (2, 4, True, 30.0)
    for value in (a, a == a, col("a"), col("a") > 1):
        with pytest.raises(TypeError, match="neither true nor false"):
            bool(value)


def test_times_are_compared_as_instants_and_nanoseconds_are_kept():
    pd = pytest.importorskip("pandas")
    start = pd.Timestamp("2024-03-01", tz="Europe/Paris")
    times = pa.array([start, start + pd.Timedelta(5)], pa.timestamp("ns", "Europe/Paris"))
    table = pinframe.from_columns({"at": times})
    assert table.count(col("at") > start + pd.Timedelta(1)) == 1
    assert table.count(col("at") >= dt.datetime(2024, 2, 29, 23, tzinfo=dt.timezone.utc)) == 2
    assert table["at"].min().isoformat() == "2024-03-01T00:00:00+01:00"
    with pytest.raises(pinframe.WrongTypeError, match='"at"'):
        table.count(col("at") > dt.datetime(2024, 1, 1))


def test_a_time_that_meets_text_names_the_remedy():
    table = pinframe.from_columns({"at": [dt.datetime(2024, 1, 1)], "day": [dt.date(2024, 1, 1)]})
    for wrong in (
        col("at") > "2024-01-01",
        lit("2024-01-01") < col("at"),
        col("day").is_between(lit("2024-01-01"), lit("2025-01-01")),
        col("day").is_in(["2024-01-01"]),
    ):
        with pytest.raises(pinframe.WrongTypeError, match="text is never read as a date"):
            table.filter(wrong)


def test_wrong_names_types_and_sizes_are_refused_even_without_rows():
    table = pinframe.from_columns({"x": [1], "s": ["a"], "items": [[1]]})[:0]
    with pytest.raises(pinframe.NoSuchColumnError, match="nope"):
        table.filter(col("nope") > 1)
    for wrong in (
        col("x"),
        col("s") > 1,
        col("s") + 1 > 0,
        col("items") == 1,
        ~col("x"),
        col("x").is_in(["a"]),
    ):
        with pytest.raises(pinframe.WrongTypeError):
            table.filter(wrong)
    with pytest.raises(pinframe.InputError, match="regular expression"):
        col("s").str.contains("a|b")
    doubled = col("x")
    for _ in range(200):
        doubled = doubled + doubled
    with pytest.raises(pinframe.InputError, match="at most 4096 parts"):
        table.with_column("y", doubled)
    assert table.count(col("items").is_null()) == 0


def test_a_category_that_the_keys_cannot_reach_overflows():
    keys, names = pa.array([0, None], pa.int8()), [f"e{it}" for it in range(200)]
    table = pinframe.from_columns({"o": pa.DictionaryArray.from_arrays(keys, names, ordered=True)})
    assert evaluated(table, col("o").fill_null("e127")).to_list() == ["e0", "e127"]
    with pytest.raises(pinframe.OutOfRangeError, match="at row 1"):
        evaluated(table, col("o").fill_null("e128"))


def test_a_fine_duration_is_rounded_down_beside_a_literal():
    table = pinframe.from_columns({"d": pa.array([-1, 0, 1000], pa.duration("ns"))})
    assert evaluated(table, col("d") < dt.timedelta(0)).to_list() == [True, False, False]


@pytest.mark.parametrize("compare", COMPARISONS)
def test_a_condition_on_stored_integers_counts_as_its_values_do(compare):
    wide = [-(10**30), -(2**63) - 1, -(2**63), -1, 0, 1, 2**62, 2**63, 2**64 + 1, None]
    columns = [(name, [*extremes_of(name), None], dtype) for name, dtype in INTEGERS.items()]
    for name, values, dtype in [*columns, ("wide", wide, pl.Decimal(38, 0))]:
        table = pinframe.upload(pl.DataFrame({name: pl.Series(values * 40, dtype=dtype)}))
        for bound in (-(2**63), -128, 0, 1, 255, 2**62 - 1, 2**63 - 1):
            passing = [it for it in values if it is not None and compare(it, bound)]
            assert table.count(compare(col(name), bound)) == 40 * len(passing), (name, bound)
            both_ways = compare(col(name), bound) & (col(name) <= 1)
            assert table.count(both_ways) == 40 * sum(it <= 1 for it in passing), (name, bound)


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt64, pl.Float32, pl.Float64, pl.Decimal(9, 2)])
def test_bounds_that_cross_clip_as_in_polars(dtype):
    assert pinframe.upload([1, 5, 9]).clip(6, 3).to_polars().to_list() == [6, 6, 3]
    values = [1, 3, 5, 6, 9, None, *([NAN] if dtype.is_float() else [])]
    rows = [(x, low, high) for x in values for low in values for high in values]
    frame = pl.DataFrame(rows, dict.fromkeys(["x", "low", "high"], pl.Float64), orient="row")
    frame = frame.cast(dtype)
    table = pinframe.upload(frame)
    for bounds in [("low", "high"), (6, 3), (3, 6), ("low", 3), (6, "high"), (6, None)]:
        expected = frame.select(pl.col("x").clip(*bounds))["x"].to_list()
        assert repr(evaluated(table, col("x").clip(*bounds)).to_list()) == repr(expected), bounds


def test_nested_clips_do_not_grow_without_limit():
    table, fixed, varying = pinframe.from_columns({"x": [1, 9], "y": [2, 3]}), col("x"), col("x")
    for _ in range(100):
        fixed, varying = fixed.clip(2, 5), varying.clip("y", 5)
    assert evaluated(table, fixed).to_list() == [2, 5]
    with pytest.raises(pinframe.InputError, match="at most 4096 parts"):
        evaluated(table, varying)
