import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.cpu.layouts import check_layouts
from tests.support import check_node, random, run_node

INTEGERS = [np.uint8, np.int8, np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2]
FLOATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn]
GRANULARITIES = [
    ((), {}),
    ((5,), {"axis": 1}),
    ((37,), {"axis": -1}),
    ((3, 3, 37), {"axis": 1, "block_size": 2}),
    ((3, 5, 3), {"axis": 2, "block_size": 16}),
]


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
@pytest.mark.parametrize(("shape", "options"), GRANULARITIES)
def test_there_and_back(dtype, shape, options):
    x = random(3, 5, 37) * 20
    scale = np.abs(random(*shape)) + np.float32(0.01)
    zero_point = np.asarray((random(*shape, seed=1) > 0) & (dtype in INTEGERS)).astype(np.int8).astype(dtype)
    options = {"opset": 25, **options}
    check_layouts("QuantizeLinear", [x, scale, zero_point], oracle="onnx", tolerance=0, **options)
    (stored,) = run_node("QuantizeLinear", [x, scale, zero_point], **options)
    check_layouts("DequantizeLinear", [stored, scale, zero_point], oracle="onnx", tolerance=0, **options)


def test_ties_round_to_even_before_the_zero_point_is_added():
    x = np.tile(np.float32([0.5, 1.5, -0.5, 2.5, 1e30, -np.inf, np.nan]), 5)
    expected = np.tile(np.uint8([3, 5, 3, 5, 255, 0, 0]), 5)
    check_node("QuantizeLinear", [x, np.float32(1), np.uint8(3)], expected=[expected])


@pytest.mark.parametrize("x", [random(3, 200, 130), -np.abs(random(77)), np.zeros((2, 40), np.float32)])
def test_dynamic_quantisation(x):
    check_layouts("DynamicQuantizeLinear", [x], outputs=3, tolerance=0)


def test_parameters_of_the_wrong_shape_are_refused():
    with pytest.raises(tolva.ShapeError, match="must have size 3"):
        run_node("QuantizeLinear", [random(2, 3), random(2)])
    with pytest.raises(tolva.ShapeError, match="must have size 3"):
        run_node("DequantizeLinear", [np.zeros((2, 9), np.int8), random(2, 2)], block_size=4)


BLOCKS = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}
LARGE_BLOCKS = {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292, "iq4_xs": 136}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random scales overflow in the oracle too.
@pytest.mark.parametrize(("name", "size"), (BLOCKS | LARGE_BLOCKS).items())
def test_packed_blocks(name, size):
    x = np.random.default_rng(0).integers(0, 256, 6 * size, np.uint8)
    options = {"format": f"gguf:{name}", "shape": [3, 64 if name in BLOCKS else 512], "opset": 29}
    check_node("DequantizePacked", [x], oracle="onnx", tolerance=0, **options)
    with pytest.raises(tolva.ShapeError, match="must have size"):
        run_node("DequantizePacked", [x[1:]], **options)
