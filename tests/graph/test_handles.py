"""Nodes, tensors and graphs as Python objects: their identity, their lifetime, and threads."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tolva
from tolva import _core, ops


def branch(output, **options):
    return tolva.Graph("branch", outputs=[output], **options)


def test_a_node_is_the_same_object_however_it_is_reached():
    x = ops.Data("x", [2])
    graph = tolva.Graph("g", [x], [ops.Neg(ops.Relu(x, name="relu"))])
    graph.nodes["relu"].note = "mine"
    gc.collect()
    assert graph.outputs[0].node.inputs[0].node.note == "mine"
    assert graph.tensors["x"] is x.outputs[0] is graph.nodes[0].inputs[0]


def test_a_replaced_weight_is_freed_at_once():
    x = ops.Data("x", [2])
    graph = tolva.Graph("g", [x], [x * ops.Const([1.0, 2.0], name="w")])
    old = weakref.ref(graph.nodes["w"])
    graph.replace("w", np.float32([3, 4]))
    assert old() is None


def data_cycle(x):
    first = ops.Add(x, x)
    return first.set_input_B(ops.Relu(first))


def body_with_its_own_node(x):
    body = branch(-x)
    node = ops.If(np.array(True), then_branch=body, else_branch=branch(x + 1))
    body.outputs[0].node.set_input_X(node)
    return node


@pytest.mark.parametrize(
    ("make", "message"), [(data_cycle, "cycle"), (body_with_its_own_node, "its own node")]
)
def test_a_cycle_is_an_error_and_is_collected(make, message):
    gc.collect()
    blocks = _core.live_blocks()
    x = ops.Data("x", [2])
    with pytest.raises(tolva.Error, match=message):
        tolva.Graph("g", [x], [make(x)])
    del x
    gc.collect()
    assert _core.live_blocks() == blocks


def test_a_cycle_may_last_for_a_while():
    x = ops.Data("x", [2])
    first = ops.Neg(x, name="first")
    second = ops.Relu(first, name="second")
    last = ops.Identity(second, name="last")
    graph = tolva.Graph("g", [x], [last])
    first.set_input_X(second)
    with pytest.raises(tolva.ModelError, match=r"cycle: '(first|second)' -> '\w+' -> '\1'"):
        graph.to_onnx()
    second.set_input_X(x)
    last.set_input_input(first)
    assert graph.nodes.keys() == ["second", "first", "last"]
    assert tolva.Model(graph)([-1, 2]).tolist() == [0, -2]


def test_a_graph_is_copied_whole_and_a_node_is_not():
    x = ops.Data("x", [2])
    graph = tolva.Graph("g", [x], [ops.Softmax(x, name="soft")])
    for other in (copy.copy(graph), copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        other.nodes["soft"].set_attr_axis(0)
        assert (other.name, graph.nodes["soft"].attrs) == ("g", {})
    for item in (x, x.outputs[0]):
        with pytest.raises(TypeError, match="cannot pickle"):
            copy.copy(item)


def test_an_output_that_is_gone_is_named():
    x = ops.Data("x", [6])
    split = ops.Split(x, num_outputs=3)
    last = ops.Neg(split.outputs[2], name="last")
    split.set_attr_num_outputs(2)
    for ask in (lambda: last.shape, lambda: tolva.Graph("g", [x], [last])):
        with pytest.raises(tolva.ModelError, match=r"'last' \(Neg\).* no longer has"):
            ask()
    split.set_attr_num_outputs(3)
    assert last.shape == (2,)


def test_an_edit_in_a_body_reaches_the_graph_around_it():
    x, other = ops.Data("x", [2]), ops.Data("other", [2])
    inner = ops.Neg(x, name="inner")
    body = branch(inner)
    graph = tolva.Graph("g", [x], [ops.If(np.array(True), then_branch=body, else_branch=body)])
    body.replace(inner, ops.Concat(inner, other, axis=0))
    assert (graph.outputs[0].shape, "other" in graph.tensors) == ((4,), True)
    graph.set_inputs([x, other])
    assert tolva.Model(graph)([1, 2], [3, 4]).tolist() == [-1, -2, 3, 4]


@pytest.fixture
def probe():
    """An operator whose inference calls whatever the list holds."""
    actions = []

    def infer(inputs, attrs):
        while actions:
            actions.pop()()
        return [(inputs[0].dtype, inputs[0].shape)]

    yield tolva.register_op("Probe", infer=infer), actions
    tolva.unregister("Probe")


def test_inference_may_edit_the_nodes_that_it_runs_for(probe):
    operator, actions = probe
    x = ops.Data("x", [2])
    node = operator().set_input_x(ops.Neg(x))
    last = ops.Relu().set_input_X(node)
    actions.append(lambda: node.set_input_x(ops.Data("y", [5])))
    x.update_output_desc_y(shape=[3])
    assert (last.shape, actions) == ((5,), [])


def test_an_interrupted_replacement_changes_nothing(probe):
    def interrupt():
        raise KeyboardInterrupt

    operator, actions = probe
    x = ops.Data("x", [2])
    graph = tolva.Graph("g", [x], [operator(ops.Neg(x, name="neg"))])
    actions.append(interrupt)
    with pytest.raises(KeyboardInterrupt):
        graph.replace("neg", x[:1])
    assert (graph.nodes.keys(), graph.outputs[0].shape) == (["neg", "Probe_1"], (2,))


def test_threads_edit_graphs_that_share_nodes(probe):
    operator, _ = probe
    x = ops.Data("x", [2])
    shared = operator(x * 2)

    def work(size):
        graph = tolva.Graph("g", [x], {"y": operator(ops.Tile(shared, [1], name="tile")) + 1})
        for round in range(60):
            x.update_output_desc_y(shape=[["n"], [2]][round % 2])
            graph.replace("tile", ops.Tile(shared, [size], name="tile"))
            graph.infer_shapes()
        return graph

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            graphs = list(pool.map(work, range(1, 5)))
    finally:
        sys.setswitchinterval(interval)
    assert [graph.outputs[0].shape for graph in graphs] == [(2,), (4,), (6,), (8,)]
