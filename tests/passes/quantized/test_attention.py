import numpy as np
import pytest

import tolva
from tests.passes.quantized.support import (
    close_steps,
    exact_steps,
    quantized_model,
    random_bytes,
    working_steps,
)
from tests.support import random

FUSED = ["QuantizedAttention"]
START = """qf = DQ[fine](q)  kf = DQ[fine](k)  vf = DQ[mid](v)  kt = Transpose<perm=[0, 1, 3, 2]>(kf)
    s = MatMul(qf, kt) """
END = " p = Softmax(m)  w = QDQ[unit](p)  o = MatMul(w, vf)  y = Q[fine](o)"
PLAIN = START + "m = QDQ[coarse](s)" + END
CONSTANTS = {"two": np.float32(2), "far": np.float32(-np.inf)}


def operands(queries=20, keys=37, depth=24, dtype=np.uint8, heads=3):
    return {
        "q": random_bytes(2, 3, queries, depth, dtype=dtype),
        "k": random_bytes(2, heads, keys, depth, dtype=dtype, seed=1),
        "v": random_bytes(2, heads, keys, depth + 3, dtype=dtype, seed=2, spread=30),
    }


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("queries", "keys", "depth"), [(1, 1, 1), (5, 16, 7), (50, 48, 32), (130, 197, 64), (3, 7000, 8)]
)
def test_attention_between_pairs_is_one_step(dtype, queries, keys, depth):
    assert close_steps(PLAIN, operands(queries, keys, depth, dtype), dtype=dtype) == FUSED


@pytest.mark.parametrize("keys", [24, 48, 80])
def test_the_largest_score_is_found_at_every_key(keys):
    feed = operands(keys, keys) | {"mask": 300 * np.eye(keys, dtype=np.float32)}
    assert close_steps(START + "m = Add(s, mask)" + END, feed) == FUSED


@pytest.mark.parametrize(
    "middle",
    [
        "m = Identity(s)",
        "a = Div(s, two)  m = Add(a, mask)",
        "a = QDQ[coarse](s)  b = Div(a, two)  m = Add(mask, b)",
        "a = QDQ[mid](s)  b = Div(a, two)  c = QDQ[coarse](b)  d = Add(c, mask)  m = QDQ[coarse](d)",
        "a = QDQ[mid](s)  b = QDQ[share](mask)  c = Add(a, b)  d = QDQ[coarse](c)  m = Add(d, bias)",
        "a = QDQ[coarse](s)  m = Where(keep, a, far)",
    ],
)
def test_factors_masks_and_roundings_of_the_scores_are_part_of_it(middle):
    masks = {"mask": 3 * random(2, 1, 1, 37), "bias": random(3, 20, 37), "keep": random(20, 37) > 0}
    feed = operands() | {name: mask for name, mask in masks.items() if name in middle}
    steps = close_steps(START + middle + END, feed, CONSTANTS)
    assert steps == ["QuantizeLinear"] * ("share" in middle) + FUSED


@pytest.mark.parametrize("weights", ["w = QDQ[share](p)", "u = QDQ[unit](p)  w = QDQ[share](u)"])
@pytest.mark.parametrize("result", ["y = MatMul(w, vf)", "o = MatMul(w, vf)  y = Q[mid](o)"])
def test_the_weights_are_rounded_as_the_file_says(weights, result):
    assert close_steps(f"{START} m = QDQ[mid](s)  p = Softmax(m)  {weights}  {result}", operands()) == FUSED


def test_one_head_of_keys_serves_all_queries():
    assert close_steps(PLAIN, operands(heads=1)) == FUSED


def test_sizes_may_be_symbolic():
    shapes = {"q": ["b", 3, "n", 24], "k": ["b", 3, "m", 24], "v": ["b", 3, "m", 27]}
    assert close_steps(PLAIN, operands(), shapes=shapes) == FUSED


def test_the_operators_of_onnx_runtime_fuse_too():
    text = """kt = Transpose<perm=[0, 1, 3, 2]>(k)
        s = QLinearMatMul(q, fine, fine_zero, kt, fine, fine_zero, coarse, coarse_zero)
        m = DQ[coarse](s)  p = Softmax(m)  w = Q[unit](p)
        y = QLinearMatMul(w, unit, unit_zero, v, mid, mid_zero, fine, fine_zero)"""
    assert close_steps(text, operands()) == FUSED


def test_a_softmax_between_flatten_and_reshape_is_seen():
    text = f"""{START} a = QDQ[coarse](s)  f = Flatten<axis=3>(a)  m = QDQ[coarse](f)  p = Softmax(m)
        u = QDQ[unit](p)  r = Reshape(u, shape)  w = QDQ[unit](r)  y = MatMul(w, vf)"""
    assert close_steps(text, operands(), {"shape": np.array([2, 3, 20, 37])}) == FUSED


@pytest.mark.parametrize("rounding", ["QDQ[coarse]", "Identity"])
@pytest.mark.parametrize(("bias", "fused"), [((1, 1, 20, 37), True), ((2, 1, 20, 37), False)])
def test_the_scores_may_be_regrouped_between_two_masks(rounding, bias, fused):
    text = f"""{START} a = Add(s, bias)  b = {rounding}(a)  c = Reshape(b, windows)  d = Add(c, mask)
        e = QDQ[coarse](d)  m = Reshape(e, heads) {END}"""
    constants = {"windows": np.array([3, 2, 1, 20, 37]), "heads": np.array([2, 3, 20, 37])}
    feed = operands() | {"bias": 3 * random(*bias), "mask": 3 * random(1, 2, 1, 20, 37)}
    assert (close_steps(text, feed, constants) == FUSED) == fused


@pytest.mark.parametrize(
    ("text", "outputs"),
    [(PLAIN.replace("Softmax", "Softmax<axis=2>"), ["y"]), (PLAIN, ["y", "w"]), (PLAIN, ["y", "m"])],
)
def test_near_misses_still_multiply_integers(text, outputs):
    steps = close_steps(text, operands(), outputs=outputs)
    assert steps.count("QuantizedMatMul") == 2


def test_weights_that_are_not_rounded_stay_floats():
    steps = close_steps(f"{START} p = Softmax(s)  y = MatMul(p, vf)", operands())
    assert steps == ["DequantizeLinear"] * 3 + ["FusedAttention"]


def test_sums_that_could_leave_32_bits_stay_floats():
    feed = {"a": np.full((2, 2**16), 255, np.uint8), "b": np.full((2**16, 2), 255, np.uint8)}
    text = "af = DQ[unit](a)  bf = DQ[unit](b)  p = MatMul(af, bf)  y = Less(p, limit)"
    for shapes in (None, {"a": [2, "n"], "b": ["n", 2]}):
        assert "QuantizedMatMul" not in exact_steps(text, feed, {"limit": np.float32(6e4)}, shapes=shapes)


@pytest.mark.parametrize(("queries", "keys", "depth"), [(0, 5, 4), (3, 0, 4), (3, 5, 0)])
def test_sizes_may_be_zero(queries, keys, depth):
    feed = operands(queries, keys, depth)
    shapes = {"q": [2, 3, "n", depth], "k": [2, 3, "m", depth], "v": [2, 3, "m", depth + 3]}
    model = quantized_model(PLAIN, feed, shapes=shapes)
    fused = tolva.Model(model)
    np.testing.assert_array_equal(fused(**feed), tolva.Model(model, optimize=False)(**feed), strict=True)
    assert working_steps(fused) == (FUSED if queries > 0 else [])
