"""Tensors, which are exported through DLPack and the CUDA array interface."""

from __future__ import annotations

from typing import Any, NoReturn

from . import _native
from ._arguments import require
from ._device import Device
from ._errors import InputError, TensorError, WrongTypeError

DLPACK_CPU = 1
LEGACY_STREAM = 1

TYPE_STRINGS = {
    "bool": "|b1",
    "int8": "|i1",
    "uint8": "|u1",
    **{
        f"{kind}{8 * size}": f"<{kind[0]}{size}"
        for kind in ("int", "uint", "float")
        for size in (2, 4, 8)
    },
}


class _Memory:
    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def writable_view(owner: object, interface: dict[str, Any]) -> Any:
    """Return a writable NumPy array of memory that `owner` keeps alive and nothing else reads."""
    interface = interface | {"data": (interface["data"][0], False)}
    return require("numpy").asarray(_Memory(owner, interface))


def _numpy_bfloat16() -> Any:
    try:
        return require("ml_dtypes").bfloat16
    except ModuleNotFoundError:
        raise TensorError(
            "NumPy has no bfloat16; install ml_dtypes, or ask for a tensor of float32"
        ) from None


class OnDevice:
    """A base class that refuses iteration and `==`, which would not act on the values."""

    __slots__ = ()

    def __iter__(self) -> NoReturn:
        # pandas takes an object without this method for a scalar, and puts it in every row.
        raise WrongTypeError(f"a {type(self).__name__} is on a device; download it for its values")

    def __eq__(self, other: object) -> NoReturn:
        raise WrongTypeError(f"a {type(self).__name__} has no == or !=; download it to compare it")

    __hash__ = object.__hash__


class Tensor(OnDevice):
    """Numbers without nulls on a device, from `Column.tensor`, `Table.matrix` and the like.

    `torch.from_dlpack`, `cupy.from_dlpack` and `jax.dlpack.from_dlpack` take it as it is. You may
    write what they give, unless it is from `tensor(copy=False)`, which is a column's own memory.
    """

    __slots__ = ("_handle",)
    _handle: _native.Tensor

    def __init__(self) -> None:
        raise TypeError("a Tensor comes from Column.tensor or Table.matrix")

    @classmethod
    def _wrap(cls, native: _native.Tensor) -> Tensor:
        tensor = cls.__new__(cls)
        tensor._handle = native
        return tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension."""
        return tuple(self._handle.shape())

    @property
    def dtype(self) -> str:
        """NumPy's name for the type of its values, or "bfloat16"."""
        return self._handle.dtype()

    @property
    def device(self) -> Device:
        """The device that holds it."""
        return Device._wrap(self._handle.device)

    def to_numpy(self, *, pinned: bool = True) -> Any:
        """Download it. The array is the download's own memory, pinned unless you say otherwise.

        An array of bfloat16 needs the package ml_dtypes.
        """
        dtype = _numpy_bfloat16() if self.dtype == "bfloat16" else self.dtype
        values = self._handle.download(pinned)
        if 0 in self.shape:
            return require("numpy").empty(self.shape, dtype)
        array = writable_view(values, self._interface(values.address()))
        return array.view(dtype) if self.dtype == "bfloat16" else array

    def _interface(self, address: int) -> dict[str, Any]:
        typestr = TYPE_STRINGS["uint16" if self.dtype == "bfloat16" else self.dtype]
        size = int(typestr[2:])
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": typestr,
            "strides": None if self._handle.is_row_major() else (size, size * self.shape[0]),
            "data": (address, False),
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise InputError("a download is a copy")
        values = self.to_numpy()
        return values if dtype is None else values.astype(dtype, copy=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3 of the interface. It blocks until the values are ready, and names no stream."""
        if not self.device.is_gpu:
            raise AttributeError("the host device has no __cuda_array_interface__")
        if self.dtype == "bfloat16":
            raise AttributeError("__cuda_array_interface__ has no bfloat16; use `from_dlpack`")
        return self._interface(self._handle.address()) | {"stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._handle.dlpack_device()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export it. The consumer's stream waits for the values, and this thread does not."""
        return self._dlpack(stream, max_version, dl_device, copy, is_new=False)

    def _dlpack(
        self,
        stream: int | None,
        max_version: tuple[int, int] | None,
        dl_device: tuple[int, int] | None,
        copy: bool | None,
        *,
        is_new: bool,
    ) -> object:
        """Export it. A tensor that `is_new` was made for this consumer, so it needs no copy."""
        place = self._handle.dlpack_device()
        if dl_device is not None and tuple(dl_device) != place:
            if tuple(dl_device) != (DLPACK_CPU, 0) or copy is False:
                raise TensorError(f"the tensor is on {self.device}, and not on {dl_device}")
            if self.dtype == "bfloat16":
                raise TensorError("bfloat16 is exported only on its own device; use `to_numpy`")
            options = {} if max_version is None else {"max_version": max_version}
            return self.to_numpy().__dlpack__(**options)
        if place[0] == DLPACK_CPU:
            if stream not in (None, -1):
                raise TensorError("the host device takes no stream")
            stream = None
        elif stream is None:
            stream = LEGACY_STREAM
        elif stream == 0 or stream < -1:
            raise TensorError(f"{stream} is no stream; DLPack calls the legacy default stream 1")
        is_versioned = max_version is not None and max_version[0] >= 1
        handle = self._handle.copied() if copy and not is_new else self._handle
        return handle.dlpack(stream, is_versioned, bool(copy))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<pinframe.Tensor {self.dtype} {self.shape} on {self.device.info.selector}>"
