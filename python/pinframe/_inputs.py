"""What a load is given, as either an Arrow stream or files."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import _pandas
from ._arguments import is_instance, needed
from ._errors import WrongTypeError
from ._iterables import reader_of
from ._readers import check_exportable, has_stream


class Files(NamedTuple):
    # Each is a path, or a name and contents.
    sources: list[str | tuple[str, bytes]]
    is_list: bool


def stream_or_files(source: Any, columns: list[str] | None) -> Any:
    """`Files`, or an object with an Arrow stream. A lazy one computes only the chosen columns."""
    if has_stream(source) or is_instance(source, "pandas", "Series"):
        return source
    if is_instance(source, "polars", "LazyFrame"):
        names = _among(source.collect_schema().names(), columns)
        query = source.select(needed("polars").selectors.by_name(names)) if names else source
        check_exportable(needed("polars").DataFrame(schema=query.collect_schema()))
        return query.collect_batches(lazy=True)
    if is_instance(source, "pyarrow.dataset", "Dataset"):
        header = _pandas.header_of((source.schema.metadata or {}).get(b"pandas", b"").decode())
        levels = _pandas.stored_levels(header.metadata) if header else []
        names = _among(source.schema.names, columns and columns + levels)
        return source.scanner(columns=names or None).to_reader()
    if is_instance(source, "pyarrow.dataset", "Scanner"):
        return source.to_reader()
    if _is_file(source):
        return Files([_file(source)], is_list=False)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise _refusal(source)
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
    """Readers of tables have a method `read` too, but none of these."""
    return hasattr(source, "read") and any(hasattr(source, it) for it in ("readinto", "seek"))


def _file(source: Any) -> str | tuple[str, bytes]:
    if _is_contents(source):
        return "<bytes>", bytes(source)
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, io.TextIOBase):
        raise WrongTypeError('a file is read as bytes, so open it with the mode "rb"')
    if not _is_open_file(source):
        raise _refusal(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else "<file>", _contents_of(source)


def _contents_of(file: Any) -> bytes:
    """All of a file that can seek, even if it was just written. Its position stays."""
    if not (hasattr(file, "seekable") and file.seekable()):
        return bytes(file.read())
    position = file.tell()
    file.seek(0)
    contents = bytes(file.read())
    file.seek(position)
    return contents


def _refusal(source: object) -> WrongTypeError:
    return WrongTypeError(
        "a load takes paths, bytes, open files, batches or an Arrow stream, "
        f"and not {type(source).__name__}; `upload` takes arrays"
    )
