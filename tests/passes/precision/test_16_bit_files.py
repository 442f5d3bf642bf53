"""A file saved in float16 or bfloat16 computes in float32, and keeps its weights and its cache narrow."""

import pickle

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import tolva
from tests.devices.requirements import require_opencl
from tests.support import assert_close, node_model, parse_model, random

HALF = np.float16
LARGE = np.tile(HALF([300, -300, 200, -100]), (3, 8))
ENGINES = {"optimized": {}, "plain": {"optimize": False}, "opencl": {"opencl": True}}
every_engine = pytest.mark.parametrize("options", ENGINES.values(), ids=ENGINES)


def build(source, opencl=False, **options):
    if opencl:
        require_opencl()
    return tolva.Model(source, tolva.Context([tolva.OpenCL()]) if opencl else None, **options)


def in_float32(text, feed, constants, outputs="y", opset=22):
    """The results of the same graph on the same numbers, with every 16-bit float widened."""

    def widened(arrays):
        return {
            n: a.astype(np.float32) if np.asarray(a).dtype.name.endswith("16") else a
            for n, a in arrays.items()
        }

    source = parse_model(
        text.replace("to=10", "to=1"), widened(feed), outputs, widened(constants), opset=opset
    )
    return tolva.Model(source, optimize=False).run(widened(feed))


NORMS = [
    "s = Mul(x, x)  t = ReduceSum(s, last)  r = Sqrt(t)  y = Div(x, r)",
    "m = ReduceMean(x)  c = Sub(x, m)  s = Mul(c, c)  v = ReduceMean(s)  d = Sqrt(v)  y = Div(c, d)",
    "s = Pow(x, two)  t = Transpose(s)  u = ReduceMax(t)  y = Div(x, u)",
    "t = Div(x, ten)  e = Exp(t)  s = ReduceSum(e, last)  y = Div(e, s)",
]
PASSING = [
    "p = MatMul(x, w)  y = Softmax(p)",
    "p = Mul(x, big)  y = Div(p, big)",
    "p = Mul(x, big)  same = Cast<to=10>(p)  y = Div(same, big)",
    "p = Mul(x, big)  both = Concat<axis=0>(p, x)  part = Gather(both, last)  y = Div(part, big)",
    "p = Mul(x, big)  wide = Cast<to=1>(p)  a = Abs(wide)  r = Sqrt(a)  y = Cast<to=10>(r)",
    "p = Mul(x, big)  q = Mul(p, ten)  more = Greater(q, p)  y = Where(more, x, ten)",
    "c = Mul(big, big)  p = Div(x, c)  y = Mul(p, big)",
    "p = Mul(x, tiny)  q = Mul(p, tiny)  r = Div(q, tiny)  y = Div(r, tiny)",
    "s = Mul(x, x)  w1 = Cast<to=1>(s)  m = Max(w1, w1)  h = Cast<to=10>(m)  r = Sqrt(h)  y = Div(x, r)",
    "p = Mul(x, big)  f = Floor(p)  i = Cast<to=7>(f)  h = Cast<to=10>(i)  y = Div(h, big)",
    "p = MatMul(x, w)  s = Add(p, most)  t = Add(s, most)  y = Div(t, big)",
]
CONSTANTS = {"last": np.int64([-1]), "w": 100 * random(32, 160, dtype=HALF)}
CONSTANTS |= {
    name: HALF(n) for name, n in {"two": 2, "ten": 10, "big": 1000, "most": 6e4, "tiny": 1e-6}.items()
}


@every_engine
@pytest.mark.parametrize("text", NORMS + PASSING)
def test_a_value_may_leave_the_range_of_float16_between_two_nodes(text, options):
    feed = {"x": LARGE}
    y = build(parse_model(text, feed, constants=CONSTANTS), **options)(**feed)
    assert_close(y, in_float32(text, feed, CONSTANTS)[0].astype(HALF), 2e-3)


@pytest.mark.parametrize("text", NORMS)
def test_a_blanket_spares_the_hazards_of_such_a_file_too(text):
    y = tolva.Model(parse_model(text, {"x": LARGE}, constants=CONSTANTS), precision="float16")(LARGE)
    assert_close(y, in_float32(text, {"x": LARGE}, CONSTANTS)[0].astype(HALF), 2e-3)


@pytest.mark.parametrize("text", [NORMS[0], PASSING[6]])
def test_a_converted_file_and_a_pickle_compute_alike(text, tmp_path):
    source = parse_model(text, {"x": LARGE}, constants=CONSTANTS)
    model = tolva.Model(source)
    for copy in (tolva.Model(tolva.convert(source, tmp_path / "a.tolva")), pickle.loads(pickle.dumps(model))):
        assert copy(LARGE).tobytes() == model(LARGE).tobytes()


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("dtype", [HALF, ml_dtypes.bfloat16])
def test_a_chain_is_rounded_once(dtype, optimize):
    feed, constants = {"x": random(5, 64, dtype=dtype)}, {"w": random(64, 64, dtype=dtype), "c": dtype(1000)}
    text = "p = MatMul(x, w)  up = Add(p, c)  e = Erf(x)  s = Add(up, e)  y = Sub(s, c)"
    y = tolva.Model(parse_model(text, feed, constants=constants), optimize=optimize)(**feed)
    assert_close(y, in_float32(text, feed, constants)[0].astype(dtype), float(ml_dtypes.finfo(dtype).eps))


@every_engine
@pytest.mark.parametrize("cast", ["Cast<to=10>(x)", "CastLike(x, one)"])
@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("y = Cast<to=1>(h)", [2048, np.inf, 0]),
        ("t = Transpose(h)  y = Cast<to=1>(t)", [2048, np.inf, 0]),
        ("s = Sub(h, one)  y = Cast<to=1>(s)", [2048, 69999, -1]),
    ],
)
def test_a_cast_in_the_file_rounds_unless_arithmetic_reads_it(cast, rest, expected, options):
    feed = {"x": np.float32([2049, 70000, 1e-9])}
    source = parse_model(f"h = {cast}  {rest}", feed, constants={"one": HALF(1)})
    assert build(source, **options)(**feed).tolist() == expected


@every_engine
def test_requested_tensors_have_their_declared_types_and_change_nothing(options):
    model = build(parse_model(NORMS[0], {"x": LARGE}, constants=CONSTANTS), **options)
    total, y = model.run([LARGE], outputs=["t", "y"])
    assert (total.dtype, model.outputs[0].dtype) == (HALF, HALF)
    assert np.isinf(total).all()
    np.testing.assert_array_equal(y, model(LARGE))


@pytest.mark.parametrize("optimize", [True, False])
def test_a_node_that_the_user_narrows_still_overflows(optimize):
    source = parse_model(NORMS[0], {"x": LARGE}, constants=CONSTANTS)
    assert not tolva.Model(source, precision={"type:ReduceSum": "float16"}, optimize=optimize)(LARGE).any()


def test_a_node_that_starts_and_ends_in_16_bits_needs_no_cast():
    source, _ = node_model("Softmax", [LARGE])
    assert [(step.type, step.dtype) for step in tolva.Model(source).plan] == [("Softmax", HALF)]


@pytest.mark.parametrize("opencl", [False, True])
def test_weights_stay_in_16_bits(opencl):
    feed = {"x": random(1, 64, 14, 14, dtype=HALF), "ids": np.array([3, 5])}
    weights = {
        "f": random(64, 64, 3, 3),
        "a": random(144, 96),
        "b": random(144, 48),
        "table": random(200, 96),
    }
    constants = {name: (array / 20).astype(HALF) for name, array in weights.items()}
    constants |= {"g": np.ones(64, HALF), "rows": np.int64([64, 144]), "flat": np.int64([-1, 2, 96])}
    text = """c = Conv(x, f)  n = BatchNormalization(c, g, g, g, g)  r = Reshape(n, rows)
        p = MatMul(r, a)  q = MatMul(r, b)  u = Reshape(p, flat)  v = Reshape(q, flat)
        e = Gather(table, ids)  y = Add(u, e)  z = Tanh(v)"""
    model = build(parse_model(text, feed, "yz", constants), opencl, winograd=False)
    for actual, expected in zip(model.run(feed), in_float32(text, feed, constants, "yz"), strict=True):
        assert_close(actual, expected.astype(HALF), 1e-3)
    assert model.plan.weight_bytes < 0.52 * sum(array.nbytes for array in weights.values())


def test_filters_take_winograds_method_unless_that_is_switched_off():
    feed, weights = {"x": random(1, 64, 28, 28, dtype=HALF)}, random(64, 64, 3, 3, dtype=HALF)
    source = parse_model("c = Conv<pads=[1, 1, 1, 1]>(x, w)  y = Softsign(c)", feed, constants={"w": weights})
    small, fast = tolva.Model(source, winograd=False), tolva.Model(source)
    assert [any("winograd" in step.kernel for step in model.plan) for model in (small, fast)] == [False, True]
    np.testing.assert_allclose(fast(**feed), small(**feed), rtol=1e-3, atol=1e-3)


def test_constants_in_16_bits_are_still_recognised():
    feed = {"x": random(4, 32, dtype=HALF)}
    constants = {"root": HALF(2**0.5), "one": HALF(1), "half": HALF(0.5), "w": random(32, 32, dtype=HALF)}
    text = "p = MatMul(x, w)  d = Div(p, root)  e = Erf(d)  s = Add(e, one)  m = Mul(p, s)  y = Mul(m, half)"
    plan = tolva.Model(parse_model(text, feed, constants=constants)).plan
    assert [step.type for step in plan if step.nodes] == ["FusedMatMul"]


def test_a_cache_stays_in_float16_beside_fused_attention():
    feed = {"x": random(1, 2, 1, 16, dtype=HALF), "past": np.zeros((1, 2, 0, 16), HALF)}
    text = """k = Mul(x, ten)  present = Concat<axis=2>(past, k)  t = Transpose<perm=[0, 1, 3, 2]>(present)
        scores = MatMul(x, t)  wide = Cast<to=1>(scores)  soft = Softmax(wide)  p = Cast<to=10>(soft)
        y = MatMul(p, present)"""
    shapes = {"past": [1, 2, "seen", 16]}
    model = tolva.Model(parse_model(text, feed, ["y", "present"], CONSTANTS, shapes=shapes))
    assert "FusedAttention" in [step.type for step in model.plan]
    assert [step.dtype for step in model.plan if step.type == "Concat"] == [HALF]
    state = model.stateful({"present": "past"})
    for token in range(12):
        feed["x"] = 30 * random(1, 2, 1, 16, dtype=HALF, seed=token)
        y, feed["past"] = model.run(feed)
        assert np.isfinite(y).all()
        np.testing.assert_array_equal(state.run({"x": feed["x"]})["y"], y)
    state.truncate(5)
    assert_close(state["past"], feed["past"][:, :, :5], 0)


APPENDED = "keys = Concat<axis=2>(past_keys, k)  values = Concat<axis=2>(past_values, k) "
SPELLED_OUT = "t = Transpose<perm=[0, 1, 3, 2]>({0})  s = MatMul(q, t)  p = Softmax(s)  a = MatMul(p, {1})"
DECODERS = {
    "spelled out": APPENDED + SPELLED_OUT.format("keys", "values"),
    "shared heads": APPENDED
    + "k5 = Unsqueeze(keys, two)  ks = Expand(k5, repeated)  k4 = Reshape(ks, joined) "
    + "v5 = Unsqueeze(values, two)  vs = Expand(v5, repeated)  v4 = Reshape(vs, joined) "
    + SPELLED_OUT.format("k4", "v4"),
    "operator": "keys = TensorScatter(past_keys, k)  values = TensorScatter(past_values, k) "
    + "a = Attention(q, keys, values)",
}


@pytest.mark.parametrize("kind", DECODERS)
def test_decoding_does_not_convert_the_cache(kind):
    heads = 2 if kind == "shared heads" else 4
    feed = {"x": random(1, 4, 1, 32, dtype=HALF), "z": random(1, heads, 1, 32, dtype=HALF)}
    feed |= {
        name: random(1, heads, 2000, 32, dtype=HALF, seed=len(name)) for name in ("past_keys", "past_values")
    }
    constants = {
        "two": np.int64([2]),
        "repeated": np.int64([1, 2, 2, 2001, 32]),
        "joined": np.int64([1, 4, 2001, 32]),
    }
    text = f"q = Sin(x)  k = Neg(z)  {DECODERS[kind]}  y = Neg(a)"
    outputs = ["y", "keys", "values"]
    model = tolva.Model(parse_model(text, feed, outputs, constants, opset=24), tolva.Context(threads=1))
    wide = {name: np.float32(array) for name, array in feed.items()}
    expected = tolva.Model(parse_model(text, wide, outputs, constants, opset=24)).run(wide)[0]
    assert_close(model.run(feed)[0], HALF(expected), 2e-3)
    assert model.plan.arena_bytes < feed["past_keys"].nbytes / 4


HEADS = "<q_num_heads=2, kv_num_heads=2>"
CACHED = {
    "query": f'a, keys, values = Attention{HEADS}(p, k, k, "", past, old)',
    "mask": f"m = Slice(p, zero, five, last)  a, keys, values = Attention{HEADS}(k, k, k, m, past, old)",
    "appended before": "keys = Concat<axis=1>(flat, k)  values = Neg(k) "
    + f"a = Attention{HEADS}(p, keys, keys)",
}


@every_engine
@pytest.mark.parametrize("kind", CACHED)
def test_attention_on_a_cache_takes_its_query_and_mask_unrounded(kind, options):
    feed = {"x": LARGE[None], "k": random(1, 3, 32, dtype=HALF), "flat": random(1, 2, 32, dtype=HALF, seed=1)}
    feed |= {name: random(1, 2, 2, 16, dtype=HALF, seed=len(name)) for name in ("past", "old")}
    constants = CONSTANTS | {"zero": np.int64([0]), "five": np.int64([5])}
    text, outputs = f"p = Mul(x, big)  {CACHED[kind]}  y = Neg(a)", ["y", "keys", "values"]
    results = build(parse_model(text, feed, outputs, constants, opset=23), **options).run(feed)
    for actual, expected in zip(results, in_float32(text, feed, constants, outputs, 23), strict=True):
        assert_close(actual, expected.astype(HALF), 2e-3)


@pytest.mark.parametrize("constant", [True, False])
def test_the_bodies_of_control_flow_are_widened(constant):
    text = f"""y = If(flag) <then_branch = yes () => (y1) {{ {NORMS[0].replace("y =", "y1 =")} }},
        else_branch = no () => (y2) {{ y2 = Neg(x) }}>"""
    flag = {"flag": np.array(True)}
    feed = {"x": LARGE} | ({} if constant else flag)
    y = tolva.Model(parse_model(text, feed, constants=CONSTANTS | (flag if constant else {})))(**feed)
    assert_close(y, in_float32(NORMS[0], {"x": LARGE}, CONSTANTS)[0].astype(HALF), 1e-3)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_function_keeps_its_constants_and_its_sums(optimize):
    source = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21, "own" : 1]>
        g (float16[2] x) => (float16[2] y) { y = own.Unit(x) }
        <domain: "own", opset_import: ["" : 21]> Unit (x) => (y) {
            c = Constant<value = float {1e-12}>()  eps = CastLike(c, x)
            s = Mul(x, x)  e = Add(s, eps)  r = Sqrt(e)  y = Div(x, r) }""")
    assert tolva.Model(source, optimize=optimize)(HALF([0, -3000])).tolist() == [0, -1]


X = np.full((1, 2, 32), 4e4, HALF) * np.sign(random(1, 2, 32, dtype=HALF))
BYTES = np.full((2, 32), 200, np.uint8)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("SkipLayerNormalization", [X, X, np.ones(32, HALF)], {}),
        ("SkipSimplifiedLayerNormalization", [X, X, np.ones(32, HALF)], {}),
        ("FusedMatMul", [X, X], {"transB": 1, "alpha": 1e-9}),
        ("MatMulIntegerToFloat", [BYTES, BYTES.T.copy(), HALF([1e-4]), HALF([1e-4])], {}),
    ],
)
def test_the_inside_of_a_contrib_operator_does_not_overflow(op, inputs, attributes, optimize):
    wide = [a.astype(np.float32) if a.dtype == HALF else a for a in inputs]
    results = []
    for given in (inputs, wide):
        source, feed = node_model(op, given, domain="com.microsoft", opset=1, **attributes)
        results.append(tolva.Model(source, optimize=optimize)(**feed))
    assert_close(results[0], results[1].astype(HALF), 1e-3)
