"""Turning the source of a load into either an Arrow stream or a list of files."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import _pandas
from ._arguments import is_instance, require
from ._errors import WrongTypeError
from ._iterables import reader_of
from ._readers import check_exportable, has_stream


class Files(NamedTuple):
    # Each source is a path, or a name together with the file's contents.
    sources: list[str | tuple[str, bytes]]
    is_list: bool


def stream_or_files(source: Any, columns: list[str] | None) -> Any:
    """Return `Files` or an object with an Arrow stream. A lazy source computes only `columns`."""
    if isinstance(source, Files) or has_stream(source) or _pandas.is_frame(source):
        return source
    if is_instance(source, "polars", "LazyFrame"):
        names = _among(source.collect_schema().names(), columns)
        query = source.select(require("polars").selectors.by_name(names)) if names else source
        check_exportable(require("polars").DataFrame(schema=query.collect_schema()))
        return query.collect_batches(lazy=True)
    if is_instance(source, "pyarrow.dataset", "Dataset"):
        metadata = (source.schema.metadata or {}).get(_pandas.METADATA_KEY.encode(), b"")
        info = _pandas.FrameInfo.parse(metadata.decode())
        levels = info.index_fields if info else []
        names = _among(source.schema.names, columns and columns + levels)
        return source.scanner(columns=names or None).to_reader()
    if is_instance(source, "pyarrow.dataset", "Scanner"):
        return source.to_reader()
    if _is_file(source):
        return Files([_file(source)], is_list=False)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise _unsupported_source(source)
    items = iter(source)
    first = list(itertools.islice(items, 1))
    if first and has_stream(first[0]):
        return reader_of(itertools.chain(first, items))
    return Files([_file(item) for item in itertools.chain(first, items)], is_list=True)


def _among(names: list[str], chosen: list[str] | None) -> list[str]:
    wanted = set(chosen or ())
    return [name for name in names if name in wanted]


def _is_contents(source: object) -> bool:
    is_buffer = is_instance(source, "pyarrow", "Buffer")
    return is_buffer or isinstance(source, bytes | bytearray | memoryview)


def _is_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) or _is_contents(source) or _is_open_file(source)


def _is_open_file(source: object) -> bool:
    # Readers of tables have a method `read` too, but no `readinto` or `seek`.
    return hasattr(source, "read") and any(hasattr(source, it) for it in ("readinto", "seek"))


def _file(source: Any) -> str | tuple[str, bytes]:
    if _is_contents(source):
        return "<bytes>", bytes(source)
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, io.TextIOBase):
        raise WrongTypeError('a file is read as bytes, so open it with the mode "rb"')
    if not _is_open_file(source):
        raise _unsupported_source(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else "<file>", _contents_of(source)


def _contents_of(file: Any) -> bytes:
    """Read a file. One that can seek is read from its start, and keeps its position."""
    if not (hasattr(file, "seekable") and file.seekable()):
        return bytes(file.read())
    position = file.tell()
    file.seek(0)
    contents = bytes(file.read())
    file.seek(position)
    return contents


def _unsupported_source(source: object) -> WrongTypeError:
    return WrongTypeError(
        "a load takes paths, bytes, open files, batches or an Arrow stream, "
        f"and not {type(source).__name__}; `upload` takes arrays"
    )
