"""A load's reports of its progress."""

import gc
import signal
import sys
import threading
import types
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pinframe

ROWS = 100_000
SOURCE = pa.table({"x": np.arange(ROWS)})


@pytest.fixture
def path(tmp_path):
    pq.write_table(SOURCE, tmp_path / "x.parquet", row_group_size=ROWS // 10)
    return tmp_path / "x.parquet"


def in_batches(source, **options):
    return pinframe.concat(pinframe.load_batches(source, batch_bytes=80_000, **options))


LOADS = pytest.mark.parametrize("load", [pinframe.load, in_batches])


@LOADS
def test_the_rows_that_are_read_count_up_on_the_callers_thread(load, path):
    reader, is_few = SOURCE.to_reader(), pinframe.col("x") % 50_000 == 0
    for source, options, kept, read, total in [
        (path, {}, ROWS, ROWS, ROWS),
        (path, {"rows": slice(5, 25)}, 20, 20, 20),
        (path, {"filter": is_few}, 2, ROWS, ROWS),
        (path, {"filter": pinframe.col("x") < 5}, 5, ROWS // 10, ROWS // 10),
        (SOURCE, {"rows": slice(5, None)}, ROWS - 5, ROWS - 5, ROWS - 5),
        (reader, {}, ROWS, ROWS, None),
    ]:
        calls = []

        def note(*call, calls=calls):
            calls.append((*call, threading.current_thread()))

        assert len(load(source, progress=note, **options)) == kept
        counts, totals, threads = zip(*calls, strict=True)
        assert (counts[0], counts[-1], list(counts)) == (0, read, sorted(set(counts)))
        assert (set(totals), set(threads)) == ({total}, {threading.current_thread()})


@LOADS
@pytest.mark.parametrize(
    ("raised", "caught"),
    [(ZeroDivisionError,) * 2, (None, KeyboardInterrupt), (StopIteration, RuntimeError)],
)
def test_an_exception_ends_the_load_and_leaks_nothing(load, raised, caught, path, eventually):
    device = pinframe.Device()

    def fail(rows, total):
        if rows and raised:
            raise raised
        if rows:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(caught):
        load(path, progress=fail, device=device)
    eventually(lambda: device.statistics().device.used == 0)


def test_a_callable_may_use_pinframe_and_refer_to_its_batches(path):
    class Job:
        def report(self, rows, total):
            self.doubled = pinframe.upload([rows]).sum() * 2

    job = Job()
    job.batches = pinframe.load_batches(path, batch_bytes=80_000, progress=job.report)
    assert len(next(job.batches)) * 2 == job.doubled
    batches = weakref.ref(job.batches)
    del job
    gc.collect()
    assert batches() is None


@LOADS
def test_only_a_bar_prints(load, path, capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    load(path)
    assert capfd.readouterr() == ("", "")
    load(path, progress=True)
    assert capfd.readouterr().err.endswith(f"\rLoading [{'#' * 30}] 100,000 of 100,000 rows\n")
    with pytest.raises(pinframe.WrongTypeError, match="progress"):
        load(path, progress="yes")


@LOADS
def test_tqdm_draws_the_bar_if_it_is_there(load, path, monkeypatch):
    closed = []

    class Bar:
        def __init__(self, total, **options):
            self.n, self.total = 0, total

        def update(self, rows):
            self.n += rows

        def close(self):
            closed.append((self.n, self.total))

    monkeypatch.setitem(sys.modules, "tqdm.auto", types.SimpleNamespace(tqdm=Bar))
    load(path, progress=True)
    assert closed == [(ROWS, ROWS)]


def test_the_interpreter_exits_while_a_daemon_thread_reports(run_python):
    run_python("""
        import threading, time, pinframe
        has_begun = threading.Event()
        def report(rows, total):
            has_begun.set()
            time.sleep(0.001)
        def load():
            while True:
                options = {"batch_bytes": 10_000, "progress": report}
                list(pinframe.load_batches("datasets/flights.parquet", **options))
        threading.Thread(target=load, daemon=True).start()
        has_begun.wait()
        time.sleep(0.05)
    """)
