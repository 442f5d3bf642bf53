"""Operators that move elements without reading them, against NumPy and ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import check_model, check_node, node_model, parse_model, random, run_node

DTYPES = [np.bool_, np.int8, ml_dtypes.bfloat16, np.float32, np.int64, np.complex128, object]
INT64 = np.iinfo(np.int64)


def filled(dtype, *shape):
    numbers = np.random.default_rng(shape).integers(0, 100, shape)
    return numbers.astype(str).astype(object) if dtype is object else (numbers - 9).clip(0).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_element_size_moves(dtype):
    x = filled(dtype, 3, 20, 35)
    picks = np.array([[4, -1], [0, 19]])
    blank = "" if dtype is object else 0
    kept = np.triu(np.ones(x.shape, bool), 2)
    check_node("Transpose", [x], perm=[2, 0, 1], expected=[x.transpose(2, 0, 1)])
    check_node("Concat", [x, x[:, :0], x[:, :3]], axis=-2, expected=[np.concatenate([x, x[:, :3]], 1)])
    check_node("Split", [x, [5, 0, 30]], axis=2, outputs=3, expected=np.split(x, [5, 5], 2))
    check_node("Tile", [x, [2, 1, 3]], expected=[np.tile(x, [2, 1, 3])])
    check_node("Expand", [x[:, :1], [2, 1, 4, 1]], expected=[np.broadcast_to(x[:, :1], (2, 3, 4, 35))])
    check_node("Gather", [x, picks], axis=1, expected=[x[:, picks]])
    check_node("Trilu", [x, 2], expected=[np.where(kept, x, np.array(blank, dtype))])


@pytest.mark.parametrize("constant", [(), (1, 2, 3, 4)])
@pytest.mark.parametrize(
    "bounds",
    [(9, 0, -3), (-1, INT64.min, -1), (2, INT64.max, 3), (7, 3, 1), (-30, 30, INT64.max), (30, -3, -1)],
)
def test_slices_clamp_as_python_does(bounds, constant):
    x = random(3, 10)
    start, end, step = bounds
    check_node("Slice", [x, [start], [end], [1], [step]], constant=constant, expected=[x[:, start:end:step]])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_may_be_longer_than_the_axis(mode):
    x = random(2, 4, 37)
    check_node(
        "Pad", [x, [0, 9, 2, 1, 5, 80]], mode=mode, expected=[np.pad(x, [(0, 1), (9, 5), (2, 80)], mode)]
    )


def test_negative_pads_cut():
    check_node("Pad", [np.arange(1, 6), [-2, 1]], expected=[[3, 4, 5, 0]])


def test_reshape_tells_zero_from_copy():
    text = "t = Reshape(x, a)  y = Reshape<allowzero=1>(t, b)"
    feed = {"x": np.zeros((0, 6, 2), np.float32)}
    model = parse_model(text, feed, constants={"a": [3, 2, -1], "b": [0, 0, 3]})
    check_model(model, feed, expected=[np.zeros((0, 0, 3), np.float32)])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_reshaping_a_transposed_view_keeps_the_logical_order(order):
    feed = {"x": random(4, 6, 10)}
    for shape in ([2, -1], [-1, 2], [2, 2, -1, 2], [0, -1]):
        model = parse_model(
            f"t = Transpose<perm={list(order)}>(x)  y = Reshape(t, s)", feed, constants={"s": shape}
        )
        check_model(model, feed)


@pytest.mark.parametrize("side", [1, 2, 3, 5])
def test_blocks_of_pixels(side):
    for mode in ("DCR", "CRD"):
        check_node("DepthToSpace", [random(2, 3 * side**2, 5, 9)], blocksize=side, mode=mode)
    check_node("SpaceToDepth", [random(2, 3, 5 * side, 9 * side)], blocksize=side)


def test_channels_last_images_pass_through():
    text = """
        t = Transpose<perm=[0, 3, 1, 2]>(x)
        a, b = Split<axis=1, num_outputs=2>(t)
        c = Concat<axis=1>(b, t, a)
        d = DepthToSpace<blocksize=2, mode="CRD">(c)
        e = Pad<mode="reflect">(d, pads)
        y = SpaceToDepth<blocksize=2>(e)
    """
    feed = {"x": random(2, 19, 23, 24)}
    check_model(parse_model(text, feed, constants={"pads": [0, 0, 1, 2, 0, 0, 1, 2]}), feed)


def test_sizes_flow_symbolically_through_shape_arithmetic():
    text = """
        s = Shape(x)  n = Gather(s, first)  rest = Slice(s, two, three)
        target = Concat<axis=0>(n, free, rest)  y = Reshape(x, target)
    """
    feed = {"x": random(2, 6, 4, 5)}
    constants = {"first": [0], "two": [2], "three": [3], "free": [-1]}
    model = check_model(parse_model(text, feed, constants=constants, shapes={"x": ["n", 6, "h", 5]}), feed)
    assert model.outputs[0].shape == ("n", 30, "h")


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements_are_gathered_and_scattered(axis):
    x = random(30, 20, 40)
    indices = np.random.default_rng(0).integers(-20, 20, (25, 20, 33))
    check_node("GatherElements", [x, indices], axis=axis)
    for reduction in ("none", "add", "mul", "max", "min"):
        check_node("ScatterElements", [x, indices, random(25, 20, 33)], axis=axis, reduction=reduction)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint64, np.float16, np.float64, np.complex64])
def test_scattered_slices_reduce_in_their_own_dtype(dtype):
    x = (filled(np.int64, 6, 9) % 5 - 1).astype(dtype)
    updates = (filled(np.int64, 4, 9) % 5 - 1).astype(dtype)
    rows = np.array([1, -1, 1, 3])
    functions = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    for name, function in list(functions.items())[: 2 if dtype is np.complex64 else 4]:
        expected = x.copy()
        function.at(expected, rows, updates)
        check_node("ScatterND", [x, rows[:, None], updates], reduction=name, expected=[expected])


def test_scattered_mean_of_integers_is_exact_and_rounds_down():
    inputs = [[INT64.max, -1, 7], [[0], [1]], [INT64.max - 2, -2]]
    check_node("ScatterND", inputs, reduction="mean", opset=29, expected=[[INT64.max - 1, -2, 7]])


def test_a_circular_cache_wraps():
    inputs = [random(2, 3, 7, 8), random(2, 3, 4, 8), [5, 16]]
    check_node("TensorScatter", inputs, mode="circular", opset=24, oracle="onnx")


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_sums(exclusive, reverse):
    for axis, dtype in ((0, np.float32), (1, np.int32), (-1, np.float64)):
        check_node("CumSum", [filled(dtype, 1, 9, 300), axis], exclusive=exclusive, reverse=reverse)


def test_sequences_reverse_up_to_their_lengths():
    check_node("ReverseSequence", [random(3, 9, 20), [9, 1, 4]], batch_axis=0, time_axis=1)


@pytest.mark.parametrize("grouping", [{"bits": 3}, {"radix": 3, "group_size": 39}])
@pytest.mark.parametrize("word", [2, 12])
def test_packed_codes_come_back(grouping, word):
    codes = (filled(np.int64, 4, 101, 3) % 3).astype(np.uint8)
    check_node("Pack", [codes], axis=1, output_type=word, opset=29, oracle="onnx", **grouping)
    (words,) = run_node("Pack", [codes], axis=1, output_type=word, opset=29, **grouping)
    check_node("Unpack", [words, 101], axis=1, opset=29, expected=[codes], **grouping)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Gather", [random(3, 2), [0, 3]], {}, "index 3 is out of range"),
        ("ScatterND", [random(3), [[-4]], random(1)], {}, "index -4 is out of range"),
        ("ScatterElements", [random(3), [3], random(1)], {}, "index 3 is out of range"),
        ("ScatterND", [filled(object, 3), [[0]], filled(object, 1)], {"reduction": "add"}, "no meaning"),
        ("TensorScatter", [random(1, 4, 2), random(1, 2, 2), [3]], {"opset": 24}, "do not fit"),
        ("ReverseSequence", [random(3, 1), [4]], {}, "has length 4"),
        ("DepthToSpace", [random(1, 6, 2, 2)], {"blocksize": 2}, "multiple of 4"),
        ("Reshape", [random(3, 2), [4, -1]], {}, "cannot reshape"),
        ("CumSum", [random(3), 1], {}, "axis"),
        ("Unpack", [np.zeros(2, np.uint8), 50], {"bits": 3, "opset": 29}, "19"),
    ],
)
def test_bad_operands_are_named(op, inputs, attributes, message):
    model, feed = node_model(op, inputs, **attributes)
    with pytest.raises(tolva.Error, match=f"{op}.*{message}"):
        tolva.Model(model).run(feed)
