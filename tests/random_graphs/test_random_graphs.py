from collections import Counter

import numpy as np
import pytest

import tolva
from tests.random_graphs.__main__ import run_batch
from tests.random_graphs.check import check
from tests.random_graphs.generate import Case, generate
from tests.support import parse_model, random

GRAPHS_PER_TABLE = 100


@pytest.mark.parametrize(("index", "isa"), list(enumerate(tolva.build_info()["isas"])))
def test_every_way_to_run_a_random_graph_is_right(index, isa):
    counts, faults = run_batch(range(index * GRAPHS_PER_TABLE, (index + 1) * GRAPHS_PER_TABLE), isa)
    assert faults == []
    assert counts["graphs"] == GRAPHS_PER_TABLE
    fused = ["ConvChain", "FusedAttention", "FusedConv", "FusedElementwise", "FusedMatMul", "Gelu"]
    assert [kind for kind in fused if not counts[f"step {kind}"]] == []
    assert any("winograd" in what for what in counts)
    assert counts["elements of results, unknown"] < counts["elements of results"] / 20


def test_a_seed_gives_the_same_graph():
    assert generate(7).model == generate(7).model != generate(8).model


def test_one_element_that_is_off_by_a_thousandth_is_found():
    feed = {"x": random(9, 40)}
    case = Case(0, parse_model("t = Tanh(x)  y = Floor(t)  z = Neg(t)", feed, ["y", "z"]), feed, [])
    check(case, Counter())

    @tolva.kernel("Neg", dtype="float32")
    def negate_badly(x):
        return np.where(np.arange(x.size).reshape(x.shape) == 100, 1e-3 - x, -x)

    try:
        with pytest.raises(AssertionError, match="1 of 360 are wrong"):
            check(case, Counter())
    finally:
        tolva.unregister("Neg")
