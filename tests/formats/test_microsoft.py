"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import tolva
from tests.support import check_model, check_node, make_model, node_model, parse_model, random, run_oracle

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
X = random(2, 5, 48)
VECTOR = random(48)
IMAGE = random(2, 6, 9, 9)
IDS = np.int32([[1, 4, 2], [0, 3, 3]])
EMBEDDINGS = [random(5, 48), random(7, 48), random(2, 48), VECTOR, random(48, seed=1)]


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, VECTOR], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, VECTOR], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("SkipLayerNormalization", [X, X[:1], VECTOR], {"epsilon": 0.1}),
        ("SkipLayerNormalization", [X, X**2, VECTOR, -VECTOR, VECTOR**2], {"constant": (2, 3, 4)}),
        ("SkipSimplifiedLayerNormalization", [X, X**2, VECTOR, -VECTOR], {}),
        (
            "EmbedLayerNormalization",
            [IDS, IDS % 2, *EMBEDDINGS, np.int32([[1, 1, 0], [1, 0, 0]])],
            {"outputs": 3},
        ),
        (
            "EmbedLayerNormalization",
            [IDS, None, *EMBEDDINGS[:2], None, *EMBEDDINGS[3:], None, IDS],
            {"outputs": 2},
        ),
        ("FusedMatMul", [X, X], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [X, X], {"transA": 1}),
        (
            "FusedMatMul",
            [random(3, 2, 2, 4), random(5, 2, 2, 4)],
            {"transBatchA": 1, "transBatchB": 1, "transB": 1},
        ),
        (
            "FusedGemm",
            [X[0], X[1], VECTOR[:5]],
            {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3},
        ),
        (
            "FusedConv",
            [IMAGE, random(4, 3, 3, 3)],
            {"group": 2, "activation": "Clip", "activation_params": [0.0, 2.0]},
        ),
        (
            "FusedConv",
            [IMAGE, random(6, 6, 1, 1), random(6), IMAGE],
            {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
        ),
    ],
)
def test_a_float_operator_matches(op, inputs, options):
    check_node(op, inputs, **MICROSOFT, **options)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_skip_norm_also_gives_its_sum(op):
    feed = {"x": X, "skip": X**2, "gamma": VECTOR}
    node = helper.make_node(op, list(feed), ["y", "", "", "sum"], "norm", domain="com.microsoft")
    model = check_model(make_model([node], feed, ["y", "sum"]), feed)
    assert model.run(feed).of_node("norm")[0].shape == X.shape


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_norms_in_the_default_domain_load_at_old_opsets(op):
    check_node(op, [X, VECTOR], opset=12, epsilon=0.01)


def test_a_foreign_node_inside_a_body_is_adapted():
    text = """y = If(c) <
        then_branch = a () => (t) { t = com.microsoft.FusedMatMul<transB=1, alpha=2.0>(x, x) },
        else_branch = b () => (e) { e = com.microsoft.QuickGelu(x) } >"""
    for condition in (True, False):
        feed = {"x": X, "c": np.array(condition)}
        check_model(parse_model(text, feed, opset={"": 21, "com.microsoft": 1}), feed)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "error", "message"),
    [
        ("BiasGelu", [X], {}, tolva.ModelError, "BiasGelu.*'B' is missing"),
        ("QuickGelu", [X], {"alpa": 1.0}, tolva.ModelError, "did you mean 'alpha'"),
        ("QuickGelu", [IDS], {}, tolva.ModelError, "int32"),
        (
            "SkipSimplifiedLayerNormalization",
            [X, X, VECTOR],
            {"outputs": 2},
            tolva.UnsupportedError,
            "output 1",
        ),
    ],
)
def test_a_wrong_foreign_node_is_refused(op, inputs, options, error, message):
    with pytest.raises(error, match=message):
        tolva.Model(node_model(op, inputs, **MICROSOFT, **options)[0])


def integers(*shape, dtype=np.uint8, seed=0):
    # Seven bits, so that ONNX Runtime's AVX2 sums do not saturate.
    return np.random.default_rng([seed, *shape]).integers(0, 128, shape).astype(dtype)


def operand(*shape, dtype=np.uint8, scale=0.03, seed=0):
    return [integers(*shape, dtype=dtype, seed=seed), np.float32(scale), dtype(60)]


OUT = [np.float32(0.021), np.uint8(100)]
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("QLinearAdd", [*operand(4, 40), *operand(40, scale=0.011), *OUT], {}),
        ("QLinearMul", [*operand(4, 40, dtype=np.int8), *operand(4, 1, dtype=np.int8), OUT[0]], {}),
        ("QLinearSigmoid", [*operand(200), np.float32(1 / 256), np.uint8(0)], {}),
        ("QLinearLeakyRelu", [*operand(200), *OUT], {"alpha": 0.2}),
        ("QLinearSoftmax", [*operand(3, 4, 5), np.float32(1 / 256), np.uint8(0)], {"axis": 1}),
        ("QLinearWhere", [X[0] > 0, *operand(5, 48), *operand(48, scale=0.01), *OUT], {}),
        ("QLinearConcat", [*OUT, *operand(2, 3), *operand(2, 40, scale=0.01)], {"axis": 1}),
        ("QLinearGlobalAveragePool", [*operand(2, 6, 5, 5), *OUT], {}),
        ("QLinearGlobalAveragePool", [*operand(2, 5, 5, 6), *OUT], {"channels_last": 1}),
        ("QLinearAveragePool", [*operand(2, 6, 7, 7), *OUT], POOL),
        (
            "QLinearAveragePool",
            [*operand(2, 7, 7, 6), *OUT],
            POOL | {"channels_last": 1, "count_include_pad": 1},
        ),
        (
            "QLinearConv",
            [*operand(1, 7, 7, 6), *operand(8, 6, 3, 3, scale=0.001), *OUT],
            POOL | {"channels_last": 1},
        ),
        (
            "QGemm",
            [*operand(5, 48), *operand(7, 48, scale=0.001), np.int32(range(7)) * 999, *OUT],
            {"transB": 1, "alpha": 2.0},
        ),
        ("QuantizeLinear", [X, np.float32(0.001), np.int16(3)], {}),
    ],
)
def test_a_quantised_result_is_at_most_one_step_off(op, inputs, options):
    for constant in ((), range(1, len(inputs))):
        model, feed = node_model(op, inputs, constant=constant, **MICROSOFT, **options)
        if op == "QLinearSoftmax":
            model.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
        if op == "QLinearSoftmax" and not constant:
            continue
        (expected,) = run_oracle(model, feed)
        for optimize in (True, False):
            (actual,) = tolva.Model(model, optimize=optimize).run(feed)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            steps = np.abs(actual.astype(int) - expected)
            assert steps.max() <= 1
            assert steps.mean() < 0.1


COLUMN_SCALES = (random(7) ** 2 + 1) / 100


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        (
            "QGemm",
            [*operand(48, 5), integers(48, 7), COLUMN_SCALES, integers(7), np.int32(range(7))],
            {"transA": 1},
        ),
        (
            "MatMulIntegerToFloat",
            [integers(2, 5, 48), integers(48, 7), OUT[0], COLUMN_SCALES, OUT[1], integers(7), random(7)],
            {},
        ),
        ("DynamicQuantizeMatMul", [X, integers(48, 7, dtype=np.int8), COLUMN_SCALES], {"constant": (1, 2)}),
        ("DequantizeLinear", [integers(3, 7, dtype=np.int16), COLUMN_SCALES], {"axis": 1}),
        ("GatherBlockQuantized", [2 * integers(5, 24) + 1, IDS, random(5, 3)], {"block_size": 16}),
        (
            "GatherBlockQuantized",
            [integers(5, 24), IDS, random(5, 3), integers(5, 2)],
            {"block_size": 16, "constant": (0, 2, 3)},
        ),
        ("GatherBlockQuantized", [integers(5, 32), IDS, random(5, 2)], {"block_size": 16, "bits": 8}),
    ],
)
def test_a_quantised_operator_with_a_float_result_matches(op, inputs, options):
    check_node(op, inputs, **MICROSOFT, **options)


@pytest.mark.parametrize("scales", [(2,), (2, 32)])
def test_a_quantised_lstm_is_within_the_rounding_of_its_activations(scales):
    weights = [integers(2, size, 32, dtype=np.int8) - np.int8(64) for size in (48, 8)]
    grid = [(random(*scales) ** 2 + 1) / 900, np.zeros(scales, np.int8)]
    inputs = [X, *weights, random(2, 64), None, None, None, None, *grid, *grid]
    options = {"hidden_size": 8, "direction": "bidirectional", "outputs": 3, "constant": range(1, 12)}
    check_node("DynamicQuantizeLSTM", inputs, **MICROSOFT, **options, tolerance=0.03)
