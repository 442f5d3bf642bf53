"""Timing models on a machine that may be busy.

Other work only adds time, so the quick runs are believed. A shared processor can also be twice as slow for
seconds on end, so a model is always timed in turns with the one that it is compared with.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tolva._runtime.model import Model
from tolva._runtime.plan import Step

_PROFILED_TURNS = 3
_PROFILED_TURN_SECONDS = 0.03
_MOST_PROFILED_RUNS = 50
_RACE_SECONDS = 0.4  # For each model.
_ROUNDS = 7, 50
_TURN_SECONDS = 0.01
_TRUSTED_PERCENTILE = 20


def _run_all(model: Model, feeds: Sequence[Any]) -> float:
    start = time.perf_counter()
    for feed in feeds:
        model.run(feed)
    return (time.perf_counter() - start) / len(feeds)


def _total(steps: Sequence[tuple[Step, float]]) -> float:
    return sum(seconds for _, seconds in steps)


def profile(model: Model, feed: Any, runs: int) -> list[tuple[Step, float]]:
    """Each step, and the least time that it took."""
    measured = model.profile(feed, runs)
    return list(zip(measured.steps, measured._durations.min(axis=0).tolist(), strict=True))


class Yardstick:
    """Gives other models' times as if the machine were as fast as when it timed its own `steps`."""

    def __init__(self, model: Model, feed: Any) -> None:
        self._model, self._feed = model, feed
        seconds = max(_total(profile(model, feed, 1)), 1e-9)
        self._runs = min(math.ceil(_PROFILED_TURN_SECONDS / seconds), _MOST_PROFILED_RUNS)
        (self.steps,) = self._in_turns(model)

    def _in_turns(self, *models: Model) -> list[list[tuple[Step, float]]]:
        turns = [[profile(model, self._feed, self._runs) for model in models] for _ in range(_PROFILED_TURNS)]
        return [
            [min(times, key=lambda pair: pair[1]) for times in zip(*own, strict=True)]
            for own in zip(*turns, strict=True)
        ]

    def time(self, model: Model) -> list[tuple[Step, float]]:
        steps, own = self._in_turns(model, self._model)
        pace = _total(self.steps) / _total(own) if _total(own) else 1
        return [(step, seconds * pace) for step, seconds in steps]


def _turn(model: Model, feeds: Sequence[Any]) -> float:
    """A small model runs many times, and so finds its weights in the cache, as it will when it is alone."""
    end = time.perf_counter() + _TURN_SECONDS
    seconds = _run_all(model, feeds)
    while time.perf_counter() < end:
        seconds = min(seconds, _run_all(model, feeds))
    return seconds


def race(models: Sequence[Model], feeds: Sequence[Any]) -> list[float]:
    """The seconds of a run of each. They take turns, so that a busy spell falls on all alike."""
    least, most = _ROUNDS
    for model in models:
        _run_all(model, feeds)
    end = time.perf_counter() + _RACE_SECONDS * len(models)
    rounds: list[list[float]] = []
    while len(rounds) < least or (len(rounds) < most and time.perf_counter() < end):
        rounds.append([_turn(model, feeds) for model in models])
    return [float(seconds) for seconds in np.percentile(rounds, _TRUSTED_PERCENTILE, axis=0)]
