"""The less usual ways to write an argument, which mean the same as the usual ones."""

import numpy as np
import pytest

import tolva
from tests.runtime.small_models import perceptron
from tests.support import random
from tolva import ops
from tolva._cli import main

X = random(3, 8)


def test_a_name_finds_a_step_of_a_plan_or_a_profile():
    model = tolva.Model(perceptron())
    assert model.plan["Relu_1"] == model.plan[0]
    assert model.profile([X], 1)["Softmax_3"].type == "Softmax"
    with pytest.raises(KeyError, match="did you mean 'Softmax_3'"):
        model.plan["Softmax3"]


def test_outputs_may_be_descriptions_tensors_or_nodes():
    x = ops.Data("x", X.shape)
    top = ops.TopK(+x, [2], name="top")
    negative = ops.Neg(top.outputs[0], name="negative")
    graph = tolva.Graph("g", [x], [negative])
    model = tolva.Model(graph)
    assert model.run([X], [top.outputs[1], negative]).keys() == ["top:Indices", "negative"]
    assert model.run([X], model.outputs).keys() == model.run([X], model.outputs[0]).keys() == ["negative"]
    assert model.inputs[0][:3] == ("x", np.float32, X.shape)
    assert graph.extract([x], [top]).outputs.keys() == ["top:Values", "top:Indices"]
    assert graph.nodes["x"] is x
    assert "'Indices': <Tensor" in repr(top.outputs)


def test_a_constant_takes_its_name_and_its_value_in_either_order():
    for node in (
        ops.Const(X, "w"),
        ops.Const("w", X),
        ops.Const("w", value=X),
        ops.Const(name="w", value=X.ravel(), shape=X.shape),
    ):
        assert node.name == "w"
        np.testing.assert_array_equal(node.value, X)
    with pytest.raises(tolva.ModelError, match="twice"):
        ops.Const(X, value=X)


def test_weights_may_be_a_numpy_type(tmp_path):
    for name, weights in (("a", np.float16), ("b", "float16")):
        tolva.convert(perceptron(), tmp_path / name, weights=weights)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert tolva.Model(perceptron(), weights=np.float16)(X)[0].shape == (3, 4)


def test_settings_take_what_numpy_and_the_list_of_devices_give():
    assert tolva.Allocator(limit=2e9).limit == 2_000_000_000
    assert tolva.OpenCL(np.int64(1)) == tolva.OpenCL(1)
    assert tolva.Context(tolva.devices()[0]).devices == (tolva.CPU(),)


def test_input_files_may_follow_the_model(tmp_path):
    model, feed, results = (str(tmp_path / name) for name in ("m.onnx", "x.npy", "results.npz"))
    tolva.load(perceptron()).save(model)
    np.save(feed, X)
    assert main(["run", model, feed, "--save", results]) == 0
    np.testing.assert_array_equal(np.load(results)["y"], tolva.Model(model)(X)[0])
