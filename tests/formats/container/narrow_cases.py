"""Small models, with their feeds, that use a weight in each of the ways in which it can be narrowed."""

import numpy as np
from onnx import helper

from tests.support import parse_model, random

X = {"x": random(2, 75)}
IDS = {"ids": np.array([0, 7, -1, 30, 31])}
IMAGE = {"x": random(1, 32, 12, 12)}
W, V, U = (random(75, columns) for columns in (83, 96, 61))
TABLE, FILTER = random(83, 75, seed=1), random(32, 32, 3, 3)
HEADS = """q = {0}(x, a)  k = {0}(x, b)  v = {0}(x, c)
    y = Reshape(q, flat)  z = Reshape(k, flat)  u = Reshape(v, flat)"""
TIED = "e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t)"
IN_A_LOOP = """y = Loop(twice, "", x) < body = b (int64 i, bool go, v) => (on, next) {
    on = Identity(go)  p = MatMul(v, w)  next = Softsign(p) } >"""


def as_constant_nodes(source):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in source.graph.initializer]
    nodes += source.graph.node
    del source.graph.node[:], source.graph.initializer[:]
    source.graph.node.extend(nodes)
    return source


def as_defaults(source):
    for tensor in source.graph.initializer:
        source.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return source


def case(text, feed, constants, outputs="y", change=lambda source: source):
    return change(parse_model(text, feed, list(outputs), constants)), feed


CASES = {
    "product": case("y = MatMul(x, w)", X, {"w": W}),
    "gemm": case("y = Gemm<transB=1>(x, w, b)", X, {"w": W.T, "b": random(83)}),
    "lookup": case("y = Gather(table, ids)", IDS, {"table": TABLE}),
    "tied": case(TIED, IDS, {"table": TABLE}),
    "tied by gemm": case("e = Gather(table, ids)  y = Gemm<transB=1>(e, table)", IDS, {"table": TABLE}),
    "transposed": case("same = Identity(w)  t = Transpose(same)  y = MatMul(x, t)", X, {"w": W.T}),
    "merged": case(HEADS.format("MatMul"), X, {"a": W, "b": V, "c": U, "flat": [-1]}, "yzu"),
    "merged gemms": case(
        HEADS.format("Gemm<transB=1>"), X, {"a": W.T, "b": V.T, "c": U.T, "flat": [-1]}, "yzu"
    ),
    "one too small to merge": case(
        HEADS.format("MatMul"), X, {"a": W, "b": V[:, :9], "c": U, "flat": [-1]}, "yzu"
    ),
    "scaled after": case("p = MatMul(x, w)  y = Mul(p, gain)", X, {"w": W, "gain": random(83)}),
    "scaled before": case("s = Mul(w, gain)  y = MatMul(x, s)", X, {"w": W, "gain": random(83)}),
    "also no weight": case("y = MatMul(x, w)  z = Add(w, s)", X | {"s": random(1)}, {"w": W}, "yz"),
    "constant node": case(TIED, IDS, {"table": TABLE}, change=as_constant_nodes),
    "default": case(TIED, IDS, {"table": TABLE}, change=as_defaults),
    "loop": case(IN_A_LOOP, X, {"w": random(75, 75), "twice": np.int64(2)}),
    "stack": case("y = MatMul(x, w)", X, {"w": random(3, 75, 40)}),
    "filter": case("y = Conv(x, w)", IMAGE, {"w": FILTER}),
    "convolution": case(
        "c = Conv(x, w)  y = BatchNormalization(c, g, g, g, v)",
        IMAGE,
        {"w": FILTER, "g": random(32), "v": random(32) ** 2 + 1},
    ),
    "recurrent": case(
        "y = LSTM<hidden_size=32>(x, w, r)",
        {"x": random(3, 1, 40)},
        {"w": random(1, 128, 40) / 6, "r": random(1, 128, 32) / 6},
    ),
}


def bits_of(model, feed):
    return [array.tobytes() for array in model.run(feed)]
