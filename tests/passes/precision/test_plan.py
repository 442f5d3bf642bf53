"""What `precision=` does to a model."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import tolva
from tests.passes.precision.networks import classifier, distance, dtypes, named_model, narrowed, reason_of
from tests.support import node_model, parse_model, random, run_oracle

both_ways = pytest.mark.parametrize("optimize", [True, False])


@both_ways
@pytest.mark.parametrize(("dtype", "bound"), [("float16", 5e-3), ("bfloat16", 5e-2)])
def test_a_blanket_narrows_all_but_the_sensitive(dtype, bound, optimize):
    source, feed = classifier()
    model = tolva.Model(source, precision=dtype, optimize=optimize)
    (y,) = model.run(feed)
    assert (y.dtype, model.inputs[0].dtype, model.outputs[0].dtype) == (np.float32,) * 3
    assert bound / 100 < distance(y, run_oracle(source, feed)[0]) < bound
    assert dtypes(model) == dict.fromkeys(dtypes(model), dtype) | {"head/softmax": "float32"}
    assert "sensitive" in reason_of(model, "head/softmax")
    assert [step.nodes for step in model.plan if step.type == "Cast"] == [(), ()]
    # Winograd's weights would lose too much in bfloat16, and stay float32.
    options = {"optimize": optimize, "winograd": dtype == "float16"}
    narrow, wide = (tolva.Model(source, precision=each, **options).plan for each in (dtype, "float32"))
    assert narrow.weight_bytes < 0.55 * wide.weight_bytes


def test_float32_changes_nothing():
    source, feed = classifier()
    plain, asked = tolva.Model(source), tolva.Model(source, precision={"conv1": "float32", "head/*": "fp32"})
    assert asked.plan.steps == plain.plan.steps
    assert asked(**feed).tobytes() == plain(**feed).tobytes()


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ({"conv1": "float16"}, {"conv1"}),
        ({"type:Conv": np.float16}, {"conv1", "conv2"}),
        ({"conv2": "float32", "conv?": "half", "type:Conv": "float32"}, {"conv1"}),
        ({"conv*": "float16", "*1": "float32"}, {"conv2"}),
        ({"*1": "float32", "conv[12]": "float16"}, {"conv1", "conv2"}),
        ({"head/*": "float16"}, {"head/fc"}),
        ({"head/softmax": "float16"}, {"head/softmax"}),
        ({"type:Softmax": "float16", "type:TopK": "float16"}, {"head/softmax"}),
    ],
)
def test_the_most_specific_rule_wins_and_fusions_respect_it(precision, expected):
    source, feed = classifier()
    model = tolva.Model(source, precision=precision)
    assert narrowed(model) == expected
    assert distance(model(**feed), run_oracle(source, feed)[0]) < 5e-3


@both_ways
def test_results_are_really_rounded(optimize):
    feed = {"x": np.float32([2049, 35000, 1 / 3])}
    source = named_model([("twice", "Add", ["x", "x"]), ("less", "Sub", ["twice", "x"])], feed)
    seen = {}
    model = tolva.Model(source, precision={"twice": "float16"}, optimize=optimize)
    (y,) = model.run(
        feed, after=lambda ins, outs, step: seen.update({step.name: (ins[0].dtype, outs[0].dtype)})
    )
    assert y.tolist() == [2047, np.inf, np.float32(2 * np.float16(1 / 3)) - np.float32(1 / 3)]
    assert (seen["twice"], seen["less"]) == ((np.float16, np.float16), (np.float32, np.float32))
    assert model.run(feed, outputs=["twice:0"])[0].dtype == np.float32


def test_sums_accumulate_in_float32():
    feed = {"x": np.ones((3, 4096), np.float32)}
    steps = [("fc", "MatMul", ["x", "w"]), ("sum", "ReduceSum", ["x"])]
    source = named_model(steps, feed, {"w": np.ones((4096, 8), np.float32)}, ["fc", "sum"])
    product, total = tolva.Model(source, precision={"fc": "float16", "sum": "bfloat16"}).run(feed)
    assert (product == 4096).all()
    assert total.item() == 3 * 4096


@both_ways
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mask_with_a_huge_constant_stays_wide(dtype, optimize):
    feed = {"x": random(6, 16), "mask": np.float32([[0, 0, 1, 0, 1, 1], [1] * 6] * 3)}
    constants = {"lowest": np.finfo(np.float32).min, "w": random(16, 6), "v": random(6, 16)}
    steps = [
        ("scores", "MatMul", ["x", "w"]),
        ("bias", "Mul", ["mask", "lowest"]),
        ("masked", "Add", ["scores", "bias"]),
        ("soft", "Softmax", ["masked"]),
        ("gate", "Tanh", ["soft"]),
        ("out", "MatMul", ["gate", "v"]),
    ]
    source = named_model(steps, feed, constants)
    model = tolva.Model(source, precision=dtype, optimize=optimize)
    assert distance(model(**feed), run_oracle(source, feed)[0]) < 0.03
    assert narrowed(model) - {"scores"} == {"gate", "out"}
    assert "huge constant" in reason_of(model, "masked")


@both_ways
@pytest.mark.parametrize(
    "text",
    [
        "s = Mul(x, x)  m = ReduceMean(s)  e = Add(m, eps)  r = Sqrt(e)  y = Div(x, r)",
        "t = Div(x, ten)  e = Exp(t)  n = Neg(e)  s = ReduceSum(n)  y = Div(n, s)",
        "z = Sub(x, x)  d = Max(z, eps)  q = Div(z, d)  y = Add(q, ten)",
        "f = Cast<to=1>(positions)  a = Mul(f, ten)  y = Sin(a)",
        "f = Mul(fraction, ten)  g = Floor(f)  i = Cast<to=7>(g)  y = Cast<to=1>(i)",
    ],
)
def test_a_blanket_spares_what_would_overflow_or_must_be_exact(text, optimize):
    feed = {"x": 100 * random(40, 50), "positions": np.arange(9000), "fraction": np.float32([499.99, 300.11])}
    source = parse_model(text, feed, ["y"], {"eps": np.float32(1e-12), "ten": np.float32(10)})
    model = tolva.Model(source, precision="float16", optimize=optimize)
    assert distance(model(**feed), run_oracle(source, feed)[0]) < (0.02 if "Exp" in text else 1e-4)


@both_ways
def test_arithmetic_on_sizes_is_never_touched(optimize):
    feed = {"x": random(4099)}
    text = """n = Shape(x)  f = Cast<to=1>(n)  h = Mul(f, half)  c = Ceil(h)  end = Cast<to=7>(c)
              s = Slice(x, zero, end)  y = Mul(s, half)"""
    source = parse_model(text, feed, ["y"], {"half": np.float32(0.5), "zero": [0]}, shapes={"x": ["n"]})
    model = tolva.Model(source, precision={"type:Mul": "float16"}, optimize=optimize)
    assert model(**feed).shape == (2050,)
    assert narrowed(model) == {"Mul_6"}


def test_a_cache_passes_through_unchanged():
    feed = {"past": random(5, 16), "x": random(1, 16)}
    steps = [("key", "MatMul", ["x", "w"]), ("present", "Concat", ["past", "key"], {"axis": 0})]
    model = tolva.Model(named_model(steps, feed, {"w": random(16, 16)}), precision="float16")
    np.testing.assert_array_equal(model(**feed)[:5], feed["past"])
    assert narrowed(model) == {"key"}


def test_an_operator_without_the_type_says_so():
    feed = {"x": random(9)}
    source = named_model([("shrink", "Shrink", ["x"])], feed)
    model = tolva.Model(source, precision={"shrink": "bfloat16"})
    assert reason_of(model, "shrink") == "not bfloat16: the operator does not take that type"
    np.testing.assert_array_equal(model(**feed), run_oracle(source, feed)[0])


@pytest.mark.parametrize("constant", [True, False])
def test_names_reach_into_bodies(constant):
    def branch(name):
        node = helper.make_node("Neg", ["x"], [f"{name}_y"], name)
        return helper.make_graph([node], name, [], [helper.make_tensor_value_info(f"{name}_y", 1, [1])])

    flag = {"flag": np.array(True)}
    feed = {"x": np.float32([2049])} | ({} if constant else flag)
    steps = [("if", "If", ["flag"], {"then_branch": branch("yes"), "else_branch": branch("no")})]
    source = named_model(steps, feed, flag if constant else None)
    assert tolva.Model(source, precision={"yes": "float16"})(**feed) == -2048
    assert tolva.Model(source, precision={"no": "float16"})(**feed) == -2049


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_model_saved_in_16_bits_takes_a_precision_like_any_other(dtype):
    source, feed = classifier()
    precision = {"*": np.dtype(dtype), "type:Softmax": "float32", "head/softmax": dtype}
    asked = tolva.Model(source, precision=precision)
    expected = asked(**feed)
    source.opset_import[0].version = 22
    source.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for tensor in source.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    saved = tolva.Model(source, precision=precision)
    np.testing.assert_array_equal(saved(**feed).astype(np.float32), expected)
    assert [step.kernel for step in saved.plan] == [step.kernel for step in asked.plan if step.type != "Cast"]
    for wide in (tolva.Model(source), tolva.Model(source, precision="float32")):
        assert (narrowed(wide), wide(**feed).dtype) == (set(), dtype)


def test_a_converted_file_and_a_pickle_keep_the_plan(tmp_path):
    source, feed = classifier()
    precision = {"*": "float16", "conv2": "float32", "head/fc": "bfloat16"}
    direct = tolva.Model(source, precision=precision)
    path = tolva.convert(source, tmp_path / "net.tolva", precision=precision)
    assert dtypes(tolva.Model(path)) == dtypes(pickle.loads(pickle.dumps(direct))) == dtypes(direct)
    assert tolva.Model(path)(**feed).tobytes() == direct(**feed).tobytes()
    assert narrowed(tolva.Model(path, precision="float32")) == set()


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        ("float17", "'float17' is no precision"),
        ("int4", "weights="),
        (16, "not 16"),
        ({"conv1": None}, "not None"),
        ({1: "float16"}, "not 1"),
        ({"conv_1": "float16"}, "did you mean 'conv1'"),
        ({"conv1:0": "float16"}, "is a tensor.*'conv1'"),
        ({"Conv": "float16"}, "type:Conv"),
        ({"tail/*": "float16"}, "no node matches"),
        ({"type:Convv": "float16"}, "did you mean 'Conv'"),
    ],
)
def test_a_wrong_rule_is_explained(precision, message):
    with pytest.raises(tolva.ConfigError, match=message):
        tolva.Model(classifier()[0], precision=precision)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_tall_product_gives_the_rows_of_a_short_one(dtype):
    feed = {"x": random(2, 1001, 2, 33, dtype=dtype), "r": random(2, 1001, 40, dtype=dtype)}
    constants = {"w": random(33, 40, dtype=dtype), "one": np.array(1)}
    text = "g = Gather<axis=2>(x, one)  p = MatMul(g, w)  y = Add(p, r)"
    shapes = {"x": [2, "n", 2, 33], "r": [2, "n", 40]}
    model = tolva.Model(parse_model(text, feed, ["y"], constants, shapes=shapes), tolva.Context(threads=3))
    pieces = [model(feed["x"][:, at : at + 143], feed["r"][:, at : at + 143]) for at in range(0, 1001, 143)]
    assert model(**feed).tobytes() == np.concatenate(pieces, 1).tobytes()
    exact = feed["x"][:, :, 1].astype(float) @ constants["w"].astype(float) + feed["r"].astype(float)
    assert distance(model(**feed), exact) < 4e-3


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pooling_in_16_bits_rounds_the_float32_result(op, dtype):
    x = random(2, 13, 15, 19, dtype=dtype)
    text = f"t = Transpose<perm=[0,3,1,2]>(x)  y = {op}<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]>(t)"
    narrow, wide = (tolva.Model(parse_model(text, {"x": a}, opset=22))(a) for a in (x, x.astype(np.float32)))
    assert narrow.tobytes() == wide.astype(dtype).tobytes()


@pytest.mark.parametrize(("axes", "expected"), [([2, 3], "float16"), ([1], "float32")])
def test_a_mean_narrows_only_where_it_pools_a_convolution(axes, expected):
    steps = [("conv", "Conv", ["x", "w"]), ("mean", "ReduceMean", ["conv", "axes"])]
    source = named_model(steps, {"x": random(1, 8, 9, 9)}, {"w": random(16, 8, 1, 1), "axes": axes})
    assert dtypes(tolva.Model(source, precision="float16"))["mean"] == expected


@pytest.mark.parametrize("text", ["y = RMSNormalization(x, g)", "y = Attention(x, x, x)"])
def test_a_named_node_narrows_all_its_data(text):
    feed = {"x": random(1, 2, 3, 4)}
    source = parse_model(text, feed, constants={"g": random(4)}, opset=23)
    model = tolva.Model(source, precision={f"type:{source.graph.node[0].op_type}": "float16"}, optimize=False)
    seen = set()

    def note(inputs, outputs, step):
        seen.update(array.dtype.name for array in inputs if step.nodes)

    result = model.run(feed, after=note)[0]
    assert seen == {"float16"}
    np.testing.assert_allclose(result, tolva.Model(source).run(feed)[0], atol=1e-2)


def test_a_prefix_of_names_suggests_its_glob():
    x = tolva.ops.Data("x", [2])
    graph = tolva.Graph("g", [x], [tolva.ops.Relu(x, name="block/relu")])
    with pytest.raises(tolva.ConfigError, match=r"did you mean 'block/\*'"):
        tolva.Model(graph, precision={"block": "float16"})


@both_ways
@pytest.mark.parametrize(
    ("make", "precision"),
    [
        (tolva.ops.Identity, {"idle": "float16"}),
        (lambda x, name: tolva.ops.Mul(x, 1, name=name), {"idle": "float16"}),
        (lambda x, name: tolva.ops.Sub(x, 0, name=name), "float16"),
    ],
)
def test_a_node_that_changes_nothing_else_still_rounds(make, precision, optimize):
    x = tolva.ops.Data("x", [2])
    graph = tolva.Graph("g", [x], [make(x, name="idle")])
    assert tolva.Model(graph, precision=precision, optimize=optimize)([2049, 70000]).tolist() == [
        2048,
        np.inf,
    ]


def test_an_expanded_nodes_name_covers_its_parts():
    x = random(4, 4)
    source = node_model("FusedMatMul", [x, x], domain="com.microsoft", opset=1, alpha=2.0)[0]
    source.graph.node[0].name = "fc"
    both = {"fc", "fc/MatMul_0"}
    assert narrowed(tolva.Model(source, precision={"fc": "float16"})) == both
    assert narrowed(tolva.Model(source, precision={"*": "float16", "fc": "float32"})) == set()
    assert narrowed(tolva.Model(source, precision={"fc/MatMul_0": "float32", "fc": "float16"})) == {"fc"}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 40, 1500])
def test_a_residual_stream_in_float32_has_all_its_rows(dtype, rows):
    feed = {"x": random(rows, 48)}
    constants = {"w": random(48, 48) / 7, "b": random(48), "gain": random(48, seed=1)}
    text = "p = MatMul(x, w)  q = Add(p, b)  r = Add(q, x)  y = LayerNormalization(r, gain)"
    source = parse_model(text, feed, ["y"], constants)
    model = tolva.Model(source, precision=dtype)
    assert "WideningMatMul" in [step.type for step in model.plan]
    assert distance(model(**feed), run_oracle(source, feed)[0]) < (2e-3 if dtype == "float16" else 2e-2)


def test_the_sum_that_starts_a_residual_stream_is_not_rounded_to_bfloat16():
    feed = {"x": random(20, 48)}
    constants = {"w": random(48, 48) / 7, "gain": random(48), "positions": 300 + random(20, 48, seed=1)}
    text = "s = Add(x, positions)  n = LayerNormalization(s, gain)  p = MatMul(n, w)  r = Add(p, s)"
    source = parse_model(f"{text}  y = LayerNormalization(r, gain)", feed, ["y"], constants)
    model = tolva.Model(source, precision="bfloat16")
    assert any("running sum" in step.reason for step in model.plan if step.reason)
    assert distance(model(**feed), run_oracle(source, feed)[0]) < 1e-2


def test_float16_halves_the_weights_of_a_wide_layer_on_a_small_image():
    feed = {"x": random(1, 300, 7, 7)}
    source = parse_model("y = Conv<pads=[1,1,1,1]>(x, w)", feed, ["y"], {"w": random(290, 300, 3, 3) / 50})
    wide, narrow = tolva.Model(source), tolva.Model(source, precision="float16")
    assert distance(narrow(**feed), wide(**feed)) < 2e-3
    assert narrow.plan.weight_bytes < 0.55 * wide.plan.weight_bytes
