"""Graphs of any number of nodes, in the shapes that make an algorithm quadratic.

`python -m tests.robustness.large_graphs` prints how the time to load, build and run each one grows.
"""

import sys
import time

import numpy as np
from onnx import helper

import tolva
from tests.support import make_model

FEED = {"x": np.ones((2, 4), np.float32)}
node = helper.make_node


def chain(count, ops=("Sin", "Transpose", "Softmax", "Transpose"), start="x"):
    names = [start, *(f"t{index}" for index in range(count - 1)), "y"]
    return [node(ops[index % len(ops)], [names[index]], [names[index + 1]]) for index in range(count)]


def deep(count):
    return make_model(chain(count), FEED, ["y"], shapes={"x": ["n", 4]})


def deep_and_reversed(count):
    return make_model(chain(count)[::-1], FEED, ["y"])


def deep_and_elementwise(count):
    return make_model(chain(count, ["Sin", "Neg"]), FEED, ["y"])


def deep_and_idle(count):
    return make_model(chain(count, ["Identity"]), FEED, ["y"])


def deep_and_constant(count):
    nodes = [*chain(count, start="c"), node("Add", ["x", "y"], ["z"])]
    return make_model(nodes, FEED, ["z"], {"c": FEED["x"]})


def deep_with_one_name(count):
    model = deep(count)
    for each in model.graph.node:
        each.name = "same"
    return model


def deep_with_one_weight(count):
    nodes = chain(count, ["MatMul", "Add", "Relu"])
    for each in nodes:
        each.input.extend({"MatMul": ["w"], "Add": ["b"]}.get(each.op_type, []))
    return make_model(nodes, FEED, ["y"], {"w": np.eye(4, dtype=np.float32), "b": np.zeros(4, np.float32)})


def branches(count):
    nodes = [node("Add", ["x", f"c{index}"], [f"t{index}"]) for index in range(count)]
    return nodes, [f"t{i}" for i in range(count)], {f"c{i}": np.float32([i + 1]) for i in range(count)}


def wide(count):
    nodes, names, constants = branches(count)
    return make_model([*nodes, node("Concat", names, ["y"], axis=0)], FEED, ["y"], constants)


def wide_and_summed(count):
    nodes, names, constants = branches(count)
    return make_model([*nodes, node("Sum", names, ["y"])], FEED, ["y"], constants)


def wide_with_many_outputs(count):
    nodes, names, constants = branches(count)
    return make_model(nodes, FEED, names, constants)


def wide_and_identical(count):
    names = [f"t{index}" for index in range(count)]
    return make_model([node("Sin", ["x"], [name]) for name in names], FEED, names)


def wide_inside_a_branch(count):
    nodes, names, constants = branches(count)
    result = helper.make_empty_tensor_value_info("joined")
    body = helper.make_graph([node("Concat", names, ["joined"], axis=0)], "body", [], [result])
    choice = [node("IsNaN", ["top"], ["bad"]), node("If", ["bad"], ["y"], then_branch=body, else_branch=body)]
    return make_model(
        [*nodes, node("ReduceMax", ["x"], ["top"], keepdims=0), *choice], FEED, ["y"], constants
    )


KINDS = [
    deep,
    deep_and_reversed,
    deep_and_elementwise,
    deep_and_idle,
    deep_and_constant,
    deep_with_one_name,
    deep_with_one_weight,
    wide,
    wide_and_summed,
    wide_with_many_outputs,
    wide_and_identical,
    wide_inside_a_branch,
]


def seconds(model):
    source = model.SerializeToString()
    start = time.process_time()
    tolva.Model(source, tolva.Context(threads=1)).run(FEED)
    return time.process_time() - start


if __name__ == "__main__":
    print(f"{'seconds of CPU for':24}{'10,000':>8}{'100,000':>9} nodes")
    for kind in KINDS:
        if kind.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            small, large = seconds(kind(10_000)), seconds(kind(100_000))
            print(f"{kind.__name__:24}{small:8.3f}{large:9.3f}  x{large / small:.0f}", flush=True)
