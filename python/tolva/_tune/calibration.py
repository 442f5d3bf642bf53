"""Finding each activation's range on samples.

A narrower range rounds more finely, and cuts off outliers. "minmax" cuts nothing off; "percentile" cuts off a
fixed share at each end; "kl" takes the range that least changes the distribution of magnitudes. `tune` has
few samples, and cutting off a value that they did not reach costs far more than coarser steps do. So its
method, "headroom", goes beyond them, by as much as they differ from each other.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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

_HEADROOM_DEVIATIONS = 3.0
_MOST_HEADROOM = 2.0
_USUAL_SPREAD = 0.1  # Of the logarithms of the samples' peaks, where there is only one.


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
    squares: Any = 0.0
    count: Any = 0
    extremes: list[tuple[float, float]] = field(default_factory=list)  # Of each sample, over all channels.

    def add(self, values: Array, axis: int | None) -> None:
        others = tuple(other for other in range(values.ndim) if axis is None or other != axis % values.ndim)
        finite = np.isfinite(values)
        where = True if finite.all() else finite
        low = values.min(others, where=where, initial=np.inf)
        high = values.max(others, where=where, initial=-np.inf)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.extremes.append((float(low.min(initial=0)), float(high.max(initial=0))))
        self.sums = self.sums + values.sum(others, np.float64, where=where)
        with np.errstate(over="ignore"):
            self.squares = self.squares + np.square(values).sum(others, np.float64, where=where)
        self.count = self.count + finite.sum(others)

    @property
    def is_seen(self) -> bool:
        return bool(np.any(self.count))

    @property
    def means(self) -> Array:
        return np.asarray(self.sums / np.maximum(self.count, 1))

    @property
    def mean_squares(self) -> Array:
        return np.asarray(self.squares / np.maximum(self.count, 1))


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


def _with_headroom(peaks: Array) -> float:
    """A magnitude that other inputs will seldom pass, from each sample's greatest."""
    if not peaks.any():
        return 0.0
    logarithms = np.log(peaks[peaks > 0])
    spread = logarithms.std(ddof=1) if len(logarithms) > 1 else _USUAL_SPREAD
    likely = np.exp(logarithms.mean() + _HEADROOM_DEVIATIONS * spread)
    return float(np.clip(likely, peaks.max(), _MOST_HEADROOM * peaks.max()))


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
        low, high = map(_with_headroom if method == "headroom" else max, np.abs(seen.extremes).T)
        ranges[name] = Range(-float(low), float(high), means)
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
