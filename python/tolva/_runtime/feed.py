"""Sorting out a run's arguments, where they are not simply a dict or a list of exactly the inputs."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np

from tolva._base.errors import InputError
from tolva._base.info import Named
from tolva._base.text import listing, suggestion
from tolva._runtime.plan import Step

Feed = Mapping[str, Any] | Sequence[Any]
Hook = Callable[[list[Any], list[Any], Step], object]


def _count(names: Sequence[str]) -> str:
    return f"{len(names)} input{'' if len(names) == 1 else 's'} ({listing(names)})"


def by_name(feed: Feed, inputs: Sequence[str], optional: Collection[str]) -> dict[str, Any]:
    """The feed as a dict. A list may stop short of `optional` inputs at the end."""
    if isinstance(feed, Mapping | Named):
        return dict(feed.items())
    if not isinstance(feed, Sequence) or isinstance(feed, str | bytes):
        example = f", such as {{{inputs[0]!r}: array}} or [array]" if len(inputs) == 1 else ""
        hint = "; unlike in ONNX Runtime, it comes before the outputs" if feed is None else ""
        raise InputError(
            f"a feed is a dict by name or a list by position{example}, not {type(feed).__name__}{hint}"
        )
    if len(feed) > len(inputs) or any(name not in optional for name in inputs[len(feed) :]):
        raise InputError(f"the model takes {_count(inputs)}, but got {len(feed)}")
    return dict(zip(inputs, feed, strict=False))


def from_call(inputs: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    if not positional:
        return dict(named)
    feed = by_name(positional, inputs, optional=inputs)
    for name in feed.keys() & named.keys():
        raise InputError(f"input {name!r} was given twice: by position and by name")
    return feed | dict(named)


def check_names(names: Iterable[Any], inputs: Sequence[str], known: Collection[str] = ()) -> None:
    """`known` may add names that need not be fed, and is searched first."""
    for name in names:
        if name not in known and name not in inputs:
            hint = suggestion(name, [*inputs, *known])
            raise InputError(f"the model has no input {name!r}; it takes {_count(inputs)}{hint}")


def _name_of(output: Any) -> Any:
    """A graph's tensor, and a node with one output, stand for their tensor's name."""
    return output._tensor().name if hasattr(type(output), "_tensor") else output


def output_names(outputs: Iterable[str] | str | None) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    is_one = isinstance(outputs, str) or not isinstance(outputs, Iterable)
    names = tuple(map(_name_of, [outputs] if is_one else outputs))
    for name in names:
        if not isinstance(name, str) or "\0" in name:
            raise InputError(f"outputs= takes the names of tensors, not {name!r}")
    return names


def check_hooks(*hooks: Hook | None) -> None:
    for hook in hooks:
        if hook is not None and not callable(hook):
            raise InputError(f"a hook is a function of (inputs, outputs, step), not {hook!r}")


def seconds(timeout: float | None) -> float:
    """The timeout as the engine takes it: negative for none."""
    if timeout is None:
        return -1.0
    if not isinstance(timeout, Real) or math.isnan(timeout) or timeout < 0:
        raise InputError(f"timeout is a number of seconds from 0 up, not {timeout!r}")
    return float(timeout)


def destinations(out: Mapping[str, Any], outputs: Sequence[str]) -> tuple[Any, ...]:
    """For each output, the array to write it into, or None."""
    if not isinstance(out, Mapping):
        raise InputError(f"out= maps the names of outputs to arrays, and cannot be {type(out).__name__}")
    for name, array in out.items():
        if name not in outputs:
            raise InputError(
                f"out= names {name!r}, but the outputs are {listing(outputs)}{suggestion(name, outputs)}"
            )
        if not isinstance(array, np.ndarray):
            raise InputError(
                f"output {name!r} can only be written into a NumPy array, not {type(array).__name__}"
            )
    for first, second in combinations(out, 2):
        if np.shares_memory(out[first], out[second]):
            raise InputError(f"the arrays for outputs {first!r} and {second!r} overlap")
    unassigned = dict(out)  # An output that is asked for twice is written once.
    return tuple(unassigned.pop(name, None) for name in outputs)
