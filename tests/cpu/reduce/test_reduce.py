import numpy as np
import pytest

import tolva
from tests.cpu.layouts import check_layouts
from tests.support import check_model, check_node, parse_model, random, run_node

FORMULAS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceL1": lambda x, **how: np.abs(x).sum(**how),
    "ReduceL2": lambda x, **how: np.sqrt((x * x).sum(**how)),
    "ReduceSumSquare": lambda x, **how: (x * x).sum(**how),
    "ReduceLogSum": lambda x, **how: np.log(x.sum(**how)),
    "ReduceLogSumExp": lambda x, **how: np.log(np.exp(x).sum(**how)),
}


@pytest.mark.parametrize("op", FORMULAS)
@pytest.mark.parametrize(("axes", "keepdims"), [((2, 3), 1), ((1,), 0), ((-1,), 0), ((0, 2), 0), (None, 1)])
def test_reductions_in_any_layout(op, axes, keepdims):
    x = random(2, 70, 13, 21) + 5
    expected = FORMULAS[op](x.astype(np.float64), axis=axes, keepdims=bool(keepdims)).astype(np.float32)
    check_layouts(op, [x, axes and np.int64(axes)], expected=[expected], keepdims=keepdims)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.int64, np.uint32, np.uint64])
@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2"])
def test_every_dtype(kind, dtype):
    op = "Reduce" + kind
    x = np.random.default_rng(0).integers(0 if np.dtype(dtype).kind == "u" else -4, 5, (3, 4, 5))
    expected = FORMULAS.get(op, np.prod)(x, axis=1, keepdims=True).astype(dtype)
    check_node(op, [x.astype(dtype)], expected=[expected], opset=11, axes=[1], tolerance=1e-3)


def test_large_integers_stay_exact():
    x = np.uint64([2**64 - 1, 2**63 + 1, 5])
    check_node("ReduceMax", [x], expected=[x[0]], keepdims=0)
    check_node("ArgMin", [x], expected=[np.int64(2)], keepdims=0)
    check_node("ReduceSum", [np.int64([2**60, 1])], expected=[np.int64(2**60 + 1)], keepdims=0)


@pytest.mark.parametrize("shape", [(3_000_000, 1), (300_000, 3)])
def test_a_long_sum_does_not_drift(shape):
    x = np.full(shape, 0.1, np.float32)
    check_node("ReduceMean", [x, np.int64([0])], expected=[x[:1]])


@pytest.mark.parametrize(
    ("op", "dtype", "value"),
    [
        ("ReduceSum", np.float32, 0),
        ("ReduceProd", np.float32, 1),
        ("ReduceMax", np.float32, -np.inf),
        ("ReduceLogSumExp", np.float32, -np.inf),
        ("ReduceMax", np.int8, -128),
        ("ReduceMin", np.int32, 2**31 - 1),
        ("ReduceMin", np.uint8, 255),
        ("ReduceMin", np.bool_, True),
    ],
)
def test_an_empty_set_gives_the_identity(op, dtype, value):
    check_node(op, [np.zeros((2, 0, 4), dtype), np.int64([1])], expected=[np.full((2, 1, 4), value, dtype)])


def test_no_axes_can_mean_none():
    x = random(3, 40)
    check_node("ReduceSum", [x], expected=[x], noop_with_empty_axes=1)
    check_node("ReduceSumSquare", [x, np.int64([])], expected=[x * x], noop_with_empty_axes=1)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_keep_a_nan(op, axis):
    x = random(83, 83)
    x[np.arange(80), np.arange(80)] = np.nan
    check_node(op, [x, np.int64([axis])], expected=[FORMULAS[op](x, axis=axis, keepdims=True)])


@pytest.mark.parametrize(("op", "formula"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize("last", [0, 1])
def test_positions_of_extremes(op, formula, dtype, last):
    x = np.rint(random(3, 75, 70) * 3).astype(dtype)
    if dtype != np.int8:
        x[0, 5, 7] = x[0, 60, 7] = np.nan
    expected = 74 - formula(x[:, ::-1], axis=1) if last else formula(x, axis=1)
    check_layouts(op, [x], expected=[expected], axis=1, keepdims=0, select_last_index=last)


def test_the_product_of_a_shape_is_known_without_running():
    feed = {"x": random(2, 3, 4)}
    text = "s = Shape(x)  n = ReduceProd(s)  y = Reshape(x, n)"
    model = check_model(parse_model(text, feed, shapes={"x": ["batch", 3, 4]}), feed)
    assert "ReduceProd" not in [step.type for step in model.plan.steps]


def test_bad_axes_are_refused():
    with pytest.raises(tolva.ShapeError, match="axis"):
        run_node("ReduceSum", [random(2, 3), np.int64([2])])
    with pytest.raises(tolva.ShapeError, match="no element to choose"):
        run_node("ArgMax", [random(0, 3)])
