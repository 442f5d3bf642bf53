"""Fusions that combine constants cause no overflow or underflow, and keep intended roundings."""

import numpy as np
import pytest

import tolva
from tests.passes.rewriting import floats
from tests.support import parse_model, random, run_oracle

MAGIC = 1.5 * 2**23


def run_both(text, feed, constants):
    """The results of the optimised model and of ONNX Runtime node by node, and the types of the steps."""
    source = parse_model(text, feed, constants=constants)
    model = tolva.Model(source)
    return model(**feed), run_oracle(source, feed)[0], [step.type for step in model.plan.steps]


def check_close(text, feed, constants):
    actual, expected, steps = run_both(text, feed, constants)
    finite = abs(expected[np.isfinite(expected)])
    assert finite.max() > 0
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * finite.max())
    return steps


@pytest.mark.parametrize(
    "text",
    [
        "p = MatMul(x, w)  a = Add(p, c)  y = Sub(a, c)",
        "p = MatMul(x, w)  a = Add(p, cs)  y = Sub(a, cs)",
        "p = MatMul(x, w)  r = Relu(p)  a = Add(r, c)  y = Sub(a, c)",
        "p = MatMul(x, w)  a = Add(p, c)  m = Mul(a, two)  b = Sub(m, c)  y = Sub(b, c)",
        "p = MatMul(x, w)  a = Add(p, half)  b = Add(a, c)  y = Sub(b, c)",
        "p = Gemm(x, w, cs)  t = Transpose(p)  y = Sub(t, c)",
        "i = Reshape(x, image)  p = Conv(i, filter, cs)  y = Sub(p, c)",
        "i = Reshape(x, image)  n = GroupNormalization<num_groups=20>(i, ones, zeros)"
        "  a = Add(n, planes)  m = Neg(planes)  y = Add(a, m)",
    ],
)
def test_adding_and_subtracting_a_large_offset_rounds(text):
    constants = floats(c=MAGIC, two=2, half=0.5) | {
        "w": random(40, 7) / 2,
        "filter": random(7, 40, 1, 1) / 2,
        "cs": np.full(7, MAGIC, np.float32),
        "planes": np.full((40, 1, 1), MAGIC, np.float32),
        "ones": np.ones(40, np.float32),
        "zeros": np.zeros(40, np.float32),
        "image": [1, 40, 3, 2],
    }
    actual, expected, _ = run_both(text, {"x": random(6, 40)}, constants)
    np.testing.assert_array_equal(actual, expected)


def test_a_small_offset_that_is_taken_away_again_still_swallows():
    text = "p = MatMul(x, w)  a = Add(p, one)  y = Sub(a, one)"
    actual, _, _ = run_both(text, {"x": random(6, 40) / 2**36}, floats(one=1) | {"w": random(40, 7)})
    assert not actual.any()


@pytest.mark.parametrize(
    "tail", ["y = Div(p, c)", "y = Div(p, planes)", "y = Mul(p, tenth)", "r = Relu(p)  y = Div(r, c)"]
)
def test_a_factor_leaves_the_sums_of_an_integer_filter_exact(tail):
    x = np.random.default_rng(0).integers(0, 9, (1, 4, 20, 20)).astype(np.float32)
    constants = floats(c=41, tenth=0.1) | {
        "w": np.round(random(5, 4, 3, 3) * 2),
        "planes": np.full((5, 1, 1), 41, np.float32),
    }
    actual, expected, _ = run_both(f"p = Conv(x, w)  {tail}", {"x": x}, constants)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Mul(p, planes)",
        "y = Div(p, inverse)",
        "y = BatchNormalization<epsilon=0.0>(p, gain, zeros, zeros, ones)",
    ],
)
@pytest.mark.parametrize(("weight", "factor"), [(1e20, 1e20), (5e37, 8), (1e-25, 1e-25), (1e-36, 1e-7)])
@pytest.mark.parametrize("channels", [8, 600])
def test_a_factor_does_not_push_weights_out_of_range(tail, weight, factor, channels):
    x = random(1, channels, 3, 3) * np.float32(1e-30 if weight > 1 else 1e30)
    x[0, 0, 0, 0] = np.inf
    gain = np.full(8, factor, np.float32)
    constants = {
        "w": random(8, channels, 1, 1) * np.float32(weight),
        "gain": gain,
        "planes": gain.reshape(8, 1, 1),
        "inverse": 1 / gain.reshape(8, 1, 1),
        "zeros": np.zeros(8, np.float32),
        "ones": np.ones(8, np.float32),
    }
    check_close(f"p = Conv(x, w)  {tail}", {"x": x}, constants)


def test_many_small_factors_do_not_add_up_to_an_underflow():
    steps = "  ".join(f"t{index + 1} = Mul(t{index}, c)" for index in range(8))
    text = f"t0 = MatMul(x, w)  {steps}  y = Relu(t8)"
    check_close(text, {"x": random(6, 40) * np.float32(1e30)}, floats(c=1e-6) | {"w": random(40, 7)})


def test_branches_whose_weights_would_overflow_together_stay_apart():
    w = (1 + abs(random(8, 8, 1, 1)) / 10) * np.float32(2e38)
    text = "a = Conv(x, w)  b = Conv(x, v)  y = Add(a, b)"
    check_close(text, {"x": random(1, 8, 4, 4) * np.float32(1e-30)}, {"w": w, "v": w[::-1]})


def test_the_factors_of_a_norm_stay_apart_near_the_limits():
    text = "n = LayerNormalization(x, scale)  m = Mul(n, c)  y = Relu(m)"
    constants = {"scale": np.full(16, 1e25, np.float32)} | floats(c=1e20)
    actual, expected, _ = run_both(text, {"x": random(3, 16) * np.float32(1e-12)}, constants)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(("size", "weight", "gate"), [(1e-30, 1e10, 1e30), (1e30, 1e-10, 1e-36)])
@pytest.mark.parametrize("outputs", [1, 12, 40])
def test_an_extreme_gate_is_applied_to_the_image(size, weight, gate, outputs):
    scales = np.float32([[size, gate], [1, 1]]).T.reshape(2, 2, 1, 1, 1)
    feed = {
        "x": random(2, 48, 21, 19) * scales[0],
        "g": random(2, 48, 1, 1) * scales[1],
        "r": random(2, outputs, 21, 19) * np.float32(weight) * scales[0] * scales[1],
    }
    feed["x"][0, 3, 4, 5] = np.inf
    text = "m = Mul(x, g)  p = Conv(m, w)  y = Add(p, r)"
    actual, expected, steps = run_both(text, feed, {"w": random(outputs, 48, 1, 1) * np.float32(weight)})
    assert "Mul" not in steps
    for image, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(image, wanted, atol=1e-5 * abs(wanted[np.isfinite(wanted)]).max())


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("scores", "query", "key", "factor"),
    [
        ("a = Mul(q, c)  b = Mul(k, c)  s = MatMul(a, b)", 1e19, 1e19, 1e-18),
        ("p = MatMul(q, k)  s = Mul(p, c)", 1e20, 1e-37, 1e19),
    ],
)
def test_an_extreme_factor_keeps_its_place_in_attention(queries, scores, query, key, factor):
    feed = {"q": random(queries, 16) * np.float32(query), "k": random(16, 9) * np.float32(key)}
    text = f"{scores}  w = Softmax(s)  y = MatMul(w, v)"
    actual, expected, _ = run_both(text, feed | {"v": random(9, 4)}, floats(c=factor))
    np.testing.assert_allclose(actual, expected, atol=1e-3, equal_nan=False)


def test_two_masks_before_a_factor_overflow_together():
    lowest = np.finfo(np.float32).min
    feed = {name: random(2, 9, 8, seed=seed) for seed, name in enumerate("qv")} | {"k": random(2, 8, 9)}
    feed["m"] = np.where(np.arange(9)[:, None] == 4, lowest, 0).astype(np.float32)
    text = "s = MatMul(q, k)  a = Add(s, m)  b = Add(a, m)  f = Mul(b, c)  w = Softmax(f)  y = MatMul(w, v)"
    actual, _, _ = run_both(text, feed, floats(c=0.25))
    np.testing.assert_array_equal(np.isnan(actual).all((0, 2)), np.arange(9) == 4)
