"""Recipes for computations that a careless shortcut gets wrong, each with the data that shows it."""

import math

import numpy as np

from tests.random_graphs import data
from tests.random_graphs.builder import MAX_ELEMENTS, require
from tests.random_graphs.operators import matrix_product, recipe
from tests.random_graphs.patterns import epilogue

# Between them, these take every form of Winograd's method.
WIDE_WINDOWS = [(3, 3), (3, 3), (3, 3), (5, 5), (5, 5), (3,), (5,), (7,), (1, 7), (7, 1), (3, 3, 3)]


def wide_image(b, x, kernel, kind):
    require(x.dtype != np.float64)  # It has only the plain kernel, which is slow.
    sides = {1: (40, 200), 2: b.choice([(5, 10), (10, 22)]), 3: (4, 7)}[len(kernel)]
    # With many channels and few tiles, only some of the transformed weights are stored.
    channels = 100 if kernel == (3, 3) and sides == (5, 10) else b.choice([32, 48, 57])
    shape = (b.choice([1, 1, 1, 2]), channels, *(b.randint(*sides) for _ in kernel))
    return b.input(shape, x.dtype, kind=kind)


def wide_options(b, kernel):
    """Centred or causal, sometimes dilated."""
    dilation = b.choice([1, 1, 1, 1, 2])
    reach = [(size - 1) * dilation for size in kernel]
    pads = reach + [0] * len(kernel) if b.chance(0.3) else [each // 2 for each in reach * 2]
    return {"kernel_shape": kernel, "pads": pads, "dilations": [dilation] * len(kernel)}


@recipe
def wide_convolution(b, x):
    """Enough channels for Winograd's method, which mixes the inputs of neighbouring windows."""
    kernel, kind = b.choice(WIDE_WINDOWS), b.choice([*data.KINDS, data.masked, data.with_outliers])
    y = wide_image(b, x, kernel, kind)
    for _ in range(b.choice([1, 1, 2])):
        shape = (y.shape[1] + b.choice([0, 0, -7]), y.shape[1], *kernel)
        weights = b.weights(shape, y, math.prod(shape[1:]) ** -0.5, whole=kind is data.whole)
        y = b.Conv(y, weights, b.weights(shape[:1], y) if b.chance(0.3) else None, **wide_options(b, kernel))
        y = b.Relu(y) if b.chance(0.4) else y
    return epilogue(b, y, 1) if b.chance(0.3) else y


@recipe
def partial_convolution(b, x):
    """Divides by the number of valid pixels in a window, unless there is none."""
    kernel = b.choice(WIDE_WINDOWS)
    image, options = wide_image(b, x, kernel, None), wide_options(b, kernel)
    valid = b.fed(data.masked(b, np.ones(image.shape)).astype(x.dtype))
    shape = (32, image.shape[1], *kernel)
    count = b.Conv(valid, np.ones(shape, x.dtype), **options)
    empty = b.Equal(count, 0.0)
    y = b.Conv(b.Mul(image, valid), b.weights(shape, x), **options)
    return b.Where(empty, 0.0, b.Div(y, b.Where(empty, 1.0, count)))


@recipe
def cancelling_offsets(b, x):
    """Adding 1.5 * 2**23 and taking it off again rounds to whole numbers."""
    require(x.dtype == np.float32)
    y = matrix_product(b, x) if b.chance(0.8) else x
    offset = b.choice([1.5 * 2**23, 1.5 * 2**23, 1.5 * 2**26, 1e4])
    y = b.Add(y, offset)
    return b.Sub(y, offset) if b.chance(0.5) else b.Add(y, -offset)


@recipe
def far_tail(b, x):
    """Powers that are subnormal, and their logarithms."""
    require(x.rank > 0)
    exponents = b.Sub(b.Mul(b.Tanh(x), 55.0), 55.0)
    y = b.Softmax(exponents, axis=b.axis(x)) if b.chance(0.5) else b.Exp(exponents)
    return b.Mul(b.Log(y), 0.02)


@recipe
def unit_length(b, x):
    """A norm whose inner squares or sums may pass 65504, while its input and its result do not."""
    y = b.input(
        (b.size(4) or 1, b.choice([4, 96, 1536]), *[3] * b.randint(0, 1)), x.dtype, b.choice([8, 300])
    )
    y = b.Sub(y, b.ReduceMean(y, axes=[1])) if b.chance(0.4) else y
    square = b.Mul(y, y) if b.chance(0.5) else b.Pow(y, 2.0)
    total = b.choice(
        [
            lambda: b.ReduceSum(square, axes=[1]),
            lambda: b.ReduceMean(square, axes=[1]),
            lambda: b.Mul(b.ReduceSum(square, axes=[1]), 1 / y.shape[1]),
        ]
    )()
    length = b.Sqrt(b.Max(total, 1e-3) if b.chance(0.3) else total)
    return b.Div(y, length) if b.chance(0.5) else b.Mul(y, b.Reciprocal(length))


@recipe
def deep_sum(b, x):
    """Terms of one sign and few values, whose roundings do not cancel."""
    lines = b.choice([1, 2, 3])
    depth, axis = b.randint(MAX_ELEMENTS // 4, MAX_ELEMENTS) // lines, b.randrange(2)
    terms = b.numpy.choice(b.numpy.uniform(0.01, 0.3, b.randint(1, 2)), (lines, depth)).astype(x.dtype)
    y = b.fed(terms if axis else terms.T.copy())
    return b.choice(
        [
            lambda: b.node(
                b.choice(["ReduceSum", "ReduceMean", "ReduceL2", "ReduceLogSumExp"]), y, axes=[axis]
            ),
            lambda: b.ReduceMax(b.Softmax(y, axis=axis), axes=[axis]),
            lambda: b.MatMul(*[y, b.Transpose(y)][:: 1 if axis else -1]),
            lambda: b.Gemm(y, np.full((depth, b.randint(1, 2)), 0.1, x.dtype), transA=1 - axis),
        ]
    )()
