"""Finding the cheapest plan that fits a budget, with few trials.

Each layer has options, with a cost and an estimate of the squared error that each adds, since independent
errors add in squares. A move takes one layer to its next cheaper option. With all moves in order of error for
gain, the best plan for any budget is some first part of that ladder, which bisection finds. The estimates
only set the order: every plan that is returned has passed a trial.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from tolva._tune.judge import Verdict

Choice = TypeVar("Choice")


class Option(NamedTuple, Generic[Choice]):
    choice: Choice
    cost: float
    square: float


class _Move(NamedTuple, Generic[Choice]):
    price: float
    layer: int
    to: Option[Choice]


def _price(old: Option[Choice], new: Option[Choice]) -> float:
    return (new.square - old.square) / (old.cost - new.cost)


def _moves(layer: int, options: Sequence[Option[Choice]]) -> Iterator[_Move[Choice]]:
    """Along the lower convex hull, so each has a higher price than the one before."""
    at = options[0]
    while cheaper := [_Move(_price(at, to), layer, to) for to in options if to.cost < at.cost]:
        move = min(cheaper, key=lambda move: (move.price, move.to.cost))
        yield move
        at = move.to


def _cost(plan: Sequence[Option[Choice]]) -> float:
    return sum(option.cost for option in plan)


def search(
    options: Sequence[Sequence[Option[Choice]]],
    trial: Callable[[tuple[Choice, ...]], Verdict],
    max_error: float,
    *,
    late_trials: int,
    to_beat: float = math.inf,
    resolution: float = 0.0,
) -> tuple[tuple[Choice, ...], Verdict] | None:
    """A choice for each layer, or None if no plan that costs less than `to_beat` was found to fit.

    A layer's first option is its exact one. A gain of less than `resolution` times the cost is not worth a
    trial.
    """
    moves = [move for layer, own in enumerate(options) for move in _moves(layer, own)]
    moves.sort(key=lambda move: move.price)

    def after(plan: list[Option[Choice]], move: _Move[Choice]) -> list[Option[Choice]]:
        return [*plan[: move.layer], move.to, *plan[move.layer + 1 :]]

    rungs = list(itertools.accumulate(moves, after, initial=[own[0] for own in options]))
    best: tuple[list[Option[Choice]], Verdict] | None = None

    def accepts(plan: list[Option[Choice]]) -> bool:
        nonlocal best
        verdict = trial(tuple(option.choice for option in plan))
        best = (plan, verdict) if verdict.fits else best
        return verdict.fits

    good = next((height for height, plan in enumerate(rungs) if _cost(plan) < to_beat), None)
    bad = len(moves)
    if good is not None and not accepts(rungs[bad]) and good < bad and accepts(rungs[good]):
        while bad - good > 1 and _cost(rungs[good]) > (1 + resolution) * _cost(rungs[bad]):
            middle = (good + bad) // 2
            good, bad = (middle, bad) if accepts(rungs[middle]) else (good, middle)
        # A move that did not fit may be followed by smaller ones that do. The largest gains go first.
        for move in sorted(moves[bad:], key=lambda move: move.to.cost - rungs[good][move.layer].cost):
            assert best is not None
            plan, verdict = best
            gain, added = plan[move.layer].cost - move.to.cost, move.to.square - plan[move.layer].square
            # Twice the room is allowed for, since some errors cancel.
            room = 2 * sum(option.square for option in plan) * (max_error**2 - verdict.bound**2)
            if late_trials and gain > resolution * _cost(plan) and added * verdict.bound**2 <= room:
                late_trials -= 1
                accepts(after(plan, move))
    return best and (tuple(option.choice for option in best[0]), best[1])
