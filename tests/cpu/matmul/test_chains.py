"""An int8 product that takes over the norm or the product before it gives the bits of the separate steps."""

import numpy as np
import pytest

import tolva
from tests.support import parse_model, random

NORMS = {
    "none": "n = Identity(x)",
    "layer": "n = LayerNormalization(x, g, s)",
    "rms": "n = RMSNormalization(x, g)",
}
INNER = {
    "none": "h = Identity(n)",
    "gelu": "p = MatMul(n, up)  q = Add(p, b)  h = Gelu(q)",
    "linear": "h = MatMul(n, up)",
    "swiglu": "p = MatMul(n, gate)  q = MatMul(n, up)  a = Sigmoid(p)  e = Mul(p, a)  h = Mul(e, q)",
    "factors": "h = Mul(g, n)",
    "smoothed": "m = Mul(n, g)  k = Add(m, s)  p = MatMul(k, up)  q = Gelu(p)  e = Mul(q, b)  h = Add(e, f)",
    "geglu": "p = MatMul(n, gate)  q = MatMul(n, up)  e = Gelu(p)  h = Mul(e, q)",
}


def constants_of(width, hidden):
    shapes = {
        "g": [width],
        "s": [width],
        "b": [hidden],
        "f": [hidden],
        "up": [width, hidden],
        "gate": [width, hidden],
    }
    shapes |= {"down": [hidden, width], "c": [width]}
    return {
        name: random(*shape, seed=seed) / np.float32(shape[0] ** 0.5 if len(shape) == 2 else 1)
        for seed, (name, shape) in enumerate(shapes.items(), 1)
    }


def build(text, feed, constants, outputs=("y",), threads=2, **options):
    source = parse_model(text, feed, outputs, constants, opset=23)
    return tolva.Model(source, tolva.Context(threads=threads), **{"precision": "int8"} | options)


def types_of(model):
    return [step.type for step in model.plan]


def check_chain(norm, inner, rows, width=80, hidden=272, residual="x", **options):
    """Returns the types of the whole model's steps."""
    constants = constants_of(width, width if inner in ("none", "factors") else hidden)
    last = f"o = MatMul(h, down)  t = Add(o, c)  y = Add(t, {residual})"
    values = {"x": random(2, rows, width)}
    whole = build(f"{NORMS[norm]}  {INNER[inner]}  {last}", values, constants, threads=3, **options)
    actual = whole(**values)
    for text, name in ((NORMS[norm], "n"), (INNER[inner], "h"), (last, "y")):
        values[name] = build(text, values, constants, [name], threads=1, **options)(**values)
    np.testing.assert_array_equal(actual, values["y"])
    return types_of(whole)


@pytest.mark.parametrize("rows", [1, 5, 40, 170, 500])
@pytest.mark.parametrize(
    ("norm", "inner"),
    [
        ("layer", "none"),
        ("none", "linear"),
        ("layer", "gelu"),
        ("rms", "swiglu"),
        ("none", "geglu"),
        ("none", "factors"),
        ("layer", "smoothed"),
    ],
)
def test_a_chain_gives_the_results_of_its_steps(norm, inner, rows):
    assert check_chain(norm, inner, rows) == ["MatMulChain"]


@pytest.mark.parametrize("weights", ["int4", "int8:64", "int4:128"])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_chain_takes_any_blocks(weights, rows):
    assert check_chain("rms", "swiglu", rows, weights=weights) == ["MatMulChain"]


@pytest.mark.parametrize("hidden", [31, 300, 1000])
def test_a_chain_takes_any_width(hidden):
    assert check_chain("layer", "gelu", 40, width=75, hidden=hidden) == ["MatMulChain"]


@pytest.mark.parametrize("inner", ["none", "gelu", "smoothed"])
@pytest.mark.parametrize("rows", [40, 500])
def test_the_norms_result_may_be_the_residual(inner, rows):
    assert check_chain("layer", inner, rows, residual="n") == ["MatMulChain"]


def test_halves_that_start_within_a_vector_stay_apart():
    assert "SwiGLU" in check_chain("none", "swiglu", 40, hidden=300)


def test_blocks_that_start_within_a_vector_stay_apart():
    assert "MatMulChain" not in check_chain("none", "gelu", 40, weights="int8:24")


@pytest.mark.parametrize(("wanted", "types"), [("n", ["MatMulChain"]), ("h", ["MatMulChain", "FusedMatMul"])])
@pytest.mark.parametrize("rows", [30, 600])
def test_a_value_within_a_chain_can_be_asked_for(wanted, types, rows):
    feed, constants = {"x": random(rows, 80)}, constants_of(80, 272)
    text = f"{NORMS['layer']}  {INNER['gelu']}  o = MatMul(h, down)  y = Add(o, c)"
    model = build(text, feed, constants, ["y", wanted])
    assert types_of(model) == types
    for name, actual in zip(["y", wanted], model.run(feed), strict=True):
        np.testing.assert_array_equal(actual, build(text, feed, constants, [name])(**feed))


@pytest.mark.parametrize(
    "text",
    [
        "m = ReduceMax<keepdims=1>(x)  n = Mul(m, g)  y = MatMul(n, up)",
        "m = Mul(x, g)  n = Add(m, s)  p = MatMul(n, up)  q = MatMul(p, down)  y = Add(q, n)",
        "n = LayerNormalization<axis=0>(x, g)  y = MatMul(n, up)",
        "n = LayerNormalization(x, g)  a = Sin(n)  p = MatMul(n, up)  q = MatMul(a, up)  y = Mul(p, q)",
        "p = MatMul(x, up)  q = Relu(p)  r = MatMul(q, down)  u = MatMul(q, back)  y = Mul(r, u)",
    ],
)
def test_near_misses_keep_their_meaning(text):
    feed, constants = {"x": random(30, 80)}, constants_of(80, 272) | {"back": random(272, 80)}
    expected = build(text, feed, constants, precision=None)(**feed)
    assert np.linalg.norm(build(text, feed, constants)(**feed) - expected) < 0.03 * np.linalg.norm(expected)


def test_a_chain_takes_no_rows():
    feed = {"x": random(0, 80)}
    model = build(f"{NORMS['layer']}  {INNER['gelu']}  y = MatMul(h, down)", feed, constants_of(80, 272))
    assert model(**feed).shape == (0, 80)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_row(poison):
    feed = {"x": random(30, 80)}
    model = build(
        f"{INNER['swiglu'].replace('(n,', '(x,')}  y = MatMul(h, down)", feed, constants_of(80, 272)
    )
    clean = model(**feed)
    feed["x"][7, 3] = poison
    result = model(**feed)
    assert np.isnan(result[7]).all()
    np.testing.assert_array_equal(np.delete(result, 7, 0), np.delete(clean, 7, 0))
