"""Recipes for quantised graphs: around float operators, in operator form, and dynamic."""

import math

import numpy as np

from tests.random_graphs import operators
from tests.random_graphs.builder import MAX_ELEMENTS, require
from tests.random_graphs.operators import recipe
from tests.random_graphs.patterns import epilogue, masked


def encoding(b):
    """A scale and a zero point."""
    zero = b.choice([np.uint8(0), np.uint8(128), np.uint8(77), np.int8(0), np.int8(-128), np.int8(9)])
    return np.float32(b.choice([0.0207, 0.0513, 0.0131])), zero


def quantized(b, x, how=None):
    scale, zero = how or encoding(b)
    return b.DequantizeLinear(b.QuantizeLinear(x, scale, zero), b.usually(scale, np.float32(0.03)), zero)


def weights(b, shape, axis):
    """Bytes, scales and zero points."""
    channels = shape[axis : axis + 1] if b.chance(0.6) else ()
    require(math.prod(shape) <= 3 * MAX_ELEMENTS * b.growth)
    depth = math.prod(shape) // shape[axis]
    dtype, low = b.choice([(np.int8, -128), (np.int8, -128), (np.uint8, 0)])
    return (
        b.numpy.integers(low, low + 256, shape).astype(dtype),
        np.asarray(b.numpy.uniform(0.5, 2, channels) / 74 / depth**0.5, np.float32),
        np.full(channels, low + 128 + b.choice([0, 0, 5]), dtype),
    )


def dequantized_weights(b, shape, axis):
    axis = b.usually(axis, 1 - axis)
    return b.DequantizeLinear(*weights(b, shape, axis), axis=axis)


def filters(b, x, channels):
    """The shape of a convolution's weights, and its attributes."""
    groups = b.choice([1, 1, x.shape[1]])
    options = b.choice([operators.window(b, x), {"kernel_shape": [1] * (x.rank - 2)}]) | {"group": groups}
    return (channels if groups == 1 else groups, x.shape[1] // groups, *options["kernel_shape"]), options


def float_product(b, x):
    if x.rank in (3, 4) and b.chance(0.7):
        shape, options = filters(b, x, b.choice([x.shape[1], b.size(70) or 1]))
        bias = b.weights(shape[:1], x) if b.chance(0.5) else None
        return b.Conv(x, dequantized_weights(b, shape, 0), bias, **options)
    shape = (b.choice([x.shape[-1], b.size(70) or 1]), x.shape[-1])
    if x.rank == 2 and b.chance(0.5):
        return b.Gemm(x, dequantized_weights(b, shape, 0), b.weights(shape[:1], x), transB=1)
    if b.chance(0.3):
        return b.MatMul(x, b.Transpose(dequantized_weights(b, shape, 0)))
    return b.MatMul(x, dequantized_weights(b, shape[::-1], 1))


@recipe
def around_float_operators(b, x):
    require(x.dtype == np.float32 and b.opset >= 13)
    how = encoding(b)
    y = quantized(b, operators.image(b, x) if b.chance(0.4) else x, how)
    for _ in range(b.randint(1, 3)):
        require(y.rank > 0 and y.size > 0)
        if b.chance(0.3):
            movers = ["pooling", "transpose", "concat", "reshape", "slicing", "gather", "resampling", "pad"]
            y = quantized(b, getattr(operators, b.choice(movers))(b, y), b.usually(how, None))
            continue
        z = float_product(b, y)
        z = epilogue(b, z, b.choice([1, -1])) if b.chance(0.3) else z
        if b.chance(0.3):
            bias = (z.shape[1], *[1] * (z.rank - 2)) if z.rank > 2 and b.chance(0.5) else z.shape[-1:]
            z = b.Add(quantized(b, z), b.weights(bias, z))
        if b.chance(0.4):
            z = b.Add(quantized(b, z), y if y.shape == z.shape else quantized(b, b.operand(z)))
        how = encoding(b)
        y = quantized(b, b.choice([z, z, b.Relu(z), b.Clip(z, -0.3, 1.0)]), how)
    return y


def perhaps_quantized(b, x, share=0.7):
    return quantized(b, x) if b.chance(share) else x


@recipe
def between_products(b, x):
    require(x.dtype == np.float32 and b.opset >= 13 and x.rank > 0 and x.size > 0)
    y = quantized(b, operators.image(b, x) if b.chance(0.4) else x)
    if b.chance(0.4):
        y = perhaps_quantized(b, b.choice([b.Add, b.Mul])(y, perhaps_quantized(b, b.operand(y))))
    y = b.choice(
        [
            lambda: operators.normalization(b, y),
            lambda: operators.batch_norm(b, y),
            lambda: operators.pooling(b, y),
            lambda: b.Softmax(y, axis=b.usually(-1, 0)),
            lambda: b.GlobalAveragePool(y),
        ]
    )()
    return perhaps_quantized(b, b.Relu(y) if b.chance(0.3) else y)


@recipe
def quantized_attention(b, x):
    require(x.dtype == np.float32 and b.opset >= 13)
    leading = [b.size(3) for _ in range(b.randint(0, 2))]
    keys, depth = b.size(70), b.size(40)
    query, key, value = [
        quantized(b, b.input((*[b.choice([size, size, size, 1]) for size in leading], *matrix), x.dtype, 0.7))
        for matrix in [(b.size(70), depth), (keys, depth), (keys, b.size(40))]
    ]
    key = b.Transpose(key, perm=[*range(key.rank - 2), key.rank - 1, key.rank - 2])
    scores = perhaps_quantized(b, b.MatMul(query, key))
    for _ in range(b.randint(0, 2)):
        scores = perhaps_quantized(b, masked(b, scores) if b.chance(0.6) else b.Mul(scores, 0.3), 0.4)
    weights = quantized(b, b.Softmax(scores, axis=b.usually(-1, -2)), (np.float32(1 / 255), np.uint8(0)))
    return perhaps_quantized(b, b.MatMul(perhaps_quantized(b, weights, 0.2), value))


@recipe
def operator_form(b, x):
    require(x.dtype == np.float32 and x.rank >= 2 and x.size > 0)
    before, after = encoding(b), encoding(b)
    codes = b.QuantizeLinear(x, *before)
    if x.rank > 2 and b.chance(0.7):
        shape, options = filters(b, x, b.size(70) or 1)
        stored = weights(b, shape, 0)
        # No oracle has the other combinations on other ranks.
        require(x.rank == 4 or before[1].dtype == after[1].dtype in (np.uint8, stored[0].dtype))
        bias = b.numpy.integers(-999, 999, shape[0]).astype(np.int32) if b.chance(0.5) else None
        y = b.QLinearConv(codes, *before, *stored, *after, bias, **options)
    else:
        y = b.QLinearMatMul(codes, *before, *weights(b, (x.shape[-1], b.size(70) or 1), 1), *after)
    return b.DequantizeLinear(y, *after)


@recipe
def dynamic(b, x):
    require(x.dtype == np.float32 and x.rank >= 2 and x.size > 0)
    codes, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
    if x.rank > 2 and b.chance(0.3):
        shape, options = filters(b, x, b.size(40) or 1)
        stored, factor, offset = weights(b, shape, 0)
        sums = b.ConvInteger(codes, stored, zero, offset.flat[0], **options)
        factor = factor.reshape(-1, *[1] * (x.rank - 2))
    else:
        stored, factor, offset = weights(b, (x.shape[-1], b.size(70) or 1), 1)
        sums = b.MatMulInteger(codes, stored, b.usually(zero, None), offset)
    y = b.Mul(b.Cast(sums, to=x.code), b.Mul(scale, factor))
    return epilogue(b, y, -1) if b.chance(0.6) else y
