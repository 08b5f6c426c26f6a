"""Finding the protocol by which an object reaches a device."""

from __future__ import annotations

import array
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _native, _pandas
from ._arguments import is_instance, require
from ._errors import Error, InputError, WrongTypeError
from ._pandas import LabelledTable
from ._readers import Reader, check_exportable
from ._tensor import DLPACK_CPU, LEGACY_STREAM, TYPE_STRINGS
from ._values import arrow_array

ARROW_CPU = 1
DLPACK_PINNED = 3
DLPACK_VERSION = (1, 0)
# A column of this many chunks takes longer to import than a thread takes to wake.
MIN_THREADED_CHUNKS = 32

# An import gives the data on the device, and whether that is a lone column.
Imported = tuple[LabelledTable, bool]


def device_of(data: object) -> _native.Device | None:
    """Return the device of one of this package's objects, and None for any other object."""
    is_ours = type(data).__module__ == "pinframe"
    return getattr(getattr(data, "_handle", None), "device", None) if is_ours else None


def check_device(device: _native.Device, data: object) -> None:
    if device_of(data) not in (None, device):
        remedy = "; use `copy_to`" if hasattr(data, "copy_to") else ""
        raise InputError(f"the {type(data).__name__} belongs to another Device{remedy}")


def import_column(
    device: _native.Device, data: Any, *, copy: bool = True, if_empty: str = "int64"
) -> LabelledTable:
    """Import data that must be one column. A `Column` keeps its chunks."""
    if isinstance(data, list | tuple | range) and not data:
        importer = _native.Importer(device, True, copy)
        return LabelledTable.plain(importer.host_tensor(data, 0, if_empty, [0]))
    column, is_column = import_data(device, data, merge=device_of(data) is None, copy=copy)
    if not is_column:
        raise WrongTypeError(f"expected one column, and not a {type(data).__name__}")
    return column


def aligned_column(
    table: LabelledTable, data: Any, *, copy: bool = True, if_empty: str = "int64"
) -> LabelledTable:
    """Import one column. If both it and the table have labels, it gets the table's order."""
    device = table.handle.device
    column = import_column(device, data, copy=copy, if_empty=if_empty)
    if (positions := table.positions_in(column)) is None:
        return column
    return column.with_handle(column.handle.take(import_column(device, positions).handle))


def import_data(device: _native.Device, data: Any, *, merge: bool, copy: bool) -> Imported:
    """Put any supported object on the device, by the first protocol that it has."""
    # Protocols are looked up on the class, since a frame also has its columns as attributes.
    kind, importer = type(data), _native.Importer(device, merge, copy)
    if device_of(data) is not None:
        check_device(device, data)
        match data._handle:
            case _native.Resident():
                handle = importer.stacked(data._handle, [])
                return data._labelled.with_handle(handle), kind._IS_COLUMN
            case _native.Stream():
                return data._collect(importer), False
            case _native.Sparse():
                return LabelledTable.plain(data._handle.to_column()), True
            case _native.Tensor() if not data._handle.is_row_major():
                raise InputError("a column's rows are contiguous, and this matrix has order='F'")
    if hasattr(kind, "tocsr"):
        rows = import_sparse_parts(device, data, ("csr",), copy=copy).to_column()
        return LabelledTable.plain(rows), True
    if (is_column := _pandas.is_column(data)) or _pandas.is_frame(data):
        table = _pandas.upload_arrays(device, importer, data, as_column=is_column)
        return table or _by_stream(importer, data, is_column=is_column)[0], is_column
    if (imported := _by_arrow(importer, data)) is not None:
        return imported
    if hasattr(kind, "__dlpack__"):
        native = _by_dlpack(
            importer, data, shares_host=not copy and device.dlpack_device()[0] == DLPACK_CPU
        )
    elif (interface := getattr(data, "__cuda_array_interface__", None)) is not None:
        native = _by_cuda_interface(importer, device.dlpack_device(), data, interface)
    elif isinstance(data, list | tuple | range):
        native = _by_list(importer, data)
    else:
        raise WrongTypeError(
            f"a {kind.__module__}.{kind.__qualname__} has no Arrow capsule and is no tensor or list"
        )
    return LabelledTable.plain(native), True


def import_sparse_parts(
    device: _native.Device, matrix: Any, formats: tuple[str, ...], *, copy: bool
) -> _native.Sparse:
    """Import a matrix of SciPy or CuPy. It becomes CSR unless it has one of these formats."""
    if len(matrix.shape) != 2:
        raise InputError(f"a sparse matrix has two dimensions, and not {len(matrix.shape)}")
    if matrix.format not in formats:
        matrix = matrix.tocsr()
    arrays = (matrix.indptr, matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz])
    parts = [import_data(device, array, merge=True, copy=copy)[0].handle for array in arrays]
    return _native.Sparse(device, matrix.format == "csr", matrix.shape, parts)


def _by_arrow(importer: _native.Importer, data: Any) -> Imported | None:
    kind = type(data)
    # Arrow passes a table and a column of structs alike.
    is_column = not hasattr(kind, "columns") and any(hasattr(kind, it) for it in ("dtype", "type"))
    has_host_array = hasattr(kind, "__arrow_c_array__")
    has_host_stream = hasattr(kind, "__arrow_c_stream__")
    if hasattr(kind, "__arrow_c_device_array__"):
        schema, array = data.__arrow_c_device_array__()
        if _native.device_type_of(array) != ARROW_CPU or not (has_host_array or has_host_stream):
            native, is_column = importer.device_array(schema, array, is_column)
            return _pandas.attach(native), is_column
    if has_host_array:
        check_exportable(data)
        schema, array = data.__arrow_c_array__()
        native, is_column = importer.host_array(schema, array, is_column)
        return _pandas.attach(native), is_column
    if (columns := _by_columns(importer, data)) is not None:
        return _pandas.attach(columns), False
    if has_host_stream:
        return _by_stream(importer, data, is_column=is_column)
    if hasattr(kind, "__arrow_c_device_stream__"):
        return _pandas.attach(importer.device_stream(data.__arrow_c_device_stream__())), False
    return None


def _by_columns(importer: _native.Importer, data: Any) -> _native.Resident | None:
    """Import a pyarrow table of many chunks, a column to a thread. Anything else gives None."""
    if not is_instance(data, "pyarrow", "Table") or data.num_columns < 2:
        return None
    if data.column(0).num_chunks < MIN_THREADED_CHUNKS:
        return None
    check_exportable(data)
    streams = [column.__arrow_c_stream__() for column in data.columns]
    return importer.host_columns(data.schema.__arrow_c_schema__(), streams)


def _by_stream(importer: _native.Importer, data: Any, *, is_column: bool) -> Imported:
    reader = Reader(data, is_column=is_column)
    with reader.reraising_interrupts():
        native = importer.host_stream(reader.source)
    return _pandas.attach(native, reader.info), reader.source.is_column


def _by_dlpack(importer: _native.Importer, data: Any, *, shares_host: bool) -> _native.Resident:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    is_torch = torch is not None and isinstance(data, torch.Tensor)
    if is_torch:
        data = data.detach().resolve_neg()
    with _exporting(data):
        place = data.__dlpack_device__()[0]
        if shares_host and place == DLPACK_CPU and not is_instance(data, "numpy", "ndarray"):
            return _by_capsule(importer, data.contiguous() if is_torch else data)
    if place in (DLPACK_CPU, DLPACK_PINNED):
        return _by_numpy(importer, data, shares=shares_host)
    # PyTorch and CuPy export from the current GPU's current stream.
    if torch and is_torch:
        with torch.cuda.device(data.device):
            return _by_capsule(importer, data.contiguous())
    if cupy and isinstance(data, cupy.ndarray):
        with data.device:
            return _by_capsule(importer, data if data.flags.c_contiguous else data.copy("C"))
    return _by_capsule(importer, data)


@contextmanager
def _exporting(tensor: Any) -> Iterator[None]:
    """Turn each library's own exception for a tensor that it cannot export into one of ours."""
    try:
        yield
    except Error:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        dtype = getattr(tensor, "dtype", "an unknown type")
        raise WrongTypeError(f"a tensor of {dtype} cannot become a column: {error}") from error


def _by_numpy(importer: _native.Importer, data: Any, *, shares: bool) -> _native.Resident:
    numpy = require("numpy")
    with _exporting(data):
        values = data if isinstance(data, numpy.ndarray) else numpy.from_dlpack(data)
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if values.ndim == 0:
        raise InputError("a column needs a dimension for its rows, and this is a scalar")
    dtype = values.dtype.name
    if dtype not in TYPE_STRINGS or hasattr(values, "mask"):
        return _by_pyarrow(importer, values)
    values = numpy.require(values, requirements=["C", "A"])
    if shares:
        return _by_capsule(importer, values)
    return importer.host_tensor(values, values.ctypes.data, dtype, list(values.shape))


def _by_capsule(importer: _native.Importer, data: Any) -> _native.Resident:
    def export(stream: int | None) -> object:
        with _exporting(data):
            try:
                return data.__dlpack__(stream=stream, max_version=DLPACK_VERSION)
            except TypeError:
                return data.__dlpack__(stream=stream)

    return importer.tensor(export)


def _by_cuda_interface(
    importer: _native.Importer, place: tuple[int, int], owner: object, interface: dict[str, Any]
) -> _native.Resident:
    names = {typestr[1:]: name for name, typestr in TYPE_STRINGS.items()}
    typestr, strides = interface["typestr"], interface.get("strides")
    if typestr[0] == ">" or typestr[1:] not in names or interface.get("mask") is not None:
        raise WrongTypeError(f"expected plain numbers without a mask, and not {typestr!r}")
    size = int(typestr[2:])
    if strides is not None and any(stride % size for stride in strides):
        raise InputError(f"the strides {strides} are not whole values; make it contiguous")
    if interface.get("stream") == 0:
        raise InputError("the CUDA array interface forbids the stream 0")
    dimensions = (list(interface["shape"]), strides and [stride // size for stride in strides])
    start = (interface["data"][0] or 0, place[1])
    # cuDF and Numba name no stream for their work on the legacy default stream.
    stream = interface.get("stream") or LEGACY_STREAM
    return importer.cuda_array(owner, start, names[typestr[1:]], dimensions, stream)


def _by_list(importer: _native.Importer, values: Any) -> _native.Resident:
    """Import a list. Plain integers, floats or Booleans, as for `take`, need no other library."""
    kinds = set(map(type, values))
    for kind, code, dtype in ((int, "q", "int64"), (float, "d", "float64"), (bool, "B", "bool")):
        if kinds == {kind}:
            try:
                packed = array.array(code, values)
            except OverflowError as error:
                raise InputError("an integer of the list does not fit int64") from error
            return importer.host_tensor(packed, packed.buffer_info()[0], dtype, [len(packed)])
    return _by_pyarrow(importer, values)


def _by_pyarrow(importer: _native.Importer, values: Any) -> _native.Resident:
    pyarrow, converted = require("pyarrow"), arrow_array(values)
    chunks = converted if hasattr(converted, "chunks") else pyarrow.chunked_array([converted])
    return _by_stream(importer, chunks, is_column=True)[0].handle
