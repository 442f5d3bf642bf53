"""How far one engine's outputs are from another's."""

import math

import numpy as np


def as_array(value) -> np.ndarray:
    """A classifier's list of maps from class to score becomes a matrix."""
    if isinstance(value, list):
        value = [[row[key] for key in sorted(row)] for row in value]
    return np.asarray(value)


def relative_error(actual, expected) -> float:
    """The relative L2 error. It is infinite if the shapes differ or a value is not finite."""
    actual, expected = as_array(actual).astype(np.float64), as_array(expected).astype(np.float64)
    if actual.shape != expected.shape:
        return math.inf
    error = float(
        np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), np.finfo(np.float32).tiny)
    )
    return error if math.isfinite(error) else math.inf


def worst_error(actual: list, expected: list) -> float:
    return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))
