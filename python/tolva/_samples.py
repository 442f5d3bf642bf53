"""Sample inputs: a user's list of real ones, or made-up ones for a model that is tried or timed without."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tolva._errors import InputError
from tolva._info import TensorInfo

_FREE_SIZE = 64  # A fair length for text, and a side that image networks can halve five times.
_IMAGE_SIDE = 224


def _guess_size(info: TensorInfo, axis: int) -> int:
    shape = info.shape or ()
    size = shape[axis]
    if isinstance(size, int) and size >= 0:
        return size
    if axis == 0 or "batch" in str(size).lower():
        return 1
    # With nothing in a KV cache, a mask over the past and the new tokens is as long as the new tokens.
    if str(size).startswith("past") and "+" not in str(size):
        return 0
    is_image = len(shape) == 4 and 3 in (shape[1], shape[3])
    return _IMAGE_SIDE if is_image else _FREE_SIZE


def guess_shape(info: TensorInfo) -> tuple[int, ...]:
    """The input's shape, with a likely value for each size that is not fixed."""
    return tuple(_guess_size(info, axis) for axis in range(len(info.shape or ())))


def _random_value(info: TensorInfo, random: np.random.Generator) -> Any:
    if info.kind == "map" or info.key_dtype is not None:
        raise InputError(f"input {info.name!r} is a {info._type()}, for which no value can be made up")
    shape, dtype = guess_shape(info), np.dtype(info.dtype)
    if dtype.hasobject:
        array = np.full(shape, "a", object)
    elif dtype.kind in "iub" or "int" in dtype.name:
        array = np.ones(shape, dtype)  # Mostly indices and masks, for which one is always valid.
    else:
        array = np.asarray(random.random(shape, np.float32)).astype(dtype, copy=False)
    return [array] if info.kind == "sequence" else array


def random_feed(inputs: Iterable[TensorInfo], seed: int = 0) -> dict[str, Any]:
    """Floats from 0 to 1, and ones for integers."""
    random = np.random.default_rng(seed)
    return {info.name: _random_value(info, random) for info in inputs}


def as_feeds(samples: Iterable[Any]) -> list[Any]:
    if isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable):
        raise InputError(
            f"samples are a list of feeds, such as [{{'x': array}}], not a {type(samples).__name__}"
        )
    feeds = [[sample] if isinstance(sample, np.ndarray) else sample for sample in samples]
    if not feeds:
        raise InputError("samples is empty, but at least one feed is needed")
    return feeds
