"""Smoothing changes weights, and never what the graph computes."""

import numpy as np
import pytest

import tolva
from tests.passes.precision.networks import distance, named_model
from tests.support import random
from tests.tune.networks import images, normed_perceptron, residual_network, rows, worst_error
from tolva._tune.calibration import observe
from tolva._tune.smoothing import Smoother
from tolva._tune.stages import stages_of

UNEVEN = np.exp(2 * random(32, seed=9))
CONSTANTS = {
    "first": random(32, 16, 3, 3) * UNEVEN[:, None, None, None],
    "dense": random(32, 32, 1, 1, seed=1) / UNEVEN[:, None, None],
    "grouped": random(32, 8, 1, 1, seed=2),
    "depthwise": random(32, 1, 3, 3, seed=3),
    "each": random(32, 1, 1, seed=4),
    "columns": random(10, seed=5),
    "up": random(128, 32, seed=6) * UNEVEN,
    "gate": random(128, 32, seed=7),
    "down": random(32, 20, seed=8),
    "down_t": random(20, 32, seed=8),
    "bias": random(20, seed=9),
    "scale": np.tile(UNEVEN, 4),
    "square": random(128, 128, seed=10) / np.tile(UNEVEN, 4)[:, None],
    "shift": random(128, seed=11),
}
CONV, READER = ("a", "Conv", ["x", "first"]), ("reader", "Conv", ["b", "dense"])
UP, DOWN = ("a", "MatMul", ["x", "up"]), ("reader", "MatMul", ["b", "down"])
NORM = ("a", "LayerNormalization", ["x", "scale", "shift"])
RESIDUAL = [
    NORM,
    ("reader", "MatMul", ["a", "square"]),
    ("b", "Add", ["reader", "shift"]),
    ("c", "Add", ["b", "a"]),
]


def smooth(source, feeds, in_steps=False):
    graph = tolva.load(source)
    smoother = Smoother(graph)
    with stages_of("", False) as stages:
        seen = observe(tolva.Model(source), smoother.channel_axes(), feeds, stages)
    if in_steps:
        smoother.add_steps(smoother.plan_steps(seen))
    else:
        smoother.fold(seen)
    assert worst_error(source, tolva.Model(graph), feeds[:1]) < 1e-5
    return graph, smoother.smoothed


def model_of(steps, **options):
    feeds = images(6) if steps[0] is CONV else rows(6)
    used = {name: value for name, value in CONSTANTS.items() if any(name in step[2] for step in steps)}
    return named_model(steps, feeds[0], used, **options), feeds


@pytest.mark.parametrize(
    "steps",
    [
        [CONV, ("b", "Relu", ["a"]), READER],
        [CONV, ("b", "MaxPool", ["a"], {"kernel_shape": [2, 2]}), READER],
        [CONV, ("b", "Add", ["a", "each"]), READER],
        [CONV, ("c", "Sigmoid", ["a"]), ("b", "Mul", ["each", "c"]), READER],
        [CONV, ("reader", "Conv", ["a", "grouped"], {"group": 4})],
        [CONV, ("reader", "Conv", ["a", "depthwise"], {"group": 32})],
        [CONV, ("c", "Conv", ["a", "grouped"], {"group": 4}), ("b", "Add", ["a", "c"]), READER],
        [UP, ("b", "LeakyRelu", ["a"]), DOWN],
        [UP, ("g", "MatMul", ["x", "gate"]), ("s", "Sigmoid", ["g"]), ("b", "Mul", ["s", "a"]), DOWN],
        [UP, ("reader", "Gemm", ["a", "down_t", "bias"], {"transB": 1})],
        [NORM, ("reader", "MatMul", ["a", "square"])],
        [NORM, ("reader", "Gemm", ["a", "square", "shift"], {"alpha": 2.0})],
    ],
)
def test_factors_go_into_the_weights_on_both_sides(steps):
    source, feeds = model_of(steps)
    graph, smoothed = smooth(source, feeds)
    assert "reader" in smoothed and len(graph.nodes) == len(steps)


@pytest.mark.parametrize(
    ("steps", "outputs"),
    [
        ([CONV, ("b", "Tanh", ["a"]), READER], None),
        ([CONV, ("b", "Relu", ["a"]), READER], ["reader", "b"]),
        ([CONV, ("b", "Add", ["a", "columns"]), READER], None),
        (
            [CONV, ("b", "Relu", ["a"]), READER, ("c", "Exp", ["reader"]), ("d", "Neg", ["a"])],
            ["reader", "d"],
        ),
        ([UP, ("b", "Mul", ["a", "a"]), DOWN], None),
        (RESIDUAL, None),
    ],
)
def test_channels_that_something_else_depends_on_are_left(steps, outputs):
    assert smooth(*model_of(steps, outputs=outputs))[1] == set()


def test_a_norm_that_feeds_a_residual_is_smoothed_by_a_step_of_its_own():
    source, feeds = model_of(RESIDUAL)
    graph, smoothed = smooth(source, feeds, in_steps=True)
    before, after = (
        worst_error(source, tolva.Model(own, precision="int8"), feeds) for own in (source, graph)
    )
    assert smoothed == {"reader"} and after < before / 2


def test_int8_is_more_exact_afterwards():
    source = normed_perceptron()
    graph, _ = smooth(source, rows(4))
    before, after = (
        worst_error(source, tolva.Model(own, precision="int8"), rows(4, 4)) for own in (source, graph)
    )
    assert after < before / 4


def test_no_channel_of_an_image_is_raised_to_where_new_input_would_be_cut_off():
    source = residual_network(loudness=30)
    model = tolva.Model(smooth(source, images(5))[0])

    def peaks(model, feeds):
        return np.max([model.run(feed, ["relu0:0"])[0].max((0, 2, 3)) for feed in feeds], axis=0)

    before, after, unseen = (
        peaks(tolva.Model(source), images(5)),
        peaks(model, images(5)),
        peaks(model, images(20, 5)),
    )
    assert np.median(after) > 5 * np.median(before)
    assert unseen[1:].max() < after[0]


def test_a_bias_and_a_scale_after_a_convolution_go_into_it():
    steps = [CONV, ("b", "Mul", ["a", "each"]), ("c", "Add", ["each", "b"]), ("d", "Add", ["c", "columns"])]
    source, feeds = model_of([*steps, ("e", "Relu", ["d"])])
    graph = tolva.load(source)
    Smoother(graph).absorb_constants()
    assert [node.name for node in graph.nodes] == ["a", "d", "e"]
    assert distance(tolva.Model(graph)(**feeds[0]), tolva.Model(source)(**feeds[0])) < 1e-6
