"""Ranges with headroom, and weights that are rounded with their inputs in mind."""

import numpy as np
import pytest

import tolva
from tests.passes.precision.networks import distance, named_model
from tests.support import random
from tolva._tune.calibration import calibrate
from tolva._tune.compensation import correlate
from tolva._tune.products import find_products
from tolva._tune.rewriting import round_product
from tolva._tune.stages import stages_of


@pytest.mark.parametrize(
    ("peaks", "high"),
    [
        ([[4, 2, 1], [4, 2, 1], [3, 2, 1]], 4),
        ([[4, 2, 0.5], [4, 2, 0.001]], 4),  # A channel that is quiet at its loudest cannot reach the limit.
        ([[8, 1, 1], [1, 1, 1], [2.5, 1, 1]], 16),
        ([[800, 1, 1], [1, 1, 1]], 1600),
        ([[8, 1, 1]], 15),
    ],
)
def test_headroom_grows_with_how_much_one_sample_stands_out(peaks, high):
    feeds = [{"x": np.float32([row, [0, np.nan, 0]])} for row in peaks]
    model = tolva.Model(named_model([("same", "Identity", ["x"])], feeds[0]))
    with stages_of("", False) as stages:
        span = calibrate(model, {"same:0": -1}, feeds, stages, "headroom")["same:0"]
    assert (span.low, span.high) == (0, pytest.approx(high))


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((8, 40, 3, 3), {"pads": [1] * 4}),
        ((8, 10, 3, 3), {"group": 4, "dilations": [2, 2]}),
        ((8, 40, 1, 1), {}),
        ((8, 40, 5), {"strides": [2]}),
    ],
)
def test_rounding_errors_cancel_on_inputs_that_are_alike(shape, attributes):
    size = (16, 16) if len(shape) == 4 else (256,)
    feeds = [
        {"x": random(2, 1, *size, seed=seed) + random(2, 40, *size, seed=seed + 9) / 20} for seed in range(5)
    ]

    def convolution(weights):
        return named_model([("conv", "Conv", ["x", "w"], attributes)], feeds[0], {"w": weights})

    source = convolution(random(*shape))
    model = tolva.Model(source)
    (product,) = find_products(tolva.load(source), set(), static=True)
    with stages_of("", False) as stages:
        inputs = correlate(model, [product], feeds[1:], stages)["conv"]
    errors = []
    for rounded in (round_product(product), round_product(product, inputs=inputs)):
        weights = rounded.numbers * rounded.scales.reshape(-1, *[1] * (len(shape) - 1))
        errors.append(distance(tolva.Model(convolution(weights))(**feeds[0]), model(**feeds[0])))
    assert errors[1] < 0.6 * errors[0]
