"""The judge accepts rounding, and refuses each kind of wrong result that it is there to find."""

import contextlib

import numpy as np
import onnx
import pytest

import tolva
from tests.random_graphs.generate import generate
from tests.random_graphs.judge import Judge, OutOfBoundsError
from tests.support import parse_model, random, run_oracle

NAN, INF = np.nan, np.inf


class Graph:
    """A few nodes from x to y, and what ONNX Runtime makes of them."""

    def __init__(self, text, x, **constants):
        self.feed = {"x": x}
        self.model = parse_model(text, self.feed, constants=constants)
        (self.y,) = run_oracle(self.model, self.feed)

    def accepts(self, y, narrowed=None, int8=False, **glimpses):
        try:
            Judge(self.model, narrowed, int8).check(self.feed, {"y": np.asarray(y, self.y.dtype)}, glimpses)
        except OutOfBoundsError:
            return False
        return True

    def accepts_one(self, index, value):
        y = self.y.copy()
        y[index] = value
        return self.accepts(y)


def causal_filter(x, weights=None):
    return Graph("y = Conv<pads=[2,0]>(x, w)", x, w=random(4, 8, 3) if weights is None else weights)


def test_an_outlier_excuses_only_the_windows_that_hold_it():
    x = random(1, 8, 20)
    x[0, 0, 10] = 1e9
    graph = causal_filter(x)
    for step in range(20):
        assert graph.accepts_one((0, 0, step), graph.y[0, 0, step] + 16) == (step in (10, 11, 12))
    assert not graph.accepts_one((0, 0, 9), graph.y[0, 0, 9] + 1e-3)


def test_a_nan_must_be_in_the_windows_that_hold_it_and_in_no_others():
    x = random(1, 8, 20)
    x[0, 0, 10] = NAN
    graph = causal_filter(x)
    assert graph.accepts(graph.y)
    assert not graph.accepts_one((0, 0, 9), NAN)
    assert not graph.accepts_one((0, 0, 10), 0)


def test_an_empty_window_gives_exactly_zero():
    x = random(1, 8, 20)
    x[..., 5:12] = 0
    graph = causal_filter(x)
    assert graph.accepts(graph.y)
    assert not graph.accepts_one((0, 0, 9), 1e-30)


def test_whole_numbers_cancel_exactly_and_others_need_not():
    x = np.full((1, 8, 20), 3, np.float32)
    slope = np.tile(np.float32([-1, 0, 1]), (4, 8, 1))
    assert not causal_filter(x, slope).accepts_one((0, 0, 9), 1e-6)
    assert causal_filter(x, slope * 0.3).accepts_one((0, 0, 9), 1e-6)


def test_int8_excuses_its_rounding_but_not_a_wrong_scale():
    graph = Graph("y = MatMul(x, w)", random(4, 32), w=random(32, 8))
    rounded = tolva.Model(graph.model, precision="int8")(**graph.feed)
    assert not graph.accepts(rounded)
    assert graph.accepts(rounded, int8=True)
    assert not graph.accepts(rounded * 1.25, int8=True)


def test_an_offset_that_rounds_must_round():
    x, identity = np.float32([[0.3, 1.7, -2.2]]), np.eye(3, dtype=np.float32)
    text = "p = MatMul(x, w)  t = Add(p, c)  y = Sub(t, c)"
    graph = Graph(text, x, w=identity, c=np.float32(1.5 * 2**23))
    assert graph.accepts([[0, 2, -2]])
    assert not graph.accepts(x)
    assert Graph(text, x, w=identity, c=np.float32(100)).accepts(x)


def test_a_subnormal_power_may_not_be_flushed():
    graph = Graph("t = Exp(x)  y = Log(t)", np.float32([-95, -120]))
    assert graph.accepts([-95, -INF])
    assert not graph.accepts([-INF, -INF])


def test_a_deep_sum_must_be_blocked():
    x = np.full(100_000, 0.1, np.float32)
    graph = Graph("y = ReduceSum<keepdims=0>(x)", x)
    assert graph.accepts(x.reshape(-1, 250).cumsum(1)[:, -1].sum())
    assert not graph.accepts(x.cumsum()[-1])


def test_a_float16_file_may_round_inside_but_overflows_only_where_the_user_asks():
    text = "s = Mul(x, x)  t = ReduceSum(s)  l = Sqrt(t)  y = Div(x, l)"
    graph = Graph(text, np.full(1536, 8, np.float16))
    assert graph.accepts(graph.y) and graph.accepts(np.nextafter(graph.y, np.float16(1)))
    assert not graph.accepts(graph.y * 0)
    assert not graph.accepts(graph.y * 0, t=np.float16([INF]))
    assert graph.accepts(graph.y * 0, narrowed="precision")


@pytest.mark.parametrize(
    ("text", "x", "right", "wrong"),
    [
        ("y = Relu(x)", NAN, [NAN], [0, INF]),
        ("y = Tanh(x)", -INF, [-1], [NAN, -INF]),
        ("y = Sub(x, x)", INF, [NAN], [0, INF]),
        ("y = Mul(x, x)", -INF, [INF], [NAN, -INF, 3e38]),
        ("y = Mul(x, x)", 1e30, [INF], [NAN, 3e38]),
        ("t = Mul(x, x)  y = Sqrt(t)", 1e30, [INF, 1e30], [NAN, 1e29]),
        ("y = ReduceMax(x)", NAN, [NAN, 0], []),
        ("t = Tanh(x)  y = Floor(t)", 20, [0, 1], [-1, 2, NAN]),
        ("t = Tanh(x)  y = Floor(t)", 2, [0], [1]),
    ],
)
def test_what_an_element_may_be(text, x, right, wrong):
    graph = Graph(text, np.float32([x]))
    assert [y for y in right + wrong if graph.accepts([y])] == right


def test_a_glimpse_is_checked_and_settles_what_follows():
    graph = Graph("t = Tanh(x)  y = Floor(t)", np.float32([20]))
    assert graph.accepts([1], t=np.float32([1]))
    assert not graph.accepts([0], t=np.float32([1]))
    assert not graph.accepts([0], t=np.float32([0.99]))


def all_tensors(case):
    return [name for node in case.model.graph.node for name in node.output]


def test_onnxruntime_is_within_bounds_but_for_its_known_shortcuts():
    """So the rules say what ONNX means, and do not merely repeat tolva."""
    # Its sigmoid, tanh and softmax are not accurate near 0, its deepest sums drift, and its products of bytes
    # saturate on AVX2. A recurrence or a body may hold any of these.
    shortcuts = {"Sigmoid", "Tanh", "Softmax", "LSTM", "GRU", "If", "Loop", "MatMul", "Gemm", "ReduceL2"}
    shortcuts |= {"MatMulInteger", "QLinearMatMul", "QLinearConv"}
    accepted = 0
    for case in map(generate, range(100)):
        names = all_tensors(case)
        case.model.graph.ClearField("output")
        case.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        results = None
        with contextlib.suppress(Exception):  # It lacks kernels for some types.
            results = dict(zip(names, run_oracle(case.model, case.feed), strict=True))
        # It overflows in float16 where an inner tensor is an output.
        if results is None or any(array.dtype == np.float16 for array in results.values()):
            continue
        try:
            Judge(case.model).check(case.feed, results)
            accepted += 1
        except OutOfBoundsError as error:
            assert error.op in shortcuts, f"seed {case.seed}: {error}"
    assert accepted >= 60


def test_one_element_of_a_random_graph_that_is_off_by_a_thousandth_is_nearly_always_found():
    found = []
    for case in map(generate, range(40)):
        if case.divides_by_zero:
            continue
        tensors = dict(tolva.Model(case.model, optimize=False).run(case.feed, all_tensors(case)).items())
        judge, choose = Judge(case.model), np.random.default_rng(case.seed).choice
        for name in choose(list(tensors), 3):
            array = tensors[name].copy()
            places = np.flatnonzero(np.isfinite(array) & (array != 0))
            if array.dtype == np.float32 and places.size:
                array.flat[choose(places)] *= 0.999
                try:
                    judge.check(case.feed, tensors | {name: array})
                    found.append(False)
                except OutOfBoundsError as error:
                    found.append(error.tensor == name)
    assert len(found) > 50 and np.mean(found) > 0.9
