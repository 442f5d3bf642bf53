"""OpenCL keeps the CPU's promises about long sums, subnormal results and integer division."""

import numpy as np
import pytest

import tolva
from tests.cpu.elementwise.test_integer_division import check_zero_divisor
from tests.cpu.test_long_sums import check_error
from tests.support import node_model, parse_model

SUMS = ["matmul", "matmul-row", "conv-window", "pool", "attention-prompt"]
SUMS += ["reduce-sum-columns", "softmax-columns", "layer-norm"]


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_is_within_a_few_roundings(name, opencl):
    check_error(name, opencl)


def test_exponentials_keep_their_subnormal_results(opencl):
    x = np.float32([0, -87.2, -95, -102])
    text = "e = Exp(x)  s = Sigmoid(x)  p = Softplus(x)  m = Softmax(x)"
    for result in tolva.Model(parse_model(text, {"x": x}, "espm"), opencl).run([x]):
        np.testing.assert_allclose(result[1:], np.exp(x[1:].astype(np.float64)), rtol=1e-6, atol=1.5e-45)


@pytest.mark.parametrize("constant", [(), (1,)])
def test_integer_division_by_zero_is_a_run_error(constant, opencl):
    check_zero_divisor("Div", {}, "int32", opencl, constant)
    source, feed = node_model("Div", [np.int32([[7, -(2**31)]] * 2), np.int32([-2, -1])], constant=constant)
    model = tolva.Model(source, opencl)
    assert model.run(feed)[0].tolist() == [[-3, -(2**31)]] * 2
    assert {step.device for step in model.plan.steps} == {"opencl"}
