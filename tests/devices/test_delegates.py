import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

import tolva
import tolva.ort
from tests.devices.requirements import require
from tests.support import assert_close, parse_model, random
from tolva.delegates import ExecutionProvider, OpenVINO

FEED = {"x": random(3, 5)}
DIGITS = Path(tolva.__file__).parent / "data" / "digits.onnx"
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "scaling_delegate.c"


class Taking(tolva.Delegate):
    """Takes the operators that it is told to, and has `answer` compute each partition."""

    def __init__(self, *types, answer=tolva.Model):
        self.types, self.answer, self.partitions = types, answer, []

    def supports(self, node):
        return node.type in self.types

    def compile(self, graph):
        self.partitions.append([node.type for node in graph.nodes if node.type not in ("Data", "Const")])
        return self.answer(graph)


def run(text, *devices, outputs=("y",), constants=None, strict=False):
    source = parse_model(text, FEED, outputs, constants, shapes={"x": ["n", 5]})
    model = tolva.Model(source, tolva.Context(devices, strict=strict))
    for actual, expected in zip(model.run(FEED), tolva.Model(source).run(FEED), strict=True):
        assert_close(actual, expected)
    return model


def test_neighbours_and_strangers_merge_into_one_partition():
    delegate = Taking("Relu", "Neg", "Add")
    model = run(
        "a = Relu(x)  s = Sin(x)  b = Neg(s)  c = Add(a, b)  y = Cos(c)", delegate, outputs=("y", "a")
    )
    assert delegate.partitions == [["Relu", "Neg", "Add"]]
    assert [step.device for step in model.plan.steps] == ["cpu", "taking", "cpu"]
    assert list(model.plan.steps[1].nodes) == ["Relu_0", "Neg_2", "Add_3"]
    assert "no taking kernel" in model.plan.steps[0].reason


def test_a_partition_never_surrounds_another_node():
    delegate = Taking("Relu", "Add")
    run("a = Relu(x)  s = Sin(a)  y = Add(a, s)", delegate)
    assert delegate.partitions == [["Relu"], ["Add"]]


def test_the_first_delegate_that_wants_a_node_gets_it():
    first, second = Taking("Relu"), Taking("Relu", "Neg")
    run("a = Relu(x)  y = Neg(a)", first, second)
    assert (first.partitions, second.partitions) == ([["Relu"]], [["Neg"]])
    with pytest.raises(tolva.DeviceError, match="strict"):
        run("a = Relu(x)  y = Neg(a)", first, second, strict=True)


@pytest.mark.parametrize(
    ("precision", "said"),
    [("float16", True), ({"Neg_1": "float16"}, True), ("float32", False), (None, False)],
)
def test_the_plan_says_that_a_delegate_does_not_take_the_asked_precision(precision, said):
    source = parse_model("a = Relu(x)  y = Neg(a)", FEED)
    (step,) = tolva.Model(source, tolva.Context([Taking("Relu", "Neg")]), precision=precision).plan.steps
    assert (step.dtype, "not the asked precision" in step.reason) == (np.float32, said)


def test_weights_reach_a_delegate_as_constants():
    inputs = []
    delegate = Taking("MatMul", answer=lambda graph: inputs.extend(graph.inputs) or tolva.Model(graph))
    run("t = Transpose(w)  y = MatMul(x, t)", delegate, constants={"w": random(2000, 5)})
    assert [tensor.name for tensor in inputs] == ["x"]


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (lambda x: None, tolva.RunError, "gave None"),
        (lambda x: (x, x), tolva.RunError, "gave 2 outputs"),
        (lambda x: x.T, tolva.RunError, r"gave float32 \(5, 3\)"),
        (lambda x: x[:1], tolva.ShapeError, r"gives float32 \(1, 5\)"),
        (lambda x: 1 // 0, ZeroDivisionError, "zero"),
        (7, tolva.DeviceError, "must return a callable"),
    ],
)
def test_a_delegates_mistake_is_an_error(answer, error, message):
    with pytest.raises(error, match=message):
        run("a = Relu(x)  y = Sin(a)", Taking("Relu", answer=lambda graph: answer))


def test_a_delegate_in_c(compile_plugin, tmp_path):
    assert tolva.load_plugin(compile_plugin(EXAMPLE, tmp_path / "libscaling.so")) == ["scaling"]
    text = "a = Neg(x)  b = Mul(a, two)  s = Sin(b)  c = Neg(s)  y = Mul(c, x)"
    model = run(text, "scaling", outputs=("y", "a"), constants={"two": np.float32(2)})
    assert [step.device for step in model.plan.steps] == ["scaling", "cpu", "scaling", "cpu"]


def real_delegates():
    require(importlib.util.find_spec("openvino"), "OpenVINO")
    return {"openvino": OpenVINO("CPU"), "onnxruntime:cpu": ExecutionProvider("CPU")}


def classify(context):
    model = tolva.Model(DIGITS, context)
    digits = np.abs(random(4, 1, 8, 8))
    assert_close(model(digits), tolva.Model(DIGITS)(digits), 1e-4)
    return {step.device for step in model.plan.steps}


@pytest.mark.parametrize("name", ["openvino", "onnxruntime:cpu"])
def test_another_runtime_takes_a_whole_model(name):
    assert classify(tolva.Context([real_delegates()[name]], strict=True)) == {name}


def test_another_runtime_leaves_what_it_lacks():
    tolva.register_op("Twice", domain="com.acme")
    tolva.kernel("com.acme::Twice")(lambda x: 2 * x)
    for name, delegate in real_delegates().items():
        steps = run("a = Relu(x)  y = com.acme.Twice(a)", delegate).plan.steps
        assert [step.device for step in steps] == [name, "cpu"]


def test_hardware_that_is_missing_is_named():
    require(importlib.util.find_spec("openvino"), "OpenVINO")
    assert tolva.NPU(4).properties["NPU_TURBO"] == "YES"
    with pytest.raises(tolva.ConfigError, match="frequency"):
        tolva.NPU(5)
    with pytest.raises(tolva.DeviceError, match=r"no device 'NPU\.7'"):
        tolva.Context([OpenVINO("NPU.7")], strict=True)
    with pytest.raises(tolva.DeviceError, match="no CANNExecutionProvider, only"):
        tolva.Context([ExecutionProvider("CANN")], strict=True)
    with pytest.raises(tolva.DeviceError, match="did you mean 'TensorrtExecutionProvider'"):
        tolva.Context([ExecutionProvider("TensorRT")])


def test_tolva_does_not_pass_for_onnx_runtime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", tolva.ort)
    with pytest.raises(tolva.DeviceError, match="tolva itself"):
        tolva.Context([ExecutionProvider("CPU")], strict=True)
