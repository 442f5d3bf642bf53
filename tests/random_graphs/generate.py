"""One seed, one valid model and its feeds."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.random_graphs import hazards, operators, patterns, quantization
from tests.random_graphs.builder import IR_VERSION, Builder, require

SHARES = {operators.__name__: 1, patterns.__name__: 2.5, quantization.__name__: 2, hazards.__name__: 1}
WEIGHTS = [SHARES[recipe.__module__] for recipe in operators.RECIPES]


@dataclass
class Case:
    seed: int
    model: onnx.ModelProto
    feed: dict
    # Other sizes for the symbols, with which the graph may or may not work.
    other_feeds: list
    divides_by_zero: bool = False


def first_input(b, _):
    most = b.choice([6, 20, 20, 70])
    sizes = [b.size(most if axis < 2 else 12) for axis in range(b.choice([0, 1, 2, 2, 3, 3, 4]))]
    return b.input(sizes[::-1])


def grow(b):
    while (x := b.attempt(first_input, None)) is None:
        pass  # It came out too large.
    tips = [x]
    wanted = b.choice([1, 2, 3, 5, 8])
    while len(tips) <= wanted:
        b.slip = b.choice([0, 0, 0.02, 0.06])
        floats = [t for t in b.results if t.dtype == b.float] if b.chance(0.15) else tips
        x = b.choice(floats or tips) if floats is not tips or b.chance(0.15) else tips[-1]
        y = b.attempt(b.choices(operators.RECIPES, WEIGHTS)[0], x)
        if y is not None and y in b.results and y.dtype == b.float:
            tips.append(y)
    return tips[1:]


def integer_division_by_zero(b, x):
    require(x.size > 0)
    y = b.Cast(
        b.Tanh(x), to=b.choice([onnx.TensorProto.INT8, onnx.TensorProto.INT32, onnx.TensorProto.INT64])
    )
    divisor = np.ones(b.broadcastable(y), y.dtype)
    divisor.flat[b.randrange(divisor.size)] = 0
    return b.node(b.choice(["Div", "Mod"]), y, b.given(divisor))


def declare(b, x, style):
    """The input's shape as the file has it: sizes, symbols or blanks."""
    if style == "static" or x.dtype.kind != "f":
        return x.shape
    if style == "shared":
        return [f"n{size}" if size != 1 and (size * 7 + b.names) % 3 else size for size in x.shape]
    if style == "leading":
        return [f"n{size}" if axis < min(2, x.rank - 1) else size for axis, size in enumerate(x.shape)]
    if style == "batch":
        return [f"n{size}" if axis == 0 else size for axis, size in enumerate(x.shape)]
    return None if b.chance(0.1) else [b.choice([size, None, b.name("n")]) for size in x.shape]


def resized(b, feed, declared):
    symbols = sorted({size for shape in declared.values() for size in shape or () if isinstance(size, str)})
    chosen = {
        symbol: b.choice([1, b.size(20)]) for symbol in b.sample(symbols, min(len(symbols), b.randint(1, 2)))
    }
    result = dict(feed)
    for name, array in feed.items():
        if declared[name] and chosen.keys() & set(declared[name]):
            shape = [chosen.get(dim, size) for dim, size in zip(declared[name], array.shape, strict=True)]
            result[name] = np.resize(array, shape)
    return result


def generate(seed):
    b = Builder(seed)
    tips = grow(b)
    b.slip = 0
    quotient = b.attempt(integer_division_by_zero, tips[-1]) if b.chance(0.005) else None
    tips += [quotient] if quotient else []
    used = {name for node in b.nodes for name in node.input}
    ends = [t for t in tips if t.name not in used or b.chance(0.1)]
    outputs = list(dict.fromkeys([tips[-1], *ends, *b.exposed]))
    style = b.choice(["static", "static", "shared", "leading", "batch", "free"])
    declared = {x.name: declare(b, x, style) for x in b.inputs}
    graph = helper.make_graph(
        b.nodes,
        f"seed{seed}",
        [helper.make_tensor_value_info(x.name, x.code, declared[x.name]) for x in b.inputs],
        [t.declared() for t in outputs],
        [numpy_helper.from_array(c.value, c.name) for c in b.constants],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", b.opset)], ir_version=IR_VERSION)
    feed = {x.name: x.value for x in b.inputs}
    other_feeds = [resized(b, feed, declared) for _ in range(2 * (style != "static"))]
    return Case(seed, model, feed, other_feeds, quotient is not None)
