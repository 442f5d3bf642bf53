"""Matrix products that round their activations as they run."""

import numpy as np
import pytest

import tolva
from tests.support import node_model, parse_model, random


def product(x, matrix, threads=2, **options):
    source, feed = node_model("MatMul", [x, matrix], constant=[1])
    model = tolva.Model(source, tolva.Context(threads=threads), precision="int8", **options)
    assert [step.dtype for step in model.plan] == ["int8"]
    return model(**feed)


@pytest.mark.parametrize("weights", [None, "int4", "int8:64", "int4:128"])
@pytest.mark.parametrize(
    "shape", [(300,), (1, 300), (7, 300), (2, 3, 50, 300), (0, 300), (2, 0, 300)], ids=str
)
def test_no_result_is_further_off_than_half_a_step_of_each_activation(shape, weights):
    x, matrix = random(*shape), random(300, 70, seed=1)
    stored = product(np.eye(300, dtype=np.float32), matrix, weights=weights).astype(np.float64)
    half_step = np.abs(x).max(axis=-1, keepdims=True) / 253
    actual = product(x, matrix, weights=weights)
    assert actual.shape == (*shape[:-1], 70)
    assert (np.abs(actual - x @ stored) <= half_step * np.abs(stored).sum(axis=0)).all()
    assert np.linalg.norm(actual - x @ stored) <= 0.01 * np.linalg.norm(x @ stored)


def test_a_row_depends_on_no_other_row_and_not_on_the_threads():
    x, matrix = random(600, 100) * np.geomspace(1e-20, 1e20, 600, dtype=np.float32)[:, None], random(100, 70)
    whole = product(x, matrix, threads=1)
    np.testing.assert_array_equal(product(x, matrix, threads=3), whole)
    np.testing.assert_array_equal(product(x[100:107], matrix), whole[100:107])
    np.testing.assert_array_equal(product(x[599], matrix), whole[599])


def test_an_outlier_coarsens_only_its_own_block():
    x, matrix = random(5, 512), random(512, 70, seed=1)
    x[:, 3], matrix[:256] = 1e6, 0
    assert np.linalg.norm(product(x, matrix) - x @ matrix) < 0.015 * np.linalg.norm(x @ matrix)


@pytest.mark.parametrize(
    "view", ["Transpose<perm=[1, 0, 2]>(x)", "Transpose<perm=[0, 2, 1]>(x)", "Expand(x, s)"]
)
def test_an_input_that_is_a_view_gives_the_bits_of_a_dense_one(view):
    feed, constants = {"x": random(5, 32, 32)}, {"w": random(32, 70), "s": np.int64([2, 5, 32, 32])}
    dense = tolva.Model(parse_model(f"y = {view}", feed, constants=constants))(**feed)
    model = tolva.Model(
        parse_model(f"v = {view}  y = MatMul(v, w)", feed, constants=constants), precision="int8"
    )
    np.testing.assert_array_equal(model(**feed), product(dense, constants["w"]))


@pytest.mark.parametrize("rows", [3, 400])
@pytest.mark.parametrize("addend", [(70,), (1,), "whole"], ids=str)
def test_gemm_keeps_its_factors_and_its_addend(rows, addend):
    x, matrix = random(100, rows), random(70, 100, seed=1)
    c = random(*((rows, 70) if addend == "whole" else addend))
    for alpha, beta in ((1.0, 1.0), (0.5, -2.0)):
        options = {"transA": 1, "transB": 1, "alpha": alpha, "beta": beta}
        source, feed = node_model("Gemm", [x, matrix, c], constant=[1], **options)
        expected = alpha * product(x.T.copy(), matrix.T.copy()) + beta * c
        np.testing.assert_allclose(tolva.Model(source, precision="int8")(**feed), expected, atol=1e-4)
