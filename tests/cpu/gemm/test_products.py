"""Whatever the operator, the type and the form of B, the product layer gives NumPy's result on any threads.

The operands are small whole numbers, whose sums are exact in every type, so results must be equal.
"""

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import node_model
from tolva import ops

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int32, np.int64, np.uint32]
ROWS = [1, 2, 3, 5, 12, 13, 50, 210]
COLUMNS = [1, 2, 7, 8, 16, 33, 64, 150]
DEPTHS = [1, 3, 31, 32, 70, 1100]
CONTEXTS = [tolva.Context(threads=threads) for threads in (1, 3)]


def whole_numbers(generator, *shape):
    return generator.integers(-2, 3, shape)


def check(op, inputs, expected, **options):
    source, feed = node_model(op, inputs, **options)
    for context in CONTEXTS:
        np.testing.assert_array_equal(tolva.Model(source, context).run(feed)[0], expected, strict=True)


def rounded(exact, dtype):
    return exact.astype(dtype) if np.issubdtype(dtype, np.integer) else exact.astype(np.float64).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_stacks_of_any_size(dtype):
    generator = np.random.default_rng(0)
    for _ in range(25):
        rows, columns, depth = (int(generator.choice(sizes)) for sizes in (ROWS, COLUMNS, DEPTHS))
        stacks = [[(), ()], [(3,), ()], [(), (2,)], [(2, 1), (3,)], [(5, 4), (5, 4)]][generator.integers(5)]
        rows = min(rows, 13) if stacks[1] else rows
        a, b = (
            whole_numbers(generator, *stacks[0], rows, depth),
            whole_numbers(generator, *stacks[1], depth, columns),
        )
        constant = [(), (0,), (1,)][generator.integers(3)]
        check("MatMul", [a.astype(dtype), b.astype(dtype)], rounded(a @ b, dtype), constant=constant)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_form_of_gemm(dtype):
    generator = np.random.default_rng(1)
    for _ in range(30):
        rows, columns, depth = (int(generator.choice(sizes)) for sizes in (ROWS, COLUMNS, DEPTHS))
        a, b = whole_numbers(generator, rows, depth), whole_numbers(generator, depth, columns)
        c = whole_numbers(generator, *[(), (columns,), (rows, 1), (rows, columns)][generator.integers(4)])
        alpha, beta = [(1, 1), (1, 1), (2, 1), (3, 0), (1, 2)][generator.integers(5)]
        if dtype == np.uint32 and (alpha, beta) != (1, 1):
            a, b, c = np.abs(a), np.abs(b), np.abs(c)  # Scaled integers go through float64, and do not wrap.
        trans_a, trans_b = generator.integers(2, size=2).tolist()
        inputs = [
            np.array(x, order="C").astype(dtype) for x in (a.T if trans_a else a, b.T if trans_b else b, c)
        ]
        attributes = {"alpha": float(alpha), "beta": float(beta), "transA": trans_a, "transB": trans_b}
        constant = [(), (1,), (1, 2)][generator.integers(3)]
        check("Gemm", inputs, rounded(alpha * (a @ b) + beta * c, dtype), constant=constant, **attributes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "columns"), [(1, 300), (100, 1), (14, 70)])
@pytest.mark.parametrize("constant", [(), (1,)])
def test_products_deeper_than_one_chain(dtype, rows, columns, constant):
    generator = np.random.default_rng(2)
    a, b = whole_numbers(generator, rows, 8300), whole_numbers(generator, 8300, columns)
    check("MatMul", [a.astype(dtype), b.astype(dtype)], rounded(a @ b, dtype), constant=constant)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("block", [16, 1024])
@pytest.mark.parametrize("rows", [1, 3, 9])
def test_deep_blocks_of_codes(dtype, block, rows):
    generator = np.random.default_rng(3)
    depth, columns = 9 * 1024, 21
    a = whole_numbers(generator, rows, depth)
    codes = generator.integers(127, 130, (columns, depth // block, block), np.uint8)
    scales = generator.integers(1, 3, (columns, depth // block, 1))
    b = ((codes.astype(np.int64) - 128) * scales).reshape(columns, depth).T
    inputs = [a.astype(dtype), codes, scales.ravel().astype(dtype)]
    attributes = {"K": depth, "N": columns, "bits": 8, "block_size": block}
    check("MatMulNBits", inputs, rounded(a @ b, dtype), constant=(1, 2), domain="com.microsoft", **attributes)


def test_a_constant_of_doubles_is_packed_and_held_once():
    weights = np.random.default_rng(4).standard_normal((256, 128))
    x = ops.Data("x", shape=[4, 256], dtype="float64")
    plan = tolva.Model(tolva.Graph("net", [x], [x @ weights])).plan
    assert (plan.steps[0].kernel, plan.weight_bytes) == ("packed weights", weights.nbytes)
