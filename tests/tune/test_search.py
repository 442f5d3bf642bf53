"""The search and the blame, on made-up layers whose errors add in squares."""

import math

import pytest

from tolva._tune.blame import Blame
from tolva._tune.judge import Verdict
from tolva._tune.search import Option, search


def searched(options, max_error, **settings):
    trials = []

    def trial(plan):
        trials.append(plan)
        chosen = (
            option
            for own, choice in zip(options, plan, strict=True)
            for option in own
            if option.choice == choice
        )
        error = math.sqrt(sum(option.square for option in chosen))
        return Verdict(error, error, error <= max_error)

    found = search(options, trial, max_error, late_trials=4, **settings)
    return found and "".join(found[0]), len(trials)


def layer(square, cost=1.0):
    return [Option("W", cost, 0), Option("h", cost / 2, square / 100), Option("b", cost / 4, square)]


@pytest.mark.parametrize(
    ("max_error", "plan"), [(100, "bbbb"), (5, "bhbb"), (2.5, "bhbb"), (0.5, "hWhh"), (0, "WWWW")]
)
def test_the_most_sensitive_layer_falls_back_first_and_furthest(max_error, plan):
    assert searched([layer(1), layer(100), layer(1), layer(1)], max_error)[0] == plan


def test_of_two_equally_sensitive_layers_the_costly_one_narrows():
    assert searched([layer(1), layer(1, cost=10)], 1.1)[0] == "hb"


def test_many_layers_take_few_trials():
    plan, trials = searched([layer(index + 1) for index in range(200)], 72.2)
    assert plan == "b" * 100 + "h" * 100 and trials < 16


def test_nothing_is_found_if_no_plan_that_fits_is_cheap_enough():
    assert searched([layer(1), layer(100)], 2, to_beat=0.6)[0] is None


def test_blame_finds_one_layer_among_many_in_few_probes():
    probes = []

    def probe(layers):
        probes.append(layers)
        return math.sqrt(sum(1 if own == 41 else 1e-4 for own in layers))

    blame = Blame(dict.fromkeys(range(64)), probe)
    for _ in range(6):
        blame.split(max(blame.groups, key=lambda group: group.square))
    assert [own for own, square in blame.squares() if square > 0.01] == [41]
    assert len(probes) <= 13
