"""Convolutions of one image that are added up become one."""

import pytest

import tolva
from tests.passes.rewriting import steps_of
from tests.support import parse_model, random

FEED = {"x": random(2, 8, 13, 12), "other": random(2, 8, 13, 12, seed=1)}
CONSTANTS = {
    "large": random(8, 8, 3, 3),
    "second": random(8, 8, 3, 3, seed=1),
    "row": random(8, 8, 1, 3),
    "column": random(8, 8, 3, 1),
    "point": random(8, 8, 1, 1),
    "halves": random(8, 4, 3, 3),
    "each": random(8, 1, 5, 5),
    "b": random(8),
    "gain": random(8, seed=1),
    "variance": random(8, seed=2) ** 2 + 0.1,
}
LARGE = "Conv<pads=[1,1,1,1]>(x, large, b)"
DILATED = "Conv<pads=[2,2,2,2], dilations=[2,2]>(x, second)"
DEPTHWISE = "Conv<pads=[2,2,2,2], group=8>(x, each)"
NORM = "BatchNormalization(x, gain, b, gain, variance)"


def steps_of_sum(first, second, tail="y = Relu(s)", **options):
    return steps_of(f"p = {first}  q = {second}  s = Add(p, q)  {tail}", FEED, CONSTANTS, **options)


@pytest.mark.parametrize(
    "pair",
    [
        (LARGE, "Conv<pads=[1,1,1,1]>(x, second, gain)"),
        (LARGE, "Conv(x, point)"),
        (LARGE, "Conv<pads=[0,1,0,1]>(x, row)"),
        (DILATED, "Conv(x, point, b)"),
        ("Conv<pads=[2,0,0,2]>(x, large)", "Conv(x, point)"),
        ("Conv<pads=[1,1,1,1], strides=[2,3]>(x, large)", "Conv<strides=[2,3]>(x, point, b)"),
        (LARGE, NORM),
        (DEPTHWISE, NORM),
        ("Conv<pads=[1,1,1,1], group=2>(x, halves)", NORM),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_branches_whose_windows_nest_become_one(pair, order):
    assert steps_of_sum(*pair[::order]) == ["FusedConv"]


def test_many_branches_become_one_and_keep_another_residual():
    tail = f"t = Add(s, other)  u = Conv(x, point)  v = Add(t, u)  w = {LARGE}  y = Add(w, v)"
    steps = steps_of_sum(NORM, "Conv<pads=[1,1,1,1]>(x, second)", tail)
    assert steps.count("FusedConv") <= 2
    assert "BatchNormalization" not in steps


def test_a_norm_after_a_depthwise_shortcut_folds_too():
    tail = "y = BatchNormalization(s, gain, b, gain, variance)"
    assert steps_of_sum(DEPTHWISE, "Identity(x)", tail) == ["FusedConv"]


@pytest.mark.parametrize(
    "pair",
    [
        (LARGE, DILATED),
        (LARGE, DEPTHWISE),
        (LARGE, "Conv(other, point)"),
        (LARGE, "Conv<pads=[2,0,0,2]>(x, second)"),
        (LARGE, 'Conv<auto_pad="SAME_UPPER">(x, second)'),
        ("Conv<pads=[0,1,0,1]>(x, row)", "Conv<pads=[1,0,1,0]>(x, column)"),
        ("Conv<pads=[1,1,3,3], dilations=[2,2]>(x, large)", NORM),
    ],
)
def test_other_branches_stay_apart(pair):
    assert len(steps_of_sum(*pair)) == 2


def test_a_branch_for_other_channels_is_still_refused():
    text = f"p = {LARGE}  q = Conv<pads=[2,2,2,2]>(x, each)  y = Add(p, q)"
    source = parse_model(text, FEED, ["y"], CONSTANTS, shapes={"x": ["n", "c", 13, 12]})
    with pytest.raises(tolva.ShapeError, match="channel"):
        tolva.Model(source).run(FEED)


def test_a_branch_that_is_activated_or_wanted_stays_apart():
    assert len(steps_of_sum(LARGE, "Conv(x, point)", outputs=["y", "q"])) == 2
    assert len(steps_of(f"p = {LARGE}  a = Relu(p)  q = Conv(x, point)  y = Add(a, q)", FEED, CONSTANTS)) == 2
