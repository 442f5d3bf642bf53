"""Timing models on a machine that may be busy.

Other work interrupts a step now and then, so its least time is believed. A shared processor can also be twice
as slow for seconds on end, so a model is always timed in turns with the one that it is compared with.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tolva._runtime.model import Model
from tolva._runtime.plan import Step
from tolva._tune.products import Array

_PROFILED_TURNS = 4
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


def profile(model: Model, feed: Any, runs: int) -> list[tuple[Step, float]]:
    """Each step, and the least time that it took."""
    measured = model.profile(feed, runs)
    return list(zip(measured.steps, measured._durations.min(axis=0).tolist(), strict=True))


def _profile_in_turns(models: Sequence[Model], feed: Any, runs: int) -> list[tuple[list[Step], Array]]:
    """Each model's steps, and their least times."""
    turns = [[profile(model, feed, runs) for model in models] for _ in range(_PROFILED_TURNS)]
    return [
        ([step for step, _ in own[0]], np.min([[seconds for _, seconds in turn] for turn in own], axis=0))
        for own in zip(*turns, strict=True)
    ]


class Yardstick:
    """Gives other models' times as if the machine were as fast as when it timed its own `steps`."""

    def __init__(self, model: Model, feed: Any) -> None:
        self._model, self._feed = model, feed
        once = max(sum(seconds for _, seconds in profile(model, feed, 1)), 1e-9)
        self._runs = min(math.ceil(_PROFILED_TURN_SECONDS / once), _MOST_PROFILED_RUNS)
        ((steps, self._seconds),) = _profile_in_turns([model], feed, self._runs)
        self.steps = list(zip(steps, self._seconds.tolist(), strict=True))

    def time(self, model: Model) -> list[tuple[Step, float]]:
        (steps, seconds), (_, own) = _profile_in_turns([model, self._model], self._feed, self._runs)
        long = self._seconds * len(own) > self._seconds.sum() / 2
        slowness = np.median(own[long] / self._seconds[long]) if long.any() else 1
        return list(zip(steps, (seconds / slowness).tolist(), strict=True))


def _turn(model: Model, feeds: Sequence[Any]) -> float:
    """A small model runs many times, and so finds its weights in the cache, as it will when it is alone."""
    end = time.perf_counter() + _TURN_SECONDS
    seconds = _run_all(model, feeds)
    while time.perf_counter() < end:
        seconds = min(seconds, _run_all(model, feeds))
    return seconds


def race(models: Sequence[Model], feeds: Sequence[Any]) -> list[float]:
    """The seconds of a run of each, at the speed that the machine had in the first one's quick runs."""
    least, most = _ROUNDS
    for model in models:
        _run_all(model, feeds)
    end = time.perf_counter() + _RACE_SECONDS * len(models)
    rounds: list[list[float]] = []
    while len(rounds) < least or (len(rounds) < most and time.perf_counter() < end):
        rounds.append([_turn(model, feeds) for model in models])
    times = np.array(rounds)
    ratios = np.median(times / times[:, :1], axis=0)
    return [float(ratio * np.percentile(times[:, 0], _TRUSTED_PERCENTILE)) for ratio in ratios]
