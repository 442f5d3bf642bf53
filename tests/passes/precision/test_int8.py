"""Which nodes the precision int8 reaches, and what becomes of their neighbours."""

import numpy as np
import pytest
from onnx import helper

import tolva
from tests.devices.requirements import require_opencl
from tests.passes.precision.networks import (
    HAS_INTEGER_ATTENTION,
    distance,
    encoder_layer,
    integer_nodes,
    reason_of,
)
from tests.support import make_model, parse_model, random, run_oracle

X, W = random(5, 48), random(48, 40) / 7
IMAGE = random(1, 32, 9, 9)


def built(text, feed, constants, precision="int8", outputs=("y",), **options):
    """The model, after a check that its results are near float32's."""
    source = parse_model(text, feed, outputs, constants)
    model = tolva.Model(source, precision=precision, **options)
    for actual, expected in zip(model.run(feed), run_oracle(source, feed), strict=True):
        assert actual.dtype == expected.dtype
        assert distance(actual, expected) < 0.03
    return model


def outline(model):
    return [(step.type, step.nodes) for step in model.plan]


@pytest.mark.parametrize(
    "precision", ["int8", "I8", np.int8, {"type:MatMul": "int8"}, {"*": "int8"}], ids=str
)
def test_an_int8_model_fuses_as_a_float32_one_does(precision):
    source, feed = encoder_layer()
    model, plain = tolva.Model(source, precision=precision), tolva.Model(source)
    for step in plain.plan:
        assert any(set(step.nodes) <= set(each.nodes) for each in model.plan)
    assert {"q_bias", "k_bias", "v_bias", "gelu", "residual"} <= integer_nodes(model)
    assert ("softmax" in integer_nodes(model)) == HAS_INTEGER_ATTENTION
    assert [step.type for step in model.plan if step.reason] == (
        [] if HAS_INTEGER_ATTENTION else ["FusedAttention"]
    )
    assert 1e-3 < distance(model(**feed), plain(**feed)) < 0.03
    assert model.plan.weight_bytes < 0.4 * plain.plan.weight_bytes


def test_a_fused_step_has_the_precision_of_its_product():
    source, _ = encoder_layer()
    alone = tolva.Model(source, precision={"up": "int8"})
    assert integer_nodes(alone) == {"up", "up_bias", "gelu"}
    spared = tolva.Model(source, precision={"*": "int8", "up": "float32"})
    assert integer_nodes(spared) == integer_nodes(tolva.Model(source, precision="int8")) - integer_nodes(
        alone
    )
    assert outline(alone) == outline(spared) == outline(tolva.Model(source))


def test_projections_merge_only_with_those_of_their_precision():
    source, _ = encoder_layer()
    model = tolva.Model(source, precision={"q": "int8", "v": "int8"})
    (merged,) = [step for step in model.plan if step.dtype == "int8"]
    assert {"q", "k", "v"} & set(merged.nodes) == {"q", "v"}


@pytest.mark.parametrize("named", [["scores"], ["mix"], ["softmax"], ["scores", "mix"]], ids=str)
def test_attention_is_int8_if_both_its_products_are(named):
    model = tolva.Model(encoder_layer()[0], precision=dict.fromkeys(named, "int8"))
    (step,) = [step for step in model.plan if step.type == "FusedAttention"]
    assert step.dtype == ("int8" if len(named) == 2 and HAS_INTEGER_ATTENTION else "float32")


def test_the_attention_operator_takes_int8():
    feed = {name: random(1, 2, 40, 32, seed=seed) for seed, name in enumerate("qkv")}
    source = parse_model("y = Attention(q, k, v)", feed, opset=23)
    model = tolva.Model(source, precision="int8")
    assert [step.dtype for step in model.plan] == ["int8" if HAS_INTEGER_ATTENTION else "float32"]
    assert distance(model(**feed), tolva.Model(source)(**feed)) < 0.03


def test_hooks_see_float32():
    source, feed = encoder_layer()
    seen = set()

    def after(inputs, outputs, step):
        seen.update(array.dtype.name for array in outputs if step.dtype == "int8")

    tolva.Model(source, precision="int8").run(feed, after=after)
    assert seen == {"float32"}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("[p] y = MatMul(x, w)", W),
        ("[p] y = MatMul(x, w)", W[None]),
        ("[p] y = Gemm<transB=1, alpha=0.5>(x, w)", W.T),
        ("t = Transpose(x)  [p] y = Gemm<transA=1>(t, w)", W),
    ],
)
def test_every_form_of_a_matrix_product_is_rounded(text, weights, optimize):
    assert "p" in integer_nodes(built(text, {"x": X}, {"w": weights}, optimize=optimize))


@pytest.mark.parametrize(
    ("text", "constants"),
    [
        ('[p] y = Einsum<equation="nk,bk->bn">(w, x)', {"w": W.T}),
        ("t = Transpose(w)  [p] y = MatMul(x, t)", {"w": W.T}),
        ("s = Add(w, w)  [p] y = MatMul(x, s)", {"w": W}),
    ],
)
def test_weights_that_folding_brings_out_are_rounded(text, constants):
    assert "p" in integer_nodes(built(text, {"x": X}, constants))


@pytest.mark.parametrize(
    ("text", "feed", "constants", "reason"),
    [
        ("[p] y = MatMul(x, w)", {"x": X, "w": W}, {}, "no constant"),
        ("[p] y = MatMul(x, w)", {"x": X}, {"w": random(3, 48, 40)}, "stack of matrices"),
        ("[p] y = MatMul(x, w)", {"x": X}, {"w": W[:, 0]}, "vector"),
        ("[p] y = MatMul(x, w)", {"x": X[:, :8]}, {"w": W[:8]}, "too short"),
        ("[p] y = MatMul(x, w)", {"x": X / 1e20}, {"w": W * np.float32(1e35)}, "cannot hold"),
        ("[p] y = MatMul(x, w)", {"x": np.float64(X)}, {"w": np.float64(W)}, "not float32"),
        ("[p] y = Conv<group=32>(x, w)", {"x": IMAGE}, {"w": random(32, 1, 3, 3)}, ""),
    ],
)
def test_a_product_that_stays_as_it_is_says_why(text, feed, constants, reason):
    source = parse_model(text, feed, constants=constants)
    model = tolva.Model(source, precision="int8")
    assert not integer_nodes(model)
    assert reason_of(model, "p").startswith("not int8: ")
    assert reason in reason_of(model, "p")
    assert model(**feed).tobytes() == tolva.Model(source)(**feed).tobytes()


@pytest.mark.parametrize("key", ["p", "type:MatMul"])
def test_a_name_or_a_type_rounds_even_short_sums(key):
    assert integer_nodes(built("[p] y = MatMul(x, w)", {"x": X[:, :5]}, {"w": W[:5]}, {key: "int8"})) == {"p"}


def test_no_rule_rounds_positions_times_frequencies():
    feed = {"x": np.arange(500, dtype=np.float32)[:, None]}
    model = built("a = MatMul(x, w)  y = Sin(a)", feed, {"w": W[:1]}, {"type:MatMul": "int8"})
    assert not integer_nodes(model)


def test_another_node_says_why_only_if_it_was_named():
    text, feed = "i = Identity(x)  [s] y = Softmax(i)", {"x": X}
    assert "only products" in reason_of(built(text, feed, {}, {"s": "int8"}), "s")
    blanket = built(text, feed, {})
    assert [(step.type, step.reason) for step in blanket.plan] == [("Softmax", "")]


def test_equal_products_of_two_precisions_stay_two():
    text = "[a] y = MatMul(x, w)  [b] z = MatMul(x, w)"
    whole = np.tile(np.float32([0, 255]), (40, 24)).T  # Rounding leaves these weights as they are.
    model = built(text, {"x": X}, {"w": whole}, {"a": "int8"}, ("y", "z"))
    assert integer_nodes(model) == {"a"}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_int8_goes_with_neighbours_in_16_bits(dtype):
    source, feed = encoder_layer()
    model = tolva.Model(source, precision={"*": dtype, "up": "int8"})
    assert integer_nodes(model) == {"up"}
    assert dtype in {step.dtype.name for step in model.plan if "down" in step.nodes}
    assert distance(model(**feed), tolva.Model(source)(**feed)) < 0.03


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("columns", [40, 400])
def test_a_file_in_16_bits_takes_int8(columns, optimize):
    feed, constants = {"x": np.float16(X)}, {"w": np.float16(random(48, columns))}
    assert "p" in integer_nodes(built("[p] y = MatMul(x, w)", feed, constants, optimize=optimize))


@pytest.mark.parametrize("precision", ["int8", {"p": "int8"}, {"*": "float32", "p": "int8"}], ids=str)
def test_a_file_in_16_bits_fuses_under_int8(precision):
    constants = {"w": np.float16(W), "b": random(40, dtype=np.float16)}
    text = "[p] m = MatMul(x, w)  [bias] a = Add(m, b)  [relu] y = Relu(a)"
    assert integer_nodes(built(text, {"x": np.float16(X)}, constants, precision)) == {"p", "bias", "relu"}


@pytest.mark.parametrize("op", ["If", "Loop", "Scan"])
def test_a_product_in_a_body_is_rounded_as_it_is_outside(op):
    def body(inputs, outputs, *more):
        nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), *more]
        infos = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (inputs, outputs))
        return helper.make_graph(nodes, "body", *infos)

    going = helper.make_node("Identity", ["going"], ["still"])
    node = {
        "If": lambda: helper.make_node(
            "If", ["yes"], ["y"], then_branch=body([], ["product"]), else_branch=body([], ["product"])
        ),
        "Loop": lambda: helper.make_node(
            "Loop", ["one", "yes"], ["y"], body=body(["trip", "going"], ["still", "product"], going)
        ),
        "Scan": lambda: helper.make_node(
            "Scan", ["row"], ["y"], body=body(["item"], ["product"]), num_scan_inputs=1
        ),
    }[op]()
    feed = {"x": X, "yes": np.array(True), "one": np.array(1), "row": random(1, 2)}
    inside = tolva.Model(make_model([node], feed, ["y"], {"w": W}), precision="int8")(**feed)
    outside = built("y = MatMul(x, w)", {"x": X}, {"w": W})(X)
    assert inside.tobytes() == outside.tobytes()


def test_a_quantised_file_stays_as_it_is():
    text = """q = QuantizeLinear(x, s, zero)  d = DequantizeLinear(q, s, zero)  v = DequantizeLinear(w, s)
              p = MatMul(d, v)  y = Gemm<alpha=2.0>(d, v, p)"""
    constants = {"w": np.int8(W * 200), "s": np.float32(0.03), "zero": np.uint8(128)}
    source = parse_model(text, {"x": X}, constants=constants)
    model, plain = tolva.Model(source, precision="int8"), tolva.Model(source)
    assert outline(model) == outline(plain)
    assert model(X).tobytes() == plain(X).tobytes()


def test_a_users_kernel_keeps_its_node():
    tolva.kernel("MatMul", dtype="float32")(lambda a, b: a @ b)
    try:
        model = built("[p] y = MatMul(x, w)", {"x": X}, {"w": W})
    finally:
        tolva.unregister("MatMul")
    assert not integer_nodes(model)
    assert "the CPU's own kernels" in reason_of(model, "p")


def test_a_delegate_keeps_its_node():
    class Products(tolva.Delegate):
        def supports(self, node):
            return node.type == "MatMul"

        def compile(self, graph):
            return tolva.Model(graph, precision={})

    model = built("[p] y = MatMul(x, w)", {"x": X}, {"w": W}, context=tolva.Context([Products()]))
    assert not integer_nodes(model)
    assert "not the asked precision" in reason_of(model, "p")


@pytest.mark.parametrize("fp16", [False, True])
def test_opencl_computes_in_float32(fp16):
    require_opencl()
    context = tolva.Context([tolva.OpenCL(fp16=fp16)], strict=True)
    model = built("[p] m = MatMul(x, w)  y = Relu(m)", {"x": X}, {"w": W}, context=context)
    assert [(step.device, step.dtype) for step in model.plan] == [("opencl", "float32")]
    assert "the CPU's own kernels" in reason_of(model, "p")


def test_a_product_on_the_cpu_leaves_a_norm_on_its_device():
    require_opencl()
    text = """a = MatMul(x, w)  [norm] n = LayerNormalization(a, g)
              [p] y = com.microsoft.MatMulNBits<K=256, N=64, bits=4, block_size=32>(n, codes, scales)"""
    constants = {"w": random(256, 256), "g": random(256), "scales": random(512)}
    constants["codes"] = np.arange(64 * 128).astype(np.uint8).reshape(64, 8, 16)
    context = tolva.Context([tolva.OpenCL(), tolva.CPU()])
    model = built(text, {"x": random(100, 256)}, constants, {"p": "int8"}, context=context)
    assert integer_nodes(model) == {"p"}
    assert [step.device for step in model.plan if "norm" in step.nodes] == ["opencl"]


def test_a_sample_does_not_depend_on_its_batch_or_the_threads():
    source, feed = encoder_layer(batch=3)
    feed["x"][1] *= 100
    together = tolva.Model(source, tolva.Context(threads=3), precision="int8")(**feed)
    model = tolva.Model(source, tolva.Context(threads=1), precision="int8")
    assert model(**feed).tobytes() == together.tobytes()
    feed["x"][1:] = 0
    assert model(**feed)[0].tobytes() == together[0].tobytes()
    assert distance(model(feed["x"][:1]), together[:1]) < 1e-3


def test_a_config_file_and_onnx_metadata_ask_for_int8(tmp_path):
    source, feed = encoder_layer()
    config = tmp_path / "plan.ini"
    config.write_text("[execution_plan]\nup=data_type:int8\ndown = I8\n")
    model = tolva.Model(source, config=config)
    assert {"up", "down"} == integer_nodes(model) & {"q", "k", "v", "up", "down"}
    for node in source.graph.node:
        if node.name in ("up", "down"):
            node.metadata_props.add(key="tolva.precision", value="int8")
    assert tolva.Model(source)(**feed).tobytes() == model(**feed).tobytes()
