"""How far one value is from another."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# What a whole network's rounding may add up to in each type, as a share of a tensor's largest magnitude.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-1, "int4": 3e-1}
_SMALL_FLOAT_TOLERANCE = 0.25


@dataclass(frozen=True, slots=True)
class Difference:
    """One tensor against its reference. `node` makes it, and `problem` says what is wrong, or is empty.

    `max_error` is the largest absolute difference, and `relative_error` the L2 norm of the difference over
    that of the reference. Both are infinite if the shapes differ, or the places of NaNs and infinities do.
    """

    name: str
    node: str | None
    is_output: bool
    max_error: float
    relative_error: float
    problem: str

    @property
    def ok(self) -> bool:
        return not self.problem


@dataclass(frozen=True)
class Tolerance:
    """`rtol` and `atol` as the user gave them, and the default that the model's precision implies."""

    rtol: float | None
    atol: float | None
    default: float

    def bound(self, expected: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        inexact = is_inexact(dtype)
        own = TOLERANCES.get(dtype.name, _SMALL_FLOAT_TOLERANCE if dtype.itemsize == 1 else 0.0)
        rtol = self.rtol if self.rtol is not None else max(self.default, own) if inexact else 0.0
        magnitudes = np.abs(expected)
        atol = self.atol if self.atol is not None else rtol * magnitudes.max(initial=0) if inexact else 0.0
        bound: NDArray[Any] = atol + rtol * magnitudes
        return bound


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c" or "float" in dtype.name


def has_nonfinite(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(has_nonfinite, value))
    return isinstance(value, np.ndarray) and is_inexact(value.dtype) and not np.isfinite(value).all()


def _worst_place(wrong: NDArray[np.bool_], errors: Any, actual: NDArray[Any], expected: NDArray[Any]) -> str:
    worst = np.argmax(np.where(wrong, errors, -1))
    place = tuple(int(index) for index in np.unravel_index(worst, wrong.shape))
    return (
        f"{wrong.sum()} of {wrong.size} differ; at {place}, {actual[place]!s} should be {expected[place]!s}"
    )


def _measure_arrays(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance
) -> tuple[float, float, str]:
    if actual.shape != expected.shape:
        return math.inf, math.inf, f"shape {actual.shape} should be {expected.shape}"
    if actual.dtype.kind in "OUS" or expected.dtype.kind in "OUS":
        wrong = np.asarray(actual.astype(object) != expected.astype(object))
        return (
            (math.inf, math.inf, _worst_place(wrong, 0, actual, expected)) if wrong.any() else (0.0, 0.0, "")
        )
    wide = np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
    ours, theirs = actual.astype(wide), expected.astype(wide)
    alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    errors = np.where(alike, 0, np.nan_to_num(np.abs(ours - theirs), nan=math.inf, posinf=math.inf))
    finite = np.where(np.isfinite(theirs), theirs, 0)
    bound = tolerance.bound(finite, actual.dtype)
    wrong = errors > bound
    if actual.dtype.kind in "iu" and expected.dtype.kind in "iu":  # Doubles cannot tell large ones apart.
        wrong |= (actual != expected) & (bound == 0)
    norm, distance = np.linalg.norm(finite.ravel()), np.linalg.norm(errors.ravel())
    relative = float(distance / norm) if norm > 0 else math.inf if distance > 0 else 0.0
    return (
        float(errors.max(initial=0)),
        relative,
        _worst_place(wrong, errors, actual, expected) if wrong.any() else "",
    )


def measure(actual: Any, expected: Any, tolerance: Tolerance) -> tuple[float, float, str]:
    """The largest error, the relative error and the problem, for tensors, sequences, maps and optionals."""
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        actual, expected = np.array(list(actual.values())), np.array([expected[key] for key in actual])
    if isinstance(actual, np.ndarray) and not isinstance(expected, dict | None):
        with np.errstate(all="ignore"):
            return _measure_arrays(actual, np.asarray(expected), tolerance)
    if isinstance(actual, list) and isinstance(expected, list | tuple) and len(actual) == len(expected):
        items = [(0.0, 0.0, ""), *(measure(*pair, tolerance) for pair in zip(actual, expected, strict=True))]
        largest, relative, problems = zip(*items, strict=True)
        return max(largest), max(relative), next(filter(None, problems), "")
    if actual is None and expected is None:
        return 0.0, 0.0, ""
    return math.inf, math.inf, "it differs in kind, length or keys"
