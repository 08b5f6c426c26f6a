"""Readers run on their user's thread, and batches are read once."""

import contextlib
import gc
import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pinframe

MIB = 1 << 20
BATCH = pa.record_batch({"x": np.arange(MIB // 8)})


def reader_of(batches):
    return pa.RecordBatchReader.from_batches(BATCH.schema, batches)


def all_batches(source, **choices):
    return list(pinframe.load_batches(source, **choices))


CALLS = [pinframe.upload, pinframe.load, all_batches]


@pytest.fixture
def batches():
    return pinframe.load_batches(pa.table({"x": np.arange(1000)}), batch_bytes=2000)


def test_a_second_pass_raises_and_a_step_past_the_end_ends(batches):
    assert sum(map(len, batches)) == 1000
    assert next(batches, None) is next(batches, None) is None
    for second_pass in (list, pa.table, pinframe.upload, pinframe.load):
        with pytest.raises(pinframe.InputError, match="read already"):
            second_pass(batches)


def test_a_pass_may_go_on_after_a_step(batches):
    assert len(next(batches)) + sum(map(len, batches)) == 1000


@pytest.mark.parametrize("protocol", ["__arrow_c_stream__", "__arrow_c_device_stream__"])
def test_only_one_stream_gets_the_rows(batches, only, protocol):
    def source_of(capsule):
        return type("Opened", (), {protocol: lambda _: capsule})()

    unused, first, second = (source_of(getattr(batches, protocol)()) for _ in range(3))
    del unused
    assert len(pinframe.upload(first)) == 1000
    for spent in (second, only(protocol, batches)):
        with pytest.raises(pinframe.InputError, match="read already"):
            pinframe.upload(spent)


@pytest.mark.parametrize(
    "queries",
    [
        ["select count(*) from batches", "select count(*) from batches"],
        ["select * from batches limit 1", "select count(*) from batches"],
        ["select count(*) from batches join again using (x)"],
    ],
)
def test_duckdb_cannot_scan_them_twice(batches, queries):
    duckdb = pytest.importorskip("duckdb").connect()
    duckdb.register("again", batches)
    for query in queries[:-1]:
        assert duckdb.sql(query).fetchall() in ([(1000,)], [(0,)])
    with pytest.raises(Exception, match="read already"):
        duckdb.sql(queries[-1]).fetchall()


def failing(error):
    yield BATCH
    raise error


def test_each_step_after_an_error_raises():
    batches = pinframe.load_batches(reader_of(failing(OSError("on fire"))))
    assert len(next(batches)) == len(BATCH)
    for step in (next, next, iter, pa.table):
        with pytest.raises(pinframe.InputError, match="on fire"):
            step(batches)
    stream = pa.RecordBatchReader.from_stream(
        pinframe.load_batches(reader_of(failing(OSError("on fire"))))
    )
    stream.read_next_batch()
    for _ in range(2):
        with pytest.raises(pa.ArrowException, match="fire"):
            stream.read_next_batch()


@pytest.mark.parametrize("call", CALLS)
def test_a_readers_timeout_may_be_retried(call):
    for raised, can_retry in ((KeyError("gone"), False), (TimeoutError("gone"), True)):
        with pytest.raises(pinframe.InputError, match=f"{type(raised).__name__}: .?gone") as caught:
            call(reader_of(failing(raised)))
        assert caught.value.can_retry == isinstance(caught.value, pinframe.SourceError) == can_retry


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_inside_a_reader_stays_one(call):
    with pytest.raises(KeyboardInterrupt):
        call(reader_of(failing(KeyboardInterrupt())))
    with pytest.raises(SystemExit) as caught:
        call(reader_of(failing(SystemExit(3))))
    assert caught.value.code == 3


def test_an_interrupt_does_not_wait_for_the_rows_before_it():
    batches = pinframe.load_batches(reader_of(failing(KeyboardInterrupt())), batch_bytes=8 * MIB)
    with pytest.raises(KeyboardInterrupt):
        next(batches)


def read_through_arrow(source):
    """The consumer fails with the interrupt's text, and Python then raises it again."""
    with contextlib.suppress(pa.ArrowException):
        pa.table(source)
    time.sleep(5)


def test_an_interrupt_passes_through_a_consumer():
    with pytest.raises(KeyboardInterrupt):
        read_through_arrow(pinframe.load_batches(reader_of(failing(KeyboardInterrupt()))))


@pytest.mark.parametrize("call", CALLS)
def test_a_reader_runs_on_its_callers_thread(call):
    threads = set()

    def read():
        for _ in range(3):
            threads.add(threading.current_thread())
            yield BATCH

    call(reader_of(read()))
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(
    ("batch_bytes", "reads"), [(None, [1, 2, 3, 4]), (MIB, [1, 2, 3, 4]), (2 * MIB, [2, 4])]
)
def test_a_reader_is_not_asked_while_a_batch_is_ready(batch_bytes, reads):
    asked = []
    reader = reader_of(asked.append(1) or BATCH for _ in range(4))
    assert [len(asked) for _ in pinframe.load_batches(reader, batch_bytes=batch_bytes)] == reads


def test_a_break_returns_while_the_reader_would_wait(run_python):
    run_python("""
        import threading, numpy, pyarrow, pinframe
        batch = pyarrow.record_batch({"x": numpy.arange(1 << 18)})
        def read():
            yield batch
            threading.Event().wait()
        reader = pyarrow.RecordBatchReader.from_batches(batch.schema, read())
        for _ in pinframe.load_batches(reader, batch_bytes=1 << 20):
            break
    """)


@pytest.mark.parametrize(("step", "words"), [("close", "closed"), ("__next__", "own reader")])
def test_a_reader_that_uses_its_own_batches_gets_an_error(step, words):
    def read():
        yield BATCH
        getattr(batches, step)()
        yield BATCH

    batches = pinframe.load_batches(reader_of(read()))
    with pytest.raises(pinframe.InputError, match=words):
        list(batches)


def test_another_thread_closes_without_waiting_for_the_reader():
    def read():
        closer = threading.Thread(target=batches.close)
        closer.start()
        closer.join()
        yield BATCH

    batches = pinframe.load_batches(reader_of(read()))
    with pytest.raises(pinframe.InputError, match="closed"):
        next(batches)


def test_a_collection_inside_a_reader_releases_other_batches(run_python):
    run_python("""
        import gc, numpy, pyarrow, pinframe
        batch = pyarrow.record_batch({"x": numpy.arange(1 << 17)})
        def read():
            for _ in range(20):
                gc.collect()
                yield batch
        def start(source):
            cycle = [pinframe.load_batches(source, batch_bytes=1 << 20)]
            cycle.append(cycle)
            return next(cycle[0])
        gc.disable()
        for _ in range(3):
            start(pyarrow.table(batch))
            start(pyarrow.RecordBatchReader.from_batches(batch.schema, read()))
    """)


def test_a_series_batches_have_its_values_at_the_call():
    series = pd.Series(np.zeros(1 << 16, int), name="x")
    batches = pinframe.load_batches(series, batch_bytes=1 << 12)
    series.iloc[:] = 1
    assert not any(batch["x"].to_numpy().any() for batch in batches)


def test_a_frames_batches_have_its_values_at_the_call():
    frame = pd.DataFrame({"x": np.zeros(1 << 16, int), "n": pd.array([0] * (1 << 16), "Int64")})
    batches = pinframe.load_batches(frame, batch_bytes=1 << 12)
    next(batches)
    gc.collect()
    frame.loc[:, "x"] = 1
    frame.loc[:, "n"] = 1
    assert not any(batch.matrix("int64").to_numpy().any() for batch in batches)


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("memory_timeout", [0, 600])
def test_an_upload_stops_reading_at_the_budget(merge, memory_timeout):
    device = pinframe.Device(device_budget=8 * MIB, memory_timeout=memory_timeout)
    asked = []
    with pytest.raises(pinframe.OutOfMemoryError) as caught:
        pinframe.upload(
            reader_of(asked.append(1) or BATCH for _ in range(300)), device=device, merge=merge
        )
    assert len(asked) <= 9
    assert (caught.value.can_retry, device.statistics().device.used) == (False, 0)


@pytest.mark.parametrize(("device_budget", "is_joined"), [(256 * MIB, True), (80 * MIB, False)])
def test_an_upload_holds_few_of_a_readers_batches(device_budget, is_joined):
    device, held = pinframe.Device(device_budget=device_budget, host_budget=32 * MIB), []

    def read():
        before = pa.total_allocated_bytes()
        for _ in range(64):
            held.append(pa.total_allocated_bytes() - before)
            yield pa.record_batch({"x": pa.concat_arrays([BATCH["x"]])})

    table = pinframe.upload(reader_of(read()), device=device)
    assert max(held) <= 32 * MIB
    assert (table.num_chunks == 1) == is_joined
    for start in range(0, len(table), 8 * len(BATCH)):
        assert table.slice(start, len(BATCH)).to_arrow() == pa.table(BATCH)


@contextlib.contextmanager
def interrupted_soon():
    """Sends Ctrl-C to a call that would otherwise wait far longer than the test allows."""
    timer = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    started = time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        yield
    assert time.monotonic() - started < 10


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_cancels_a_wait_for_memory(call):
    device = pinframe.Device(device_budget=6 * MIB, memory_timeout=20)
    source = pa.table({"x": np.arange(MIB // 2)})
    held = pinframe.upload(source, device=device)
    with interrupted_soon():
        call(source, device=device)
    now = device.statistics()
    assert (now.waiting_for_memory, now.device.used) == (0, held.nbytes)


def test_ctrl_c_cancels_a_consumers_wait_for_memory():
    device = pinframe.Device(host_budget=40 * MIB, memory_timeout=20)
    table = pinframe.upload(pa.table({"x": np.arange(50 * MIB // 8)}), device=device)
    with interrupted_soon():
        read_through_arrow(table)


def test_ctrl_c_cancels_a_load_that_waits_for_its_file(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = os.open(path, os.O_RDWR)
    closer = threading.Timer(20, os.close, [writer])
    closer.start()
    with interrupted_soon():
        pinframe.load(path)
    closer.cancel()
    os.close(writer)


def test_ctrl_c_cancels_a_load_that_decodes(root, eventually):
    device = pinframe.Device()
    with interrupted_soon():
        while True:
            pinframe.load([root / "datasets/flights.parquet"] * 40, device=device)
    eventually(lambda: device.statistics().device.used == 0)
