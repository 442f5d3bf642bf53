"""Awkward values at run time, in the vector paths too."""

import ctypes
import ctypes.util
import platform

import numpy as np
import pytest

import tolva
from tests.support import assert_close, node_model, parse_model, random

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 1.5, -0.5])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# As the specification writes them.
ACTIVATIONS = {
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x: np.clip(x, -1, 6),
    "LeakyRelu": lambda x: np.where(x < 0, 0.01 * x, x),
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Sin": np.sin,
    "Round": np.round,
}
PRODUCERS = {"Identity(x)": None, "MatMul(x, w)": (1, 37), "Conv(x, w)": (37, 1, 1, 1)}


@pytest.mark.parametrize("op", ACTIVATIONS)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_nans_and_infinities_pass_through_activations_fused_or_not(op, producer):
    x = np.tile(SPECIAL, 15).reshape(1, 1, -1, 1)
    constants = {
        "w": np.ones(PRODUCERS[producer] or (), np.float32),
        "low": np.float32(-1),
        "high": np.float32(6),
    }
    text = f"p = {producer}  y = {op}(p{', low, high' * (op == 'Clip')})"
    y = tolva.Model(parse_model(text, {"x": x}, constants=constants))(x)
    with np.errstate(all="ignore"):
        assert_close(y, np.broadcast_to(ACTIVATIONS[op](x), y.shape))


ROWS = {
    "ReduceSum(x, last)": lambda x: x.sum(-1, keepdims=True),
    "ReduceMax(x, last)": lambda x: x.max(-1, keepdims=True),
    "ReduceMin(x, last)": lambda x: x.min(-1, keepdims=True),
    "Softmax(x)": lambda x: (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True),
    "LayerNormalization(x, ones)": lambda x: ((x.T - x.mean(-1)) / np.sqrt(x.var(-1) + 1e-5)).T,
    "MatMul(x, w)": lambda x: (x[:, :, None] * random(67, 19)).sum(1),
}


@pytest.mark.parametrize("call", ROWS)
def test_a_nan_or_an_infinity_reaches_its_own_row_and_no_other(call):
    x = random(4 * 67, 67)
    for index in range(4 * 67):
        x[index, index // 4] = SPECIAL[index % 4]
    constants = {"last": np.int64([-1]), "ones": np.ones(67, np.float32), "w": random(67, 19)}
    with np.errstate(all="ignore"):
        expected = ROWS[call](x)
    assert_close(tolva.Model(parse_model(f"y = {call}", {"x": x}, constants=constants))(x), expected)


@pytest.mark.parametrize("index", [5, -6, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
@pytest.mark.parametrize("constant", [(), (0,), (0, 1, 2)])
def test_an_index_out_of_range_is_a_run_error(op, index, constant):
    indices = np.zeros((67, 1), np.int64)
    indices[40] = index
    source, feed = node_model(
        op, [random(5, 1), indices] + [random(67, 1)] * ("Scatter" in op), constant=constant
    )
    with pytest.raises(tolva.RunError, match=f"{op}.*{index}"):
        tolva.Model(source).run(feed)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="it knows their rounding modes")
def test_the_callers_rounding_mode_neither_changes_nor_matters():
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    x = random(200, 300)
    constants = {"w": random(300, 70), "three": np.float32(3)}
    source = parse_model("v = Div(w, three)  p = MatMul(x, v)  y = Div(p, three)", {"x": x}, ["y"], constants)
    expected = tolva.Model(source)(x)
    library.fesetround(upward)
    try:
        actual = tolva.Model(source, tolva.Context(threads=2))(x)
        mode = library.fegetround()
        rounds_up = float(x[0, 0]) + 1e-300 > float(x[0, 0])
    finally:
        library.fesetround(0)
    assert (mode, rounds_up) == (upward, True)
    assert actual.tobytes() == expected.tobytes()
