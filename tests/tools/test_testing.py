"""tolva.testing."""

import io
from importlib.resources import files

import numpy as np
import pytest

import tolva
from tests.mutations import check_mutants
from tests.support import parse_model, random
from tolva import ops
from tolva.testing import assert_matches, compare

DATA = files("tolva") / "data"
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
    "options",
    [{"precision": "float16"}, {"precision": "bfloat16"}, {"precision": "int8"}, {"weights": "int8"}],
)
def test_the_tolerance_follows_the_precision_unless_it_is_given(options):
    assert_matches(MODEL, FEED, **options)
    assert compare(MODEL, FEED, rtol=1e-5, **options).first_divergence == "fc"


@pytest.mark.parametrize("reference", ["unoptimized", "onnxruntime"])
def test_a_model_with_narrow_weights_is_compared_with_the_original_ones(reference, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(MODEL.SerializeToString())
    models = [tolva.Model(source, weights="int8") for source in (MODEL, path)]
    for model in models:
        assert compare(model, FEED, reference=reference, rtol=1e-5).first_divergence == "fc"
    path.unlink()
    with pytest.raises(tolva.ConfigError, match="only its rounded weights"):
        compare(models[1], FEED, reference=reference)


def test_an_int8_model_is_compared_with_the_original_weights(tmp_path):
    feed, config = {"x": np.eye(4, 80, dtype=np.float32)}, tmp_path / "plan.ini"  # Rounding keeps this input.
    config.write_text("[execution_plan]\nfc = I8")
    for options in ({"precision": "int8"}, {"precision": {"fc": np.int8}}, {"config": config}):
        assert compare(tolva.Model(MODEL, **options), feed).errors["p"] > 1e-3


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_16_bit_model_is_compared_with_the_original_weights(precision):
    weights = {"w": np.random.default_rng(0).standard_normal((512, 512), np.float32)}
    feed = {"x": np.eye(4, 512, dtype=np.float32)}
    source = parse_model("y = MatMul(x, w)", feed, ["y"], weights)
    error = compare(tolva.Model(source, precision=precision), feed).errors["y"]
    assert error == compare(source, feed, precision=precision).errors["y"] > 1e-4


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_precision_that_the_source_asks_for_is_compared_with_its_original_weights(
    precision, in_file, tmp_path
):
    feed = {"x": np.eye(4, 512, dtype=np.float32)}
    source = parse_model("y = MatMul(x, w)", feed, ["y"], {"w": random(512, 512)})
    expected = compare(source, feed, precision=precision).errors["y"]
    source.graph.node[0].metadata_props.add(key="tolva.precision", value=precision)
    if in_file:
        (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
        source = tmp_path / "model.onnx"
    assert compare(tolva.Model(source), feed).errors["y"] == expected > 1e-4


@pytest.mark.parametrize(
    "options",
    [*({"precision": name} for name in ("float16", "bfloat16", "int8")), {"weights": "int4"}],
    ids=str,
)
def test_a_model_of_a_converted_file_needs_no_file_to_be_compared(options, tmp_path):
    feed, path = {"x": random(4, 512)}, tmp_path / "model.tolva"
    tolva.convert(parse_model("y = MatMul(x, w)", feed, ["y"], {"w": random(512, 512)}), path, **options)
    model = tolva.Model(path)
    path.unlink()
    assert compare(model, feed).ok


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"weights": "int8"}])
def test_a_large_stream_is_compared_with_its_original_weights(options):
    feed = {"x": np.eye(4, 2200, dtype=np.float32)}
    contents = parse_model("y = MatMul(x, w)", feed, constants={"w": random(2200, 2200)}).SerializeToString()
    assert compare(io.BytesIO(contents), feed, **options).errors["y"] > 1e-4


def test_a_model_that_rounded_nothing_needs_no_file_to_be_compared(tmp_path):
    path, config = tmp_path / "model.onnx", tmp_path / "plan.ini"
    path.write_bytes(MODEL.SerializeToString())
    config.write_text("[execution_plan]\n# not int8\nfc = float32")
    model = tolva.Model(path, config=config)
    path.unlink()
    assert compare(model, FEED).ok


def test_the_tolerance_follows_the_tensors_scale():
    y = tolva.Model(MODEL)(X)
    tiny = parse_model(f"{TEXT} z = Mul(y, k)", FEED, ["z"], {"w": W, "k": np.float32(1e-12)})
    assert compare(tiny, FEED, reference={"z": y * 1e-12}).ok
    assert not compare(tiny, FEED, reference={"z": y * 1.01e-12}).ok


NARROW = [
    {},
    *({"precision": name} for name in ("float16", "bfloat16", "int8")),
    {"weights": "int8"},
    {"weights": "int4"},
]
every_precision = pytest.mark.parametrize("options", NARROW, ids=str)
LAYOUTS = {
    "rows": lambda rows: rows,
    "channels": lambda rows: rows.T[None].copy(),
    "flat": lambda rows: rows.ravel(),
    "one row": lambda rows: rows[:1],
}


def scaled(values, factors):
    x = ops.Data("x", values.shape)
    return tolva.Graph("scaled", [x], {"y": x * factors.astype(np.float32)})


@every_precision
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sparse", [False, True])
def test_zeroed_scores_fail_beside_large_boxes(options, layout, sparse):
    generator = np.random.default_rng(0)
    rows = np.hstack([generator.uniform(0, 640, (100, 4)), generator.uniform(0.5, 1, (100, 2))])
    rows[1:, 4:] *= 1e-3 if sparse else 1
    keep = LAYOUTS[layout](np.broadcast_to([1, 1, 1, 1, 0, 0], rows.shape))
    rows = LAYOUTS[layout](rows.astype(np.float32))
    assert not compare(scaled(rows, keep), [rows], reference={"y": rows}, **options).ok
    assert_matches(scaled(rows, np.full(rows.shape, 1.1)), [rows], reference={"y": rows * 1.1}, **options)


def detector(score_weights):
    x = ops.Data("x", X.shape)
    boxes = ops.Sigmoid(x @ (W[:, :64] / 9)) * 640
    return tolva.Graph("detector", [x], {"y": ops.Concat(boxes, ops.Sigmoid(x @ score_weights), axis=1)})


@pytest.mark.parametrize("options", NARROW[:-1], ids=str)
def test_a_detectors_swapped_scores_fail(options):
    weights = W[:, -2:] / 4
    expected = tolva.Model(detector(weights)).run(FEED)
    assert_matches(detector(weights), FEED, reference=expected, **options)
    assert not compare(detector(weights[:, ::-1]), FEED, reference=expected, **options).ok


@every_precision
@pytest.mark.parametrize("huge", [1, 200, 310])
def test_small_outputs_count_beside_a_mask_or_an_outlier(options, huge):
    def masked(weights):
        x, mask = ops.Data("x", X.shape), ops.Data("mask", X.shape)
        return tolva.Graph("masked", [x, mask], {"y": x @ weights + (1 - mask) * -1e4})

    feed = [X, (np.random.default_rng(0).permutation(X.size) >= huge).reshape(X.shape).astype(np.float32)]
    expected = tolva.Model(masked(W / 9)).run(feed)
    assert not compare(masked(0 * W), feed, reference=expected, **options).ok
    if options != {"weights": "int4"}:
        assert_matches(masked(W / 9), feed, reference=expected, **options)


@pytest.mark.parametrize("size", [1, 10, 1000])
@pytest.mark.parametrize("factor", [0.76, 1.24])
def test_a_quarter_of_error_fails_even_in_int4(size, factor):
    values = random(size)
    assert not compare(
        scaled(values, np.full(size, factor)), [values], reference={"y": values}, weights="int4"
    ).ok


@pytest.mark.parametrize("options", NARROW[:-1], ids=str)
@pytest.mark.parametrize(
    "text", ["y = MatMul(x, w)", "p = MatMul(x, w) y = Relu(p)", "p = MatMul(x, w) y = Tanh(p)"]
)
def test_sums_that_cancel_raise_no_alarm(options, text):
    """Half of the columns are at right angles to every row of the input."""
    weights = random(80, 80) / 9
    weights[:, ::2] -= np.linalg.pinv(X) @ X @ weights[:, ::2]
    assert_matches(
        parse_model(text, FEED, constants={"w": weights}), FEED, reference="onnxruntime", **options
    )
    alone = parse_model(text, {"x": X[:1]}, constants={"w": weights[:, :1]})
    assert_matches(alone, {"x": X[:1]}, reference="onnxruntime", **options)


@pytest.mark.parametrize("op", ["Sigmoid", "Softmax", "Gelu", "Softplus", "Elu", "Exp", "LogSoftmax"])
@pytest.mark.parametrize("shift", [0, -14])
def test_another_engines_tails_raise_no_alarm(op, shift):
    feed = {"x": X * (1 if shift else 20) + np.float32(shift)}
    assert_matches(parse_model(f"y = {op}(x)", feed), feed, reference="onnxruntime")


@pytest.mark.parametrize("options", NARROW[1:-1], ids=str)
@pytest.mark.parametrize("columns", [1, 200])
def test_an_offset_does_not_hide_that_the_logits_are_wrong(options, columns):
    feed, w = {"x": random(40, 64)}, random(64, columns) / 4

    def logits(w):
        return parse_model("p = MatMul(x, w)  y = Add(p, c)", feed, constants={"w": w, "c": np.float32(-100)})

    expected = tolva.Model(logits(w)).run(feed)
    assert compare(logits(w), feed, reference=expected, **options).ok
    assert not compare(logits(np.roll(w, 1, 0)), feed, reference=expected, **options).ok


def test_empty_frequencies_raise_no_alarm():
    feed = {"x": np.arange(100, dtype=np.float32).reshape(10, 10, 1)}
    assert_matches(parse_model("y = DFT(x)", feed), feed, reference="onnxruntime")


def test_the_precision_inside_a_branch_counts():
    x, condition = ops.Data("x", X.shape), ops.Data("condition", [], "bool")
    branches = {f"{name}_branch": tolva.Graph(name, [], [ops.Tanh(x @ (W / 9))]) for name in ("then", "else")}
    graph = tolva.Graph("branching", [x, condition], [ops.If(condition, **branches)])
    assert max(assert_matches(graph, precision="bfloat16").errors.values()) > 1e-3


def test_every_mutation_of_the_digits_model_that_matters_is_caught():
    feed = {"image": np.load(DATA / "digits.npz")["images"][:24]}
    verdicts = check_mutants(DATA / "digits.onnx", feed)
    assert sum(verdict.is_broken for verdict in verdicts) >= 3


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
