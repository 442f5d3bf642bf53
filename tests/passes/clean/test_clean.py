import numpy as np
import pytest

import tolva
from tests.passes.rewriting import floats, steps_of
from tests.support import parse_model, random

X = {"x": random(2, 3, 40)}
BATCH = {"x": ["batch", "length", 40]}


def test_constants_are_folded_and_unused_nodes_removed():
    text = "a = Exp(c)  b = Add(a, c)  unused = Sin(x)  y = Mul(x, b)"
    assert steps_of(text, X, {"c": random(40)}) == ["Mul"]


def test_large_constants_are_folded_through_more_steps_than_a_recipe_holds():
    chain = " ".join(f"w{index + 1} = Neg(w{index})" for index in range(13))
    assert steps_of(f"{chain} t = Transpose(w13)  y = MatMul(x, t)", X, {"w0": random(300, 40)}) == ["MatMul"]


def test_a_folded_constant_can_be_an_output():
    constants = {"w": random(300, 40)}
    assert steps_of("y = Relu(x)  z = Transpose(w)", X, constants, ("y", "z")) == ["Relu"]


def test_shape_arithmetic_on_symbols_leaves_no_step():
    text = """s = Shape(x)  b = Gather(s, first)  l = Gather(s, second)  n = Mul(b, l)
              t = Concat<axis=0>(n, rest)  y = Reshape(x, t)"""
    constants = {"first": [0], "second": [1], "rest": [-1]}
    assert steps_of(text, X, constants, ("y", "t"), shapes=BATCH) == ["Reshape"]


def test_equal_nodes_are_computed_once():
    text = "a = Softmax(x)  b = Softmax(x)  c = Softmax<axis=1>(x)  y = Concat<axis=0>(a, b, c)"
    assert steps_of(text, X) == ["Softmax", "Softmax", "Concat"]


def test_random_nodes_are_neither_folded_nor_merged():
    text = "a = RandomNormal<shape=[50]>()  b = RandomNormal<shape=[50]>()  y = Sub(a, b)"
    model = tolva.Model(parse_model(text, {}))
    first, second = model(), model()
    assert first.any()
    assert (first != second).any()


def test_a_constant_node_that_fails_is_an_error_of_the_run():
    model = parse_model("g = Gather(c, i)  y = Add(x, g)", X, constants={"c": random(3), "i": np.int64(7)})
    with pytest.raises(tolva.RunError, match="Gather"):
        tolva.Model(model).run(X)


def test_a_huge_constant_is_not_made_while_building():
    text = "big = Expand(c, shape)  part = Slice(big, zero, two)  y = Add(x, part)"
    constants = {"c": random(1, 1, 40), "shape": [1 << 34, 1, 40], "zero": [0], "two": [2]}
    steps_of(text, X, constants, expected=[X["x"] + constants["c"]])


@pytest.mark.parametrize(
    "text",
    [
        "t = Identity(x)",
        "t = Dropout(x)",
        "t = Cast<to=1>(x)",
        "d = Cast<to=11>(x)  t = Cast<to=1>(d)",
        "s = Shape(x)  t = Reshape(x, s)",
        "s = Shape(x)  t = Expand(x, s)",
        "t = Slice(x, zero, end)",
        "t = Slice(x, zero, billion)",
        "t = Pad(x, zeros)",
        "t = Concat<axis=1>(x)",
        "a = Transpose<perm=[1,2,0]>(x)  t = Transpose<perm=[2,0,1]>(a)",
        "t = Transpose<perm=[0,1,2]>(x)",
        "t = Mul(one, x)",
        "t = Div(x, one)",
    ],
)
def test_a_node_that_changes_nothing_goes(text):
    constants = {"zero": [0], "end": [2**63 - 1], "billion": [10**9], "zeros": [0] * 6} | floats(one=1)
    assert steps_of(f"{text}  y = Softmax(t)", X, constants, shapes=BATCH) == ["Softmax"]


@pytest.mark.parametrize(
    "text",
    [
        "y = Slice(x, last, lowest, zero, last)",
        "y = Pad(x, shift)",
        "y = Mul(x, ones)",
        "y = Div(one, x)",
        "h = Cast<to=10>(x)  y = Cast<to=1>(h)",
        "i = Cast<to=7>(x)  y = Cast<to=1>(i)",
        "a = Transpose<perm=[1,2,0]>(x)  y = Transpose<perm=[1,2,0]>(a)",
    ],
)
def test_a_node_that_only_seems_to_change_nothing_stays(text):
    feed = {"x": random(4, 4, 4) * 1000}
    constants = {"zero": [0], "last": [-1], "lowest": [-(2**63)], "shift": [1, 0, 0, -1, 0, 0]}
    constants |= {"ones": np.ones((1, 1, 1, 1), np.float32)} | floats(one=1)
    model = parse_model(text, feed, constants=constants)
    assert tolva.Model(model)(**feed).tobytes() == tolva.Model(model, optimize=False)(**feed).tobytes()
    assert tolva.Model(model).plan.steps


def test_adding_zero_still_makes_a_negative_zero_positive():
    feed = {"x": np.float32([-0.0])}
    model = parse_model("t = Add(x, zero)  y = Reciprocal(t)", feed, constants=floats(zero=0))
    assert tolva.Model(model)(**feed) == np.inf
