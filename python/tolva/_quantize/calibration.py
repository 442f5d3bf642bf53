"""Finding each activation's range on samples.

A narrower range rounds more finely, and cuts off outliers. "minmax" cuts nothing off; "percentile" cuts off a
fixed share at each end; "kl" takes the range that least changes the distribution of magnitudes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tolva._base.errors import InputError
from tolva._graph.node import Tensor
from tolva._quantize.layers import Array, Layer
from tolva._quantize.placement import Place
from tolva._runtime.model import Model

METHODS = ("minmax", "percentile", "kl")
STEPS = 255

Counter = Callable[[str, list[Any]], Iterator[Any]]

_BINS = 2048  # On each side of zero.
_KL_STRIDE = 16  # Between the thresholds that are tried, in bins.
_KL_FLOOR = 1e-3  # Stands for the count of a bin that rounding would leave empty.


@dataclass
class Range:
    """Always has zero in it, so that padding is exact."""

    low: float = 0.0
    high: float = 0.0
    seen: int = 0
    channel_sums: Any = 0.0  # Of a convolution's input.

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


def _finite(values: Array) -> Array:
    return values if np.isfinite(values.sum(dtype=np.float64)) else values[np.isfinite(values)]


def _widen(span: Range, values: Array, by_channel: bool) -> None:
    with np.errstate(invalid="ignore"):
        finite = _finite(values)
    span.low = float(finite.min(initial=span.low))
    span.high = float(finite.max(initial=span.high))
    span.seen += finite.size
    if by_channel and finite is values:
        span.channel_sums = span.channel_sums + values.sum((0, *range(2, values.ndim)), np.float64)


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
    places: list[Place],
    layers: list[Layer],
    feeds: list[Any],
    method: str,
    percentile: float,
    count: Counter,
) -> dict[Tensor, Range]:
    ranges = {place.measured: Range() for place in places}
    convolved = {layer.data for layer in layers if layer.node.type == "Conv"}

    def activations(stage: str) -> Iterator[tuple[Tensor, Array]]:
        names = [tensor.name for tensor in ranges]
        for feed in count(stage, feeds if names else []):
            yield from zip(ranges, model.run(feed, names), strict=True)

    for tensor, values in activations("ranges"):
        _widen(ranges[tensor], values, tensor in convolved)
    for tensor, span in ranges.items():
        if not span.seen:
            raise InputError(f"tensor {tensor.name!r} has no finite value on any sample, so it has no range")
    if method == "minmax":
        return ranges
    histograms = {tensor: np.zeros(2 * _BINS) for tensor, span in ranges.items() if span.reach > 0}
    for tensor, values in activations("histograms"):
        if tensor in histograms:
            # Zeros are exact in any range, and after a ReLU would swamp the rest.
            counted = values[np.isfinite(values) & (values != 0)] / np.float64(ranges[tensor].reach)
            histograms[tensor] += np.histogram(counted, 2 * _BINS, (-1, 1))[0]
    for tensor, counts in histograms.items():
        if method == "percentile":
            _cut_at_percentile(ranges[tensor], counts, percentile)
        else:
            _cut_by_divergence(ranges[tensor], counts)
    return ranges
