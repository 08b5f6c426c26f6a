"""The real cuDF reads our tables, and we read its own."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pinframe

pytestmark = pytest.mark.gpu


@pytest.fixture
def plc():
    return pytest.importorskip("pylibcudf")


def spanning_nulls(kind, offsets, rest):
    """Three rows, of which the middle one is null and still spans items."""
    buffers = [pa.py_buffer(b"\5"), pa.array(offsets, pa.int32()).buffers()[1]]
    if pa.types.is_list(kind):
        return pa.Array.from_buffers(kind, 3, buffers, children=[rest])
    return pa.Array.from_buffers(kind, 3, [*buffers, rest])


LISTS = spanning_nulls(pa.list_(pa.int64()), [0, 1, 3, 4], pa.array([1, 2, 3, 4]))
TEXT = spanning_nulls(pa.string(), [0, 1, 3, 4], pa.py_buffer(b"abcd"))


def test_flights_go_there_and_back(plc, root):
    flights = pq.read_table(root / "datasets/flights.parquet").drop_columns("time_hour")
    theirs = plc.Table.from_arrow(pinframe.upload(flights).for_cudf())
    back = pinframe.upload(theirs).to_arrow()
    assert [it.to_pylist()[::997] for it in back] == [it.to_pylist()[::997] for it in flights]


@pytest.mark.parametrize("start", [0, 1])
def test_a_null_structs_fields_are_null(plc, start):
    mask = pa.array([False, True, False])
    inner = pa.StructArray.from_arrays([pa.array([1, 2, 3])], ["x"])
    structs = pa.StructArray.from_arrays([pa.array([4, 5, 6]), inner], ["y", "s"], mask=mask)
    column = plc.Column.from_arrow(pinframe.upload(structs)[start:].for_cudf())
    # A child is whole, even where its parent is a slice.
    y, x = (it.to_arrow().to_pylist() for it in (column.child(0), column.child(1).child(0)))
    assert (y[column.offset() :], x[column.offset() :]) == (
        [4, None, 6][start:],
        [1, None, 3][start:],
    )


@pytest.mark.parametrize("array", [LISTS, LISTS.cast(pa.large_list(pa.int64())), TEXT], ids=str)
def test_null_lists_and_strings_are_empty(plc, array):
    column = plc.Column.from_arrow(pinframe.upload(array).for_cudf())
    assert column.child(0).to_arrow().to_pylist() == [0, 1, 1, 2]
    assert column.to_arrow().to_pylist() == array.to_pylist()


def test_we_can_be_the_last_owner_of_its_table(plc, run_python):
    run_python("""
        import gc, time, pinframe, pyarrow, pylibcudf
        for _ in range(20):
            ours = pinframe.upload(pylibcudf.Table.from_arrow(pyarrow.table({"x": range(1000)})))
            assert ours.to_arrow()[0].to_pylist() == list(range(1000))
            del ours
            gc.collect()
            time.sleep(0.02)
    """)
