"""Einsum, Det and GroupedMatMul."""

import numpy as np
import pytest

import tolva
from tests.support import assert_close, check_node, random, run_node


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 50, 16), (2, 3, 70, 16)]),
        ("bqhd,bkhd->bhqk", [(2, 50, 3, 16), (2, 70, 3, 16)]),
        ("bchw,bqc->bqhw", [(2, 20, 9, 50), (2, 400, 20)]),
        ("...ij, ...jk", [(4, 1, 5, 6), (3, 6, 7)]),
        ("...ii->...i", [(3, 5, 5)]),
        ("aB", [(3, 5)]),
        ("ij,jk,kl->li", [(9, 20), (20, 30), (30, 7)]),
        ("ij,kl->", [(90, 20), (30, 70)]),
        ("ij,jk->ik", [(4, 0), (0, 5)]),
        ("ij,ij->i", [(4, 1), (4, 5)]),
        (",i", [(), (5,)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_equations(equation, shapes, dtype):
    inputs = [np.asarray(random(*shape, seed=index) * 4).astype(dtype) for index, shape in enumerate(shapes)]
    expected = np.einsum(equation, *(x.astype(np.float64) for x in inputs)).astype(dtype)
    check_node("Einsum", inputs, equation=equation, expected=[expected])


def test_random_equations_are_exact_on_whole_numbers():
    generator = np.random.default_rng(0)
    for _ in range(200):
        sizes = dict(zip("abcde", generator.choice([1, 2, 3, 5, 9], 5), strict=True))
        terms = [
            "".join(generator.choice(list(sizes), generator.integers(5)))
            for _ in range(generator.integers(1, 4))
        ]
        letters = [letter for letter in generator.permutation(list(sizes)) if letter in "".join(terms)]
        equation = f"{','.join(terms)}->{''.join(letters[: generator.integers(5)])}"
        dtype = generator.choice(["float32", "float64", "int64"])
        inputs = [
            generator.integers(-2, 3, [sizes[letter] for letter in term]).astype(dtype) for term in terms
        ]
        assert_close(run_node("Einsum", inputs, equation=equation)[0], np.einsum(equation, *inputs), 0)


@pytest.mark.parametrize(
    "equation", ["ij", "ij,jk,k", "ij,jk->x", "ij,jk->ii", "i,jk", "i.j,jk", "ij,kj", "ii,jk"]
)
def test_a_bad_equation_is_quoted(equation):
    with pytest.raises(tolva.Error, match=f"equation '{equation}'"):
        run_node("Einsum", [random(2, 3), random(3, 4)], equation=equation)


def test_determinants():
    x = random(5, 12, 12)
    x[0, :, 3] = 0
    check_node("Det", [x], expected=[np.linalg.det(x.astype(np.float64)).astype(np.float32)])
    check_node("Det", [np.diag([1e200, 1e200, 1e-200, -1e-200])], expected=[-1.0])


@pytest.mark.parametrize("transposed", [0, 1])
def test_each_row_meets_its_groups(transposed):
    x, weights, bias = random(60, 24), random(5, 24, 70), random(5, 70)
    groups = np.random.default_rng(0).integers(0, 4, (60, 2))
    expected = np.einsum("mk,mskn->msn", x, weights[groups]) + bias[groups]
    inputs = [x, weights.swapaxes(1, 2) if transposed else weights, groups, bias]
    check_node("GroupedMatMul", inputs, transB=transposed, opset=29, expected=[expected])
