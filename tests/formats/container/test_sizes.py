"""A converted file is no larger than its source, apart from its header."""

from importlib.resources import files
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tolva
from tests.formats.container.narrow_cases import CASES, IDS, TABLE, TIED, W, X, bits_of, case
from tests.support import assert_close, make_model, random, run_oracle

HEADER = 200  # With what says where a few tensors are.
BYTES = np.random.default_rng(0).integers(0, 256, (96, 4, 16), np.uint8)


def casts():
    """Each is small, but together they would double the file."""
    text = (
        " ".join(f"f{i} = Cast<to=1>(h{i})  p{i} = MatMul(x, f{i})" for i in range(3))
        + " y = Sum(p0, p1, p2)"
    )
    return case(text, X, {f"h{i}": random(75, 50, seed=i).astype(np.float16) for i in range(3)})


def function_called_often():
    weight = helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(W[:, :75] / 9))
    nodes = [weight, helper.make_node("MatMul", ["a", "w"], ["b"])]
    layer = helper.make_function("own", "Layer", ["a"], ["b"], nodes, [helper.make_opsetid("", 17)])
    source = make_model(
        [helper.make_node("Layer", [a], [b], domain="own") for a, b in ("xp", "py")], X, ["y"]
    )
    source.functions.append(layer)
    source.opset_import.append(helper.make_opsetid("own", 1))
    return source, X


SOURCES = {
    "no weights": case("y = Relu(x)", X, {}),
    "many nodes": case(" ".join(f"{b} = Sin({a})" for a, b in pairwise("xabcdefghijklmnopqrsy")), X, {}),
    "tiny": case("y = MatMul(x, w)", X, {"w": W[:, :2]}),
    "tied": CASES["tied"],
    "also no weight": CASES["also no weight"],
    "float16": case(TIED, IDS, {"table": TABLE.astype(np.float16)}),
    "float16 along both axes": case(
        "p = MatMul(x, w)  y = Gemm<transB=1>(p, w)",
        {"x": X["x"].astype(np.float16)},
        {"w": W.astype(np.float16)},
    ),
    "casts": casts(),
    "function": function_called_often(),
    "tiled": case("w = Tile(column, times)  y = MatMul(x, w)", X, {"column": W[:, :1], "times": [1, 50]}),
    "qdq": case(
        "q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  w = DequantizeLinear(c, s)  y = MatMul(d, w)",
        X,
        {"c": (W * 30).astype(np.int8), "s": np.float32(0.02)},
    ),
    "nbits": case(
        "y = com.microsoft.MatMulNBits<K=128, N=96, bits=4, block_size=32>(x, b, s)",
        {"x": random(2, 128)},
        {"b": BYTES, "s": random(96 * 4)},
    ),
}
OPTIONS = [{}, {"precision": "float16"}, {"precision": "int8"}, {"weights": "bfloat16"}, {"weights": "int4"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", SOURCES)
def test_the_file_does_not_grow_and_gives_the_same_bits(name, options, tmp_path):
    source, feed = SOURCES[name]
    done = tolva.convert(source, tmp_path / "a.tolva", **options)
    assert done.file_bytes <= source.ByteSize() + HEADER
    assert bits_of(tolva.Model(done), feed) == bits_of(tolva.Model(source, **options), feed)


def test_a_weight_that_only_one_of_its_nodes_narrows_is_stored_once(tmp_path):
    source, feed = CASES["tied"]
    options = {"precision": {"type:MatMul": "int8"}}
    done = tolva.convert(source, tmp_path / "a.tolva", **options)
    assert done.file_bytes <= source.ByteSize() + HEADER
    assert bits_of(tolva.Model(done), feed) == bits_of(tolva.Model(source, **options), feed)


def test_tensors_that_share_their_external_data_are_stored_once(tmp_path):
    source, feed = case("y = MatMul(x, a)  t = Tanh(x)  z = MatMul(t, b)", X, {"a": W, "b": W}, "yz")
    expected = bits_of(tolva.Model(source), feed)
    (tmp_path / "data").write_bytes(W.tobytes())
    for tensor in source.graph.initializer:
        onnx.external_data_helper.set_external_data(tensor, "data", 0, W.nbytes)
        tensor.ClearField("raw_data")
    (tmp_path / "a.onnx").write_bytes(source.SerializeToString())
    done = tolva.convert(tmp_path / "a.onnx", tmp_path / "a.tolva")
    assert done.file_bytes <= W.nbytes + source.ByteSize() + HEADER
    assert bits_of(tolva.Model(done), feed) == expected


def test_the_weights_of_an_adapted_operator_are_not_widened(tmp_path):
    text = "y = com.microsoft.MatMulBnb4<K=128, N=96, block_size=64, quant_type=1>(x, b, s)"
    source, _ = case(text, {"x": random(2, 128)}, {"b": BYTES.ravel(), "s": random(192)})
    table_and_nodes = 3000
    assert tolva.convert(source, tmp_path / "a.tolva").file_bytes < source.ByteSize() + table_and_nodes


@pytest.mark.parametrize("precision", [None, "float32"])
def test_an_exported_network_does_not_grow_at_all(precision, tmp_path):
    source = files("tolva") / "data/digits.onnx"
    assert tolva.convert(source, tmp_path / "a.tolva", precision=precision).file_bytes <= len(
        source.read_bytes()
    )


@pytest.mark.parametrize(
    "precision", ["float16", {"*": "int8", "own": "int8", "Cos_2": "bfloat16"}, {"Sin*": "float16"}], ids=str
)
def test_what_a_file_leaves_unsaid_comes_back(precision, tmp_path):
    source, _ = case("a = Sin(x)  b = Tanh(a)  c = Cos(b)  d = Identity(c)  y = Sin(d)", X, {})
    source.graph.node[1].name, source.opset_import[0].version = "own", 13

    def nodes(origin):
        written = onnx.load_from_string(tolva.load(origin).to_onnx())
        named = {
            node.name: list(node.metadata_props) for node in written.graph.node if node.op_type != "Identity"
        }
        return written.opset_import[0].version, named

    converted = tolva.convert(source, tmp_path / "a.tolva", precision=precision)
    assert nodes(converted) == nodes(tolva.Model(source, precision=precision)._native)


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"weights": "int4"}], ids=str)
def test_float16_weights_behind_a_cast_are_stored_as_integers(options, tmp_path):
    source, feed = case("w = Cast<to=1>(h)  y = MatMul(x, w)", X, {"h": W.astype(np.float16)})
    done = tolva.convert(source, tmp_path / "a.tolva", **options)
    assert done.file_bytes < 0.6 * source.ByteSize()
    model = tolva.Model(done)
    assert model.plan.weight_bytes < 0.8 * source.ByteSize()
    assert bits_of(model, feed) == bits_of(tolva.Model(source, **options), feed)
    exported = onnx.load_from_string(tolva.load(done).to_onnx())
    assert_close(model(**feed), run_oracle(exported, feed)[0], 2e-2 if "precision" in options else 1e-3)


def test_converting_again_changes_nothing(tmp_path):
    text = "a = Conv<strides=[1]>(x, w)  b = Conv(x, w)  y = Add(a, b)"
    source, _ = case(text, {"x": random(1, 4, 9)}, {"w": random(4, 4, 3)})
    first = tolva.convert(source, tmp_path / "a.tolva")
    tolva.convert(first, tmp_path / "b.tolva")
    assert (tmp_path / "a.tolva").read_bytes() == (tmp_path / "b.tolva").read_bytes()
