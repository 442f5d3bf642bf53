"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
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
        ("CDist", [X[0], random(70, 48)], {"metric": "euclidean", "constant": (1,)}),
        ("CDist", [np.float64(X[0]), np.float64(X[1])], {"metric": "sqeuclidean"}),
        ("TransposeMatMul", [X, X], {"transB": 1, "alpha": 0.5}),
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


@pytest.mark.parametrize(
    ("op", "inputs", "meaning"),
    [
        ("GemmFastGelu", [X, random(48, 7)], "p = MatMul(x0, x1)  y0 = com.microsoft.FastGelu(p)"),
        (
            "GemmFastGelu",
            [X, random(48, 7), random(7)],
            "p = MatMul(x0, x1)  y0 = com.microsoft.FastGelu(p, x2)",
        ),
        ("BiasAdd", [X, VECTOR, X**2], "y0 = Sum(x0, x1, x2)"),
        (
            "BiasSplitGelu",
            [X, VECTOR],
            "s = Add(x0, x1)  a, b = Split<axis=2, num_outputs=2>(s)  g = Gelu(b)  y0 = Mul(a, g)",
        ),
    ],
)
def test_an_operator_that_onnx_runtime_has_only_for_gpus_means_what_its_schema_says(op, inputs, meaning):
    feed = node_model(op, inputs, **MICROSOFT)[1]
    check_node(op, inputs, **MICROSOFT, expected=run_oracle(parse_model(meaning, feed, ["y0"]), feed))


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
            "GatherBlockQuantized",
            [np.uint8(IDS), IDS, X],
            {"gather_axis": 2},
            tolva.ModelError,
            "gather_axis is 2",
        ),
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


@pytest.mark.parametrize(("axes", "keepdims"), [([1], 1), ([0, -1], 0)])
def test_a_quantised_mean_is_the_mean_of_the_real_numbers(axes, keepdims):
    inputs = [*operand(3, 7, 41), *OUT]  # ONNX Runtime has its schema, but no kernel.
    text = f"""r = DequantizeLinear(x0, x1, x2)  m = ReduceMean<axes={axes}, keepdims={keepdims}>(r)
               y0 = QuantizeLinear(m, x3, x4)"""
    feed = node_model("QLinearReduceMean", inputs)[1]
    expected = run_oracle(parse_model(text, feed, ["y0"], opset=17), feed)
    check_node("QLinearReduceMean", inputs, **MICROSOFT, axes=axes, keepdims=keepdims, expected=expected)


def test_max_pooling_with_the_channels_last_matches():
    check_node("NhwcMaxPool", [integers(2, 8, 7, 19)], **MICROSOFT, **POOL)


@pytest.mark.parametrize("segments", [True, False])
def test_quantised_embeddings_match(segments):
    weights = [integers(5, 48), integers(7, 48), integers(2, 48), integers(48), integers(48, seed=1)]
    scales, zero_points = (
        list(np.float32([0.01, 0.02, 0.03, 0.04, 0.05])),
        list(np.uint8([50, 55, 60, 65, 70])),
    )
    inputs = [IDS, IDS % 2, *weights, np.int32([[1, 1, 0], [1, 0, 0]]), *scales, *zero_points]
    inputs = [None if not segments and place in (1, 4, 10, 15) else x for place, x in enumerate(inputs)]
    check_node(
        "QEmbedLayerNormalization", inputs, **MICROSOFT, outputs=2, epsilon=1e-5, constant=range(8, 18)
    )


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(
    ("depth", "columns", "transposed"), [(64, 70, 1), (19, 7, 1), (24, 5, 1), (24, 5, 0)]
)
def test_a_product_with_bitsandbytes_weights_matches(quant_type, depth, columns, transposed):
    count = depth * columns
    packed = np.random.default_rng(0).integers(0, 256, (count + 1) // 2, np.uint8)
    inputs = [random(2, 3, depth if transposed else columns), packed, random(-(-count // 32)) ** 2]
    options = {"K": depth, "N": columns, "block_size": 32, "quant_type": quant_type, "constant": (1, 2)}
    # On the CPU, ONNX Runtime always transposes, so an identity matrix has it give the weights.
    (weights,) = run_oracle(
        *node_model("MatMulBnb4", [np.eye(depth, dtype=np.float32), *inputs[1:]], **MICROSOFT, **options)
    )
    expected = [inputs[0] @ (weights if transposed else weights.T)]
    check_node("MatMulBnb4", inputs, **MICROSOFT, **options, transB=transposed, expected=expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("gather_axis", [0, 1, -1])
@pytest.mark.parametrize("quantize_axis", [0, -2, 2])
def test_blocks_are_gathered_along_any_axis(dtype, gather_axis, quantize_axis):
    shape = [20, 18, 34]
    table = (integers(*shape) % 8).astype(dtype)
    shape[quantize_axis] = -(-shape[quantize_axis] // 16)
    inputs = [
        table,
        np.int64([[1, 17, -1], [0, 3, 16]]),
        random(*shape),
        (integers(*shape) % 7).astype(dtype),
    ]
    options = {"block_size": 16, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    for count in (3, 4):
        check_node("GatherBlockQuantized", inputs[:count], **MICROSOFT, **options, constant=(0, 2, 3))


@pytest.mark.parametrize(("block_size", "scales"), [(16, (5, 2)), (16, (1, 2)), (0, (5, 1)), (0, (1, 1))])
def test_the_scales_of_a_float8_table_may_broadcast(block_size, scales):
    inputs = [random(5, 32).astype(ml_dtypes.float8_e4m3fn), IDS, random(*scales)]
    check_node("GatherBlockQuantized", inputs, **MICROSOFT, block_size=block_size, constant=(0, 2))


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
        # Six bits and a sign, since X takes all eight.
        (
            "DynamicQuantizeMatMul",
            [X, integers(48, 7, dtype=np.int8) - np.int8(64), COLUMN_SCALES],
            {"constant": (1, 2)},
        ),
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
