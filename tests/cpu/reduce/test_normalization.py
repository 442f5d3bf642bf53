import numpy as np
import pytest

import tolva
from tests.cpu.layouts import check_layouts
from tests.support import check_node, parse_model, random, run_node

FLOATS = [np.float32, np.float64]


def standardize(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("opset", "axis"), [(13, -1), (13, 1), (13, 2), (11, 1), (11, 2)])
def test_softmax_and_its_kin(op, opset, axis):
    check_layouts(op, [random(2, 37, 9, 50) * 20], opset=opset, axis=axis)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_softmax_in_float64(op):
    check_layouts(op, [random(2, 5, 7, dtype=np.float64)], axis=1, tolerance=1e-12, oracle="onnx")


def test_old_softmax_spans_all_trailing_axes():
    x = np.zeros((2, 3, 4), np.float32)
    check_node("Softmax", [x], expected=[x + np.float32(1 / 12)], opset=11)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("length", [1, 2, 3, 8, 16, 19, 32, 33])
def test_softmax_of_many_short_rows(op, length):
    check_layouts(op, [random(1003, length) * 20])


@pytest.mark.parametrize(("length", "repeats"), [(21, 1), (7, 11)])
def test_softmax_with_masks_and_nans(length, repeats):
    x = np.zeros((3 * repeats, length), np.float32)
    x[0::3, 1:] = x[1::3] = -np.inf
    x[2::3, -1] = np.nan
    expected = np.full_like(x, np.nan)
    expected[0::3] = np.eye(length)[0]
    check_node("Softmax", [x], expected=[expected])
    check_node("Softmax", [x.T], expected=[expected.T], axis=0)


@pytest.mark.parametrize("dtype", [np.float16, *FLOATS])
@pytest.mark.parametrize(("axis", "shape"), [(-1, (85,)), (1, (7, 85)), (1, (85,)), (-1, (3, 1, 1))])
def test_layer_norm_broadcasts_its_parameters(dtype, axis, shape):
    x, scale, bias = (
        random(3, 7, 85, dtype=dtype),
        random(*shape, dtype=dtype),
        random(*shape, dtype=dtype, seed=1),
    )
    axes = tuple(range(axis % 3, 3))
    wide = x.astype(np.float64)
    expected = [
        (standardize(x, axes) * scale + bias).astype(dtype),
        wide.mean(axes, keepdims=True).astype(np.float32),
        (1 / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)).astype(np.float32),
    ]
    tolerance = 1e-3 if dtype == np.float16 else 1e-5
    check_node(
        "LayerNormalization", [x, scale, bias], expected=expected, outputs=3, axis=axis, tolerance=tolerance
    )
    rms = (wide / np.sqrt((wide**2).mean(axes, keepdims=True) + 1e-5) * scale).astype(dtype)
    check_node("RMSNormalization", [x, scale], expected=[rms], axis=axis, opset=23, tolerance=tolerance)


def test_a_large_offset_loses_nothing():
    x = np.float32([[[40000, 40001, 40002, 40003]] * 2])
    expected = [standardize(x, -1).astype(np.float32)]
    check_node("LayerNormalization", [x, np.ones(4, np.float32)], expected=expected)
    check_layouts(
        "InstanceNormalization", [x, np.ones(2, np.float32), np.zeros(2, np.float32)], expected=expected
    )


@pytest.mark.parametrize("place", [0, 1, -1])
def test_an_outlier_costs_the_mean_no_digits_wherever_it_lies(place):
    x = np.zeros((1, 8, 1000), np.float32)
    x[..., place] = random(8) * 1000
    constants = {"scale": np.ones(8, np.float32), "bias": np.zeros(8, np.float32)}
    feed = {"pixels": x.transpose(0, 2, 1).copy()}
    text = "x = Transpose<perm=[0,2,1]>(pixels)  y = InstanceNormalization(x, scale, bias)"
    (y,) = tolva.Model(parse_model(text, feed, constants=constants)).run(feed)
    np.testing.assert_allclose(y, standardize(x, -1), rtol=5e-5)


def batch_norm_inputs(shape, parameters, dtype=np.float32):
    scale, bias, mean, variance = (random(*parameters, dtype=dtype, seed=seed) for seed in range(4))
    return [random(*shape, dtype=dtype), scale, bias, mean, np.abs(variance) + 0.1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2, 37, 30, 31), (50, 19), (2, 1, 9000)])
def test_batch_norm(dtype, shape):
    inputs = batch_norm_inputs(shape, shape[1:2], dtype)
    check_layouts("BatchNormalization", inputs, oracle="onnx")
    check_layouts("BatchNormalization", inputs, oracle="onnx", outputs=3, training_mode=1)


def test_old_batch_norm_with_parameters_for_each_element():
    check_layouts("BatchNormalization", batch_norm_inputs((2, 3, 4, 5), (3, 4, 5)), opset=7, spatial=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2, 36, 30, 31), (1, 6, 9000), (3, 12)])
def test_instance_and_group_norm(dtype, shape):
    x = random(*shape, dtype=dtype) + 5
    scale, bias = random(shape[1], dtype=dtype), random(shape[1], dtype=dtype, seed=1)

    def expected(groups, scale, bias):
        rows = standardize(x.reshape(len(x), groups, -1), -1).reshape(len(x), len(scale), -1)
        return [(rows * scale[:, None] + bias[:, None]).reshape(shape).astype(dtype)]

    check_layouts("InstanceNormalization", [x, scale, bias], expected=expected(shape[1], scale, bias))
    check_layouts("GroupNormalization", [x, scale, bias], expected=expected(3, scale, bias), num_groups=3)
    few = [scale[:3], bias[:3]]
    check_layouts("GroupNormalization", [x, *few], expected=expected(3, *few), num_groups=3, opset=18)


@pytest.mark.parametrize("axes", [None, [1], [2, 3]])
def test_mean_variance_norm(axes):
    x = random(2, 20, 9, 11) + 2
    expected = standardize(x, tuple(axes or (0, 2, 3)), 0).astype(np.float32)
    check_layouts("MeanVarianceNormalization", [x], expected=[expected], axes=axes)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("dtype", FLOATS)
def test_lp_norm_leaves_zeros_alone(p, dtype):
    x = random(2, 70, 70, dtype=dtype)
    x[0, :, 3] = 0
    check_layouts("LpNormalization", [x], axis=1, p=p)


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_local_response(beta):
    check_layouts("LRN", [random(2, 20, 9, 8) * 10], size=5, alpha=0.01, beta=beta, bias=2.0)


def test_parameters_of_the_wrong_size_are_refused():
    with pytest.raises(tolva.ShapeError, match="does not broadcast"):
        run_node("LayerNormalization", [random(2, 5), random(4)])
    with pytest.raises(tolva.ShapeError, match="must have size 3"):
        run_node("BatchNormalization", batch_norm_inputs((2, 3, 4), (4,)))
    with pytest.raises(tolva.ShapeError, match="cannot be split into 2 groups"):
        run_node("GroupNormalization", [random(1, 3, 4), random(3), random(3)], num_groups=2)
