"""Skipping masked keys changes no result, even where those keys or their values are huge or not finite."""

import numpy as np
import pytest

import tolva
from tests.devices.requirements import require_opencl
from tests.support import node_model, parse_model, random

KEYS = 150
LOWEST = np.finfo(np.float32).min


def spoilt_operands(queries, key):
    """The first head is clean, and each other has one bad element in that key or in its value."""
    q, k, v = (
        random(1, 6, length, 24, seed=seed) for seed, length in enumerate([queries, KEYS, KEYS], start=1)
    )
    k[0, 1, key, 3] = v[0, 2, key, 23] = np.nan
    k[0, 3, key, 5] = v[0, 4, key, 0] = np.inf
    k[0, 5, key, 7] = 1e35
    return q, k, v


def attend(scores, v, zeroes_empty_rows=False):
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        weights[zeroes_empty_rows & (scores == -np.inf).all(-1)] = 0
        return np.einsum("...qk,...kd->...qd", weights, v)


def products(q, k):
    return np.einsum("...qd,...kd->...qk", q.astype(np.float64), k) / 4


@pytest.fixture(params=["cpu", "opencl"])
def context(request):
    if request.param == "cpu":
        return tolva.Context(threads=2)
    require_opencl()
    return tolva.Context([tolva.OpenCL()])


@pytest.mark.parametrize("queries", [1, 2, 60])
@pytest.mark.parametrize("hiding", [-10000, -1e31, LOWEST, -np.inf, "where"])
@pytest.mark.parametrize("key", [2, KEYS - 1])
def test_a_spelled_out_mask(queries, hiding, key):
    q, k, v = spoilt_operands(queries, key)
    keep = (np.arange(KEYS) >= 40) & (np.arange(KEYS) < 90)
    mask = keep if hiding == "where" else np.where(keep, 0, hiding).astype(np.float32)
    masking = "Where(mask, f, lowest)" if hiding == "where" else "Add(f, mask)"
    text = (
        f"t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  f = Div(s, four)  m = {masking}"
        "  p = Softmax(m)  y = MatMul(p, v)"
    )
    feed = {"q": q, "k": k, "v": v, "mask": mask}
    model = tolva.Model(parse_model(text, feed, constants={"four": np.float32(4), "lowest": LOWEST}))
    assert "FusedAttention" in [step.type for step in model.plan.steps]
    with np.errstate(invalid="ignore"):
        scores = np.where(keep, products(q, k), LOWEST) if hiding == "where" else products(q, k) + mask
    np.testing.assert_allclose(model(**feed), attend(scores, v), atol=1e-5)


@pytest.mark.parametrize("queries", [1, 60])
def test_weights_that_a_guard_sets_to_zero_still_meet_the_values(context, queries):
    q, k, v = spoilt_operands(queries, 2)
    q[:, :, 0] = np.nan
    text = (
        "t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  p = Softmax(s)"
        "  bad = IsNaN(p)  w = Where(bad, zero, p)  y = MatMul(w, v)"
    )
    feed = {"q": q, "k": k, "v": v}
    model = tolva.Model(parse_model(text, feed, constants={"zero": np.float32(0)}), context)
    assert "FusedAttention" in [step.type for step in model.plan.steps]
    np.testing.assert_array_equal(model(**feed)[:, :, 0], np.where(np.isfinite(v).all(2), 0, np.nan))


@pytest.mark.parametrize("queries", [1, 2, KEYS])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("causal", [0, 1])
def test_the_attention_operator(context, queries, dtype, causal):
    q, k, v = (array.astype(dtype) for array in spoilt_operands(queries, KEYS - 2))
    keep = np.tri(queries, KEYS, dtype=bool)
    if not causal:
        keep[0] = False
    source, feed = node_model(
        "Attention", [q, k, v] + [keep] * (not causal), opset=23, is_causal=causal, scale=0.25
    )
    with np.errstate(invalid="ignore"):
        expected = attend(products(q, k) + np.where(keep, 0, -np.inf), v, zeroes_empty_rows=True)
    np.testing.assert_allclose(tolva.Model(source, context)(**feed), expected, atol=1e-5)


@pytest.mark.parametrize("queries", [1, 60])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("key", [2, KEYS - 1])
@pytest.mark.parametrize("scale", [0.25, -0.25])
def test_a_score_outweighs_its_mask_under_a_scale_of_either_sign(context, queries, dtype, key, scale):
    q, k, v = np.ones((1, 2, queries, 24)), random(1, 2, KEYS, 24), random(1, 2, KEYS, 24, seed=1)
    k[:, 1, key] = np.copysign(5000, scale)
    mask = np.where((np.arange(KEYS) >= 40) & (np.arange(KEYS) < 90), 0, -10000)
    source, feed = node_model("Attention", [x.astype(dtype) for x in (q, k, v, mask)], opset=23, scale=scale)
    result = tolva.Model(source, context)(**feed)
    np.testing.assert_allclose(result, attend(products(q, k) * 4 * scale + mask, v), atol=1e-5)
    np.testing.assert_allclose(result[0, 1, -1], v[0, 1, key], atol=1e-5)


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_keys_that_have_left_every_window_do_not_count(queries, dtype):
    q, k, v = (array.astype(dtype) for array in spoilt_operands(queries, 2))
    lengths = np.int64([KEYS])
    options = {"opset": 25, "is_causal": 1, "left_window_size": 20}
    source, feed = node_model("Attention", [q, k, v, None, None, None, lengths], **options)
    model = tolva.Model(source)
    spoilt = model(**feed)
    k[:, :, 2] = v[:, :, 2] = 0
    np.testing.assert_array_equal(spoilt, model(**feed))
    assert np.isfinite(spoilt).all()
