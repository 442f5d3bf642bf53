"""Rules for arithmetic, activations, comparisons and casts."""

import functools
import math
import operator
from dataclasses import replace

import numpy as np
from onnx import helper

from tests.random_graphs.bounds import ARITHMETIC, FUNCTION, HALF, Bounds, at_corners, between, either, moved
from tests.random_graphs.reference.rules import RULES, rule

APPROXIMATED = {
    "Asin": np.arcsin,
    "Atan": np.arctan,
    "Erf": lambda x: np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape),
    "Exp": np.exp,
    "Log": np.log,
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
STEPS = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint}

RULES |= {op: lambda x, f=f: x.approximated(f) for op, f in APPROXIMATED.items()}
RULES |= {op: lambda x, f=f: x.tightened().rising(f) for op, f in STEPS.items()}
exp, log, softplus, sqrt, tanh = (RULES[op] for op in ("Exp", "Log", "Softplus", "Sqrt", "Tanh"))


@rule("Add")
def add(a, b):
    """Opposite infinities give NaN, but one of them if they come from branches whose weights were merged."""
    total = a + b
    return total if total.finite else total.forgotten(np.isnan(total.low) & np.isinf(a.low) & np.isinf(b.low))


@rule("Sigmoid")
def sigmoid(x):
    return (1 / (1 + exp(-x))).flushable()


@rule("HardSigmoid")
def hard_sigmoid(x, alpha=0.2, beta=0.5):
    return (x * alpha + beta).clipped(0, 1)


@rule("Gelu")
def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(x * (1 + x * x * 0.044715) * (2 / np.pi) ** 0.5))
    return x * 0.5 * (1 + RULES["Erf"](x * 0.5**0.5))


@rule("Where")
def where(condition, a, b):
    result = moved(functools.partial(np.where, condition.low > 0), a, b)
    unsure = condition.low != condition.high
    return moved(functools.partial(np.where, unsure), either(a, b), result) if unsure.any() else result


@rule("Less")
def less(a, b, order=np.less):
    a, b = a.tightened(), b.tightened()
    return truth(order(a.high, b.low), order(a.low, b.high), a, b)


def truth(surely, possibly, *operands):
    for x in operands:
        if not x.finite:
            surely, possibly = surely & ~x.unknown, possibly | x.unknown
    return Bounds(np.asarray(surely, np.float64), np.asarray(possibly, np.float64), np.dtype(bool))


def at_most(a, b):
    return less(a, b, np.less_equal)


def both(a, b):
    return moved(np.minimum, a, b)


def negation(a):
    return truth(a.high == 0, a.low == 0)


def equal(a, b):
    return both(at_most(a, b), at_most(b, a))


def rectified(x, below):
    """x where it is positive, and elsewhere a function of it that is 0 at 0."""
    return where(less(x, x.like(0)), below(x.clipped(most=0)), x)


@rule("Elu")
def elu(x, alpha=1.0):
    return rectified(x, lambda x: (exp(x) - 1) * alpha)


@rule("Clip")
def clip(x, least=None, most=None):
    x = x if least is None else extreme(np.maximum, x, least)
    return x if most is None else extreme(np.minimum, x, most)


def extreme(pick, *tensors):
    return functools.reduce(lambda a, b: between(pick(a.low, b.low), pick(a.high, b.high), a, b), tensors)


def total(*tensors):
    terms = moved(lambda *arrays: np.stack(np.broadcast_arrays(*arrays)), *tensors)
    return terms.summed(lambda array: array.sum(0), len(tensors))


def wave(function, x):
    """For Sin and Cos, whose slope is at most 1."""
    x = x.widened(ARITHMETIC)
    middle, radius = function(x.low / 2 + x.high / 2), np.nan_to_num(x.high / 2 - x.low / 2)
    result = between(middle - radius, middle + radius, x).clipped(-1, 1).rounded(FUNCTION)
    return result.forgotten(np.isinf(x.high - x.low))


@rule("Pow")
def power(x, exponent):
    x = x.widened(ARITHMETIC)
    nearest_zero = x.like(np.clip(0, x.low, x.high))
    return either(*(at_corners(np.power, base, exponent) for base in (x, nearest_zero))).rounded(FUNCTION)


@rule("Div")
def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a / b).rising(np.trunc)


def only_where_sure(function, a, b):
    """For a function of integers that jumps about."""
    sure = (a.low == a.high) & (b.low == b.high)
    operands = [np.where(sure, x.low, 1).astype(np.int64) for x in (a, b)]
    return a.like(function(*operands)).forgotten(~sure)


@rule("Cast")
def cast(x, to):
    dtype, x = helper.tensor_dtype_to_np_dtype(to), x.tightened()
    if dtype.kind == "b":
        return negation(equal(x, x.like(0)))
    if dtype.kind != "f":
        return replace(x.rising(np.trunc), dtype=dtype)
    result = replace(x, dtype=dtype, made_of_whole=x.whole)
    if dtype == np.float16:
        return result.overflowing(HALF.largest)
    if dtype == np.float32 and x.dtype.itemsize >= 4 and x.dtype != dtype:
        return result.rounded(1)
    return result


RULES |= {
    "Abs": abs,
    "And": both,
    "BitwiseXor": functools.partial(only_where_sure, np.bitwise_xor),
    "CastLike": lambda x, other: cast(x, helper.np_dtype_to_tensor_dtype(other.dtype)),
    "Celu": lambda x, alpha=1.0: rectified(x, lambda x: (exp(x / alpha) - 1) * alpha),
    "Cos": functools.partial(wave, np.cos),
    "Cosh": lambda x: abs(x).approximated(np.cosh),
    "Equal": equal,
    "Greater": lambda a, b: less(b, a),
    "GreaterOrEqual": lambda a, b: at_most(b, a),
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6),
    "IsNaN": lambda x: truth(np.isnan(x.low), x.maybe_nan),
    "LeakyRelu": lambda x, alpha=0.01: rectified(x, lambda x: x * alpha),
    "LessOrEqual": at_most,
    "Max": functools.partial(extreme, np.maximum),
    "Mean": lambda *tensors: total(*tensors) / len(tensors),
    "Min": functools.partial(extreme, np.minimum),
    "Mish": lambda x: x * tanh(softplus(x)),
    "Mod": functools.partial(only_where_sure, np.mod),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": negation,
    "Or": lambda a, b: moved(np.maximum, a, b),
    "PRelu": lambda x, slope: rectified(x, lambda x: x * slope),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: x.clipped(0),
    "Selu": lambda x, alpha=1.67326319217681884765625: elu(x, alpha) * 1.05070102214813232421875,
    "Sign": lambda x: x.tightened().rising(np.sign).forgotten(np.isnan(x.low)),
    "Sin": functools.partial(wave, np.sin),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sub": operator.sub,
    "Sum": total,
    "Swish": lambda x, alpha=1.0: x * sigmoid(x * alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: where(less(x.like(alpha), x), x, x.like(0)),
    "Xor": lambda a, b: where(a, negation(b), b),
}
