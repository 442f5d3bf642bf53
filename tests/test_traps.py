"""Small graphs on which other engines have gone wrong, with results worked out from the specification.

Each runs optimised and not, with its operands fed and constant, and at a size that reaches the vector paths.
"""

import itertools

import numpy as np
import pytest

import tolva
from tests.support import assert_close, parse_model, random

WIDE = 67  # Several vectors of any width, and a remainder.
widths = pytest.mark.parametrize("width", [1, WIDE])


def ints(*values):
    return np.array(values, np.int64)


def results(text, operands, outputs=("y",), **options):
    """Of every way to run the graph. In the middle one, only the first operand is fed."""
    for count, optimize in itertools.product({0, 1, len(operands)}, (True, False)):
        feed = {name: np.asarray(operands[name]) for name in list(operands)[:count]}
        constants = {name: array for name, array in operands.items() if name not in feed}
        model = parse_model(text, feed, outputs, constants, **options)
        yield tolva.Model(model, optimize=optimize).run(feed)


def check(text, operands, *, opset=21, tolerance=1e-5, **expected):
    for result in results(text, operands, list(expected), opset=opset):
        for name, array in expected.items():
            assert_close(result[name], array, tolerance)


def channels(row, width):
    """The row in each channel of a one-dimensional image."""
    return np.tile(np.float32(row), (1, width, 1))


# A rewrite that changes the meaning


@widths
def test_zero_padding_takes_part_in_a_maximum(width):
    operands = {"x": -1 - np.abs(random(1, width, 4, 4)), "pads": ints(0, 0, 1, 1, 0, 0, 1, 1)}
    text = "p = Pad(x, pads)  y = MaxPool<kernel_shape=[3, 3], strides=[3, 3]>(p)"
    check(text, operands, y=np.zeros((1, width, 2, 2), np.float32))


@pytest.mark.parametrize("size", [3, WIDE])
def test_the_identity_permutation_transposes_nothing(size):
    x, w, b = random(size, size), random(size, size, seed=1), random(size)
    text = "t = Transpose<perm=[0, 1]>(x)  p = MatMul(t, w)  y = Add(p, b)"
    check(text, {"x": x, "w": w, "b": b}, y=x @ w + b)


@widths
def test_a_round_trip_through_float16_rounds(width):
    x, y = channels([2049, 70000], width), channels([2048, np.inf], width)
    check("h = Cast<to=10>(x)  y = Cast<to=1>(h)", {"x": x}, y=y, tolerance=0)


@pytest.mark.parametrize("size", [4, WIDE])
def test_a_layer_norm_that_drops_its_axis_is_none(size):
    text = """
        m = ReduceMean<axes=[-1], keepdims=0>(x)  c = Sub(x, m)  s = Pow(c, two)
        v = ReduceMean<axes=[-1], keepdims=0>(s)  e = Add(v, epsilon)  d = Sqrt(e)
        n = Div(c, d)  g = Mul(n, scale)  y = Add(g, bias)"""
    x, scale, bias = random(size, size), random(size), random(size, seed=1)
    centred = x - x.mean(-1)
    operands = {"x": x, "two": np.float32(2), "epsilon": np.float32(1e-5), "scale": scale, "bias": bias}
    check(text, operands, opset=17, y=centred / np.sqrt((centred**2).mean(-1) + 1e-5) * scale + bias)


@widths
def test_relu_then_clip_on_doubles(width):
    x = 2 * random(width, 5, dtype=np.float64)
    operands = {"x": x, "low": np.float64(-1), "high": np.float64(1)}
    check("r = Relu(x)  y = Clip(r, low, high)", operands, y=x.clip(0, 1), tolerance=0)


def test_multiplying_by_ones_may_raise_the_rank():
    operands = {"x": np.float32(3), "ones": np.float32([1]), "w": random(1, 64)}
    check("v = Mul(x, ones)  y = MatMul(v, w)", operands, y=3 * random(1, 64)[0])


@pytest.mark.parametrize("width", [2, WIDE])
def test_convolutions_that_share_a_weight_keep_their_own_batch_norms(width):
    operands = {"x": random(1, width, 5, 5), "w": random(width, width, 1, 1)}
    product = np.einsum("nchw,oc->nohw", operands["x"], operands["w"][:, :, 0, 0])
    text, expected = "", {}
    for seed, y in enumerate("ab"):
        scale, bias, mean, variance = vectors = np.abs(random(4, width, 1, 1, seed=seed)) + 0.5
        operands |= {f"{y}{index}": vector.ravel() for index, vector in enumerate(vectors)}
        text += f"c{y} = Conv(x, w)  {y} = BatchNormalization(c{y}, {y}0, {y}1, {y}2, {y}3) "
        expected[y] = (product - mean) / np.sqrt(variance + 1e-5) * scale + bias
    check(text, operands, **expected)


@widths
@pytest.mark.parametrize("inner", ["p", "s", "g"])
def test_a_tensor_inside_a_pattern_may_be_an_output(width, inner):
    x, w, b = random(5, 9), random(9, width), random(width)
    values = {"p": x @ w, "s": x @ w + b, "g": 1 / (1 + np.exp(-(x @ w + b)))}
    text = "p = MatMul(x, w)  s = Add(p, b)  g = Sigmoid(s)  y = Mul(s, g)"
    check(text, {"x": x, "w": w, "b": b}, y=values["s"] * values["g"], **{inner: values[inner]})


@widths
def test_a_constant_minus_a_product(width):
    x, w = random(5, 9), random(9, width)
    for one in (np.float32(1), np.ones(width, np.float32)):
        check("p = MatMul(x, w)  y = Sub(one, p)", {"x": x, "w": w, "one": one}, y=1 - x @ w)


# Windows, sizes and indices


def test_an_empty_tensor_is_reshaped_twice():
    operands = {"x": random(0, 6, 2), "first": ints(3, 2, -1), "second": ints(0, 0, 3)}
    check("r = Reshape(x, first)  y = Reshape<allowzero=1>(r, second)", operands, y=random(0, 0, 3))


@widths
def test_nearest_resizing_breaks_exact_ties_upwards(width):
    operands = {"x": channels(range(20), width), "sizes": ints(1, width, 6)}
    text = 'y = Resize<mode="nearest", nearest_mode="round_prefer_ceil">(x, "", "", sizes)'
    check(text, operands, y=channels([1, 5, 8, 11, 15, 18], width))


@widths
@pytest.mark.parametrize("opset", [18, 19])
def test_an_average_does_not_count_what_rounding_up_adds(width, opset):
    text = "y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x)"
    check(text, {"x": channels(range(1, 6), width)}, opset=opset, y=channels([1.5, 3.5, 5], width))


@widths
def test_no_window_starts_in_the_padding(width):
    text = "y = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)"
    check(text, {"x": channels(range(1, 6), width)}, opset=22, y=channels([1, 3, 5], width))


@widths
def test_same_padding_counts_the_dilation(width):
    x, w = random(1, width, 22), random(width, width, 3)
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2)])
    y = sum(w[:, :, tap] @ padded[:, :, 2 * tap : 2 * tap + 22] for tap in range(3))
    check('y = Conv<dilations=[2], auto_pad="SAME_UPPER">(x, w)', {"x": x, "w": w}, y=y)


@widths
@pytest.mark.parametrize(
    ("start", "end", "step", "kept"), [(9, 0, -3, [9, 6, 3]), (-1, -(2**63), -1, range(9, -1, -1))]
)
def test_slices_backwards(width, start, end, step, kept):
    operands = {"x": channels(range(10), width), "s": ints(start), "e": ints(end), "a": ints(2)}
    check("y = Slice(x, s, e, a, steps)", operands | {"steps": ints(step)}, y=channels(kept, width))


@widths
def test_a_negative_pad_cuts(width):
    operands = {"x": channels(range(1, 6), width), "pads": ints(0, 0, -2, 0, 0, 1)}
    check("y = Pad(x, pads)", operands, y=channels([3, 4, 5, 0], width))


@pytest.mark.parametrize(("a", "b"), [((16, 0), (0, 16)), ((WIDE, 0), (0, WIDE)), ((0, 2), (2,))])
def test_products_of_empty_matrices(a, b):
    check("y = MatMul(a, b)", {"a": random(*a), "b": random(*b)}, y=random(*a) @ random(*b))


@widths
def test_a_sum_over_no_axes_may_be_the_input(width):
    x = random(3, width)
    check("y = ReduceSum<noop_with_empty_axes=1>(x)", {"x": x}, y=x, tolerance=0)
    check("y = ReduceSum<noop_with_empty_axes=1>(x, axes)", {"x": x, "axes": ints()}, y=x, tolerance=0)


@pytest.mark.parametrize("size", [4, WIDE])
def test_an_old_softmax_covers_all_trailing_axes(size):
    x = random(2, 3, size)
    check("y = Softmax(x)", {"x": x}, opset=11, y=np.exp(x) / np.exp(x).sum((1, 2), keepdims=True))


# Arithmetic


@widths
def test_integer_division_rounds_towards_zero(width):
    a, b, y = (np.tile(pair, width) for pair in ints([-7, 8], [2, -3], [-3, -2]))
    check("y = Div(a, b)", {"a": a, "b": b}, y=y)


@widths
@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod=1>"])
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_never_traps(width, op, dtype):
    lowest = np.iinfo(dtype).min
    a, b = np.tile(np.array([[lowest, 9], [-1, 2]], dtype), width)
    for (y,) in results(f"y = {op}(a, b)", {"a": a, "b": b}):
        assert y.tolist() == ([lowest, 4] if op == "Div" else [0, 1]) * width
    b[-1] = 0
    with pytest.raises(tolva.RunError, match="division by zero"):
        list(results(f"y = {op}(a, b)", {"a": a, "b": b}))


@widths
def test_integer_products_do_not_saturate(width):
    operands = {"a": np.full((width, 64), 255, np.uint8), "b": np.full((64, width), 127, np.int8)}
    check("y = MatMulInteger(a, b)", operands, y=np.full((width, width), 2_072_640, np.int32))


@widths
def test_a_layer_norm_survives_a_large_mean(width):
    x = np.tile(np.float32([40000, 40001, 40002, 40003]), (2, width))
    y = np.tile(np.float32([-1.342, -0.447, 0.447, 1.342]), (2, width))
    check("y = LayerNormalization(x, scale)", {"x": x, "scale": np.ones_like(x[0])}, y=y, tolerance=3e-4)


@widths
@pytest.mark.parametrize(("op", "function"), [("Min", np.minimum), ("Max", np.maximum)])
@pytest.mark.parametrize("order", ["x, one", "one, x"])
def test_minimum_and_maximum_keep_nans(width, op, function, order):
    x, one = channels([np.nan, -3, 3], width), np.float32([1])
    check(f"y = {op}({order})", {"x": x, "one": one}, y=function(x, one))


# Scopes, buffers and files

modes = pytest.mark.parametrize("optimize", [True, False])


@widths
@modes
def test_an_initializer_that_is_an_input_has_a_default(width, optimize):
    x, default, other = random(3, 5), random(5, width), random(5, width, seed=1)
    source = parse_model("y = MatMul(x, w)", {"x": x, "w": default}, constants={"w": default})
    model = tolva.Model(source, optimize=optimize)
    for feed, w in [({"x": x}, default), ({"x": x, "w": other}, other), ({"x": x}, default)]:
        assert_close(model.run(feed)[0], x @ w)


@widths
def test_the_input_of_a_body_hides_an_outer_tensor(width):
    body = (
        "b (int64 i, bool go, float[n] x) => (bool on, float[n] next) { on = Identity(go)  next = Add(x, x) }"
    )
    operands = {"x": random(width), "start": random(width, seed=1), "count": np.int64(3)}
    check(f'y = Loop<body = {body}>(count, "", start)', operands, y=8 * operands["start"])


@modes
@pytest.mark.parametrize("size", [3, WIDE])
def test_a_transposed_and_reversed_view_is_read_as_its_copy(size, optimize):
    view, w = random(size + 1, size).T[::-1], random(size + 1, 4)
    model = tolva.Model(parse_model("y = MatMul(x, w)", {"x": view}, constants={"w": w}), optimize=optimize)
    assert model(view).tobytes() == model(view.copy()).tobytes()
    assert_close(model(view), view @ w)


@widths
@modes
@pytest.mark.parametrize(("text", "output"), [("", "x"), ("y = Identity(x)", "y")])
def test_an_input_that_is_an_output_is_copied(width, optimize, text, output):
    x = random(width)
    result = tolva.Model(parse_model(text, {"x": x}, [output]), optimize=optimize)(x)
    x[:] = 0
    assert_close(result, random(width), 0)


def test_a_file_name_may_have_chinese_letters_and_a_space(tmp_path):
    path = tmp_path / "我的 模型.onnx"
    path.write_bytes(parse_model("y = Neg(x)", {"x": random(3)}).SerializeToString())
    assert_close(tolva.Model(path)(random(3)), -random(3), 0)
