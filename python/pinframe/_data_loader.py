"""Shuffled batches for a model, from a table or from files."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from . import _load, _native
from ._arguments import NumberType, check_count, check_names, error_context
from ._dataset import FileOptions
from ._device import Device, native_device
from ._errors import InputError, WrongTypeError
from ._expr import Expr
from ._inputs import Files, stream_or_files
from ._pandas import LabelledTable
from ._table import Table
from ._tensor import Tensor
from ._tensor_spec import TensorSpec
from ._values import FillValue

_Tensors: TypeAlias = Mapping[str, "str | Sequence[str] | TensorSpec"]

_NO_FILE_OPTIONS = FileOptions(None, None, True, False, False)


class _Order(NamedTuple):
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    world_size: int
    window_bytes: int | None


class DataLoader:
    """Batches of a table or of files, made on the device while your model runs.

    Each pass over it is a new epoch, and `len` is the number of steps in one. A batch is a `Table`,
    or with `tensors` a dict of `Tensor`s. It is yours to keep or change. Leaving the loop releases
    all that was made ahead.

    The order depends only on the data, the seed, the epoch and these settings. Making a loader
    blocks to read the headers, and with a filter to count the rows that pass.

    Args:
        source: A `Table`, or any files that `load` takes. Frames and readers are loaded whole.
        batch_size: The rows in one step of one rank. The last two steps may be short.
        shuffle: Whether each epoch has a random order of its own.
        seed: The seed of that order, which must be the same on all ranks.
        drop_last: Whether all steps are full. That leaves out less than one step of all ranks.
        rank: This process among `world_size`, which share each epoch's rows and take equally many
            steps. Both default to `torch.distributed`'s if that is started, and else to one rank.
        tensors: The tensors of each batch by name. Each is a column's name, a list of names for a
            matrix, or a `TensorSpec`. Only their columns are read.
        dtype: The type of each column or matrix among the tensors that states none.
        fill: The value of a null in those. By default it is NaN in floats, and otherwise an error.
        lossy: Whether those and `cast_types` may change values, as for `Column.cast`.
        window_bytes: How many bytes of rows from files are mixed at once. Files that fit stay on
            the device, and are shuffled uniformly. Of larger ones, the loader holds two windows.
            The default is 1 GiB, or a sixth of the device's budget if you have set a small one.
        device: By default the table's, or else `default_device()`.

    The other arguments are those of `load`.
    """

    __slots__ = ("_handle", "_make_batch")

    def __init__(
        self,
        source: Table | _load.Source,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        tensors: _Tensors | None = None,
        dtype: NumberType | None = None,
        fill: FillValue = None,
        lossy: bool = False,
        window_bytes: int | None = None,
        columns: Iterable[str] | None = None,
        rows: slice | range | None = None,
        filter: Expr | None = None,
        dataset: str | None = None,
        block: Sequence[slice | range] | None = None,
        partitions: bool = True,
        int96_nanoseconds: bool = False,
        allow_unterminated: bool = False,
        cast_types: _load.Casts = None,
        decoder: _load.Decoder = "auto",
        device: Device | None = None,
    ) -> None:
        order = _Order(
            _count("batch_size", batch_size),
            bool(shuffle),
            _count("seed", seed, bits=64),
            bool(drop_last),
            *_rank_and_world_size(rank, world_size),
            check_count("window_bytes", window_bytes),
        )
        if tensors is None and (dtype is not None or fill is not None):
            raise InputError("dtype and fill apply to tensors, so name some with `tensors`")
        described = {} if tensors is None else _specs(tensors)
        specs = [(name, spec._to_native(dtype, fill, lossy)) for name, spec in described.items()]
        names = _load.names_of(columns)
        if names is None and specs:
            names = list(dict.fromkeys(chain(*(spec.column_names for spec in described.values()))))
        condition = _load.native_filter(filter)
        if isinstance(source, Table):
            device = device or source.device
        else:
            tested = condition.names() if condition else []
            source = stream_or_files(source, names and names + tested)
        options = FileOptions(
            dataset, _load.block_bounds(block), partitions, int96_nanoseconds, allow_unterminated
        )

        label: Callable[[_native.Resident], LabelledTable]
        if isinstance(source, Files):
            opened = _load.open_source(source, names, rows, options, filter, is_reordered=True)
            labels, casts = opened.labels, _load.cast_pairs(cast_types)
            choices = (casts, labels.index_fields, lossy, _load.decodes_on_device(decoder), False)
            self._handle, labels.cast_names = _native.DataLoader.of_files(
                native_device(device), opened.native, choices, order, specs
            )
            label = partial(labels.label, first_row=0)
        else:
            if options != _NO_FILE_OPTIONS:
                raise InputError("dataset, block and the other options of files need files")
            table, mask = _resident(source, names, rows, filter, cast_types, lossy, device)
            # The rows' labels stay behind, and those that are columns become ordinary ones.
            table = table.select(range(len(table.columns)))._replace(labels=None)
            handle = table.handle_without_periods() if specs else table.handle
            self._handle = _native.DataLoader.of_table(handle, mask, order, specs)
            label = table.with_handle

        keys, wrap = [name for name, _ in specs], Tensor._wrap
        self._make_batch: Callable[[Any], Any] = (
            (lambda step: dict(zip(keys, map(wrap, step), strict=True)))
            if specs
            else (lambda step: Table._wrap(label(step)))
        )

    def __len__(self) -> int:
        return self._handle.steps()

    @property
    def num_rows(self) -> int:
        """The number of rows that all ranks share, after any filter."""
        return self._handle.num_rows()

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next pass gives, from zero."""
        return self._handle.epoch()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. That of a loaded state still resumes in its middle."""
        self._handle.set_epoch(_count("epoch", epoch))

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch. Each step blocks only if its batch is not ready."""
        return _batches(self._handle.next_epoch(), self._make_batch)

    def state_dict(self) -> dict[str, int]:
        """Return a few integers that say which batch is next. One rank's state serves all."""
        return dict(self._handle.state())

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass resume at that batch, without reading what came before it.

        A state of other data or other settings raises `InputError`.
        """
        if not isinstance(state, Mapping):
            raise WrongTypeError(f"a state is a dict from `state_dict`, and not {state!r}")
        with error_context("it is no state of a loader"):
            entries = {str(name): _count(name, value, bits=64) for name, value in state.items()}
        self._handle.restore(entries)

    def __repr__(self) -> str:
        return f"<pinframe.DataLoader of {self.num_rows:,} rows, in {len(self):,} steps>"


def _batches(epoch: _native.Epoch, make_batch: Callable[[Any], Any]) -> Iterator[Any]:
    try:
        # No variable holds a batch, so it goes as soon as its user drops it.
        yield from map(make_batch, iter(epoch.next, None))
    finally:
        epoch.close()


def _count(name: str, given: Any, *, bits: int = 63) -> int:
    if not (hasattr(given, "__index__") and 0 <= given < 1 << bits):
        raise InputError(f"{name} must be a whole number that is not negative, and is {given!r}")
    return int(given)


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    # A program that has not imported it cannot have started it.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        world_size = distributed.get_world_size() if world_size is None else world_size
        if rank is None and world_size == distributed.get_world_size():
            rank = distributed.get_rank()
    world_size = _count("world_size", 1 if world_size is None else world_size)
    if rank is None and world_size > 1:
        raise InputError(f"a world_size of {world_size} needs this process's rank")
    return _count("rank", 0 if rank is None else rank), world_size


def _specs(tensors: _Tensors) -> dict[str, TensorSpec]:
    if not isinstance(tensors, Mapping) or not tensors:
        raise WrongTypeError(f'tensors is a dict such as {{"x": ["a", "b"]}}, and not {tensors!r}')
    check_names(tensors)
    specs = {}
    for name, given in tensors.items():
        with error_context(f"the tensor {name!r}"):
            if isinstance(given, str):
                given = TensorSpec.column(given)
            elif isinstance(given, Iterable):
                given = TensorSpec.matrix(given)
            elif not isinstance(given, TensorSpec):
                raise WrongTypeError(f"{given!r} is no name, list of names or TensorSpec")
            specs[name] = given
    return specs


def _resident(
    source: Any,
    names: list[str] | None,
    rows: slice | range | None,
    condition: Expr | None,
    cast_types: _load.Casts,
    lossy: bool,
    device: Device | None,
) -> tuple[LabelledTable, _native.Resident | None]:
    """Return the chosen part of a table with any filter's mask, or load a frame or a reader."""
    if not isinstance(source, Table) or source.device != device or cast_types:
        loaded = _load.load(
            source,
            columns=names,
            rows=rows,
            filter=condition,
            cast_types=cast_types,
            lossy=lossy,
            device=device,
        )
        return loaded._labelled, None
    table = source if rows is None else source[slice(*_load.bounds_of(rows))]
    mask = (
        condition._native.mask(table._labelled.handle_without_periods())
        if condition is not None
        else None
    )
    return (table if names is None else table.select(names))._labelled, mask
