import numpy as np
import onnx
import pytest

import tolva
from tests.support import parse_model, random, run_oracle

NETWORK = """
    c1 = Conv<pads=[1, 1, 1, 1]>(x, w1)  n = BatchNormalization(c1, gamma, beta, mean, variance)  r1 = Relu(n)
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r1)
    c2 = Conv<group=16, pads=[1, 1, 1, 1]>(p, w2, beta)  r2 = Relu(c2)
    c3 = Conv(r2, w3, beta)  a = Add(c3, p)  r3 = Relu(a)
    c4 = Conv(r3, w3, mean)  g = GlobalAveragePool(c4)  f = Flatten(g)  y = Gemm<transB=1>(f, w5, b5)
"""
SAMPLES = [{"x": random(2, 3, 16, 16, seed=seed)} for seed in range(6)]
UNSEEN = {"x": random(2, 3, 16, 16, seed=99)}


def network(opset=11):
    constants = {
        "w1": random(16, 3, 3, 3) / 5,
        "w2": random(16, 1, 3, 3) / 3,
        "w3": random(16, 16, 1, 1) / 4,
        "w5": random(10, 16),
        "b5": random(10),
        "gamma": random(16) + 2,
        "beta": random(16, seed=1) / 4,
        "mean": random(16, seed=2) / 4,
        "variance": np.abs(random(16, seed=3)) + 1,
    }
    model = parse_model(NETWORK, UNSEEN, constants=constants, opset=opset)
    for node in model.graph.node:
        node.name = f"net/{node.output[0]}"
    return model


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def step_types(graph, feed):
    model = tolva.Model(graph)
    model.run(feed)
    return [step.type for step in model.plan.steps if step.kernel != "view"]


@pytest.mark.parametrize(
    "options", [{"samples": None}, {}, {"calibration": "percentile"}, {"calibration": "kl"}]
)
def test_the_result_is_standard_onnx_and_close_to_the_original(options):
    graph = tolva.quantize(network(), **{"samples": SAMPLES, **options})
    saved = onnx.load_from_string(graph.to_onnx())
    onnx.checker.check_model(saved, full_check=True)
    ours = tolva.Model(graph).run(UNSEEN)[0]
    assert 1e-4 < error(ours, run_oracle(network(), UNSEEN)[0]) < 0.02
    assert error(ours, run_oracle(saved, UNSEEN)[0]) < 0.002
    assert [output.name for output in saved.graph.output] == ["y"]


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(
    ("equation", "is_layer"),
    [("bsi,io->bso", True), ("...i, oi -> ...o", True), ("bsi,si->bs", False), ("bsi->ibs", False)],
)
def test_an_einsum_that_is_a_linear_layer_is_quantised(equation, is_layer, is_static):
    feed = {"x": random(2, 24, 24)}
    text = f'y = Einsum<equation="{equation}">({"x, w" if "," in equation else "x"})'
    source = parse_model(text, feed, constants={"w": random(24, 24)})
    graph = tolva.quantize(source, [feed] if is_static else None)
    assert ("QuantizedMatMul" in step_types(graph, feed)) == is_layer
    assert error(tolva.Model(graph).run(feed)[0], run_oracle(source, feed)[0]) < 0.02


def types_of(graph):
    return [node.type for node in graph.nodes]


@pytest.mark.parametrize("form", ["initializer", "input", "Constant", "Identity"])
def test_a_batch_norm_is_folded_however_its_weights_are_given(form):
    model = network()
    graph = model.graph
    for tensor in [tensor for tensor in graph.initializer if tensor.name in ("w1", "gamma", "variance")]:
        name = tensor.name
        if form == "input":
            graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        elif form == "Constant":
            graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
            graph.initializer.remove(tensor)
        elif form == "Identity":
            tensor.name = f"{name}/stored"
            graph.node.insert(0, onnx.helper.make_node("Identity", [tensor.name], [name]))
    quantized = tolva.quantize(model, SAMPLES)
    assert "BatchNormalization" not in types_of(quantized)
    assert quantized.tensors["n"].node.name == "net/c1"
    assert quantized.to_onnx() == tolva.quantize(network(), SAMPLES).to_onnx()


@pytest.mark.parametrize("name", ["net/c1", "net/n"])
def test_a_batch_norm_stays_if_it_or_its_convolution_is_excluded(name):
    graph = tolva.quantize(network(), SAMPLES, exclude=[name])
    assert "BatchNormalization" in types_of(graph)
    assert error(tolva.Model(graph).run(UNSEEN)[0], run_oracle(network(), UNSEEN)[0]) < 0.02


def test_convolutions_stay_in_bytes_from_end_to_end():
    steps = step_types(tolva.quantize(network(), SAMPLES), UNSEEN)
    head = ["QuantizeLinear", "QuantizedConvChain", "QuantizedConvChain", "QuantizedConv"]
    assert steps == [*head, "GlobalAveragePool", "QuantizeLinear", "QuantizedMatMul"]


@pytest.mark.parametrize("static", [False, True])
def test_tables_and_shared_inputs_of_a_transformer(static):
    text = """e = Gather(table, ids)  t = Transpose(wq)  q = MatMul(e, t)  k = MatMul(e, wk)
        s = Mul(q, k)  y = Add(s, e)"""
    feed = {"ids": np.arange(40).reshape(2, 20) * 7}
    constants = {"table": random(512, 64), "wq": random(64, 64) / 8, "wk": random(64, 64, seed=1) / 8}
    model = parse_model(text, feed, constants=constants)
    graph = tolva.quantize(model, [feed] if static else None)
    assert error(tolva.Model(graph).run(feed)[0], run_oracle(model, feed)[0]) < 0.03
    assert len(graph.to_onnx()) < 0.3 * model.ByteSize()
    steps = step_types(graph, feed)
    assert steps.count("QuantizeLinear" if static else "DynamicQuantizeLinear") == 1
    assert steps.count("QuantizedMatMul") == 2


@pytest.mark.parametrize(
    ("exclude", "left"),
    [(["net/c1", "type:Gemm"], ["net/c2", "net/c3", "net/c4"]), ("net/c*", ["net/y"]), (["*"], [])],
)
def test_excluded_nodes_stay_in_float(exclude, left):
    graph = tolva.quantize(network(), SAMPLES, exclude=exclude)
    assert [layer.name for layer in graph.report.layers] == left
    steps = tolva.Model(graph).plan.steps
    on_integers = {node for step in steps if step.kernel.startswith("int8") for node in step.nodes}
    assert [name for name in ("net/c1", "net/c2", "net/c3", "net/c4", "net/y") if name in on_integers] == left


def test_the_report_measures_the_graph():
    graph = tolva.quantize(network(), SAMPLES[:1])
    measured = error(tolva.Model(graph).run(SAMPLES[0])[0], run_oracle(network(), SAMPLES[0])[0])
    assert graph.report.error == pytest.approx(measured, rel=0.1)
    assert graph.report.layers[-1].output_error == graph.report.error
    assert all(0 < layer.weight_error < 0.01 for layer in graph.report.layers)
    assert "net/c3" in str(graph.report)


@pytest.mark.parametrize(
    "options", [{"calibration": "percentile", "percentile": 99.9}, {"calibration": "kl"}]
)
def test_an_outlier_does_not_decide_the_range(options):
    usual = {"x": random(500, 64)}
    odd = {"x": usual["x"].copy()}
    odd["x"][0, :2] = 60, np.inf
    model = parse_model("y = MatMul(x, w)", usual, constants={"w": random(64, 8)})
    expected = run_oracle(model, usual)[0]
    widest, cut = (tolva.Model(tolva.quantize(model, [odd], **how)).run(usual)[0] for how in ({}, options))
    assert error(cut, expected) < error(widest, expected) / 2


def test_a_dead_channel_keeps_its_bias():
    feed = {"x": random(4, 8)}
    constants = {"w": random(8, 3) * np.float32([1, 1e-20, 0]), "b": np.float32([0, 5, -3])}
    graph = tolva.quantize(parse_model("y = Gemm(x, w, b)", feed, constants=constants), [feed])
    np.testing.assert_allclose(tolva.Model(graph).run(feed)[0][:, 1:], [[5, -3]] * 4, rtol=1e-5)


def test_the_source_graph_is_left_as_it_was():
    graph = tolva.load(network())
    before = graph.to_onnx()
    tolva.quantize(graph, SAMPLES)
    assert graph.to_onnx() == before


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": "minimax"}, tolva.ConfigError, "did you mean 'minmax'"),
        ({"percentile": 101}, tolva.ConfigError, "at most 100"),
        ({"exclude": ["net/c9"]}, tolva.ConfigError, "matches no node"),
        ({"samples": []}, tolva.InputError, "empty"),
        ({"samples": UNSEEN}, tolva.InputError, "list of feeds"),
        ({"samples": [{"x": UNSEEN["x"] * np.nan}]}, tolva.InputError, "no finite value"),
    ],
)
def test_mistakes_are_named(options, kind, message):
    with pytest.raises(kind, match=message):
        tolva.quantize(network(), **options)
