"""Small networks to tune, each with a function that makes its feeds."""

import numpy as np

import tolva
from tests.passes.precision.networks import distance, named_model
from tests.support import random


def rows(count, first=0):
    return [{"x": random(32, 128, seed=100 + seed)} for seed in range(first, first + count)]


def images(count, first=0):
    return [{"x": random(1, 16, 12, 12, seed=100 + seed)} for seed in range(first, first + count)]


def perceptron(depth=4, offsets=(), **options):
    """The layers in `offsets` read large values that their weights cancel, and so bear little rounding."""
    constants, steps, last = {}, [], "x"
    for i in range(depth):
        weights = random(128, 128, seed=i) / np.float32(128**0.5)
        if i in offsets:
            constants[f"large{i}"] = np.float32(300)
            steps.append((f"offset{i}", "Add", [last, f"large{i}"]))
            weights, last = weights - weights.mean(0), f"offset{i}"
        constants[f"w{i}"] = weights
        steps += [(f"fc{i}", "MatMul", [last, f"w{i}"]), (f"act{i}", "Tanh", [f"fc{i}"])]
        last = f"act{i}"
    return named_model(steps, rows(1)[0], constants, shapes={"x": ["batch", 128]}, **options)


def normed_perceptron(outputs=None):
    """Four of the norm's channels are far larger than the rest, as in a trained transformer."""
    loudness = np.where(np.arange(128) % 32, 1, 60).astype(np.float32)
    constants = {"scale": loudness, "shift": loudness * random(128), "b": random(128, seed=2)}
    constants["w"] = random(128, 128, seed=1) / loudness[:, None]
    steps = [
        ("norm", "LayerNormalization", ["x", "scale", "shift"]),
        ("fc", "MatMul", ["norm", "w"]),
        ("bias", "Add", ["fc", "b"]),
    ]
    if "thin" in (outputs or ()):  # Its sums are too short for integers.
        constants |= {"eights": np.int64([-1, 8]), "v": random(8, 512)}
        steps += [("cut", "Reshape", ["x", "eights"]), ("thin", "MatMul", ["cut", "v"])]
    return named_model(steps, rows(1)[0], constants, outputs)


def residual_network(loudness=1):
    """One channel after the first convolution is that much larger than the rest."""
    pads = {"pads": [1] * 4}
    constants = {f"w{i}": random(32, 32 if i else 16, 3, 3, seed=i) / 17 for i in range(3)}
    constants |= {f"b{i}": random(32, seed=i) / 4 for i in range(3)} | {"w3": random(32, 32, 1, 1) / 6}
    for name in ("w0", "b0"):
        constants[name][0] *= loudness
    for name in ("w1", "w3"):
        constants[name][:, 0] /= loudness
    steps = [
        ("conv0", "Conv", ["x", "w0", "b0"], pads),
        ("relu0", "Relu", ["conv0"]),
        ("conv1", "Conv", ["relu0", "w1", "b1"], pads),
        ("relu1", "Relu", ["conv1"]),
        ("shortcut", "Conv", ["relu0", "w3"]),
        ("conv2", "Conv", ["relu1", "w2", "b2"], pads),
        ("sum", "Add", ["conv2", "shortcut"]),
        ("relu2", "Relu", ["sum"]),
    ]
    return named_model(steps, images(1)[0], constants)


def worst_error(source, model, feeds):
    exact = source if isinstance(source, tolva.Model) else tolva.Model(source)
    return max(
        distance(actual, expected)
        for feed in feeds
        for actual, expected in zip(model.run(feed), exact.run(feed), strict=True)
    )


def forms_of(tuned):
    return {layer.name: layer.form for layer in tuned.layers}
