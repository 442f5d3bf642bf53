"""Chains of elementwise operators run as one step, and give the very bits of the separate nodes."""

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import check_model, parse_model, random


def fused_types(text, feed, outputs=("y",), constants=None, **options):
    model = parse_model(text, feed, outputs, constants, **options)
    fused = tolva.Model(model, tolva.Context(threads=3))
    for actual, plain in zip(fused.run(feed), tolva.Model(model, optimize=False).run(feed), strict=True):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (plain.dtype, plain.shape, plain.tobytes())
    return [step.type for step in fused.plan]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_chain_with_a_fork_is_one_step(dtype):
    feed = {"x": random(3, 24, 33, 35, dtype=dtype), "z": random(35, dtype=dtype)}
    constants = {"scale": random(24, 1, 1, dtype=dtype), "c": dtype(0.3)}
    text = "a = Mul(x, scale)  b = Sub(c, a)  d = Tanh(b)  e = Mul(d, b)  f = Max(e, z, a)  y = Div(f, c)"
    assert fused_types(text, feed, constants=constants) == ["FusedElementwise"]


def test_the_step_covers_its_nodes_and_agrees_with_onnxruntime():
    feed = {"x": random(50, 70)}
    model = parse_model("a = Abs(x)  b = Log(a)  y = Sin(b)", feed)
    assert check_model(model, feed).plan.steps[0].nodes == ("Abs_0", "Log_1", "Sin_2")


def test_masks_and_casts_join_in():
    feed = {"x": random(40, 50), "mask": np.arange(2000).reshape(40, 50) % 3}
    text = """m = Cast<to=1>(mask)  a = Greater(m, x)  b = IsNaN(x)  c = Or(a, b)  d = Where(c, x, m)
              e = Mul(d, large)  h = Cast<to=10>(e)  y = Cast<to=1>(h)"""
    assert fused_types(text, feed, constants={"large": np.float32(50000)}) == ["FusedElementwise"]


def test_a_result_that_is_needed_elsewhere_stays():
    feed = {"x": random(30, 30)}
    text = "a = Neg(x)  b = Exp(a)  c = Abs(b)  y = Sqrt(c)"
    assert fused_types(text, feed, ["y", "b"]) == ["FusedElementwise", "FusedElementwise"]
    text = "a = Neg(x)  t = Transpose(a)  y = Add(a, t)"
    assert fused_types(text, feed) == ["Neg", "Transpose", "Add"]


def test_a_small_operand_is_not_computed_for_every_element():
    feed = {"x": random(2, 16, 9, 9), "gate": random(2, 16, 1, 1)}
    assert fused_types("s = Exp(gate)  a = Sub(x, s)  y = Relu(a)", feed) == ["Exp", "FusedElementwise"]


def test_a_constant_of_one_element_may_raise_the_rank():
    constants = {"c": np.full((1, 1, 1), 2, np.float32)}
    assert fused_types("a = Mul(x, c)  y = Neg(a)", {"x": random(8)}, constants=constants) == [
        "FusedElementwise"
    ]


def test_long_and_wide_chains_are_cut_into_pieces():
    feed = {f"x{index}": random(33, 65, seed=index) for index in range(12)}
    constants = {f"c{index}": np.float32(index / 50) for index in range(60)}
    text = "t0 = Neg(x0)"
    for index in range(60):
        text += f"  s{index} = Mul(t{index}, c{index})  t{index + 1} = Sub(s{index}, x{index % 12})"
    assert 10 <= len(fused_types(text, feed, ["t60"], constants)) <= 20


def test_doubles_and_integers_keep_their_own_arithmetic():
    feed = {"x": np.array([2**53 + 1, 3])}
    assert fused_types("a = Neg(x)  y = Add(a, a)", feed) == ["Neg", "Add"]


def test_symbolic_sizes_that_turn_out_to_broadcast():
    shapes = {"x": ["n", 40], "z": ["m", 40]}
    for rows in (1, 6):
        feed = {"x": random(rows, 40), "z": random(6, 40, seed=1)}
        check_model(parse_model("a = Exp(x)  y = Add(a, z)", feed, shapes=shapes), feed)
