"""Measuring a model's error against the source, and deciding whether it will stay within a budget."""

import copy
import math
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tolva._base.errors import ConfigError, InputError, RunError, ShapeError
from tolva._runtime.feed import by_name
from tolva._runtime.model import Model
from tolva._runtime.result import Result
from tolva._tools.difference import Tolerance, is_inexact, measure

Metric = Callable[[Result, Result], float]

_HELD_BACK_SHARE = 3 / 8
_MOST_CALIBRATION_SAMPLES = 64
# Errors are taken to be log-normal. The budget must hold this many deviations above their middle.
_DEVIATIONS = 3.0
# However alike the samples are, one of them gets this much margin, and more of them less.
_LEAST_MARGIN = 0.3
# Samples with next to no error widen the spread too. So the worst error may grow by at most this
# factor, or by one deviation if that is more, as it is behind a softmax that the samples saturate.
_USUAL_EXCESS = 3.0
_MOST_SPREAD = 10.0
_SAME_RESULT = 1e-4


@dataclass(frozen=True, eq=False)
class Sample:
    feed: Any
    expected: Result


class Verdict(NamedTuple):
    """`error` is that of the worst sample, and `bound` what other inputs are expected to stay within."""

    error: float
    bound: float
    fits: bool


def check_budget(max_error: Any) -> float:
    if not isinstance(max_error, int | float | np.floating) or not 0 <= max_error < math.inf:
        raise ConfigError(f"max_error must be a number of at least 0, not {max_error!r}")
    return float(max_error)


def _square(values: Any) -> float:
    # BLAS would leave its threads spinning on the cores that are about to be timed.
    return float(np.einsum("i,i", values.ravel(), values.ravel(), dtype=np.float64))


def _output_distance(expected: Any, actual: Any) -> float:
    if all(isinstance(value, np.ndarray) and value.dtype == np.float32 for value in (expected, actual)):
        size = _square(expected) if actual.shape == expected.shape else 0
        with np.errstate(all="ignore"):
            if 0 < size < math.inf and (difference := _square(actual - expected)) < math.inf:
                return math.sqrt(difference / size)
    return measure(actual, expected, Tolerance(math.inf, math.inf, 0))[1]


def distance(expected: Iterable[Any], actual: Iterable[Any]) -> float:
    """The relative L2 error of the worst output."""
    return max(map(_output_distance, expected, actual), default=0.0)


def _is_all_nan(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and is_inexact(value.dtype)
    return is_float and value.size > 0 and bool(np.isnan(value).all())


def run_samples(source: Model, feeds: Iterable[Any]) -> list[Sample]:
    samples = [Sample(feed, source.run(feed)) for feed in feeds]
    for index, sample in enumerate(samples):
        if sample.expected and all(map(_is_all_nan, sample.expected)):
            raise InputError(f"sample {index} gives only NaN as the model is, so no error can be measured")
    return samples


def _ask(metric: Metric, expected: Result, actual: Result) -> float:
    # The metric may work in place, and the expected values are needed again.
    loss = metric(copy.deepcopy(expected), actual)
    try:
        number = float(loss)
    except (TypeError, ValueError):
        raise ConfigError(f"metric must return one number, not {type(loss).__name__}") from None
    return math.inf if math.isnan(number) else number


def _loss(model: Model, sample: Sample, metric: Metric | None = None) -> float:
    try:
        actual = model.run(sample.feed)
    except (InputError, RunError, ShapeError):  # Rounding has changed an index or a size.
        return math.inf
    return distance(sample.expected, actual) if metric is None else _ask(metric, sample.expected, actual)


def mean_distance(model: Model, samples: Sequence[Sample]) -> float:
    """The root of the mean square, in which the errors of separate layers add up."""
    return math.hypot(*(_loss(model, sample) for sample in samples)) / math.sqrt(len(samples))


def _halves(source: Model, whole: Sample) -> list[Sample]:
    """The two halves of a batch, or nothing unless the model gives the same for them as for the whole."""
    feed = by_name(whole.feed, source._input_names, source._optional)
    counts = {len(value) for value in feed.values() if isinstance(value, np.ndarray) and value.ndim}
    if len(counts) != 1 or (count := counts.pop()) < 2:
        return []

    def cut(value: Any, rows: slice) -> Any:
        return value[rows] if isinstance(value, np.ndarray) and value.shape[:1] == (count,) else value

    halves = []
    for rows in (slice(count // 2), slice(count // 2, None)):
        part = {name: cut(value, rows) for name, value in feed.items()}
        try:
            halves.append(Sample(part, source.run(part)))
        except (InputError, RunError, ShapeError):
            return []
        if distance([cut(value, rows) for value in whole.expected], halves[-1].expected) > _SAME_RESULT:
            return []
    return halves


def hold_back(source: Model, samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Some to calibrate on, and the others. One batch is cut in two; one input is only held back."""
    shuffled = _halves(source, samples[0]) if len(samples) == 1 else []
    # A list is often sorted, or alternates between kinds.
    shuffled = shuffled or random.Random(0).sample(samples, len(samples))
    kept = min(len(shuffled) - math.ceil(len(shuffled) * _HELD_BACK_SHARE), _MOST_CALIBRATION_SAMPLES)
    return shuffled[:kept], shuffled[kept:]


def _margin(errors: Sequence[float], held_back: Sequence[float]) -> float:
    """By how much other inputs may pass the worst of these errors."""
    logarithms = [math.log(error) for error in errors if error > 0]
    if not logarithms:
        return 0.0
    worst = max(errors)
    spread = min(statistics.stdev(logarithms), _MOST_SPREAD) if len(logarithms) > 1 else 0.0
    unseen = [math.log(error) for error in held_back if error > 0]
    middle = max(statistics.fmean(some) for some in (logarithms, unseen) if some)
    likely = min(math.exp(middle + _DEVIATIONS * spread), worst * max(_USUAL_EXCESS, math.exp(spread)))
    return max(likely - worst, worst * _LEAST_MARGIN / math.sqrt(len(errors)))


class Judge:
    """Accepts a model whose error is within the budget on all `samples`.

    If some of them are `held_back` from calibration, it also leaves a margin for inputs that it has not seen.
    """

    def __init__(
        self,
        samples: Iterable[Sample],
        max_error: float,
        metric: Metric | None = None,
        held_back: Iterable[Sample] = (),
    ) -> None:
        self.max_error = max_error
        self._samples = list(samples)
        self._metric = metric
        self._held_back = set(held_back)
        # A metric need not start at zero, and the margin is only on what a plan adds to it.
        self._floors = {
            own: _ask(metric, own.expected, copy.deepcopy(own.expected)) if metric else 0.0
            for own in self._samples
        }

    @property
    def source_error(self) -> float:
        return max(self._floors.values())

    def error(self, model: Model, samples: Iterable[Sample] = ()) -> float:
        """That of the worst of these samples, or of all."""
        return max(_loss(model, sample, self._metric) for sample in samples or self._samples)

    def hardest(self, model: Model, count: int) -> list[Sample]:
        return sorted(self._samples, key=lambda own: self._floors[own] - _loss(model, own, self._metric))[
            :count
        ]

    def likely_distance(self, tried: float, verdict: Verdict) -> float:
        """About the L2 error that will fit, from one that was tried."""
        if self._metric is None:
            return self.max_error / (1 + _LEAST_MARGIN)
        return min(tried, 1) * min(max(self.max_error / max(verdict.bound, 1e-30), 0.1), 1)

    def verdict(self, model: Model) -> Verdict:
        """It stops at a sample that is over the budget, and tries that one first the next time."""
        errors: dict[Sample, float] = {}
        for place, sample in enumerate(self._samples):
            error = errors[sample] = _loss(model, sample, self._metric)
            if error > self.max_error:
                self._samples.insert(0, self._samples.pop(place))
                return Verdict(error, error, False)
        bound = worst = max(errors.values())
        if self._held_back:
            # A loss in decibels starts at minus infinity, and what is added to that is no measure.
            floors = {own: floor if math.isfinite(floor) else 0.0 for own, floor in self._floors.items()}
            added = {own: error - floors[own] for own, error in errors.items()}
            bound += _margin(list(added.values()), [added[own] for own in added if own in self._held_back])
        return Verdict(worst, bound, bound <= self.max_error)
