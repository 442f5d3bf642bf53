"""Checking that a rewrite happens, or does not, and that the result is right either way."""

import numpy as np

from tests.support import check_model, parse_model


def floats(**numbers):
    return {name: np.float32(number) for name, number in numbers.items()}


def steps_of(text, feed, constants=None, outputs=("y",), *, expected=None, oracle="onnxruntime", **options):
    """Checks the graph's results, and returns the types of the steps that it became."""
    tolerance = options.pop("tolerance", 1e-5)
    model = parse_model(text, feed, outputs, constants, **options)
    built = check_model(model, feed, expected=expected, oracle=oracle, tolerance=tolerance)
    return [step.type for step in built.plan.steps]
