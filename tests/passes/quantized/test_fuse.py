"""Scales are powers of two here, so that the fused and the unfused graphs agree exactly."""

import numpy as np
import pytest

from tests.support import check_model, parse_model, random


def weights(*shape):
    return np.random.default_rng(shape).integers(-127, 128, shape).astype(np.int8)


def constants(dtype=np.uint8):
    return {
        "s": np.float32(1 / 32),
        "t": np.float32(1 / 8),
        "z": np.array(101 if dtype == np.uint8 else -27, dtype),
        "w": weights(24, 24, 3, 3),
        "ws": 2.0 ** -np.float32(10 + np.arange(24) % 3),
        "wz": np.zeros(24, np.int8),
        "m": weights(24, 24),
        "b": np.rint(random(24) * 16) / 16,
        "low": np.float32(-0.75),
        "high": np.float32(2),
    }


def steps_of(text, x, dtype=np.uint8, outputs=("y",), tolerance=1e-6):
    model = parse_model(text, {"x": x}, outputs, constants(dtype))
    return [step.type for step in check_model(model, {"x": x}, oracle="onnx", tolerance=tolerance).plan.steps]


START = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  k = DequantizeLinear<axis=0>(w, ws, wz) "
CONV = START + "c = Conv<pads=[1, 1, 1, 1]>(d, k, b) "
IMAGE = random(2, 24, 9, 11)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("first", ["Identity(c)", "Relu(c)"])
@pytest.mark.parametrize("last", ["Identity(a)", "Clip(a, low, high)"])
def test_a_residual_block_is_one_step(dtype, first, last):
    text = f"""{CONV} r = {first}  cq = QuantizeLinear(r, t, z)  cd = DequantizeLinear(cq, t, z)
        a = Add(d, cd)  e = {last}  eq = QuantizeLinear(e, t, z)  y = DequantizeLinear(eq, t, z)"""
    assert steps_of(text, IMAGE, dtype) == ["QuantizeLinear", "QuantizedConv", "DequantizeLinear"]


@pytest.mark.parametrize("tail", ["r = LeakyRelu<alpha=0.25>(c)", "r = Add(c, x)", "r = Clip(c, low, high)"])
def test_what_stands_before_the_quantisation_is_fused(tail):
    assert steps_of(CONV + tail + " y = QuantizeLinear(r, t, z)", IMAGE, np.int8) == [
        "QuantizeLinear",
        "QuantizedConv",
    ]


def test_a_result_that_is_also_an_output_stays():
    steps = steps_of(CONV + "y = QuantizeLinear(c, t, z)", IMAGE, np.int8, outputs=("y", "c", "q"))
    assert steps == ["QuantizeLinear", "QuantizedConv", "QuantizeLinear"]


def test_bytes_are_pooled_and_moved_as_they_are():
    text = """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  p = MaxPool<kernel_shape=[2, 2]>(d)
        pq = QuantizeLinear(p, s, z)  pd = DequantizeLinear(pq, s, z)  j = Concat<axis=1>(pd, pd)
        jq = QuantizeLinear(j, s, z)  y = DequantizeLinear(jq, s, z)"""
    assert steps_of(text, IMAGE, np.int8) == ["QuantizeLinear", "MaxPool", "Concat", "DequantizeLinear"]
    assert steps_of(text.replace("(p, s", "(p, t"), IMAGE)[1:4] == ["MaxPool", "ByteLookup", "Concat"]


@pytest.mark.parametrize(
    ("product", "fused"),
    [
        ("v = DequantizeLinear<axis=1>(m, ws)  y = MatMul(d, v)", True),
        ("v = DequantizeLinear<axis=0>(m, ws)  y = Gemm<transB=1>(d, v, b)", True),
        ("v = DequantizeLinear<axis=0>(m, ws)  u = Transpose(v)  y = MatMul(d, u)", True),
        ("v = DequantizeLinear<axis=0>(m, ws)  y = MatMul(d, v)", False),
        ("v = DequantizeLinear<axis=1>(m, ws)  y = Gemm<alpha=2.0>(d, v)", False),
    ],
)
def test_matrix_products_fuse_only_with_scales_along_the_columns(product, fused):
    assert ("QuantizedMatMul" in steps_of(START + product, random(50, 24))) == fused


def test_dynamic_quantisation_takes_two_steps():
    text = """q, qs, qz = DynamicQuantizeLinear(x)  both = Mul(qs, ws)  i = MatMulInteger(q, m, qz, wz)
        f = Cast<to=1>(i)  p = Mul(f, both)  a = Add(b, p)  r = Add(a, x)  y = Gelu(r)"""
    assert steps_of(text, random(2, 30, 24), tolerance=1e-5) == ["DynamicQuantizeLinear", "QuantizedMatMul"]


def test_a_dynamic_convolution_fuses_too():
    text = """q, qs, qz = DynamicQuantizeLinear(x)  both = Mul(qs, s)  i = ConvInteger(q, w, qz)
        f = Cast<to=1>(i)  p = Mul(f, both)  y = Relu(p)"""
    assert steps_of(text, IMAGE, tolerance=1e-5) == ["DynamicQuantizeLinear", "QuantizedConv"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_function_of_one_tensor_of_bytes_is_a_table(dtype):
    text = """d = DequantizeLinear(x, s, z)  g = Sigmoid(d)  gq = QuantizeLinear(g, s, z)
        gd = DequantizeLinear(gq, s, z)  p = Mul(d, gd)  a = Add(p, low)  y = QuantizeLinear(a, s, z)"""
    x = np.arange(3 * 257).reshape(3, 257).astype(dtype)
    assert steps_of(text, x, dtype) == ["ByteLookup"]
    assert steps_of(text.replace("low", "b"), x[:, :24], dtype) == ["ByteLookup", "FusedElementwise"]
