"""Weights that are stored in 16, 8 or 4 bits: by `weights=`, and in 16-bit models."""

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import assert_close, node_model, parse_model, random

ROWS = [1, 3, 4, 5, 8, 9, 16, 17, 50]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def stored_matrix(weights, form):
    """What the model multiplies by, read out with an identity matrix."""
    source, feed = node_model("MatMul", [np.eye(len(weights), dtype=np.float32), weights], constant=[1])
    return tolva.Model(source, weights=form).run(feed)[0]


@pytest.mark.parametrize(("form", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_16_bit_weights_are_rounded_to_nearest(form, dtype):
    weights = random(75, 83)
    np.testing.assert_array_equal(stored_matrix(weights, form), weights.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("form", "bits", "block"), [("int8", 8, 64), ("int4", 4, 32), ("int4:64", 4, 64), ("int8:8", 8, 8)]
)
def test_integer_weights_beat_plain_rounding_in_the_same_blocks(form, bits, block):
    weights = random(256, 83) * np.geomspace(1e-6, 1e6, 83, dtype=np.float32)
    blocks = weights.reshape(-1, block, 83)
    low = np.minimum(blocks.min(axis=1, keepdims=True), 0)
    step = (np.maximum(blocks.max(axis=1, keepdims=True), 0) - low) / (2**bits - 1)
    zero = np.round(-low / step)
    rounded = (np.clip(np.round(blocks / step) + zero, 0, 2**bits - 1) - zero) * step
    stored = stored_matrix(weights, form)
    errors = np.linalg.norm(stored - weights, axis=0)
    assert (errors <= np.linalg.norm(rounded.reshape(256, 83) - weights, axis=0) * 1.0001).all()
    assert (errors > 0).all()


@pytest.mark.parametrize("form", ["float16", "bfloat16", "int8", "int4", "int4:8", "int4:256"])
@pytest.mark.parametrize("rows", ROWS)
def test_any_number_of_rows_meets_the_same_weights(form, rows):
    constants = {"w": random(75, 339), "b": random(339)}
    feed = {"x": random(1, rows, 75), "r": random(1, rows, 339)}
    source = parse_model(
        "p = MatMul(x, w)  s = Add(p, b)  t = Add(s, r)  y = Relu(t)", feed, constants=constants
    )
    expected = np.maximum(feed["x"] @ stored_matrix(constants["w"], form) + constants["b"] + feed["r"], 0)
    results = [tolva.Model(source, tolva.Context(threads=n), weights=form).run(feed)[0] for n in (1, 3)]
    assert_close(results[0], expected)
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("form", ["float16", "int4"])
def test_transposed_weights(form):
    x, weights = random(2, 75), random(75, 83)
    source, feed = node_model("Gemm", [x, weights.T], constant=[1], transB=1)
    assert_close(tolva.Model(source, weights=form).run(feed)[0], x @ stored_matrix(weights, form))


@pytest.mark.parametrize(
    ("form", "share"), [("float16", 0.5), ("bfloat16", 0.5), ("int8", 0.27), ("int4", 0.165)]
)
def test_narrow_weights_take_less_memory(form, share):
    source, _ = node_model("MatMul", [random(1, 256), random(256, 256)], constant=[1])
    assert tolva.Model(source, weights=form).plan.weight_bytes <= share * 256 * 256 * 4


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_blocks_of_zeros_stay_zero_and_a_nan_stays_in_its_column(form):
    weights = random(64, 80)
    weights[:, 3] = 0
    weights[5, 7] = np.nan
    stored = stored_matrix(weights, form)
    assert not stored[:, 3].any()
    assert np.isnan(stored[5, 7])
    assert np.isfinite(np.delete(stored, 7, axis=1)).all()


@pytest.mark.parametrize("transposed", [0, 1])
def test_threads_find_the_same_levels(transposed):
    weights = random(515, 515)
    source, feed = node_model("Gemm", [random(2, 515), weights], constant=[1], transB=transposed)
    results = [tolva.Model(source, tolva.Context(threads=n), weights="int4:24")(**feed) for n in (1, 3)]
    assert results[0].tobytes() == results[1].tobytes()


def test_small_weights_are_left_alone():
    np.testing.assert_array_equal(stored_matrix(random(20, 20), "int4"), random(20, 20))


@pytest.mark.parametrize(
    ("form", "error"), [("float16", 3e-4), ("bfloat16", 3e-3), ("int8", 7e-3), ("int4", 7e-3)]
)
def test_embedding_tables(form, error):
    table, ids = random(300, 75), np.array([[0, 299, -1], [7, 7, 150]])
    source, feed = node_model("Gather", [table, ids], constant=[0])
    model = tolva.Model(source, weights=form)
    assert 0 < relative_error(model.run(feed)[0], table[ids]) < error
    assert model.plan.weight_bytes <= table.nbytes / 2
    with pytest.raises(tolva.RunError, match="300"):
        model.run({"x1": ids + 1})


@pytest.mark.parametrize(
    "form", ["int3", "", "int4:", "int4:0", "int4:12", "int4:-8", "int8:99999999999999999999", "float16:8", 4]
)
def test_other_forms_are_refused(form):
    with pytest.raises(tolva.ConfigError, match="weights"):
        tolva.Model(node_model("Relu", [random(2)])[0], weights=form)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("depth", [75, 96])
@pytest.mark.parametrize("rows", [1, 50])
def test_16_bit_models_keep_their_weights_narrow(dtype, depth, rows):
    constants = {"w": random(depth, 80, dtype=dtype), "b": random(80, dtype=dtype)}
    feed = {"x": random(2, rows, depth, dtype=dtype), "r": random(2, rows, 80, dtype=dtype)}
    wide = {name: array.astype(np.float32) for name, array in (constants | feed).items()}
    model = tolva.Model(
        parse_model("p = MatMul(x, w)  s = Add(p, b)  y = Add(s, r)", feed, constants=constants)
    )
    expected = (wide["x"] @ wide["w"] + wide["b"] + wide["r"]).astype(dtype)
    assert_close(model.run(feed)[0], expected, float(ml_dtypes.finfo(dtype).eps))
    assert model.plan.weight_bytes < 1.1 * constants["w"].nbytes
