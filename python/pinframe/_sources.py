"""Finding the protocol by which an object reaches a device."""

from __future__ import annotations

import array
import sys
from typing import Any

from . import _native
from ._arguments import needed
from ._categories import stream_of
from ._errors import InputError, WrongTypeError
from ._tensor import DLPACK_CPU, TYPE_STRINGS, place_of
from ._values import arrow_array

ARROW_CPU = 1
DLPACK_PINNED = 3
DLPACK_VERSION = (1, 0)

# The rows, and whether they are a lone column.
Imported = tuple[_native.Resident, bool]


def device_of(data: object) -> _native.Device | None:
    """That of one of this package's tables, columns, tensors, matrices or batches."""
    is_ours = type(data).__module__ == "pinframe"
    return getattr(getattr(data, "_handle", None), "device", None) if is_ours else None


def check_device(device: _native.Device, data: object) -> None:
    if device_of(data) not in (None, device):
        remedy = "; use `copy_to`" if hasattr(data, "copy_to") else ""
        raise InputError(f"the {type(data).__name__} belongs to another Device{remedy}")


def column_on(device: _native.Device, data: Any, *, if_empty: str = "int64") -> _native.Resident:
    """Whatever is on the device already is shared, and the rest is uploaded."""
    if isinstance(data, list | tuple | range) and not data:
        return _native.Importer(device, True).host_tensor(data, 0, if_empty, [0])
    native, is_column = bring(device, data, merge=True)
    if not is_column:
        raise WrongTypeError(f"expected one column, and not a {type(data).__name__}")
    return native


def bring(device: _native.Device, data: Any, *, merge: bool) -> Imported:
    # The class is asked, since a frame answers for its columns' names too.
    kind, importer = type(data), _native.Importer(device, merge)
    if device_of(data) is not None:
        check_device(device, data)
        match data._handle:
            case _native.Resident():
                return importer.own_table(data._handle), kind._IS_COLUMN
            case _native.Stream():
                return data._collect(importer), False
            case _native.Tensor() if not data._handle.is_row_major():
                raise InputError("a column's rows are contiguous, and this matrix has order='F'")
    refuse_polars_objects(data)
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.Series | pandas.Index):
        # Only a frame's export says which of pandas' dtypes it is.
        name = "" if data.name is None else str(data.name)
        frame = pandas.Series(data, copy=False).reset_index(drop=True).to_frame(name)
        return importer.host_stream(stream_of(frame), False)[0], True
    if (imported := _by_arrow(importer, data)) is not None:
        return imported
    if hasattr(kind, "__dlpack__"):
        return _by_dlpack(importer, data), True
    if (interface := getattr(data, "__cuda_array_interface__", None)) is not None:
        return _by_cuda_interface(importer, place_of(device), data, interface), True
    if isinstance(data, list | tuple | range):
        return _of_values(importer, data), True
    raise WrongTypeError(
        f"a {kind.__module__}.{kind.__qualname__} has no Arrow capsule and is no tensor or list"
    )


def refuse_polars_objects(data: object) -> None:
    """Polars would export their addresses."""
    polars = sys.modules.get("polars")
    if polars and isinstance(data, polars.DataFrame | polars.Series):
        schema = data.schema if isinstance(data, polars.DataFrame) else {data.name: data.dtype}
        if names := [name for name, dtype in schema.items() if dtype == polars.Object]:
            raise WrongTypeError(f"the column {names[0]!r} holds Python objects")


def _by_arrow(importer: _native.Importer, data: Any) -> Imported | None:
    kind = type(data)
    # Arrow passes a table and a column of structs alike.
    is_column = not hasattr(kind, "columns") and any(hasattr(kind, it) for it in ("dtype", "type"))
    has_host_array = hasattr(kind, "__arrow_c_array__")
    has_host_stream = hasattr(kind, "__arrow_c_stream__")
    if hasattr(kind, "__arrow_c_device_array__"):
        schema, array = data.__arrow_c_device_array__()
        if _native.device_type_of(array) != ARROW_CPU or not (has_host_array or has_host_stream):
            return importer.device_array(schema, array, is_column)
    if has_host_array:
        schema, array = data.__arrow_c_array__()
        return importer.host_array(schema, array, is_column)
    if not has_host_stream:
        if hasattr(kind, "__arrow_c_device_stream__"):
            return importer.device_stream(data.__arrow_c_device_stream__()), False
        return None
    return importer.host_stream(stream_of(data), is_column)


def _by_dlpack(importer: _native.Importer, data: Any) -> _native.Resident:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    is_torch = torch is not None and isinstance(data, torch.Tensor)
    if is_torch:
        data = data.detach().resolve_neg()
    if data.__dlpack_device__()[0] in (DLPACK_CPU, DLPACK_PINNED):
        return _by_numpy(importer, data)
    # Both export from the current GPU's current stream.
    if torch and is_torch:
        with torch.cuda.device(data.device):
            return share_tensor(importer, data.contiguous())
    if cupy and isinstance(data, cupy.ndarray):
        with data.device:
            return share_tensor(importer, data if data.flags.c_contiguous else data.copy("C"))
    return share_tensor(importer, data)


def _by_numpy(importer: _native.Importer, data: Any) -> _native.Resident:
    numpy = needed("numpy")
    values = data if isinstance(data, numpy.ndarray) else numpy.from_dlpack(data)
    if not _is_plain(values):
        return _by_pyarrow(importer, values)
    values = numpy.require(values, values.dtype.newbyteorder("="), ["C", "A"])
    return importer.host_tensor(values, values.ctypes.data, values.dtype.name, list(values.shape))


def share_tensor(importer: _native.Importer, data: Any) -> _native.Resident:
    def export(stream: int | None) -> object:
        try:
            return data.__dlpack__(stream=stream, max_version=DLPACK_VERSION)
        except TypeError:
            return data.__dlpack__(stream=stream)

    return importer.tensor(export)


def _is_plain(values: Any) -> bool:
    if values.ndim == 0:
        raise InputError("a column needs a dimension for its rows, and this is a scalar")
    return values.dtype.name in TYPE_STRINGS and not hasattr(values, "mask")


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
    return importer.cuda_array(
        owner, start, names[typestr[1:]], dimensions, interface.get("stream")
    )


def _of_values(importer: _native.Importer, values: Any) -> _native.Resident:
    """Indices and masks need no other library."""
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
    pyarrow, converted = needed("pyarrow"), arrow_array(values)
    chunks = converted if hasattr(converted, "chunks") else pyarrow.chunked_array([converted])
    return importer.host_stream(chunks.__arrow_c_stream__(), True)[0]
