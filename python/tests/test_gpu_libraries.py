"""PyTorch, CuPy and JAX read our columns and we read theirs, on streams other than the default."""

import contextlib
import gc
import os
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pinframe

pytestmark = pytest.mark.gpu
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

ROWS = 1 << 20
VALUES = np.arange(ROWS, dtype="f4")
# A few tenths of a second, so that a reader which does not wait sees what was there before.
SLOW_CYCLES = 400_000_000
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.read = self.torch.from_dlpack

    def stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def slowly(self, values):
        source = self.torch.from_numpy(values).cuda()
        result = self.torch.zeros_like(source)
        result.copy_(result + 0)
        self.torch.cuda.synchronize()
        self.torch.cuda._sleep(SLOW_CYCLES)
        return result.copy_(source)

    def is_busy(self, _):
        return not self.torch.cuda.current_stream().query()

    def to_numpy(self, tensor):
        return tensor.cpu().numpy()

    def address(self, tensor):
        return tensor.data_ptr()


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.read = self.cupy.from_dlpack
        self.spin = self.cupy.RawKernel(
            'extern "C" __global__ void spin(long long n) '
            "{ for (long long t = clock64(); clock64() - t < n;); }",
            "spin",
        )

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def slowly(self, values):
        source = self.cupy.asarray(values)
        result = self.cupy.zeros_like(source)
        self.spin((1,), (1,), (np.int64(SLOW_CYCLES),))
        result.data.copy_from_device_async(source.data, source.nbytes)
        return result

    def is_busy(self, _):
        return not self.cupy.cuda.get_current_stream().done

    def to_numpy(self, array):
        return array.get()

    def address(self, array):
        return array.data.ptr


class Jax:
    """It always works on streams of its own."""

    stream = contextlib.nullcontext
    to_numpy = staticmethod(np.asarray)

    def __init__(self):
        self.jax = pytest.importorskip("jax")
        self.jax.config.update("jax_enable_x64", True)
        self.read = self.jax.dlpack.from_dlpack
        power, where = self.jax.numpy.linalg.matrix_power, self.jax.numpy.where
        self.delayed = self.jax.jit(lambda noise, it: where(power(noise, 256).sum() < 1, it, 0))

    def slowly(self, values):
        return self.delayed(self.jax.numpy.full((8192, 8192), 1e-9), self.jax.numpy.asarray(values))

    def is_busy(self, array):
        return not array.is_ready()

    def address(self, array):
        return array.unsafe_buffer_pointer()


@pytest.fixture(params=[Torch, CuPy, Jax])
def library(request):
    return request.param()


def address_of(column):
    """That of the column's own memory."""
    return column.tensor(copy=False).__cuda_array_interface__["data"][0]


def pending():
    """A column that a kernel of ours has yet to write."""
    producer, values = Torch(), VALUES + np.random.default_rng().integers(1, 1000)
    values = values.astype("f4")
    # The first cast in a process loads its kernel, and may wait for others.
    pinframe.upload(values).cast("float64").to_numpy()
    pinframe.upload(np.zeros(ROWS))
    with producer.stream():
        column = pinframe.upload(producer.slowly(values), copy=False).cast("float64", lossy=True)
        assert not producer.torch.cuda.current_stream().query()
    return column, values


def test_the_whole_way_on_real_data(library, root):
    frame = pd.read_parquet(root / "datasets/flights.parquet").astype({"dep_delay": "f8"})
    table = pinframe.upload(frame)
    with library.stream():
        x = library.read(table["dep_delay"])
        result = pinframe.from_columns({"y": x * 2})
    del table, x
    np.testing.assert_array_equal(result.to_pandas().y, frame.dep_delay * 2)


def test_they_read_our_memory_after_we_are_gone(library):
    column = pinframe.upload(VALUES, device=pinframe.Device())
    with library.stream():
        tensor = library.read(column.tensor(copy=False))
        assert library.address(tensor) == address_of(column)
        del column
        gc.collect()
        pinframe.upload(-VALUES)
        np.testing.assert_array_equal(library.to_numpy(tensor + 1), VALUES + 1)


@pytest.mark.parametrize("copy", [True, False])
def test_their_stream_waits_for_our_kernel(library, copy):
    with library.stream():
        library.to_numpy(library.read(pinframe.upload(np.zeros(ROWS))) + 0)
        column, values = pending()
        tensor = library.read(column if copy else column.tensor(copy=False))
        del column
        np.testing.assert_array_equal(library.to_numpy(tensor + 0), values)


@pytest.mark.parametrize("copy", [True, False])
def test_we_wait_for_their_kernel(library, copy):
    with library.stream():
        # The first calls compile and load, which waits.
        pinframe.upload(library.slowly(-VALUES)).to_numpy()
        tensor = library.slowly(VALUES)
        assert library.is_busy(tensor)
        column = pinframe.upload(tensor, copy=copy)
    np.testing.assert_array_equal(column.to_numpy(), VALUES)


def test_we_keep_their_memory(library):
    with library.stream():
        tensor = library.slowly(VALUES)
        table = pinframe.from_columns({"x": tensor}, copy=False)
        address = library.address(tensor)
        del tensor
        others = [library.read(pinframe.upload(VALUES)) * 0 for _ in range(3)]
    np.testing.assert_array_equal(table["x"].to_numpy(), VALUES)
    assert address == address_of(table["x"]) not in map(library.address, others)


def test_what_they_still_read_is_not_reused(eventually):
    consumer, device = Torch(), pinframe.Device()
    with consumer.stream():
        tensor = consumer.read(pinframe.upload(VALUES, device=device))
        copy = tensor + 0
        consumer.torch.cuda._sleep(SLOW_CYCLES)
        copy.copy_(tensor)
        del tensor
        pinframe.upload(-VALUES, device=device)
        np.testing.assert_array_equal(consumer.to_numpy(copy), VALUES)
    eventually(lambda: device.statistics().device.used == 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_shape_goes_both_ways(library, dtype):
    for shape in [(7,), (3, 4, 2), (0,)]:
        array = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
        tensor = library.read(pinframe.upload(array))
        np.testing.assert_array_equal(library.to_numpy(tensor), array, strict=True)
        np.testing.assert_array_equal(pinframe.upload(tensor).to_numpy(), array, strict=True)


@pytest.mark.parametrize("order", ["C", "F"])
def test_they_read_a_matrix(library, order):
    matrix = pinframe.from_columns({"a": [1, 2, 3], "b": [4.0, 5.0, 6.0]}).matrix(
        "float32", order=order
    )
    assert library.to_numpy(library.read(matrix)).tolist() == [[1, 4], [2, 5], [3, 6]]


def test_they_read_lists_that_are_equally_long(library):
    rows = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
    assert library.to_numpy(library.read(pinframe.upload(pa.array(rows))[1:])).tolist() == rows[1:]


def test_pytorch_rounds_to_bfloat16_as_we_do():
    torch = Torch().torch
    values = np.random.default_rng(0).normal(size=(5000, 3)).astype("f4")
    ours = torch.from_dlpack(pinframe.upload(values).tensor(torch.bfloat16, lossy=True))
    assert ours.dtype == torch.bfloat16
    assert torch.equal(ours.cpu(), torch.from_numpy(values).bfloat16())


@pytest.mark.parametrize("include_end", [False, True])
def test_an_embedding_bag_takes_items_and_offsets(include_end):
    torch = Torch().torch
    column = pinframe.upload(pa.array([[9], [1, 2], None, [], [3]]))[1:]
    sums = torch.nn.functional.embedding_bag(
        torch.from_dlpack(column.items()),
        torch.arange(10.0, device="cuda")[:, None],
        torch.from_dlpack(column.offsets(include_end=include_end)),
        mode="sum",
        include_last_offset=include_end,
    )
    assert sums.flatten().tolist() == [3, 0, 0, 3]


def test_a_tensor_is_whole_on_each_stream_that_reads_it(library):
    tensor = pinframe.upload(VALUES).tensor(scale=2)
    for _ in range(3):
        with library.stream():
            np.testing.assert_array_equal(library.to_numpy(library.read(tensor)), VALUES * 2)


def test_they_read_a_slice(library):
    column = pinframe.upload(VALUES)[3:6]
    assert library.to_numpy(library.read(column)).tolist() == [3, 4, 5]


def test_their_views_and_masks_are_columns(library):
    array = np.arange(12.0).reshape(4, 3)
    with library.stream():
        tensor = library.read(pinframe.upload(array))
        table = pinframe.from_columns({"middle": tensor[:, 1], "ends": tensor[:, ::2]})
        back = table.filter(tensor[:, 0] > 4).to_arrow().to_pydict()
        assert pinframe.upload(tensor.T).to_numpy().tolist() == array.T.tolist()
    assert back == {"middle": [7, 10], "ends": [[6, 8], [9, 11]]}


def test_pytorchs_other_tensors():
    torch = Torch().torch
    tracked = torch.ones(2, device="cuda", requires_grad=True) * 2
    table = pinframe.from_columns(
        {"a": tracked, "b": torch.ones(2), "c": torch.ones(2).pin_memory()}
    )
    assert table.cast(torch.int8).to_arrow().to_pydict() == {"a": [2, 2], "b": [1, 1], "c": [1, 1]}
    assert pinframe.upload(torch._neg_view(tracked)).to_numpy().tolist() == [-2, -2]
    for refused in (tracked.bfloat16(), tracked.cpu().bfloat16(), tracked.cpu().to_sparse()):
        with pytest.raises(pinframe.Error):
            pinframe.upload(refused)
    with pytest.raises(pinframe.Error):
        pinframe.upload(tracked, device=pinframe.Device("host"))


def test_the_cuda_array_interface_is_ready_when_it_is_read():
    cupy, torch = CuPy().cupy, Torch().torch
    for read in (cupy.asarray, lambda column: torch.as_tensor(column, device="cuda")):
        column, values = pending()
        with cupy.cuda.Stream(non_blocking=True):
            array = cupy.from_dlpack(read(column))
            assert array.data.ptr == column.__cuda_array_interface__["data"][0]
            del column
            np.testing.assert_array_equal(array.get(), values)
    filled = cupy.asarray(pinframe.upload(pa.array([1.0, None])))
    gc.collect()
    np.testing.assert_array_equal(filled.get(), [1, np.nan])
    matrix = pinframe.from_columns({"a": [1, 2, 3], "b": [4, 5, 6]}).matrix("int8", order="F")
    assert cupy.asarray(matrix).get().tolist() == [[1, 4], [2, 5], [3, 6]]


class Interfaced:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


@pytest.mark.parametrize("copy", [True, False])
def test_a_cuda_array_interface_without_a_stream_is_on_the_default_stream(copy):
    producer = CuPy()
    pinframe.upload(producer.slowly(-VALUES)).to_numpy()
    array = producer.slowly(VALUES)
    assert producer.is_busy(array)
    column = pinframe.upload(Interfaced(array, stream=None), **({} if copy else {"copy": False}))
    np.testing.assert_array_equal(column.to_numpy(), VALUES)


def test_we_wait_for_the_stream_of_a_cuda_array_interface():
    producer = CuPy()
    with producer.stream():
        column = pinframe.upload(Interfaced(producer.slowly(VALUES)))
        np.testing.assert_array_equal(column.to_numpy(), VALUES)
        with pytest.raises(pinframe.InputError, match="contiguous"):
            pinframe.upload(Interfaced(producer.cupy.arange(8)[::2]))


@pytest.mark.parametrize("stream", [None, 1, 2, -1])
def test_dlpacks_special_streams(stream):
    cupy = CuPy().cupy
    column, values = pending()

    class Named:
        __dlpack_device__ = column.__dlpack_device__

        def __dlpack__(self, **_):
            return column.__dlpack__(stream=stream)

    with cupy.cuda.Stream.ptds if stream == 2 else cupy.cuda.Stream.null:
        array = cupy.from_dlpack(Named())
        if stream == -1:
            assert cupy.cuda.Stream.null.done
            cupy.cuda.runtime.deviceSynchronize()
        np.testing.assert_array_equal(array.get(), values)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_sparse_matrices_go_to_and_from_cupy(form):
    library, scipy = CuPy(), pytest.importorskip("scipy.sparse")
    source = scipy.random_array((300, 200), density=0.05, format=form, rng=0)
    with library.stream():
        matrix = pinframe.upload(source)
        theirs = matrix.to_cupy()
        assert theirs.data.data.ptr != address_of(matrix.data)
        del matrix
        np.testing.assert_allclose((theirs @ library.cupy.ones(200)).get(), source @ np.ones(200))
        doubled = theirs * 2
        ours = pinframe.upload(doubled, copy=False)
        assert address_of(ours.data) == doubled.data.data.ptr
        del doubled, theirs
    np.testing.assert_array_equal(ours.to_scipy().toarray(), source.toarray() * 2)


def test_cupy_multiplies_the_chosen_rows_of_a_sparse_matrix():
    library, scipy = CuPy(), pytest.importorskip("scipy.sparse")
    source = scipy.random_array((300, 200), density=0.05, format="csr", rng=0)
    matrix = pinframe.upload(source)
    for ours, expected in [
        (matrix[7:250][3:], source[10:250]),
        (matrix.take(library.cupy.array([299, 4, 4])), source[[299, 4, 4]]),
        (pinframe.SparseMatrix.from_column(matrix.to_column()[101:]), source[101:]),
    ]:
        product = ours.to_cupy() @ library.cupy.arange(200.0)
        np.testing.assert_allclose(product.get(), expected @ np.arange(200.0))


@pytest.mark.parametrize("width", ["i4", "i8"])
def test_cupy_cannot_change_our_matrix(width):
    cupy, scipy = CuPy().cupy, pytest.importorskip("scipy.sparse")
    source = scipy.csr_array(([1.0, 2.0], [1, 0], [0, 2]))
    source.indptr, source.indices = source.indptr.astype(width), source.indices.astype(width)
    matrix = pinframe.upload(source)
    matrix.to_cupy().sort_indices()
    matrix.to_cupy().data[:] = 0
    cupy.cuda.runtime.deviceSynchronize()
    assert matrix.to_scipy().toarray().tolist() == [[2, 1]]


def test_exit_is_clean_with_memory_shared_both_ways(run_python):
    Torch(), CuPy()
    run_python("""
        import cupy, pinframe, torch
        tensors = {"x": torch.ones(9, device="cuda"), "y": cupy.ones(9)}
        ours = pinframe.from_columns(tensors, copy=False)
        theirs = torch.from_dlpack(ours["y"], copy=False), cupy.from_dlpack(pinframe.upload([1]))
        torch.cuda._sleep(400_000_000)
        pinframe.upload(tensors["x"] * 2, copy=False).cast("float64")
    """)


def test_their_writes_do_not_reach_our_tables():
    torch, cupy = Torch().torch, CuPy().cupy
    table = pinframe.from_columns({"x": VALUES})
    other = table.rename({"x": "y"})
    readers = [torch.from_dlpack, cupy.from_dlpack, cupy.asarray]
    for read in [*readers, lambda column: torch.as_tensor(column, device="cuda")]:
        for source in (table["x"], table["x"].tensor(), table["x"].tensor(fill=0)):
            tensor = read(source)
            tensor -= 100
            assert float(tensor[0]) == -100
    np.testing.assert_array_equal(other["y"].to_numpy(), VALUES)
    assert torch.from_dlpack(table["x"], copy=False).data_ptr() == address_of(table["x"])


@pytest.mark.parametrize("dtype", ["f4", "?"])
@pytest.mark.parametrize("kind", [Torch, CuPy])
def test_a_buffer_that_its_owner_reuses_is_not_followed(kind, dtype):
    library, values = kind(), VALUES.astype(dtype)
    table = pinframe.from_columns({"n": values})
    uploads = [
        pinframe.upload,
        lambda tensor: pinframe.upload(Interfaced(tensor)) if kind is CuPy else table["n"],
        lambda tensor: pinframe.from_columns({"x": tensor})["x"],
        lambda tensor: table.with_column("x", tensor)["x"],
    ]
    with library.stream():
        for upload in uploads:
            buffer = library.slowly(values)
            column = upload(buffer)
            buffer[:] = 0
            np.testing.assert_array_equal(column.to_numpy(), values)


def test_a_graph_is_captured_right_after_a_tensor_is_dropped():
    torch = Torch().torch
    x = torch.zeros(8, device="cuda")
    for _ in range(10):
        graph, tensor = torch.cuda.CUDAGraph(), torch.from_dlpack(pinframe.upload(VALUES))
        with torch.cuda.stream(torch.cuda.Stream()):
            x += 0
            del tensor
            graph.capture_begin()
            x += 1
            time.sleep(0.05)
            graph.capture_end()
        graph.replay()
    assert x.tolist() == [10] * 8
