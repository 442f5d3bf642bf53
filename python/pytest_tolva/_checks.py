"""Seeded inputs, and checks on them."""

from dataclasses import replace
from typing import Any

import tolva
from tolva._feed import Feed
from tolva._samples import random_feed
from tolva._text import listing, suggestion
from tolva.testing import Report, assert_matches


def made_up(model: object, /, *, seed: int = 0, **sizes: int) -> dict[str, Any]:
    """A feed for a model or its source. `sizes` sets the symbols of its inputs' shapes."""
    inputs = (model if isinstance(model, tolva.Model) else tolva.Model(model, optimize=False)).inputs
    symbols = sorted({size for info in inputs for size in info.shape or () if isinstance(size, str)})
    for name in sizes.keys() - set(symbols):
        raise tolva.InputError(
            f"no input has a size named {name!r}; there are {listing(symbols)}{suggestion(name, symbols)}"
        )
    shapes = [tuple(sizes.get(str(size), size) for size in info.shape or ()) for info in inputs]
    return random_feed((replace(info, shape=shape) for info, shape in zip(inputs, shapes, strict=True)), seed)


def check(source: object, feed: Feed | None = None, *, seed: int = 0, **options: Any) -> Report:
    __tracebackhide__ = True
    if feed is None:
        feed = made_up(tolva.Model(source, shapes=options.get("shapes"), optimize=False), seed=seed)
    return assert_matches(source, feed, **options)
