"""The interpreter exits cleanly, whatever is under way."""

import pytest


@pytest.mark.parametrize("attempt", range(3))
def test_exit_is_clean_with_work_in_flight(run_python, attempt):
    run_python(f"""
        import itertools, threading, time, numpy, pyarrow, pinframe
        source = pyarrow.table({{"x": numpy.arange(1 << 20)}})
        def churn():
            while True:
                pinframe.from_columns({{"x": numpy.arange(1 << 20)}}).to_arrow()
                pinframe.upload(source)
        for _ in range(3):
            threading.Thread(target=churn, daemon=True).start()
        endless = itertools.chain.from_iterable(source.to_batches() for _ in itertools.count())
        reader = pyarrow.RecordBatchReader.from_batches(source.schema, endless)
        batches, shared = pinframe.load_batches(reader), {{"x": numpy.arange(9)}}
        kept = next(batches), pinframe.from_columns(shared).__arrow_c_device_stream__()
        time.sleep({attempt} / 20)
    """)


@pytest.mark.parametrize("attempt", range(4))
def test_exit_is_clean_while_daemons_convert_for_pandas(run_python, attempt):
    # The daemons take only pinframe's steps of `to_pandas`, since pyarrow's can abort at exit.
    run_python("""
        import threading, time, numpy, pyarrow, pinframe
        from pinframe import _native
        rows = _native.MIN_CONVERTED_ROWS
        handle = pinframe.upload(pyarrow.table({"x": [1.5, None] * rows}))._handle
        def convert(waits):
            objects = numpy.empty(rows, object)
            filling = _native.fill_with_none(handle.device, [objects])
            if (converted := handle.for_pandas([(0, "numpy")])) is not None:
                converted.download(False, True, True)
            if waits:
                filling.wait()
                assert _native.is_all_none(handle.device, objects)
        def churn(waits):
            while True:
                convert(waits)
        convert(True)
        for waits in (True, False) * 2:
            threading.Thread(target=churn, args=[waits], daemon=True).start()
        time.sleep(0.2)
        slow_to_free = [[number] for number in range(300_000)]
    """)


@pytest.mark.parametrize("call", ["pinframe.load", "lambda it: all(pinframe.load_batches(it))"])
def test_exit_is_clean_while_a_daemon_loads_from_python(run_python, call):
    run_python(f"""
        import contextlib, threading, time, numpy, pyarrow, pinframe
        batch, has_started = pyarrow.record_batch({{"x": numpy.arange(4096)}}), threading.Event()
        def slowly():
            while True:
                has_started.set(), time.sleep(0.002)
                yield batch
        def load():
            with contextlib.suppress(pinframe.Error):
                ({call})(pyarrow.RecordBatchReader.from_batches(batch.schema, slowly()))
        threading.Thread(target=load, daemon=True).start()
        has_started.wait()
        slow_to_free = [[number] for number in range(300_000)]
    """)


@pytest.mark.parametrize("wait", ["threading.Event().wait()", "while True: time.sleep(0.01)"])
def test_exit_is_clean_after_one_batch_of_a_slow_reader(run_python, wait):
    said = run_python(f"""
        import threading, time, numpy, pyarrow, pinframe
        batch = pyarrow.record_batch({{"x": numpy.arange(1 << 17)}})
        def read():
            yield batch
            print("asked ahead")
            {wait}
        reader = pyarrow.RecordBatchReader.from_batches(batch.schema, read())
        batches = pinframe.load_batches(reader, batch_bytes=1 << 20)
        print(len(next(batches)))
    """)
    assert said.strip() == str(1 << 17)


def test_exit_does_not_wait_for_ever_for_a_daemons_reader(run_python):
    run_python("""
        import threading, pyarrow, pinframe
        is_inside = threading.Event()
        def read():
            is_inside.set()
            threading.Event().wait()
            yield
        reader = pyarrow.RecordBatchReader.from_batches(pyarrow.schema({"x": "int8"}), read())
        threading.Thread(target=pinframe.load, args=[reader], daemon=True).start()
        is_inside.wait()
    """)


@pytest.mark.parametrize("how", ["load()", "(is_exiting.set(), daemon.join())"])
def test_a_handler_from_before_the_import_can_load(run_python, how):
    said = run_python(f"""
        import atexit, threading
        is_exiting = threading.Event()
        def load():
            print(len(pinframe.load(pyarrow.table({{"x": [1, 2]}}).to_reader())))
        atexit.register(lambda: {how})
        import pyarrow, pinframe
        pinframe.load(pyarrow.table({{"x": [1]}}))
        daemon = threading.Thread(target=lambda: (is_exiting.wait(), load()), daemon=True)
        daemon.start()
    """)
    assert said.strip() == "2"
