"""tolva.testing.compare on several feeds, and against other models and functions."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tolva
from tests.support import parse_model, random
from tolva.testing import assert_matches, compare

X = random(4, 80)
W = random(80, 80)
FEED = {"x": X}
TEXT = "[fc] p = MatMul(x, w) [bend] s = Softsign(p) [fc2] q = MatMul(s, w) [relu] y = Relu(q)"
MODEL = parse_model(TEXT, FEED, constants={"w": W})
BENT_OTHERWISE = parse_model(TEXT.replace("Softsign", "Tanh"), FEED, constants={"w": W})
PAIR = {"a": X, "b": X + 1}
TWO_BY_TWO = parse_model("d = Sub(a, b) n = Neg(a)", PAIR, ["d", "n"])
ABS = parse_model("[abs] y = Abs(x)", FEED)


def test_every_feed_of_a_list_must_match():
    positive = np.abs(X)
    feeds = [{"x": positive}, {"x": X}, {"x": -positive}, {"x": positive}]
    report = compare(ABS, feeds, reference=lambda x: x)
    assert (report.ok, report.failed_feeds, report.first_divergence) == (False, (1, 2), "abs")
    assert report.errors["y"] == pytest.approx(2)  # The worst feed's.
    assert "on 4 feeds, of which 2 failed, first feed 1" in str(report)
    assert compare(ABS, feeds[::3], reference=lambda x: x).ok


@pytest.mark.parametrize("reference", ["unoptimized", "onnxruntime"])
def test_arrays_are_feeds_only_if_the_model_has_one_input(reference):
    assert assert_matches(MODEL, [X, 2 * X, 3 * X], reference=reference).feeds == 3
    assert assert_matches(TWO_BY_TWO, [X, 2 * X], reference=reference).feeds == 1


def test_lists_of_arrays_are_feeds_unless_they_are_the_rows_of_an_input():
    swapped = [[X, X + 1], (X + 1, X)]
    assert compare(TWO_BY_TWO, swapped, reference=lambda a, b: (-np.ones_like(a), -a)).failed_feeds == (1,)
    assert assert_matches(TWO_BY_TWO, [list(X), list(X + 1)]).feeds == 1


def test_a_list_that_feeds_a_map_is_one_feed():
    counts = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    node = helper.make_node("DictVectorizer", ["x"], ["y"], domain="ai.onnx.ml", string_vocabulary=["a", "b"])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "counts", [helper.make_value_info("x", counts)], [y])
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("ai.onnx.ml", 3), helper.make_opsetid("", 21)]
    )
    assert assert_matches(model, [{"b": 2.0}]).feeds == 1
    assert assert_matches(model, [{"x": {"b": 2.0}}, {"x": {"a": 1.0}}]).feeds == 2


def test_each_feed_has_its_own_expected_values():
    expected = [{"y": np.abs(X)}, tolva.Model(ABS).run([2 * X])]
    assert compare(ABS, [X, 2 * X], reference=expected).ok
    assert compare(ABS, [X, 3 * X], reference=expected).failed_feeds == (1,)
    with pytest.raises(tolva.ConfigError, match="there are 1 for 2"):
        compare(ABS, [X, X], reference=expected[0])


def test_another_model_in_any_form_shows_where_the_two_part(tmp_path):
    path = tmp_path / "other.onnx"
    path.write_bytes(BENT_OTHERWISE.SerializeToString())
    converted = tolva.convert(path, tmp_path / "other.tolva")
    for other in (
        path,
        str(path),
        converted,
        path.read_bytes(),
        BENT_OTHERWISE,
        tolva.load(path),
        tolva.Model(path),
    ):
        report = compare(MODEL, FEED, reference=other)
        assert (report.ok, report.first_divergence) == (False, "bend")
        assert compare(BENT_OTHERWISE, FEED, reference=other).ok


def test_a_model_with_other_names_is_paired_by_position():
    renamed = parse_model("e = Sub(u, v) m = Neg(u)", {"u": X, "v": X}, ["e", "m"])
    assert list(assert_matches(TWO_BY_TWO, {"b": X + 1, "a": X}, reference=renamed).errors) == ["d", "n"]
    with pytest.raises(tolva.ConfigError, match="inputs are 'x', but the reference's are 'u'"):
        compare(ABS, FEED, reference=renamed)


def test_only_the_outputs_of_another_model_must_match():
    text = "[widen] p = MatMul(x, u) [narrow] y = MatMul(p, v)"
    u, v = random(80, 16), random(16, 80)
    small = parse_model(text, FEED, constants={"u": u, "v": v})
    doubled = parse_model(text, FEED, constants={"u": np.tile(u, 2), "v": np.tile(v, (2, 1)) / 2})
    report = assert_matches(small, FEED, reference=doubled, precision="bfloat16")
    assert "shape" in report.tensors["p"].problem


def test_the_tolerance_follows_the_other_models_precision_too():
    narrow = tolva.Model(MODEL, precision="bfloat16")
    assert compare(MODEL, FEED, reference=narrow).ok
    assert not compare(MODEL, FEED, reference=narrow, rtol=1e-4).ok


def test_a_quantised_file_is_compared_with_its_source():
    quantized = tolva.quantize(MODEL, [FEED])
    assert 1e-3 < assert_matches(quantized, [X, X / 2], reference=MODEL).errors["y"] < 0.1


@pytest.mark.parametrize(
    "function",
    [
        lambda first, second: (first - second, -first),
        lambda b, a: [a - b, -a],
        lambda *inputs: (inputs[0] - inputs[1], -inputs[0]),
        lambda **named: {"d": named["a"] - named["b"]},
        lambda feed: {"n": -feed["a"], "d": feed["a"] - feed["b"]},
        lambda inputs: (inputs["a"] - inputs["b"], -inputs["a"]),
        tolva.Model(TWO_BY_TWO).run,
    ],
)
def test_a_function_gets_the_inputs_as_its_signature_asks(function):
    feed = {"b": X + 1, "a": X}
    assert compare(TWO_BY_TWO, feed, reference=function).ok
    assert not compare(parse_model("d = Sub(b, a) n = Neg(a)", PAIR, ["d", "n"]), feed, reference=function).ok


def test_a_function_of_one_input():
    for function in (np.abs, abs, lambda feed: [np.abs(feed["x"])], lambda given: abs(given["x"])):
        assert compare(ABS, FEED, reference=function).ok
    with pytest.raises(AssertionError, match="differs from the function 'negative'"):
        assert_matches(ABS, FEED, reference=np.negative)


def test_a_function_cannot_change_the_feed():
    feed = {"x": X.copy()}
    assert compare(ABS, feed, reference=lambda x: np.abs(x, out=x)).ok
    np.testing.assert_array_equal(feed["x"], X)


def test_a_function_may_return_a_sequence_that_is_the_one_output():
    x = tolva.ops.Data("x", X.shape, "float32")
    graph = tolva.Graph("twice", [x], [tolva.ops.SequenceConstruct(x, -x)])
    assert compare(graph, FEED, reference=lambda x: [x, -x]).ok
    assert not compare(graph, FEED, reference=lambda x: [x, x]).ok


@pytest.mark.parametrize(
    ("reference", "error", "message"),
    [
        (lambda x: None, tolva.ConfigError, "gave 0 values"),
        (lambda x: (x, x), tolva.ConfigError, "gave 2 values"),
        (lambda x: {}, tolva.ConfigError, "nothing to compare"),
        (lambda x, y: x, tolva.ConfigError, "fits neither"),
        (lambda x: 1 / 0, ZeroDivisionError, "division"),
        (7, tolva.ConfigError, "another model, a function"),
        (lambda array: array + None, TypeError, "'float' and 'NoneType'"),
        ("onnx-runtime", tolva.ConfigError, "did you mean 'onnxruntime'"),
        ("missing.onnx", FileNotFoundError, "missing.onnx"),
    ],
)
def test_a_reference_that_does_not_fit_is_an_error(reference, error, message):
    with pytest.raises(error, match=message):
        compare(ABS, FEED, reference=reference)
