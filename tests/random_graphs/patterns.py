"""Recipes for what the optimiser looks for, as exporters spell it. The builder adds the near misses."""

import functools
import math

import numpy as np
from onnx import TensorProto

from tests.random_graphs import operators
from tests.random_graphs.builder import require
from tests.random_graphs.operators import activation, convolution, matrix_product, recipe, reshape_to


def product(b, *factors):
    """In some order, with a tensor among the first two."""
    factors = b.sample(factors, len(factors))
    if all(isinstance(factor, float) for factor in factors[:2]):
        factors.reverse()
    return functools.reduce(b.Mul, factors)


def halved(b, x, gate):
    return b.choice(
        [
            lambda: product(b, x, 0.5, gate),
            lambda: b.Mul(b.Div(x, 2.0), gate),
            lambda: b.Mul(x, b.Div(gate, 2.0)),
        ]
    )()


@recipe
def spelled_activation(b, x):
    def same():
        return b.operand(x) if b.slips() else x

    def tanh_argument():
        if b.chance(0.3):
            return product(b, same(), 0.7978845608, b.Add(product(b, x, same(), 0.044715), 1.0))
        cube = b.Mul(b.Pow(same(), 3.0), 0.044715) if b.chance(0.5) else product(b, x, x, same(), 0.044715)
        return b.Mul(b.Add(x, cube), 0.7978845608)

    def relu6():
        return b.Clip(b.Add(same(), 3.0), b.usually(0.0, None, -1.0), b.usually(6.0, None))

    def sixth(y):
        return b.Div(y, 6.0) if b.chance(0.5) else b.Mul(y, 1 / 6)

    return b.choice(
        [
            lambda: halved(b, x, b.Add(b.Erf(b.Div(same(), 2**0.5)), 1.0)),
            lambda: halved(b, x, b.Add(b.Erf(b.Mul(same(), 0.5**0.5)), 1.0)),
            lambda: halved(b, x, b.Add(b.Tanh(tanh_argument()), 1.0)),
            lambda: b.Mul(x, b.Sigmoid(same())),
            lambda: b.Mul(x, b.Sigmoid(b.Mul(same(), b.choice([1.702, -1.0, 0.0])))),
            lambda: sixth(b.Mul(x, relu6())),
            lambda: b.Mul(x, sixth(relu6())),
            lambda: b.Mul(x, b.HardSigmoid(same(), alpha=b.choice([1 / 6, 0.2]), beta=b.usually(0.5, 0.4))),
            lambda: b.Mul(x, b.Tanh(b.Softplus(same()))),
        ]
    )()


def any_activation(b, x):
    return b.choice([activation, spelled_activation])(b, x)


def reduced(b, op, x, axes):
    return b.node(op, x, axes=b.usually(axes, b.axes(x), None), keepdims=b.usually(1, 0))


def maybe_square(b, x):
    """Only on equal sizes can a wrong axis pass for the right one."""
    require(x.rank > 0 and x.size > 0)
    return b.input([b.size(17) or 1] * b.randint(2, 3), x.dtype) if b.chance(0.3) else x


@recipe
def spelled_normalization(b, x):
    x = maybe_square(b, x)
    count = b.choice([1, 1, 1, b.randint(1, x.rank)])
    axes = [axis + b.choice([0, x.rank]) for axis in range(-count, 0)]
    y = b.Sub(x, reduced(b, "ReduceMean", x, axes)) if b.chance(0.6) else x
    slip, b.slip = b.slip, 0  # A negative variance would only give NaNs.
    square = b.Pow(y, 2.0) if b.chance(0.5) else b.Mul(y, y)
    b.slip = slip
    variance = reduced(b, "ReduceMean", square, axes)
    b.slip = 0
    variance = b.Add(variance, b.choice([1e-3, 0.1]))
    b.slip = slip
    y = b.choice(
        [
            lambda: b.Div(y, b.Sqrt(variance)),
            lambda: b.Mul(y, b.Reciprocal(b.Sqrt(variance))),
            lambda: b.Mul(y, b.Div(1.0, b.Sqrt(variance))),
            lambda: b.Mul(y, b.Pow(variance, -0.5)),
        ]
    )()
    for op in b.choice([[], ["Mul"], ["Mul", "Add"], ["Add", "Mul"], ["Mul", "Mul", "Add", "Add"]]):
        y = b.node(op, y, b.weights(b.usually(x.shape[-count:], b.broadcastable(y), (1,) * (y.rank + 1)), y))
    return y


@recipe
def spelled_group_norm(b, x):
    x = operators.image(b, x)
    require(x.size >= 8 * x.shape[0] * x.shape[1] > 0)
    groups = b.choice([count for count in range(1, x.shape[1] + 1) if x.shape[1] % count == 0])
    grouped = b.Reshape(x, [0, groups, -1])
    y = b.InstanceNormalization(grouped, b.weights([groups], x), b.weights([groups], x), epsilon=0.1)
    return epilogue(b, b.Reshape(y, b.Shape(x)), 1)


@recipe
def spelled_softmax(b, x):
    x = maybe_square(b, x)
    axes = [b.axis(x)]
    shifted = b.Sub(x, reduced(b, "ReduceMax", x, axes))
    powers = b.Exp(shifted)
    total = reduced(b, "ReduceSum", powers, axes)
    return b.Div(powers, total) if b.chance(0.5) else b.Sub(shifted, b.Log(total))


def epilogue(b, y, channel_axis):
    for _ in range(b.randint(1, 4)):
        along_channels = [1] * y.rank
        if y.rank:
            along_channels[channel_axis % y.rank] = y.shape[channel_axis % y.rank]
        shape = b.choice([(), along_channels, along_channels[1:], along_channels[-1:], b.broadcastable(y)])
        kind = b.randrange(9)
        if kind <= 1:
            y = b.node(b.choice(["Add", "Sub", "Mul"]), y, b.weights(shape, y))
        elif kind == 2:
            y = b.Div(y, b.positive(shape, y))
        elif kind == 3:
            y = b.attempt(operators.batch_norm, y) or y
        elif kind == 4:
            y = b.Add(y, b.operand(y) if b.chance(0.6) else b.input(y.shape, y.dtype))
        elif kind == 5:
            y = b.attempt(b.choice([operators.transpose, operators.reshape]), y) or y
            channel_axis = b.randrange(6)
        else:
            y = b.attempt(any_activation, y) or y
    return y


@recipe
def convolution_with_epilogue(b, x):
    x = operators.image(b, x)
    if b.chance(0.3):
        sides = [[0, b.usually(0, 1), *(b.usually(b.randint(0, 2), -1) for _ in x.shape[2:])] for _ in "be"]
        require(min(x.shape) > 2 or (x.size > 0 and min(sides[0] + sides[1]) >= 0))
        x = b.Pad(x, sides[0] + sides[1], b.usually(None, 0.0, 1.0), mode=b.usually("constant", "edge"))
    return epilogue(b, b.choice([convolution] * 4 + [operators.transposed_convolution])(b, x), 1)


@recipe
def matrix_product_with_epilogue(b, x):
    return epilogue(b, matrix_product(b, x), -1)


@recipe
def flattened_product(b, x):
    require(x.rank >= 2 and x.size > 0)
    rows = b.Flatten(x, axis=-1) if b.chance(0.3) else reshape_to(b, x, (x.size // x.shape[-1], x.shape[-1]))
    y = matrix_product(b, rows)
    require(y.rank == 2 and y.shape[0] == rows.shape[0])
    return reshape_to(b, y, (*b.usually(x.shape[:-1], x.shape[-2::-1]), y.shape[1]))


@recipe
def convolution_chain(b, x):
    x = y = operators.with_rank(b, x, 4, 30)
    layouts = [
        "pointwise depthwise pointwise",
        "pointwise depthwise gate pointwise",
        "depthwise pointwise depthwise",
        "dense pool pointwise",
        "dense depthwise pointwise mean",
        "pointwise pointwise pool",
        "gate pointwise mean",
    ]
    for kind in b.choice(layouts).split():
        require(y.rank == 4 and y.size > 0)
        if kind == "pool":
            y = b.MaxPool(y, **operators.window(b, y, (2, 3, 3), dilates=b.slips()))
        elif kind in ("gate", "mean"):
            mean = b.GlobalAveragePool(y) if b.chance(0.5) else reduced(b, "ReduceMean", y, [-1, 2])
            require(mean.rank == 4 or kind == "mean")
            y = mean if kind == "mean" else b.Mul(y, b.Sigmoid(convolution(b, mean, "pointwise", y.shape[1])))
        else:
            y = convolution(b, y, kind, x.shape[1] if kind == "pointwise" and b.chance(0.4) else None)
            y = b.Add(y, x) if y.shape == x.shape and b.chance(0.5) else y
            y = b.attempt(b.choice([any_activation, operators.batch_norm]), y) or y
    return y


def centred_convolution(b, x, channels, groups, sizes=(1, 3, 3, 5), stride=1):
    """Without a stride it keeps the image's size."""
    kernel = [b.choice(sizes)] * (x.rank - 2) if b.chance(0.8) else [b.choice(sizes) for _ in x.shape[2:]]
    dilation = b.usually(1, 2)
    before = [b.usually(size // 2, 0, size - 1) * dilation for size in kernel]
    pads = before + [(size - 1) * dilation - pad for size, pad in zip(kernel, before, strict=True)]
    shape = (channels, x.shape[1] // groups, *kernel)
    weights = b.weights(shape, x, math.prod(shape[1:]) ** -0.5)
    options = {"pads": pads, "strides": [stride] * len(kernel), "dilations": [dilation] * len(kernel)}
    return b.Conv(x, weights, b.weights([channels], x) if b.chance(0.6) else None, group=groups, **options)


@recipe
def parallel_branches(b, x):
    x = operators.image(b, x)
    require(x.size > 0)
    groups = b.choice([1, x.shape[1], *(x.shape[1] // size for size in (2, 4, 8) if x.shape[1] % size == 0)])
    channels, stride = b.choice([(x.shape[1], 1), (x.shape[1], 1), (2 * x.shape[1], b.choice([1, 2]))])
    branches = [centred_convolution(b, x, channels, groups, stride=stride) for _ in range(b.randint(1, 3))]
    if channels == x.shape[1]:
        branches += b.sample([x, b.attempt(operators.batch_norm, x) or x], b.randint(0, 2))
    return epilogue(b, functools.reduce(b.Add, b.sample(branches, len(branches))), 1)


@recipe
def shortcut_inside_a_chain(b, x):
    x = operators.with_rank(b, x, 4, 30)
    require(x.size > 0)
    kind = b.choice(["dense", "depthwise", "pointwise", "gate"])
    y = start = b.Mul(x, b.Sigmoid(b.GlobalAveragePool(x))) if kind == "gate" else convolution(b, x, kind)
    for kind in b.choice(["", "depthwise", "pointwise", "pointwise depthwise"]).split():
        if kind == "depthwise":
            y = centred_convolution(b, y, y.shape[1], y.shape[1])
        else:
            y = convolution(b, y, kind, y.shape[1] + b.size(40))
        y = b.attempt(any_activation, y) or y
    return b.Add(convolution(b, y, "pointwise", start.shape[1]), start)


@recipe
def joined_channels(b, x):
    x = convolution(b, operators.with_rank(b, x, 4, 30), "pointwise")
    require(x.size > 0)
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    makers = [
        lambda: b.node(b.choice(["MaxPool", "AveragePool"]), x, **window),
        lambda: b.Resize(convolution(b, x, "dense", x.shape[1]), None, None, list(x.shape), mode="linear"),
        lambda: centred_convolution(b, x, b.size(40) or 1, 1),
    ]
    return b.Concat(*(b.choice(makers)() for _ in range(b.randint(2, 3))), axis=1)


def linear(b, x, columns):
    y = b.MatMul(x, b.weights((x.shape[-1], columns), x, max(x.shape[-1], 1) ** -0.5))
    return b.Add(y, b.weights([columns], y)) if b.chance(0.5) else y


@recipe
def gated_feed_forward(b, x):
    require(x.rank > 0)
    width = b.size(70) or 1
    if b.chance(0.3):
        gate, other = b.Split(linear(b, x, 2 * width), split=[width, width], axis=-1, outputs=2)
    else:
        gate, other = linear(b, x, width), linear(b, x, b.usually(width, 1))
    return b.Mul(b.Mul(gate, b.Sigmoid(gate)) if b.chance(0.5) else any_activation(b, gate), other)


@recipe
def rotary(b, x):
    require(x.rank >= 2 and x.shape[-1] % 2 == 0 and x.size > 0)
    half = x.shape[-1] // 2
    if b.chance(0.3):
        low, high = b.Split(x, split=[half, half], axis=-1, outputs=2)
    else:
        low = b.Slice(x, *b.usually(([0], [half], [-1]), ([0], [2 * half], [-1], [2])))
        high = b.Slice(x, *b.usually(([half], [2**63 - 1], [-1]), ([-1], [half - 1], [-1], [-1])))
    low, high = b.usually((low, high), (high, low), (low, low))
    shapes = [b.usually(x.shape[-2:], b.broadcastable(x), (2, *x.shape)) for _ in range(2)]
    cos, sin = [b.given(b.normal(shape, x.dtype)) for shape in shapes]
    return b.Add(b.Mul(x, cos), b.Mul(b.Concat(b.Neg(high), low, axis=-1), sin))


def masked(b, scores):
    """Some rows may hide every key, behind a finite number."""
    shape = b.choice([scores.shape[-2:], b.broadcastable(scores), scores.shape])
    shape = b.usually(shape, (2, *scores.shape))
    keep = b.normal(shape) > -0.7
    if len(shape) >= 2 and b.chance(0.4):
        keep = np.tril(np.ones(shape, bool), max(shape[-1] - shape[-2], 0))
    fill = b.choice([-1e4, float(np.finfo(scores.dtype).min), -math.inf, -2.0])
    if fill == -math.inf and shape and keep.size:
        keep[..., 0] = True
    fill = b.constant(fill if shape else -1e4, scores.dtype)
    return b.choice(
        [
            lambda: b.Add(scores, b.given(np.where(keep, 0, fill.value).astype(scores.dtype))),
            lambda: b.Add(scores, b.given(b.normal(shape, scores.dtype))),
            lambda: b.Where(b.given(np.asarray(keep)), scores, fill),
            lambda: b.Where(b.given(np.asarray(~keep)), fill, scores),
        ]
    )()


def attention_operands(b, x):
    """Queries, keys and values, as (batch, heads, length, depth). Keys may be longer and have fewer heads."""
    batch, length, _ = x.shape
    shared, repeats, depth = b.randint(1, 3), b.choice([1, 1, 2, 3]), b.size(48) or 1
    past = b.choice([0, 0, b.size(70)])
    turns = depth % 2 == 0 and b.chance(0.4)
    operands = []
    for index, heads in enumerate([shared * repeats, shared, shared]):
        size = depth if index < 2 or b.chance(0.8) else b.size(20) or 1
        y = reshape_to(b, linear(b, x, heads * size), (batch, length, heads, size))
        y = b.Transpose(y, perm=[0, 2, 1, 3])
        y = rotary(b, y) if turns and index < 2 else y
        if index > 0 and past:
            y = b.Concat(b.input((batch, heads, past, size), x.dtype), y, axis=2)
        if index > 0 and repeats > 1:
            require(y.rank == 4)
            axis = b.usually(2, 1)
            counts = [repeats if each == axis else 1 for each in range(5)]
            wide = b.node(b.choice(["Expand", "Tile"]), b.Unsqueeze(y, axes=[axis]), counts)
            y = reshape_to(b, wide, (batch, heads * repeats, *y.shape[2:]))
        operands.append(y)
    return operands


@recipe
def attention(b, x):
    x = operators.with_rank(b, x, 3, b.choice([12, 70]))
    if b.chance(0.3):
        leading = [b.size(3) for _ in range(b.randint(0, 3))]
        length, depth = b.size(70), b.size(40)
        shapes = [(b.usually(b.size(70), length), depth), (length, depth), (length, b.size(40))]
        stacks = [[b.choice([size, size, size, 1]) for size in leading] for _ in shapes]
        query, key, value = [b.input((*s, *m), x.dtype) for s, m in zip(stacks, shapes, strict=True)]
    else:
        query, key, value = attention_operands(b, x)
    heads = query.shape[:-2]
    flat = len(heads) == 2 and heads == key.shape[:-2] == value.shape[:-2] and b.chance(0.25)
    if flat:
        query, key, value = [reshape_to(b, y, (math.prod(heads), *y.shape[2:])) for y in (query, key, value)]

    def scaled(y):
        factor = b.usually(b.choice([0.3, 0.125]), -0.5, 0.0)
        return b.Mul(y, factor) if b.chance(0.5) or factor == 0 else b.Div(y, 1 / factor)

    key = b.Transpose(key, perm=[*range(key.rank - 2), key.rank - 1, key.rank - 2])
    scores = b.MatMul(*[scaled(y) if b.chance(0.3) else y for y in (query, key)])
    for step in b.choices(["scale", "mask", "cap", "regroup", "cast"], [5, 5, 1, 2, 1], k=b.randint(0, 4)):
        if step == "regroup" and flat and scores.rank == 3:
            inner = masked(b, reshape_to(b, scores, (*b.usually(heads, heads[::-1]), *scores.shape[1:])))
            require(inner.size == scores.size)
            scores = reshape_to(b, inner, scores.shape)
        elif step == "cap":
            scores = b.Mul(b.Tanh(b.Div(scores, 4.0)), 4.0)
        elif step == "cast":
            scores = b.Cast(scores, to=b.usually(TensorProto.FLOAT, TensorProto.FLOAT16))
        else:
            scores = scaled(scores) if step == "scale" else masked(b, scores)
    weights = b.Softmax(scores, axis=b.usually(-1, -2, 1))
    weights = b.Where(b.IsNaN(weights), b.usually(0.0, 1.0), weights) if b.chance(0.2) else weights
    y = b.MatMul(weights if weights.dtype == x.dtype else b.Cast(weights, to=x.code), value)
    if y.rank == 4 and b.chance(0.7):
        y = b.Transpose(y, perm=[0, 2, 1, 3])
        y = reshape_to(b, y, (*y.shape[:2], y.shape[2] * y.shape[3]))
    return y


@recipe
def einsum_layer(b, x):
    """A layer whose channels are split into heads, with its weights in any order."""
    require(1 <= x.rank <= 4 and x.size > 0)
    left = "abcd"[: x.rank]
    sizes = dict(zip(left, x.shape, strict=True)) | {"h": b.size(4) or 1, "k": b.size(20) or 1}
    kept = b.randint(max(x.rank - 2, 0), x.rank - 1)
    right, result = "".join(b.sample(left[kept:] + "hk", x.rank - kept + 2)), left[:kept] + "hk"
    weights = b.weights([sizes[letter] for letter in right], x, math.prod(x.shape[kept:]) ** -0.5)
    y = b.Einsum(
        x, weights, equation=f"{left},{right}->{result}", result=[sizes[letter] for letter in result]
    )
    y = b.node(b.choice(["Add", "Mul"]), y, b.weights(b.usually(y.shape[-2:], b.broadcastable(y)), y))
    return epilogue(b, y, -1)


@recipe
def lookup(b, x):
    rows, columns = b.size(30) or 1, b.size(40)
    table = b.weights((rows, columns), x)
    shape = [b.size(9) for _ in range(b.randint(0, 2))]
    if b.chance(0.5):
        indices = b.fed(b.numpy.integers(-2, rows + 2, (*shape, b.usually(1, rows))))
        keys = np.arange(rows)[:: b.usually(1, -1)].reshape(b.usually((-1,), (1, -1), (1, 1, 1, 1, -1)))
        y = b.MatMul(b.Cast(b.Equal(indices, keys), to=x.code), table)
    else:
        axis = b.usually(0, 1, -2, -1)
        require(table.size > 0)
        indices = b.numpy.integers(-table.shape[axis], table.shape[axis], shape)
        y = b.Gather(table, b.fed(np.asarray(indices)), axis=axis)
    return epilogue(b, y, -1)


@recipe
def joined_branches(b, x):
    """Parts of a concatenation are made in place, if nothing else needs them there."""
    x = operators.with_rank(b, x, 4, 20)
    require(x.size > 0)
    parts = [convolution(b, x, "pointwise")]
    for _ in range(b.randint(1, 3)):
        source = b.choice([x, *parts])
        require(source.rank == 4)
        same = {"kernel_shape": [3, 3], "pads": [1] * 4}
        depth = source.shape[1]
        kind = b.randrange(6)
        if kind == 0:
            y = b.node(b.choice(["MaxPool", "AveragePool"]), source, **same)
        elif kind == 1:
            y = b.Conv(source, b.weights((depth, 1, 3, 3), x, 0.3), group=depth, **same)
        elif kind == 2:
            y = b.Conv(source, b.weights((b.size(40) or 1, depth, 3, 3), x, (9 * depth) ** -0.5), **same)
        elif kind == 3 and min(source.shape[2:]) > 1:
            y = b.Resize(b.MaxPool(source, kernel_shape=[2, 2], strides=[2, 2]), sizes=source.shape)
        else:
            y = convolution(b, source, "pointwise") if kind == 4 else source
        parts.append((b.attempt(any_activation, y) or y) if b.chance(0.5) else y)
    b.shuffle(parts)
    b.exposed += [b.Neg(part) for part in parts if b.chance(0.1)]
    return b.Concat(*parts, axis=1)


@recipe
def twins(b, x):
    """Nodes that are the same, or nearly so, and may be merged."""
    kind, state = b.choice(operators.RECIPES[:12]), b.getstate()
    b.exposed.append(kind(b, x))
    if b.chance(0.5):
        b.setstate(state)
    return kind(b, x)


@recipe
def attention_operator(b, x):
    batch, shared, length, depth = b.size(2) or 1, b.randint(1, 3), b.size(40) or 1, b.size(48) or 1
    heads, keys, past = shared * b.choice([1, 1, 3]), b.choice([length, b.size(70) or 1]), b.size(40)
    sizes = [(heads, length), (shared, keys), (shared, keys), (shared, past), (shared, past)]
    query, key, value, *cache = [b.input((batch, *pair, depth), x.dtype) for pair in sizes]
    cache = cache if b.chance(0.4) else []
    mask = b.normal((length, keys + past * bool(cache)), x.dtype)
    mask = b.choice([None, mask, (mask > -1) | (np.arange(mask.shape[1]) == 0)])
    options = {"is_causal": int(keys == length and b.chance(0.5)), "scale": b.choice([None, 0.2])}
    y = b.Attention(query, key, value, mask, *cache, outputs=3 if cache else 1, **options)
    b.exposed += y[1:] if cache else []
    return y[0] if cache else y
