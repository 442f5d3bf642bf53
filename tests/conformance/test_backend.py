"""tolva.backend against the standard's node, simple and light-model cases."""

import fnmatch
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.backend.test.runner import Runner

import tolva
import tolva.backend
from tests.conformance.cases import light_cases, node_cases, simple_cases

REQUIRED_SHARE = 0.975
# Node by node, these round 1 + 3e-8 to 1 before they take its logarithm.
NEEDS_FUSION = re.compile("test_logsoftmax_small_log_probability_.*_expanded")
NODE_CASES = node_cases()
CASES = NODE_CASES | simple_cases() | light_cases()
LINES = Path(__file__).with_name("expected_failures.txt").read_text("utf-8").splitlines()
EXPECTED_FAILURES = dict(line.split(maxsplit=1) for line in LINES if line and not line.startswith("#"))


def reason_to_fail(name):
    return next(
        (why for pattern, why in EXPECTED_FAILURES.items() if fnmatch.fnmatchcase(name, pattern)), None
    )


def marked(name):
    why = reason_to_fail(name)
    failure = pytest.mark.xfail(reason=why, strict=True, raises=(tolva.Error, AssertionError, TypeError))
    return pytest.param(name, marks=[failure] if why else [])


@pytest.mark.parametrize("name", [marked(name) for name in sorted(CASES)])
def test_case(name):
    case = CASES[name]
    model = onnx.load_from_string(case.model)
    for optimize in (True, False) if name in NODE_CASES and not NEEDS_FUSION.match(name) else (True,):
        prepared = tolva.backend.prepare(model, optimize=optimize)
        for inputs, expected in case.data_sets:
            Runner.assert_similar_outputs(expected, prepared.run(inputs), case.rtol, case.atol)


def test_few_node_cases_are_expected_to_fail():
    passing = sum(reason_to_fail(name) is None for name in NODE_CASES)
    assert passing >= REQUIRED_SHARE * len(NODE_CASES)


def test_every_expected_failure_names_a_case():
    assert [pattern for pattern in EXPECTED_FAILURES if not fnmatch.filter(CASES, pattern)] == []


def test_one_node_runs_and_its_outputs_have_names():
    node = helper.make_node("Split", ["x"], ["left", "right"], num_outputs=2)
    outputs = tolva.backend.run_node(node, [np.arange(4)])
    assert (outputs[0].tolist(), outputs["right"].tolist()) == ([0, 1], [2, 3])
    with pytest.raises(tolva.InputError, match="the list has 2"):
        tolva.backend.run_node(node, [np.arange(4)] * 2)


def test_only_the_cpu_and_known_operators_are_compatible():
    model = onnx.load_from_string(CASES["test_relu"].model)
    assert tolva.backend.is_compatible(model)
    assert not tolva.backend.supports_device("CUDA")
    with pytest.raises(tolva.DeviceError, match="CUDA"):
        tolva.backend.prepare(model, "CUDA")
    with pytest.raises(TypeError, match="precison"):
        tolva.backend.prepare(model, precison="float16", rtol=1e-3)
    model.graph.node[0].op_type = "Nonesuch"
    assert not tolva.backend.is_compatible(model)
