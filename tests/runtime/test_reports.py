import json

import numpy as np
import pytest

import tolva
from tests.runtime.small_models import perceptron
from tests.support import parse_model, random

X = random(3, 8)
HOSTILE = "<b>$\\bad$\x1b[2J"


def test_a_name_finds_a_step_of_a_plan_or_a_profile():
    model = tolva.Model(perceptron())
    assert model.plan["Relu_1"] == model.plan[0]
    assert model.profile([X], 1)["Softmax_3"].type == "Softmax"
    with pytest.raises(KeyError, match="did you mean 'Softmax_3'"):
        model.plan["Softmax3"]


def test_a_plans_steps_cover_every_node_once():
    plan = tolva.Model(perceptron(batch=3)).plan
    assert sorted(node for step in plan.steps for node in step.nodes) == [
        "MatMul_0",
        "MatMul_2",
        "Relu_1",
        "Softmax_3",
    ]
    assert {(step.device, step.dtype, step.reason) for step in plan} == {("cpu", np.dtype(np.float32), "")}
    assert plan.arena_bytes >= 3 * 16 * 4
    assert f"{len(plan)} steps for 4 nodes" in str(plan)


def test_a_plan_follows_the_shapes_that_ran_last():
    model = tolva.Model(perceptron(), optimize=False)
    assert (len(model.plan), model.plan.arena_bytes) == (4, 0)
    for rows in (100, 3, 100):
        model(random(rows, 8))
        assert model.plan.steps[0].flops == 2 * rows * 8 * 16


def test_a_profile_has_each_steps_costs():
    model = tolva.Model(perceptron(), optimize=False)
    profile = model.profile({"x": X}, runs=3)
    assert [step.name for step in profile] == [step.name for step in model.plan]
    first = profile.steps[0]
    assert (first.shape, first.flops, first.bytes) == ((3, 16), 2 * 3 * 8 * 16, 4 * (3 * 8 + 8 * 16 + 3 * 16))
    assert first.gflops == pytest.approx(first.flops / first.seconds / 1e9)
    assert "median of 3" in str(profile)
    assert sum(map(len, profile.by_type().groups.values())) == 4
    assert "Softmax" in str(profile.by_type())
    with pytest.raises(tolva.ConfigError, match="runs"):
        model.profile([X], runs=0)


def test_a_profile_measures_steps_that_data_sizes():
    x = np.float32([0, 2, 0, 3])
    (step,) = tolva.Model(parse_model("y = NonZero(x)", {"x": x})).profile([x], runs=1)
    assert (step.shape, step.bytes) == ((1, 2), 4 * 4 + 2 * 8)


def test_a_model_without_steps_has_reports():
    model = tolva.Model(parse_model("", {"x": X}, ["x"]))
    assert "0 steps" in str(model.plan)
    assert len(model.profile([X])) == 0


def test_a_trace_nests_the_steps_in_their_runs(tmp_path):
    tolva.Model(perceptron(), optimize=False).profile([X], runs=2).save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["cat"] for event in events] == ["run", "MatMul", "Relu", "MatMul", "Softmax"] * 2
    run, *steps = events[5:]
    edges = [run["ts"], *(edge for step in steps for edge in (step["ts"], step["ts"] + step["dur"]))]
    assert np.diff([*edges, run["ts"] + run["dur"]]).min() > -1e-6


def test_names_from_a_model_stay_text(tmp_path):
    from matplotlib.figure import Figure

    proto = parse_model("y = Relu(x)", {"x": X})
    proto.graph.name = proto.graph.node[0].name = HOSTILE
    model = tolva.Model(proto)
    profile = model.profile([X], runs=1)
    for report in (model, model.plan, profile):
        assert "&lt;b&gt;" in report._repr_html_()
        assert "<b>" in repr(report)
        assert "\x1b" not in repr(report) + report._repr_html_()
    axes = profile.plot(ax=Figure().subplots())
    axes.figure.savefig(tmp_path / "profile.png")
    assert axes.patches[0].get_width() == pytest.approx(profile.steps[0].seconds * 1e3)
