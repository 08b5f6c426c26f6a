"""Everything that pinframe knows about pandas. The other modules use only the names listed here.

A frame holds more than its Arrow columns do: an index, column labels of any type, dtypes and attrs.

    in:   frame --to_arrow--> pyarrow table and FrameInfo --upload, attach--> LabelledTable
    out:  LabelledTable --to_pandas--> frame

With many rows, the device converts instead of pyarrow, in `device_inbound` and `device_outbound`.

A file or an Arrow table that pandas wrote joins this path at `attach`, since its metadata gives the
`FrameInfo`. Every `Table` and `Column` wraps a `LabelledTable`, whether or not it came from pandas.

Importing this package does not import pandas. The modules that convert do, so they are imported
only by the calls that need them.
"""

from __future__ import annotations

from typing import Any

from .. import _native
from .._arguments import is_instance, require
from .concat import concatenated
from .loading import SourceLabels
from .metadata import METADATA_KEY, FrameInfo, label_text
from .stored import from_stored, to_stored
from .table import LabelledTable, attach

__all__ = [
    "METADATA_KEY",
    "FrameInfo",
    "LabelledTable",
    "SourceLabels",
    "attach",
    "concatenated",
    "fill_values",
    "from_stored",
    "is_column",
    "is_frame",
    "snapshot",
    "to_arrow",
    "to_pandas",
    "to_stored",
    "upload_arrays",
]


def is_frame(data: object) -> bool:
    """Whether the data is a DataFrame or a Series, which a load reads as a frame of one column."""
    return is_instance(data, "pandas", "DataFrame", "Series")


def is_column(data: object) -> bool:
    """Whether the data is a Series, an Index or one of pandas' own arrays."""
    return is_instance(data, "pandas", "Series", "Index") or is_instance(
        data, "pandas.api.extensions", "ExtensionArray"
    )


def to_arrow(
    data: Any, *, as_column: bool = False, as_batch: bool = False
) -> tuple[Any, FrameInfo]:
    """The way in: convert pandas' data to a pyarrow table, or refuse it if a value would change.

    Args:
        as_column: The table is to become a `Column`, so a Series' index stays out of it.
        as_batch: The frame is one of many in a stream, so the table must stand on its own.
    """
    require("pyarrow")
    from . import inbound

    if as_column:
        return inbound.convert_column(data)
    return inbound.convert_batch(data) if as_batch else inbound.convert_frame(data)


def upload_arrays(
    device: _native.Device, importer: _native.Importer, data: Any, *, as_column: bool
) -> LabelledTable | None:
    """The way in for many rows, which the device converts. It returns None if the host is to."""
    if len(data) < _native.MIN_CONVERTED_ROWS or not (as_column or len(data.columns)):
        return None
    require("pyarrow")
    from . import device_inbound

    return device_inbound.upload(device, importer, data, as_column=as_column)


def to_pandas(table: LabelledTable, *, as_column: bool, pinned: bool) -> Any:
    """The way out: download a table as a DataFrame, or its only column as a Series."""
    require("pandas")
    require("pyarrow")
    from . import outbound

    return outbound.download(table, as_column=as_column, pinned=pinned)


def snapshot(frame: Any) -> Any:
    """Return a frame that keeps the present values for as long as it lives. It may be a copy."""
    pandas = require("pandas")
    copies_on_write = int(pandas.__version__.partition(".")[0]) >= 3
    return frame.copy(deep=not (copies_on_write or pandas.options.mode.copy_on_write is True))


def fill_values(value: Any) -> dict[str, Any] | None:
    """Return a Series' values by column name, without missing ones. Anything else gives None."""
    if not is_instance(value, "pandas", "Series"):
        return None
    return {label_text(label): fill for label, fill in value.dropna().items()}
