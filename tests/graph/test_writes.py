"""A write into what the graph API hands out takes effect or raises, and what it was given is copied."""

import copy
import json

import ml_dtypes
import numpy as np
import pytest

import tolva
from tolva import ops

X = np.ones((1, 4), np.float32)


@pytest.fixture
def graph():
    x = ops.Data("x", [1, 4])
    product = x @ ops.Const(np.ones((4, 2), np.float32), name="w") + ops.Constant(value=X[:, :2], name="b")
    built = tolva.Graph("g", [x], [ops.Transpose(product, perm=[0, 1], name="turn")])
    built.metadata["a"] = "b"
    return tolva.load(built.to_onnx())


def test_arrays_are_read_only_and_a_setter_changes_them(graph):
    weights = graph.tensors["w"].node
    for array in (weights.value, weights.attrs["value"], graph.nodes["b"].attrs["value"]):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    with pytest.raises(AttributeError):
        weights.value = 0
    weights.set_attr_value(weights.value * 0)
    assert tolva.Model(graph)(X).tolist() == [[1, 1]]


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
@pytest.mark.parametrize("dtype", [np.float32, bool, ml_dtypes.bfloat16, ml_dtypes.int4, object])
def test_an_array_cannot_be_made_writeable_again(dtype, shape):
    given = np.full(shape, "a" if dtype is object else 1, dtype)
    array = ops.Const(given).value
    np.testing.assert_array_equal(array, given, strict=True)
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    assert array.copy().flags.writeable


def test_lists_and_dicts_are_read_only_and_their_copies_are_not(graph):
    attrs = graph.nodes["turn"].attrs
    for held, key in ((attrs["perm"], 0), (graph.tensors, "w"), (tolva.Model(graph).metadata, "a")):
        with pytest.raises(TypeError, match="read-only"):
            held[key] = 1
        with pytest.raises(TypeError, match="read-only"):
            held.pop(key)
        held.copy()[key] = copy.copy(held)[key] = 1
    assert json.dumps([attrs["perm"], tolva.Model(graph).metadata]) == '[[0, 1], {"a": "b"}]'
    attrs["perm"] = attrs["perm"][::-1]
    graph.metadata["a"] = "c"
    assert (tolva.Model(graph)(X).shape, tolva.Model(graph).metadata) == ((2, 1), {"a": "c"})


def test_what_was_passed_in_may_change_afterwards():
    x = ops.Data("x", [1, 4])
    array, numbers, order, shape = X.copy(), [[1, 2, 3, 4]], [1, 0], np.array([1, 4])
    last = ops.Add(x * array, numbers)
    graph = tolva.Graph("g", [x], {"y": ops.Transpose(last, perm=order), "z": last})
    model = tolva.Model(graph, shapes={"x": shape})
    array[...] = numbers[0][0] = shape[1] = 9
    order.reverse()
    last.set_input_A(last.inputs[0])  # An edit reads a node's numbers again.
    for each in (model, tolva.Model(graph)):
        assert each.run([X], ["y"])[0].tolist() == [[2], [3], [4], [5]]
