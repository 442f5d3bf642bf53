"""Sample inputs: a user's list of real ones, or made-up ones for a model that is tried or timed without."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tolva import _core
from tolva._base.errors import InputError
from tolva._base.info import TensorInfo
from tolva._graph.graph import load
from tolva._runtime.model import Model
from tolva._tools.sample_integers import Integers


def _symbols(inputs: Iterable[TensorInfo], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The sizes that these shapes give to the symbols in the declared ones."""
    pairs = (zip(info.shape or (), shapes.get(info.name, ()), strict=False) for info in inputs)
    return {symbol: size for pair in pairs for symbol, size in pair if isinstance(symbol, str)}


def _is_whole(info: TensorInfo) -> bool:
    return info.dtype is not None and (info.dtype.kind == "b" or "int" in info.dtype.name)


def random_feed(
    model: Model,
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
    given: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The `given` inputs, and for the others floats from 0 to 1 and integers that suit the graph.

    `sizes` sets symbols of the inputs' shapes. Those that neither it nor a given input sets are guessed.
    """
    feed = dict(given or {})
    shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
    chosen = _symbols(model.inputs, shapes) | dict(sizes or {})
    for info in model.inputs:
        declared = tuple(chosen.get(str(size), size) for size in info.shape or ())
        shapes.setdefault(info.name, _core.guess_shape(declared))
    missing = [info for info in model.inputs if info.name not in feed]
    # Golden files that hold no inputs rely on the floats, so the integers have a generator of their own.
    floats, wholes = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    integers = None
    for info in missing:
        if info.kind == "map" or info.key_dtype is not None:
            raise InputError(f"input {info.name!r} is a {info._type()}, for which no value can be made up")
        dtype = np.dtype(info.dtype)
        if dtype.hasobject:
            array = np.full(shapes[info.name], "a", object)
        elif _is_whole(info):
            integers = integers or Integers(load(model._native), shapes, _symbols(model.inputs, shapes))
            array = integers.value(info.name, dtype, wholes)
        else:
            array = np.asarray(floats.random(shapes[info.name], np.float32)).astype(dtype, copy=False)
        feed[info.name] = [array] if info.kind == "sequence" else array
    return feed


def as_feeds(samples: Iterable[Any]) -> list[Any]:
    if isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable):
        raise InputError(
            f"samples are a list of feeds, such as [{{'x': array}}], not a {type(samples).__name__}"
        )
    # A generator may fill the same arrays again for each sample.
    kept = samples if isinstance(samples, Collection) else map(copy.deepcopy, samples)
    feeds = [[sample] if isinstance(sample, np.ndarray) else sample for sample in kept]
    if not feeds:
        raise InputError("samples is empty, but at least one feed is needed")
    return feeds
