"""Sums of very many terms keep their digits. One chain of additions would be off by 1e-5 at this depth."""

import numpy as np
import pytest

import tolva
from benchmarks.suites import long_sums
from tests.support import assert_close, check_model, parse_model, random

CASES = long_sums.cases_of(1 << 17)
DEEP = 8192 + 517


def check_error(name, context):
    case = CASES[name]
    model, feed, exact = long_sums.prepare(case)
    result = long_sums.run_tolva(case, model, feed, context)
    # Around a large mean, one rounding of that mean is all that may be lost.
    bound = 4 * np.finfo(case.dtype).eps if case.mean == 1 else np.spacing(np.float32(case.mean))
    assert long_sums.error(result, exact) < bound
    return case, model, feed, result


@pytest.mark.parametrize("name", CASES)
def test_a_long_sum_is_within_a_few_roundings_on_any_number_of_threads(name):
    case, model, feed, alone = check_error(name, tolva.Context(threads=1))
    assert long_sums.run_tolva(case, model, feed, tolva.Context(threads=3)).tobytes() == alone.tobytes()


@pytest.mark.parametrize(("rows", "columns"), [(1, 300), (2, 3), (7, 12), (30, 83)])
@pytest.mark.parametrize("stored", ["", "bc"])
def test_a_deep_product_keeps_its_bias_residual_and_activation(rows, columns, stored):
    depth = DEEP + 3 if stored or rows != 7 else 70_001
    arrays = {
        "a": random(rows, depth),
        "b": random(depth, columns),
        "c": random(columns),
        "r": random(rows, columns),
    }
    feed = {name: array for name, array in arrays.items() if name not in stored}
    text = "p = MatMul(a, b)  q = Add(p, c)  s = Add(q, r)  y = Relu(s)"
    check_model(parse_model(text, feed, constants={name: arrays[name] for name in stored}), feed)


@pytest.mark.parametrize(("channels", "side", "outputs"), [(1000, 3, 20), (400, 5, 2), (3, 61, 4)])
def test_a_deep_convolution_leaves_out_its_padding(channels, side, outputs):
    feed = {"x": random(1, channels, 5, 6)}
    text = f"y = Conv<pads={[side // 2] * 4}>(x, w, b)"
    constants = {"w": random(outputs, channels, side, side), "b": random(outputs)}
    check_model(parse_model(text, feed, constants=constants), feed)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("rows", [1, 5])
def test_block_weights_are_summed_in_blocks_too(weights, rows):
    # Every block of weights is the same, so the deep product is a multiple of a shallow one.
    x, w = 1 + abs(random(rows, 256)), 1 + abs(random(256, 256))

    def multiply(repeats):
        feed = {"x": np.tile(x, repeats)}
        model = parse_model(
            "y = MatMul(x, w)", feed, constants={"w": np.tile(w[:, : 256 // min(repeats, 16)], (repeats, 1))}
        )
        built = tolva.Model(model, weights=weights)
        result = built.run(feed)[0][:, :16].astype(np.float64)
        assert weights in built.plan.steps[0].kernel
        return result

    np.testing.assert_allclose(multiply(2048), 2048 * multiply(1), rtol=4e-6)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_softmax_may_have_whole_pieces_masked(op, axis):
    x = 5 * random(4, 20_000)
    x[0, :17_000] = -np.inf
    x[1, 3] = np.nan
    x[2] = -np.inf
    with np.errstate(all="ignore"):
        expected = long_sums.softmax(x.astype(np.float64))
        expected = (expected if op == "Softmax" else np.log(expected)).astype(np.float32)
    feed = {"x": x if axis else x.T.copy()}
    actual = tolva.Model(parse_model(f"y = {op}<axis={axis}>(x)", feed)).run(feed)[0]
    np.testing.assert_allclose(actual if axis else actual.T, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "call", ["MatMul(x, w)", "ReduceSum(x, last)", "AveragePool<kernel_shape=[9000]>(x)"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_infinity_early_in_a_long_sum_stays_one(call, dtype):
    x = np.ones((1, 2, 9000), dtype)
    x[0, :, 5] = np.inf, -np.inf
    constants = {"w": np.ones((9000, 1), dtype), "last": np.int64([-1])}
    actual = tolva.Model(parse_model(f"y = {call}", {"x": x}, constants=constants))(x)
    assert_close(actual, x[..., 5:6])
