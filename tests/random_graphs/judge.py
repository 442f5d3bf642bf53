"""Tells a wrong number from rounding, element by element.

The judge follows a graph in interval arithmetic (see bounds.py). Wherever the run showed a tensor, it checks
that tensor and goes on from the values that it was shown. So each step is judged on the inputs that it really
had, and neither the worst case of an early layer nor a `Floor` that could go either way blurs the later ones.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from tests.random_graphs.bounds import HALF, Bounds
from tests.random_graphs.reference import RULES
from tests.random_graphs.reference.layers import mixes_taps
from tests.random_graphs.reference.movement import concat

# How many of an operator's first inputs the precision int8 may round.
ROUNDED_OPERANDS = {"MatMul": 2, "Gemm": 2, "Einsum": 2, "Conv": 2, "ConvTranspose": 2, "Gather": 1}
ROUNDED_OPERANDS |= dict.fromkeys(["Attention", "RNN", "GRU", "LSTM"], 3)
FAINTEST_IN_8_BITS = 1e-28  # Smaller numbers have no scale, and may become zeros.


class OutOfBoundsError(AssertionError):
    """A tensor has a wrong element, shape or type."""

    def __init__(self, node, tensor, complaint):
        super().__init__(f"{tensor} = {node.op}({', '.join(node.inputs)}): {complaint}")
        self.op, self.tensor = node.op, tensor


def attribute_value(attribute):
    value = helper.get_attribute_value(attribute)
    if attribute.HasField("t"):
        return numpy_helper.to_array(value)
    if attribute.HasField("g"):
        return parse(value)
    return value.decode() if isinstance(value, bytes) else value


class Node(NamedTuple):
    op: str
    inputs: list
    outputs: list
    attributes: dict


class Graph(NamedTuple):
    inputs: list
    nodes: list
    outputs: list


def parse(graph):
    nodes = [
        Node(n.op_type, list(n.input), list(n.output), {a.name: attribute_value(a) for a in n.attribute})
        for n in graph.node
    ]
    return Graph([value.name for value in graph.input], nodes, [value.name for value in graph.output])


def identical(a, b):
    """Bit for bit, but all NaNs are alike: IEEE 754 leaves open which of two an operation keeps."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if a.dtype.kind == "f":
        a, b = (np.where(np.isnan(array), np.nan, array) for array in (a, b))
    return a.tobytes() == b.tobytes()


def complaint(array, bounds):
    """What is wrong with the array, in words, or None."""
    if array.shape != bounds.shape:
        return f"the shape is {array.shape} instead of {bounds.shape}"
    bounds = bounds.tightened()
    low, high = bounds.low, bounds.high
    if array.dtype.kind == "f":
        low, high = low.astype(array.dtype), high.astype(array.dtype)
    right = (low <= array) & (array <= high)
    if right.all() or (right := right | (np.isnan(array) & bounds.maybe_nan)).all():
        return None
    place = tuple(np.argwhere(~right)[0].tolist())
    return (
        f"{right.size - right.sum()} of {right.size} are wrong, as {array[place]:.9g} at {place}, "
        f"which must be from {bounds.low[place]:.9g} to {bounds.high[place]:.9g}"
    )


def before_rounding(array, x):
    """What a tensor that was shown in float16 may have been, since later nodes may read it unrounded."""
    low, high = (np.nextafter(array, np.float16(end)).astype(np.float64) for end in (-np.inf, np.inf))
    return replace(x, low=np.asarray(np.maximum(x.low, low)), high=np.asarray(np.minimum(x.high, high)))


def at_border(x):
    """What enters or leaves a body has its declared type, as in ONNX Runtime."""
    return x.overflowing(HALF.largest) if x.dtype == np.float16 else x


def in_8_bits(x):
    """Off by a level of a block that has the tensor's largest element. An infinity spoils its block."""
    if x.dtype not in (np.float32, np.float16):
        return x
    if not x.finite:
        return x.forgotten(np.True_)
    largest = np.maximum(x.high, -x.low).max(initial=0)
    level = largest / 127 if largest > FAINTEST_IN_8_BITS else largest
    return Bounds(np.asarray(x.low - level), np.asarray(x.high + level), x.dtype)


class Judge:
    """Of any number of runs of one model. What two runs have in common is worked out once.

    `narrowed` is the option that the model was given as "float16", if any: "weights" or "precision". With
    `int8`, any product may have that precision.
    """

    def __init__(self, model, narrowed=None, int8=False):
        self.int8 = int8
        self.graph = parse(model.graph)
        self.opset = model.opset_import[0].version
        self.narrowed = narrowed
        self.constants = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
        self.shown = {}  # A name, to the array last shown for it and its bounds.
        self.computed = {}  # A node's first output and its inputs' bounds, to its outputs' bounds.

    @np.errstate(all="ignore")
    def check(self, feed, results, glimpses=None):
        """Raises unless all is within bounds. Returns the bounds of the results.

        `results` and `glimpses` map names to arrays: what the run returned, and what it showed on the way. A
        glimpse in another shape or kind of type than the graph's is the engine's own business.
        """
        found = {}

        def confirm(node, name, x):
            if name in results:
                array, found[name] = results[name], x
                wrong = f"the type is {array.dtype} instead of {x.dtype}" if array.dtype != x.dtype else None
            else:
                array, wrong = (glimpses or {}).get(name), None
                if array is None or (array.shape, array.dtype.kind) != (x.shape, x.dtype.kind):
                    return x
            if wrong := wrong or complaint(array, x):
                raise OutOfBoundsError(node, name, wrong)
            return (
                before_rounding(array, x) if array.dtype == np.float16 else self.given(name, array, x.dtype)
            )

        values = {
            name: self.given(name, array, array.dtype) for name, array in (self.constants | feed).items()
        }
        self.follow(self.graph, values, confirm)
        return found

    def given(self, name, array, dtype):
        before, x = self.shown.get(name, (None, None))
        if before is None or not (before is array or identical(before, array)):
            x = Bounds.of(array, dtype)
            x = self.stored(x) if dtype.kind == "f" else x
            self.shown[name] = array, x
        return x

    def stored(self, x):
        """What a tensor may be once it is held in its type.

        ONNX does not say what becomes of an integer that does not fit. A float16 tensor may be rounded, or
        kept in float32 as on ONNX Runtime's CPU provider. There it does not overflow between two nodes, so it
        may not here either, unless the user asked for that precision.
        """
        if x.dtype.kind in "iu":
            limits = np.iinfo(x.dtype)
            reach = 2.0**53  # Beyond it float64 cannot compute with integers.
            return x.forgotten(~((x.low >= max(limits.min, -reach)) & (x.high <= min(limits.max, reach))))
        if x.dtype != np.float16 and not (x.dtype.kind == "f" and self.narrowed):
            return x
        if x.exact and x.whole and not (np.abs(x.low) > 2048).any():
            return x
        x = x.widened(2, HALF)
        return x.overflowing(HALF.largest) if self.narrowed == "precision" else x

    def follow(self, graph, values, confirm=lambda node, name, x: x):
        for node in graph.nodes:
            for name, x in zip(node.outputs, self.outputs_of(node, values), strict=False):
                values[name] = confirm(node, name, x)
        return [values[name] for name in graph.outputs]

    def outputs_of(self, node, values):
        if node.op in ("If", "Loop"):
            values = {name: at_border(x) for name, x in values.items()}
        inputs = [values[name] if name else None for name in node.inputs]
        if node.op == "If":
            branch = node.attributes["then_branch" if inputs[0].low else "else_branch"]
            return [at_border(x) for x in self.follow(branch, values)]
        if node.op == "Loop":
            return self.loop(node.attributes["body"], *inputs, values)
        key = node.outputs[0], *inputs
        if key not in self.computed:
            made = self.apply(node, inputs)
            self.computed[key] = [self.stored(x) for x in ([made] if isinstance(made, Bounds) else made)]
        return self.computed[key]

    def apply(self, node, inputs):
        if node.op.endswith("Softmax") and self.opset < 13:
            rows = RULES["Flatten"](inputs[0], node.attributes["axis"])
            return RULES[node.op](rows, -1).reshape(inputs[0].shape)
        if self.int8 and node.op in ROUNDED_OPERANDS:
            count = ROUNDED_OPERANDS[node.op]
            inputs = [*map(in_8_bits, inputs[:count]), *inputs[count:]]
        if node.op == "Conv" and self.narrowed and mixes_taps(inputs[1]):
            # Winograd's weights are then rounded after their transform, and undoing it magnifies that.
            inputs = [inputs[0], inputs[1].widened(32, HALF), *inputs[2:]]
        return RULES[node.op](*inputs, **node.attributes)

    def loop(self, body, trips, going, carried, values):
        scanned = []
        for trip in range(int(trips.low)):
            fed = dict(zip(body.inputs, [Bounds.of(np.int64(trip)), going, carried], strict=True))
            going, carried, each = map(at_border, self.follow(body, values | fed))
            scanned.append(each[None])
        return carried, concat(*scanned, axis=0)
