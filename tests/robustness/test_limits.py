"""A tiny file cannot ask for a terabyte or expand without end, and a large one does not overflow a stack.

Each model is tried in a process of its own, which the kernel ends past 2 GB or 10 seconds of CPU.
"""

import re
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tolva
from tests.robustness import large_graphs
from tests.support import make_model, parse_model

FEED = {"x": np.ones((2, 4), np.float32)}
node = helper.make_node

SCRIPT = """
import resource, sys
import numpy as np, tolva
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
stage = "build"
try:
    model = tolva.Model(sys.stdin.buffer.read(), tolva.Context(threads=1))
    stage = "run"
    model.run({"x": np.ones((2, 4), np.float32)}, timeout=0.3)
    print("ran")
except tolva.Error as error:
    print(stage, type(error).__name__, error)
"""


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def nested_subgraphs(depth):
    """Written by hand, since protobuf refuses to nest so deep."""
    result = field(12, field(1, b"y"))
    graph = field(1, node("Neg", ["x"], ["y"]).SerializeToString()) + result
    other = helper.make_attribute("else_branch", onnx.GraphProto.FromString(graph))
    choice = node("If", ["yes"], ["y"]).SerializeToString() + field(5, other.SerializeToString())
    kind = onnx.AttributeProto(name="then_branch", type=onnx.AttributeProto.GRAPH).SerializeToString()
    for _ in range(depth):
        graph = field(1, choice + field(5, kind + field(6, graph))) + result
    model = make_model([], FEED, [], {"yes": np.array(True)})
    graph += model.graph.SerializeToString()
    model.ClearField("graph")
    return model.SerializeToString() + field(7, graph)


def nested_types():
    kind = b""
    for _ in range(5000):
        kind = field(4, field(1, kind))
    model = make_model([node("Neg", ["x"], ["y"])], FEED, ["y"])
    graph = model.graph.SerializeToString() + field(11, field(1, b"deep") + field(2, kind))
    model.ClearField("graph")
    return model.SerializeToString() + field(7, graph)


def functions(depth, calls, leaf=("Neg",)):
    """Each function calls the one below it that many times."""
    model = make_model([node(f"f{depth}", ["x"], ["y"], domain="local")], FEED, ["y"])
    for level in range(depth + 1):
        ops = [f"f{level - 1}"] * calls if level else leaf
        names = [f"t{index}" for index in range(len(ops) + 1)]
        body = [
            node(op, [names[i]], [names[i + 1]], domain="local" * (level > 0)) for i, op in enumerate(ops)
        ]
        model.functions.append(
            helper.make_function("local", f"f{level}", names[:1], names[-1:], body, model.opset_import)
        )
    return model


def functions_with_a_weight():
    model = functions(20, 2)
    weight = numpy_helper.from_array(np.ones(100_000, np.float32))
    model.functions[0].node.append(node("Constant", [], ["weight"], value=weight))
    return model


def text(nodes, **constants):
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    return parse_model(
        nodes + "  s = ReduceSum(big)  f = Cast<to=1>(s)  y = Add(x, f)", FEED, constants=arrays
    )


def doubling(step, count, start="x", **constants):
    lines = [f"t{index + 1} = " + step.format(f"t{index}") for index in range(count)]
    return text(f"t0 = Identity({start}) {' '.join(lines)} big = Identity(t{count})", **constants)


def initializer_without_data():
    model = text("")
    model.graph.initializer.add(name="big", data_type=TensorProto.FLOAT, dims=[1 << 20, 1 << 20])
    return model


def sparse(count, size):
    model = text(f"big = Sum({', '.join(f'c{index}' for index in range(count))})")
    for index in range(count):
        values = numpy_helper.from_array(np.float32([index]), f"c{index}")
        indices = numpy_helper.from_array(np.int64([0]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    return model


def many_large_constants():
    lines = [f"c{i} = ConstantOfShape<value = float[1] {{{i}}}>(shape)  s{i} = Sin(c{i})" for i in range(200)]
    return text(f"{' '.join(lines)} big = Max({', '.join(f's{i}' for i in range(200))})", shape=[100_000_000])


def doubling_strings():
    lines = [f"t{index + 1} = StringConcat(t{index}, t{index})" for index in range(50)]
    return text(f"{' '.join(lines)} big = Cast<to=1>(t50)", t0=np.array(["1"], object))


def endless_loop():
    body = "b (int64 i, bool go, float[] v) => (bool on, float[] w) { on = Identity(go)  w = Neg(v) }"
    return text(f'big = Loop<body = {body}>("", yes, one)', yes=True, one=np.float32(1))


def squaring():
    lines = [f"t{index + 1} = MatMul(t{index}, t{index})" for index in range(400)]
    return text(f"t0 = ConstantOfShape(shape) {' '.join(lines)} big = Neg(t400)", shape=[4000, 4000])


TERABYTE = [1 << 20, 1 << 18]
REFUSED = r"(build|run) LimitError "
CASES = {
    "subgraphs at the limit": (lambda: nested_subgraphs(31), "ran"),
    "subgraphs past the limit": (
        lambda: nested_subgraphs(5000),
        "build LimitError .*nested past the limit of 32",
    ),
    "nested types": (nested_types, "build UnsupportedError"),
    "deep functions": (lambda: functions(5000, 1), "build LimitError .*nested past the limit of 32"),
    "branching functions": (lambda: functions(30, 4), "build LimitError .*expand past the limit"),
    "branching functions with a weight": (
        functions_with_a_weight,
        "build LimitError .*expand past the limit",
    ),
    "rank": (lambda: doubling("Unsqueeze({}, axes)", 20, axes=[0]), r"build (Limit|Unsupported)Error .*12"),
    "an initializer without data": (initializer_without_data, "build ModelError .*big"),
    "a sparse terabyte": (lambda: sparse(1, 1 << 38), REFUSED),
    "many sparse tensors": (lambda: sparse(300, 100_000_000), REFUSED),
    "a filled terabyte": (
        lambda: text("big = ConstantOfShape(shape)", shape=TERABYTE),
        REFUSED + "|run Stopped",
    ),
    "a range": (lambda: text("big = Range(a, b, c)", a=0, b=1 << 40, c=1), REFUSED),
    "overflowing sizes": (lambda: text("big = Tile(x, counts)", counts=[1 << 62, 1 << 62]), REFUSED),
    "doubling a constant": (
        lambda: doubling("Concat<axis=0>({0}, {0})", 40, "c", c=np.float32([1])),
        REFUSED,
    ),
    "doubling past any size": (lambda: doubling("Concat<axis=0>({0}, {0})", 100), REFUSED),
    "doubling strings": (doubling_strings, "run (LimitError|Stopped)"),
    "many large constants": (many_large_constants, REFUSED),
    "costly folding": (
        lambda: text(
            "c = ConstantOfShape<value=float[1] {1}>(n) w = Sin(c) big = Conv<pads=[9, 9, 9, 9]>(w, w)",
            n=[1, 1, 2000, 2000],
        ),
        "run Stopped|ran|" + REFUSED,
    ),
    "a chain of costly folding": (squaring, "run Stopped"),
    "an endless loop": (endless_loop, "run Stopped"),
    "many outputs": (lambda: text("big = Split<num_outputs=2000000000>(x)"), "build (Model|Shape)Error"),
}


@pytest.mark.measures_memory
@pytest.mark.parametrize("name", CASES)
def test_a_small_file_gets_a_quick_and_clear_answer(name):
    make, answer = CASES[name]
    model = make()
    source = model if isinstance(model, bytes) else model.SerializeToString()
    assert len(source) < 1_000_000
    done = subprocess.run([sys.executable, "-c", SCRIPT], input=source, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
    assert re.match(answer, done.stdout.decode()), done.stdout


@pytest.mark.parametrize("kind", large_graphs.KINDS)
def test_a_long_or_wide_graph_fits_a_small_stack(kind):
    source = kind(3000).SerializeToString()
    results = []
    old_size = threading.stack_size(512 << 10)
    try:
        thread = threading.Thread(target=lambda: results.extend(tolva.Model(source).run(FEED)))
        thread.start()
    finally:
        threading.stack_size(old_size)
    thread.join()
    for actual, expected in zip(results, tolva.Model(source, optimize=False).run(FEED), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
