"""TopK, Unique, NonZero, Compress and NonMaxSuppression."""

import numpy as np
import pytest

import tolva
from tests.support import check_node, random, run_node


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint64])
@pytest.mark.parametrize("k", [0, 1, 7, 300, 1000])
def test_top_k_breaks_ties_by_position(dtype, k):
    x = (random(3, 1000) * 30).astype(np.int64).astype(dtype)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    for largest in (0, 1):
        indices = np.argsort(-ranks if largest else ranks, axis=1, kind="stable")[:, :k]
        expected = [np.take_along_axis(x, indices, 1), indices]
        check_node("TopK", [x, [k]], outputs=2, largest=largest, expected=expected)


def test_top_k_along_an_outer_axis():
    check_node("TopK", [random(4, 200, 5), [9]], outputs=2, axis=1)


def test_top_k_ranks_nan_highest_and_zeros_alike():
    x = np.zeros(200, np.float32)
    x[[0, 150, 170]] = -0.0, np.inf, -np.nan
    assert run_node("TopK", [x, [4]], outputs=2)[1].tolist() == [170, 150, 0, 1]


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique(axis, is_sorted):
    x = np.random.default_rng(0).integers(-1, 1, (300, 2, 2)).astype(np.float32)
    check_node("Unique", [x], outputs=4, axis=axis, sorted=is_sorted, oracle="onnx")


def test_unique_strings():
    check_node("Unique", [np.array(["b", "", "é", "b", "ab", "a", ""], object)], outputs=4)


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.int32, np.complex64])
@pytest.mark.parametrize("shape", [(7, 30, 11), (50, 1, 1), (2, 0)])
def test_non_zero(dtype, shape):
    x = random(*shape).round().astype(dtype)
    x = x * 1j if dtype is np.complex64 else x
    check_node("NonZero", [x], expected=[np.array(np.nonzero(x))])


@pytest.mark.parametrize("axis", [None, 1, -1])
def test_compress_takes_a_short_condition(axis):
    x, condition = random(3, 40, 50), random(33) > 0
    check_node("Compress", [x, condition], axis=axis, expected=[np.compress(condition, x, axis)])


@pytest.mark.parametrize("centered", [0, 1])
def test_suppression_of_many_boxes(centered):
    boxes, scores = np.abs(random(2, 600, 4)) * 10, random(2, 3, 600).round(1)
    limits = [[40], np.float32([0.3]), np.float32([0.2])]
    check_node("NonMaxSuppression", [boxes, scores, *limits], center_point_box=centered)


def test_requests_past_the_end_are_refused():
    with pytest.raises(tolva.ShapeError, match="cannot take 4"):
        run_node("TopK", [random(3), [4]], outputs=2)
    with pytest.raises(tolva.RunError, match="true at 2"):
        run_node("Compress", [random(2), [True, False, True]])
