"""Compare what `pinframe load` reads with pyarrow, h5py and NumPy, on files that those write.

    python3 -m pytest tests/readers

PINFRAME_BIN names the command, and PINFRAME_TEST_DATA a folder of more files.
"""

import datetime
import decimal
import os
import pickle
import subprocess
import tempfile
import unittest
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import feather

COMMAND = os.environ.get("PINFRAME_BIN", Path(__file__).parents[2] / "target/debug/pinframe")
DATA = os.environ.get("PINFRAME_TEST_DATA")
RANDOM = np.random.default_rng(0)
NUMBERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
RECORD = [("id", ">i4"), ("point", "<f4", (3,)), ("ok", "?"), ("inner", [("a", "u1"), ("b", "f8")])]


def numbers(shape, dtype="f8"):
    return RANDOM.uniform(0, 120, shape).astype(dtype)


def records(rows, *, align=False):
    array = np.zeros(rows, np.dtype(RECORD, align=align))
    array["id"], array["point"] = numbers(rows), numbers((rows, 3))
    array["ok"], array["inner"]["b"] = numbers(rows) > 60, numbers(rows)
    return array


def to_numpy(column):
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(array.type, pa.FixedShapeTensorType):
        return to_numpy(array.storage.flatten()).reshape(len(array), *array.type.shape)
    if pa.types.is_fixed_size_list(array.type):
        return to_numpy(array.flatten()).reshape(len(array), -1)
    return array.to_numpy(zero_copy_only=False)


def mixed_table(rows):
    def column(make, kind=None):
        return pa.array([None if row % 11 == 3 else make(row) for row in range(rows)], kind)

    return pa.table(
        {
            "plain": numbers(rows),
            "int": column(lambda row: row * row),
            "flag": column(lambda row: row % 3 == 0),
            "text": column(lambda row: f"näme {row}"),
            "kind": column(lambda row: "abc"[row % 3]).dictionary_encode(),
            "price": column(lambda row: decimal.Decimal(row) / 100, pa.decimal128(12, 2)),
            "day": column(lambda row: datetime.date.fromordinal(730_000 + row)),
            "time": column(lambda row: row, pa.timestamp("us", "Asia/Tokyo")),
            "list": column(lambda row: list(range(row % 4))),
            "struct": column(lambda row: {"a": row, "b": str(row)}),
        }
    )


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "data.npy"

    def run_load(self, path, *flags):
        command = [COMMAND, "load", path, *flags, "--output", self.folder / "out.arrows"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    def load(self, *flags, path=None):
        result = self.run_load(path or self.path, *flags)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        table = pa.ipc.open_stream((self.folder / "out.arrows").read_bytes()).read_all()
        table.validate(full=True)
        return table

    def assert_refused(self, words, *flags):
        result = self.run_load(self.path, *flags)
        self.assertEqual((result.returncode, result.stderr.count("\n")), (1, 1), result.stderr)
        self.assertIn(f"{self.path}: ", result.stderr)
        self.assertIn(words, result.stderr)

    def assert_column(self, column, expected):
        if expected.dtype.names:
            for name in expected.dtype.names:
                self.assert_column(pc.struct_field(column, name), expected[name])
        elif expected.dtype.kind in "OSU":
            text = [it.decode() if isinstance(it, bytes) else str(it) for it in expected.ravel()]
            self.assertEqual(to_numpy(column).ravel().tolist(), text)
        else:
            native = np.atleast_1d(expected.astype(expected.dtype.newbyteorder("=")))
            np.testing.assert_array_equal(to_numpy(column), native, strict=True)

    def assert_array(self, table, expected):
        if not expected.dtype.names:
            return self.assert_column(table.column(0), expected)
        self.assertEqual(tuple(table.column_names), expected.dtype.names)
        for name in expected.dtype.names:
            self.assert_column(table[name], expected[name])
        return None

    def assert_table(self, table, expected):
        self.assertEqual(table.column_names, expected.column_names)
        for ours, theirs in zip(table.columns, expected.columns, strict=True):
            if not ours.equals(theirs):  # NaNs differ from themselves, and dictionaries may.
                self.assertEqual(repr(ours.to_pylist()), repr(theirs.to_pylist()))


class NumPy(Case):
    def check(self, array, version=None):
        with self.subTest(dtype=array.dtype, shape=array.shape, strides=array.strides):
            with self.path.open("wb") as file:
                np.lib.format.write_array(file, array, version)
            self.assert_array(self.load(), array)

    def test_numbers_in_both_byte_orders(self):
        for dtype in NUMBERS:
            self.check(numbers(1000, f"<{dtype}"))
            self.check(np.asfortranarray(numbers((70, 3, 5), f">{dtype}")))

    def test_shapes_and_versions(self):
        for shape in [(), (0,), (0, 3), (1, 1), (300_000, 3), (2, 400_000)]:
            self.check(np.asarray(numbers(shape)))
            self.check(np.asarray(numbers(shape), order="F"), (2, 0))
        self.check(np.zeros(3, [("größe€", "i2")]), (3, 0))

    def test_other_elements(self):
        self.check(numbers((50, 3)) > 60)
        self.check(np.array(["", "näme", "😀 x"], ">U5"))
        self.check(np.array([b"ab", b"", b"abc"]))
        self.check(np.array(["2020-02-29T01:02:03", "NaT"], "M8[ns]"))
        self.check(np.array(["2020-02-29", "NaT", "1901-01-01"], "M8[D]"))
        self.check(np.array([5, "NaT"], "m8[ms]"))
        self.check(records(500))
        self.check(records(500, align=True))

    def test_refusals(self):
        np.save(self.path, np.array([{}, None]))
        self.assert_refused("pickled")
        np.save(self.path, np.zeros(2, [("a", "i4"), ("b", "O")]))
        self.assert_refused("not supported: it holds pickled")
        for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
            self.path.write_bytes(pickle.dumps(numbers(5), protocol))
            self.assert_refused("a Python pickle")
        for dtype in ["M8", "m8[10s]", "c8", "V3", np.longdouble, [(("title", "a"), "i4")]]:
            with self.subTest(dtype):
                np.save(self.path, np.zeros(2, dtype))
                self.assert_refused("not supported")


class Hdf5(Case):
    def write(self, datasets, file_options=None, **options):
        with h5py.File(self.path, "w", **(file_options or {})) as file:
            for name, data in datasets.items():
                file.create_dataset(name, data=data, **options)

    def check(self, array, **options):
        for libver in ["earliest", "latest"]:
            with self.subTest(dtype=array.dtype, shape=array.shape, libver=libver, **options):
                self.write({"x": array}, {"libver": libver}, **options)
                self.assert_array(self.load(), array)

    def test_numbers_in_both_byte_orders(self):
        for dtype in NUMBERS:
            self.check(numbers((70, 3), f"<{dtype}"))
            self.check(numbers(1000, f">{dtype}"), chunks=(300,))

    def test_layouts_and_filters(self):
        array = numbers((3001, 20, 11), "f4")
        self.check(array, chunks=True)
        self.check(array, chunks=(7, 3, 11), maxshape=(None, None, 11))
        self.check(array, compression="gzip")
        self.check(
            array, compression="gzip", shuffle=True, fletcher32=True, maxshape=(None, 20, 11)
        )
        self.check(array, compression="lzf")
        self.check(array.round(), compression="lzf", shuffle=True)
        self.check(array.astype("i4"), scaleoffset=0)
        self.check(np.asarray(4.5))
        self.check(numbers((0, 3)))

    def test_other_elements(self):
        self.check(numbers(50) > 60)
        self.check(np.array([b"ab", b"", "ä".encode()]))
        self.check(np.array([["näme", ""], ["a", "b" * 5000]], h5py.string_dtype()))
        self.check(np.array(["a", "bc"] * 40_000, h5py.string_dtype()), compression="gzip")
        self.check(records(500))
        self.check(records(200_000, align=True), compression="gzip")

    def test_chunks_that_were_never_written(self):
        with h5py.File(self.path, "w", userblock_size=512) as file:
            dataset = file.create_dataset("x", (100,), "i4", chunks=(10,), fillvalue=7)
            dataset[35:42] = 1
            expected = dataset[:]
        self.assert_array(self.load(), expected)

    def test_values_that_were_never_filled_are_zeros(self):
        with h5py.File(self.path, "w") as file:
            file.create_dataset("x", (100_000,), "i4", fill_time="never")
        earlier = self.folder / "earlier.h5"
        with h5py.File(earlier, "w") as file:
            file["x"] = np.ones(1_000_000, "i4")
        table = self.load(self.path, "--budget", "2MiB", path=earlier)
        self.assert_array(table[1_000_000:], np.zeros(100_000, "i4"))

    def test_a_block(self):
        array = numbers((40, 6, 9, 4), "i2")
        for options in [{}, {"chunks": (8, 4, 4, 3), "compression": "gzip"}]:
            self.write({"a/b": array}, **options)
            self.assert_array(self.load("--block", "5..33,..4,2.."), array[5:33, :4, 2:])

    def test_a_group_is_a_table_and_several_datasets_are_listed(self):
        columns = {"g/x": numbers(30), "g/y": numbers((30, 2), "u1")}
        self.write({**columns, "z": numbers(4)})
        table = self.load("--dataset", "/g")
        self.assertEqual(table.column_names, ["x", "y"])
        for name in table.column_names:
            self.assert_column(table[name], columns[f"g/{name}"])
        self.assert_refused("/g/y")
        self.assert_refused("/z", "--dataset", "absent")

    def test_refusals(self):
        with h5py.File(self.path, "w") as file:
            options = {"chunks": (4,), "compression": 40_000, "allow_unknown_filter": True}
            file.create_dataset("x", (4,), "u1", **options).id.write_direct_chunk((0,), b"abcd")
        self.assert_refused("40000")
        self.write({"x": numbers(100_000)}, compression="gzip")
        whole = self.path.read_bytes()
        self.path.write_bytes(whole[:-5000])
        self.assert_refused("cut off")
        self.path.write_bytes(whole[:-5000] + bytes(5000))
        self.assert_refused("corrupt")


class Arrow(Case):
    def test_feather(self):
        table = mixed_table(100_000)
        for compression in ["uncompressed", "lz4", "zstd"]:
            with self.subTest(compression=compression):
                feather.write_feather(table, self.path, compression=compression)
                self.assertEqual(self.load("--budget", "8MiB"), table)

    def test_parquet(self):
        table = mixed_table(5000)
        for options in [
            {},
            {"compression": "zstd", "row_group_size": 777, "data_page_version": "2.0"},
            {"compression": "gzip", "use_dictionary": False, "write_page_checksum": True},
            {"compression": "brotli", "store_schema": False, "write_page_index": True},
        ]:
            with self.subTest(**options):
                pq.write_table(table, self.path, **options)
                self.assert_table(self.load("--rows", "9.."), pq.read_table(self.path)[9:])


@unittest.skipUnless(DATA, "PINFRAME_TEST_DATA is not set")
class Published(Case):
    def files(self, *patterns):
        paths = sorted(path for pattern in patterns for path in Path(DATA).rglob(pattern))
        if not paths:
            self.skipTest(f"there is no {patterns[0]}")
        return paths

    def test_parquet(self):
        for path in self.files("*.parquet"):
            with self.subTest(path.name):
                expected = pq.read_table(path, coerce_int96_timestamp_unit="us")
                self.assert_table(self.load(path=path), expected)

    def test_ipc(self):
        for path in self.files("*.arrow_file", "*.stream"):
            with self.subTest(path.name):
                reader = pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file
                self.assert_table(self.load(path=path), reader(path).read_all())

    def test_npy(self):
        for path in self.files("*.npy"):
            self.assert_array(self.load(path=path), np.load(path))

    def test_hdf5(self):
        for path in self.files("*.hdf5"):
            with h5py.File(path) as file:
                names = []
                file.visit(names.append)
                for name in (name for name in names if isinstance(file[name], h5py.Dataset)):
                    with self.subTest(name):
                        expected = np.asarray(file[name][()])
                        self.assert_array(self.load("--dataset", name, path=path), expected)
