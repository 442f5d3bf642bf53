import numpy as np
import pytest

import tolva
from tests.cpu.layouts import check_layouts
from tests.support import check_node, parse_model, random, run_node

WINDOWS = [
    ((2, 70, 19, 41), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ((1, 5, 40, 67), {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}),
    ((1, 3, 12, 50), {"kernel_shape": [3, 2], "dilations": [2, 3], "pads": [1, 0, 2, 1]}),
    ((2, 24, 11, 9), {"kernel_shape": [9, 5], "pads": [4, 2, 4, 1]}),
    ((1, 20, 4, 9, 13), {"kernel_shape": [2, 3, 6], "strides": [1, 1, 2], "pads": [1, 1, 0, 0, 1, 3]}),
    ((3, 4, 100), {"kernel_shape": [5], "strides": [7], "auto_pad": "SAME_LOWER"}),
    ((2, 1, 90), {"kernel_shape": [4], "auto_pad": "SAME_UPPER"}),
    ((1, 6, 5, 6, 7), {"kernel_shape": [2, 3, 2], "strides": [1, 2, 2], "pads": [1, 1, 0, 0, 1, 1]}),
]
KINDS = [
    ("MaxPool", {}),
    ("AveragePool", {}),
    ("AveragePool", {"count_include_pad": 1}),
    ("LpPool", {"p": 3}),
]


@pytest.mark.parametrize(("shape", "window"), WINDOWS)
@pytest.mark.parametrize(("op", "attributes"), KINDS)
def test_windows_match_the_oracle(op, attributes, shape, window):
    check_layouts(op, [random(*shape)], **attributes, **window)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint8])
@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_gives_the_first_largest_element_and_its_index(dtype, order):
    x = np.random.default_rng(0).integers(-100, 100, (2, 3, 9, 8)).astype(dtype)
    check_layouts("MaxPool", [x], outputs=2, kernel_shape=[3, 2], pads=[1, 1, 1, 0], storage_order=order)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("channels", [3, 64, 85])
def test_max_pool_on_bytes(dtype, channels):
    x = np.random.default_rng(0).integers(-128, 128, (2, channels, 13, 11)).astype(dtype)
    check_layouts("MaxPool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 130, 7, 7), (1, 3, 120, 131), (2, 5, 9)])
def test_global_pools(op, shape):
    check_layouts(op, [random(*shape) + 1])


@pytest.mark.parametrize("opset", [18, 19])
def test_an_average_never_counts_what_ceil_mode_adds(opset):
    x = np.arange(1, 6, dtype=np.float32).reshape(1, 1, 5)
    window = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    check_node("AveragePool", [x], expected=[np.float32([[[1.5, 3.5, 5]]])], opset=opset, **window)


def test_no_window_starts_in_the_padding():
    x = np.arange(1, 6, dtype=np.float32).reshape(1, 1, 5)
    window = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    check_node("MaxPool", [x], expected=[np.float32([[[1, 3, 5]]])], opset=22, **window)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_max_pool_keeps_a_nan(dtype):
    x = -np.abs(random(1, 20, 4, 64, dtype=dtype))
    x[0, 3, 0, 0] = x[0, 19, 3, 63] = np.nan
    expected = x.reshape(1, 20, 2, 2, 32, 2).max(axis=(3, 5))
    check_layouts("MaxPool", [x], expected=[expected], kernel_shape=[2, 2], strides=[2, 2])


def test_an_empty_batch_stays_empty():
    assert run_node("MaxPool", [random(0, 3, 8, 8)], kernel_shape=[2, 2])[0].shape == (0, 3, 7, 7)


def test_a_declared_size_that_no_tensor_can_have_is_refused():
    text = 'y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[33], strides=[2]>(x)'
    with pytest.raises(tolva.LimitError, match="too large"):
        tolva.Model(parse_model(text, {"x": random(1, 1, 2)}, shapes={"x": ["n", 1, 2**63 - 1]}))


def test_a_window_larger_than_the_input_is_refused():
    with pytest.raises(tolva.ShapeError, match="has no output"):
        run_node("MaxPool", [random(1, 1, 2, 2)], kernel_shape=[5, 5])
