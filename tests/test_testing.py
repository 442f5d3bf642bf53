"""tolva.testing."""

import numpy as np
import pytest

import tolva
from tests.support import parse_model, random
from tolva.testing import assert_matches, compare

X = random(4, 80)
W = random(80, 80)
FEED = {"x": X}
TEXT = "[fc] p = MatMul(x, w) [bend] s = Softsign(p) [fc2] q = MatMul(s, w) [relu] y = Relu(q)"
MODEL = parse_model(TEXT, FEED, constants={"w": W})


@pytest.mark.parametrize("reference", ["unoptimized", "onnxruntime", "onnx"])
def test_every_tensor_is_compared_with_each_reference(reference):
    report = compare(MODEL, FEED, reference=reference)
    assert (report.ok, report.first_divergence, report.first_nonfinite) == (True, None, None)
    assert list(report.errors) == ["p", "s", "q", "y"]
    assert max(report.errors.values()) < 1e-5


def test_any_source_and_no_feed_will_do(tmp_path):
    converted = tolva.convert(MODEL, tmp_path / "m.tolva").path
    for source in (converted, tolva.load(MODEL), MODEL.SerializeToString()):
        assert_matches(source, reference="onnxruntime", shapes={"x": (7, 80)})


@pytest.mark.parametrize(
    "options", [{"precision": "float16"}, {"precision": "bfloat16"}, {"weights": "int8"}]
)
def test_the_tolerance_follows_the_precision_unless_it_is_given(options):
    assert_matches(MODEL, FEED, **options)
    assert compare(MODEL, FEED, rtol=1e-5, **options).first_divergence == "fc"


def test_the_tolerance_follows_the_tensors_scale():
    y = tolva.Model(MODEL)(X)
    tiny = parse_model(f"{TEXT} z = Mul(y, k)", FEED, ["z"], {"w": W, "k": np.float32(1e-12)})
    assert compare(tiny, FEED, reference={"z": y * 1e-12}).ok
    assert not compare(tiny, FEED, reference={"z": y * 1.01e-12}).ok


def test_a_wrong_kernel_is_named_and_not_the_nodes_after_it():
    tolva.kernel("Softsign", dtype="float32")(lambda x: np.tanh(x))
    try:
        with pytest.raises(AssertionError, match="first node that differs is 'bend'") as caught:
            assert_matches(MODEL, FEED, reference="onnxruntime")
    finally:
        tolva.unregister("Softsign")
    assert [each.ok for each in caught.value.report.tensors.values()] == [True, False, False, False]


def test_an_overflow_is_traced_to_its_node():
    source = parse_model(TEXT, FEED, constants={"w": 100 * W})
    report = compare(source, {"x": 1000 * X}, precision={"fc": "float16"})
    assert (report.ok, report.first_nonfinite, report.first_divergence) == (False, "fc", "fc")


def test_a_converted_files_own_precision_is_not_its_reference(tmp_path):
    converted = tolva.convert(MODEL, tmp_path / "m.tolva", precision="bfloat16")
    assert compare(converted, FEED, rtol=1e-5).first_divergence == "fc"


def test_a_nan_that_both_sides_give_matches_but_is_reported():
    report = compare(parse_model("n = Neg(x) [log] l = Log(n) y = Exp(l)", FEED), FEED)
    assert (report.ok, report.first_nonfinite) == (True, "log")


@pytest.mark.parametrize(
    ("expected", "problem"),
    [
        (np.int64([4, 81]), "80 should be 81"),
        (np.int64([[4, 80]]), "shape"),
        (np.float32([4, np.nan]), "nan"),
        (None, "kind"),
    ],
)
def test_integers_shapes_and_nans_must_agree_exactly(expected, problem):
    report = compare(parse_model("y = Shape(x)", FEED), FEED, reference={"y": expected})
    assert not report.ok
    assert problem in report.tensors["y"].problem


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reference": "onnxrutime"}, tolva.ConfigError, "did you mean 'onnxruntime'"),
        ({"reference": {}}, tolva.ConfigError, "nothing to compare"),
        ({"reference": {"why": X}}, tolva.InputError, "no tensor 'why'"),
        ({"atol": float("nan")}, tolva.ConfigError, "atol"),
    ],
)
def test_a_comparison_that_could_not_fail_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        compare(MODEL, FEED, **options)


def test_another_runs_result_serves_as_the_reference():
    x = tolva.ops.Data("x", [2])
    graph = tolva.Graph("g", [x], [tolva.ops.Neg(x, name="neg")])
    expected = tolva.Model(graph).run({"x": [1, 2]})
    assert tolva.testing.compare(graph, {"x": [1, 2]}, reference=expected).ok
    assert tolva.testing.compare(graph, {"x": [1, 3]}, reference=expected).first_divergence == "neg"
