"""Real models on OpenCL, and split among several devices."""

import pytest

import tolva
from benchmarks.models.cases import CASES
from tests.devices.requirements import require_opencl
from tests.models.oracle import assert_outputs_match
from tolva.delegates import OpenVINO

pytestmark = pytest.mark.all_models


def run_on(context, name):
    """Checks the case against the CPU, and gives the devices that it ran on."""
    case = CASES[name]
    model = tolva.Model(case.model(), context)
    assert_outputs_match(model.run(case.feed()), tolva.Model(case.model()).run(case.feed()), where=name)
    return {step.device for step in model.plan.steps}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.float_twin])
def test_all_tensor_arithmetic_runs_on_opencl(name):
    require_opencl()
    assert "opencl" in run_on(tolva.Context(["opencl"], strict=True), name)


class PoolsOnOpenVINO(OpenVINO):
    def supports(self, node):
        return node.type.endswith("Pool") and super().supports(node)


def test_a_model_is_split_three_ways():
    """The classifier has a kernel of the user's, which only the CPU runs."""
    require_opencl()
    context = tolva.Context([PoolsOnOpenVINO("CPU"), "opencl"])
    tolva.kernel("Gemm")(lambda a, b, c, **_: a @ b.T + c)
    try:
        assert run_on(context, "resnet18") == {"openvino", "opencl", "cpu"}
    finally:
        tolva.unregister("Gemm")
