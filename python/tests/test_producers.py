"""A producer's memory is released under the GIL, since some count references there."""

import ctypes
import subprocess

import pytest

import pinframe

# A callback of ctypes would take the GIL by itself.
WATCHER = """
int PyGILState_Check(void);
void (*own_release)(void *);
int with_gil, without_gil;
void release(void *produced) {
    ++*(PyGILState_Check() ? &with_gil : &without_gil);
    own_release(produced);
}
"""

# Each protocol's capsule, and the word of its struct that holds the callback.
CAPSULES = {
    "__arrow_c_array__": (b"arrow_array", 8),
    "__arrow_c_stream__": (b"arrow_array_stream", 3),
    "__arrow_c_device_array__": (b"arrow_device_array", 8),
    "__arrow_c_device_stream__": (b"arrow_device_array_stream", 4),
    "__dlpack__": (b"dltensor_versioned", 2),
}


@pytest.fixture
def watcher(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "watcher.so"]
    subprocess.run(command, input=WATCHER, text=True, check=True)
    return ctypes.CDLL(tmp_path / "watcher.so")


@pytest.mark.parametrize("protocol", CAPSULES)
def test_a_release_holds_the_gil(protocol, watcher, eventually, device):
    if protocol == "__dlpack__" and not device.is_gpu:
        pytest.skip("NumPy takes the host's tensors")
    table, (name, word) = pinframe.from_columns({"x": [1, 2]}), CAPSULES[protocol]
    source = table["x"] if protocol == "__dlpack__" else table
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)

    def export(_, **options):
        exported = getattr(source, protocol)(**options)
        capsule = exported[1] if isinstance(exported, tuple) else exported
        struct = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
        callback = ctypes.c_void_p.from_address(struct + 8 * word)
        ctypes.c_void_p.in_dll(watcher, "own_release").value = callback.value
        callback.value = ctypes.cast(watcher.release, ctypes.c_void_p).value
        return exported

    def count(name):
        return ctypes.c_int.in_dll(watcher, name).value

    methods = {protocol: export, "__dlpack_device__": lambda _: table["x"].__dlpack_device__()}
    assert len(pinframe.upload(type("Producer", (), methods)())) == 2
    eventually(lambda: count("with_gil") + count("without_gil"))
    assert (count("with_gil"), count("without_gil")) == (1, 0)
