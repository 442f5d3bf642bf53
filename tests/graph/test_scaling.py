"""An edit does as much work in a large graph as in a small one, and leaves nothing behind."""

import gc
import sys

import numpy as np
import pytest

import tolva
from tolva import _core, ops

SMALL, LARGE = 100, 1000
PLENTY = 10**12


def work_of(task):
    """The nodes and edges that the builder visits, its allocations, and the calls that Python makes."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    steps = _core.builder_steps()
    _core.fail_allocation(PLENTY)
    sys.setprofile(count)
    try:
        task()
    finally:
        sys.setprofile(None)
        allocations = PLENTY - _core.fail_allocation(-1)
    return np.array([_core.builder_steps() - steps, allocations, calls])


def layer(x, index):
    return ops.Softmax(x, name=f"s{index}")


def chain(x, count):
    for index in range(count):
        x = layer(x, index)
    return [x]


def residual(x, count):
    for index in range(count):
        x = x + layer(x, index) * 2
    return [x]


def many_outputs(x, count):
    return [layer(x, index) for index in range(count)]


def many_inputs_of_one_node(x, count):
    return [ops.Sum(*many_outputs(x, count))]


def with_branches(x, count):
    for index in range(count):
        x = layer(x, index)
        if index % 10 == 0:
            branch = tolva.Graph("branch", [], [-x], captures=[x])
            x = ops.If(np.array(True), then_branch=branch, else_branch=branch)
    return [x]


def make(shape, count, loaded):
    x = ops.Data("x", [-1, "n", 4])
    graph = tolva.Graph("g", [x], shape(x, count))
    return tolva.load(graph.to_onnx()) if loaded else graph


def swap(graph, name):
    node = graph.nodes[name]
    graph.replace(node, ops.Softmax(node.inputs[0], axis=1, name=name))


def insert(graph, name):
    graph.replace(graph.nodes[name], ops.Relu(graph.nodes[name]) * 2)


def insert_and_remove(graph, name):
    node = graph.nodes[name]
    added = ops.Relu(node.inputs[0])
    node.set_input_input(added)
    graph.replace(added.name, added.inputs[0])


def set_attribute(graph, name):
    graph.nodes[name].set_attr_axis(0)


def refuse(graph, name):
    with pytest.raises(tolva.ModelError, match="duplicate"):
        graph.replace(graph.nodes[name], ops.Relu(graph.nodes[name], name=name))


EDITS = [swap, insert, insert_and_remove, set_attribute, refuse]


@pytest.mark.parametrize(
    ("shape", "loaded"),
    [
        (chain, False),
        (chain, True),
        (residual, False),
        (many_outputs, True),
        (many_inputs_of_one_node, False),
        (with_branches, True),
    ],
)
def test_an_edit_does_no_more_work_in_a_large_graph(shape, loaded):
    def costs(count):
        graph = make(shape, count, loaded)
        last = graph.outputs[-1]
        for edit in EDITS:
            for index in (0, count // 2, count - 10):

                def task(edit=edit, name=f"s{index}"):
                    edit(graph, name)
                    assert last.shape == graph.nodes[len(graph.nodes) // 2].shape == (-1, "n", 4)

                yield f"{edit.__name__} at {index}", work_of(task)

    list(costs(SMALL))  # Makes the operators' classes.
    for (_, small), (what, large) in zip(costs(SMALL), costs(LARGE), strict=True):
        assert (large <= 1.2 * small).all(), what


def test_a_change_of_shape_costs_only_as_far_as_it_reaches():
    def cost(count):
        x = ops.Data("x", [2, 4])
        weights, back = ops.Const(np.ones((4, 3), np.float32)), ops.Const(np.ones((3, 4), np.float32))
        (last,) = chain(ops.ReduceSum(ops.Relu(x @ weights), [1]) * back[0], count)
        graph = tolva.Graph("g", [x], [last])

        def task():
            weights.set_attr_value(np.ones((4, 5), np.float32))
            assert last.shape == (2, 4)
            graph.replace(weights, np.ones((4, 6), np.float32))
            graph.set_outputs([ops.Relu(last)])
            assert graph.nodes[-1].inputs[0].shape == (2, 4)

        return work_of(task)

    assert (cost(LARGE) <= 1.2 * cost(SMALL)).all()


def test_a_change_that_reaches_far_waits_until_it_is_asked_for():
    def cost(count):
        graph = make(chain, count, loaded=False)
        x = graph.inputs[0].node
        x.update_output_desc_y(shape=[1])
        again = work_of(lambda: x.update_output_desc_y(shape=[2]))
        assert graph.outputs[0].shape == (2,)
        return again

    assert (cost(LARGE) <= 1.2 * cost(SMALL)).all()


def by_constructors(count):
    x = last = ops.Data("x", ["n"])
    for _ in range(count):
        last = ops.Relu(ops.Neg().set_input_X(last))
    return x, last


def from_the_end(count):
    last = first = ops.Neg()
    for _ in range(count):
        first = first.set_input_X(ops.Neg()).inputs[0].node
    return first.set_input_X(ops.Data("x", ["n"])).inputs[0], last


def on_a_missing_input(count):
    first = ops.Neg()
    (last,) = chain(first, count)
    return first.set_input_X(ops.Data("x", ["n"])).inputs[0], last


def by_insertion(count):
    x = ops.Data("x", ["n"])
    first = ops.Neg(x)
    graph = tolva.Graph("g", [x], [ops.Neg(first)])
    for _ in range(count):
        graph.replace(first, ops.Relu(first))
    return x, graph.outputs[0]


@pytest.mark.parametrize("build", [by_constructors, from_the_end, on_a_missing_input, by_insertion])
def test_building_a_chain_is_linear(build):
    def task(count):
        x, last = build(count)
        assert tolva.Graph("chain", [x], [last]).infer_shapes()[last.name].shape == last.shape == ("n",)

    assert (work_of(lambda: task(LARGE)) <= 1.2 * LARGE / SMALL * work_of(lambda: task(SMALL))).all()


def test_a_chain_is_built_copied_and_freed_without_recursion():
    gc.collect()
    blocks = _core.live_blocks()
    x, last = by_constructors(5_000)
    graph = tolva.Graph("chain", [x], [last])
    assert len(graph.extract([x], [last]).nodes) == len(tolva.load(graph.to_onnx()).nodes) == 10_000
    del x, last, graph
    assert _core.live_blocks() == blocks  # Without waiting for the collector.


def test_repeated_edits_hold_no_more_memory():
    x = ops.Data("x", ["n", 4])
    weights = ops.Const(np.ones(4, np.float32))
    graph = tolva.Graph("g", [x], [ops.NonZero(*chain(x * weights, 3))])

    def blocks_after(rounds):
        """The most that were in use, since tables of sizes are replaced when they fill up."""
        most = 0
        for index in range(rounds):
            swap(graph, "s1")
            insert_and_remove(graph, "s2")
            set_attribute(graph, "s0")
            weights.set_attr_value(np.full(4, index, np.float32))
            graph.replace(graph.outputs[0], ops.NonZero(graph.nodes["s2"]))
            most = max(most, _core.live_blocks())
        return most

    gc.collect()
    assert blocks_after(600) + 2 >= blocks_after(1200)
