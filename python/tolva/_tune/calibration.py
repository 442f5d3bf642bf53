"""Finding each activation's range on samples.

A narrower range rounds more finely, and cuts off outliers. "minmax" cuts nothing off; "percentile" cuts off a
fixed share at each end; "kl" takes the range that least changes the distribution of magnitudes. `tune` has
few samples, and cutting off a value that they did not reach costs far more than coarser steps do. So its
method, "headroom", goes beyond them, by as much as they differ from each other.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tolva._base.errors import InputError
from tolva._runtime.model import Model
from tolva._tune.products import Array
from tolva._tune.stages import Stages

METHODS = ("minmax", "percentile", "kl")
STEPS = 255

_BINS = 2048  # On each side of zero.
_KL_STRIDE = 16  # Between the thresholds that are tried, in bins.
_KL_FLOOR = 1e-3  # Stands for the count of a bin that rounding would leave empty.

_USUAL_SURPRISE = 3.0  # Where one sample cannot tell.
# A tensor's range is that of its loudest channel, so it has room for this much surprise in the others.
_FREE_SURPRISE = 1.6
_MOST_HEADROOM = 2.0


@dataclass
class Range:
    """Always has zero in it, so that padding is exact."""

    low: float = 0.0
    high: float = 0.0
    means: Array | None = None  # Of each channel of a convolution's input.

    @property
    def scale(self) -> np.float32:
        scale = np.float32((self.high - self.low) / STEPS)
        return scale if scale >= np.finfo(np.float32).tiny else np.float32(1)

    @property
    def zero_point(self) -> np.uint8:
        return np.uint8(min(round(-self.low / float(self.scale)), STEPS))

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)


@dataclass
class Channels:
    """What the samples gave in each channel of a tensor. Values that are not finite are left out."""

    low: Any = np.inf
    high: Any = -np.inf
    sums: Any = 0.0
    count: Any = 0
    samples: int = 0
    second_peaks: Any = 0.0  # The greatest magnitudes, without the sample that gave each channel's peak.

    def add(self, values: Array, axis: int | None) -> None:
        others = tuple(other for other in range(values.ndim) if axis is None or other != axis % values.ndim)
        finite = np.isfinite(values)
        where = True if finite.all() else finite
        low = values.min(others, where=where, initial=np.inf)
        high = values.max(others, where=where, initial=-np.inf)
        self.second_peaks = np.maximum(self.second_peaks, np.minimum(self.peaks, np.maximum(high, -low)))
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.samples += 1
        self.sums = self.sums + values.sum(others, np.float64, where=where)
        self.count = self.count + (
            math.prod(values.shape[at] for at in others) if where is True else finite.sum(others)
        )

    @property
    def is_seen(self) -> bool:
        return bool(np.any(self.count))

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low).clip(0))

    @property
    def usual_peak(self) -> float:
        return float(np.median(self.peaks[self.peaks > 0])) if self.peaks.any() else 1.0

    @property
    def surprise(self) -> float:
        """By what factor a new input may pass a channel's peak: the most that one sample passed the rest by.

        It is near 1 in a network's first layers, and can be 10 in the last, where a channel stands for a cat.
        """
        if self.samples < 2:
            return _USUAL_SURPRISE
        return float(np.max(self.peaks / np.maximum(self.second_peaks, self.usual_peak), initial=1))

    @property
    def means(self) -> Array:
        return np.asarray(self.sums / np.maximum(self.count, 1))


def activations(
    model: Model, names: list[str], feeds: Sequence[Any], stage: str, stages: Stages
) -> Iterator[tuple[str, Array]]:
    for feed in stages.count(stage, feeds if names else []):
        yield from zip(names, model.run(feed, names), strict=True)


def observe(
    model: Model, axes: Mapping[str, int | None], feeds: Sequence[Any], stages: Stages
) -> dict[str, Channels]:
    """`axes` gives the axis of each tensor's channels, or None to take it as one channel."""
    found = {name: Channels() for name in axes}
    for name, values in activations(model, list(axes), feeds, "ranges", stages):
        found[name].add(values, axes[name])
    return found


def _cut_at_percentile(span: Range, counts: Array, percentile: float) -> None:
    edges = np.linspace(-span.reach, span.reach, len(counts) + 1)
    below = np.cumsum(counts)
    spare = below[-1] * (100 - percentile) / 100
    low, high = (
        edges[np.searchsorted(below, spare, "right")],
        edges[np.searchsorted(below, below[-1] - spare) + 1],
    )
    span.low, span.high = min(max(span.low, low), 0), max(min(span.high, high), 0)


def _divergence(magnitudes: Array, end: int, levels: int) -> float:
    """Between the magnitudes saturated at bin `end`, and those below it rounded to `levels` values."""
    kept = magnitudes[:end]
    saturated = kept.copy()
    saturated[-1] += magnitudes[end:].sum()
    used = saturated > 0
    level = np.arange(end) * levels // end
    shares = np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1)
    p, q = saturated[used], np.maximum(shares[level][used], _KL_FLOOR)
    return float(np.sum(p * np.log(p / q)) / p.sum())


def _cut_by_divergence(span: Range, counts: Array) -> None:
    magnitudes = counts[_BINS:] + counts[:_BINS][::-1]

    def cut(end: int) -> tuple[float, float]:
        threshold = span.reach * end / _BINS
        return max(span.low, -threshold), min(span.high, threshold)

    def cost(end: int) -> float:
        low, high = cut(end)
        return _divergence(magnitudes, end, int(STEPS * max(-low, high) / (high - low)))

    span.low, span.high = cut(min(range(_BINS, STEPS, -_KL_STRIDE), key=cost))


def calibrate(
    model: Model,
    axes: Mapping[str, int | None],
    feeds: Sequence[Any],
    stages: Stages,
    method: str = "minmax",
    percentile: float = 100,
) -> dict[str, Range]:
    """For the tensors that `axes` names, as `observe` takes them."""
    ranges = {}
    for name, seen in observe(model, axes, feeds, stages).items():
        if not seen.is_seen:
            raise InputError(f"tensor {name!r} has no finite value on any sample, so it has no range")
        means = None if axes[name] is None else seen.means
        room = min(max(seen.surprise / _FREE_SURPRISE, 1), _MOST_HEADROOM) if method == "headroom" else 1
        low, high = float(np.min(seen.low, initial=0)), float(np.max(seen.high, initial=0))
        ranges[name] = Range(room * low, room * high, means)
    if method in ("minmax", "headroom"):
        return ranges
    histograms = {name: np.zeros(2 * _BINS) for name, span in ranges.items() if span.reach > 0}
    for name, values in activations(model, list(histograms), feeds, "histograms", stages):
        # Zeros are exact in any range, and after a ReLU would swamp the rest.
        counted = values[np.isfinite(values) & (values != 0)] / np.float64(ranges[name].reach)
        histograms[name] += np.histogram(counted, 2 * _BINS, (-1, 1))[0]
    for name, counts in histograms.items():
        if method == "percentile":
            _cut_at_percentile(ranges[name], counts, percentile)
        else:
            _cut_by_divergence(ranges[name], counts)
    return ranges
