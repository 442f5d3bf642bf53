"""An output of a convolution depends only on its own window, whatever the method."""

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import node_model, random

# Name: input, weights, attributes.
WINOGRAD = {
    "3x3": ((2, 35, 19, 22), (37, 35, 3, 3), {"pads": [1] * 4}),
    "small tiles": ((1, 67, 2, 101), (83, 67, 3, 3), {"pads": [1] * 4}),
    "compact": ((1, 450, 6, 6), (333, 450, 3, 3), {"pads": [1] * 4}),
    "5x5": ((1, 67, 10, 10), (83, 67, 5, 5), {"pads": [2] * 4}),
    "dilated": ((1, 48, 23, 30), (48, 48, 3, 3), {"pads": [2, 1, 2, 1], "dilations": [2, 3]}),
    "grouped": ((1, 74, 19, 22), (100, 37, 3, 3), {"pads": [1] * 4, "group": 2}),
    "causal": ((2, 96, 301), (96, 96, 3), {"pads": [2, 0]}),
    "five taps": ((1, 67, 161), (83, 67, 5), {"pads": [2, 2]}),
    "7x1": ((1, 67, 85, 2), (83, 67, 7, 1), {"pads": [3, 0, 3, 0]}),
    "volume": ((1, 32, 4, 12, 15), (48, 32, 3, 3, 3), {"pads": [1] * 6}),
}
OTHERS = {
    "strided": ((1, 20, 15, 15), (21, 20, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
    "planes": ((1, 3, 20, 21), (17, 3, 3, 3), {"pads": [1] * 4}),
    "folded": ((1, 24, 13, 14), (3, 24, 3, 3), {"pads": [1] * 4}),
    "pointwise": ((1, 13, 9, 11), (12, 13, 1, 1), {}),
    "clipped": ((1, 7, 13, 13), (19, 7, 3, 3), {"pads": [9] * 4, "dilations": [9, 9]}),
    "depthwise": ((1, 21, 13, 14), (21, 1, 3, 3), {"pads": [1] * 4, "group": 21}),
    "multiplier": ((1, 11, 13, 14), (22, 1, 3, 3), {"pads": [1] * 4, "group": 11}),
    "narrow groups": ((1, 22, 13, 14), (22, 2, 3, 3), {"pads": [1] * 4, "group": 11}),
    "odd groups": ((1, 15, 13, 14), (25, 3, 3, 3), {"pads": [1] * 4, "group": 5}),
}


def convolve(x, w, pads=None, dilations=None, strides=None, group=1):
    """In float64, one tap at a time."""
    rank = x.ndim - 2
    pads, dilations, strides = pads or [0] * 2 * rank, dilations or [1] * rank, strides or [1] * rank
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    x = x.reshape(len(x), group, -1, *x.shape[2:])
    w = w.astype(np.float64).reshape(group, -1, *w.shape[1:])
    y = 0
    for tap in np.ndindex(w.shape[3:]):
        axes = zip(tap, x.shape[3:], w.shape[3:], dilations, strides, strict=True)
        seen = x[(..., *(slice(t * d, size - (k - 1 - t) * d, s) for t, size, k, d, s in axes))]
        with np.errstate(invalid="ignore"):
            y = y + np.ascontiguousarray(w[(..., *tap)]) @ seen.reshape(*seen.shape[:3], -1)
    return y.reshape(len(x), -1, *seen.shape[3:])


def build(x, w, attributes, threads=1, **options):
    """A model of the convolution with a bias, and a check of each output against its own window."""
    bias = random(len(w)) * np.float32(1e-30)
    source, _ = node_model("Conv", [x, w, bias], constant=(1, 2), **attributes)
    model = tolva.Model(source, tolva.Context(threads=threads), **options)
    bias = bias.reshape(-1, *[1] * (x.ndim - 2))

    def check(x, w=w):
        actual, expected = model(x), convolve(x, w, **attributes) + bias
        magnitudes = convolve(abs(x), abs(w), **attributes)
        exact = ~np.isfinite(expected) | (magnitudes == 0)
        np.testing.assert_array_equal(actual[exact], expected[exact])
        assert (abs(actual[~exact] - expected[~exact]) / (magnitudes + abs(bias))[~exact]).max() < 4e-6
        return actual

    return model, check


def hard_inputs(x):
    rng = np.random.default_rng(0)
    spots = [tuple(rng.integers(x.shape)) for _ in range(3)]
    for values in ([np.nan, np.inf, -np.inf], [1e3, 1e9, -3e38]):
        spoilt = x.copy()
        for spot, value in zip(spots, values, strict=True):
            spoilt[spot] = value
        yield spoilt
    pixels = (len(x), 1, *x.shape[2:])
    yield x * (rng.random(pixels) < 0.1)
    yield x * (10 ** rng.uniform(-4, 4, pixels)).astype(np.float32)
    yield x * np.where(rng.random(pixels) < 0.1, 1e-25, 1e-32).astype(np.float32)


def takes_winograd(model):
    return any("winograd" in step.kernel for step in model.plan.steps)


@pytest.mark.parametrize("name", WINOGRAD | OTHERS)
def test_outliers_holes_and_nans_stay_under_their_windows(name):
    x_shape, w_shape, attributes = (WINOGRAD | OTHERS)[name]
    x, w = random(*x_shape), random(*w_shape) / 8
    model, check = build(x, w, attributes)
    threaded, _ = build(x, w, attributes, threads=3)
    assert takes_winograd(model) or name in OTHERS
    for hard in hard_inputs(x):
        assert check(hard).tobytes() == threaded(hard).tobytes()


def test_another_image_or_group_changes_no_bit():
    x, w = random(2, 74, 19, 22), random(100, 37, 3, 3)
    model, _ = build(x, w, {"group": 2})
    clean = model(x)
    x[1, :, 5] = x[0, 37:, 7] = np.nan
    assert takes_winograd(model)
    assert model(x)[0, :50].tobytes() == clean[0, :50].tobytes()


def test_a_channel_of_large_numbers_under_small_weights_hides_no_outlier():
    x, w = random(1, 48, 20, 20), random(48, 48, 3, 3)
    x[:, 0] *= 1e9
    w[:, 0] /= 1e9
    x[0, 1, 9, 9] = 1e7
    model, check = build(x, w, {})
    assert takes_winograd(model)
    check(x)


def test_guarded_tiles_get_their_residual_and_activation():
    x, w = random(1, 40, 18, 18), random(40, 40, 3, 3) / 16
    x[..., 3:11, 2:12] = 0
    data = tolva.ops.Data("x", x.shape)
    result = tolva.ops.Tanh(tolva.ops.Conv(data, w, pads=[1] * 4) + data)
    model = tolva.Model(tolva.Graph("block", [data], [result]))
    assert takes_winograd(model)
    np.testing.assert_allclose(model(x), np.tanh(convolve(x, w, pads=[1] * 4) + x), atol=2e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_without_winograd_narrow_weights_are_rounded_once_and_stay_narrow(dtype):
    x, w = random(1, 48, 28, 28), random(48, 48, 3, 3)
    x[..., 3:11, 2:12] = 0
    model, check = build(x, w, {}, weights=dtype, winograd=False)
    assert model.plan.weight_bytes < 0.51 * w.nbytes
    check(x, w.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype))


@pytest.mark.parametrize("scale", [1, 2e4, 1e-5])
def test_in_float16_the_future_does_not_reach_the_past(scale):
    x, w = random(1, 96, 300) / np.float32(50 * scale**0.5), random(96, 96, 3).clip(-3, 3) * np.float32(scale)
    model, _ = build(x, w, {"pads": [2, 0]}, precision="float16")
    assert takes_winograd(model) == (scale == 1)
    past = convolve(x.astype(np.float16), w.astype(np.float16), pads=[2, 0])[..., :201]
    for future in (6e4, np.nan):
        x[..., 201:] = future
        np.testing.assert_allclose(model(x)[..., :201], past, atol=3e-3 * abs(past).max())


def special_filters():
    w = random(48, 48, 3, 3)
    sobel = np.outer([1, 2, 1], [1, 0, -1])

    def changed(index, value):
        result = w.copy()
        result[index] = value
        return result

    future = np.s_[..., 2, :]
    return {
        "large integers": np.round(w * 1e5),
        "box blur": np.full_like(w, 1 / 9),
        "tenths": (np.sign(w) * np.where(abs(w) < 1, 0.2, 0.3)).astype(np.float32),
        "one counting channel": changed(17, 1),
        "one Sobel channel": changed(17, sobel / 8),
        "one identity channel": changed(17, w[17] * [[0, 0, 0], [0, 1, 0], [0, 0, 0]]),
        "causal": changed(future, 0),
        "nearly causal": changed(future, w[future] * 1e-6),
        "one causal input": changed(np.s_[:, 5, 2], 0),
        "blocks": changed(np.s_[:24, 24:], 0),
        "faint blocks": changed(np.s_[:24, 24:], w[:24, 24:] * 1e-6),
        "one channel with one input": changed(np.s_[17, 1:], w[17, 1:] * 1e-6),
        "nearly pruned": np.where(random(*w.shape, seed=1) < 0, w * np.float32(1e-8), w),
        "an infinity": changed((3, 4, 1, 1), np.inf),
        "huge": w * np.float32(1e30),
    }


@pytest.mark.parametrize("name", special_filters())
def test_exact_masked_and_extreme_filters_are_convolved_directly(name):
    x = random(1, 48, 20, 20)
    x[:, :24, :, 5:14] = 0
    model, check = build(x, special_filters()[name], {})
    assert not takes_winograd(model)
    check(x)


def test_dead_channels_do_not_cost_a_filter_its_speed():
    x, w = random(1, 48, 20, 20), random(48, 48, 3, 3)
    w[7] = w[:, 9] = 0
    x[0, 9, 4, 4], x[0, 9, 14, 14] = 3e38, np.nan
    model, check = build(x, w, {})
    assert takes_winograd(model)
    check(x)


@pytest.mark.parametrize("option", ["optimize", "winograd"])
def test_winograd_can_be_switched_off(option):
    assert not takes_winograd(build(random(1, 48, 20, 20), random(48, 48, 3, 3), {}, **{option: False})[0])


@pytest.mark.parametrize(("outputs", "taps", "stride"), [(1, 4, 2), (5, 3, 2), (40, 2, 3), (40, 3, 1)])
def test_a_nan_stays_under_its_taps_in_a_transposed_convolution(outputs, taps, stride):
    x, w = random(1, 20, 9, 9), random(20, outputs, taps, taps)
    x[0, 3, 4, 5] = np.nan
    y = tolva.Model(node_model("ConvTranspose", [x, w], constant=(1,), strides=[stride] * 2)[0])(x)
    expected = np.zeros(y.shape, bool)
    expected[..., 4 * stride : 4 * stride + taps, 5 * stride : 5 * stride + taps] = True
    np.testing.assert_array_equal(np.isnan(y), expected)
