import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import assert_close, check_model, check_node, node_model, parse_model, random, run_oracle

# Name: input, weights, attributes.
CONVOLUTIONS = {
    "stem": ((1, 3, 64, 80), (32, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "patches": ((2, 3, 64, 64), (96, 3, 16, 16), {"strides": [16, 16]}),
    "3x3": ((1, 64, 28, 28), (64, 64, 3, 3), {"pads": [1] * 4}),
    "3x3 odd": ((2, 37, 13, 19), (51, 37, 3, 3), {"pads": [1, 0, 2, 1]}),
    "3x3 strided": ((1, 32, 29, 29), (48, 32, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
    "1x1": ((2, 96, 14, 14), (24, 96, 1, 1), {}),
    "1x1 strided": ((1, 64, 15, 15), (128, 64, 1, 1), {"strides": [2, 2]}),
    "1x1 padded": ((1, 16, 5, 5), (8, 16, 1, 1), {"pads": [2, 1, 0, 3]}),
    "one pixel": ((1, 240, 1, 1), (60, 240, 1, 1), {}),
    "1x7": ((1, 48, 17, 17), (48, 48, 1, 7), {"pads": [0, 3, 0, 3]}),
    "7x1": ((1, 48, 17, 17), (48, 48, 7, 1), {"pads": [3, 0, 3, 0]}),
    "dilated": ((1, 24, 33, 33), (16, 24, 3, 3), {"pads": [18] * 4, "dilations": [18, 18]}),
    "dilated, mostly padding": ((1, 20, 21, 21), (70, 20, 3, 3), {"pads": [12] * 4, "dilations": [12, 12]}),
    "dilated Winograd": ((1, 48, 31, 33), (48, 48, 3, 3), {"pads": [2] * 4, "dilations": [2, 2]}),
    "grouped": ((1, 128, 14, 14), (128, 4, 3, 3), {"pads": [1] * 4, "group": 32}),
    "depthwise": ((2, 72, 28, 28), (72, 1, 3, 3), {"pads": [1] * 4, "group": 72}),
    "depthwise 5x5": (
        (1, 120, 15, 15),
        (120, 1, 5, 5),
        {"auto_pad": "SAME_UPPER", "strides": [2, 2], "group": 120},
    ),
    "depth multiplier": ((1, 12, 9, 9), (36, 1, 3, 3), {"group": 12}),
    "audio": ((1, 1, 4000), (66, 1, 256), {"strides": [128]}),
    "1-D": ((2, 80, 300), (96, 80, 3), {"pads": [1, 1]}),
    "1-D depthwise": ((1, 40, 300), (40, 1, 31), {"pads": [15, 15], "group": 40}),
    "3-D depthwise": ((2, 20, 4, 5, 11), (20, 1, 3, 3, 3), {"pads": [1] * 6, "group": 20}),
    "3-D": ((1, 12, 6, 9, 10), (20, 12, 3, 3, 3), {"pads": [1] * 6, "strides": [1, 2, 1]}),
    "4-D": ((1, 2, 3, 4, 4, 5), (3, 2, 2, 3, 2, 2), {"pads": [1, 0] * 4}),
}

TRANSPOSED = {
    "2x2": ((1, 24, 20, 20), (24, 24, 2, 2), {"strides": [2, 2]}),
    "to one channel": ((2, 24, 20, 20), (24, 1, 2, 2), {"strides": [2, 2]}),
    "4x4": ((1, 64, 9, 9), (64, 40, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
    "3x3": ((1, 16, 9, 8), (16, 8, 3, 3), {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}),
    "gaps": ((1, 3, 4, 4), (3, 5, 2, 1), {"strides": [3, 2], "dilations": [2, 1]}),
    "depthwise": ((1, 20, 7, 7), (20, 1, 4, 4), {"strides": [2, 2], "pads": [1] * 4, "group": 20}),
    "grouped": ((1, 12, 7, 7), (12, 5, 3, 3), {"strides": [1, 2], "group": 3}),
    "overlap-add": ((1, 34, 50), (34, 1, 64), {"strides": [16], "pads": [24, 24]}),
    "3-D": ((1, 10, 3, 4, 5), (10, 6, 2, 3, 2), {"strides": [2, 2, 2]}),
}

EVERY_CASE = [pytest.param("Conv", case, id=name) for name, case in CONVOLUTIONS.items()]
EVERY_CASE += [
    pytest.param("ConvTranspose", case, id=f"transposed {name}") for name, case in TRANSPOSED.items()
]


def operands(op, x, w, attributes):
    channels = w[0] if op == "Conv" else w[1] * attributes.get("group", 1)
    return [random(*x), random(*w), random(channels)]


@pytest.mark.parametrize("constant", [(), (1, 2)], ids=["fed", "constant"])
@pytest.mark.parametrize(("op", "case"), EVERY_CASE)
def test_matches_onnx_runtime(op, case, constant):
    check_node(op, operands(op, *case), constant=constant, **case[2])


@pytest.mark.parametrize(
    ("op", "case"), [("Conv", CONVOLUTIONS["depth multiplier"]), ("ConvTranspose", TRANSPOSED["grouped"])]
)
def test_doubles_convolve_too(op, case):
    inputs = operands(op, *case)
    (expected,) = run_oracle(*node_model(op, inputs, **case[2]))
    check_node(op, [a.astype(np.float64) for a in inputs], expected=[expected.astype(np.float64)], **case[2])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 3e-3), (ml_dtypes.bfloat16, 5e-3)])
@pytest.mark.parametrize(("op", "case"), EVERY_CASE)
def test_sixteen_bits_are_summed_in_float32(op, case, dtype, tolerance):
    inputs = [array.astype(dtype) for array in operands(op, *case)]
    (expected,) = run_oracle(*node_model(op, [array.astype(np.float32) for array in inputs], **case[2]))
    model, feed = node_model(op, inputs, constant=(1, 2), opset=22, **case[2])
    check_model(model, feed, expected=[expected.astype(dtype)], tolerance=tolerance)


@pytest.mark.parametrize("storage", ["float16", "bfloat16", "int8"])
def test_narrow_weights_halve_the_memory(storage):
    weights = random(256, 256, 1, 1)
    model, feed = node_model("Conv", [random(1, 256, 5, 5), weights], constant=(1,))
    narrow = tolva.Model(model, weights=storage)
    if storage == "int8":
        rounded = tolva.Model(model, weights=storage).run({}, [model.graph.initializer[0].name])[0]
        assert 0 < np.abs(rounded - weights).max() < np.abs(weights).max() / 200
        model, _ = node_model("Conv", [*feed.values(), rounded], constant=(1,))
    assert_close(narrow.run(feed)[0], run_oracle(model, feed)[0], 3e-3)
    assert narrow.plan.weight_bytes == weights.nbytes // 2


def test_same_padding_counts_the_dilation():
    x, w = random(1, 2, 22), random(3, 2, 3)
    expected = run_oracle(*node_model("Conv", [x, w], dilations=[2], pads=[2, 2]))
    check_node("Conv", [x, w], expected=expected, dilations=[2], auto_pad="SAME_UPPER")


@pytest.mark.parametrize("constant", [(), (1, 2)], ids=["fed", "constant"])
def test_no_input_channels_leave_the_bias(constant):
    bias = random(4)
    expected = np.broadcast_to(bias[:, None, None], (1, 4, 5, 5))
    inputs = [random(1, 0, 5, 5), random(4, 0, 3, 3), bias]
    check_node("Conv", inputs, expected=[expected], constant=constant, pads=[1] * 4)


def test_an_empty_batch_stays_empty():
    check_node("Conv", [random(0, 3, 5, 5), random(4, 3, 3, 3)], expected=[random(0, 4, 3, 3)], constant=(1,))


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("order", ["0,3,1,2", "0,3,2,1", "1,3,0,2"])
def test_the_input_may_be_a_transposed_view(order, channels):
    feed = {"x": random(4, 6, 7, channels)}
    text = f"t = Transpose<perm=[{order}]>(x)  y = Conv<pads=[1,1,1,1]>(t, w)"
    check_model(parse_model(text, feed, constants={"w": random(9, channels, 3, 3)}), feed)


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
@pytest.mark.parametrize(
    ("op", "weights"),
    [
        ("Conv", (48, 48, 1, 1)),
        ("Conv<pads=[1,1,1,1]>", (48, 48, 3, 3)),
        ("Conv<pads=[1,1,1,1], group=2>", (48, 24, 3, 3)),
        ("Conv<pads=[1,1,1,1], group=48>", (48, 1, 3, 3)),
        ("ConvTranspose<pads=[1,1,1,1]>", (48, 48, 3, 3)),
    ],
)
def test_residual_and_activation_follow_every_method(op, weights, activation):
    feed = {"x": random(1, 48, 18, 18)}
    text = f"c = {op}(x, w, b)  s = Add(c, x)  y = {activation}(s)"
    check_model(parse_model(text, feed, constants={"w": random(*weights), "b": random(48)}), feed)


def test_winograd_on_a_small_image_transforms_weights_into_no_more_than_the_source():
    weights = random(333, 450, 3, 3)
    model = check_model(*node_model("Conv", [random(1, 450, 6, 6), weights], constant=(1,), pads=[1] * 4))
    assert "winograd" in model.plan.steps[0].kernel
    assert model.plan.weight_bytes < 2.1 * weights.nbytes  # The other half is for guarded tiles.


@pytest.mark.parametrize("groups", [2, 3, 9])
def test_winograd_takes_wide_groups(groups):
    inputs = [random(2, 37 * groups, 19, 22), random(50 * groups, 37, 3, 3), random(50 * groups)]
    model = check_model(*node_model("Conv", inputs, constant=(1, 2), pads=[1] * 4, group=groups))
    assert "winograd" in model.plan.steps[0].kernel


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(1, 3, 8, 8), (4, 5, 3, 3)], {}, "has 3 channels"),
        ([(1, 4, 8, 8), (5, 2, 3, 3)], {"group": 2}, "among 2 groups"),
        ([(1, 4, 8, 8), (4, 4, 3, 3)], {"group": 0}, "group is 0"),
        ([(1, 3, 8, 8), (4, 3, 3, 3), (5,)], {}, "5"),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_sizes_that_do_not_fit_are_refused(shapes, attributes, message, symbolic):
    model, feed = node_model("Conv", [random(*shape) for shape in shapes], symbolic=symbolic, **attributes)
    with pytest.raises(tolva.Error, match=message):
        tolva.Model(model).run(feed)
