"""Narrow weights go into ONNX as standard nodes, and come back as they were."""

import numpy as np
import onnx
import pytest

import tolva
from tests.formats.container.narrow_cases import CASES, IDS, TABLE, TIED, W, X, bits_of, case
from tests.support import assert_close, parse_model, random, run_oracle

SOURCES = {
    **{name: each for name, each in CASES.items() if name not in ("default", "also no weight")},
    "summed over two axes": case(
        'y = Einsum<equation="bhk,hkd->bd">(x, w)', {"x": random(2, 4, 24)}, {"w": random(4, 24, 50)}
    ),
    "float16": case(TIED, IDS, {"table": TABLE.astype(np.float16) / 8}),
}


def narrowed(source, folder, **options):
    return tolva.load(tolva.convert(source, folder / "a.tolva", **options))


def exported(graph, folder):
    graph.save(folder / "a.onnx")
    return onnx.load(folder / "a.onnx")


@pytest.mark.parametrize(
    "options",
    [{"weights": "bfloat16"}, {"weights": "int4:24"}, {"precision": "int8"}, {"precision": "float16"}],
    ids=str,
)
@pytest.mark.parametrize("name", SOURCES)
def test_the_file_is_as_small_and_gives_the_same_bits(name, options, tmp_path):
    source, feed = SOURCES[name]
    graph = narrowed(source, tmp_path, **options)
    written = exported(graph, tmp_path)
    onnx.checker.check_model(written, full_check=True)
    assert written.ByteSize() < (tmp_path / "a.tolva").stat().st_size + 1500
    assert [node.type for node in tolva.load(written).nodes] == [node.type for node in graph.nodes]
    assert bits_of(tolva.Model(tmp_path / "a.onnx"), feed) == bits_of(tolva.Model(graph), feed)
    assert tolva.Model(written).plan.weight_bytes == tolva.Model(graph).plan.weight_bytes


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8", "int4:24"])
@pytest.mark.parametrize("name", ["product", "gemm", "tied", "loop", "summed over two axes"])
def test_another_engine_computes_the_same(name, weights, tmp_path):
    source, feed = SOURCES[name]
    graph = narrowed(source, tmp_path, weights=weights)
    assert_close(tolva.Model(graph)(**feed), run_oracle(exported(graph, tmp_path), feed)[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("weights", ["int8", "int4:24"])
@pytest.mark.parametrize("taps", [1, 3, 9, 16, 25, 64, 65])
def test_another_engine_decodes_the_same_filter(taps, weights, dtype, tmp_path):
    feed, constants = {"x": random(1, 75, 70, dtype=dtype)}, {"w": random(121, 75, taps, dtype=dtype)}
    source = parse_model("y = Conv(x, w)", feed, constants=constants)
    graph = narrowed(source, tmp_path, weights={"type:Conv": weights})
    written = exported(graph, tmp_path)
    written.graph.output.add(name="w")
    decoded = tolva.Model(graph).run({}, ["w"])[0]
    np.testing.assert_array_equal(decoded, run_oracle(written, feed)[1], strict=True)
    assert (decoded != constants["w"]).any()


def test_a_models_own_constant_nodes_are_written_narrow(tmp_path):
    source, feed = CASES["constant node"]
    model = tolva.Model(source, weights="int8")
    written = exported(tolva.load(model._native), tmp_path)
    assert written.ByteSize() < 0.4 * source.ByteSize()
    assert bits_of(tolva.Model(written), feed) == bits_of(model, feed)


def test_the_default_of_an_input_is_written_as_the_floats_that_it_stands_for(tmp_path):
    source, feed = CASES["default"]
    graph = narrowed(source, tmp_path, weights="int4")
    written = exported(graph, tmp_path)
    assert [tensor.data_type for tensor in written.graph.initializer] == [onnx.TensorProto.FLOAT]
    assert_close(tolva.Model(written)(**feed), tolva.Model(graph)(**feed))


def test_a_decoder_that_another_tool_has_changed_stays_a_node(tmp_path):
    source, feed = CASES["product"]
    written = exported(narrowed(source, tmp_path, weights="int8"), tmp_path)
    del written.graph.node[0].input[2], written.graph.node[1].metadata_props[:]
    assert [node.type for node in tolva.load(written).nodes if node.type != "Const"][-2:] == [
        "DequantizeLinear",
        "MatMul",
    ]
    assert_close(tolva.Model(written)(**feed), run_oracle(written, feed)[0])


def test_a_graph_that_cannot_move_to_the_opset_with_blocks_is_refused(tmp_path):
    source = parse_model("p = MatMul(x, w)  y, mask = Dropout(p)", X, ["y", "mask"], {"w": W}, opset=9)
    graph = narrowed(source, tmp_path, weights="int8")
    with pytest.raises(
        tolva.UnsupportedError, match=r"Dropout.*to opset 21, which node 'w/DequantizeLinear'"
    ):
        graph.save(tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()
