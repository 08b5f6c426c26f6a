"""HDF5 groups, plugin filters, netCDF and `.npz`, compared with the libraries that write them."""

import importlib
import io
import resource
import shutil
import unittest
import zipfile
from unittest import mock

import h5py
import numpy as np
import pyarrow as pa
from pyarrow import orc
from test_readers import Case, numbers, records, to_numpy


def library(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        raise unittest.SkipTest(f"it needs {name}") from None


def only(*columns):
    return [f"--column={name}" for name in columns]


class ArraysCase(Case):
    def assert_columns(self, expected, *flags):
        table = self.load(*flags)
        self.assertEqual(table.column_names, list(expected))
        for name, values in expected.items():
            self.assert_column(table[name], np.asarray(values))


class Groups(ArraysCase):
    def test_links_of_each_kind_are_columns(self):
        x, y, far = numbers(9), numbers((9, 2)) > 60, records(9)
        with h5py.File(self.folder / "far.h5", "w") as file:
            file["y"], file["g/record"] = y, far
        for libver in ["earliest", "latest"]:
            with h5py.File(self.path, "w", libver=libver) as file:
                file["x"], file["g/type"] = x, np.dtype("i4")
                file["g/hard"], file["g/soft"] = file["x"], h5py.SoftLink("/x")
                file["g/relative"], file["alias"] = h5py.SoftLink("soft"), h5py.SoftLink("/g")
                file["g/external"] = h5py.ExternalLink("far.h5", "/y")
                file["far"] = h5py.ExternalLink("far.h5", "/g")
            for group in ["g", "alias"]:
                expected = {"external": y, "hard": x, "relative": x, "soft": x}
                self.assert_columns(expected, "--dataset", group)
            self.assert_array(self.load("--dataset", "far", "--rows", "2.."), far[2:])
            self.assert_refused("/g/external")

    def test_what_is_no_column_is_refused_by_name_unless_it_is_left_out(self):
        columns = {"images": numbers((9, 2, 2), "u1"), "labels": numbers(9, "i8")}
        for words, other in [
            ('"other" (3 rows)', numbers(3)),
            ('"other" (a scalar)', 1.5),
            ('"other" (0 rows)', h5py.Empty("f4")),
            ("/g/other is a group", h5py.SoftLink("/")),
            ("/g/other is a link to /absent", h5py.SoftLink("/absent")),
            ("/g/other is a link to", h5py.SoftLink("/g/other")),
            ("/g/other is a link into absent.h5", h5py.ExternalLink("absent.h5", "/x")),
            ("other", h5py.ExternalLink(self.path.name, "/g/other")),
        ]:
            with self.subTest(words):
                with h5py.File(self.path, "w") as file:
                    file.create_group("g").update({**columns, "other": other})
                self.assert_refused(words, "--dataset", "g")
                self.assert_refused(words, "--dataset", "g", *only("labels", "other"))
                self.assert_columns(columns, "--dataset", "g", *only("images", "labels"))

    def test_a_choice_does_not_change_the_names_of_a_records_columns(self):
        table = records(5)
        with h5py.File(self.path, "w") as file:
            file["t"], file["sub/x"] = table, numbers(2)
        self.assert_refused("/sub is a group", "--dataset", "/")
        self.assert_columns({"id": table["id"]}, "--dataset", "/", *only("id"))
        with h5py.File(self.path, "a") as file:
            file["short"] = numbers(2)
        self.assert_columns({"t.id": table["id"]}, "--dataset", "/", *only("t.id"))

    def test_a_cycle_of_groups_ends(self):
        with h5py.File(self.path, "w") as file:
            file["g/x"] = [1, 2]
            file["g/up"], file["g/again"] = file["/"], file["g"]
        self.assert_columns({"x": [1, 2]})

    def test_the_layouts_of_matlab_and_pandas_are_not_taken_for_values(self):
        with h5py.File(self.path, "w", userblock_size=512) as file:
            file.update({"x": numbers((3, 2)), "empty": np.zeros(2, "u8"), "text": [[104], [105]]})
            for name, kind in [("x", "double"), ("empty", "double"), ("text", "char")]:
                file[name].attrs["MATLAB_class"] = np.bytes_(kind)
            file["empty"].attrs["MATLAB_empty"] = np.uint8(1)
            expected = file["x"][:]
        self.assert_columns({"x": expected}, "--dataset", "/", *only("x"))
        self.assert_refused("an empty array of MATLAB's", "--dataset", "empty")
        self.assert_refused("MATLAB's class char", "--dataset", "text")
        with h5py.File(self.path, "w") as file:
            file["df/table"] = np.zeros(2, [("index", "i8"), ("values_block_0", "f8", (2,))])
            file["df"].attrs["pandas_type"] = np.bytes_("frame_table")
        self.assert_refused("pandas.read_hdf")
        self.assert_refused("pandas.read_hdf", "--dataset", "df")

    def test_text_in_another_encoding_than_it_declares_is_not_called_corrupt(self):
        with h5py.File(self.path, "w") as file:
            file.create_dataset("x", data=[b"n\xe4me"], dtype=h5py.string_dtype("ascii"))
        self.assert_refused("not supported")

    def test_records_and_text_in_chunks_that_were_never_written(self):
        with h5py.File(self.path, "w") as file:
            file.create_dataset("r", (50,), records(1).dtype, chunks=(8,))[20:30] = records(10)
            file.create_dataset("s", (50,), h5py.string_dtype(), chunks=(8,), fillvalue="none")
            file["s"][3:5] = ["a", "b"]
            expected = {name: file[name][1:] for name in file}
        for name, values in expected.items():
            self.assert_array(self.load("--dataset", name, "--rows", "1.."), values)


class Filters(ArraysCase):
    def test_each_plugin_filter(self):
        plugins = library("hdf5plugin")
        filters = [plugins.Zstd(), plugins.Zstd(22), plugins.LZ4(), plugins.LZ4(nbytes=1024)]
        filters += [plugins.Bitshuffle(cname=name) for name in ["none", "lz4", "zstd"]]
        for index, name in enumerate(["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"]):
            filters.append(plugins.Blosc(name, shuffle=index % 3))
        columns = {
            "noise": np.random.default_rng(0).integers(0, 256, (20_003, 5), "u1"),
            "ramp": np.arange(20_003, dtype=">i8"),
            "text": np.arange(20_003).astype("S7"),
            "whole": numbers((20_003, 3), "f4").round(),
        }
        for index, options in enumerate(filters):
            with self.subTest(**options):
                with h5py.File(self.path, "w") as file:
                    for name, values in columns.items():
                        more = {"shuffle": index % 2 == 1, "chunks": (7001, *values.shape[1:])}
                        file.create_dataset(name, data=values, **options, **more)
                expected = {name: values[5:] for name, values in columns.items()}
                self.assert_columns(expected, "--dataset", "/", "--rows", "5..")

    def test_the_others_are_refused(self):
        plugins = library("hdf5plugin")
        for options in [plugins.BZip2(), plugins.Blosc2(), plugins.Zfp()]:
            with h5py.File(self.path, "w") as file:
                file.create_dataset("x", data=numbers(1000), **options)
            self.assert_refused(f"not supported: /x needs the filter {options.filter_id}")


class NetCdf(ArraysCase):
    def create(self, **options):
        file = library("netCDF4").Dataset(self.path, "w", **options)
        file.createDimension("row", 4)
        return file

    def test_a_dimension_without_a_variable_is_no_column(self):
        with self.create() as file:
            file.createDimension("axis", 2)
            file.createVariable("axis", "i4", ("row", "axis"))[:] = np.arange(8).reshape(4, 2)
        expected = {"axis": np.arange(8, dtype="i4").reshape(4, 2)}
        self.assert_columns(expected)
        self.assert_columns(expected, "--dataset", "/")
        self.assert_columns(expected, "--dataset", "/", *only("axis"))
        self.assert_refused("a netCDF dimension without a variable", "--dataset", "row")

    def test_packed_and_missing_values_are_those_that_netcdf_reads(self):
        gaps = np.ma.array([1.5, 0, -20, 3], mask=[0, 1, 0, 0])
        with self.create() as file:
            file.createVariable("row", "i8", ("row",))[:] = range(4)
            file.createVariable("nan", "f4", ("row",), fill_value=np.nan)[:] = range(4)
            file.createVariable("filled", "f8", ("row",), fill_value=-9999)[:] = gaps
            for dtype in ["i2", "i4", "i8", "u2", "u4", "u8", "f4", "f8"]:
                file.createVariable(f"default {dtype}", dtype, ("row",))[:] = abs(gaps)
            for name, dtype, endian, attributes in [
                ("double", ">i2", "big", {"scale_factor": 0.01, "add_offset": 7.0}),
                ("single", "i2", "native", {"scale_factor": np.float32(0.5)}),
                ("missing", "i4", "native", {"missing_value": np.int32([3, -20])}),
            ]:
                variable = file.createVariable(name, dtype, ("row",), endian=endian, fill_value=-1)
                variable[:] = np.array([150, -1, -20, 3])
                variable.setncatts(attributes)
            unsigned = file.createVariable("unsigned", "i1", ("row",), fill_value=-1, zlib=True)
            unsigned[:] = [-100, -1, 0, 100]
            unsigned.setncattr("_Unsigned", "true")
        table = self.load("--dataset", "/")
        with library("netCDF4").Dataset(self.path) as file:
            self.assertEqual(table.column_names, list(file.variables))
            for name, variable in file.variables.items():
                values = variable[:]
                self.assertEqual(table[name].to_pylist(), values.tolist(), name)
                self.assertEqual(table[name].type, pa.from_numpy_dtype(values.dtype), name)

    def test_times_that_count_from_different_dates_are_not_joined(self):
        for year in (2020, 2021):
            with self.create() as file:
                file.createVariable("time", "i4", ("row",))[:] = range(4)
                file["time"].units = f"days since {year}-01-01"
            shutil.copy(self.path, self.folder / f"{year}.nc")
        self.assertEqual(len(self.load(self.folder / "2021.nc")), 8)
        result = self.run_load(self.folder / "*.nc")
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, '"time".*days since 2021-01-01.*days since 2020-01-01')

    def test_another_writers_attributes_change_nothing(self):
        with h5py.File(self.path, "w") as file:
            file["x"], file["scale"] = np.uint16([65535, 2]), [0, 1]
            file["x"].attrs["scale_factor"] = 0.5
            file["y"] = file["x"][:]
            file["y"].dims[0].attach_scale(file["scale"])
        expected = {"x": np.uint16([65535, 2]), "y": np.uint16([65535, 2])}
        self.assert_columns(expected, "--dataset", "/", *only("x", "y"))

    def test_a_tensor_has_missing_items(self):
        with self.create() as file:
            file.createVariable("x", "i2", ("row", "row"), fill_value=0)[:] = np.eye(4)
        expected = np.where(np.eye(4), 1, np.nan)
        np.testing.assert_array_equal(to_numpy(self.load()["x"]), expected)

    def test_older_versions_are_refused_as_what_they_are(self):
        for version in ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"]:
            self.create(format=f"NETCDF3_{version}").close()
            self.assert_refused("netCDF-3")


class Npz(ArraysCase):
    def saved(self, **arrays):
        """Yields once the arrays are stored, and again once they are compressed."""
        for save in [np.savez, np.savez_compressed]:
            with self.path.open("wb") as file:
                save(file, **arrays)
            yield

    def test_its_arrays_are_columns(self):
        columns = {
            "z": numbers((300_000, 3), ">f8").round(),
            "fortran": np.asfortranarray(numbers((300_000, 4, 2)).round()),
            "more fortran": np.asfortranarray(numbers((300_000, 2)) > 60),
            "text": np.arange(300_000).astype("U6"),
        }
        for _ in self.saved(**columns):
            self.assert_columns(columns)
            part = {name: columns[name][200_001:250_000] for name in ["fortran", "z"]}
            self.assert_columns(part, *only("fortran", "z"), "--rows", "200001..250000")

    def test_a_choice_leaves_out_what_is_no_column(self):
        x, table = numbers(6), records(6)
        for _ in self.saved(x=x, t=table, short=[1, 2], none=np.zeros(0), objects=[{}, None]):
            self.assert_refused('its array "objects": it holds pickled')
            self.assert_refused('"x" (6 rows), "short" (2 rows)', *only("short", "x"))
            expected = {"t.id": table["id"], "x": x}
            self.assert_columns(expected, "--dataset", "/", *only("t.id", "x"))
            self.assert_columns({"short": [1, 2]}, "--dataset", "short")
            self.assert_columns({"none": np.zeros(0)}, "--dataset", "none")
            self.assert_array(self.load("--dataset", "/t"), table)
            self.assert_refused('"short"', "--dataset", "absent")
        with zipfile.ZipFile(self.path, "w") as archive, archive.open("x.npy", "w") as entry:
            np.save(entry, x)
        with zipfile.ZipFile(self.path, "a") as archive:
            archive.writestr("notes.txt", "six numbers")
        self.assert_refused('"notes.txt" is no NumPy array')
        self.assert_columns({"x": x}, *only("x"))

    def test_zip64_and_an_archive_that_was_written_to_a_pipe(self):
        class Pipe(io.BytesIO):
            def seek(self, *_):
                raise OSError

        columns = {"x": numbers(100), "y": numbers(100)}
        with mock.patch("zipfile.ZIP64_LIMIT", 50):
            for _ in self.saved(**columns):
                self.assertIn(b"PK\x06\x06", self.path.read_bytes())
                self.assert_columns(columns)
        np.savez_compressed(pipe := Pipe(), **columns)
        self.path.write_bytes(pipe.getvalue())
        self.assert_columns(columns)

    def test_a_sparse_matrix_is_refused(self):
        sparse = library("scipy.sparse")
        for layout in ["csr", "csc", "coo", "bsr", "dia"]:
            with self.path.open("wb") as file:
                sparse.save_npz(file, sparse.eye_array(2, format=layout))
            self.assert_refused("a sparse matrix")

    def test_other_archives_and_formats_are_refused_as_what_they_are(self):
        for words, names in [
            ("an Excel workbook", ["[Content_Types].xml", "xl/workbook.xml"]),
            ("a PyTorch checkpoint", ["model/data.pkl", "model/data/0"]),
            ("unpack it first", ["trips.csv"]),
            ("an empty ZIP archive", []),
        ]:
            with zipfile.ZipFile(self.path, "w") as archive:
                for name in names:
                    archive.writestr(name, "contents")
            self.assert_refused(words)
        with zipfile.ZipFile(self.path, "w", zipfile.ZIP_BZIP2) as archive:
            archive.writestr("x.npy", "contents")
        self.assert_refused("not supported")
        orc.write_table(pa.table({"x": [1]}), self.path)
        self.assert_refused("looks like ORC")


class Folders(ArraysCase):
    def setUp(self):
        super().setUp()
        self.path = self.folder / "parts"
        self.path.mkdir()

    def test_a_chosen_column_that_a_file_lacks_is_null_there(self):
        np.savez(self.path / "1.npz", x=[1, 2], short=[0])
        with h5py.File(self.path / "2.h5", "w") as file:
            file["y"], file["scalar"], file["sub/x"] = [3, 4, 5], 0, [0]
        table = self.load("--dataset", "/", *only("x"))
        self.assertEqual(table["x"].to_pylist(), [1, 2, None, None, None])

    def test_more_files_than_descriptors(self):
        with h5py.File(first := self.path / "0.h5", "w") as file:
            file.update({f"x{index}": np.arange(3) for index in range(10)})
            file.update({f"text{index}": [b"a", b"b", b"c"] for index in range(10)})
            file["records"] = records(3)
        for index in range(1, 300):
            shutil.copy(first, self.path / f"{index}.h5")
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.addCleanup(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        # Records need a descriptor more where only a part of their dataset is read.
        table = self.load("--dataset", "/", "--block", "1..")
        self.assertEqual(table["x9"].to_pylist(), [1, 2] * 300)
