"""Compare what `pinframe load` reads from Parquet files with what their own writers read back.

    python3 -m pytest tests/readers/test_parquet.py

PINFRAME_BIN names the command. The tests of a writer that is not installed are skipped.
"""

import base64
import os
import shutil
import subprocess
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

COMMAND = os.environ.get("PINFRAME_BIN", Path(__file__).parents[2] / "target/debug/pinframe")
ROWS = 600


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.parquet"


def run(path, *flags):
    command = [COMMAND, "load", path, *flags, "--output", path.with_name("_out.arrows")]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def load(path, *flags):
    """Returns the table, which both decoders must give."""
    on_host, on_device = (load_with(path, "--decoder", it, *flags) for it in ("host", "device"))
    assert on_device.schema.equals(on_host.schema, check_metadata=True)
    for own, hosts in zip(on_device, on_host, strict=True):
        # A NaN does not equal itself, and reads the same.
        assert own.equals(hosts) or repr(own.to_pylist()) == repr(hosts.to_pylist())
    return on_host


def load_with(path, *flags):
    result = run(path, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    table = pa.ipc.open_stream(path.with_name("_out.arrows").read_bytes()).read_all()
    table.validate(full=True)
    return table


def assert_unsupported(path, words, *flags):
    for decoder in ("host", "device"):
        result = run(path, "--decoder", decoder, *flags)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        assert "not supported" in result.stderr
        assert words in result.stderr


def assert_same_values(table, expected):
    """Each cast is checked, so it changes only the representation."""
    assert table.column_names == expected.column_names
    for name in expected.column_names:
        kind = expected[name].type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        own, theirs = (
            it[name] if it[name].type == kind else it[name].cast(kind) for it in (table, expected)
        )
        assert own.equals(theirs), name


def cycled(values, kind=None):
    return pa.array(
        [None if row % 7 == 3 else values[row % len(values)] for row in range(ROWS)], kind
    )


def nested(name, array):
    """The array alone, and inside each kind of container."""
    offsets = pa.array([row - row % 3 for row in range(ROWS)] + [ROWS], pa.int32())
    is_null = pa.array([row % 6 == 0 for row in range(ROWS)])
    record = pa.StructArray.from_arrays([array], ["x"], mask=is_null)
    return {
        name: array,
        f"{name} in a struct": record,
        f"{name} in a list": pa.ListArray.from_arrays(offsets, record, mask=is_null),
        f"{name} in a map": pa.MapArray.from_arrays(offsets, pa.array(range(ROWS)), array),
    }


def arrow_table():
    words = ["", "näme", "a word that is longer than twelve bytes", "x" * 200]
    prices = [Decimal("-1234.56"), Decimal("0.01"), Decimal("99999.99")]
    columns = {
        "null": pa.nulls(ROWS),
        "bool": cycled([True, False, False]),
        "binary16": cycled([bytes(range(16)), bytes(16)], pa.binary(16)),
        "date32": cycled([date.min, date(1400, 3, 1), date.max]),
        "time32": cycled([time(23, 59, 59, 999000)], pa.time32("ms")),
        "time32 in s": cycled([time(23, 59, 59)], pa.time32("s")),
        "time64": cycled([1, 86_399_999_999_999], pa.time64("ns")),
        "uuid": cycled([uuid.UUID(int=5).bytes], pa.binary(16)).cast(pa.uuid()),
        "json": cycled(["{}", "[1]"]).cast(pa.json_()),
        "categories": cycled(words).dictionary_encode(),
        "integer categories": cycled([5, 1, 3]).dictionary_encode(),
        "decimal categories": cycled(prices).dictionary_encode(),
        "large list": cycled([[], [1, None]], pa.large_list(pa.int8())),
        "lists": cycled([[[1], None, []], []]),
        "fixed list": pa.array([[row, None] for row in range(ROWS)], pa.list_(pa.int64(), 2)),
        "fixed lists": cycled([[[1, 2]], []], pa.list_(pa.list_(pa.float32(), 2))),
        "tensor": pa.array([[0, 1, 2, 3]] * ROWS, pa.list_(pa.int8(), 4)).cast(
            pa.fixed_shape_tensor(pa.int8(), [2, 2])
        ),
    }
    for bits in (8, 16, 32, 64):
        columns[f"int{bits}"] = cycled([-(2 ** (bits - 1)), 0, 2 ** (bits - 1) - 1], f"int{bits}")
        columns[f"uint{bits}"] = cycled([0, 2**bits - 1], f"uint{bits}")
    for kind in (pa.float16(), pa.float32(), pa.float64()):
        columns[str(kind)] = cycled([-0.5, 1024.0, float("inf")]).cast(kind)
    for kind in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.binary_view(),
    ):
        columns[str(kind)] = cycled(words).cast(kind)
    for kind in (
        pa.decimal32(7, 2),
        pa.decimal64(15, 2),
        pa.decimal128(9, 2),
        pa.decimal128(38, 2),
        pa.decimal256(60, 2),
    ):
        columns[str(kind)] = cycled(prices, kind)
    for unit in ("s", "ms", "us", "ns"):
        columns[f"duration in {unit}"] = cycled([-1, 10**9], pa.duration(unit))
        columns[f"local time in {unit}"] = cycled([-1, 10**9], pa.timestamp(unit))
    for unit in ("s", "ns"):
        columns |= nested(f"Tokyo in {unit}", cycled([-1, 10**9], pa.timestamp(unit, "Asia/Tokyo")))
    return pa.table(columns | nested("text", cycled(words)))


def encoded(encoding, *physical_types):
    return {"use_dictionary": False, "column_encoding": (encoding, physical_types)}


@pytest.mark.parametrize("page_version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "none", "row_group_size": 97, "write_page_checksum": True},
        {
            "compression": "zstd",
            "data_page_size": 64,
            "write_batch_size": 50,
            "write_page_index": True,
        },
        {"compression": "gzip", "use_dictionary": False, "write_statistics": False},
        {"compression": "brotli", "store_schema": False},
        {
            "compression": "lz4",
            "store_decimal_as_integer": True,
            "use_compliant_nested_type": False,
        },
        {"dictionary_pagesize_limit": 16, "write_batch_size": 50},
        {"use_deprecated_int96_timestamps": True},
        encoded("DELTA_BINARY_PACKED", "INT32", "INT64"),
        encoded("DELTA_LENGTH_BYTE_ARRAY", "BYTE_ARRAY"),
        encoded("DELTA_BYTE_ARRAY", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"),
        encoded("BYTE_STREAM_SPLIT", "INT32", "INT64", "FLOAT", "DOUBLE", "FIXED_LEN_BYTE_ARRAY"),
    ],
    ids=str,
)
def test_pyarrow(path, options, page_version):
    table = arrow_table()
    if "column_encoding" in options:
        # pyarrow cannot read categories back from delta encodings.
        table = table.drop_columns("categories")
        pq.write_table(table, path)
        encoding, physical_types = options["column_encoding"]
        leaves = [
            it.path for it in pq.read_metadata(path).schema if it.physical_type in physical_types
        ]
        options = options | {"column_encoding": dict.fromkeys(leaves, encoding)}
    pq.write_table(table, path, data_page_version=page_version, **options)
    expected, loaded = pq.read_table(path), load(path)
    assert_same_values(loaded, expected)
    assert_same_values(load(path, "--rows", "130..555"), expected[130:555])

    # pyarrow reads INT96 in nanoseconds whatever was written. Our categories' keys may be wider.
    oracle = table if "use_deprecated_int96_timestamps" in options else expected
    for name in table.column_names:
        if name != "categories" and (oracle is expected or "time in" in name or "Tokyo" in name):
            assert loaded[name].type == oracle[name].type, name


def test_int96_keeps_far_times_in_the_unit_of_the_arrow_schema(path):
    table = pa.table(nested("time", cycled([datetime.min, datetime.max], pa.timestamp("us"))))
    pq.write_table(table, path, use_deprecated_int96_timestamps=True)
    assert load(path).equals(table)


@pytest.mark.parametrize("words", [127, 128, 200])
def test_a_chunk_with_more_categories_than_its_keys_loads(path, words):
    def part(numbers):
        return (
            pa.array([f"word {number}" for number in numbers])
            .dictionary_encode()
            .cast(pa.dictionary("int8", "string"))
        )

    pq.write_table(
        pa.table({"x": pa.chunked_array([part(range(100)), part(range(100, words))])}), path
    )
    assert load(path)["x"].to_pylist() == [f"word {number}" for number in range(words)]


def test_categories_are_ordered_only_where_the_file_keeps_their_order(path):
    sizes = pa.DictionaryArray.from_arrays(
        pa.array([2, 0], pa.int8()), ["small", "medium", "large"], ordered=True
    )
    pq.write_table(pa.table({"x": sizes}), path)
    assert load(path)["x"].chunk(0).equals(sizes)
    pq.write_table(pa.table({"x": sizes}), path, use_dictionary=False)
    column = load(path)["x"]
    assert (column.to_pylist(), column.type.ordered) == (["large", "small"], False)


@pytest.mark.parametrize(
    "stored",
    [
        b"not base64",
        base64.b64encode(b"\xff" * 40),
        base64.b64encode(pa.schema({"other": pa.int8()}).serialize()),
        base64.b64encode(
            pa.schema({"x": pa.list_(pa.int8()), "y": pa.struct({"b": pa.int8()})}).serialize()
        ),
        base64.b64encode(pa.schema({"x": pa.timestamp("s"), "y": pa.int64()}).serialize()),
    ],
    ids=["text", "bytes", "other names", "other nesting", "other unit"],
)
def test_an_arrow_schema_that_does_not_fit_is_ignored(path, stored):
    table = pa.table({"x": pa.array([1, None], pa.timestamp("ns")), "y": [{"a": 1}, None]})
    with pq.ParquetWriter(path, table.schema, store_schema=False) as writer:
        writer.write(table)
        writer.add_key_value_metadata({"ARROW:schema": stored})
    assert load(path).equals(table)


def test_an_encrypted_column_is_refused_where_it_is_chosen(path):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, _name):
            return base64.b64encode(key)

    options = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["secret"]}, plaintext_footer=True
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), options)
    pq.write_table(
        pa.table({"open": [1, 2], "secret": [3, 4]}), path, encryption_properties=properties
    )
    assert_unsupported(path, '"secret" is encrypted')
    assert load(path, "--column", "open").to_pydict() == {"open": [1, 2]}


def test_a_summary_file_is_refused_as_one(path):
    table, parts = pa.table({"x": [1, 2]}), []
    pq.write_table(table, path, metadata_collector=parts)
    parts[0].set_file_path("part-0.parquet")
    parts[0].write_metadata_file(path)
    assert_unsupported(path, "other files")


def test_pandas(path):
    pd = pytest.importorskip("pandas")
    times = pd.to_datetime(["2020-01-01 00:00:00.000000001", None, "1700-01-01 00:00:00.000000000"])
    frame = pd.DataFrame(
        {
            "float": [0.5, None, 2],
            "nullable": pd.array([1, None, 3], "Int16"),
            "flag": pd.array([True, None, False], "boolean"),
            "text": ["a", None, "ü"],
            "none": [None] * 3,
            "time": times,
            "zoned": times.tz_localize("UTC").tz_convert("America/New_York"),
            "duration": pd.to_timedelta([1, None, 3], "s"),
            "period": pd.period_range("2020-01", periods=3, freq="M"),
            "interval": pd.interval_range(0, 3),
            "list": [[1], [], None],
            "price": [Decimal("1.5"), None, Decimal("-2.25")],
            "size": pd.Categorical(
                ["large", None, "small"], ["small", "medium", "large"], ordered=True
            ),
            "grade": pd.Categorical([5, 1, None], [1, 3, 5], ordered=True),
            "answer": pd.Categorical([True, None, False]),
            "day": pd.Categorical(times),
        },
        index=pd.Index([7, 8, 20], name="id"),
    )
    frame.to_parquet(path)
    table = load(path)
    pd.testing.assert_frame_equal(table.to_pandas(), pd.read_parquet(path))
    assert table["grade"].equals(pa.chunked_array([[5, 1, None]]))


@pytest.mark.parametrize(
    "options", [{}, {"compression": "lz4", "row_group_size": 70, "statistics": False}], ids=str
)
def test_polars(path, options):
    pl, testing = pytest.importorskip("polars"), pytest.importorskip("polars.testing")
    columns = [
        (pl.Null, [None]),
        (pl.Boolean, [True, False]),
        *(
            (kind, [0, 127])
            for kind in (
                pl.Int8,
                pl.Int16,
                pl.Int32,
                pl.Int64,
                pl.UInt8,
                pl.UInt16,
                pl.UInt32,
                pl.UInt64,
            )
        ),
        *((kind, [0.5, float("nan")]) for kind in (pl.Float16, pl.Float32, pl.Float64)),
        (pl.Decimal(9, 2), [Decimal("-1.25")]),
        (pl.Decimal(38, 2), [Decimal("-1.25")]),
        (pl.String, ["", "ü" * 100]),
        (pl.Binary, [b"", b"\xff"]),
        (pl.Date, [date.min, date.max]),
        (pl.Time, [time(1, 2, 3, 4)]),
        (pl.Datetime("ms"), [datetime(1, 1, 1)]),
        (pl.Datetime("ns", "Asia/Tokyo"), [10**18 + 1]),
        (pl.Duration("us"), [timedelta(-1, 2, 3)]),
        (pl.Categorical, ["b", "a"]),
        (pl.Enum(["c", "b", "a"]), ["a", "c"]),
        (pl.Enum([str(number) for number in range(255)]), ["254", "3"]),
        (pl.List(pl.Enum(["c", "b", "a"])), [["a", None], []]),
        (pl.List(pl.List(pl.String)), [[["a"], None, []], []]),
        (pl.Array(pl.Float32, (2, 2)), [[[1, 2], [3, None]]]),
        (pl.List(pl.Array(pl.Int8, 2)), [[[1, 2], None], []]),
        (pl.Struct({"a": pl.Categorical, "b": pl.Duration("ns")}), [{"a": "x", "b": None}]),
    ]
    frame = pl.DataFrame(
        pl.Series(f"{number}: {kind!s:.30}", ([*values, None] * ROWS)[:ROWS], kind)
        for number, (kind, values) in enumerate(columns)
    )
    frame.write_parquet(path, **options)
    testing.assert_frame_equal(pl.from_arrow(load(path)), pl.read_parquet(path))
    testing.assert_frame_equal(pl.from_arrow(load(path, "--rows", "99..")), frame[99:])


def test_polars_many_columns_of_one_enum(path):
    pl = pytest.importorskip("polars")
    kind = pl.Enum([f"category {number}" for number in range(2000)])
    frame = pl.DataFrame(pl.Series(str(number), ["category 3"], kind) for number in range(300))
    frame.write_parquet(path)
    assert pl.from_arrow(load(path)).schema == frame.schema


def test_polars_wide_integers(path):
    pl = pytest.importorskip("polars")
    signed, unsigned = (
        pl.Series([-(2**100), None], dtype=pl.Int128),
        pl.Series([2**128 - 1], dtype=pl.UInt128),
    )
    durations = pl.Series([1, 2], dtype=pl.Duration("ms"))
    lists = pl.concat([unsigned.implode()] * 2)
    pl.DataFrame({"signed": signed, "lists": lists, "duration": durations}).write_parquet(path)

    table = load(path)
    assert table["signed"].to_pylist() == [(-(2**100)).to_bytes(16, "little", signed=True), None]
    assert table["lists"].to_pylist() == [[b"\xff" * 16]] * 2
    assert table.field("signed").metadata[b"ARROW:extension:name"] == b"pinframe.int128"
    assert table["lists"].type.value_field.metadata[b"ARROW:extension:name"] == b"pinframe.uint128"
    assert load(path, "--column", "duration")["duration"].type == pa.duration("ms")


DUCKDB_VALUES = [
    "row % 2 = 0",
    *(
        f"(row % 100)::{sign}{size}"
        for sign in ("", "U")
        for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT")
    ),
    *(
        f"(row / 4)::{kind}"
        for kind in ("FLOAT", "DOUBLE", "DECIMAL(6, 2)", "DECIMAL(18, 2)", "DECIMAL(38, 2)")
    ),
    "'näme ' || row",
    "repeat('long', 50) || row % 3",
    "encode('bytes ' || row)",
    "'b'::ENUM('a', 'b')",
    "DATE '0001-01-01' + (row * 6000)::INTEGER",
    "TIME '23:59:59.999999'",
    *(
        f"'1900-01-02 03:04:05.123456789'::TIMESTAMP{unit}"
        for unit in ("", "_S", "_MS", "_NS", "TZ")
    ),
    "INTERVAL '14 months 3 days' + to_milliseconds(row)",
    "INTERVAL '700 hours'",
    "md5(row::VARCHAR)::UUID",
    "json_object('a', row)",
    "[row, NULL]",
    "[[row], [], NULL]",
    "{'when': [to_months(row::INTEGER), NULL], 'id': md5('x')::UUID, 'json': ['1'::JSON]}",
    "MAP {md5('x')::UUID: to_days(row::INTEGER)}",
]


@pytest.mark.parametrize(
    "options",
    ["", ", PARQUET_VERSION V2, COMPRESSION zstd", ", COMPRESSION lz4_raw, ROW_GROUP_SIZE 2048"],
)
def test_duckdb(path, options):
    database = pytest.importorskip("duckdb").connect()
    columns = ", ".join(
        f"IF(row % 7 = 3, NULL, {value}) AS c{number}" for number, value in enumerate(DUCKDB_VALUES)
    )
    database.execute(
        f"COPY (SELECT {columns} FROM range(5000) AS t(row)) TO '{path}' (FORMAT parquet{options})"
    )
    table = load(path)
    database.register("loaded", table)
    own, theirs = (
        database.sql(f"SELECT COLUMNS(*)::VARCHAR FROM {it}").fetchall()
        for it in ("loaded", f"'{path}'")
    )
    assert own == theirs

    record = table.schema.types[-2]
    assert record["when"].type.value_type == pa.month_day_nano_interval()
    assert (record["id"].type, record["json"].type.value_type) == (pa.uuid(), pa.json_())
    assert {pa.uuid(), pa.json_()} <= {
        it for it in table.schema.types if isinstance(it, pa.BaseExtensionType)
    }


@pytest.fixture(scope="module")
def spark_session():
    sql = pytest.importorskip("pyspark.sql")
    if not (shutil.which("java") or "JAVA_HOME" in os.environ):
        pytest.skip("Spark needs Java")
    builder = sql.SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    session = (
        builder.config("spark.driver.host", "127.0.0.1")
        .config("spark.driver.bindAddress", "127.0.0.1")
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def through_spark(spark_session, tmp_path):
    """Writes some SQL values under some settings. Gives the file, and what Spark reads from it."""

    def write(values, settings):
        spark = spark_session.newSession()
        for key, value in ({"spark.sql.session.timeZone": "UTC"} | settings).items():
            spark.conf.set(key, value)
        columns = (
            f"IF(id % 7 = 3, NULL, {value}) AS c{number}" for number, value in enumerate(values)
        )
        folder = tmp_path / "spark"
        spark.range(0, ROWS, 1, 1).selectExpr(*columns).write.parquet(str(folder), mode="overwrite")
        [path] = folder.glob("*.parquet")
        return path, spark.read.parquet(str(path)).toArrow()

    return write


SPARK_TIMES = [
    "TIMESTAMP '9999-12-31 23:59:59.999999'",
    "TIMESTAMP '0001-01-01 00:00:00'",
    "timestamp_micros(id * 200000000000001 - 62135596800000000)",
    "date_add(DATE '0001-01-01', CAST(id * 1217 AS INT))",
    "array(DATE '1400-02-28', DATE '1400-03-01', DATE '1582-10-04', DATE '1582-10-15', NULL)",
    "named_struct('a', array(TIMESTAMP '1400-01-01 12:00:00.000001'), 'b', TIMESTAMP '3000-01-01')",
    "map(TIMESTAMP '0001-01-01', DATE '0001-01-01')",
    "TIMESTAMP_NTZ '1400-01-01 00:00:00'",
]
SPARK_VALUES = [
    *SPARK_TIMES,
    "id % 2 = 0",
    *(
        f"CAST(id % 100 AS {kind})"
        for kind in ("TINYINT", "SMALLINT", "INT", "BIGINT", "FLOAT", "DOUBLE", "STRING")
    ),
    *(f"CAST(-id / 4 AS DECIMAL({precision}, 2))" for precision in (9, 18, 38)),
    "CAST(repeat('näme', 30) || id AS BINARY)",
    "array(array(id), array(), NULL)",
    "array(named_struct('a', id))",
    "map('key', array(CAST(id AS STRING)))",
]
LEGACY = {f"spark.sql.parquet.{kind}RebaseModeInWrite": "LEGACY" for kind in ("datetime", "int96")}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "spark.sql.parquet.writeLegacyFormat": "true",
            "spark.sql.parquet.compression.codec": "lz4",
        },
        {"parquet.writer.version": "v2", "spark.sql.parquet.compression.codec": "zstd"},
        {
            "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MILLIS",
            "spark.sql.parquet.compression.codec": "gzip",
        },
    ],
    ids=str,
)
def test_spark(through_spark, settings):
    path, expected = through_spark(SPARK_VALUES, settings)
    table = load(path)
    assert_same_values(table, expected)
    if not settings:
        assert table["c0"].type == pa.timestamp("us")


@pytest.mark.parametrize("stored", ["INT96", "TIMESTAMP_MICROS", "TIMESTAMP_MILLIS"])
def test_sparks_legacy_calendar_is_rebased(through_spark, stored):
    path, expected = through_spark(
        SPARK_TIMES, LEGACY | {"spark.sql.parquet.outputTimestampType": stored}
    )
    table = load(path)
    assert_same_values(table, expected)
    assert b"org.apache.spark.legacyDateTime" not in (table.schema.metadata or {})


@pytest.mark.parametrize("stored", ["INT96", "TIMESTAMP_MICROS"])
def test_early_times_of_sparks_legacy_zones_are_refused(through_spark, stored):
    settings = {
        "spark.sql.session.timeZone": "Europe/Paris",
        "spark.sql.parquet.outputTimestampType": stored,
    }
    values = [
        "TIMESTAMP '1900-01-02'",
        "named_struct('time', TIMESTAMP '2020-01-01')",
        "DATE '1400-01-01'",
        "TIMESTAMP '1880-01-01'",
    ]
    path, expected = through_spark(values, LEGACY | settings)
    assert_unsupported(path, "legacy calendar")
    later = load(path, *(f"--column=c{number}" for number in range(3)))
    assert_same_values(later, expected.drop_columns("c3"))


@pytest.mark.parametrize(("is_proleptic", "old"), [("false", 1), ("true", 10)])
def test_dates_that_hive_marks_as_julian_are_rebased_once(path, is_proleptic, old):
    # The Julian 1 June 1400 is the Gregorian 10 June.
    stored = pa.table({"day": [date(1400, 6, 10), date(2020, 6, 10)]})
    pq.write_table(stored.replace_schema_metadata({"writer.date.proleptic": is_proleptic}), path)
    for _ in range(2):
        table = load(path)
        assert table["day"].to_pylist() == [date(1400, 6, old), date(2020, 6, 10)]
        pq.write_table(table, path)
