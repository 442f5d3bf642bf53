"""Every backend against the CPU."""

import numpy as np
import pytest

import tolva
from tests.devices.conformance import CASES
from tests.support import assert_close

IN_HALF = ["matmul", "conv", "depthwise", "chain", "layer norm", "attention", "resize"]
IN_HALF += ["batch norm", "rms norm", "group norm"]


def check(name, context, tolerance, **options):
    source, feed = CASES[name]
    model = tolva.Model(source, context, **options)
    for actual, expected in zip(model.run(feed), tolva.Model(source, optimize=False).run(feed), strict=True):
        assert_close(actual, expected, tolerance)
    return model.plan.steps


@pytest.mark.parametrize("name", CASES)
def test_opencl_agrees_with_the_cpu(name, opencl):
    assert {step.device for step in check(name, opencl, 1e-5)} == {"opencl"}


@pytest.mark.parametrize("name", IN_HALF)
def test_opencl_stores_float16(name, opencl):
    steps = check(
        name,
        opencl,
        1e-2,
        precision={f"type:{node.op_type}": "float16" for node in CASES[name][0].graph.node},
    )
    assert {step.device for step in steps} == {"opencl"}
    assert any(step.dtype == np.float16 for step in steps)


class Nested(tolva.Delegate):
    def supports(self, node):
        return True

    def compile(self, graph):
        return tolva.Model(graph)


@pytest.mark.parametrize("name", CASES)
def test_a_delegate_agrees_with_the_cpu(name):
    assert [step.device for step in check(name, tolva.Context([Nested()], strict=True), 1e-5)] == ["nested"]
