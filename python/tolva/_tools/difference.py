"""How far one value is from another."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# What a whole network's rounding may add up to in each type, as a share of the magnitudes that it works on.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-1, "int4": 1e-1}
_SMALL_FLOAT_TOLERANCE = 0.25
# The worst of a million elements is off by several times as much as the average one.
SLACK_PER_RTOL = 4
# Of a whole tensor or a slice, the error in the L2 norm.
_OVERALL_PER_RTOL = 2
_MOST_OVERALL = 0.15
# Of what a tensor's rows hold besides their offsets, the error in the L2 norm.
_MOST_ABOUT_OFFSETS = 0.2
_RTOL_PER_ROUNDING = 5
_LEAST = {"float16": 2.0**-24, "float32": 2.0**-126, "bfloat16": 2.0**-126}
_FEW = 4
_LEAST_SLICE = 8
_SAMPLES = 4096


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
    """`rtol` and `atol` as the user gave them, and the default that the model's precision implies.

    `slack` gives what rounding may have done to each element of the tensor, or None if that is not known;
    see tolva._tools.rounding_bounds.
    """

    rtol: float | None
    atol: float | None
    default: float
    least: float = 0  # Numbers below this may become zero.
    slack: Callable[[], Any] = lambda: None

    @classmethod
    def of(cls, rtol: float | None, atol: float | None, types: Collection[str]) -> "Tolerance":
        """For a model that computes in or stores these types."""
        default = max(TOLERANCES.get(name, 0.0) for name in types)
        return cls(rtol, atol, default, max(_LEAST.get(name, 0.0) for name in types))

    def relative(self, dtype: np.dtype[Any]) -> float:
        if self.rtol is not None:
            return self.rtol
        own = TOLERANCES.get(dtype.name, _SMALL_FLOAT_TOLERANCE if dtype.itemsize == 1 else 0.0)
        return max(self.default, own) if is_inexact(dtype) else 0.0

    def overall(self, dtype: np.dtype[Any]) -> float:
        """The relative error that a whole tensor may have."""
        rtol = self.relative(dtype)
        return (
            _OVERALL_PER_RTOL * rtol
            if self.rtol is not None
            else min(_OVERALL_PER_RTOL * rtol, _MOST_OVERALL)
        )


def magnitudes(values: NDArray[Any]) -> NDArray[Any]:
    """With zeros for NaNs and infinities."""
    return np.where(np.isfinite(values), np.abs(values), 0)


def is_few(sizes: NDArray[Any]) -> bool:
    """So few numbers may all be near zero by chance."""
    return bool(np.count_nonzero(sizes) <= _FEW)


def _ranked(sizes: NDArray[Any]) -> NDArray[Any]:
    """Some of those that are not zero, sorted. Taken at a stride, they might all be of one column."""
    some = sizes[sizes > 0]
    if some.size > _SAMPLES:
        some = some[np.random.default_rng(0).integers(some.size, size=_SAMPLES)]
    return np.sort(some) if some.size else np.zeros(1)


def ordinary_size(sizes: NDArray[Any]) -> float:
    """One that only outliers pass."""
    ranked = _ranked(sizes)
    return float(ranked[ranked.size * 9 // 10])


def _slices(array: NDArray[Any]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each axis whose slices have enough elements to judge, and the other axes."""
    for axis, size in enumerate(array.shape):
        if size > 1 and array.size >= size * _LEAST_SLICE:
            yield axis, tuple(other for other in range(array.ndim) if other != axis)


def _spread(sizes: NDArray[Any]) -> Any:
    """For each element, the width of the distribution that it may be a small member of.

    Where numbers are small by cancellation, a tenth of them are below a tenth of that width. If more are,
    they are small by nature, as are those of a slice that is small throughout.
    """
    ranked = _ranked(sizes)
    shares = np.arange(1, ranked.size + 1) / ranked.size
    width = (ranked / shares)[min(2, ranked.size - 1) :].min()
    for _, others in _slices(sizes):
        width = np.minimum(width, sizes.max(axis=others, keepdims=True))
    return width


def likely_magnitudes(sizes: NDArray[Any]) -> Any:
    """What went into each element, as far as the elements themselves tell."""
    width = _spread(sizes)
    if sizes.max(initial=0) > 1:
        return width
    # They may be probabilities, whose errors are those of their logarithms.
    return np.maximum(width, -sizes * np.log(np.where(sizes > 0, sizes, 1)))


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


def _drifting_slice(shares: NDArray[Any], limit: float) -> str:
    """Each element is within its bound, but the errors of a row or a channel may be too large together."""
    squares = shares**2
    for axis, others in _slices(shares):
        means = np.sqrt(squares.mean(axis=others))
        if means.max() > limit:
            return f"the slice {means.argmax()} of axis {axis} is off by {means.max():.3g} of its magnitude"
    return ""


def _judge_floats(
    errors: NDArray[Any], sizes: NDArray[Any], rtol: float, overall: float, slack: Any
) -> tuple[NDArray[np.bool_], str]:
    """The elements that are wrong, and what is wrong with them all taken together."""
    wrong = errors > slack + rtol * sizes
    scales = np.maximum(sizes, slack / (SLACK_PER_RTOL * rtol))
    # What cancels throughout is as good as float32 can make it. In a narrower type, it is lost.
    forgiven = 1 if is_few(sizes) else min(1, TOLERANCES["float32"] / rtol)
    relative = _norm(errors) / _norm(np.maximum(sizes, forgiven * scales))
    if relative > overall:
        return wrong, f"the relative error is {relative:.3g}, but may be {overall:.3g}"
    return wrong, _drifting_slice(np.where(errors > 0, errors / scales, 0), overall)


def _judge_without_atol(
    actual: NDArray[Any], errors: NDArray[Any], sizes: NDArray[Any], tolerance: Tolerance
) -> tuple[NDArray[np.bool_], str]:
    rtol, overall = tolerance.relative(actual.dtype), tolerance.overall(actual.dtype)
    # The reference was rounded too. That explains little, and hardly ever why an element is exactly zero.
    noise = np.minimum(rtol, np.where(actual == 0, TOLERANCES["float32"], TOLERANCES["float16"]))
    floor = np.maximum(noise * _spread(sizes) / 2, SLACK_PER_RTOL * tolerance.least)
    wrong, problem = _judge_floats(errors, sizes, rtol, overall, floor)
    if not (wrong.any() or problem):  # The slack takes long to find, and could only allow more.
        return wrong, problem
    slack = tolerance.slack()
    slack = SLACK_PER_RTOL * rtol * likely_magnitudes(sizes) if slack is None else slack
    return _judge_floats(errors, sizes, rtol, overall, np.maximum(floor, slack))


def _lost_beside_offsets(actual: NDArray[Any], expected: NDArray[Any], rtol: float) -> str:
    """GPT-2's logits lie around -100, so a few per cent of their size is all that tells them apart."""
    if expected.size < _LEAST_SLICE:
        return ""
    axis = -1 if expected.shape[-1] >= _LEAST_SLICE else None

    def variation(values: NDArray[Any]) -> Any:
        return _norm(magnitudes(values - values.mean(axis, keepdims=True)))

    size = _norm(magnitudes(expected))
    rounding = min(rtol, TOLERANCES["bfloat16"]) / _RTOL_PER_ROUNDING * size
    error, signal = variation(actual - expected), variation(expected)
    if min(error, signal) <= rounding or signal > size / 2 or error <= _MOST_ABOUT_OFFSETS * signal:
        return ""
    return f"without the offset, the relative error is {error / signal:.3g}, but may be {_MOST_ABOUT_OFFSETS}"


def _norm(sizes: NDArray[Any]) -> Any:
    largest = sizes.max(initial=0)
    return largest * np.linalg.norm(sizes.ravel() / largest) if 0 < largest < math.inf else largest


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
    sizes = magnitudes(theirs)
    rtol, problem = tolerance.relative(actual.dtype), ""
    bound = (tolerance.atol or 0) + rtol * sizes
    wrong = errors > bound
    if actual.dtype.kind in "iu" and expected.dtype.kind in "iu":  # Doubles cannot tell large ones apart.
        wrong |= (actual != expected) & (bound == 0)
    if tolerance.atol is None and is_inexact(actual.dtype) and rtol > 0 and wrong.any():
        wrong, problem = _judge_without_atol(actual, errors, sizes, tolerance)
    norm, distance = _norm(sizes), _norm(errors)
    if tolerance.rtol is None and tolerance.atol is None and rtol > 0 and distance > 0 and not problem:
        problem = _lost_beside_offsets(ours, theirs, rtol)
    relative = float(distance / norm) if norm > 0 else math.inf if distance > 0 else 0.0
    return (
        float(errors.max(initial=0)),
        relative,
        _worst_place(wrong, errors, actual, expected) if wrong.any() else problem,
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
