"""Cast, CastLike, BitCast and Dropout."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tolva
from tests.support import check_model, check_node, node_model, parse_model, random, run_node, run_oracle

WIDE = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
WIDE += ["float16", "bfloat16", "float32", "float64"]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
TINY = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "int4", "uint4", "int2", "uint2"]


def number_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def cast(x, dtype, **attributes):
    (y,) = run_node("Cast", [x], to=number_of(dtype), opset=28, **attributes)
    assert y.dtype == np.dtype(dtype)
    return y


@pytest.mark.parametrize("source", WIDE)
def test_casts_among_the_wide_types(source):
    x = np.minimum(np.abs(40 * random(1003)), 126).astype(source)
    for target in WIDE:
        np.testing.assert_array_equal(cast(x, target), x.astype(target), target)


def test_integers_wrap_and_floats_truncate():
    assert cast(np.int16([200, -129]), "int8").tolist() == [-56, 127]
    assert cast(np.float32([-2.7, 2.7]), "int32").tolist() == [-2, 2]
    assert cast(np.float32([-0.0, np.nan, 1e-45]), "bool").tolist() == [False, True, True]


@pytest.mark.parametrize("constant", [False, True])
def test_a_round_trip_through_float16_rounds(constant):
    values = {"x": np.tile(np.float32([2049, 70000]), 500)}
    feed = {} if constant else values
    model = parse_model("h = Cast<to=10>(x)  y = Cast<to=1>(h)", feed, ["y"], values if constant else None)
    check_model(model, feed, expected=[np.tile(np.float32([2048, np.inf]), 500)], tolerance=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("target", FLOAT8 + TINY)
def test_narrow_types_take_every_float16_as_the_reference_does(target, saturate):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x if target in FLOAT8 else x[np.isfinite(x)]
    model, feed = node_model("Cast", [x], to=number_of(target), saturate=saturate, opset=28)
    expected = run_oracle(model, feed, "onnx")[0].astype(np.float32)
    np.testing.assert_array_equal(cast(cast(x, target, saturate=saturate), "float32"), expected)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_rounding_to_a_bare_exponent(mode, saturate):
    x = np.arange(0x7F80, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    options = {"round_mode": mode, "saturate": saturate}
    (expected,) = run_oracle(*node_model("Cast", [x], to=TensorProto.FLOAT8E8M0, opset=28, **options), "onnx")
    assert cast(x, "float8_e8m0fnu", **options).tobytes() == expected.tobytes()
    beyond = cast(np.float32([np.inf, np.nan]), "float8_e8m0fnu", **options)
    assert beyond.view(np.uint8).tolist() == [254 if saturate else 255, 255]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "uint8", "bool"])
def test_numbers_are_spelled_as_in_onnxruntime(dtype):
    x = np.concatenate([random(20), [0, 1, 3.14, 1e-5, 60000, np.inf, -np.inf, np.nan]])
    x = x if "float" in dtype else (9 * x[:22]).astype(np.int64)
    check_node("Cast", [x.astype(dtype)], to=TensorProto.STRING)


def test_strings_are_read():
    texts = np.array(["3.14", "1E8", " -7 ", "+INF", "-inf", "nan"], object)
    np.testing.assert_array_equal(
        cast(texts, "float32"), np.float32([3.14, 1e8, -7, np.inf, -np.inf, np.nan])
    )
    texts = np.array(["9007199254740993", "-9223372036854775808", "100.5"], object)
    assert cast(texts, "int64").tolist() == [2**53 + 1, -(2**63), 100]
    assert cast(np.array([str(2**64 - 1)], object), "uint64").tolist() == [2**64 - 1]


@pytest.mark.parametrize("text", ["", "Hello", "1,5", "12abc", "nan", "1e30", "99999999999999999999"])
def test_a_string_that_is_no_such_number_is_an_error(text):
    with pytest.raises(tolva.RunError, match=f"cannot read the string '{text}' as int64"):
        cast(np.array([text], object), "int64")


def test_cast_like_reads_only_a_dtype():
    x = random(5, 7)
    check_node("CastLike", [x, np.zeros((0, 3), np.float16)], expected=[x.astype(np.float16)], tolerance=0)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "int32"),
        ("uint16", "bfloat16"),
        ("complex64", "uint64"),
        ("bool", "int8"),
        ("int4", "uint4"),
    ],
)
def test_bit_cast_keeps_the_bits(source, target):
    x = np.abs(random(6, 5)).astype(source)
    (y,) = run_node("BitCast", [x], to=number_of(target), opset=26)
    assert (y.dtype, y.tobytes()) == (np.dtype(target), x.tobytes())


def test_casts_that_cannot_work_are_refused():
    with pytest.raises(tolva.ModelError, match="32 bits and int64 has 64"):
        run_node("BitCast", [random(4)], to=TensorProto.INT64, opset=26)
    with pytest.raises(tolva.ModelError, match="names no dtype"):
        run_node("Cast", [random(4)], to=99)


@pytest.mark.parametrize(("opset", "mask"), [(7, np.float32), (10, bool), (22, bool)])
def test_dropout_passes_everything_outside_training(opset, mask):
    x = random(30, 40)
    check_node("Dropout", [x], outputs=2, opset=opset, expected=[x, np.ones(x.shape, mask)], tolerance=0)


def test_dropout_in_training_zeroes_a_part_and_scales_the_rest():
    x = random(300, 400)
    model = tolva.Model(node_model("Dropout", [x, np.float32(0), np.True_], outputs=2, seed=3)[0])
    y, mask = model(x, 0.25, True)
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(y, x * mask / 0.75, rtol=1e-6)
    assert (model(x, 0.25, True)[1] != mask).any()
    np.testing.assert_array_equal(model(x, 0.25, False)[0], x)
    with pytest.raises(tolva.RunError, match="ratio is 1"):
        model(x, 1.0, True)
