"""Quantised graphs in a few lines. Scales are powers of two, so that fused and unfused sums agree exactly."""

import re

import numpy as np

import tolva
from tests.support import check_model, parse_model, run_oracle

# Each names a scale and a zero point, which is given for uint8.
ROUNDINGS = {
    "fine": (1 / 64, 120),
    "mid": (1 / 16, 131),
    "coarse": (1 / 2, 101),
    "unit": (1 / 256, 0),
    "share": (1 / 32, 3),
}


def random_bytes(*shape, dtype=np.uint8, seed=0, spread=128):
    middle = 128 if dtype == np.uint8 else 0
    return (
        np.random.default_rng([seed, *shape]).integers(middle - spread, middle + spread, shape).astype(dtype)
    )


def quantized_model(text, feed, constants=None, *, dtype=np.uint8, **options):
    """In `text`, `Q[mid](x)` quantises, `DQ[mid](x)` dequantises, and `QDQ[mid](x)` does both."""
    text = re.sub(r"(\w+) = QDQ\[(\w+)\]\((\w+)\)", r"\1_8 = Q[\2](\3)  \1 = DQ[\2](\1_8)", text)
    text = re.sub(r"\bDQ\[(\w+)\]\((\w+)\)", r"DequantizeLinear(\2, \1, \1_zero)", text)
    text = re.sub(r"\bQ\[(\w+)\]\((\w+)\)", r"QuantizeLinear(\2, \1, \1_zero)", text)
    stored = dict(constants or {})
    for name, (scale, zero_point) in ROUNDINGS.items():
        stored[name] = np.float32(scale)
        stored[f"{name}_zero"] = np.array(zero_point + np.iinfo(dtype).min, dtype)
    used = set(re.findall(r"\w+", text))
    return parse_model(text, feed, constants={k: v for k, v in stored.items() if k in used}, **options)


def working_steps(model):
    return [step.type for step in model.plan.steps if step.kernel != "view"]


def exact_steps(text, feed, constants=None, **options):
    """The steps of a graph, whose results are the reference's."""
    model = quantized_model(text, feed, constants, **options)
    return working_steps(check_model(model, feed, oracle="onnx", tolerance=1e-6))


def close_steps(text, feed, constants=None, **options):
    """The same where an exponential or a root may tip a rounding: few results differ, and those by little."""
    model = quantized_model(text, feed, constants, **options)
    built = tolva.Model(model, tolva.Context(threads=3))
    results = built.run(feed)
    for actual, expected in zip(results, run_oracle(model, feed, "onnx"), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert len(np.unique(expected)) > 3
        distance = np.abs(actual.astype(np.float64) - expected) / np.ptp(expected.astype(np.float64))
        assert np.mean(distance > 1e-5) < 0.01
        assert distance.max() < 0.1
    alone = tolva.Model(model, tolva.Context(threads=1)).run(feed)
    assert [array.tobytes() for array in results] == [array.tobytes() for array in alone]
    return working_steps(built)
