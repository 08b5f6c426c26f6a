"""Compare the device's decoder with the host's and with pyarrow, on seeded files of other writers.

    python3 -m pytest tests/readers/test_pages.py

PINFRAME_BIN names the command, and PINFRAME_TEST_DATA a folder of more files. PINFRAME_TEST_CASES
is the number of files for each writer. The tests of a writer that is not installed are skipped.
"""

import json
import os
import random
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

COMMAND = os.environ.get("PINFRAME_BIN", Path(__file__).parents[2] / "target/debug/pinframe")
DATA = os.environ.get("PINFRAME_TEST_DATA")
SEEDS = range(int(os.environ.get("PINFRAME_TEST_CASES", "12")))
WORDS = ["a", "be", "the ", "näme", "€", "😀", "https://example.org/", "0123456789ab"]

# The other published files are decoded on the device alone.
PUBLISHED_WAYS = {
    "alltypes_plain": "both",
    "byte_array_decimal": "host",
    "list_columns": "both",
    "nested_maps.snappy": "both",
    "nulls.snappy": "host",
    "null_list": "host",
    "repeated_primitive_no_list": "both",
}


def run(path, out, decoder, *flags):
    command = [COMMAND, "load", path, "--json", "--decoder", decoder, "--output", out, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def load(path, out, decoder, *flags):
    """Returns the table, and who decoded it."""
    result = run(path, out, decoder, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report["bytes_decoded_on_device"] + report["bytes_decoded_on_host"] == report["bytes"]
    table = pa.ipc.open_stream(out.read_bytes()).read_all()
    table.validate(full=True)
    if not report["bytes_decoded_on_device"]:
        return table, "host"
    return table, "both" if report["bytes_decoded_on_host"] else "device"


def values(column, kind):
    """A NaN must equal itself, so floats are compared as bits."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    column = column if column.type == kind else column.cast(kind)
    if pa.types.is_floating(kind):
        return column.combine_chunks().view(pa.type_for_alias(f"uint{kind.bit_width}"))
    return column


def assert_same_three_ways(path, out, way, start=0, end=None, flags=()):
    flags = ["--rows", f"{start}..{'' if end is None else end}", *flags]
    on_host, by_host = load(path, out, "host", *flags)
    on_device, by = load(path, out, "device", *flags)
    expected = pq.read_table(path, coerce_int96_timestamp_unit="us")[start:end]
    assert (by_host, by) == ("host", way)
    assert on_device.schema.equals(on_host.schema, check_metadata=True)
    for own, hosts, theirs in zip(on_device, on_host, expected, strict=True):
        assert values(own, own.type).equals(values(hosts, own.type))
        assert values(own, theirs.type).equals(values(theirs, theirs.type))


def seeded_table(seed, largest=1 << 40):
    choose, generator = random.Random(seed), np.random.default_rng(seed)
    rows = choose.choice([1, 700, 9000, 25_000])

    def nulls(count=rows):
        share, run = choose.choice([(0, 1), (0.02, 1), (0.5, 1), (0.4, 90), (0.5, 3000)])
        return (generator.random(count // run + 1) < share).repeat(run)[:count]

    def numbers(count=rows):
        drawn = generator.integers(0, choose.choice([1, 2, 300, largest]), count)
        return np.sort(drawn) if choose.random() < 0.3 else drawn

    def flat(dtype, kind=None, count=rows):
        array = pa.array(numbers(count).astype(dtype), mask=nulls(count))
        return array if kind is None else array.view(kind)

    def text(kind):
        count = choose.choice([2, 300, rows])
        strings = ["".join(choose.choices(WORDS, k=choose.randrange(6))) for _ in range(count)]
        return pa.array(strings).take(pa.array(numbers() % count, mask=nulls())).cast(kind)

    def lists():
        is_null = nulls()
        lens = generator.integers(0, choose.choice([2, 9, 40]), rows) * ~is_null
        offsets = np.concatenate([[0], lens.cumsum()]).astype("i4")
        return pa.ListArray.from_arrays(
            offsets, flat("i4", count=offsets[-1]), mask=pa.array(is_null)
        )

    def decimals(kind):
        signed = [Decimal(int(it) % 10**8 - 150).scaleb(-2) for it in numbers()]
        return pa.array(signed, kind, mask=nulls())

    return pa.table(
        {
            "flag": pa.array(numbers() % 2 == 0, mask=nulls()),
            "small": flat("i1"),
            "count": flat("u4"),
            "id": flat("i8"),
            "price": flat("f8"),
            "reading": flat("f4"),
            "day": pa.array((numbers() % 30_000).astype("i4"), mask=nulls()).view(pa.date32()),
            "time": flat("i8", pa.timestamp("us")),
            "money": decimals(pa.decimal128(9, 2)),
            "wide": decimals(pa.decimal128(30, 2)),
            "name": text(pa.string()),
            "note": text(choose.choice([pa.large_string(), pa.string_view()])),
            "blob": text(pa.binary()),
            "tokens": lists(),
            "embedding": pa.FixedSizeListArray.from_arrays(flat("f4", count=rows * 5), 5),
        }
    )


def assert_loads_on_device(path, seed, way="device"):
    choose, rows = random.Random(seed), pq.read_metadata(path).num_rows
    start = choose.choice([0, choose.randrange(rows)])
    end = choose.choice([rows, choose.randrange(start, rows) + 1])
    # A budget makes batches that cut the pages.
    flags = choose.choice([[], ["--budget", "24MiB"]])
    assert_same_three_ways(path, path.with_name("out.arrows"), way, start, end, flags)


@pytest.mark.parametrize("seed", SEEDS)
def test_pyarrow(tmp_path, seed):
    choose, table, path = random.Random(seed), seeded_table(seed), tmp_path / "data.parquet"
    table = table.append_column("category", table["name"].dictionary_encode())
    of_text = ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"]
    of_integers = ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"]
    others = {
        "flag": ["RLE"],
        **dict.fromkeys(["small", "count", "id", "day", "tokens.list.element"], of_integers),
        **{name: ["BYTE_STREAM_SPLIT"] for name in ("price", "wide", "embedding.list.element")},
        **dict.fromkeys(["name", "note", "blob"], of_text),
    }
    encodings = {name: choose.choice(["PLAIN", *it]) for name, it in others.items()}
    encodings = {name: it for name, it in encodings.items() if choose.random() < 0.6}
    pq.write_table(
        table,
        path,
        row_group_size=choose.choice([4000, 1 << 20]),
        compression=choose.choice(["none", "snappy", "snappy", "zstd", "gzip", "lz4", "brotli"]),
        data_page_version=choose.choice(["1.0", "2.0"]),
        data_page_size=choose.choice([300, 20_000, 1 << 20]),
        dictionary_pagesize_limit=choose.choice([6000, 1 << 20]) if seed % 2 else 1 << 30,
        use_dictionary=sorted({*others, *table.column_names} - set(encodings)),
        column_encoding=encodings,
        use_deprecated_int96_timestamps=choose.random() < 0.3,
        store_decimal_as_integer=choose.random() < 0.5,
        write_page_checksum=choose.random() < 0.5,
    )
    assert_loads_on_device(path, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_polars(tmp_path, seed):
    polars = pytest.importorskip("polars")
    choose, path = random.Random(seed), tmp_path / "data.parquet"
    frame = polars.from_arrow(seeded_table(seed))
    frame.with_columns(category=polars.col("name").cast(polars.Categorical)).write_parquet(
        path,
        compression=choose.choice(["uncompressed", "snappy", "zstd", "lz4"]),
        row_group_size=choose.choice([4000, None]),
        data_page_size=choose.choice([2000, None]),
    )
    assert_loads_on_device(path, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_duckdb(tmp_path, seed):
    duckdb = pytest.importorskip("duckdb")
    choose, path = random.Random(seed), tmp_path / "data.parquet"
    connection = duckdb.connect()
    # The deltas of larger 32-bit numbers overflow in DuckDB, and no other reader takes them.
    connection.register("source", seeded_table(seed, 1 << 30))
    connection.execute(
        f"COPY source TO '{path}' (COMPRESSION {choose.choice(['snappy', 'zstd', 'uncompressed'])},"
        f" PARQUET_VERSION {choose.choice(['V1', 'V2'])},"
        f" ROW_GROUP_SIZE {choose.choice([4096, 122_880])})"
    )
    assert_loads_on_device(path, seed)


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd"])
def test_a_page_that_does_not_match_its_checksum_is_refused(tmp_path, codec):
    path, out = tmp_path / "data.parquet", tmp_path / "out.arrows"
    noise = np.random.default_rng(0).integers(0, 1 << 63, 30_000)
    options = {"compression": codec, "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"x": noise}), path, **options)
    assert_same_three_ways(path, out, "device")
    contents = bytearray(path.read_bytes())
    contents[contents.index(noise[25_000].tobytes())] ^= 1
    path.write_bytes(contents)
    result = run(path, out, "device")
    assert result.returncode == 1
    assert "checksum" in result.stderr


@pytest.mark.skipif(not DATA, reason="PINFRAME_TEST_DATA is not set")
@pytest.mark.parametrize(
    "path", sorted(Path(DATA).rglob("*.parquet")) if DATA else [None], ids=lambda it: it and it.stem
)
def test_published_files(tmp_path, path):
    way = PUBLISHED_WAYS.get(path.stem, "device")
    assert_same_three_ways(path, tmp_path / "out.arrows", way)


def with_overlong_levels(file):
    """Returns a file of lists whose pages each claim 300 MiB, and begin with levels of 4 GiB."""
    chunk = pq.ParquetFile(pa.BufferReader(file)).metadata.row_group(0).column(0)
    magic, claim = b"\x28\xb5\x2f\xfd", b"\x80\x80\x80\xac\x02"
    ones = (131_072 << 3 | 2).to_bytes(3, "little") + b"\xff"
    damaged, at = bytearray(file), chunk.data_page_offset
    while at < chunk.data_page_offset + chunk.total_compressed_size:
        # A header starts with its kind and its two sizes, which here have three bytes each.
        size = sum((file[at + 7 + index] & 127) << 7 * index for index in range(3)) // 2
        start, shorter = file.index(magic, at), 2 * (size - 2)
        sizes = claim + bytes([0x15, shorter & 127 | 128, shorter >> 7 & 127 | 128, shorter >> 14])
        body = (magic + b"\x00\x38" + ones * size)[: size - 2]
        damaged[at + 3 : start + size] = sizes + file[at + 10 : start] + body
        at = start + size
    return damaged


def test_levels_that_claim_gigabytes_take_little_memory(tmp_path):
    path, items = tmp_path / "lists.parquet", np.random.default_rng(0).random(48_000)
    lists = pa.ListArray.from_arrays(np.arange(0, 48_001, 1000, dtype="int32"), items)
    plain = {"use_dictionary": False, "write_statistics": False, "data_page_version": "1.0"}
    pq.write_table(pa.table({"x": lists}), path, compression="zstd", data_page_size=90_000, **plain)
    path.write_bytes(with_overlong_levels(path.read_bytes()))
    command = [COMMAND, "--device", "host", "load", path, "--decoder", "device", "--threads", "4"]
    # A child's peak starts at its parent's, so a small process stands between.
    measure = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
        "print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    measured = [sys.executable, "-c", measure, *command]
    result = subprocess.run(measured, capture_output=True, text=True, check=True)
    status, peak_kib = map(int, result.stdout.split()[-2:])
    assert status > 0
    assert "page" in result.stderr
    assert peak_kib < 1 << 20


def test_the_host_takes_a_page_that_would_fill_its_memory(tmp_path):
    path, rows = tmp_path / "page.parquet", 52_000_000
    limits = {"row_group_size": rows, "data_page_size": 1 << 30, "max_rows_per_page": rows}
    table = pa.table({"x": np.zeros(rows)})
    try:
        pq.write_table(table, path, compression="zstd", use_dictionary=False, **limits)
    except TypeError:
        pytest.skip("this pyarrow cannot be told a page's rows")
    loaded, way = load(path, tmp_path / "out.arrows", "device", "--rows", "0..1000")
    assert (loaded, way) == (table[:1000], "host")
