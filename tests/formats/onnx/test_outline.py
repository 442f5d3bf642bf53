"""The reader leaves tensors' elements out of what it parses. That must never hide anything else."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tolva
from tests.support import make_model


def stored(rng, name):
    """A vector in any of the ways that ONNX stores one, of a size around those in which the file is read."""
    array = rng.integers(0, 100, rng.choice([1, 900, 1020, 3000, 20000]) + rng.integers(8))
    dtype = np.dtype(rng.choice(["float32", "float64", "float16", "int8", "int64", "uint64"]))
    if rng.random() < 0.5:
        return numpy_helper.from_array(array.astype(dtype), name), array
    return helper.make_tensor(
        name, helper.np_dtype_to_tensor_dtype(dtype), array.shape, array.astype(dtype)
    ), array


def nested(rng, node, depth):
    for level in range(depth):
        body = helper.make_graph([node], "body", [], [onnx.ValueInfoProto(name=node.output[0])])
        other = helper.make_graph([], "other", [], [onnx.ValueInfoProto(name="e")], [])
        other.node.append(helper.make_node("Constant", [], ["e"], value=first_tensor(node)))
        node = helper.make_node(
            "If", ["yes"], [f"{node.output[0]}_{level}"], then_branch=body, else_branch=other
        )
        node.doc_string = "d" * int(rng.integers(6000))
    return node


def first_tensor(node):
    attributes = {attribute.name: attribute for attribute in node.attribute}
    return (
        attributes["value"].t if "value" in attributes else first_tensor(attributes["then_branch"].g.node[0])
    )


def scattered_model(rng):
    """Tensors in initializers, attributes and bodies, with long text between. Also what each output holds."""
    nodes, initializers, expected = [], [], {}
    for index in range(rng.integers(1, 8)):
        tensor, array = stored(rng, f"w{index}_" + "n" * int(rng.integers(5000)))
        if rng.random() < 0.5:
            initializers.append(tensor)
            nodes.append(helper.make_node("Identity", [tensor.name], [f"y{index}"]))
        else:
            constant = helper.make_node("Constant", [], [f"y{index}"], value=tensor)
            nodes.append(nested(rng, constant, rng.choice([0, 1, 10])))
        expected[nodes[-1].output[0]] = array
    model = make_model(nodes, {"yes": np.array(True)}, expected)
    model.graph.initializer.extend(initializers)
    helper.set_model_props(model, {"last": "m" * int(rng.integers(9000))})
    return model, expected


@pytest.mark.parametrize("seed", range(30))
def test_everything_is_found_wherever_the_tensors_lie(seed, tmp_path):
    source, expected = scattered_model(np.random.default_rng(seed))
    onnx.save(source, tmp_path / "model.onnx")
    model = tolva.Model(tmp_path / "model.onnx")
    assert model.metadata == {"last": source.metadata_props[0].value}
    for name, array in model.run([True]).items():
        np.testing.assert_array_equal(array, expected[name])


@pytest.mark.parametrize("seed", range(10))
def test_a_file_that_is_cut_in_its_graph_says_so(seed, tmp_path):
    rng = np.random.default_rng(seed)
    source = scattered_model(rng)[0]
    for size in rng.integers(10, source.graph.ByteSize(), 10):
        (tmp_path / "model.onnx").write_bytes(source.SerializeToString()[:size])
        with pytest.raises(tolva.ModelError, match="cut short"):
            tolva.load(tmp_path / "model.onnx")
