import numpy as np
import pytest

import tolva
from tests.passes.quantized.support import close_steps, exact_steps, quantized_model, random_bytes
from tests.support import random

PRODUCTS = {
    "MatMul(d, k)": ((2, 31, 40), (40, 70), (70,)),
    "Conv<pads=[1, 1, 1, 1]>(d, k)": ((2, 12, 9, 11), (20, 12, 3, 3), (20, 1, 1)),
    "Conv<group=70, pads=[1, 1, 1, 1]>(d, k)": ((2, 70, 41, 11), (70, 1, 3, 3), (70, 1, 1)),
}


def steps_after(product, tail, dtype=np.uint8, check=exact_steps, **options):
    """`tail` goes on from `p`, and may add `b`."""
    x, w, b = PRODUCTS[product]
    constants = {
        "w": random_bytes(*w, dtype=np.int8),
        "ws": np.float32(2**-9),
        "b": np.rint(random(*b) * 64) / 64,
    }
    text = f"d = DQ[mid](x)  k = DequantizeLinear(w, ws)  p = {product}  {tail}"
    steps = check(text, {"x": random_bytes(*x, dtype=dtype)}, constants, dtype=dtype, **options)
    return [step.replace("QuantizedConv", "product").replace("QuantizedMatMul", "product") for step in steps]


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "tail",
    [
        "r = QDQ[coarse](p)  y = Add(r, b)",
        "r = QDQ[fine](p)  a = Add(b, r)  y = Q[mid](a)",
        "c = Relu(p)  r = QDQ[coarse](c)  a = Add(r, b)  y = Q[mid](a)",
        "r = QDQ[coarse](p)  a = Add(r, b)  c = Relu(a)  y = Q[mid](c)",
        "r = QDQ[coarse](p)  a = Add(r, b)  c = LeakyRelu<alpha=0.25>(a)  y = Q[mid](c)",
    ],
)
def test_a_bias_is_added_after_the_rounding_of_the_product(product, dtype, tail):
    assert steps_after(product, tail, dtype) == ["product"]


@pytest.mark.parametrize(
    "tail",
    [
        "y = Add(a, d)",
        "s = Add(a, d)  y = Q[mid](s)",
        "e = QDQ[mid](a)  s = Add(d, e)  y = Q[coarse](s)",
        "c = Relu(a)  e = QDQ[fine](c)  s = Add(e, d)  u = Relu(s)  y = Q[mid](u)",
    ],
)
def test_a_residual_follows_such_a_bias(tail):
    steps = steps_after(list(PRODUCTS)[2], f"r = QDQ[coarse](p)  a = Add(r, b)  {tail}")
    assert [step for step in steps if step != "DequantizeLinear"] == ["product"]


@pytest.mark.parametrize(("factor", "rest"), [(0.25, []), (-0.25, ["FusedElementwise"])])
def test_a_positive_factor_behind_a_transpose_goes_into_the_scale(factor, rest):
    tail = f"t = Transpose(p)  c = Constant<value_float={factor}>()  m = Mul(t, c)  y = Q[fine](m)"
    assert steps_after("MatMul(d, k)", tail) == ["product", *rest]


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("first", ["r = QDQ[mid](p)", "o = QDQ[coarse](p)  a = Add(o, b)  r = QDQ[mid](a)"])
def test_a_function_of_the_rounded_result_is_a_table_in_the_product(product, first):
    tail = f"{first}  g = Sigmoid(r)  h = QDQ[unit](g)  m = Mul(r, h)  y = Q[mid](m)"
    assert steps_after(product, tail, check=close_steps) == ["product"]


@pytest.mark.parametrize(
    ("tail", "rest"),
    [
        ("r = QDQ[mid](p)  a = Add(r, b)  e = QDQ[coarse](a)  y = Add(e, b)", ["FusedElementwise"]),
        ("l = LeakyRelu<alpha=0.25>(p)  r = QDQ[coarse](l)  y = Add(r, b)", ["FusedElementwise"]),
        ("q = Q[coarse](p)  r = DQ[mid](q)  y = Add(r, b)", ["FusedElementwise"]),
        ("r = QDQ[coarse](p)  a = Add(r, b)  y = Add(a, b)", ["Add"]),
        ("r = QDQ[coarse](p)  a = Add(r, b)  y = LayerNormalization(a, b)", ["QuantizedNormalization"]),
    ],
)
def test_what_the_product_cannot_say_follows_it(tail, rest):
    assert steps_after("MatMul(d, k)", tail) == ["product", *rest]


def test_bytes_that_others_read_are_not_looked_up_in_place():
    tail = "q = Q[mid](p)  r = DQ[mid](q)  n = Neg(r)  y = Q[coarse](n)"
    assert steps_after("MatMul(d, k)", tail, outputs=["y", "q"]) == ["product", "ByteLookup"]


@pytest.mark.parametrize("product", list(PRODUCTS)[1:])
def test_convolutions_write_their_rescaled_bytes_into_a_concatenation(product):
    tail = f"""a = QDQ[fine](p)  n = Neg(d)  e = QDQ[mid](n)  o = {product.replace("(d", "(e")}
        c = QDQ[coarse](o)  j = Concat<axis=1>(a, c)  q = Q[mid](j)
        y = DQ[mid](q)"""
    assert steps_after(product, tail).count("ByteLookup") == 1  # That of Neg.


def test_a_quantised_bias_may_serve_other_operators_too():
    tail = """bf = QDQ[fine](b)  bq = QDQ[mid](bf)  r = QDQ[coarse](p)  a = Add(r, bq)  e = QDQ[mid](a)
        y = LayerNormalization(e, bq)"""
    text = f"d = DQ[mid](x)  k = DQ[fine](w)  p = MatMul(d, k)  {tail}"
    constants = {"w": random_bytes(40, 70, spread=20), "b": random(70)}
    model = tolva.Model(quantized_model(text, {"x": random_bytes(31, 40)}, constants))
    assert [step.type for step in model.plan] == ["QuantizedMatMul", "QuantizedNormalization"]
    assert any(node.startswith("Add") for node in model.plan[0].nodes)
