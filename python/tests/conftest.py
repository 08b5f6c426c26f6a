"""Every test runs on the device that PINFRAME_DEVICE names."""

import gc
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import pinframe


@pytest.fixture(scope="session")
def shared_device():
    return pinframe.Device()


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def eventually():
    """Memory that was imported or exported is released in the background."""

    def wait(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "it never came true"
            gc.collect()
            time.sleep(0.005)

    return wait


@pytest.fixture
def only():
    """Makes an object with no other way to its data."""

    def make(protocol, source):
        return type("Only", (), {protocol: lambda _, *a, **k: getattr(source, protocol)(*a, **k)})()

    return make


@pytest.fixture(autouse=True)
def device(request, shared_device):
    if request.node.get_closest_marker("gpu") and not shared_device.is_gpu:
        pytest.skip("it needs a GPU")
    pinframe.set_default_device(shared_device)
    return shared_device


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]


@pytest.fixture
def run_python(root):
    """Runs a program in a process of its own, which must end well and say nothing of errors."""

    def run(program):
        command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=root)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run
