"""Loading a graph, looking at it, cutting it, changing it and saving it."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tolva
from tests.support import assert_close, parse_model, random, run_oracle
from tolva import ops

FEED = {"x": random(2, 4), "z": random(2, 3)}
WEIGHTS = random(4, 3)


@pytest.fixture
def source():
    text = "p = MatMul(x, w)  r = Relu(p)  idle = Neg(r)  s = Add(r, z)  y = Softmax<axis=0>(s)"
    model = parse_model(text, FEED, constants={"w": WEIGHTS}, shapes={"x": ["n", 4], "z": ["n", 3]}, opset=13)
    helper.set_model_props(model, {"licence": "none"})
    return model


@pytest.fixture
def graph(source):
    return tolva.load(source)


def test_a_loaded_graph_shows_its_nodes_and_tensors(graph):
    assert graph.nodes.keys() == ["MatMul_0", "Relu_1", "Neg_2", "Add_3", "Softmax_4"]
    assert (graph.nodes[-1].attrs, graph.nodes["Add_3"].inputs[0].name) == ({"axis": 0}, "r")
    assert (graph.inputs.keys(), graph.outputs.keys(), graph.metadata) == (
        ["x", "z"],
        ["y"],
        {"licence": "none"},
    )
    assert_close(graph.tensors["w"].node.value, WEIGHTS)
    assert graph.infer_shapes()["y"] == tolva.TensorInfo("y", np.dtype("float32"), ("n", 3))
    assert graph.infer_shapes({"x": (5, 4)})["idle"].shape == (5, 3)
    with pytest.raises(tolva.InputError, match="did you mean 'x'"):
        graph.infer_shapes({"X": (5, 4)})


@pytest.mark.parametrize("name", ["模型 1.onnx", "model.tolva"])
def test_saving_keeps_everything(source, graph, tmp_path, name):
    graph.save(tmp_path / name)
    again = tolva.load(tmp_path / name)
    assert (again.nodes.keys(), again.metadata) == (graph.nodes.keys(), graph.metadata)
    onnx.checker.check_model(again.to_onnx(), full_check=True)
    assert_close(tolva.Model(tmp_path / name)(**FEED), run_oracle(source, FEED)[0])


def test_a_path_must_say_its_format(graph, tmp_path):
    with pytest.raises(tolva.ConfigError, match=r"\.onnx or \.tolva"):
        graph.save(tmp_path / "model.bin")


def test_the_parts_of_a_cut_compute_the_whole(graph):
    front, back = graph.extract(["x"], ["r"]), graph.extract(["r", graph.inputs["z"]], "y")
    assert (front.nodes.keys(), back.inputs["r"].shape) == (["MatMul_0", "Relu_1"], ("n", 3))
    assert_close(tolva.Model(back)(tolva.Model(front)(FEED["x"]), FEED["z"]), tolva.Model(graph)(**FEED))
    back.nodes[-1].set_attr_axis(1)
    assert graph.nodes[-1].attrs["axis"] == 0


def test_a_cut_may_pass_between_the_outputs_of_a_node():
    x = ops.Data("x", [4])
    low, high = ops.Split(x, num_outputs=2, name="s")
    part = tolva.Graph("g", [x], {"y": low - high}).extract([x, high], ["y"])
    assert tolva.Model(part)([1, 2, 3, 4], [10, 10]).tolist() == [-9, -8]


def test_a_cut_names_what_it_lacks(graph):
    with pytest.raises(tolva.ModelError, match="also depend on 'z'"):
        graph.extract(["r"], ["y"])
    with pytest.raises(tolva.ModelError, match="no tensor 'idel'; did you mean 'idle'"):
        graph.extract(["x"], ["idel"])


def test_replacing_leaves_built_models_alone(graph):
    before = tolva.Model(graph)
    graph.replace("r", ops.Tanh(graph.tensors["p"], name="tanh")).replace("w", WEIGHTS * 2)
    assert "Relu_1" not in graph.nodes
    product = FEED["x"] @ WEIGHTS
    assert_close(tolva.Model(graph).run(FEED, ["s"])[0], np.tanh(product * 2) + FEED["z"])
    assert_close(before.run(FEED, ["s"])[0], np.maximum(product, 0) + FEED["z"])


def test_replacing_inserts_nodes_and_keeps_the_outputs_name(graph):
    expected = tolva.Model(graph)(**FEED) * 2
    graph.replace("y", graph.outputs["y"] * 2)
    assert_close(tolva.Model(graph).run(FEED)["y"], expected)
    assert_close(run_oracle(onnx.load_from_string(graph.to_onnx()), FEED)[0], expected)


def test_replacing_an_input_changes_the_inputs(graph):
    raw = ops.Data("raw", ["n", 4], "uint8")
    graph.replace("x", raw.astype("float32") / 255).replace("z", np.zeros(3, np.float32))
    assert tolva.Model(graph).inputs.keys() == ["raw"]


def test_a_replacement_that_does_not_fit_changes_nothing(graph):
    before = graph.to_onnx()
    with pytest.raises(tolva.ShapeError, match="MatMul_0"):
        graph.replace("w", random(5, 3))
    assert graph.to_onnx() == before


def test_a_replacement_cannot_wait_for_its_own_consumer(graph):
    before = graph.to_onnx()
    with pytest.raises(tolva.ModelError, match="cycle"):
        graph.replace("r", ops.Tanh(graph.tensors["p"]).add_control_input(graph.nodes["Softmax_4"]))
    assert graph.to_onnx() == before


def test_a_new_node_is_named_after_its_position(graph):
    nodes = graph.nodes
    graph.replace("s", ops.Abs(graph.tensors["s"]))
    assert nodes.keys()[3:] == ["Add_3", "Abs_4", "Softmax_4"]


def test_a_tensor_and_the_table_agree_on_unknown_sizes():
    x = ops.Data("x", [-1, 4])
    y = ops.Reshape(x, ops.Concat(ops.Shape(x)[:1], [-1], axis=0), name="y")
    assert y.shape == tolva.Graph("g", [x], [y]).infer_shapes()["y"].shape == (-1, 4)


def test_editing_reaches_into_branches():
    feed = {"x": random(3), "flag": np.array(True)}
    text = """t = Neg(x)
        y = If(flag) <then_branch = a () => (float[3] p) { p = Abs(t) },
                      else_branch = b () => (float[3] q) { q = Add(x, t) }>"""
    graph = tolva.load(parse_model(text, feed))
    assert graph.nodes[1].attrs["then_branch"].nodes[0].inputs[0] is graph.tensors["t"]
    assert_close(
        tolva.Model(graph.extract(["x", "t", "flag"], ["y"]))(feed["x"], [1, -2, 3], True),
        np.float32([1, 2, 3]),
    )
    graph.replace("t", graph.inputs["x"] * 3)
    assert_close(tolva.Model(graph)(**feed), np.abs(feed["x"] * 3))


def test_an_input_keeps_its_default(source):
    source.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4, 3]))
    model = tolva.Model(tolva.load(source))
    assert_close(model.run(FEED, ["p"])[0], FEED["x"] @ WEIGHTS)
    assert_close(model.run(FEED | {"w": -WEIGHTS}, ["p"])[0], FEED["x"] @ -WEIGHTS)


def test_a_precision_plan_survives_loading(source, tmp_path):
    tolva.convert(source, tmp_path / "m.tolva", precision={"MatMul_0": "float16"})
    part = tolva.load(tmp_path / "m.tolva").extract(["x"], ["p"])
    assert [str(step.dtype) for step in tolva.Model(part).plan.steps if step.type == "MatMul"] == ["float16"]


def test_an_unused_input_stays_if_its_replacement_reads_it():
    x, spare = ops.Data("x", [2]), ops.Data("spare", [2])
    graph = tolva.Graph("g", [spare, x], [-x])
    for tensor in graph.inputs:
        graph.replace(tensor, tensor / 2 - 1)
    assert tolva.Model(graph)([0, 0], [4, 6]).tolist() == [-1, -2]
    assert graph.replace(spare, np.zeros(2, np.float32)).inputs.keys() == ["x"]


def test_a_cut_through_a_cycle_names_it(graph):
    graph.tensors["r"].node.set_input_X(graph.tensors["s"])
    with pytest.raises(tolva.ModelError, match="cycle"):
        graph.extract(["x", "z"], ["y"])


@pytest.mark.parametrize("name", ["p\0", "\ud800", None, 0])
def test_what_cannot_be_a_name_is_not_found(graph, name):
    for view in (graph.nodes, graph.tensors):
        assert (view.get(name), name in view) == (None, False)


def test_the_views_work_as_a_tuple_and_a_dict_do(graph):
    nodes, tensors = tuple(graph.nodes), dict(graph.tensors)
    for part in (slice(1, 3), slice(None, None, -2), slice(-2, 99), slice(9, None)):
        assert graph.nodes[part] == nodes[part]
    assert list({"first": 0} | graph.tensors | {"last": 0}) == ["first", *tensors, "last"]
    assert list(reversed(graph.tensors.keys())) == list(reversed(tensors))


def test_an_output_cannot_keep_the_name_of_an_input_that_stays():
    x = ops.Data("x", [2])
    graph = tolva.Graph("g", [x], [x])
    with pytest.raises(tolva.ModelError, match="name of another input"):
        graph.replace(x, -x)
    assert len(graph.nodes) == 0
