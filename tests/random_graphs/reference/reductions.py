"""Rules for operators that work along axes: reductions, rankings, softmax and normalisations."""

import functools
import math

import numpy as np

from tests.random_graphs.bounds import Bounds, either
from tests.random_graphs.reference.elementwise import exp, log, sqrt
from tests.random_graphs.reference.rules import RULES, along, integers, rule


def count(x, axes):
    return math.prod(x.shape[axis] for axis in axes)


def total(x, axes):
    return x.summed(lambda array: array.sum(axes, keepdims=True), count(x, axes))


def mean(x, axes):
    return total(x, axes) / count(x, axes)


def picked(x, pick):
    """`pick` takes maxima of an array. ONNX does not say whether a NaN is one."""
    result = x.moved(pick)
    return result if x.finite else result.forgotten(pick(x.maybe_nan * 1.0) > 0)


def largest(x, axes):
    return picked(x, lambda array: array.max(axes, keepdims=True, initial=-np.inf))


def shifted(x, axes):
    """The tensor less its largest values, and the sum of the powers of that."""
    x = (x - x.moved(lambda array: array.max(axes, keepdims=True, initial=-np.inf))).clipped(most=0)
    return x, total(exp(x), axes).clipped(least=1)


def log_sum_exp(x, axes):
    peak = largest(x, axes)
    infinite = np.isinf(peak.low) | np.isinf(peak.high)  # Whether that gives NaN depends on the method.
    return (log(shifted(x, axes)[1]) + peak).forgotten(infinite)


@rule("Softmax")
def softmax(x, axis):
    x, powers = shifted(x, (axis,))
    return exp(x) / powers


@rule("LogSoftmax")
def log_softmax(x, axis):
    x, powers = shifted(x, (axis,))
    return x - log(powers)


REDUCTIONS = {
    "L1": lambda x, axes: total(abs(x), axes),
    "L2": lambda x, axes: sqrt(total(x * x, axes)),
    "LogSumExp": log_sum_exp,
    "Max": largest,
    "Mean": mean,
    "Min": lambda x, axes: -largest(-x, axes),
    "Sum": total,
    "SumSquare": lambda x, axes: total(x * x, axes),
}


def reduce(function, x, axes=None, keepdims=1):
    axes = tuple(range(x.rank) if axes is None else np.unique(integers(axes) % max(x.rank, 1)))
    result = function(x, axes)
    result = result if x.dtype.kind == "f" else result.rising(np.trunc)
    return result if keepdims else result.moved(lambda array: array.squeeze(axes))


RULES |= {f"Reduce{kind}": functools.partial(reduce, function) for kind, function in REDUCTIONS.items()}
RULES["GlobalAveragePool"] = lambda x: mean(x, tuple(range(2, x.rank)))
RULES["GlobalMaxPool"] = lambda x: largest(x, tuple(range(2, x.rank)))
RULES["ArgMin"] = lambda x, axis: arg_max(-x, axis)


@rule("CumSum")
def cumulative_sum(x, axis, exclusive, reverse):
    axis = int(integers(axis))

    def add_up(array):
        array = np.moveaxis(array, axis, 0)[:: -1 if reverse else 1]
        sums = np.concatenate([np.zeros_like(array[:1]), array.cumsum(0)])
        return np.moveaxis((sums[:-1] if exclusive else sums[1:])[:: -1 if reverse else 1], 0, axis)

    return x.summed(add_up, x.shape[axis])


@rule("ArgMax")
def arg_max(x, axis):
    candidates = x.high >= x.low.max(axis, keepdims=True)
    first = candidates.argmax(axis, keepdims=True)
    last = first if x.exact else x.shape[axis] - 1 - np.flip(candidates, axis).argmax(axis, keepdims=True)
    return either(Bounds.of(first), Bounds.of(last)).forgotten(x.maybe_nan.any(axis, keepdims=True))


@rule("TopK")
def top_k(x, k, axis, largest):
    ranked, first = -x if largest else x, range(integers(k)[0])
    values = ranked.moved(lambda array: np.sort(array, axis).take(first, axis))
    indices = Bounds.of(np.argsort(ranked.low, axis, kind="stable").take(first, axis))
    unordered = x.maybe_nan.any(axis, keepdims=True)
    return (-values if largest else values).forgotten(unordered), indices.forgotten(unordered | (not x.exact))


@rule("LpNormalization")
def lp_normalization(x, axis, p):
    return x / REDUCTIONS[f"L{p}"](x, (axis,))


@rule("RMSNormalization")
def rms_normalization(x, scale, axis, epsilon):
    return x / sqrt(mean(x * x, tuple(range(axis % x.rank, x.rank))) + epsilon) * scale


@rule("LayerNormalization")
def layer_normalization(x, scale, bias=0, *, axis, epsilon):
    centred = x - mean(x, tuple(range(axis % x.rank, x.rank)))
    return rms_normalization(centred, scale, axis, epsilon) + bias


@rule("GroupNormalization")
def group_normalization(x, scale, bias, num_groups, epsilon):
    groups = x.reshape(x.shape[0], num_groups, count(x, range(1, x.rank)) // num_groups)
    y = layer_normalization(groups, 1, axis=2, epsilon=epsilon).reshape(x.shape)
    return y * along(1, scale, x) + along(1, bias, x)


@rule("InstanceNormalization")
def instance_normalization(x, scale, bias, epsilon):
    return group_normalization(x, scale, bias, x.shape[1], epsilon)


@rule("BatchNormalization")
def batch_normalization(x, scale, bias, mean, variance, epsilon=1e-5):
    """As one multiplication and one addition, which allows for more than the definition's order does."""
    factor = scale / sqrt(variance + epsilon)
    return x * along(1, factor, x) + along(1, bias - mean * factor, x)
