"""A weight that a narrow type cannot hold stays wide, whoever asks for the type."""

import numpy as np
import pytest

import tolva
from tests.support import parse_model, random


def with_outlier(weights, outlier):
    changed = weights.copy()
    changed.flat[5] = outlier
    return changed


def layers(outlier):
    """Each model's first result meets the outlier, and would still fit float16."""
    x, image = {"x": random(3, 64) / 100}, {"x": random(1, 32, 14, 14) / 100}
    w, ones = with_outlier(random(64, 80), outlier), np.ones(32, np.float32)
    norm = {"w": random(32, 32, 3, 3), "g": with_outlier(ones, outlier), "ones": ones, "zeros": 0 * ones}
    lookup = {"table": w, "small": np.float32(1e-3)}
    return {
        "product": ("y = MatMul(x, w)", x, {"w": w}),
        "transposed": ("t = Transpose(w)  y = MatMul(x, t)", x, {"w": w.T}),
        "lookup": ("e = Gather(table, ids)  y = Mul(e, small)", {"ids": np.arange(3)}, lookup),
        "convolution": ("y = Conv(x, w)", image, {"w": with_outlier(random(32, 32, 3, 3), outlier)}),
        "folded norm": (
            "c = Conv(x, w)  y = BatchNormalization(c, g, zeros, zeros, ones)",
            {"x": image["x"] / 10},
            norm,
        ),
    }


def assert_each_near(actual, expected, tolerance):
    """Channel by channel, so that the outlier's results hide no others."""
    axes = tuple(axis for axis in range(expected.ndim) if axis != 1)
    assert (np.abs(actual - expected).max(axes) <= tolerance * np.abs(expected).max(axes)).all()


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"weights": "float16"},
        {"weights": "int8"},
        {"weights": "int4"},
        {"precision": "int8"},
        {"precision": "float16"},
        {"precision": {f"type:{op}": "float16" for op in ("MatMul", "Conv", "Gather", "BatchNormalization")}},
    ],
    ids=["float16", "int8", "int4", "integer products", "blanket", "named"],
)
@pytest.mark.parametrize("name", layers(0))
def test_a_weight_past_65504_gives_finite_and_right_results(name, options, optimize, tmp_path):
    text, feed, constants = layers(1e5)[name]
    source = parse_model(text, feed, constants=constants)
    expected = tolva.Model(source, optimize=False)(**feed)
    assert_each_near(tolva.Model(source, optimize=optimize, **options)(**feed), expected, 2e-2)
    path = tolva.convert(source, tmp_path / "a.tolva", **options)
    assert_each_near(tolva.Model(path, optimize=optimize)(**feed), expected, 2e-2)


@pytest.mark.parametrize("options", [{"weights": "float16"}, {"precision": {"type:Conv": "float16"}}])
@pytest.mark.parametrize("size", [4, 28])
def test_winograd_makes_no_weight_infinite(options, size):
    feed = {"x": random(1, 64, size, size) / 1000}
    weights = random(64, 64, 3, 3) * 1000
    weights[3, 5] = 60000.5
    source = parse_model("y = Conv<pads=[1, 1, 1, 1]>(x, w)", feed, constants={"w": weights})
    assert_each_near(
        tolva.Model(source, **options)(**feed), tolva.Model(source, winograd=False)(**feed), 5e-3
    )


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("outlier", [np.nan, np.inf, -3e38, 1e20, 5000])
def test_an_outlier_leaves_its_neighbours_alone(outlier, weights):
    table = with_outlier(random(64, 80), outlier)
    feed = {"ids": np.arange(64)}
    source = parse_model("y = Gather(table, ids)", feed, constants={"table": table})
    np.testing.assert_array_equal(tolva.Model(source, weights=weights)(**feed), table)


@pytest.mark.parametrize(
    ("weights", "scale", "error"),
    [
        ("float16", 1e-9, 0),
        ("bfloat16", 1e-9, 3e-3),
        ("int4", 1e-25, 0.1),
        ("int4", 1e25, 0.1),
        ("int8", 1e35, 0),
    ],
)
def test_weights_of_any_scale_keep_their_accuracy(weights, scale, error):
    w, feed = random(64, 80) * np.float32(scale), {"x": np.eye(64, dtype=np.float32)}
    stored = tolva.Model(parse_model("y = MatMul(x, w)", feed, constants={"w": w}), weights=weights)(**feed)
    assert np.linalg.norm(stored.astype(float) - w) <= error * np.linalg.norm(w.astype(float))


def test_the_largest_float_is_not_rounded_to_an_infinite_bfloat16():
    table, feed = with_outlier(random(64, 80), np.finfo(np.float32).min), {"ids": np.arange(2)}
    source = parse_model("y = Gather(table, ids)", feed, constants={"table": table})
    for options in ({"weights": "bfloat16"}, {"precision": {"type:Gather": "bfloat16"}}):
        np.testing.assert_array_equal(tolva.Model(source, **options)(**feed), table[:2])
