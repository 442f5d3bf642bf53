"""Attention and what surrounds it, in the spellings that exporters use."""

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.passes.rewriting import floats, steps_of
from tests.support import assert_close, parse_model, random, run_oracle

LOWEST = np.finfo(np.float32).min
VIEWS = {"Transpose", "Reshape", "Split", "Unsqueeze"}
KEEP = random(2, 1, 20, 50) > -0.5
KEEP[0, 0, 3] = False
FEED = {
    "q": random(2, 4, 20, 8),
    "k": random(2, 4, 50, 8, seed=1),
    "v": random(2, 4, 50, 8, seed=2),
    "bias": random(1, 4, 20, 50),
    "keep": KEEP,
    "padding": np.where(KEEP, 0, LOWEST).astype(np.float32),
    "hiding": np.where(KEEP, 0, -np.inf).astype(np.float32),
}
SYMBOLS = {
    "q": ["batch", 4, "queries", 8],
    "k": ["batch", 4, "keys", 8],
    "v": ["batch", 4, "keys", 8],
    "padding": ["batch", 1, "queries", "total"],
}
CONSTANTS = floats(c=0.35, zero=0, lowest=LOWEST, minus=-np.inf, cap=1.5, negative=-2)
SWAP = "kt = Transpose<perm=[0,1,3,2]>(k) "
PRODUCT = SWAP + "s = MatMul(q, kt) "
FINISH = " p = Softmax<axis=-1>(t)  y = MatMul(p, v)"


def ints(**lists):
    return {name: np.array(items, np.int64) for name, items in lists.items()}


def computing(steps):
    return [step for step in steps if step not in VIEWS]


@pytest.mark.parametrize("shapes", [None, SYMBOLS])
@pytest.mark.parametrize(
    "text",
    [
        PRODUCT + "t = Div(s, c)" + FINISH,
        SWAP + "a = Mul(q, c)  b = Mul(c, kt)  t = MatMul(a, b)" + FINISH,
        PRODUCT + "u = Mul(s, c)  t = Add(padding, u)" + FINISH,
        PRODUCT + "t = Add(s, hiding)" + FINISH,
        PRODUCT + "t = Where(keep, s, lowest)" + FINISH,
        PRODUCT + "t = Where(keep, minus, s)" + FINISH,
        PRODUCT + "a = Add(s, bias)  b = Where(keep, a, lowest)  t = Add(b, bias)" + FINISH,
        PRODUCT + "a = Where(keep, s, negative)  t = Mul(a, c)" + FINISH,
        PRODUCT + "a = Div(s, cap)  b = Tanh(a)  d = Mul(b, cap)  t = Add(d, padding)" + FINISH,
        PRODUCT + "t = Add(s, hiding)  p = Softmax(t)  n = IsNaN(p)  g = Where(n, zero, p)  y = MatMul(g, v)",
    ],
)
def test_spellings_become_one_step_and_keep_their_fully_masked_rows(text, shapes):
    assert computing(steps_of(text, FEED, CONSTANTS, shapes=shapes)) == ["FusedAttention"]


def test_a_factor_after_a_bias_scales_the_bias():
    steps = steps_of(PRODUCT + "a = Add(s, bias)  t = Mul(a, c)" + FINISH, FEED, CONSTANTS)
    assert computing(steps) == ["Mul", "FusedAttention"]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        (PRODUCT + "t = Mul(s, negative)", ["FusedMatMul", "Softmax", "MatMul"]),
        (
            PRODUCT + "a = Add(s, bias)  t = Div(a, negative)",
            ["MatMul", "FusedElementwise", "Softmax", "MatMul"],
        ),
        (PRODUCT + "a = Tanh(s)  t = Mul(a, negative)", ["FusedMatMul", "Softmax", "MatMul"]),
        (SWAP + "a = Mul(q, negative)  t = MatMul(a, kt)", ["Mul", "FusedAttention"]),
    ],
)
def test_a_negative_factor_does_not_go_into_the_scale(text, steps):
    assert computing(steps_of(text + FINISH, FEED, CONSTANTS)) == steps


def test_old_softmax_fuses_only_over_the_last_axis():
    text = PRODUCT + "p = Softmax<axis={}>(s)  y = MatMul(p, v)"
    assert "FusedAttention" in steps_of(text.format(3), FEED, opset=11)
    assert "FusedAttention" not in steps_of(text.format(2), FEED, opset=11)


def test_weights_that_are_an_output_stay():
    assert "FusedAttention" not in steps_of(PRODUCT + "t = Div(s, c)" + FINISH, FEED, CONSTANTS, ("y", "p"))


def test_a_mask_may_broadcast_the_queries():
    feed = FEED | {"q": random(1, 1, 1, 8), "k": random(50, 8)}
    text = "kt = Transpose(k)  s = MatMul(q, kt)  t = Add(s, padding)" + FINISH
    assert computing(steps_of(text, feed)) == ["FusedAttention"]


def test_heads_folded_into_the_batch_and_unfolded_for_the_mask():
    text = """q3 = Reshape(q, flat)  k3 = Reshape(k, flat)  v3 = Reshape(v, flat)
        kt = Transpose<perm=[0,2,1]>(k3)
        s = MatMul(q3, kt)  s4 = Reshape(s, four)  t4 = Add(s4, padding)  t = Reshape(t4, three)
        p = Softmax(t)  o = MatMul(p, v3)  y = Reshape(o, result)"""
    constants = ints(flat=[8, -1, 8], four=[2, 4, 20, 50], three=[8, 20, 50], result=[2, 4, 20, 8])
    assert steps_of(text, FEED, constants) == ["FusedAttention"]


def test_a_bias_on_folded_heads_beside_a_mask_on_unfolded_ones():
    feed = {name: FEED[name].reshape(8, -1, 8) for name in "qkv"} | {"bias": random(8, 20, 50), "keep": KEEP}
    text = """kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)  a = Add(s, bias)  b = Reshape(a, four)
        t = Where(keep, b, lowest)  p4 = Softmax(t)  p = Reshape(p4, three)  y = MatMul(p, v)"""
    constants = CONSTANTS | ints(four=[2, 4, 20, 50], three=[8, 20, 50])
    assert computing(steps_of(text, feed, constants)) == ["FusedAttention"]


def test_masks_of_windows_in_five_axes():
    feed = FEED | {"q": random(6, 4, 20, 8), "k": random(6, 4, 50, 8), "v": random(6, 4, 50, 8, seed=1)}
    text = (
        PRODUCT + "a = Add(s, bias)  b = Reshape(a, five)  d = Add(b, windows)  t = Reshape(d, four)" + FINISH
    )
    constants = ints(five=[2, 3, 4, 20, 50], four=[6, 4, 20, 50]) | {"windows": random(1, 3, 1, 20, 50)}
    assert computing(steps_of(text, feed, constants)) == ["FusedAttention"]


@pytest.mark.parametrize(("axis", "fused"), [(2, True), (1, False)])
def test_shared_heads_are_not_repeated(axis, fused):
    feed = {"q": FEED["q"], "key": random(2, 2, 50, 8), "value": random(2, 2, 50, 8, seed=1)}
    repeat = "{0}5 = Unsqueeze({1}, axis)  {0}6 = Expand({0}5, wide)  {0} = Reshape({0}6, four) "
    text = repeat.format("k", "key") + repeat.format("v", "value") + PRODUCT + "t = Mul(s, c)" + FINISH
    constants = CONSTANTS | ints(axis=[axis], wide=[2, 2, 2, 50, 8], four=[2, 4, 50, 8])
    assert computing(steps_of(text, feed, constants)) == ["Expand"] * (0 if fused else 2) + ["FusedAttention"]


def test_float16_with_its_softmax_in_float32():
    feed = {name: FEED[name].astype(np.float16) for name in ("q", "k", "v", "bias")}
    text = (
        PRODUCT + "t = Add(s, bias)  a = Cast<to=1>(t)  b = Softmax(a)  p = Cast<to=10>(b)  y = MatMul(p, v)"
    )
    assert computing(steps_of(text, feed, tolerance=1e-2)) == ["FusedAttention"]


def test_one_model_follows_changing_lengths():
    source = parse_model(PRODUCT + "t = Add(s, padding)" + FINISH, FEED, shapes=SYMBOLS)
    model = tolva.Model(source)
    for queries, keys in [(1, 50), (20, 3), (7, 33)]:
        feed = FEED | {name: FEED[name][:, :, :keys] for name in "kv"}
        feed |= {"q": FEED["q"][:, :, :queries], "padding": FEED["padding"][:, :, :queries, :keys]}
        assert_close(model.run(feed)[0], run_oracle(source, feed)[0])


ROTATE = " n = Neg(high)  r = Concat<axis=-1>(n, low)  a = Mul(x, cos)  b = Mul(r, sin)  y = Add(a, b)"


@pytest.mark.parametrize(
    ("halves", "fused"),
    [
        ("low = Slice(x, zero, half, last)  high = Slice(x, half, end, last)", True),
        ("low, high = Split<axis=3, num_outputs=2>(x)", True),
        ("high, low = Split<axis=3, num_outputs=2>(x)", False),
        ("low = Slice(x, zero, end, last, two)  high = Slice(x, half, end, last)", False),
    ],
)
def test_rotary_embeddings(halves, fused):
    feed = {"x": random(2, 3, 5, 40), "cos": random(2, 1, 5, 40), "sin": random(5, 40)}
    steps = steps_of(halves + ROTATE, feed, ints(zero=[0], half=[20], end=[99], last=[-1], two=[2]))
    assert (steps == ["FusedRotary"]) == fused


def test_projections_of_one_input_merge():
    constants = {"wq": random(24, 32), "wk": random(24, 16), "wv": random(24, 16, seed=1), "b": random(32)}
    text = """a = MatMul(x, wq)  q = Add(a, b)  k = MatMul(x, wk)  v = MatMul(x, wv)
        y = Attention<q_num_heads=4, kv_num_heads=2, scale=0.05>(q, k, v)"""
    steps = steps_of(text, {"x": random(2, 9, 24)}, constants, opset=23, oracle="onnx")
    assert computing(steps) == ["FusedMatMul", "Attention"]


@pytest.mark.parametrize(
    ("activation", "gate"),
    [("s = Sigmoid(g)  a = Mul(g, s)", "SwiGLU"), ('a = Gelu<approximate="tanh">(g)', "GeGLU")],
)
def test_a_gated_feed_forward_block_has_one_product(activation, gate):
    text = f"g = MatMul(x, wg)  {activation}  u = MatMul(x, wu)  y = Mul(a, u)"
    steps = steps_of(text, {"x": random(2, 9, 24)}, {"wg": random(24, 40), "wu": random(24, 40, seed=1)})
    assert computing(steps) == ["FusedMatMul", gate]


def as_bfloat16(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize(
    ("queries", "keys", "depth"), [(1, 40, 32), (50, 131, 16), (20, 300, 64), (20, 33, 10)]
)
@pytest.mark.parametrize("hiding", [-1e4, -np.inf])
def test_bfloat16_operands_are_multiplied_as_they_are(queries, keys, depth, hiding):
    feed = {
        name: as_bfloat16(random(2, 3, length, depth, seed=ord(name)))
        for name, length in zip("abd", (queries, keys, keys), strict=True)
    }
    feed["mask"] = np.where(np.arange(keys) < keys - 20, random(keys), hiding).astype(np.float32)
    text = "q = Neg(a)  k = Neg(b)  v = Neg(d) " + PRODUCT + "u = Mul(s, c)  t = Add(u, mask)" + FINISH
    source = parse_model(text, feed, constants=CONSTANTS)
    model = tolva.Model(source, precision="bfloat16")
    (step,) = [step for step in model.plan.steps if step.type == "WideningAttention"]
    native = "avx512_bf16" in tolva._core.cpu_features() and queries > 1 and depth % 16 == 0
    assert ("native bfloat16" in step.kernel) == native
    assert_close(model.run(feed)[0], run_oracle(source, feed)[0], 2**-8)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_residual_stream_stays_in_float32(precision):
    block = "n{0} = LayerNormalization(x{0}, g)  p{0} = MatMul(n{0}, w)  x{1} = Add(p{0}, x{0}) "
    text = block.format(0, 1) + block.format(1, 2) + "y = LayerNormalization(x2, g)"
    feed = {"x0": random(5, 32) + 1000}  # Rounded, it would lose nearly all that the norms look at.
    source = parse_model(text, feed, constants={"g": np.ones(32, np.float32), "w": random(32, 32) / 8})
    model = tolva.Model(source, precision=precision)
    assert [str(step.dtype) for step in model.plan.steps if "MatMul" in step.type] == [precision] * 2
    assert_close(model.run(feed)[0], run_oracle(source, feed)[0], 1e-2)
