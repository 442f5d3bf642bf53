"""Convolutions in int8, alone and in chains."""

import math
import pickle

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import tolva
from tests.cpu.conv.test_conv_chain import Network
from tests.passes.precision.networks import distance, integer_nodes, reason_of
from tests.support import node_model, parse_model, random, run_oracle

EVERY_FILTER = {"type:Conv": "int8", "type:ConvTranspose": "int8"}

# The image, the weights and the attributes.
CONVOLUTIONS = {
    "pointwise": ((2, 64, 9, 7), (70, 64, 1, 1), {}),
    "strided pointwise": ((1, 130, 9, 8), (33, 130, 1, 1), {"strides": [2, 3]}),
    "padded pointwise": ((1, 40, 5, 6), (20, 40, 1, 1), {"strides": [2, 2], "pads": [3, 1, 0, 4]}),
    "one output": ((1, 37, 6, 11), (1, 37, 3, 3), {}),
    "padded": ((2, 21, 13, 10), (67, 21, 3, 3), {"pads": [1, 1, 1, 1]}),
    "several blocks": ((1, 300, 6, 7), (24, 300, 3, 3), {"pads": [1, 0, 2, 1]}),
    "several boxes": ((1, 16, 70, 75), (16, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
    "mostly padding": ((2, 96, 4, 3), (80, 96, 5, 3), {"pads": [2, 1, 2, 1]}),
    "only padding": ((1, 32, 2, 2), (16, 32, 3, 3), {"pads": [5, 5, 5, 5]}),
    "strided": ((1, 72, 15, 14), (40, 72, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    "dilated": ((1, 33, 12, 13), (19, 33, 3, 2), {"dilations": [5, 3], "pads": [5, 0, 5, 3]}),
    "sparse": ((1, 24, 17, 19), (16, 24, 2, 2), {"strides": [5, 4]}),
    "groups": ((2, 3 * 20, 8, 9), (3 * 11, 20, 3, 3), {"group": 3, "pads": [1, 1, 1, 1]}),
    "narrow groups": ((1, 4 * 5, 8, 9), (4 * 6, 5, 3, 3), {"group": 4, "pads": [1, 1, 1, 1]}),
    "stem": ((2, 3, 37, 45), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "dilated stem": ((1, 2, 11, 12), (17, 2, 3, 4), {"dilations": [2, 2], "pads": [0, 1, 2, 3]}),
    "patches": ((1, 3, 32, 48), (48, 3, 16, 16), {"strides": [16, 16]}),
    "few channels, one tap": ((1, 5, 6, 7), (9, 5, 1, 1), {}),
    "audio": ((2, 80, 50), (48, 80, 3), {"pads": [1, 1]}),
    "waveform": ((2, 1, 900), (34, 1, 300), {"strides": [64], "pads": [100, 0]}),
    "video": ((1, 18, 4, 6, 5), (20, 18, 3, 3, 2), {"strides": [1, 2, 1], "pads": [1] * 6}),
    "video stem": ((1, 3, 5, 9, 9), (20, 3, 2, 3, 3), {"strides": [2, 1, 2], "pads": [1] * 6}),
}
TRANSPOSED = {
    "doubling": ((2, 40, 5, 6), (40, 24, 2, 2), {"strides": [2, 2]}),
    "overlapping": ((1, 70, 5, 4), (70, 35, 4, 3), {"strides": [2, 2], "pads": [1, 1, 1, 0]}),
    "one output": ((1, 24, 7, 6), (24, 1, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    "with gaps": ((1, 300, 9), (300, 20, 2), {"strides": [3]}),
}
CASES = [
    *(pytest.param("Conv", *case, id=name) for name, case in CONVOLUTIONS.items()),
    *(pytest.param("ConvTranspose", *case, id=f"transposed, {name}") for name, case in TRANSPOSED.items()),
]


def convolution(op, x, w, attributes):
    """A model with a bias, and its feed."""
    bias = random(w.shape[0 if op == "Conv" else 1])
    return node_model(op, [x, w, bias], constant=(1, 2), **attributes)


def in_float64(source, feed):
    """tolva's float64 convolution is a plain loop, which shares nothing with these kernels."""
    wide = type(source)()
    wide.CopyFrom(source)
    wide.graph.input[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    for weights in wide.graph.initializer:
        weights.CopyFrom(numpy_helper.from_array(np.float64(numpy_helper.to_array(weights)), weights.name))
    return tolva.Model(wide)(*(np.float64(x) for x in feed.values()))


def run_in_int8(source, feed, threads=3):
    model = tolva.Model(source, tolva.Context(threads=threads), precision=EVERY_FILTER)
    result = model(**feed)
    (step,) = [step for step in model.plan if "Conv" in step.type]
    assert step.dtype == "int8"
    assert "int8" in step.kernel
    return result


def exact_operands(op, x_shape, w_shape):
    """Each block of these has its own range, and holds nothing but the ends of that and zero."""
    choose = np.random.default_rng(0).choice
    by_pixels = op != "Conv" or w_shape[1] > 8
    pixels = (x_shape[0], 1, *(size if by_pixels else 1 for size in x_shape[2:]))
    x = choose([-1, 0, 1], x_shape) * choose([0.3, 1, 2], pixels)
    lines = [size if by_pixels or axis == 0 else 1 for axis, size in enumerate(w_shape)]
    lines[1 if op == "Conv" else 0] = 1
    return np.float32(x), np.float32(choose([0, 255], w_shape) * choose([-1 / 512, 1 / 256, 1 / 1024], lines))


@pytest.mark.parametrize(("op", "x_shape", "w_shape", "attributes"), CASES)
def test_numbers_that_bytes_can_hold_give_the_exact_sums(op, x_shape, w_shape, attributes):
    source, feed = convolution(op, *exact_operands(op, x_shape, w_shape), attributes)
    expected = in_float64(source, feed)
    assert np.abs(run_in_int8(source, feed) - expected).max() < 2e-4 * np.abs(expected).max()


@pytest.mark.parametrize(("op", "x_shape", "w_shape", "attributes"), CASES)
def test_other_numbers_are_near_and_depend_on_no_other_image_or_thread(op, x_shape, w_shape, attributes):
    x = random(3, *x_shape[1:])
    x[0] *= 1000
    source, feed = convolution(op, x, random(*w_shape), attributes)
    result = run_in_int8(source, feed)
    assert 1e-3 < distance(result[1], in_float64(source, feed)[1]) < 0.012
    assert run_in_int8(source, feed, threads=1).tobytes() == result.tobytes()
    alone = run_in_int8(*convolution(op, x[1:2], random(*w_shape), attributes))
    assert alone.tobytes() == result[1].tobytes()


@pytest.mark.parametrize("name", ["several blocks", "strided", "stem", "patches"])
def test_a_rule_by_type_gives_a_filter_4_bits(name):
    x_shape, w_shape, attributes = CONVOLUTIONS[name]
    source, feed = convolution("Conv", random(*x_shape), random(*w_shape), attributes)
    weights = {"type:Conv": "int4"}
    model = tolva.Model(source, precision=EVERY_FILTER, weights=weights)
    assert any(step.dtype == "int8" for step in model.plan)
    assert distance(model(**feed), tolva.Model(source, weights=weights)(**feed)) < 0.008


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["padded", "several blocks", "dilated", "groups", "stem", "video"])
def test_a_nan_or_an_infinity_reaches_exactly_the_windows_that_cover_it(name, odd):
    x_shape, w_shape, attributes = CONVOLUTIONS[name]
    x = random(*x_shape)
    x[(0, *(size // 2 for size in x_shape[1:]))] = odd
    source, feed = convolution("Conv", x, random(*w_shape), attributes)
    result, covered = run_in_int8(source, feed), ~np.isfinite(in_float64(source, feed))
    assert covered.any()
    np.testing.assert_array_equal(np.isnan(result), covered)
    assert np.isfinite(result[~covered]).all()


@pytest.mark.parametrize("name", ["padded", "several blocks", "stem"])
def test_an_empty_window_gives_exactly_the_bias(name):
    x_shape, w_shape, attributes = CONVOLUTIONS[name]
    result = run_in_int8(*convolution("Conv", np.zeros(x_shape, np.float32), random(*w_shape), attributes))
    assert (result == random(w_shape[0])[:, None, None]).all()


@pytest.mark.parametrize("activation", ["Relu", "HardSwish", "Gelu"])
@pytest.mark.parametrize(("channels", "size"), [(40, 11), (96, 3)])
def test_the_residual_and_the_activation_are_part_of_the_step(channels, size, activation):
    feed = {"x": random(2, channels, size, size)}
    weights = {"w": random(channels, channels, 3, 3) / math.sqrt(9 * channels)}
    text = f"c = Conv<pads=[1, 1, 1, 1]>(x, w)  s = Add(c, x)  y = {activation}(s)"
    source = parse_model(text, feed, constants=weights)
    assert distance(run_in_int8(source, feed), run_oracle(source, feed)[0]) < 0.012


def test_a_convolution_writes_into_a_concatenation():
    feed = {"x": random(1, 32, 9, 9)}
    weights = {"v": random(20, 32, 1, 1), "w": random(37, 32, 3, 3)}
    text = "a = Conv(x, v)  b = Conv<pads=[1, 1, 1, 1]>(x, w)  y = Concat<axis=1>(a, b)"
    source = parse_model(text, feed, constants=weights)
    result = tolva.Model(source, precision=EVERY_FILTER)(**feed)
    assert distance(result, run_oracle(source, feed)[0]) < 0.012


@pytest.mark.parametrize("name", ["several blocks", "groups", "stem", "video"])
def test_the_packed_filter_gives_its_weights_back(name):
    """Asking for another output compiles again, from weights whose only copy is the packed one."""
    x_shape, w_shape, attributes = CONVOLUTIONS[name]
    feed = {"x": random(*x_shape)}
    settings = ", ".join(f"{key}={value}" for key, value in attributes.items())
    constants = {"w": random(*w_shape), "two": np.float32(2)}
    source = parse_model(f"c = Conv<{settings}>(x, w)  y = Mul(c, two)", feed, constants=constants)
    model = tolva.Model(source.SerializeToString(), precision=EVERY_FILTER)
    assert distance(model(**feed), 2 * model.run(feed, ["c"])["c"]) < 1e-6
    assert model(**feed).tobytes() == pickle.loads(pickle.dumps(model))(**feed).tobytes()


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [((16, 32, 1, 1), {}), ((32, 3, 3, 3), {"strides": [2, 2]}), ((64, 4, 3, 3), {"group": 8})],
)
def test_a_blanket_leaves_a_thin_layer_in_floats_and_says_so(weights, attributes):
    x = random(1, weights[1] * attributes.get("group", 1), 9, 9)
    source, feed = convolution("Conv", x, random(*weights), attributes)
    model = tolva.Model(source, precision="int8")
    (step,) = [step for step in model.plan if step.type == "Conv"]
    assert (step.dtype, step.reason) == ("float32", "not int8: it has too few channels to gain by integers")
    assert model(**feed).tobytes() == tolva.Model(source)(**feed).tobytes()


def test_a_blanket_takes_winograds_method_where_that_is_faster_and_says_so():
    source, feed = convolution("Conv", random(1, 16, 64, 64), random(192, 16, 3, 3), {"pads": [1] * 4})
    model = tolva.Model(source, precision="int8")
    assert distance(model(**feed), run_in_int8(source, feed)) < 0.01
    (step,) = [step for step in model.plan if step.type == "Conv"]
    assert (step.dtype, step.kernel[:8]) == ("float32", "winograd")
    assert step.reason.startswith("not int8: Winograd's method")
    assert integer_nodes(tolva.Model(source, precision="int8", winograd=False))


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0), (1, 0, 2, 3)])
@pytest.mark.parametrize("channels", [3, 40])
def test_the_image_may_be_a_transposed_view(order, channels):
    feed = {"x": np.ascontiguousarray(random(2, channels, 9, 12).transpose(order))}
    text = f"t = Transpose<perm={np.argsort(order).tolist()}>(x)  y = Conv<pads=[1, 0, 1, 2]>(t, w)"
    source = parse_model(text, feed, constants={"w": random(24, channels, 3, 3)})
    assert distance(run_in_int8(source, feed), run_oracle(source, feed)[0]) < 0.012


def check_chains(network, *outputs):
    """Returns the steps of the chains. Fused or not, the same numbers are rounded in the same way."""
    source, feed = network.model(*outputs)
    model = tolva.Model(source, tolva.Context(threads=3), precision=EVERY_FILTER)
    alone = tolva.Model(source, tolva.Context(threads=1), precision=EVERY_FILTER).run(feed)
    apart = tolva.Model(source, precision=EVERY_FILTER, optimize=False).run(feed)
    for index, (actual, expected) in enumerate(zip(model.run(feed), run_oracle(source, feed), strict=True)):
        assert actual.tobytes() == alone[index].tobytes()
        assert 1e-4 < distance(actual, expected) < 0.02
        assert distance(actual, apart[index]) < 1e-3
    return [step for step in model.plan if step.type == "ConvChain"]


@pytest.mark.parametrize("excites", [False, True])
@pytest.mark.parametrize(
    ("shape", "expanded"),
    [((1, 24, 90, 70), 144), ((1, 40, 14, 14), 250), ((3, 21, 7, 5), 67), ((2, 96, 5, 5), 580)],
)
def test_an_inverted_residual_block_stays_a_chain(shape, expanded, excites):
    network = Network(*shape)
    steps = check_chains(network, network.block(expanded, excites=excites))
    assert [(step.dtype, step.kernel) for step in steps] == [("int8", "convolution chain, int8")] * (
        1 + excites
    )
    assert "is not int8: each of its filters reads one channel" in steps[0].reason


@pytest.mark.parametrize("shape", [(1, 24, 60, 45), (2, 70, 6, 7)])
def test_a_chain_adds_its_own_tensor_as_it_was_before_rounding(shape):
    network = Network(*shape)
    assert len(check_chains(network, *network.shortcuts())) >= 4


@pytest.mark.parametrize("channels", [3, 20])
def test_a_stem_is_pooled_in_its_chain(channels):
    network = Network(2, channels, 75, 61)
    stem = network.add("Relu", network.conv("x", 40, 5, 2))
    (step,) = check_chains(network, network.add("MaxPool<kernel_shape=[3, 3], strides=[2, 2]>", stem))
    assert step.dtype == "int8"


def test_a_product_that_is_not_asked_for_int8_stays_out_of_an_int8_chain():
    feed = {"x": random(1, 64, 9, 9)}
    weights = {"u": random(128, 64, 1, 1), "v": random(128, 1, 3, 3), "w": random(64, 128, 1, 1)}
    text = "[up] a = Conv(x, u)  [each] b = Conv<group=128>(a, v)  [down] y = Conv(b, w)"
    model = tolva.Model(
        parse_model(text, feed, constants=weights), precision={"*": "int8", "down": "float32"}
    )
    assert integer_nodes(model) == {"up", "each"}
    assert reason_of(model, "each").startswith("each is not int8: ")
