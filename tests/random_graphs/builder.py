"""Grows an ONNX graph node by node. ONNX's own inference gives each result's shape, or refuses the node.

A recipe is a function of a builder and a tensor, and spells out some pattern. While `slip` is above zero the
builder makes mistakes on purpose, which turns any recipe into its own near misses.
"""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from tests.random_graphs import data

MAX_ELEMENTS = 120_000
# A few graphs are this many times larger, to pass the kernels' block sizes and the threads' thresholds.
LARGE = 5
FIRST_LARGE_SEED = 1_000_000  # From here on, all are.
IR_VERSION = 10
SIBLINGS = [
    ("Add", "Sub", "Mul"),
    ("Sigmoid", "Tanh", "Erf", "Softplus", "HardSigmoid"),
    ("ReduceMean", "ReduceSum", "ReduceMax"),
    ("Softmax", "LogSoftmax"),
    ("Neg", "Abs", "Identity"),
    ("Equal", "Less"),
]


class InvalidError(Exception):
    """The recipe does not apply here."""


def require(condition):
    if not condition:
        raise InvalidError


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple
    value: np.ndarray | None = field(default=None, compare=False)

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def code(self):
        return helper.np_dtype_to_tensor_dtype(self.dtype)

    def declared(self):
        return helper.make_value_info(self.name, helper.make_tensor_type_proto(self.code, None))


class Builder(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(seed)
        self.opset = self.choice([11, 13, 13, 14, 17, 17, 18, 20, 21, 23, 24])
        self.float = np.dtype(self.choices(["float32", "float16", "float64"], [81, 15, 4])[0])
        self.empties = self.chance(0.06)
        self.growth = LARGE if self.chance(0.04) or seed >= FIRST_LARGE_SEED else 1
        self.kind = self.choice(data.KINDS) if self.chance(0.55) else None  # Of most inputs' data.
        self.slip = 0.0
        self.nodes = []
        self.inputs = []
        self.constants = []
        self.results = []  # Of the nodes in scope.
        self.exposed = []  # Results that must be outputs although nodes use them.
        self.names = 0

    def chance(self, probability):
        return self.random() < probability

    def slips(self):
        return self.chance(self.slip)

    def usually(self, value, *others):
        return self.choice(others) if self.chance(3 * self.slip) else value

    def size(self, most=40):
        """Small, or beside a multiple of a vector's width."""
        if self.empties and self.chance(0.12):
            return 0
        most *= self.growth if most >= 20 else 1
        near_vector = self.choice([4, 8, 16, 16, 32, 48, 64, 96, 128, 256]) + self.choice([-1, 0, 0, 0, 1])
        size = self.choice([1, self.randint(1, 5), self.randint(2, 12), self.randint(1, most), near_vector])
        return size if size <= most else self.randint(1, most)

    def axis(self, x):
        require(x.rank > 0)
        return self.randrange(-x.rank, x.rank)

    def axes(self, x):
        require(x.rank > 0)
        chosen = self.sample(range(x.rank), self.randint(1, x.rank))
        return [axis - self.choice([0, x.rank]) for axis in chosen]

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def normal(self, shape, dtype=None, scale=1.0):
        require(math.prod(shape) <= 3 * MAX_ELEMENTS * self.growth)
        return np.asarray(self.numpy.standard_normal(shape) * scale).astype(dtype or self.float)

    def values(self, shape, dtype=None, scale=1.0, kind=None):
        """Data of that kind, or else mostly of the graph's."""
        kind = kind or (self.kind if self.chance(0.7) else None)
        dtype, array = np.dtype(dtype or self.float), self.normal(shape, np.float64, scale)
        with np.errstate(over="ignore"):
            return np.asarray(
                kind(self, array) if kind and dtype.kind == "f" and array.size else array
            ).astype(dtype)

    def input(self, shape, dtype=None, scale=1.0, kind=None):
        return self.fed(self.values(shape, dtype, scale, kind))

    def fed(self, array):
        self.inputs.append(Tensor(self.name("x"), array.dtype, array.shape, array))
        return self.inputs[-1]

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype)
        if self.slips():
            return self.fed(array)
        self.constants.append(Tensor(self.name("c"), array.dtype, array.shape, array))
        return self.constants[-1]

    def given(self, array):
        return self.constant(array) if self.chance(0.5) else self.fed(array)

    def weights(self, shape, like, scale=1.0, whole=False):
        """Always finite: ONNX does not say whether a weight meets the zeros of a padding."""
        twins = [c for c in self.constants if (c.shape, c.dtype) == (tuple(shape), like.dtype) and c.size > 1]
        if twins and self.chance(0.3) and np.isfinite((twin := self.choice(twins)).value).all():
            return twin
        if whole or (self.kind is data.whole and self.chance(0.6)):
            return self.constant(self.choice([np.ones(shape), np.rint(self.normal(shape))]), like.dtype)
        return self.constant(self.normal(shape, like.dtype, scale))

    def positive(self, shape, like):
        return self.constant(self.numpy.uniform(0.5, 2, shape), like.dtype)

    def broadcastable(self, x):
        """A shape that broadcasts to the tensor's."""
        shape = [size if self.chance(0.6) else 1 for size in x.shape]
        return tuple(shape[self.randint(0, x.rank) if self.chance(0.5) else 0 :])

    def operand(self, x):
        """Something to combine with the tensor: an earlier result, an input or a constant."""
        peers = [t for t in self.results + self.inputs if (t.shape, t.dtype) == (x.shape, x.dtype)]
        if peers and self.chance(0.4):
            return self.choice(peers)
        shape = self.choice([x.shape, self.broadcastable(x), self.broadcastable(x), ()])
        if self.chance(0.1):
            shape = (self.size(3), *(self.size(5) if size == 1 else size for size in x.shape))
        return self.given(self.values(shape, x.dtype, 1 if x.dtype.kind == "f" else 20))

    def number(self, value, like, broadcasts):
        if self.slips():
            value *= self.choice([2, 0.5, 1.01]) if value != int(value) else 2
        shapes = [(1,), (1,) * like.rank, (1,) * (like.rank + 1), like.shape[-1:]]
        shape = self.choice(shapes) if broadcasts and self.chance(0.05 + self.slip) else ()
        return self.constant(np.full(shape, value, like.dtype))

    def __getattr__(self, op):
        """`b.Add(x, 1)` is `b.node("Add", x, 1)`."""
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *inputs, **options: self.node(op, *inputs, **options)

    def node(self, op, *inputs, outputs=1, result=None, **options):
        """Options become attributes or inputs, by opset. `result` is a shape that inference cannot know."""
        inputs = list(inputs)
        if self.slips():
            op = self.choice(next((group for group in SIBLINGS if op in group), [op]))
        if len(inputs) == 2 and (
            (op in ("Add", "Mul") and self.chance(0.3)) or (op == "Sub" and self.slips())
        ):
            inputs.reverse()
        try:
            schema = defs.get_schema(op, self.opset)
        except defs.SchemaError:
            raise InvalidError from None
        ports = [port.name for port in schema.inputs]
        for name in [name for name in options if name in ports and name not in schema.attributes]:
            inputs += [None] * (ports.index(name) + 1 - len(inputs))
            inputs[ports.index(name)] = options.pop(name)
        inputs = [self._as_tensor(value, inputs, op) for value in inputs]
        while inputs[-1] is None:
            inputs.pop()
        names = [self.name("t") for _ in range(outputs)]
        attributes = {name: value for name, value in options.items() if value is not None}
        require(all(value != [] for value in attributes.values()))
        node = helper.make_node(op, [t.name if t else "" for t in inputs], names, name=names[0], **attributes)
        made = self._infer(schema, node, [t for t in inputs if t], result)
        self.add(node, made)
        if self.slips():
            self.exposed.append(self.choice([made[0], self.node("Identity", made[0]), self._echo(made[0])]))
        return made[0] if outputs == 1 else made

    def add(self, node, made):
        self.nodes.append(node)
        self.results += made

    def _echo(self, x):
        return self.node("Concat", x, x, axis=0) if x.rank else x

    def _as_tensor(self, value, inputs, op):
        if isinstance(value, int | float):
            like = [t for t in inputs if isinstance(t, Tensor)][-1 if op == "Where" else 0]
            return self.number(value, like, broadcasts=op in ("Add", "Sub", "Mul", "Div", "Pow", "Where"))
        if isinstance(value, list | tuple):
            return self.constant(value, np.int64)
        return self.constant(value) if isinstance(value, np.ndarray | np.generic) else value

    def _infer(self, schema, node, inputs, result):
        types = {t.name: helper.make_tensor_type_proto(t.code, t.shape) for t in inputs}
        known = {
            t.name: numpy_helper.from_array(t.value) for t in inputs if t.value is not None and t.size <= 16
        }
        try:
            opsets = [helper.make_opsetid("", self.opset)]
            inferred = shape_inference.infer_node_outputs(schema, node, types, known, opset_imports=opsets)
        except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            raise InvalidError from None
        made = []
        for name in node.output:
            kind = inferred[name].tensor_type if name in inferred else types[inputs[0].name].tensor_type
            sized = kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim)
            require(result is not None or sized)
            shape = tuple(result) if result is not None else tuple(dim.dim_value for dim in kind.shape.dim)
            require(len(shape) <= 6 and min(shape, default=0) >= 0)
            require(math.prod(shape) <= MAX_ELEMENTS * self.growth)
            made.append(Tensor(name, helper.tensor_dtype_to_np_dtype(kind.elem_type), shape))
        return made

    def attempt(self, recipe, x):
        """The recipe's result, or None and no trace if it does not apply."""
        lists = [self.nodes, self.inputs, self.constants, self.results, self.exposed]
        lengths = [len(items) for items in lists]
        try:
            return recipe(self, x)
        except InvalidError:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return None

    @contextmanager
    def scope(self):
        """Nodes made inside go into the yielded list, for a subgraph. They may use outer tensors."""
        outer = self.nodes, self.results, self.exposed
        self.nodes, self.results, self.exposed = [], list(self.results), []
        try:
            yield self.nodes
        finally:
            self.nodes, self.results, self.exposed = outer
