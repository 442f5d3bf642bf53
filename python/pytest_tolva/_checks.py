"""Seeded inputs, and checks on them."""

import hashlib
import json
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tolva
from tolva._base.text import listing, suggestion
from tolva._runtime.feed import Feed
from tolva._tools.samples import random_feed
from tolva.testing import Report, assert_matches

# For each living array that was made up, by its id: its digest, and the arguments that asked for it.
_made: dict[int, tuple[bytes, str]] = {}


def _array_of(value: Any) -> Any:
    """A made-up sequence has one item."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _digest(array: NDArray[Any]) -> bytes:
    return hashlib.sha256(
        repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    ).digest()


def request_for(value: Any) -> str | None:
    """The seed and the sizes for which `made_up` gave this value. None if it is the user's own by now."""
    array = _array_of(value)
    digest, request = _made.get(id(array), (b"", None))
    return request if request and digest == _digest(array) else None


def with_ones(value: Any) -> Any:
    """A made-up value as it is for a golden file that holds no inputs."""
    if isinstance(value, list):
        return [with_ones(item) for item in value]
    return np.ones_like(value) if "int" in value.dtype.name else value


def made_up(model: object, /, *, seed: int = 0, _ones: bool = False, **sizes: int) -> dict[str, Any]:
    """A feed for a model or its source. `sizes` sets the symbols of its inputs' shapes."""
    built = model if isinstance(model, tolva.Model) else tolva.Model(model, optimize=False)
    symbols = sorted({size for info in built.inputs for size in info.shape or () if isinstance(size, str)})
    for name in sizes.keys() - set(symbols):
        raise tolva.InputError(
            f"no input has a size named {name!r}; there are {listing(symbols)}{suggestion(name, symbols)}"
        )
    feed = random_feed(built, seed, sizes)
    feed = {name: with_ones(value) for name, value in feed.items()} if _ones else feed
    request = json.dumps(sizes | {"seed": seed}, sort_keys=True, default=int)
    for array in map(_array_of, feed.values()):
        _made[id(array)] = _digest(array), request
        weakref.finalize(array, _made.pop, id(array))
    return feed


def check(source: object, feed: Feed | None = None, *, seed: int = 0, **options: Any) -> Report:
    __tracebackhide__ = True
    if feed is None:
        feed = made_up(tolva.Model(source, shapes=options.get("shapes"), optimize=False), seed=seed)
    return assert_matches(source, feed, **options)
