import numpy as np
import pytest

import tolva
from tests.cpu.layouts import check_layouts
from tests.support import check_node, random, run_node


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("channels", [3, 19])
def test_grid_sample(mode, padding, corners, channels):
    inputs = [random(2, channels, 7, 9), random(2, 11, 13, 2)]
    check_layouts(
        "GridSample", inputs, mode=mode, padding_mode=padding, align_corners=corners, tolerance=3e-5
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_grid_sample_in_a_volume(dtype):
    inputs = [random(1, 2, 4, 5, 6, dtype=dtype), random(1, 3, 2, 4, 3, dtype=dtype) / 2]
    check_layouts("GridSample", inputs, oracle="onnx")


def test_a_grid_far_outside_reads_the_padding():
    grid = np.float32([np.inf, -1e30, np.nan]).reshape(1, 3, 1)
    x = np.float32([[[1, 2, 3]]])
    check_node("GridSample", [x, grid], expected=[np.zeros_like(x)])
    check_node("GridSample", [x, grid], expected=[np.float32([[[3, 1, 1]]])], padding_mode="border")


def test_a_grid_far_outside_an_image_reads_zeros():
    grid = np.float32([[np.inf, 0], [0, -1e30], [np.nan, 0], [-1.7, 0]]).reshape(1, 1, 4, 2)
    image = np.full((1, 2, 2, 2), np.nan, np.float32)
    check_node("GridSample", [image, grid], expected=[np.zeros((1, 2, 1, 4), np.float32)])


@pytest.mark.parametrize("size", [(2, 3, 5, 6), (2, 1, 3, 4, 5)])
@pytest.mark.parametrize("corners", [0, 1])
def test_affine_grid(size, corners):
    check_node("AffineGrid", [random(2, len(size) - 2, len(size) - 1), np.int64(size)], align_corners=corners)


REGIONS = np.float32(
    [[0, 0, 27, 19], [3.3, 4.1, 9.7, 8.2], [-9, -7, 5, 40], [5, 5, 5.2, 5.1], [70, 70, 80, 80]]
)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(mode, samples, opset):
    inputs = [random(2, 21, 10, 14), REGIONS, np.int64([0, 1, 1, 0, 1])]
    size = {"output_height": 3, "output_width": 4}
    check_layouts(
        "RoiAlign", inputs, opset=opset, mode=mode, sampling_ratio=samples, spatial_scale=0.5, **size
    )


def test_max_roi_pool():
    regions = np.hstack([np.float32([[0], [1], [1], [0], [1]]), REGIONS])
    check_layouts("MaxRoiPool", [random(2, 5, 10, 14), regions], pooled_shape=[3, 4], spatial_scale=0.5)


def test_regions_that_cannot_be_read_are_refused():
    with pytest.raises(tolva.RunError, match="is in sample 2"):
        run_node("RoiAlign", [random(2, 1, 4, 4), REGIONS[:1], np.int64([2])])
    with pytest.raises(tolva.RunError, match="samples across"):
        run_node("RoiAlign", [random(2, 1, 4, 4), np.float32([[0, 0, 1e30, 1]]), np.int64([0])])


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3)])
def test_deform_conv(groups, offset_groups):
    offsets, mask = random(2, offset_groups * 12, 5, 8) * 2, random(2, offset_groups * 6, 5, 8)
    inputs = [random(2, 12, 9, 10), random(10, 12 // groups, 3, 2), offsets, random(10), mask]
    window = {"strides": [2, 1], "pads": [1, 0, 1, 0], "dilations": [1, 2]}
    check_layouts("DeformConv", inputs, group=groups, offset_group=offset_groups, **window)


def test_unpooling_puts_the_maxima_back():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled, indices = run_node("MaxPool", [random(2, 3, 6, 8)], outputs=2, **window)
    check_layouts("MaxUnpool", [pooled, indices], **window)
    with pytest.raises(tolva.RunError, match="outside the output"):
        run_node("MaxUnpool", [pooled, indices, np.int64([1, 3, 6, 8])], **window)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_col2im_adds_overlapping_windows(dtype):
    inputs = [(random(2, 18, 20) * 9).astype(dtype), np.int64([8, 7]), np.int64([3, 2])]
    window = {"strides": [2, 1], "pads": [1, 0, 0, 0], "dilations": [1, 2]}
    check_node("Col2Im", inputs, oracle="onnx", **window)
    with pytest.raises(tolva.ShapeError, match="must have size 36"):
        run_node("Col2Im", inputs)
