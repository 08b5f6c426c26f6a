"""Budgets, statistics, threads and forks."""

import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import pinframe

MIB = 1 << 20


def mebibytes(count):
    return np.random.default_rng(count).integers(0, 1 << 63, count * MIB // 8)


def test_every_setting_is_taken_and_shown():
    chosen = {"device_budget": 64 * MIB, "host_budget": 32 * MIB, "pinned_budget": 16 * MIB}
    chosen |= {"device_cache": MIB, "threads": 3, "streams": 4, "packing": False}
    chosen |= {"unified": True, "idle_time": 1.5, "memory_timeout": 0.25}
    device = pinframe.Device(staging_bytes=MIB, **chosen)
    settings = pinframe.upload([1], device=device).device.settings
    assert {name: getattr(settings, name) for name in chosen} == chosen
    assert 0 < settings.staging_bytes <= MIB < settings.memory_limit
    defaults = pinframe.default_device().settings
    assert (defaults.streams, defaults.idle_time, defaults.unified) == (2, 60, False)
    for name, wrong in (("streams", 65), ("staging_bytes", 1), ("idle_time", -1)):
        with pytest.raises(pinframe.InputError, match=name):
            pinframe.Device(**{name: wrong})


def test_a_budget_raises_memory_error_and_loses_nothing():
    device = pinframe.Device(device_budget=6 * MIB)
    first = pinframe.upload(mebibytes(4), device=device)
    for size, can_retry in ((4, True), (8, False)):
        with pytest.raises(MemoryError) as caught:
            pinframe.upload(mebibytes(size), device=device)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (type(error), error.can_retry) == (pinframe.OutOfMemoryError, can_retry)
    np.testing.assert_array_equal(first.to_numpy(), mebibytes(4))
    del first
    assert len(pinframe.upload(mebibytes(4), device=device)) == MIB // 2


def test_a_call_that_waits_for_memory_lets_other_threads_free_it(eventually):
    device = pinframe.Device(device_budget=6 * MIB, memory_timeout=60)
    first = pinframe.upload(mebibytes(4), device=device)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(pinframe.upload, mebibytes(4), device=device)
        eventually(lambda: device.statistics().waiting_for_memory == 1)
        del first
        assert len(second.result()) == MIB // 2


@pytest.mark.parametrize("direction", ["uploads", "downloads"])
def test_python_runs_during_a_transfer(direction):
    device, source = pinframe.Device(), pa.table({"x": mebibytes(64)})
    table, is_seen = pinframe.upload(source, device=device), threading.Event()

    def watch():
        # Python needs the GIL between the two looks.
        def look():
            return getattr(device.statistics(), direction)

        while not is_over.is_set():
            first, second = look(), look()
            if first.in_flight and second.in_flight and first.transfers == second.transfers:
                is_seen.set()

    is_over = threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    for _ in range(200):
        table.to_arrow() if direction == "downloads" else pinframe.upload(source, device=device)
        if is_seen.is_set():
            break
    is_over.set()
    assert is_seen.is_set()


def test_threads_share_a_device():
    def round_trip(seed):
        source = pa.table({"x": np.arange(seed * 9973), "y": [str(seed)] * (seed * 9973)})
        return pinframe.upload(source).to_arrow().equals(source)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(1, 33)))


def test_statistics_reserve_and_trim():
    device = pinframe.Device(pinned_budget=512 * MIB, host_budget=1024 * MIB, threads=2)
    device.reserve(pinned_bytes=32 * MIB)
    assert device.statistics().pinned.cached >= 32 * MIB
    column = pinframe.upload(mebibytes(4), device=device)
    now = device.statistics()
    assert (now.device.used, now.uploads.transfers) == (4 * MIB, 1)
    # A GPU tries to pack each block, and one that does not shrink still has its header.
    assert 4 * MIB <= now.uploads.wire_bytes <= 4 * MIB + 4 * MIB // 128
    assert (now.pinned.budget, now.host.budget, now.is_healthy) == (512 * MIB, 1024 * MIB, True)
    del column
    device.trim()
    now = device.statistics()
    assert (now.device.used, now.device.cached, now.pinned.cached) == (0, 0, 0)


def test_data_belongs_to_its_device(device):
    other = pinframe.Device("host")
    column = pinframe.upload([1, 2], device=other)
    assert pinframe.from_columns({"x": [3, 4], "y": column}).device == other != device
    with pytest.raises(pinframe.InputError, match="copy_to"):
        pinframe.upload([3, 4]).take(column)
    moved = column.copy_to(device)
    assert (moved.device, moved.to_numpy().tolist()) == (device, [1, 2])


def test_a_device_that_cannot_be_opened_says_why():
    with pytest.raises(pinframe.DeviceUnavailableError):
        pinframe.Device("cuda:99")
    for options in (
        {"selector": "tpu"},
        {"threads": 0},
        {"memory_timeout": -1},
        {"host_budget": -1},
    ):
        with pytest.raises(pinframe.InputError):
            pinframe.Device(**options)
    with pytest.raises(TypeError, match="Device"):
        pinframe.upload([1], device="host")


def test_falling_back_to_the_host_warns(run_python):
    said = run_python("""
        import os, warnings
        os.environ.pop("PINFRAME_DEVICE", None)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import pinframe
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(pinframe.upload([1]).device, pinframe.list_devices(), caught[0].message)
        assert caught[0].filename == "<string>"
        assert str(caught[0].message).endswith(pinframe.Device().info.fallback_reason)
        assert pinframe.Device("host").info.fallback_reason is None
    """)
    assert said.startswith("<pinframe.Device host")
    assert "[] pinframe runs on the host device, since" in said


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(ModuleNotFoundError, match="pinframe needs polars"):
        pinframe.upload([1]).to_polars()


def test_a_forked_child_gets_an_error_and_exits(run_python):
    said = run_python("""
        import os, sys, pinframe
        column = pinframe.upload([1, 2])
        if os.fork() == 0:
            try:
                column.to_numpy()
            except pinframe.DeviceLostError as error:
                print(error)
            sys.exit()
        assert os.wait()[1] == 0 and column.to_numpy().tolist() == [1, 2]
    """)
    assert "fork" in said
