import numpy as np
import pytest

import tolva
from tests.cpu.layouts import check_layouts
from tests.support import check_node, node_model, random, run_node

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("target", [[np.float32([1, 1, 2, 0.71])], [None, np.int64([2, 19, 1, 37])]])
def test_modes_and_coordinates(mode, coordinates, target):
    inputs = [random(2, 19, 9, 16), None, *target]
    check_layouts("Resize", inputs, oracle="onnx", mode=mode, coordinate_transformation_mode=coordinates)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_rounding(rounding):
    inputs = [random(1, 3, 8, 6), None, np.float32([1, 2, 0.5, 4])]
    check_layouts("Resize", inputs, nearest_mode=rounding, coordinate_transformation_mode="asymmetric")


def test_exact_ties_round_as_asked():
    x = np.arange(20, dtype=np.float32)
    expected = [np.float32([1, 5, 8, 11, 15, 18])]
    check_node("Resize", [x, None, None, np.int64([6])], expected=expected, nearest_mode="round_prefer_ceil")


def test_a_scale_means_what_was_written():
    x = np.arange(10, dtype=np.float32)
    check_node("Resize", [x, None, np.float32([0.7])])
    check_node(
        "Resize",
        [x, None, np.float32([0.6])],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("options", [{"antialias": 1}, {"exclude_outside": 1, "cubic_coeff_a": -0.5}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_filters(mode, options, dtype):
    inputs = [random(1, 5, 4, 31, 20, dtype=dtype), None, None, np.int64([1, 5, 7, 9, 13])]
    check_layouts("Resize", inputs, oracle="onnx", mode=mode, **options)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(policy):
    inputs = [random(1, 2, 10, 15), None, None, np.int64([9, 22])]
    check_layouts(
        "Resize", inputs, oracle="onnx", mode="linear", axes=[-1, 2], keep_aspect_ratio_policy=policy
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_cropping_extrapolates(mode):
    inputs = [random(1, 3, 8, 9), np.float32([0, 0, -0.2, 0.3, 1, 1, 0.7, 1.4]), None, np.int64([1, 3, 7, 6])]
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    check_layouts("Resize", inputs, oracle="onnx", mode=mode, **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_operators(mode):
    x = random(1, 3, 6, 8)
    check_layouts("Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    check_layouts("Upsample", [x, np.float32([1, 1, 3, 2])], opset=9, mode=mode)
    check_layouts("Resize", [x, np.float32([1, 1, 0.6, 2.5])], opset=10, mode=mode)
    check_layouts("Resize", [x, np.float32([]), np.float32([]), np.int64([1, 3, 12, 5])], opset=11, mode=mode)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_integers_round_and_saturate(dtype):
    x = np.array([0, 255, 255, 0, 100, 3], dtype)
    check_node("Resize", [x, None, np.float32([4])], oracle="onnx", mode="cubic")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
def test_lines_that_are_blended_in_pieces(dtype):
    x = np.random.default_rng(0).integers(0, 15, (4, 200_003)).astype(dtype) * 16
    wide, rows = x.astype(np.float32), np.int64([2, x.shape[1]])
    halved = (wide[::2] + wide[1::2]) / 2
    check_node("Resize", [x, None, None, rows], expected=[halved.astype(dtype)], mode="linear")
    check_node("Resize", [x, None, None, rows], expected=[x[::2]], mode="nearest")
    quartered = (halved[:, 0:-1:2] + halved[:, 1::2]) / 2
    inputs = [x[:, :-1], None, np.float32([0.5, 0.5])]
    check_node("Resize", inputs, expected=[quartered.astype(dtype)], mode="linear")


def test_nearest_moves_any_dtype():
    for x in np.array(["a", "bc"], object), np.array([True, False]), np.complex128([1j, 2]):
        check_node("Resize", [x, None, np.float32([2])], expected=[x.repeat(2)])


def test_whole_scales_keep_symbolic_sizes():
    model, _ = node_model("Resize", [random(3, 4), None, np.float32([1, 2])], constant=[2], symbolic=True)
    assert tolva.Model(model).outputs[0].shape == ("x0_0", "2*x0_1")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([np.float32([1, 0])], "above 0"),
        ([np.float32([2])], "needs 2"),
        ([np.float32([1, 1]), np.int64([2, 2])], "both"),
        ([None, np.int64([2, -2])], "negative"),
        ([np.float32([1, 1e30])], "would have"),
        ([], "neither"),
    ],
)
def test_bad_targets_are_refused(target, message):
    with pytest.raises(tolva.Error, match=message):
        run_node("Resize", [random(2, 2), None, *target])
