"""A declared format is honoured, never misread."""

import numpy as np
import pytest

import tolva
from tests.graph.test_builder import run
from tests.support import assert_close, random
from tolva import ops

IMAGE = random(2, 4, 4, 4)  # Every axis but the first has one size, so a misreading raises no error.
FILTERS = random(4, 4, 3, 3, seed=1)
BIAS = random(4)
LAST = IMAGE.transpose(0, 2, 3, 1).copy()


@pytest.fixture(scope="module")
def expected():
    x = ops.Data("x", IMAGE.shape)
    return run([x], [ops.Conv(x, FILTERS, BIAS, pads=[1] * 4)], IMAGE)[0]


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x,
        lambda x: x * 1,
        lambda x: x[:, :4],
        lambda x: ops.Concat(x[:1], x[1:], axis=0),
        lambda x: x[..., [0, 1, 2, 3]],
        lambda x: x @ np.eye(4, dtype=np.float32),
        lambda x: ops.ScatterND(x, [[0]], x[:1]),
    ],
)
def test_channels_last_operands_are_transposed(expected, between):
    x = ops.Data("x", LAST.shape, format="NHWC")
    filters = ops.Const(FILTERS.transpose(2, 3, 1, 0), format="HWCN")
    conv = ops.Conv(between(x), filters, ops.Const(BIAS, format="NCHW"), pads=[1] * 4)
    assert conv.format == "NCHW"
    assert_close(run([x], [conv], LAST)[0], expected)
    assert_close(tolva.Model(tolva.load(tolva.Graph("g", [x], [conv]).to_onnx()))(LAST), expected)


def test_descriptions_give_formats(expected):
    x = ops.Data("x", LAST.shape)
    conv = ops.Conv(name="conv", pads=[1] * 4).set_input_X(x).set_input_W(FILTERS).set_input_B(BIAS)
    conv.update_input_desc_X(format="NHWC").update_output_desc_Y(format="NHWC", shape=[2, -1, -1, 4])
    assert_close(run([x], [conv], LAST)["conv"], expected.transpose(0, 2, 3, 1))


def test_operands_in_two_formats_meet_in_the_first():
    x = ops.Data("x", LAST.shape, format="NHWC")
    assert_close(run([x], [x + ops.Const(BIAS, format="NCHW")], LAST)[0], LAST + BIAS)


def test_a_short_shape_is_read_by_its_format():
    x, bias = ops.Data("x", IMAGE.shape, format="NCHW"), ops.Data("bias", [4], format="NCHW")
    assert (bias.shape, ops.Const(np.ones((5, 6)), format="NHWC").shape) == ((1, 4, 1, 1), (1, 5, 6, 1))
    model = tolva.Model(tolva.Graph("g", [x, bias], [x + bias]))
    for fed in (BIAS, BIAS.reshape(1, 4, 1, 1)):
        assert_close(model(IMAGE, fed), IMAGE + BIAS[:, None, None])


def test_a_branch_honours_the_format_of_what_it_captures(expected):
    x, flag = ops.Data("x", LAST.shape, format="NHWC"), ops.Data("flag", [], "bool")
    branch = tolva.Graph("branch", outputs=[ops.Conv(x, FILTERS, BIAS, pads=[1] * 4)])
    chosen = ops.If(flag, then_branch=branch, else_branch=branch)
    assert_close(run([x, flag], [chosen], LAST, np.array(True))[0], expected)
