"""The frequencies of rotary position embeddings, and the ways to stretch them over a longer context.

The arithmetic is in float32, as it was when the models were trained: a frequency is multiplied by positions
in the thousands, which makes its last bits matter.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tolva._base.arrays import Array
from tolva._base.text import listing
from tolva._generate.settings import REQUIRED, Settings


@dataclass(frozen=True)
class Rope:
    frequencies: Array  # Radians per position, for each pair of a head's elements.
    context_length: int
    amplitude: float = 1.0  # A factor on the cosines and sines.
    holds_beyond: bool = True  # Whether the frequencies are still the model's past `context_length`.


def _positive(settings: Settings, key: str, default: float = REQUIRED) -> float:
    number = float(settings.number(key, default))
    if number < 1e-30:
        raise settings.invalid(key, "it must be above 0")
    return number


def _linear(plain: Rope, scaling: Settings, _theta: float) -> Rope:
    return Rope(plain.frequencies / _positive(scaling, "factor"), plain.context_length)


def _dynamic(plain: Rope, scaling: Settings, _theta: float) -> Rope:
    """It changes the frequencies only past the context's length, where tolva stops."""
    _positive(scaling, "factor")
    return Rope(plain.frequencies, plain.context_length, holds_beyond=False)


def _llama3(plain: Rope, scaling: Settings, _theta: float) -> Rope:
    """Slows the waves that turn seldom within the original context, and blends into those that turn often."""
    factor = _positive(scaling, "factor")
    seldom, often = _positive(scaling, "low_freq_factor"), _positive(scaling, "high_freq_factor")
    original = scaling.count("original_max_position_embeddings", plain.context_length)
    if often < seldom:
        raise scaling.invalid("high_freq_factor", "it must not be below 'low_freq_factor'")
    turns = original / (2 * math.pi / plain.frequencies)
    kept = np.clip((turns - seldom) / max(often - seldom, 1e-9), 0, 1)
    return Rope((1 - kept) * plain.frequencies / factor + kept * plain.frequencies, plain.context_length)


def _yarn(plain: Rope, scaling: Settings, theta: float) -> Rope:
    """As `_llama3`, but it blends by a pair's index, and also sharpens the attention (arXiv:2309.00071)."""
    original = scaling.count("original_max_position_embeddings", plain.context_length)
    factor = _positive(scaling, "factor", plain.context_length / original)
    pairs = len(plain.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(theta)

    first = pair_that_turns(scaling.number("beta_fast", None) or 32)
    last = pair_that_turns(scaling.number("beta_slow", None) or 1)
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = scaling.number("mscale", None), scaling.number("mscale_all_dim", None)
    amplitude = scaling.number("attention_factor", gain(above) / gain(below) if above and below else gain(1))
    frequencies = slowed * plain.frequencies / factor + (1 - slowed) * plain.frequencies
    return Rope(frequencies, max(plain.context_length, min(int(original * factor), 2**31 - 1)), amplitude)


_SCALINGS: dict[str, Callable[[Rope, Settings, float], Rope]] = {
    "default": lambda plain, _scaling, _theta: plain,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
}


def read_rope(config: Settings, depth: int, context_length: int, usual_theta: float) -> Rope:
    """Takes `rope_scaling` beside `rope_theta`, or the `rope_parameters` that transformers 5 writes."""
    older, newer = config.section("rope_scaling"), config.section("rope_parameters")
    scaling = older if older.values else newer
    outer_theta = config.number("rope_theta", newer.number("rope_theta", usual_theta))
    theta = scaling.number("rope_theta", outer_theta)
    if theta <= 1:
        raise (scaling if "rope_theta" in scaling else config).invalid("rope_theta", "it must be above 1")
    kind = scaling.text("rope_type", scaling.text("type", "default"))
    if kind not in _SCALINGS:
        key = "rope_type" if "rope_type" in scaling else "type"
        raise scaling.unsupported(key, f"; it has {listing(list(_SCALINGS))}")
    if scaling.number("partial_rotary_factor", 1) != 1:
        raise scaling.unsupported("partial_rotary_factor")

    exponents = np.arange(0, depth, 2, dtype=np.float32) / depth
    wavelengths = np.power(np.float32(theta), exponents, dtype=np.float64).astype(np.float32)
    rope = _SCALINGS[kind](Rope(1 / wavelengths, context_length), scaling, theta)
    if scaling.unread:
        raise scaling.unsupported(min(scaling.unread), f" for the type {kind!r}")
    return rope
