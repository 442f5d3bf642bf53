"""Timing models on a machine that may be busy. Other work only adds time, so quick runs are believed."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tolva._runtime.model import Model
from tolva._runtime.plan import Step

_PROFILE_SECONDS = 0.2
_PROFILED_RUNS = 4, 200
_RACE_SECONDS = 0.4  # For each model.
_ROUNDS = 7, 50
_TURN_SECONDS = 0.01
_TRUSTED_PERCENTILE = 20


def _run_all(model: Model, feeds: Sequence[Any]) -> float:
    start = time.perf_counter()
    for feed in feeds:
        model.run(feed)
    return (time.perf_counter() - start) / len(feeds)


def time_steps(model: Model, feed: Any) -> list[tuple[Step, float]]:
    """Each step, and the least time that it took."""
    least, most = _PROFILED_RUNS
    model.run(feed)
    runs = min(max(int(_PROFILE_SECONDS / max(_run_all(model, [feed]), 1e-9)), least), most)
    profile = model.profile(feed, runs)
    return list(zip(profile.steps, profile._durations.min(axis=0).tolist(), strict=True))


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
