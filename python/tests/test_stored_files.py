"""What an earlier release stored opens whole.

Release 0.1.0 wrote standard Arrow IPC, in which only the metadata of 128-bit integers is our own.
That metadata is spelled out here, so that renaming it in the library fails these tests.
"""

import pyarrow as pa
import pytest

import pinframe

SIGNED = [-(2**127), None, 7]
UNSIGNED = [2**128 - 1, 0, None]


def as_bytes(values, *, signed):
    return [None if it is None else it.to_bytes(16, "little", signed=signed) for it in values]


def table_of_the_first_release():
    def wide(name, extension, **more):
        return pa.field(name, pa.binary(16), metadata={"ARROW:extension:name": extension, **more})

    schema = pa.schema(
        [
            wide("signed", "pinframe.int128"),
            wide("unsigned", "pinframe.uint128"),
            pa.field("lists", pa.large_list(wide("item", "pinframe.int128"))),
            wide("amount", "example.amount", **{"pinframe:storage": "pinframe.uint128"}),
        ],
        metadata={"made by": "a test"},
    )
    signed, unsigned = as_bytes(SIGNED, signed=True), as_bytes(UNSIGNED, signed=False)
    return pa.table([signed, unsigned, [signed, None, []], unsigned], schema=schema)


@pytest.fixture(params=[pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"])
def stored(request, tmp_path):
    table, path = table_of_the_first_release(), tmp_path / "stored"
    with request.param(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return path


def test_values_and_metadata_come_back(stored):
    loaded = pinframe.load(stored).to_arrow()
    assert loaded.equals(table_of_the_first_release(), check_metadata=True)


def test_polars_gets_its_integers_back(stored):
    pl = pytest.importorskip("polars")
    pl.register_extension_type("example.amount", pl.Extension)
    try:
        frame = pinframe.load(stored).to_polars()
    finally:
        pl.unregister_extension_type("example.amount")
    amount = pl.Extension("example.amount", pl.UInt128)
    assert frame.dtypes == [pl.Int128, pl.UInt128, pl.List(pl.Int128), amount]
    assert frame["signed"].to_list() == SIGNED
    assert frame["unsigned"].to_list() == frame["amount"].ext.storage().to_list() == UNSIGNED
    assert frame["lists"].to_list() == [SIGNED, None, []]
