"""DLPack's rules, with NumPy and JAX as the other side."""

import ctypes
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pinframe

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


@pytest.fixture(scope="module")
def host():
    return pinframe.Device("host")


def share(tensor, host):
    return pinframe.upload(tensor, device=host, copy=False)


def name_of(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    return get(capsule).decode()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7,), (0,), (3, 4), (2, 3, 5), (0, 2), (3, 0)])
def test_arrays_of_any_shape_come_back(dtype, shape, host):
    array = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    shared = share(array, host)
    for back in (pinframe.upload(array).to_numpy(), np.from_dlpack(shared), np.asarray(shared)):
        np.testing.assert_array_equal(back, array, strict=True)


def test_strides_and_byte_order_do_not_matter():
    array = np.arange(24).reshape(4, 6)
    unaligned = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)
    for view in (array.T, array[::2, 1], array[::-1], array.astype(">i4"), unaligned):
        assert pinframe.upload(view).to_numpy().tolist() == view.tolist()
        assert pinframe.from_columns({"x": view})["x"].to_numpy().tolist() == view.tolist()
    with pytest.raises(pinframe.InputError, match="scalar"):
        pinframe.upload(np.array(1))


def test_an_upload_is_a_copy_also_on_the_host_device(host):
    array = np.zeros(4)
    column = pinframe.upload(array, device=host)
    table = pinframe.from_columns({"x": array}, device=host)
    array[0] = 1
    assert column.to_numpy().tolist() == table["x"].to_numpy().tolist() == [0] * 4


def test_a_consumer_shares_the_memory_and_outlives_the_producer():
    column = pinframe.upload(np.arange(100), device=pinframe.Device("host"))
    whole, part = (np.from_dlpack(it.tensor(copy=False)) for it in (column, column[3:5]))
    assert np.shares_memory(whole, part)
    assert not whole.flags.writeable
    del column
    assert part.tolist() == [3, 4]


def test_an_import_keeps_its_producer_until_it_is_dropped(host, eventually):
    array = np.arange(100)
    address, alive = array.ctypes.data, weakref.ref(array)
    table = pinframe.from_columns({"x": share(array, host)})
    del array
    assert alive() is not None
    assert np.from_dlpack(table["x"].tensor(copy=False)).ctypes.data == address
    del table
    eventually(lambda: alive() is None)


def test_a_download_is_the_arrays_own_writable_memory():
    device = pinframe.Device()
    column = pinframe.upload(np.arange(1 << 20), device=device)
    column.to_numpy()
    before = device.statistics().host.used
    back = column.to_numpy()
    assert device.statistics().host.used - before >= back.nbytes
    back[0] = 5
    assert column.to_numpy()[0] == 0


def test_pandas_nan_is_nan_again_and_other_nulls_need_a_fill():
    frame = pd.DataFrame({"x": [1.0, np.nan], "n": pd.array([1, None], "Int32")})
    table = pinframe.upload(frame)
    assert table["x"].null_count == 1
    np.testing.assert_array_equal(table["x"].to_numpy(), frame.x)
    assert table["x"].tensor(fill=-1).to_numpy().tolist() == [1, -1]
    assert table["n"].to_numpy(fill=np.int8(0)).tolist() == [1, 0]
    with pytest.raises(BufferError, match=r"tensor\(fill=0\)"):
        table["n"].__dlpack__()


@pytest.mark.parametrize(
    "array",
    [
        pa.array(["a"]),
        pa.array([1], pa.date32()),
        pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4)).transpose(0, 2, 1)),
    ],
)
def test_what_is_no_tensor_is_a_buffer_error(array):
    column = pinframe.upload(array)
    with pytest.raises(pinframe.TensorError):
        column.__dlpack__()
    assert not hasattr(column, "__cuda_array_interface__")


def test_a_fixed_shape_tensor_has_its_shape():
    array = np.arange(24.0).reshape(2, 3, 4)
    column = pinframe.upload(pa.FixedShapeTensorArray.from_numpy_ndarray(array))
    np.testing.assert_array_equal(column[1:].to_numpy(), array[1:], strict=True)


def test_the_struct_follows_the_consumers_version():
    column = pinframe.upload([1])
    assert name_of(column.__dlpack__()) == "dltensor"
    assert name_of(column.__dlpack__(max_version=(0, 8))) == "dltensor"
    assert name_of(column.__dlpack__(max_version=(2, 0))) == "dltensor_versioned"


def test_a_producer_of_only_the_older_struct_is_read(host):
    column = pinframe.upload([1, 2], device=host)

    class Old:
        def __dlpack_device__(self):
            return column.__dlpack_device__()

        def __dlpack__(self, stream=None):
            return column.__dlpack__(stream=stream)

    assert share(Old(), host).to_numpy().tolist() == [1, 2]


def test_copy_is_obeyed(host):
    pytest.importorskip("numpy", minversion="2.1")
    column = pinframe.upload([1, 2], device=host)
    copy = np.from_dlpack(column, copy=True)
    copy[0] = 9
    assert np.from_dlpack(column, copy=False).tolist() == [1, 2]
    chunks = pinframe.upload(pa.chunked_array([[1], [2]]), merge=False)
    for needs_one in (pinframe.upload([1.0, None]), pinframe.upload([True]), chunks):
        with pytest.raises(BufferError):
            needs_one.__dlpack__(copy=False)


def test_a_consumer_may_ask_for_the_cpu_and_no_other_device():
    pytest.importorskip("numpy", minversion="2.1")
    column = pinframe.upload([1, 2])
    assert np.from_dlpack(column, device="cpu").tolist() == [1, 2]
    for refused in ({"dl_device": (2, 99)}, {"stream": 0}, {"stream": -2}):
        with pytest.raises(BufferError):
            column.__dlpack__(**refused)


def test_jax_on_the_cpu_gives_and_takes_tensors(host):
    jax = pytest.importorskip("jax")
    values = jax.dlpack.from_dlpack(pinframe.upload(np.arange(64, dtype="f4"), device=host))
    assert pinframe.from_columns({"y": values * 2})["y"].to_numpy().tolist() == list(
        range(0, 128, 2)
    )


def test_a_python_float_fills_a_narrower_one():
    floats = {kind: pa.array([None, np.float16(1)]).cast(kind) for kind in ("f2", "f4", "f8")}
    table = pinframe.from_columns(floats)
    for kind in floats:
        for column in (table.fill_null(0.1)[kind], table[kind].tensor(fill=0.1)):
            assert column.to_numpy()[0] == np.dtype(kind).type(0.1)
    assert table[["f4"]].matrix("float32", fill=0.1).to_numpy()[0, 0] == np.float32(0.1)
    runs = pinframe.upload(pa.RunEndEncodedArray.from_arrays([2, 3], floats["f4"]))
    assert runs.fill_null(0.1).to_arrow().to_pylist() == [float(np.float32(0.1))] * 2 + [1]
    with pytest.raises(pinframe.Error):
        table["f2"].fill_null(1e6)


def test_our_own_tensor_is_a_column_of_its_device(host):
    table = pinframe.from_columns({"a": [1, 2], "b": [3, 4]}, device=host)
    rows = pinframe.upload(table.matrix("int8"))
    assert (rows.device, rows.to_arrow().to_pylist()) == (host, [[1, 3], [2, 4]])
    with pytest.raises(pinframe.InputError, match="order='F'"):
        pinframe.upload(table.matrix("int8", order="F"))


def test_readers_that_overlap_get_the_one_copy_that_the_column_keeps(host, monkeypatch):
    column = pinframe.upload([1.5, None], device=host)
    make_tensor, addresses = pinframe.Column.tensor, []

    def read():
        addresses.append(column.__cuda_array_interface__["data"][0])

    def let_another_reader_pass(column):
        own = make_tensor(column)
        monkeypatch.setattr(pinframe.Column, "tensor", make_tensor)
        read()
        return own

    monkeypatch.setattr(pinframe.Device, "is_gpu", True)
    monkeypatch.setattr(pinframe.Column, "tensor", let_another_reader_pass)
    read()
    read()
    assert addresses == addresses[:1] * 3


def address_of(tensor):
    return np.from_dlpack(tensor).ctypes.data


def write_through(source):
    """As PyTorch does, whatever the read-only flag says."""
    array = np.from_dlpack(source)
    ctypes.memset(array.ctypes.data, 0, array.nbytes)
    return array


@pytest.mark.parametrize("rows", [slice(None), slice(1, 3)])
@pytest.mark.parametrize("values", [np.arange(1, 5), np.arange(1.0, 9).reshape(4, 2)])
def test_a_consumers_write_does_not_reach_the_table(host, values, rows):
    table = pinframe.from_columns({"x": values}, device=host)
    for source in (table["x"][rows], table["x"][rows].tensor(), table["x"][rows].tensor(fill=0)):
        assert not write_through(source).any()
        np.testing.assert_array_equal(table["x"].to_numpy(), values)


def test_each_consumer_of_a_column_may_write_its_own_copy(host):
    pytest.importorskip("numpy", minversion="2.2")
    column = pinframe.upload([1, 2], device=host)
    first, second = np.from_dlpack(column), np.from_dlpack(column)
    first -= 100
    assert (first.tolist(), second.tolist()) == ([-99, -98], [1, 2])
    assert np.from_dlpack(column, copy=False).ctypes.data == address_of(column.tensor(copy=False))


def test_a_copy_that_was_just_made_is_not_copied_again():
    device = pinframe.Device("host")
    values = pa.array(np.ones(1 << 20), mask=np.arange(1 << 20) == 0)
    table = pinframe.from_columns({"x": values}, device=device)
    for make in (lambda: table.matrix("float64"), lambda: table["x"].tensor(fill=0)):
        tensor = make()
        assert address_of(tensor) == address_of(tensor)
        del tensor
    device = pinframe.Device("host", device_budget=17 << 20)
    assert np.isnan(np.from_dlpack(table["x"].copy_to(device))[0])


def test_a_download_makes_no_copy_on_the_device():
    column = pinframe.upload(np.ones(1 << 20), device=pinframe.Device(device_budget=9 << 20))
    assert column.to_numpy().sum() == np.asarray(column).sum() == 1 << 20


def test_sharing_is_refused_where_it_takes_a_copy():
    chunks = pinframe.upload(pa.chunked_array([[1], [2]]), merge=False)
    for column in (pinframe.upload([1.0, None]), pinframe.upload([True]), chunks):
        with pytest.raises(pinframe.TensorError, match="copy"):
            column.tensor(copy=False)


@pytest.mark.parametrize("copy", [True, False])
def test_a_table_follows_its_tensor_only_on_request(host, copy):
    tensor = pinframe.from_columns({"x": [1, 2]}, device=host)["x"].tensor()
    columns = [
        pinframe.upload(tensor, copy=copy),
        pinframe.from_columns({"y": tensor}, copy=copy)["y"],
        pinframe.from_columns({"x": [0, 0]}, device=host).with_column("y", tensor, copy=copy)["y"],
    ]
    write_through(tensor)
    assert [it.to_numpy().tolist() for it in columns] == [[1, 2] if copy else [0, 0]] * 3


def test_a_tensor_of_a_type_that_arrow_lacks_is_refused():
    jax = pytest.importorskip("jax")
    tensor = jax.numpy.ones(2, "bfloat16")
    for source in (tensor, np.asarray(tensor)):
        with pytest.raises(pinframe.Error, match="'x'"):
            pinframe.from_columns({"x": source})


def test_a_float16_fill_is_rounded_once():
    value = 1 + 2**-11 + 2**-40
    table = pinframe.from_columns({"x": pa.nulls(1, pa.float16())})
    cast = pinframe.upload([value]).cast("float16", lossy=True).to_numpy()[0]
    fills = table.fill_null(value)["x"], table["x"].tensor(fill=value)
    for filled in (*fills, table.matrix("float16", fill=value)):
        assert filled.to_numpy().item() == cast == 1 + 2**-10
