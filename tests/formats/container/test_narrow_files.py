"""`convert(weights=)` stores the very weights of `Model(weights=)`, and nothing rounds them again."""

import pickle

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tolva
from tests.support import assert_close, parse_model, random, run_oracle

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


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8", "int4", "int4:24"])
@pytest.mark.parametrize("name", CASES)
def test_a_file_gives_the_bits_of_the_model(name, weights, tmp_path):
    source, feed = CASES[name]
    model = tolva.Model(source, weights=weights)
    saved = tolva.Model(tolva.convert(source, tmp_path / "a.tolva", weights=weights))
    assert bits_of(saved, feed) == bits_of(model, feed) != bits_of(tolva.Model(source), feed)


LAYERS = ("filter", "convolution", "recurrent")


@pytest.mark.parametrize(
    ("name", "weights"),
    [*((name, "bfloat16") for name in CASES), *((name, "int4") for name in CASES if name not in LAYERS)],
)
def test_the_kernels_compute_with_what_the_file_stores(name, weights, tmp_path):
    source, feed = CASES[name]
    path = tolva.convert(source, tmp_path / "a.tolva", weights=weights)
    decoded = tolva.Model(tolva.load(path).to_onnx(), optimize=False)
    for actual, expected in zip(tolva.Model(path).run(feed), decoded.run(feed), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", ["filter", "recurrent"])
def test_a_float_layer_computes_with_its_integer_weights_in_float16(name, tmp_path):
    source, feed = CASES[name]
    path = tolva.convert(source, tmp_path / "a.tolva", weights="int8")
    decoded = type(source).FromString(source.SerializeToString())
    for tensor in decoded.graph.initializer:
        stored = tolva.Model(path).run({}, [tensor.name])[0]
        tensor.CopyFrom(numpy_helper.from_array(stored.astype(np.float16).astype(np.float32), tensor.name))
    assert_close(tolva.Model(path, winograd=False)(**feed), run_oracle(decoded, feed)[0])
    assert path.file_bytes < 0.3 * source.ByteSize() + 8192


@pytest.mark.parametrize("weights", ["float16", "int8", "int4"])
@pytest.mark.parametrize("name", ["tied", "merged gemms", "default", "convolution"])
def test_no_further_copy_rounds_again(name, weights, tmp_path):
    source, feed = CASES[name]
    model = tolva.Model(source, weights=weights)
    first = tolva.convert(source, tmp_path / "a.tolva", weights=weights)
    again = tolva.convert(first, tmp_path / "b.tolva", weights=weights)
    plain = tolva.convert(first, tmp_path / "c.tolva", packed=False)
    copies = [tolva.Model(path) for path in (again, plain, tolva.convert(first, tmp_path / "d.tolva"))]
    copies += [
        tolva.Model(first, weights=weights),
        tolva.Model(pickle.loads(pickle.dumps(tolva.load(first)))),
    ]
    copies += [pickle.loads(pickle.dumps(each)) for each in (model, tolva.Model(first))]
    assert [bits_of(copy, feed) for copy in copies] == [bits_of(model, feed)] * len(copies)
    assert again.file_bytes == plain.file_bytes == first.file_bytes


@pytest.mark.parametrize("weights", ["float16", "int8", "int4"])
@pytest.mark.parametrize("op", ["MatMul", "Gemm<transB=1>"])
def test_large_weights_are_recovered_from_their_packed_forms(op, weights):
    feed = {"x": random(2, 301)}
    constants = {name: random(301, columns) for name, columns in zip("abc", (123, 144, 161), strict=True)}
    constants = {name: w if op == "MatMul" else w.T for name, w in constants.items()}
    text = f"{HEADS.format(op)}  t = Transpose(d)  w = MatMul(x, t)"
    source = parse_model(text, feed, "yzuw", constants | {"d": random(133, 301), "flat": [-1]})
    model = tolva.Model(source, weights=weights)
    assert bits_of(pickle.loads(pickle.dumps(model)), feed) == bits_of(model, feed)
    assert_close(model.run(feed, outputs=["k"])[0].ravel(), model.run(feed)[1])


@pytest.mark.parametrize("name", ["transposed", "merged", "merged gemms", "scaled before", "constant node"])
def test_rearranged_weights_stay_narrow(name):
    source, _ = CASES[name]
    narrow, wide = (tolva.Model(source, weights=each).plan for each in ("int4", None))
    assert narrow.weight_bytes < 0.3 * wide.weight_bytes
    assert [step.type for step in narrow] == [step.type for step in wide]


def test_a_use_that_is_no_weight_keeps_the_exact_values():
    source, feed = CASES["also no weight"]
    np.testing.assert_array_equal(tolva.Model(source, weights="int4").run(feed)[1], W + feed["s"])


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_weight_whose_uses_want_different_blocks_keeps_its_name(weights):
    text = "p = MatMul(x, w)  y = Gemm<transB=1>(p, w)  z = Gather(w, ids)"
    model = tolva.Model(parse_model(text, X | IDS, "yz", {"w": W}), weights=weights)
    assert 0 < np.abs(model.run({}, ["w"])[0] - W).max() < np.abs(W).max() / 8


def test_asking_for_fewer_bits_than_a_file_has_narrows_it(tmp_path):
    source, _ = CASES["product"]
    path = tolva.convert(source, tmp_path / "a.tolva", weights="int8")
    assert tolva.Model(path, weights="int4").plan.steps[0].kernel.startswith("int4")
    assert tolva.Model(path, weights="float16").plan.steps[0].kernel.startswith("int8")


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_float16_file_takes_integer_weights(precision, tmp_path):
    feed = {"ids": IDS["ids"]}
    source = parse_model(f"{TIED}  z = Tanh(y)", feed, "z", {"table": TABLE.astype(np.float16) / 8})
    model = tolva.Model(source, weights="int4", precision=precision)
    saved = tolva.Model(tolva.convert(source, tmp_path / "a.tolva", weights="int4", precision=precision))
    assert bits_of(saved, feed) == bits_of(model, feed)
    assert any(step.kernel.startswith("int4") for step in saved.plan)
    exact = tolva.Model(source)(**feed)
    assert np.abs(model(**feed) - exact).max() < 0.1
