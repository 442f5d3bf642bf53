import numpy as np
import pytest

from tests.passes.quantized.support import close_steps, exact_steps, random_bytes
from tests.support import random

START = "t = Transpose<perm=[0, 3, 1, 2]>(x)  d = DQ[mid](t) "


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("channels", [1, 24, 100])
@pytest.mark.parametrize("tail", ["y = Identity(n)", "r = Relu(n)  y = Q[fine](r)"])
def test_a_batch_norm_of_bytes_is_one_step(dtype, channels, tail):
    constants = {name: random(channels, seed=seed) for seed, name in enumerate(["g", "b", "mean"])}
    constants["variance"] = 1 + constants["g"] ** 2
    text = f"{START} n = BatchNormalization(d, g, b, mean, variance)  {tail}"
    steps = close_steps(text, {"x": random_bytes(2, 9, 11, channels, dtype=dtype)}, constants, dtype=dtype)
    assert steps[0] == "QuantizedConv"
    assert steps[1:] in ([], ["Copy"])


@pytest.mark.parametrize(
    ("window", "fused"),
    [
        ("kernel_shape=[2, 2], strides=[2, 2]", True),
        ("kernel_shape=[4, 2], pads=[1, 0, 2, 1], count_include_pad=1", True),
        ("kernel_shape=[2, 2], dilations=[2, 3]", True),
        ("kernel_shape=[2, 2], pads=[1, 0, 0, 1]", False),
        ("kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1", False),
    ],
)
def test_an_average_with_one_divisor_adds_up_bytes(window, fused):
    steps = exact_steps(
        f"{START} p = AveragePool<{window}>(d)  y = Q[fine](p)", {"x": random_bytes(2, 9, 11, 20)}
    )
    assert ("QuantizedConv" in steps, "AveragePool" in steps, "QuantizeLinear" in steps) == (
        fused,
        not fused,
        not fused,
    )
