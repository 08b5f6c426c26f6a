"""Finding the protocol by which an object reaches a device."""

from __future__ import annotations

import array
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from . import _native
from ._arguments import is_instance, needed
from ._errors import Error, InputError, WrongTypeError
from ._labelled import Labelled, arrived
from ._labels import Labels, positions_in
from ._readers import Reader, check_exportable
from ._tensor import DLPACK_CPU, LEGACY_STREAM, TYPE_STRINGS, place_of
from ._values import arrow_array

ARROW_CPU = 1
DLPACK_PINNED = 3
DLPACK_VERSION = (1, 0)

# The rows, and whether they are a lone column.
Imported = tuple[Labelled, bool]


def device_of(data: object) -> _native.Device | None:
    """That of one of this package's tables, columns, tensors, matrices or batches."""
    is_ours = type(data).__module__ == "pinframe"
    return getattr(getattr(data, "_handle", None), "device", None) if is_ours else None


def check_device(device: _native.Device, data: object) -> None:
    if device_of(data) not in (None, device):
        remedy = "; use `copy_to`" if hasattr(data, "copy_to") else ""
        raise InputError(f"the {type(data).__name__} belongs to another Device{remedy}")


def column_on(
    device: _native.Device, data: Any, *, copy: bool = True, if_empty: str = "int64"
) -> Labelled:
    """One column. That of a `Column` keeps its chunks."""
    if isinstance(data, list | tuple | range) and not data:
        importer = _native.Importer(device, True, copy)
        return Labelled.plain(importer.host_tensor(data, 0, if_empty, [0]))
    column, is_column = bring(device, data, merge=device_of(data) is None, copy=copy)
    if not is_column:
        raise WrongTypeError(f"expected one column, and not a {type(data).__name__}")
    return column


def are_aligned(first: Labels, second: Labels) -> bool:
    """Whether rows are known to meet by position, without a look at their labels.

    The columns of one upload do, since only the user's own slices and takes can have moved them.
    """
    are_equal = first.as_range is not None and first.as_range == second.as_range
    return are_equal or first.origin is second.origin


def aligned_column(
    table: Labelled, data: Any, *, copy: bool = True, if_empty: str = "int64"
) -> Labelled:
    """One column, in the order of the table's labels if it has labels of its own."""
    device, labels = table.handle.device, table.labels
    column = column_on(device, data, copy=copy, if_empty=if_empty)
    if labels is None or column.labels is None or are_aligned(labels, column.labels):
        return column
    if (positions := positions_in(column.labels.to_index(), labels.to_index())) is None:
        return column
    return replace(column, handle=column.handle.take(column_on(device, positions).handle))


def bring(device: _native.Device, data: Any, *, merge: bool, copy: bool) -> Imported:
    # The class is asked, since a frame answers for its columns' names too.
    kind, importer = type(data), _native.Importer(device, merge, copy)
    if device_of(data) is not None:
        check_device(device, data)
        match data._handle:
            case _native.Resident():
                return replace(
                    data._rows, handle=importer.stacked(data._handle, [])
                ), kind._IS_COLUMN
            case _native.Stream():
                return data._collect(importer), False
            case _native.Tensor() if not data._handle.is_row_major():
                raise InputError("a column's rows are contiguous, and this matrix has order='F'")
    if is_instance(data, "pandas", "Series", "Index") or is_instance(
        data, "pandas.api.extensions", "ExtensionArray"
    ):
        return _of_pandas(importer, data), True
    if (imported := _by_arrow(importer, data)) is not None:
        return imported
    if hasattr(kind, "__dlpack__"):
        native = _by_dlpack(
            importer, data, shares_host=not copy and place_of(device)[0] == DLPACK_CPU
        )
    elif (interface := getattr(data, "__cuda_array_interface__", None)) is not None:
        native = _by_cuda_interface(importer, place_of(device), data, interface)
    elif isinstance(data, list | tuple | range):
        native = _of_values(importer, data)
    else:
        raise WrongTypeError(
            f"a {kind.__module__}.{kind.__qualname__} has no Arrow capsule and is no tensor or list"
        )
    return Labelled.plain(native), True


def _of_pandas(importer: _native.Importer, values: Any) -> Labelled:
    """A Series, an Index or one of pandas' own arrays."""
    pandas = needed("pandas")
    if isinstance(values, pandas.MultiIndex):
        raise WrongTypeError("a MultiIndex is several columns; pass its `to_frame(index=False)`")
    series = pandas.Series(values, dtype=values.dtype, copy=False).copy(deep=False)
    labels = Labels.of_series(values.index) if isinstance(values, pandas.Series) else None
    series.index = pandas.RangeIndex(len(series))
    column = _by_stream(importer, series, is_column=False)[0]
    if (header := column.header) and header.original:
        label = pandas.Index([series.name], object, tupleize_cols=False)
        header = replace(header, original=header.original._replace(labels=label))
    return replace(column, header=header, labels=labels)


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
            return arrived(native), is_column
    if has_host_array:
        check_exportable(data)
        schema, array = data.__arrow_c_array__()
        native, is_column = importer.host_array(schema, array, is_column)
        return arrived(native), is_column
    if has_host_stream:
        return _by_stream(importer, data, is_column=is_column)
    if hasattr(kind, "__arrow_c_device_stream__"):
        return arrived(importer.device_stream(data.__arrow_c_device_stream__())), False
    return None


def _by_stream(importer: _native.Importer, data: Any, *, is_column: bool) -> Imported:
    reader = Reader(data, is_column=is_column)
    with reader.reading():
        native = importer.host_stream(reader.source)
    return arrived(native, reader.header), reader.source.is_column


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
    # Both export from the current GPU's current stream.
    if torch and is_torch:
        with torch.cuda.device(data.device):
            return _by_capsule(importer, data.contiguous())
    if cupy and isinstance(data, cupy.ndarray):
        with data.device:
            return _by_capsule(importer, data if data.flags.c_contiguous else data.copy("C"))
    return _by_capsule(importer, data)


@contextmanager
def _exporting(tensor: Any) -> Iterator[None]:
    """Each library has its own exception for a tensor that it cannot pass on."""
    try:
        yield
    except Error:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        dtype = getattr(tensor, "dtype", "an unknown type")
        raise WrongTypeError(f"a tensor of {dtype} cannot become a column: {error}") from error


def _by_numpy(importer: _native.Importer, data: Any, *, shares: bool) -> _native.Resident:
    numpy = needed("numpy")
    with _exporting(data):
        values = data if isinstance(data, numpy.ndarray) else numpy.from_dlpack(data)
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if not _is_plain(values):
        return _by_pyarrow(importer, values)
    values = numpy.require(values, requirements=["C", "A"])
    if shares:
        return _by_capsule(importer, values)
    return importer.host_tensor(values, values.ctypes.data, values.dtype.name, list(values.shape))


def _by_capsule(importer: _native.Importer, data: Any) -> _native.Resident:
    def export(stream: int | None) -> object:
        with _exporting(data):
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
    # cuDF and Numba name no stream for their work on the legacy default stream.
    stream = interface.get("stream") or LEGACY_STREAM
    return importer.cuda_array(owner, start, names[typestr[1:]], dimensions, stream)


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
    return _by_stream(importer, chunks, is_column=True)[0].handle
