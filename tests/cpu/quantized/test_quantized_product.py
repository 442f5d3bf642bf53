"""The integer products are exact. ONNX Runtime's are not on every CPU, so the oracle works in wider types."""

import numpy as np
import pytest

import tolva
from tests.cpu.layouts import check_layouts
from tests.support import check_node, node_model, run_node, run_oracle

SIGNS = [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8)]


def numbers(dtype, *shape):
    return np.asarray(np.random.default_rng([1, *shape]).integers(0, 256, shape)).astype(dtype)


def scales(*shape):
    return np.asarray(np.random.default_rng([2, *shape]).uniform(0.01, 0.02, shape), np.float32)


def requantize(sums, scale, zero_point):
    limits = np.iinfo(zero_point.dtype)
    steps = np.rint(sums.astype(np.float32) * scale) + zero_point
    return np.clip(steps, limits.min, limits.max).astype(zero_point.dtype)


@pytest.mark.parametrize(("a_type", "b_type"), SIGNS)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 64), (64, 64)),
        ((2, 101, 131), (131, 150)),
        ((900, 400), (400, 24)),
        ((3, 1, 7, 33), (2, 33, 17)),
        ((9, 40), (40, 101)),
        ((5,), (5, 3)),
        ((2, 4, 5), (5,)),
        ((4, 0), (0, 70)),
    ],
)
@pytest.mark.parametrize("constant", [(), (1, 3)])
def test_matrix_products(a_type, b_type, a_shape, b_shape, constant):
    a, b, a_zero = numbers(a_type, *a_shape), numbers(b_type, *b_shape), numbers(a_type)
    columns = b_shape[-1:] if len(b_shape) > 1 else ()
    for b_zero in numbers(b_type, *columns), np.zeros((), b_type):
        sums = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
        check_node("MatMulInteger", [a, b, a_zero, b_zero], expected=[sums], constant=constant)
    inputs = [a, scales(), a_zero, b, scales(*columns), b_zero, np.float32(0.3), a_zero]
    expected = requantize(sums, scales() * scales(*columns) / np.float32(0.3), a_zero)
    check_node("QLinearMatMul", inputs, expected=[expected], constant=constant)


@pytest.mark.parametrize("weight", [127, -128, 64, 65, -64, -65, 32, 33, -32, -33])
def test_the_largest_products_do_not_saturate(weight):
    a, b = np.full((7, 64), 255, np.uint8), np.full((64, 20), weight, np.int8)
    check_node("MatMulInteger", [a, b], expected=[np.full((7, 20), 255 * 64 * weight, np.int32)])


def test_zero_points_for_each_row_and_each_matrix():
    a, b = numbers(np.uint8, 2, 4, 200), numbers(np.int8, 2, 200, 3)
    a_zero, b_zero = numbers(np.uint8, 2, 4, 1), numbers(np.int8, 2, 1, 3)
    sums = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
    check_node("MatMulInteger", [a, b, a_zero, b_zero], expected=[sums])


CONVOLUTIONS = [
    ((2, 32, 15, 17), (70, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
    ((1, 3, 41, 40), (24, 3, 7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
    ((2, 64, 40, 30), (130, 64, 1, 1), {}),
    ((1, 64, 9, 9), (16, 64, 1, 1), {"strides": [2, 2]}),
    ((1, 12, 12, 12), (8, 12, 2, 3), {}),
    ((1, 96, 30, 30), (96, 1, 3, 3), {"group": 96, "pads": [1, 1, 1, 1]}),
    ((1, 144, 14, 15), (144, 1, 3, 3), {"group": 144, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
    ((2, 21, 11, 11), (21, 1, 5, 5), {"group": 21, "strides": [2, 1]}),
    ((1, 18, 10, 10), (12, 6, 3, 3), {"group": 3, "dilations": [2, 2], "pads": [0, 3, 4, 1]}),
    ((2, 10, 2000), (5, 10, 4), {"strides": [2], "auto_pad": "SAME_LOWER"}),
    ((1, 4, 5, 6, 7), (8, 2, 3, 1, 2), {"group": 2, "pads": [1, 0, 1, 1, 2, 0]}),
]


@pytest.mark.parametrize(("x_type", "w_type"), SIGNS)
@pytest.mark.parametrize(("x_shape", "w_shape", "options"), CONVOLUTIONS)
def test_convolutions(x_type, w_type, x_shape, w_shape, options):
    x, w, x_zero = numbers(x_type, *x_shape), numbers(w_type, *w_shape), numbers(x_type)
    w_zero = numbers(w_type, len(w)) if w_type == np.uint8 else np.zeros(len(w), w_type)
    by_channel = (-1, *[1] * (x.ndim - 2))
    centered = [x.astype(np.float64) - x_zero, w.astype(np.float64) - w_zero.reshape(-1, 1, *by_channel[1:])]
    explicit = {"strides": [2], "pads": [1, 1]} if "auto_pad" in options else options
    sums = run_oracle(*node_model("Conv", centered, **explicit), "onnx")[0].astype(np.int32)
    check_layouts("ConvInteger", [x, w, x_zero, w_zero], expected=[sums], **options)

    bias = numbers(np.int8, len(w)).astype(np.int32) * 50
    inputs = [x, scales(), x_zero, w, scales(len(w)), w_zero, np.float32(0.4), x_zero, bias]
    scale = (scales() * scales(len(w)) / np.float32(0.4)).reshape(by_channel)
    expected = requantize(sums + bias.reshape(by_channel), scale, x_zero)
    check_layouts("QLinearConv", inputs, expected=[expected], constant=range(1, 9), **options)


def test_zero_points_of_the_wrong_length_are_refused():
    with pytest.raises(tolva.ShapeError, match="b_zero_point"):
        run_node(
            "MatMulInteger", [numbers(np.uint8, 2, 3), numbers(np.int8, 3, 4), None, numbers(np.int8, 3)]
        )
    with pytest.raises(tolva.ShapeError, match="one element"):
        run_node("ConvInteger", [numbers(np.uint8, 1, 2, 3), numbers(np.int8, 2, 2, 1), numbers(np.uint8, 2)])
