import numpy as np
import pytest

from tests.passes.rewriting import floats, steps_of
from tests.support import random

X = {"x": random(3, 70) * 3}
NUMBERS = floats(
    half=0.5, one=1, two=2, three=3, six=6, zero=0, sixth=1 / 6, root=2**0.5, inverse=0.5**0.5,
    cubic=0.044715, slope=(2 / np.pi) ** 0.5, quick=1.702, off=1.4,
)  # fmt: skip
ERF_GATES = [
    "a = Div(x, root)  e = Erf(a)  g = Add(e, one)",
    "a = Mul(inverse, x)  e = Erf(a)  g = Add(one, e)",
]
TANH_GATE = "s = Add(x, c)  a = Mul(slope, s)  t = Tanh(a)  g = Add(t, one)"
TANH_GATES = [
    f"p = Pow(x, three)  c = Mul(p, cubic) {TANH_GATE}",
    f"p = Mul(x, x)  q = Mul(x, p)  c = Mul(cubic, q) {TANH_GATE}",
    f"p = Mul(cubic, x)  q = Mul(x, p)  c = Mul(x, q) {TANH_GATE}",
    "l = Mul(x, slope)  p = Mul(x, cubic)  q = Mul(p, x)  s = Add(one, q)  a = Mul(l, s)"
    "  t = Tanh(a)  g = Add(t, one)",
]
HALVES = [
    "m = Mul(x, g)  y = Mul(m, half)",
    "m = Mul(half, x)  y = Mul(m, g)",
    "m = Mul(g, half)  y = Mul(x, m)",
]


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("gate", ERF_GATES + TANH_GATES)
def test_gelu_is_found_in_any_association(gate, half):
    assert steps_of(f"{gate} {half}", X, NUMBERS) == ["Gelu"]


@pytest.mark.parametrize(
    ("text", "step"),
    [
        ("s = Sigmoid(x)  y = Mul(s, x)", "Swish"),
        ("a = Mul(x, quick)  s = Sigmoid(a)  y = Mul(x, s)", "Swish"),
        ("a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six)", "HardSwish"),
        ("a = Add(x, three)  c = Clip(a, zero, six)  m = Div(c, six)  y = Mul(x, m)", "HardSwish"),
        ("h = HardSigmoid<alpha=0.1666667>(x)  y = Mul(x, h)", "HardSwish"),
        ("a = Add(x, three)  c = Clip(a, zero, six)  y = Mul(c, sixth)", "HardSigmoid"),
        ("s = Softplus(x)  t = Tanh(s)  y = Mul(x, t)", "Mish"),
    ],
)
def test_spelled_out_activations_become_one_step(text, step):
    assert steps_of(text, X, NUMBERS) == [step]


@pytest.mark.parametrize(
    "text",
    [
        f"a = Div(x, off)  e = Erf(a)  g = Add(e, one) {HALVES[0]}",
        f"a = Div(root, x)  e = Erf(a)  g = Add(e, one) {HALVES[0]}",
        f"{ERF_GATES[0]}  n = Neg(x)  m = Mul(n, g)  y = Mul(m, half)",
        f"{ERF_GATES[0]}  m = Mul(x, g)  y = Mul(m, deep)",
        "h = HardSigmoid(x)  y = Mul(x, h)",
    ],
)
def test_near_misses_keep_their_meaning(text):
    steps = steps_of(text, X, NUMBERS | {"deep": np.full((1, 1, 1), 0.5, np.float32)})
    assert not {"Gelu", "HardSwish"} & set(steps)


def test_a_tensor_inside_a_pattern_can_be_an_output():
    assert "Gelu" not in steps_of(f"{ERF_GATES[0]} {HALVES[0]}", X, NUMBERS, ("y", "e"))
