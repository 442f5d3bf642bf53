"""Recipes for single operators, with every attribute that changes the result."""

import math

import numpy as np
from onnx import helper

from tests.random_graphs.builder import Tensor, require

RECIPES = []


def recipe(function):
    RECIPES.append(function)
    return function


def with_rank(b, x, rank, most=24):
    """The tensor if it has that rank, and otherwise a new input that has."""
    if x.rank == rank and b.chance(0.9):
        return x
    return b.input([b.size(3 if axis == 0 and rank > 2 else most) for axis in range(rank)], x.dtype)


def away_from_zero(b, x):
    return b.Add(b.Abs(x), 0.5)


@recipe
def activation(b, x):
    plain = ["Relu", "Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign", "Mish"]
    return b.choice(
        [
            lambda: b.node(b.choice(plain), x),
            lambda: b.node(b.choice(plain), x),
            lambda: b.Clip(x, b.choice([None, 0.0, -1.0, 2.0]), b.choice([None, 6.0, 1.0])),
            lambda: b.Gelu(x, approximate=b.choice([None, "tanh"])),
            lambda: b.HardSigmoid(x, alpha=b.choice([None, 1 / 6, -0.3]), beta=b.choice([None, 0.25])),
            lambda: b.PRelu(x, b.weights(b.choice([(), (1,) * min(x.rank, 1), b.broadcastable(x)]), x)),
            lambda: b.node(
                b.choice(["LeakyRelu", "Elu", "Selu", "Celu", "ThresholdedRelu", "Swish"]),
                x,
                alpha=b.choice([None, 0.2, 1.7]),
            ),
        ]
    )()


@recipe
def unary(b, x):
    if b.chance(0.3):
        return b.node(b.choice(["Sqrt", "Log", "Reciprocal"]), away_from_zero(b, x))
    if b.chance(0.2):
        return b.node(b.choice(["Exp", "Sinh", "Cosh", "Tan", "Asin"]), b.Mul(b.Tanh(x), 0.9))
    ops = ["Neg", "Abs", "Erf", "Sin", "Cos", "Atan", "Floor", "Ceil", "Round", "Sign", "Identity", "Dropout"]
    return b.node(b.choice(ops), x)


@recipe
def binary(b, x):
    if b.chance(0.15):
        return b.Div(x, away_from_zero(b, b.operand(x)))
    if b.chance(0.1):
        return b.Pow(away_from_zero(b, x), b.choice([2.0, 3.0, 0.5, -0.5, -1.0, 1.0, 0.0, 1.3]))
    if b.chance(0.15):
        others = [b.operand(x) for _ in range(b.randint(0, 3))]
        return b.node(b.choice(["Sum", "Mean", "Min", "Max"]), x, *others)
    other = b.choice([0.0, 1.0, -1.0]) if b.chance(0.15) else b.operand(x)
    return b.node(b.choice(["Add", "Add", "Sub", "Mul"]), *b.sample([x, other], 2))


@recipe
def selection(b, x):
    test = b.node(b.choice(["Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"]), x, b.operand(x))
    for _ in range(b.randint(0, 2)):
        other = b.given(b.normal(b.broadcastable(test)) > 0)
        test = b.Not(test) if b.chance(0.5) else b.node(b.choice(["And", "Or", "Xor"]), test, other)
    if b.chance(0.2):
        test = b.constant(np.full(b.choice([(), (1,) * (x.rank + 1)]), b.chance(0.5)))
    return b.Where(test, *b.sample([x, b.operand(x)], 2))


@recipe
def cast(b, x):
    y = x
    for _ in range(b.randint(1, 2)):
        dtype = np.dtype(b.choice(["float16", "float32", "float64", "int32", "int64", "int8", "bool"]))
        y = b.Cast(b.Clip(y, -99.0, 99.0) if y.dtype.kind == "f" else y, to=Tensor("", dtype, ()).code)
    return b.CastLike(y, x) if b.chance(0.3) else b.Cast(y, to=x.code)


@recipe
def integers(b, x):
    dtype = np.dtype(b.choice(["int32", "int64"]))
    y = b.Cast(b.Mul(b.Tanh(x), 50.0), to=Tensor("", dtype, ()).code)
    divisor = b.numpy.choice([-7, -3, -1, 1, 2, 5], b.broadcastable(y)).astype(dtype)
    y = b.choice(
        [
            lambda: b.node(b.choice(["Div", "Mod"]), y, b.given(divisor)),
            lambda: b.node(b.choice(["Add", "Sub", "Mul", "Max", "BitwiseXor"]), y, b.operand(y)),
            lambda: b.choice([reduction, transpose, slicing, reshape, gather, concat])(b, y),
        ]
    )()
    return b.Mul(b.Cast(y, to=x.code), 0.02)


@recipe
def transpose(b, x):
    return b.Transpose(x, perm=b.sample(range(x.rank), x.rank) if b.chance(0.9) else None)


def regroup(b, shape):
    """The same number of elements, with some axes merged or split."""
    shape = list(shape) or [1]
    for _ in range(b.randint(1, 2)):
        axis = b.randrange(len(shape))
        if axis > 0 and b.chance(0.5):
            shape[axis - 1 : axis + 1] = [shape[axis - 1] * shape[axis]]
        else:
            factor = b.choice([f for f in range(1, 9) if shape[axis] % f == 0])
            shape[axis : axis + 1] = b.sample([factor, shape[axis] // factor], 2)
    return shape


def reshape_to(b, x, shape):
    """Spells the target as exporters do: with zeros, with -1, or from the input's own shape."""
    if 0 in shape:
        return b.Reshape(x, list(shape), allowzero=1)
    kept = [axis for axis in range(min(x.rank, len(shape))) if x.shape[axis] == shape[axis]]
    target = [0 if axis in kept and b.chance(0.6) else size for axis, size in enumerate(shape)]
    if target and b.chance(0.6):
        target[b.randrange(len(target))] = -1
    if not target or b.chance(0.7):
        return b.Reshape(x, target, result=shape)
    sizes = b.Shape(x)
    parts = [
        b.Gather(sizes, [x.shape.index(size)]) if size in x.shape else b.constant([size], np.int64)
        for size in shape
    ]
    return b.Reshape(x, b.Concat(*parts, axis=0), result=shape)


@recipe
def reshape(b, x):
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return b.choice(
        [
            lambda: reshape_to(b, x, regroup(b, x.shape)),
            lambda: reshape_to(b, x, regroup(b, x.shape)),
            lambda: b.Flatten(x, axis=b.randint(-x.rank, x.rank)),
            lambda: b.Unsqueeze(x, axes=[b.randint(-x.rank - 1, x.rank)]),
            lambda: b.Squeeze(x, axes=b.sample(ones, b.randint(1, len(ones))) if ones else None),
        ]
    )()


@recipe
def slicing(b, x):
    axes = b.axes(x)[:2]
    steps = [b.choice([1, 1, 1, 2, 3, -1, -2]) for _ in axes]
    bounds = []
    for axis, step in zip(axes, steps, strict=True):
        size = x.shape[axis]
        low = b.choice([0, b.randint(0, size // 2), -size - 3, -(size // 2) - 1])
        high = b.choice([size, 2**63 - 1, size - size // 3, -1 if size > 2 else size])
        bounds.append((low, high) if step > 0 else (min(high, size), b.choice([low, -(2**63)])))
    starts, ends = zip(*bounds, strict=True)
    y = b.Slice(x, starts, ends, axes, None if set(steps) == {1} and b.chance(0.5) else steps)
    require(y.size > 0 or b.empties)
    return y


@recipe
def split(b, x):
    axis = b.axis(x)
    cuts = sorted(b.randint(0, x.shape[axis]) for _ in range(b.randint(1, 2)))
    sizes = [int(size) for size in np.diff([0, *cuts, x.shape[axis]])]
    require(min(sizes) > 0 or b.empties)
    parts = b.Split(x, split=sizes, axis=axis, outputs=len(sizes))
    if b.chance(0.5):
        return b.choice(parts)
    b.shuffle(parts)
    return b.Concat(*[activation(b, part) if b.chance(0.5) else part for part in parts], axis=axis)


@recipe
def concat(b, x):
    axis = b.axis(x) % x.rank

    def fits(t):
        others = [each for each in range(x.rank) if each != axis]
        return t.dtype == x.dtype and t.rank == x.rank and all(t.shape[a] == x.shape[a] for a in others)

    parts = [x]
    for _ in range(b.randint(0, 3)):
        shape = (*x.shape[:axis], b.size(9), *x.shape[axis + 1 :])
        peers = [x, *filter(fits, b.results)]
        parts.append(b.choice(peers) if b.chance(0.7) else b.given(b.normal(shape, x.dtype)))
    b.shuffle(parts)
    return b.Concat(*parts, axis=axis - b.choice([0, x.rank]))


@recipe
def repeat(b, x):
    if b.chance(0.4):
        return b.Tile(x, [b.choice([1, 1, 2, 3]) for _ in x.shape])
    shape = [b.size(5) if size == 1 else b.choice([1, size]) for size in (1,) * b.randint(0, 1) + x.shape]
    return b.Expand(x, shape)


@recipe
def pad(b, x):
    mode = b.choice(["constant", "constant", "reflect", "edge", "wrap" if b.opset >= 19 else "edge"])
    require(x.rank > 0 and (x.size > 0 or mode == "constant"))
    least = -1 if mode == "constant" and min(x.shape) > 2 else 0
    pads = [min(b.choice([0, 0, b.randint(least, 3)]), max(size - 1, 0)) for size in x.shape * 2]
    return b.Pad(x, pads, b.choice([None, 0.0, 1.5]), mode=mode)


@recipe
def gather(b, x):
    axis = b.axis(x)
    size = x.shape[axis]
    require(size > 0)
    kind = b.choice(["Gather", "Gather", "GatherElements", "GatherND"])
    if kind == "GatherND":
        depth = b.randint(1, x.rank)
        require(x.size > 0)
        return b.GatherND(x, b.given(b.numpy.integers(0, x.shape[:depth], (b.size(5), depth))))
    shape = [b.size(6) for _ in range(b.randint(0, 2))]
    if kind == "GatherElements":
        shape = [b.size(6) if each == axis % x.rank else x.shape[each] for each in range(x.rank)]
    indices = np.asarray(b.numpy.integers(-size, size, shape), b.choice([np.int32, np.int64]))
    return b.node(kind, x, b.given(indices), axis=axis)


@recipe
def scatter(b, x):
    require(x.rank > 0 and x.size > 0)
    rows = b.numpy.permutation(x.shape[0])[: b.randint(1, x.shape[0])]
    updates = b.given(b.normal((len(rows), *x.shape[1:]), x.dtype))
    how = b.choice([None, "add", "mul"])
    if b.chance(0.5):
        return b.ScatterND(x, b.given(rows[:, None]), updates, reduction=how)
    indices = np.broadcast_to(rows.reshape(-1, *[1] * (x.rank - 1)), updates.shape).copy()
    return b.ScatterElements(x, b.given(indices), updates, reduction=how)


@recipe
def reduction(b, x):
    kinds = ["Sum", "Max", "Min"] + (
        ["Mean", "Mean", "L1", "L2", "SumSquare", "LogSumExp"] * (x.dtype.kind == "f")
    )
    kind = b.choice(kinds) if x.size else "Sum"
    y = b.node("Reduce" + kind, x, axes=b.axes(x) if b.chance(0.9) else None, keepdims=b.randint(0, 1))
    grows = kind in ("Sum", "L1", "SumSquare") and x.dtype.kind == "f" and x.size > 0
    return b.Mul(y, y.size / x.size) if grows else y


@recipe
def along_an_axis(b, x):
    axis = b.axis(x)
    require(x.shape[axis] > 0)
    flags = {"exclusive": b.randint(0, 1), "reverse": b.randint(0, 1)}
    return b.choice(
        [
            lambda: b.node(b.choice(["Softmax", "LogSoftmax"]), x, axis=axis),
            lambda: b.Softmax(x, axis=-1),
            lambda: b.CumSum(x, np.int64(axis), **flags),
            lambda: b.LpNormalization(away_from_zero(b, x), axis=axis, p=b.randint(1, 2)),
            lambda: b.Trilu(x, np.int64(b.randint(-2, 2)), upper=b.randint(0, 1)),
            lambda: b.Cast(b.node(b.choice(["ArgMax", "ArgMin"]), x, axis=axis), to=x.code),
            lambda: b.TopK(x, [b.randint(1, x.shape[axis])], axis=axis, largest=b.randint(0, 1), outputs=2)[
                0
            ],
        ]
    )()


@recipe
def sized_by_data(b, x):
    axis = b.axis(x) % x.rank
    keep = b.normal([x.shape[axis]]) > -0.5
    require(keep.any() or b.empties)
    shape = (*x.shape[:axis], int(keep.sum()), *x.shape[axis + 1 :])
    if b.chance(0.5):
        return b.Compress(x, b.fed(keep), axis=axis, result=shape)
    found = b.NonZero(b.fed(keep), result=(1, shape[axis]))
    return b.Gather(x, b.Squeeze(found, axes=[0]), axis=axis)


@recipe
def shape_arithmetic(b, x):
    axis = b.axis(x)
    size = b.Gather(b.Shape(x), np.int64(axis))
    if b.chance(0.3):
        ramp = b.Range(np.int64(0), size, np.int64(1), result=[x.shape[axis]])
        ramp = b.Reshape(b.Cast(ramp, to=x.code), [-1] + [1] * (x.rank - 1 - axis % x.rank))
        return b.Add(x, b.Sin(ramp))
    if b.chance(0.3):
        value = helper.make_tensor("value", x.code, [1], [0.5])
        return b.Mul(x, b.ConstantOfShape(b.Shape(x), value=value, result=x.shape))
    offset = b.randint(-3, 3)
    end = int((x.shape[axis] + offset) / 2)
    half = b.Unsqueeze(b.Div(b.Add(size, np.int64(offset)), np.int64(2)), axes=[0])
    shape = list(x.shape)
    shape[axis] = len(range(x.shape[axis])[:end])
    require(b.slip == 0 and (shape[axis] > 0 or b.empties))
    return b.Slice(x, [0], half, [axis], result=shape)


@recipe
def normalization(b, x):
    require(x.rank >= 2 and x.size > 0)
    channels = x.shape[1:2]
    axis = b.choice([-1, -1, b.axis(x)])
    scale = b.weights(x.shape[axis:], x)
    groups = b.choice([count for count in range(1, 9) if x.shape[1] % count == 0])
    kind = b.randrange(5)
    if kind == 0:
        return batch_norm(b, x)
    if kind == 1:
        require(x.rank > 2)
        return b.InstanceNormalization(x, b.weights(channels, x), b.weights(channels, x), epsilon=1e-2)
    if kind == 2:
        require(b.opset >= 21)
        parameters = b.weights(channels, x), b.weights(channels, x)
        return b.GroupNormalization(x, *parameters, num_groups=groups, epsilon=1e-2, result=x.shape)
    if kind == 3:
        return b.RMSNormalization(x, scale, axis=axis, epsilon=1e-3)
    return b.LayerNormalization(
        x, scale, b.choice([None, b.weights(scale.shape, x)]), axis=axis, epsilon=1e-3
    )


def batch_norm(b, x):
    require(x.rank >= 2 and b.opset >= 14)
    vectors = [b.weights(x.shape[1:2], x) for _ in range(3)]
    return b.BatchNormalization(x, *vectors, b.positive(x.shape[1:2], x), epsilon=b.choice([None, 0.1]))


def window(b, x, sizes=(1, 2, 3, 3, 3, 5, 7), dilates=True):
    """Attributes of a window that fits the padded image."""
    rank = x.rank - 2
    require(rank > 0 and min(x.shape[2:]) > 0)
    square = b.chance(0.7)

    def each(choices):
        return [b.choice(choices)] * rank if square else [b.choice(choices) for _ in range(rank)]

    kernel = each(sizes)
    options = {"kernel_shape": kernel, "strides": each([1, 1, 1, 2, 2, 3])}
    if b.chance(0.15):
        options["strides"] = [min(pair) for pair in zip(options["strides"], kernel, strict=True)]
        return options | {"auto_pad": b.choice(["SAME_UPPER", "SAME_LOWER"])}
    dilations = each([1, 1, 1, 1, 2]) if dilates else [1] * rank
    pads = [size // 2 if square else b.randrange(size) for size in kernel * 2]
    pads = pads if b.chance(0.8) else [0] * 2 * rank
    for axis in range(rank):
        require((kernel[axis] - 1) * dilations[axis] < x.shape[2 + axis] + min(pads[axis], pads[rank + axis]))
    return options | {"pads": pads, "dilations": dilations if dilates else None}


def image(b, x):
    if x.rank in (3, 4, 5) and b.chance(0.8):
        return x
    rank = b.choice([1, 2, 2, 2, 2, 2, 3])
    shape = [b.choice([1, 1, 2, b.size(3)]), b.size(70)] + [
        b.size((90, 30, 7)[rank - 1]) for _ in range(rank)
    ]
    return b.input(shape, x.dtype)


@recipe
def convolution(b, x, kind=None, channels=None):
    x = x if kind else image(b, x)
    depth = x.shape[1]
    require(depth > 0)
    kind = kind or b.choice(["dense", "dense", "pointwise", "depthwise", "grouped"])
    groups = {"depthwise": depth, "grouped": b.choice([g for g in range(1, 9) if depth % g == 0])}.get(
        kind, 1
    )
    channels = channels or groups * (
        b.choice([1, 1, 1, 2]) if kind == "depthwise" else b.size(70 // groups) or 1
    )
    options = {"kernel_shape": [1] * (x.rank - 2)} if kind == "pointwise" else window(b, x)
    shape = (channels, depth // groups, *options["kernel_shape"])
    weights = b.weights(shape, x, math.prod(shape[1:]) ** -0.5)
    return b.Conv(x, weights, b.weights([channels], x) if b.chance(0.6) else None, group=groups, **options)


@recipe
def transposed_convolution(b, x):
    x = image(b, x)
    require(x.shape[1] > 0)
    groups = b.choice([1, 1, *(g for g in (2, 3, x.shape[1]) if x.shape[1] % g == 0)])
    options = window(b, x, (1, 2, 2, 3, 4))
    if "pads" in options and b.chance(0.3):
        options["output_padding"] = [b.randrange(stride) for stride in options["strides"]]
    shape = (x.shape[1], b.size(max(20 // groups, 1)) or 1, *options["kernel_shape"])
    bias = b.weights([shape[1] * groups], x) if b.chance(0.6) else None
    y = b.ConvTranspose(x, b.weights(shape, x, (shape[0] / groups) ** -0.5), bias, group=groups, **options)
    require(min(y.shape[2:]) > 0)
    return y


@recipe
def pooling(b, x):
    x = image(b, x)
    require(min(x.shape[1:]) > 0)
    if b.chance(0.25):
        return b.node(b.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    options = window(b, x, (1, 2, 2, 3, 3, 5), dilates=b.opset >= 19 and b.chance(0.3))
    # Before opset 22, ONNX's inference counts windows that start in the padding.
    options["ceil_mode"] = int(b.opset >= 22 and "pads" in options and b.chance(0.5))
    if b.chance(0.5):
        return b.MaxPool(x, **options)
    return b.AveragePool(x, count_include_pad=b.randint(0, 1), **options)


@recipe
def resampling(b, x):
    x = with_rank(b, x, 4)
    require(x.size > 0 and b.opset >= 13)
    if b.chance(0.2):
        return b.DepthToSpace(x, blocksize=2, mode=b.choice(["DCR", "CRD"])) if x.shape[1] % 4 == 0 else x
    options = {
        "mode": b.choice(["nearest", "linear", "linear", "cubic"]),
        "coordinate_transformation_mode": b.choice(["half_pixel", "asymmetric", "align_corners"]),
        "nearest_mode": b.choice(["floor", "round_prefer_floor"]),
    }
    scales = np.float32([1, 1, b.choice([1, 2, 2, 4]), b.choice([1, 2, 2, 4])])
    if options["mode"] == "nearest":  # A tie on any other grid is a matter of rounding.
        return b.Resize(x, scales=scales, **options | {"coordinate_transformation_mode": "asymmetric"})
    return b.Resize(x, sizes=[*x.shape[:2], b.randint(2, 30), b.randint(2, 30)], **options)


@recipe
def matrix_product(b, x, columns=None):
    require(x.rank > 0)
    depth = x.shape[-1]
    columns = columns or b.size(b.choice([40, 260]))
    scale = max(depth, 1) ** -0.5
    if x.rank == 2 and b.chance(0.5):
        flipped = b.randint(0, 1)
        weights = b.weights((columns, depth) if flipped else (depth, columns), x, scale)
        shape = b.usually((columns,), (), (1,), (1, columns), (x.shape[0], 1), (x.shape[0], columns))
        options = {"alpha": b.usually(None, 0.5), "beta": b.usually(None, 2.0, 0.0), "transB": flipped}
        turned = b.usually(0, 1)
        bias = b.weights(shape, x) if b.chance(0.7) else None
        return b.Gemm(b.Transpose(x) if turned else x, weights, bias, transA=turned, **options)
    stack = b.broadcastable(Tensor("", x.dtype, x.shape[:-2])) if b.chance(0.2) else ()
    if b.chance(0.15):
        other = b.input((*stack, columns, depth), x.dtype, scale)
        return b.MatMul(x, b.Transpose(other, perm=[*range(len(stack)), len(stack) + 1, len(stack)]))
    if b.chance(0.08):
        return b.MatMul(b.weights((columns, x.shape[max(x.rank - 2, 0)]), x, scale), x)
    return b.MatMul(x, b.weights((depth,) if b.chance(0.05) else (*stack, depth, columns), x, scale))


@recipe
def einsum(b, x):
    require(1 <= x.rank <= 4 and x.size > 0)
    left = "abcd"[: x.rank]
    right = b.sample(left, b.randint(1, x.rank)) + ["z"] * b.randint(0, 1)
    letters = sorted({*left, *right})
    kept = b.sample(letters, b.randint(1, len(letters)))
    sizes = dict(zip(left, x.shape, strict=True)) | {"z": b.size(20) or 1}
    scale = math.prod(sizes[letter] for letter in letters if letter not in kept) ** -0.5
    other = b.given(b.normal([sizes[letter] for letter in right], x.dtype, scale))
    equation = f"{left},{''.join(right)}->{''.join(kept)}"
    return b.Einsum(x, other, equation=equation, result=[sizes[letter] for letter in kept])


@recipe
def recurrent(b, x):
    x = with_rank(b, x, 3)
    require(x.size > 0 and x.dtype == np.float32)
    op, gates = b.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction = b.choice(["forward", "reverse", "bidirectional"])
    ways = 1 + (direction == "bidirectional")
    hidden = b.size(40) or 1
    weights = [b.weights((ways, gates * hidden, depth), x, depth**-0.5) for depth in (x.shape[2], hidden)]
    bias = b.weights((ways, 2 * gates * hidden), x) if b.chance(0.7) else None
    state = b.given(b.normal((ways, x.shape[1], hidden), x.dtype)) if b.chance(0.5) else None
    options = {"hidden_size": hidden, "direction": direction}
    options |= {"linear_before_reset": b.randint(0, 1)} if op == "GRU" else {}
    return b.choice(b.node(op, x, *weights, bias, initial_h=state, outputs=2, **options))


def same_shaped(b, x):
    """Some recipe's result that could take the tensor's place."""

    def attempt(b, x):
        y = b.choice(RECIPES)(b, x)
        require((y.shape, y.dtype) == (x.shape, x.dtype))
        return y

    for _ in range(6):
        if y := b.attempt(attempt, x):
            return b.Tanh(y)
    return b.Sin(x)


@recipe
def branch(b, x):
    bodies = {}
    for name in ("then_branch", "else_branch"):
        with b.scope() as nodes:
            y = same_shaped(b, x)
        bodies[name] = helper.make_graph(nodes, name, [], [y.declared()])
    y = Tensor(b.name("t"), x.dtype, x.shape)
    b.add(helper.make_node("If", [b.given(np.array(b.chance(0.5))).name], [y.name], y.name, **bodies), [y])
    return y


@recipe
def loop(b, x):
    index, going = Tensor(b.name("i"), np.dtype("int64"), ()), Tensor(b.name("i"), np.dtype("bool"), ())
    carried = Tensor(b.name("i"), x.dtype, x.shape)
    with b.scope() as nodes:
        y = b.Add(same_shaped(b, carried), b.Cast(index, to=x.code))
        results = [b.Identity(going), y, b.Neg(carried)]
    require(y.shape == x.shape and x.rank < 5 and x.size < 20_000)
    declared = [helper.make_tensor_value_info(t.name, t.code, []) for t in (index, going)]
    body = helper.make_graph(nodes, "body", [*declared, carried.declared()], [t.declared() for t in results])
    trips = b.randint(1, 3)
    made = [Tensor(b.name("t"), x.dtype, shape) for shape in (x.shape, (trips, *x.shape))]
    inputs = [b.given(np.array(trips)).name, b.constant(True).name, x.name]
    b.add(helper.make_node("Loop", inputs, [t.name for t in made], made[0].name, body=body), made)
    return b.choice(made)
