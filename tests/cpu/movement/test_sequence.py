"""Sequences and optionals."""

import numpy as np
import onnx.parser
import pytest

import tolva
from tests.support import assert_close, check_model, parse_model, random

X = random(4, 7, 33)


@pytest.mark.parametrize("position", [0, 1, -1])
@pytest.mark.parametrize(
    ("split", "attributes"),
    [
        (None, "axis=1"),
        (None, "axis=-1, keepdims=0"),
        (np.array(3), "axis=1"),
        (np.array(1), "axis=1, keepdims=0"),
        (np.int32([2, 0, 5]), "axis=1"),
    ],
)
@pytest.mark.parametrize("known", [True, False])
def test_a_part_of_a_split_is_read(split, attributes, position, known):
    given = {"p": np.array(position)} | ({} if split is None else {"sizes": split})
    text = f"s = SplitToSequence<{attributes}>(x{'' if split is None else ', sizes'}) y = SequenceAt(s, p)"
    feed = {"x": X} | ({} if known else given)
    model = check_model(parse_model(text, feed, constants=given if known else None), feed)
    if known and position >= 0:
        assert not any("Sequence" in step.type for step in model.plan)


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (-1, 0), (0, 1), (2, 1), (-1, 1)])
def test_inserting_and_erasing_leave_the_old_sequence_alone(axis, new_axis):
    text = f"""n = Neg(x) e = Exp(x) a = SequenceConstruct(x, n) b = SequenceInsert(a, e, p)
        c = SequenceErase(b) y = ConcatFromSequence<axis={axis}, new_axis={new_axis}>(c) z = SequenceLength(b)
        w = ConcatFromSequence<axis={axis}, new_axis={new_axis}>(a)"""
    feed = {"x": X, "p": np.array(-2, np.int32)}
    check_model(parse_model(text, feed, ("y", "z", "w")), feed)


@pytest.mark.parametrize(
    ("text", "p", "message"),
    [
        ("s = SequenceConstruct(x, x) y = SequenceAt(s, p)", 2, "position 2 .* length 2"),
        ("s = SequenceConstruct(x, x) y = SequenceInsert(s, x, p)", -3, "position -3"),
        ("s = SequenceEmpty() y = SequenceErase(s)", 0, "length 0"),
        ("s = SequenceEmpty() y = ConcatFromSequence<axis=0>(s)", 0, "empty"),
        ("y = SplitToSequence(x, p)", 0, "must be positive"),
        ("y = SplitToSequence(x, p)", [5, -1], "add up to 4"),
        ("y = SplitToSequence(x, p)", [2**63 - 1, 2**63 - 1, 6], "add up to 4"),
        ("s = SplitToSequence(x, p) y = ConcatFromSequence<axis=1>(s)", 3, "cannot be joined"),
    ],
)
def test_impossible_positions_and_sizes_are_errors(text, p, message):
    feed = {"x": X, "p": np.int64(p)}
    with pytest.raises((tolva.RunError, tolva.ShapeError), match=message):
        tolva.Model(parse_model(text, feed)).run(feed)


def test_a_returned_sequence_belongs_to_the_caller():
    x = X.copy()
    model = tolva.Model(
        parse_model("y = SequenceConstruct(x, w, w)", {"x": x}, constants={"w": np.float32([1, 2])})
    )
    first = model(x)
    x[:] = 0
    first[1][:] = 9
    assert_close(first[0], X)
    assert [first[2].tolist(), model(x)[1].tolist()] == [[1, 2], [1, 2]]


def test_an_optional_may_be_empty():
    header = '<ir_version: 10, opset_import: ["": 18]> g (optional(float[2]) x)'
    either = """has = OptionalHasElement(x) y = If(has) <
        then_branch = a () => (t) { t = OptionalGetElement(x) },
        else_branch = b () => (e) { e = Constant<value_floats=[0.0]>() } >"""
    model = tolva.Model(onnx.parser.parse_model(f"{header} => (y) {{ {either} }}"))
    assert (model(None).tolist(), model(np.float32([1, 2])).tolist()) == ([0], [1, 2])
    with pytest.raises(tolva.RunError, match="optional is empty"):
        tolva.Model(onnx.parser.parse_model(f"{header} => (y) {{ y = OptionalGetElement(x) }}"))(None)


def test_sequences_that_grow_from_one_stay_apart():
    text = """a = SequenceConstruct(x) b = SequenceInsert(a, x) n = Neg(x) e = Exp(x)
        left = SequenceInsert(b, n) right = SequenceInsert(b, e) last = SequenceInsert(right, n)"""
    x = np.float32([0, 1])
    results = tolva.Model(parse_model(text, {"x": x}, ("b", "left", "last")))(x)
    for result, expected in zip(results, [[x, x], [x, x, -x], [x, x, np.exp(x), -x]], strict=True):
        assert_close(np.array(result), expected)
