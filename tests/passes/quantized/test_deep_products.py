import numpy as np
import pytest

import tolva
from tests.passes.quantized.support import quantized_model, working_steps

DEPTH = 70_000


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("last", "fused"), [(100, True), (127, False), (-128, False)])
@pytest.mark.parametrize(
    ("product", "axis", "window"),
    [("MatMul", 1, ()), ("Gemm<transB=1>", 0, ()), ("Conv", 0, (1, 1))],
)
def test_only_sums_that_stay_in_32_bits_are_of_integers(dtype, last, fused, product, axis, window):
    steps = np.array([1, -90, last])
    zero_points = np.array([-9, 20, 0]) + (128 if dtype == np.uint8 else 0)
    w = np.moveaxis(np.tile(steps + zero_points, (DEPTH, 1)), 1, axis)
    constants = {
        "w": w.reshape(w.shape + window).astype(dtype),
        "scales": np.ones(3, np.float32),
        "zeros": zero_points.astype(dtype),
    }
    feed = {"x": np.full((1, DEPTH, *window), 255, np.uint8)}
    text = f"a = DQ[unit](x)  b = DequantizeLinear<axis={axis}>(w, scales, zeros)  y = {product}(a, b)"
    model = tolva.Model(quantized_model(text, feed, constants))
    np.testing.assert_allclose(model(**feed).ravel(), steps * DEPTH * 255 / 256, rtol=1e-3)
    assert any(step.startswith("Quantized") for step in working_steps(model)) == fused
