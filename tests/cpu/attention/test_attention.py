"""The attention operators against the reference, at sizes around the kernels' tiles."""

import numpy as np
import pytest

import tolva
from tests.support import assert_close, check_node, node_model, random, run_node, run_oracle

LOWEST = np.finfo(np.float32).min


def heads(queries, keys, *, batch=2, query_heads=4, key_heads=2, depth=24, value_depth=20, dtype=np.float32):
    return [
        random(batch, query_heads, queries, depth, dtype=dtype, seed=1),
        random(batch, key_heads, keys, depth, dtype=dtype, seed=2),
        random(batch, key_heads, keys, value_depth, dtype=dtype, seed=3),
    ]


def check_attention(inputs, **options):
    check_node("Attention", inputs, opset=25, oracle="onnx", **options)


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 300), (3, 17), (6, 5), (17, 128), (49, 129), (100, 270)]
)
@pytest.mark.parametrize("causal", [0, 1])
def test_lengths_around_panels_and_blocks(queries, keys, causal):
    check_attention(heads(queries, keys), is_causal=causal)


@pytest.mark.parametrize(
    ("query_heads", "key_heads", "queries"), [(9, 3, 1), (20, 1, 1), (6, 2, 5), (40, 40, 1)]
)
def test_decoding_with_heads_that_share_a_long_cache(query_heads, key_heads, queries):
    mask = random(query_heads, queries, 1100) > 0
    mask[0, :, 90:] = mask[1, :, :700] = mask[2] = False
    check_attention([*heads(queries, 1100, batch=1, query_heads=query_heads, key_heads=key_heads), mask])


@pytest.mark.parametrize(("depth", "value_depth"), [(1, 1), (7, 65), (64, 64), (80, 131)])
@pytest.mark.parametrize("queries", [1, 21])
def test_head_sizes(depth, value_depth, queries):
    check_attention(heads(queries, 37, depth=depth, value_depth=value_depth))


@pytest.mark.parametrize(
    "shape", [(150,), (1, 150), (50, 150), (4, 50, 150), (2, 1, 1, 150), (2, 4, 50, 150), (50, 70)]
)
@pytest.mark.parametrize("kind", [np.float32, np.bool_, np.int32])
def test_masks_broadcast_and_may_be_short(shape, kind):
    mask = random(*shape) > -0.5 if kind is np.bool_ else (random(*shape) * 2).astype(kind)
    expected_mask = mask if kind is np.bool_ else mask.astype(np.float32)
    model, feed = node_model("Attention", [*heads(50, 150), expected_mask], opset=25)
    expected = run_oracle(model, feed, "onnx")
    check_attention([*heads(50, 150), mask], expected=expected)


@pytest.mark.parametrize("queries", [1, 60])
@pytest.mark.parametrize("hiding", [-1e4, -1e9, LOWEST, -np.inf])
def test_padding_on_either_side_and_throughout(queries, hiding):
    mask = np.zeros((4, 1, queries, 200), np.float32)
    mask[0, ..., 37:] = mask[1, ..., :150] = mask[2] = mask[3, :, -1] = hiding
    mask[3, ..., 100:] = hiding
    # Beside -10000 a score keeps only three decimals, and two ways to sum it can round apart.
    check_attention([*heads(queries, 200, batch=4), mask], tolerance=1e-3 if hiding == -1e4 else 1e-5)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_score_that_outweighs_its_mask_is_not_skipped(queries):
    query, key, value = heads(queries, 64, batch=1)
    query[...] = 1
    key[:, :, 60] = 5000
    mask = np.where(np.arange(64) < 16, 0, -1e4).astype(np.float32)
    (result,) = run_node("Attention", [query, key, value, mask], opset=25)
    assert_close(result, np.broadcast_to(value.repeat(2, axis=1)[:, :, 60:61], result.shape))


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize(("left", "right"), [(0, 0), (5, -1), (-1, 3), (20, 40)])
def test_windows_after_a_past(queries, left, right):
    past = [random(2, 2, 140, 24), random(2, 2, 140, 20)]
    check_attention(
        [*heads(queries, queries), None, *past], outputs=3, left_window_size=left, right_window_size=right
    )


def test_past_without_present_outputs():
    check_attention([*heads(9, 9), None, random(2, 2, 30, 24), random(2, 2, 30, 20)], is_causal=1)


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("causal", [0, 1])
def test_lengths_of_an_outside_cache(queries, causal):
    lengths = np.array([0, 12, 140, 150])
    check_attention([*heads(queries, 150, batch=4), None, None, None, lengths], is_causal=causal)


def test_heads_packed_in_three_axes_with_a_soft_cap():
    inputs = [random(2, 19, 48), random(2, 33, 16), random(2, 33, 10)]
    check_attention(inputs, outputs=3, q_num_heads=6, kv_num_heads=2, softcap=0.7, scale=0.9)


@pytest.mark.parametrize("mode", range(4))
def test_each_stage_of_the_scores(mode):
    mask = random(5, 9) > 0
    mask[2] = False
    check_attention([*heads(5, 9), mask], outputs=4, is_causal=1, qk_matmul_output_mode=mode)


@pytest.mark.parametrize("mode", [0, 3])
def test_scores_of_several_blocks_of_queries_and_keys(mode):
    inputs = [*heads(101, 530, batch=1), random(101, 530) > 0]
    check_attention(inputs, outputs=4, qk_matmul_output_mode=mode)


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (1, 600), (97, 257)])
def test_doubles_keep_their_precision(queries, keys):
    check_attention(heads(queries, keys, dtype=np.float64), tolerance=1e-13)


def test_doubles_are_the_same_on_any_number_of_threads():
    model, feed = node_model("Attention", heads(100, 300, dtype=np.float64), opset=25, is_causal=1)
    alone, shared = (tolva.Model(model, tolva.Context(threads=count))(**feed) for count in (1, 3))
    np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_keys_give_zeros(queries, dtype):
    check_attention(heads(queries, 0, dtype=dtype), expected=[np.zeros((2, 4, queries, 20), dtype)])


@pytest.mark.parametrize("queries", [1, 20])
def test_a_nan_reaches_its_own_row_only(queries):
    query, key, value = heads(queries, 40)
    query[0, 1, 0, 3] = np.nan
    (result,) = run_node("Attention", [query, key, value], opset=25)
    assert np.isnan(result[0, 1, 0]).all()
    assert np.isnan(result).sum() == result.shape[-1]


def test_memory_grows_linearly_with_the_length():
    model, _ = node_model("Attention", heads(4096, 4096, batch=1), opset=25)
    assert tolva.Model(model).plan.arena_bytes < 4096 * 4096 // 16


def test_doubles_hold_the_scores_of_only_a_few_queries():
    model, _ = node_model(
        "Attention", heads(64, 1 << 16, batch=1, depth=2, value_depth=2, dtype=np.float64), opset=25
    )
    assert tolva.Model(model, tolva.Context(threads=1)).plan.arena_bytes < 4 * (1 << 16) * 8


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        (heads(3, 4, query_heads=3), {}, "cannot share"),
        ([random(2, 3, 8)] * 3, {}, "q_num_heads"),
        ([random(2, 3, 8)] * 3, {"q_num_heads": 3, "kv_num_heads": 3}, "does not divide into 3 heads"),
        ([*heads(3, 4)[:2], random(2, 2, 5, 20)], {}, "K and V differ"),
        ([*heads(3, 4), random(3, 5)], {}, "does not broadcast"),
        ([*heads(3, 4), None, random(2, 2, 1, 24)], {}, "together"),
    ],
)
def test_bad_attention_is_refused(inputs, attributes, message):
    with pytest.raises(tolva.Error, match=message):
        run_node("Attention", inputs, opset=25, **attributes)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [0, 6])
@pytest.mark.parametrize("shape", [(2, 3, 5, 40), (2, 5, 120)])
def test_rotary_embedding(interleaved, rotated, shape):
    pairs = (rotated or 40) // 2
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotated, "num_heads": 3}
    by_position = [random(9, pairs, seed=1), random(9, pairs, seed=2), np.arange(10).reshape(2, 5) % 9]
    for angles in (by_position, [random(2, 5, pairs, seed=1), random(2, 5, pairs, seed=2)]):
        check_node("RotaryEmbedding", [random(*shape), *angles], opset=23, oracle="onnx", **options)


def test_a_position_past_the_tables_is_an_error():
    with pytest.raises(tolva.RunError, match="position 9 is outside"):
        run_node(
            "RotaryEmbedding", [random(1, 1, 1, 4), random(9, 2), random(9, 2), np.array([[9]])], opset=23
        )


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(("query_heads", "value_heads", "per_row"), [(4, 0, False), (2, 6, True)])
def test_linear_attention(rule, query_heads, value_heads, per_row):
    count = value_heads or 2
    inputs = [
        random(2, 7, query_heads * 5),
        random(2, 7, 2 * 5, seed=1) / 4,
        random(2, 7, count * 19),
        random(2, count, 5, 19) if per_row else None,
        -abs(random(2, 7, count * (5 if per_row else 1), seed=2)) if "gated" in rule else None,
        abs(random(2, 7, count if per_row else 1)) / 2 if "delta" in rule else None,
    ]
    options = {"q_num_heads": query_heads, "kv_num_heads": 2, "v_num_heads": value_heads, "update_rule": rule}
    check_node("LinearAttention", inputs, outputs=3, opset=29, oracle="onnx", **options)


@pytest.mark.parametrize(("length", "taps", "dilation"), [(1, 4, 1), (37, 3, 5), (20, 1, 1)])
def test_causal_convolution(length, taps, dilation):
    inputs = [
        random(2, 5, length),
        random(5, 1, taps),
        random(5),
        random(2, 5, (taps - 1) * dilation, seed=1),
    ]
    check_node(
        "CausalConvWithState",
        inputs,
        outputs=2,
        opset=29,
        oracle="onnx",
        dilation=dilation,
        activation="silu",
    )
