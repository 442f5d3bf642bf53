"""Integers divide to a defined value, or else the run fails."""

import numpy as np
import pytest

import tolva
from tests.support import node_model, parse_model, run_node

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DIVISIONS = [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})]


def check_zero_divisor(op, attributes, dtype, context, constant=()):
    divisor = np.full((3000, 1), 2, dtype)
    divisor[2999] = 0
    source, feed = node_model(
        op, [np.ones((3000, 5), dtype), divisor], constant=constant, name="ratio", **attributes
    )
    model = tolva.Model(source, context)
    with pytest.raises(tolva.RunError, match=r"ratio.*integer division by zero"):
        model.run(feed)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(("op", "attributes"), DIVISIONS)
@pytest.mark.parametrize("constant", [(), (1,), (0, 1)])
def test_a_zero_divisor_is_a_run_error_that_names_the_node(op, attributes, dtype, constant):
    check_zero_divisor(op, attributes, dtype, None, constant)


@pytest.mark.parametrize("count", [1, 50_000])
def test_a_division_by_zero_in_a_branch_fails_only_when_that_is_taken(count):
    text = """y = If<then_branch = yes () => (int64[N] q) { q = Div(sevens, zeros) },
                     else_branch = no () => (int64[N] r) { r = Identity(sevens) }>(taken)"""
    constants = {"sevens": np.full(count, 7), "zeros": np.zeros(count, np.int64)}
    model = tolva.Model(parse_model(text, {"taken": np.array(False)}, constants=constants))
    assert (model(np.array(False)) == 7).all()
    with pytest.raises(tolva.RunError, match="division by zero"):
        model(np.array(True))


@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize("dividend", ["Size(x)", "Identity(n)", "Constant<value_int=12>()"])
@pytest.mark.parametrize("optimize", [True, False])
def test_arithmetic_on_sizes_fails_for_a_size_of_zero(op, dividend, optimize):
    text = f"n = Shape<end=1>(x)  m = {dividend}  y = {op}(m, n)"
    x = np.ones((4, 3), np.float32)
    model = tolva.Model(parse_model(text, {"x": x}, shapes={"x": ["n", 3]}), optimize=optimize)
    for _ in range(2):
        assert model(x) == (0 if op == "Mod" else 1 if "Identity" in dividend else 3)
        with pytest.raises(tolva.RunError, match=f"{op}.*division by zero"):
            model(x[:0])


@pytest.mark.parametrize("dtype", INTEGERS[:4])
def test_the_smallest_integer_by_minus_one_wraps(dtype):
    operands = [np.full(40, np.iinfo(dtype).min, dtype), np.full(40, -1, dtype)]
    for op, attributes in DIVISIONS:
        assert (run_node(op, operands, **attributes)[0] == (operands[0] if op == "Div" else 0)).all()


def test_a_negative_power_of_zero_and_the_mean_of_nothing_are_zero():
    assert run_node("Pow", [np.int32([0, 1, -1, 2]), np.int32([-3])])[0].tolist() == [0, 1, -1, 0]
    assert run_node("ReduceMean", [np.zeros(0, np.int32)])[0].tolist() == [0]
