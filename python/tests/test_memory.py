"""What results and tables keep alive, and what they count."""

import gc

import numpy as np
import pyarrow as pa
import pytest

import pinframe

MIB = 1 << 20


@pytest.mark.parametrize("library", ["arrow", "polars", "pandas"])
def test_a_downloaded_column_keeps_only_its_own_memory(library):
    if library == "polars":
        pytest.importorskip("polars")
    device = pinframe.Device()
    columns = {f"c{number}": np.arange(MIB // 4) for number in range(8)}
    table = pinframe.from_columns(columns, device=device)
    before = device.statistics().host.used
    column = getattr(table, f"to_{library}")()["c0"]
    gc.collect()
    assert device.statistics().host.used - before == 2 * MIB
    assert len(column) == MIB // 4


def test_contiguous_lets_go_of_a_columns_neighbours():
    device = pinframe.Device()
    source = pa.table({f"c{number}": np.arange(1000) for number in range(100)})
    column = pinframe.upload(source, device=device)["c7"]
    assert (column.nbytes, column.retained_bytes >= source.nbytes) == (8000, True)
    column = column.contiguous()
    assert column.to_numpy().tolist() == list(range(1000))
    assert 8000 <= column.retained_bytes <= device.statistics().device.used < 16000


def test_a_buffer_that_chunks_share_counts_once():
    words = pa.array([f"word {number}" for number in range(50_000)])
    chunks = [pa.DictionaryArray.from_arrays([number], words) for number in range(1000)]
    column = pinframe.upload(pa.chunked_array(chunks), merge=False)
    assert (column.num_chunks, column.nbytes) == (1000, words.nbytes + 4 + 8 * 1000)
    twice = pinframe.from_columns({"a": column, "b": column})
    assert twice.nbytes == column.nbytes


@pytest.mark.parametrize("source", ["table", "batches"])
def test_duckdb_scans_a_table_that_is_larger_than_the_host_budget(source):
    # DuckDB 1 reads ahead of its query, so it can hold more than the budget.
    duckdb = pytest.importorskip("duckdb", minversion="2")
    device, rows = pinframe.Device(host_budget=40 * MIB), 50 * MIB // 8
    call = pinframe.upload if source == "table" else pinframe.load_batches
    resident = call(pa.table({"x": np.arange(rows)}), device=device)
    assert duckdb.sql("select sum(x) from resident").fetchall() == [(rows * (rows - 1) // 2,)]
    assert resident is not None


def test_chunks_of_text_are_not_joined_for_their_nulls_or_a_new_name():
    chunk = pa.array(["x" * 1000, None] * 1000)
    device = pinframe.Device(device_budget=12 * MIB)
    text = pinframe.upload(pa.chunked_array([chunk] * 8), device=device, merge=False)
    assert text.is_valid().to_numpy().tolist() == [True, False] * 8000
    numbers = pa.chunked_array([range(3000), [], range(3000, 16_000)])
    table = pinframe.upload(pa.table({"n": numbers}), device=device, merge=False)
    expected = pa.table({"n": numbers, "text": pa.chunked_array([chunk] * 8)})
    assert table.with_column("text", text).to_arrow() == expected
    assert pinframe.from_columns({"n": table["n"], "text": text}).to_arrow() == expected
