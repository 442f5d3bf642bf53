"""Tells a wrong number from rounding.

A random graph may round, compare or cancel, so no fixed tolerance fits all. Results that differ by more than
a tight one get a second hearing: the graph runs node by node with a little noise on every float, and an
element may differ by a few times as much as the noise moves it.
"""

import copy

import numpy as np
import onnx
from onnx import TensorProto, helper

import tolva

# Relative to a tensor's largest magnitude.
TOLERANCES = {"float64": 2e-6, "float32": 2e-5, "float16": 4e-3}
# The data is of order 1. Where all results are far smaller, as in the tail of a GELU, the oracles cancel.
LEAST_MAGNITUDE = 0.02
NOISE = {"float64": 1e-6, "float32": 3e-6, "float16": 2e-3}
NOISY_RUNS = (8, 200)  # The second number is tried only if the first explains too little.
NOISE_MARGIN = 4


def largest(array):
    return np.abs(array[np.isfinite(array)]).max(initial=LEAST_MAGNITUDE)


def beyond(actual, expected, allowance):
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return ~(same | (np.abs(actual - expected) <= allowance) | (allowance == np.inf))


@np.errstate(all="ignore")
def difference(actual, expected, precision, spread=0.0):
    """What is wrong, in words, or None."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape} instead of {expected.dtype}{expected.shape}"
    tolerance = max(TOLERANCES[precision], TOLERANCES[actual.dtype.name]) if actual.dtype.kind == "f" else 0
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    wrong = beyond(actual, expected, tolerance * largest(expected) + NOISE_MARGIN * np.asarray(spread))
    if not wrong.any():
        return None
    place = tuple(int(index) for index in np.argwhere(wrong)[0])
    return (
        f"{wrong.sum()} of {wrong.size} differ, as {actual[place]:.7g} from {expected[place]:.7g} at {place}"
    )


def add_noise(graph, floats, amount, sources=()):
    """Gives every float x the value x (1 + u) + v min(max |x|, 1), with new u and v in each run."""

    def noisy(name, clean):
        code = floats[name]

        def step(op, *inputs, **attributes):
            nodes.append(helper.make_node(op, inputs, [f"{name}/{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        wide = step("Cast", clean, to=TensorProto.DOUBLE)
        one = step("Constant", value=helper.make_tensor("", TensorProto.DOUBLE, [], [1]))
        scale = step("Min", step("ReduceMax", step("Abs", wide), keepdims=0), one)
        factor = step("RandomUniformLike", wide, low=1 - amount, high=1 + amount)
        offset = step("RandomUniformLike", wide, low=-amount / 8, high=amount / 8)
        step("Cast", step("Add", step("Mul", wide, factor), step("Mul", offset, scale)), to=code)
        return nodes[-1].output[0]

    nodes = []
    renamed = {name: noisy(name, name) for name in sources}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                add_noise(attribute.g, floats, amount)
        exact = node.op_type in ("Resize", "Pow")  # Scales and exponents are choices, not data.
        node.input[:] = [renamed.get(n, n) if i == 0 or not exact else n for i, n in enumerate(node.input)]
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in floats:
                node.output[index] = name + "/clean"
                nodes.append(helper.make_node("Identity", [noisy(name, name + "/clean")], [name]))
    nodes = [copy.deepcopy(node) for node in nodes]
    del graph.node[:]
    graph.node.extend(nodes)


def float_tensors(graph):
    infos = [*graph.input, *graph.value_info, *graph.output]
    codes = {info.name: info.type.tensor_type.elem_type for info in infos}
    codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        codes |= float_tensors(attribute.g)
    wanted = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
    return {name: code for name, code in codes.items() if code in wanted}


def differences(actual, expected, precision, spreads=None):
    triples = zip(actual, expected, spreads or [0.0] * len(actual), strict=True)
    return "; ".join(filter(None, (difference(a, e, precision, spread) for a, e, spread in triples)))


@np.errstate(all="ignore")
def unexplained(model, feed, outputs, actual, plain, precision):
    """What differs from `plain`, tolva's unoptimised results, by more than noise moves them; or ""."""
    if not differences(actual, plain, precision):
        return ""
    model = onnx.shape_inference.infer_shapes(model)
    floats = float_tensors(model.graph)
    sources = [t.name for t in [*model.graph.input, *model.graph.initializer] if t.name in floats]
    add_noise(model.graph, floats, NOISE[precision], sources)
    noisy = tolva.Model(model, tolva.Context(threads=1), optimize=False)
    spreads = [np.zeros(array.shape) for array in plain]
    for runs in NOISY_RUNS:
        for _ in range(runs):
            for spread, moved, array in zip(spreads, noisy.run(feed, outputs), plain, strict=True):
                if moved.shape == spread.shape:
                    moved, array = moved.astype(np.float64), array.astype(np.float64)
                    distance = np.where(beyond(moved, array, 0), np.abs(moved - array), 0)
                    np.maximum(spread, np.nan_to_num(distance, nan=np.inf, posinf=np.inf), out=spread)
        if not (complaint := differences(actual, plain, precision, spreads)):
            break
    return complaint
