import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import assert_close, parse_model, random

X = random(2, 3)


def identity(example, shape=None):
    shapes = {"input": shape} if shape else None
    return tolva.Model(parse_model("y = Identity(input)", {"input": example}, shapes=shapes))


class WithArray:
    def __array__(self, dtype=None, copy=None):
        return X


class WithDlpack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


UNALIGNED = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
REVERSED = X[::-1].T.copy().T[::-1]


@pytest.mark.parametrize(
    "value",
    [
        np.asfortranarray(X),
        REVERSED,
        X.astype(">f4"),
        X.astype(np.float64),
        UNALIGNED,
        X.tolist(),
        WithArray(),
        WithDlpack(),
    ],
)
def test_whatever_holds_the_numbers_is_taken(value):
    model = identity(X)
    np.testing.assert_array_equal(model(value), X)
    np.testing.assert_array_equal(model.run([value], out={"y": np.empty_like(X)})[0], X)


@pytest.mark.parametrize(
    "value",
    [np.array(True), np.empty((0, 3), np.int8), X.astype(ml_dtypes.bfloat16), np.array(["é", ""], object)],
)
def test_values_come_back_as_they_went_in(value):
    assert_close(identity(value)(value), value)


def test_integers_convert_only_if_they_fit():
    model = identity(np.int32([1]))
    assert_close(model(np.int64([7])), np.int32([7]))
    with pytest.raises(tolva.InputError, match="input 'input': 2147483648 does not fit in int32"):
        model(np.int64([2**31]))
    with pytest.raises(tolva.InputError, match="not a whole number"):
        model([1.5])


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"inptu": X}, "no input 'inptu'.*did you mean 'input'"),
        ({"input": X, 3: X}, "no input 3"),
        ({}, r"lacks 1 input \('input'\)"),
        ([X, X], r"takes 1 input \('input'\), but got 2"),
        ([], "but got 0"),
        (X, r"such as \{'input': array\}"),
        ([None], "expected float32, but got None"),
        ([X.astype(np.uint8)], "expected float32, but got uint8"),
        (["text"], "expected float32, but got str"),
        ([[[1], [2, 3]]], "cannot be read as an array"),
        ([X.T], r"expected shape \(2, 3\), but got \(3, 2\)"),
    ],
)
def test_a_wrong_feed_says_what_was_expected(feed, message):
    with pytest.raises(tolva.InputError, match=message):
        identity(X).run(feed)


def test_an_input_cannot_be_given_twice():
    with pytest.raises(tolva.InputError, match="twice"):
        identity(X)(X, input=X)


@pytest.mark.parametrize(
    ("declared", "fed", "fix"),
    [
        (["n", 3, 8, 6], (1, 8, 6, 3), ".transpose(0, 3, 1, 2)"),
        (["n", 8, 6, 3], (1, 3, 8, 6), ".transpose(0, 2, 3, 1)"),
        (["n", 3, "h", "w"], (3, 8, 6), "[None]"),
        (["n", 3, "h", "w"], (8, 6, 3), ".transpose(2, 0, 1)[None]"),
        ([3, 8], (1, 3, 8), "[0]"),
    ],
)
def test_the_usual_mistakes_get_a_fix_that_works(declared, fed, fix):
    model = identity(X, declared)
    with pytest.raises(tolva.InputError) as raised:
        model(random(*fed))
    assert str(raised.value).endswith(fix)
    fixed = eval(f"x{fix}", {"x": random(*fed)})
    assert_close(model(fixed), fixed)


def test_outputs_may_be_a_graphs_tensors_or_nodes():
    x = tolva.ops.Data("x", (3, 8))
    top = tolva.ops.TopK(x, [2], name="top")
    negative = tolva.ops.Neg(top.outputs[0], name="negative")
    model = tolva.Model(tolva.Graph("g", [x], [negative]))
    result = model.run([np.eye(3, 8, dtype=np.float32)], [top.outputs[1], negative])
    assert result.keys() == ["top:Indices", "negative"]


@pytest.mark.parametrize(("length", "shown"), [(2, 8), (40, 4), (170, 1)])
def test_a_list_of_names_has_whole_ones_and_counts_the_rest(length, shown):
    names = [f"{index:0{length}}" for index in range(12)]
    inputs = [tolva.ops.Data(name, (1,)) for name in names]
    model = tolva.Model(tolva.Graph("g", inputs, [tolva.ops.Sum(*inputs)]))
    with pytest.raises(tolva.InputError) as raised:
        model.run({})
    listed = ", ".join(map(repr, names[:shown]))
    assert str(raised.value) == f"the feed lacks 12 inputs ({listed} and {12 - shown} more); it has none"
