"""A converted file is no larger than its source, apart from its header and its nodes' names and rules."""

from importlib.resources import files

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tolva
from tests.formats.container.narrow_cases import CASES, IDS, TABLE, TIED, W, X, bits_of, case
from tests.support import make_model, random

HEADER_AND_NAMES = 300
RULE = 40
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
    assert done.file_bytes <= source.ByteSize() + HEADER_AND_NAMES + RULE * len(source.graph.node)
    assert bits_of(tolva.Model(done), feed) == bits_of(tolva.Model(source, **options), feed)


def test_a_weight_that_only_one_of_its_nodes_narrows_is_stored_once(tmp_path):
    source, feed = CASES["tied"]
    options = {"precision": {"type:MatMul": "int8"}}
    done = tolva.convert(source, tmp_path / "a.tolva", **options)
    assert done.file_bytes <= source.ByteSize() + HEADER_AND_NAMES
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
    assert done.file_bytes <= W.nbytes + source.ByteSize() + HEADER_AND_NAMES
    assert bits_of(tolva.Model(done), feed) == expected


def test_the_weights_of_an_adapted_operator_are_not_widened(tmp_path):
    text = "y = com.microsoft.MatMulBnb4<K=128, N=96, block_size=64, quant_type=1>(x, b, s)"
    source, _ = case(text, {"x": random(2, 128)}, {"b": BYTES.ravel(), "s": random(192)})
    table_and_nodes = 3000
    assert tolva.convert(source, tmp_path / "a.tolva").file_bytes < source.ByteSize() + table_and_nodes


def test_an_exported_network_does_not_grow_at_all(tmp_path):
    source = files("tolva") / "data/digits.onnx"
    assert tolva.convert(source, tmp_path / "a.tolva").file_bytes <= len(source.read_bytes())
