"""Arrow columns on a GPU, moved there and back at the speed of the link.

>>> import pinframe
>>> table = pinframe.from_columns({"delay": [11, -4]}, device=pinframe.Device("host"))
>>> table.filter([True, False]).to_arrow().to_pydict()
{'delay': [11]}

Start at `upload` or `load`. A call that waits releases the GIL meanwhile, and Ctrl-C cancels it.
"""

from . import _exit, _native
from ._batches import Batches
from ._column import Column
from ._concat import concat
from ._data_loader import DataLoader
from ._device import (
    Device,
    DeviceInfo,
    DeviceSettings,
    default_device,
    list_devices,
    set_default_device,
)
from ._errors import (
    BadFileError,
    DeviceError,
    DeviceLostError,
    DeviceUnavailableError,
    Error,
    InputError,
    NoSuchColumnError,
    NoSuchFileError,
    OutOfBoundsError,
    OutOfMemoryError,
    OutOfRangeError,
    SourceError,
    TensorError,
    WrongTypeError,
)
from ._expr import Expr, Reduction, col, lit, when
from ._growing import GrowingTable
from ._load import load, load_batches
from ._schema import Schema
from ._sparse import SparseMatrix
from ._statistics import MemoryUsage, Statistics, Traffic
from ._table import Table
from ._tensor import Tensor
from ._tensor_spec import TensorSpec
from ._upload import from_columns, upload

__version__: str = _native.VERSION

__all__ = [
    "BadFileError",
    "Batches",
    "Column",
    "DataLoader",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceSettings",
    "DeviceUnavailableError",
    "Error",
    "Expr",
    "GrowingTable",
    "InputError",
    "MemoryUsage",
    "NoSuchColumnError",
    "NoSuchFileError",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Reduction",
    "Schema",
    "SourceError",
    "SparseMatrix",
    "Statistics",
    "Table",
    "Tensor",
    "TensorError",
    "TensorSpec",
    "Traffic",
    "WrongTypeError",
    "col",
    "concat",
    "default_device",
    "from_columns",
    "list_devices",
    "lit",
    "load",
    "load_batches",
    "set_default_device",
    "upload",
    "when",
]

# Tracebacks and pickles name the public module.
for _name in __all__:
    globals()[_name].__module__ = __name__

_exit.register()
