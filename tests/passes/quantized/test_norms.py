import numpy as np
import pytest

from tests.passes.quantized.support import close_steps, random_bytes
from tests.support import random

FUSED = ["QuantizedNormalization"]


def parameters(length):
    numbers = {"last": np.array([-1]), "two": np.float32(2), "epsilon": np.float32(1 / 2)}
    return numbers | {name: random(length, seed=seed) for seed, name in enumerate(["g", "b", "c"])}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("shape", [(2, 70, 5), (3, 11, 100), (2, 4000)])
@pytest.mark.parametrize("norm", ["LayerNormalization(e, g, b)", "RMSNormalization(e, g)"])
def test_a_norm_takes_over_the_sum_before_it_and_the_rounding_after_it(dtype, shape, norm):
    text = f"""xf = DQ[mid](x)  rf = DQ[fine](r)  a = Add(xf, c)  d = QDQ[coarse](a)  s = Add(d, rf)
        e = QDQ[mid](s)  n = {norm}  y = Q[mid](n)"""
    feed = {"x": random_bytes(*shape, dtype=dtype), "r": random_bytes(*shape, dtype=dtype, seed=1)}
    assert close_steps(text, feed, parameters(shape[-1]), dtype=dtype, opset=23) == FUSED


@pytest.mark.parametrize("epsilon", ["", "<epsilon=0.001>"])
@pytest.mark.parametrize("norm", ["LayerNormalization", "RMSNormalization"])
def test_a_norm_keeps_its_epsilon(norm, epsilon):
    x = random_bytes(30, 24)
    x[0] = 0
    text = f"d = DequantizeLinear(x, tiny)  n = {norm}{epsilon}(d, g)  y = Q[fine](n)"
    constants = parameters(24) | {"tiny": np.float32(2**-16)}
    assert close_steps(text, {"x": x}, constants, opset=23) == FUSED


@pytest.mark.parametrize("length", [10, 300])
def test_a_softmax_does_too(length):
    text = "d = DQ[mid](x)  p = Softmax(d)  y = Q[unit](p)"
    assert close_steps(text, {"x": random_bytes(50, length)}) == FUSED


SPELLED_OUT = """d = DQ[fine](x)  mean = ReduceMean(d, last)  e = Sub(d, mean)  p = Pow(e, two)
    v = ReduceMean(p, last)  vr = QDQ[mid](v)  a = Add(vr, epsilon)  ar = QDQ[coarse](a)  s = Sqrt(ar)
    n = Div(e, s)  nr = QDQ[mid](n)  m = Mul(nr, g)  mr = QDQ[coarse](m)  o = Add(mr, b)  y = Q[mid](o)"""


@pytest.mark.parametrize("text", [SPELLED_OUT, SPELLED_OUT.replace("Sub(d, mean)", "Identity(d)")])
def test_a_variance_that_the_file_rounds_is_rounded(text):
    assert close_steps(text, {"x": random_bytes(3, 40, 24)}, parameters(24)) == FUSED


def test_a_variance_along_another_axis_is_no_norm():
    constants = parameters(24) | {"last": np.array([1])}
    assert FUSED[0] not in close_steps(SPELLED_OUT, {"x": random_bytes(3, 24, 24)}, constants)


def test_an_operand_with_some_of_the_rows_stays_outside():
    text = "xf = DQ[mid](x)  s = Add(xf, r)  n = LayerNormalization(s, g)  y = Q[mid](n)"
    feed = {"x": random_bytes(3, 7, 24), "r": random(7, 24)}
    assert close_steps(text, feed, parameters(24)) == ["FusedElementwise", *FUSED]


def test_a_result_that_others_read_unrounded_is_kept():
    text = "xf = DQ[mid](x)  n = LayerNormalization(xf, g)  y = Q[coarse](n)"
    steps = close_steps(text, {"x": random_bytes(30, 24)}, parameters(24), outputs=["y", "n"])
    assert steps == [*FUSED, "QuantizeLinear"]


@pytest.mark.parametrize("channels", [3, 20, 150])
@pytest.mark.parametrize("pool", ["GlobalAveragePool(d)", "ReduceMean<keepdims=0>(d, axes)"])
def test_a_global_pool_adds_up_bytes(channels, pool):
    text = f"t = Transpose<perm=[0, 3, 1, 2]>(x)  d = DQ[mid](t)  y = {pool}"
    steps = close_steps(text, {"x": random_bytes(2, 70, 61, channels)}, {"axes": np.array([2, -1])})
    assert steps == ["QuantizedAveragePool"]


def test_a_global_pool_rounds_its_means():
    text = "t = Transpose<perm=[0, 3, 1, 2]>(x)  d = DQ[mid](t)  p = GlobalAveragePool(d)  y = Q[fine](p)"
    assert close_steps(text, {"x": random_bytes(2, 4, 8, 150)}) == ["QuantizedAveragePool"]
