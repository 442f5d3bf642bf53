"""Rules for quantised operators. A value near the border between two codes may get either."""

from dataclasses import replace

import numpy as np

from tests.random_graphs.bounds import Bounds, either
from tests.random_graphs.reference.layers import convolution, matmul
from tests.random_graphs.reference.reductions import largest
from tests.random_graphs.reference.rules import along, rule


def typed(x, dtype):
    return replace(x, dtype=np.dtype(dtype))


def saturated(codes, dtype):
    """The code for a NaN may be any."""
    limits, codes = np.iinfo(dtype), codes.forgotten(np.isnan(codes.low))
    return Bounds(
        *(np.asarray(end.clip(limits.min, limits.max)) for end in (codes.low, codes.high)), np.dtype(dtype)
    )


@rule("QuantizeLinear")
def quantize(x, scale, zero):
    return saturated(typed((x / scale).rising(np.rint), np.int32) + zero, zero.dtype)


def centred(codes, zero, axis):
    codes = typed(codes, np.int32)
    return codes - (along(axis, zero, codes) if zero.rank else zero) if zero else codes


@rule("DequantizeLinear")
def dequantize(codes, scale, zero, axis=1):
    return typed(centred(codes, zero, axis), scale.dtype) * (
        along(axis, scale, codes) if scale.rank else scale
    )


@rule("DynamicQuantizeLinear")
def quantize_dynamically(x):
    most, least = (largest(side, tuple(range(x.rank))).clipped(least=0).reshape(()) for side in (x, -x))
    scale = (most + least) / 255
    if scale.low == 0:  # ONNX does not say what scale zeros get.
        scale = either(scale, x.like(1))
    zero = saturated((least / scale).rising(np.rint), np.uint8)
    return quantize(x, scale, zero), scale, zero


@rule("MatMulInteger")
def integer_matmul(a, b, a_zero=None, b_zero=None):
    return matmul(centred(a, a_zero, 0), centred(b, b_zero, -1))


@rule("ConvInteger")
def integer_convolution(x, weights, x_zero, weights_zero, **options):
    return convolution(centred(x, x_zero, 1), centred(weights, weights_zero, 0), **options)


@rule("QLinearMatMul")
def quantized_matmul(a, a_scale, a_zero, b, b_scale, b_zero, scale, zero):
    return quantize(typed(integer_matmul(a, b, a_zero, b_zero), np.float32) * a_scale * b_scale, scale, zero)


@rule("QLinearConv")
def quantized_convolution(x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias=None, **options):
    sums = integer_convolution(x, w, x_zero, w_zero, bias=bias, **options)
    return quantize(typed(sums, np.float32) * x_scale * along(1, w_scale, sums), scale, zero)
