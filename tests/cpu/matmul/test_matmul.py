import numpy as np
import pytest

import tolva
from tests.support import assert_close, check_model, check_node, node_model, parse_model, random, run_node

CONSTANT_OR_FED = pytest.mark.parametrize("constant", [(), (1, 2)], ids=["fed", "constant"])


@CONSTANT_OR_FED
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 768), (768, 1000)),
        ((197, 384), (384, 257)),
        ((13, 2500), (2500, 70)),
        ((3, 17, 40), (40, 24)),
        ((2, 12, 9, 32), (2, 12, 32, 9)),
        ((2, 3, 1, 50), (2, 3, 50, 64)),
        ((2, 1, 5, 7), (3, 7, 19)),
        ((2, 3, 5, 7), (2, 1, 7, 19)),
        ((5, 7), (3, 7, 19)),
        ((7,), (3, 7, 19)),
        ((3, 5, 7), (7,)),
        ((7,), (7,)),
        ((5, 1), (1, 32)),
    ],
)
def test_matmul_matches_numpy(a, b, constant):
    a, b = random(*a), random(*b, seed=1)
    expected = np.matmul(a, b, dtype=np.float64).astype(np.float32)
    check_node("MatMul", [a, b], constant=constant, expected=[expected])


@CONSTANT_OR_FED
@pytest.mark.parametrize(
    ("a", "b"),
    [((16, 0), (0, 16)), ((0, 2), (2,)), ((3, 2), (2, 0)), ((0, 3, 2), (2, 4)), ((2, 3, 0), (2, 0, 4))],
)
def test_empty_sizes_give_zeros_or_nothing(a, b, constant):
    a, b = random(*a), random(*b)
    check_node("MatMul", [a, b], constant=constant, expected=[a @ b])


@pytest.mark.parametrize("a_order", ["0,1,2", "1,0,2", "0,2,1", "2,1,0"])
@pytest.mark.parametrize("b_order", ["0,1,2", "1,0,2", "0,2,1", "2,1,0"])
def test_operands_may_be_transposed_views(a_order, b_order):
    text = f"p = Transpose<perm=[{a_order}]>(a)  q = Transpose<perm=[{b_order}]>(b)  y = MatMul(p, q)"
    feed = {"a": random(16, 16, 16), "b": random(16, 16, 16, seed=1)}
    check_model(parse_model(text, feed), feed)


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64, np.uint32, np.uint64])
def test_doubles_are_precise_and_integers_wrap(dtype):
    a, b = (np.abs(random(*shape, dtype=np.float64) * 1e5).astype(dtype) for shape in [(2, 5, 9), (9, 4)])
    check_node("MatMul", [a, b], expected=[a @ b], tolerance=1e-13)


def test_float16_sums_in_float32():
    a, b = np.ones((2, 4100), np.float16), np.ones((4100, 3), np.float16)
    check_node("MatMul", [a, b], constant=(1,), expected=[np.full((2, 3), 4100, np.float16)], tolerance=0)


@CONSTANT_OR_FED
@pytest.mark.parametrize("c", [None, (), (1,), (21,), (1, 21), (14, 1), (14, 21)])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, -2.0)])
def test_gemm_scales_and_broadcasts_c(c, alpha, beta, constant):
    inputs = [random(14, 9), random(9, 21), None if c is None else random(*c)]
    check_node("Gemm", inputs, constant=constant, alpha=alpha, beta=beta)


@CONSTANT_OR_FED
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 1), (1, 0), (1, 1)])
def test_gemm_transposes_its_operands(trans_a, trans_b, dtype, constant):
    a, b = random(30, 50, dtype=dtype), random(50, 70, dtype=dtype)
    inputs = [a.T.copy() if trans_a else a, b.T.copy() if trans_b else b, random(70, dtype=dtype)]
    check_node("Gemm", inputs, constant=constant, transA=trans_a, transB=trans_b)


def test_gemm_with_beta_zero_ignores_a_nan_in_c():
    a, b = random(3, 4), random(4, 5)
    assert_close(run_node("Gemm", [a, b, np.full(5, np.nan, np.float32)], beta=0.0)[0], a @ b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bias_residual_and_activation_follow_the_product(dtype):
    feed = {"x": random(2, 33, 48, dtype=dtype), "skip": random(2, 33, 40, dtype=dtype)}
    constants = {"w": random(48, 40, dtype=dtype), "b": random(40, dtype=dtype)}
    text = "p = MatMul(x, w)  q = Add(p, b)  r = Add(q, skip)  y = Tanh(r)"
    check_model(parse_model(text, feed, constants=constants), feed)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("MatMul", [(2, 3), (4, 5)], "A has 3 columns, but B has 4 rows"),
        ("MatMul", [(2, 2, 3), (5, 3, 4)], "batch axes"),
        ("MatMul", [(), (3,)], "a scalar is no matrix"),
        ("Gemm", [(2, 3), (3, 4), (3,)], "does not broadcast"),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_sizes_that_do_not_fit_are_refused(op, shapes, message, symbolic):
    model, feed = node_model(op, [random(*shape) for shape in shapes], symbolic=symbolic)
    with pytest.raises(tolva.Error, match=message):
        tolva.Model(model).run(feed)


@pytest.mark.parametrize("count", [2, 3, 12, 70])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_stack_gives_the_same_bits_on_any_number_of_threads(count, dtype):
    a, b = random(count, 50, 130).astype(dtype), random(count, 130, 90, seed=1).astype(dtype)
    x, y = (tolva.ops.Data(name, shape=v.shape, dtype=dtype) for name, v in (("a", a), ("b", b)))
    graph = tolva.Graph("stack", [x, y], [tolva.ops.MatMul(x, y)])
    one, *others = (tolva.Model(graph, tolva.Context(threads=threads))(a, b) for threads in (1, 2, 8, 20))
    np.testing.assert_allclose(one, a.astype(np.float64) @ b.astype(np.float64), rtol=1e-3, atol=1e-3)
    for other in others:
        np.testing.assert_array_equal(other, one)


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("depth", [31, 77, 8300])
def test_a_few_rows_of_doubles_times_a_transposed_matrix(rows, depth):
    a, b, c = (random(*shape).astype(np.float64) for shape in ((rows, depth), (70, depth), (70,)))
    check_node("Gemm", [a, b, c], transB=1, expected=[a @ b.T + c])
