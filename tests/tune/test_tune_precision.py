"""The search for a plan."""

import math

import numpy as np
import pytest

import tolva
from tests.passes.precision.networks import classifier, distance, named_model, narrowed
from tests.support import random, run_oracle

SAMPLES = [{"x": random(4, 64, seed=seed)} for seed in range(3)]


def perceptron(scales):
    """Layer i has weights of that scale."""
    constants = {f"w{i}": random(64, 64, seed=i) * np.float32(scale / 6) for i, scale in enumerate(scales)}
    steps = []
    for i in range(len(scales)):
        steps += [
            (f"fc{i}", "MatMul", [f"relu{i - 1}" if i else "x", f"w{i}"]),
            (f"relu{i}", "Relu", [f"fc{i}"]),
        ]
    return named_model(steps, SAMPLES[0], constants)


def true_error(source, model, samples):
    return max(distance(model.run(feed)[0], run_oracle(source, feed)[0]) for feed in samples)


def test_an_overflowing_part_stays_wide_and_the_rest_narrows(tmp_path):
    source = perceptron([1, 1, 4e4, 1e-3, 1, 1])
    assert not np.isfinite(tolva.Model(source, precision="float16").run(SAMPLES[0])[0]).all()
    result = tolva.tune_precision(source, SAMPLES)
    assert result.overflows == ("fc2", "relu2", "fc3")
    assert result.sensitivity["fc2"] == math.inf
    assert "overflows in 'fc2', 'relu2', 'fc3'" in str(result)
    result.save(tmp_path / "plan.cfg")
    for model in (
        tolva.Model(source, precision=result.precision),
        tolva.Model(source, config=tmp_path / "plan.cfg"),
    ):
        assert narrowed(model) == {f"{kind}{i}" for kind in ("fc", "relu") for i in (0, 1, 4, 5)}
        assert true_error(source, model, SAMPLES) == pytest.approx(result.error, rel=0.01)
    assert [path.name for path in tmp_path.iterdir()] == ["plan.cfg"]


def test_a_product_narrows_although_what_is_fused_into_it_overflows():
    constants = {"w": random(64, 64), "large": np.float32(1e4), "small": np.float32(1e-4)}
    steps = [
        ("fc", "MatMul", ["x", "w"]),
        ("up", "Mul", ["fc", "large"]),
        ("abs", "Abs", ["up"]),
        ("down", "Mul", ["abs", "small"]),
        ("last", "Neg", ["down"]),
    ]
    source = named_model(steps, SAMPLES[0], constants)
    result = tolva.tune_precision(source, SAMPLES)
    assert narrowed(tolva.Model(source, precision=result.precision)) == {"fc", "last"}


def test_a_looser_limit_narrows_more():
    source = perceptron([1] * 8)
    results = [
        tolva.tune_precision(source, SAMPLES, max_error=limit, dtype="bf16") for limit in (0, 6e-3, 0.1)
    ]
    assert 0 == results[0].narrowed < results[1].narrowed < results[2].narrowed == 1
    for result in results:
        model = tolva.Model(source, precision=result.precision)
        assert true_error(source, model, SAMPLES) <= result.max_error + 1e-6


def test_chained_convolutions_are_measured_one_by_one():
    source, feed = classifier()
    result = tolva.tune_precision(source, [feed["x"], -feed["x"]])
    assert {("conv1", "relu1"), ("head/fc",)} <= {layer.nodes for layer in result.layers}
    assert 0 < result.sensitivity["conv1"] != result.sensitivity["conv2"]


def test_the_plot_has_a_bar_for_each_layer():
    from matplotlib.figure import Figure

    result = tolva.tune_precision(perceptron([1, 4e4, 1e-3]), SAMPLES)
    ax = result.plot(ax=Figure().subplots())
    assert len(ax.patches) == len(result.layers) == 4
    assert [label.get_text() for label in ax.get_yticklabels()] == ["fc1", "fc2", "fc0", "*"]


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        ([], {}, tolva.InputError, "empty"),
        (SAMPLES[0], {}, tolva.InputError, "list of feeds"),
        ([{"y": 1}], {}, tolva.InputError, "'y'"),
        (SAMPLES, {"dtype": "float32"}, tolva.ConfigError, "'float16' or 'bfloat16'"),
        (SAMPLES, {"max_error": math.nan}, tolva.ConfigError, "max_error"),
    ],
)
def test_wrong_arguments_are_explained(samples, options, error, message):
    with pytest.raises(error, match=message):
        tolva.tune_precision(perceptron([1]), samples, **options)


def test_samples_that_give_only_nan_are_refused():
    x = tolva.ops.Data("x", [2])
    with pytest.raises(tolva.InputError, match="sample 1 gives only NaN"):
        tolva.tune_precision(tolva.Graph("g", [x], [tolva.ops.Sqrt(x)]), [{"x": [1, -1]}, {"x": [-1, -1]}])
