"""The types of tensors: bfloat16, times and decimals, and scaled values."""

import ctypes
import decimal
import sys
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import pinframe
from pinframe import TensorSpec

ALL_FINITE_BFLOAT16 = (np.arange(0x7F80, dtype="u4") << 16).view("f4").astype("f8")


def bfloat16_bits(column, **options):
    pytest.importorskip("ml_dtypes")
    return column.to_numpy("bfloat16", **options).view("u2")


def test_float32_rounds_to_bfloat16_as_in_ml_dtypes():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    low_halves = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    values = ((np.arange(1 << 16, dtype="u4") << 16)[:, None] | low_halves).view("f4")
    back = pinframe.upload(values).to_numpy(bfloat16, lossy=True)
    is_nan = np.isnan(values)
    assert back.dtype == bfloat16
    assert_array_equal(np.isnan(back.astype("f4")), is_nan)
    assert_array_equal(back[~is_nan].view("u2"), values[~is_nan].astype(bfloat16).view("u2"))


def test_float64_is_rounded_to_bfloat16_once():
    lower = np.arange(0x7F80)
    ties = (ALL_FINITE_BFLOAT16 + np.append(ALL_FINITE_BFLOAT16[1:], 2.0**128)) / 2
    values = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), -ties])
    even = lower + lower % 2
    expected = np.stack([lower, even, lower + 1, even | 0x8000])
    assert_array_equal(bfloat16_bits(pinframe.upload(values), lossy=True), expected)
    extremes = pinframe.upload([1e300, 5e-324, -np.inf])
    assert bfloat16_bits(extremes, lossy=True).tolist() == [0x7F80, 0, 0xFF80]


def test_integers_are_rounded_to_bfloat16_once():
    tie = (1 << 62) + (1 << 54)
    values = [tie - 1, tie, tie + 1, -tie - 1, -(1 << 63), 257, 259, 0]
    expected = [0x5E80, 0x5E80, 0x5E81, 0xDE81, 0xDF00, 0x4380, 0x4382, 0]
    assert bfloat16_bits(pinframe.upload(values), lossy=True).tolist() == expected
    assert bfloat16_bits(pinframe.upload(np.array([2**64 - 1], "u8")), lossy=True) == [0x5F80]


@pytest.mark.parametrize("dtype", ["i2", "f2", "f4", "f8"])
def test_bfloat16_changes_no_value_unless_it_may(dtype):
    table = pinframe.from_columns({"x": np.array([256, 258, 257], dtype)})
    assert table[:2].matrix("bfloat16").dtype == "bfloat16"
    with pytest.raises(pinframe.InputError, match="BFloat16 cannot hold row 2 of"):
        table.matrix("bfloat16")


def test_nulls_in_bfloat16():
    column = pinframe.upload(pa.array([1, None], pa.int8()))
    assert bfloat16_bits(column).tolist() == [0x3F80, 0x7FC0]
    assert bfloat16_bits(column, fill=0.1).tolist() == [0x3F80, 0x3DCD]


def test_jax_names_and_takes_bfloat16():
    jax = pytest.importorskip("jax")
    column = pinframe.upload([1.5, -2.0], device=pinframe.Device("host"))
    values = jax.dlpack.from_dlpack(column.tensor(jax.numpy.bfloat16))
    assert (values.dtype, values.tolist()) == (jax.numpy.bfloat16, [1.5, -2])


def test_what_has_no_bfloat16_refuses_it(monkeypatch):
    tensor = pinframe.upload([1.0]).tensor("bfloat16")
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(pinframe.TensorError, match="ml_dtypes"):
        tensor.to_numpy()
    monkeypatch.setattr(pinframe.Device, "is_gpu", True)
    with pytest.raises(AttributeError, match="bfloat16"):
        _ = tensor.__cuda_array_interface__


@pytest.mark.parametrize(
    "kind",
    [pa.date32(), pa.time32("s"), pa.time64("us"), pa.timestamp("ns", "UTC"), pa.duration("ms")],
)
def test_times_give_their_integers_on_request(kind):
    times = pa.array([86_399, None, 0], kind)
    column = pinframe.upload(times)
    assert column.to_numpy("int64", fill=-1).tolist() == [86_399, -1, 0]
    assert column[:1].to_numpy(f"int{kind.bit_width}").tolist() == [86_399]
    assert_array_equal(column.to_numpy("float32"), [86_399, np.nan, 0])
    lists = pinframe.upload(pa.ListArray.from_arrays([0, 1, 1], times))
    assert lists.pad(dtype="int64").to_numpy().tolist() == [[86_399], [0]]
    with pytest.raises(pinframe.TensorError, match="`dtype`"):
        column.tensor(fill=0)


@pytest.mark.parametrize(
    ("kind", "digits"),
    [(pa.decimal128(9, 2), 123_456_789), (pa.decimal128(38, 10), 10**38 - 1)],
)
def test_decimals_give_the_nearest_floats_on_request(kind, digits):
    unscaled = [digits, -digits, 1, 0]
    values = [decimal.Decimal(f"{it}e-{kind.scale}") for it in unscaled]
    expected = np.array([*(float(Fraction(it)) for it in values), np.nan])
    decimals = pa.array([*values, None], kind)
    column = pinframe.upload(pa.chunked_array([decimals[:2], decimals[2:]]), merge=False)
    assert_array_equal(column.to_numpy("float64"), expected, strict=True)
    assert_array_equal(column[1:].to_numpy("float32"), expected[1:].astype("f4"), strict=True)
    lists = pinframe.upload(pa.ListArray.from_arrays([0, 2, 4], decimals))
    assert_array_equal(lists[1:].to_numpy("float64"), [expected[2:4]])
    for dtype in (None, "int64"):
        with pytest.raises(pinframe.TensorError, match="float `dtype`"):
            column.tensor(dtype)


def test_a_matrix_without_a_type_takes_that_of_one_column():
    table = pinframe.from_columns({it: np.ones(1, it) for it in ("?", "i1", "u1", "i4", "f4")})
    for names, dtype in [(["?"], "bool"), (["?", "u1", "i4"], "int32"), (["f4", "i1"], "float32")]:
        assert table[names].matrix().dtype == dtype
    for names in (["i1", "u1"], ["i4", "f4"]):
        with pytest.raises(pinframe.InputError, match="`dtype`"):
            table[names].matrix()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_each_column_of_a_matrix_is_scaled_and_shifted(order, dtype):
    random = np.random.default_rng(0)
    values, scale, shift = random.normal(size=(300, 40)), *random.normal(size=(2, 40))
    table = pinframe.from_columns({str(at): column for at, column in enumerate(values.T)})
    for options, expected in [
        ({"scale": scale, "shift": shift}, values * scale + shift),
        ({"scale": 0.1}, values * 0.1),
        ({"shift": shift.tolist()}, values + shift),
    ]:
        back = table.matrix(dtype, order=order, **options).to_numpy()
        assert_array_equal(back, expected.astype(dtype), strict=True)


@pytest.mark.parametrize("shape", [(), (3,), (4, 1, 1), (4, 1, 3), (1, 300, 1), (4, 300, 3)])
@pytest.mark.parametrize("as_arrow", [np.asarray, pa.FixedShapeTensorArray.from_numpy_ndarray])
def test_coefficients_are_broadcast_against_an_image(shape, as_arrow):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (5, 4, 300, 3), "u1")
    scale, shift = random.random(shape), random.random(3)
    tensor = pinframe.upload(as_arrow(images))[1:].tensor(scale=scale, shift=shift)
    assert_array_equal(tensor.to_numpy(), (images[1:] * scale + shift).astype("f4"), strict=True)


def test_scaling_keeps_signs_and_leaves_fills_alone():
    column = pinframe.upload(pa.array([-0.0, None, np.inf, np.nan]))
    back = column.tensor(scale=2, fill=7).to_numpy()
    assert_array_equal(back, [0, 7, np.inf, np.nan])
    assert np.signbit(back[0])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": "int8", "scale": 2}, ValueError, "float type"),
        ({"scale": [1, 2]}, ValueError, r"shape \[2\]"),
        ({"shift": np.ones((2, 3))}, ValueError, r"`shift` has the shape \[2, 3\]"),
        ({"scale": [[1], [2, 3]]}, ValueError, "equally long"),
        ({"scale": np.inf}, ValueError, "finite"),
        ({"scale": "2"}, TypeError, "number"),
        ({"dtype": "bool"}, (TypeError, BufferError), "Booleans"),
        ({"dtype": "float8"}, ValueError, "bfloat16"),
        ({"dtype": pa.string()}, ValueError, "Utf8"),
        ({"dtype": "float16", "fill": 1e6}, ValueError, "cannot fill"),
    ],
)
def test_refusals(options, error, words):
    table = pinframe.from_columns({"x": np.ones((2, 3), "u1")})
    for make in (table.matrix, table["x"].tensor):
        with pytest.raises(error, match=words) as raised:
            make(**options)
        assert isinstance(raised.value, pinframe.Error)


def test_a_spec_says_what_it_is_and_cannot_change():
    spec = TensorSpec.pad("tokens", 8, dtype="int32")
    assert repr(spec) == "pinframe.TensorSpec.pad('tokens', length=8, value=0, dtype='int32')"
    assert spec.column_names == ["tokens"]
    with pytest.raises(AttributeError):
        spec._handle = None


def test_a_loaders_defaults_reach_only_columns_and_matrices_without_their_own():
    table = pinframe.from_columns({"x": pa.array([0.1, None]), "l": pa.array([[1], []])})

    def make(spec):
        native = spec._to_native("float32", 5, True).evaluate(table._handle)
        return pinframe.Tensor._wrap(native).to_numpy()

    assert_array_equal(make(TensorSpec.column("x")), np.array([0.1, 5], "f4"), strict=True)
    assert make(TensorSpec.matrix(["x"], dtype="float64", fill=1)).tolist() == [[0.1], [1]]
    assert make(TensorSpec.pad("l")).dtype == make(TensorSpec.lengths("l")).dtype == "int64"
    with pytest.raises(pinframe.InputError, match="lossy"):
        make(TensorSpec.column("x", lossy=False))


def test_a_new_tensor_is_exported_writable():
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def flags_of(tensor, **options):
        capsule = tensor.__dlpack__(max_version=(1, 0), **options)
        return ctypes.c_uint64.from_address(get_pointer(capsule, b"dltensor_versioned") + 24).value

    column = pinframe.upload(np.ones((2, 2)))
    read_only, copied = 1, 2
    assert [flags_of(it) for it in (column.tensor(), column.pad(), column.lengths())] == [0] * 3
    assert flags_of(column.tensor(copy=False)) == read_only
    assert flags_of(column.tensor(copy=False), copy=True) == copied
