"""The attention operators of ONNX Runtime's domain, against ONNX Runtime, and FlexAttention."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import tolva
from tests.support import (
    assert_close,
    check_model,
    check_node,
    make_model,
    node_model,
    random,
    run_node,
    run_oracle,
)

FOREIGN = {"domain": "com.microsoft", "opset": 1}
BATCH, LENGTH, PAST, HEADS, DEPTH = 2, 7, 11, 4, 16
WIDTH = HEADS * DEPTH


def int32(values):
    return np.array(values, np.int32)


def paddings(keys):
    ragged = (random(BATCH, LENGTH, keys) > -0.5).astype(np.int32)
    ragged[..., 0] = 1
    return [None, int32([keys, 3]), ragged[:, 0], ragged]


@pytest.mark.parametrize("form", range(4))
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_its_projection(form, causal):
    weights = [random(24, 3 * WIDTH) / 5, random(3 * WIDTH)]
    inputs = [
        random(BATCH, LENGTH, 24),
        *weights,
        paddings(PAST + LENGTH)[form],
        random(2, BATCH, HEADS, PAST, DEPTH),
    ]
    check_node(
        "Attention", inputs, constant=[1, 2], outputs=2, num_heads=HEADS, unidirectional=causal, **FOREIGN
    )


@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_attention_with_starts_a_bias_and_narrower_values(scale):
    weights = [random(24, 2 * WIDTH + 8) / 5, random(2 * WIDTH + 8)]
    inputs = [
        random(BATCH, LENGTH, 24),
        *weights,
        int32([7, 5, 2, 1]),
        None,
        random(1, HEADS, LENGTH, LENGTH),
    ]
    check_node(
        "Attention", inputs, num_heads=HEADS, qkv_hidden_sizes=[WIDTH, WIDTH, 8], scale=scale, **FOREIGN
    )


def test_quantized_attention():
    generator = np.random.default_rng(0)
    x = generator.integers(128, size=(BATCH, LENGTH, 24), dtype=np.uint8)
    weights = generator.integers(-64, 64, size=(24, 3 * WIDTH), dtype=np.int8)
    scales = [np.float32(0.01), abs(random(3 * WIDTH)) / 100]
    inputs = [x, weights, random(3 * WIDTH), *scales, int32([7, 3]), np.uint8(60), np.int8(0)]
    check_node("QAttention", inputs, constant=[1, 2, 4, 7], num_heads=HEADS, **FOREIGN)


def rows(length=LENGTH, heads=HEADS, seed=0):
    return random(BATCH, length, heads * DEPTH, seed=seed)


def cache(length=PAST, heads=HEADS):
    return [random(BATCH, heads, length, DEPTH, seed=seed) for seed in (1, 2)]


@pytest.mark.parametrize("form", range(4))
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention(form, causal):
    bias = random(BATCH, 1, LENGTH, PAST + LENGTH)
    inputs = [
        rows(),
        rows(seed=1),
        rows(seed=2),
        random(3 * WIDTH),
        paddings(PAST + LENGTH)[form],
        bias,
        *cache(),
    ]
    check_node("MultiHeadAttention", inputs, outputs=3, num_heads=HEADS, unidirectional=causal, **FOREIGN)


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (3, 5), (3, 2), (3, 3)])
@pytest.mark.parametrize("past", [None, 4])
@pytest.mark.parametrize("padded", [False, True])
def test_the_last_causal_query_sees_every_key(queries, keys, past, padded):
    padding = int32([keys + (past or 0), 2]) if padded else None
    inputs = [rows(queries), rows(keys, seed=1), rows(keys, seed=2), None, padding]
    inputs += [None, *cache(past)] if past else []
    check_node("MultiHeadAttention", inputs, outputs=3, num_heads=HEADS, unidirectional=1, **FOREIGN)


def test_a_decoder_that_projects_its_own_keys_needs_no_mask():
    feed, weights = {"x": rows()}, {name: random(WIDTH, WIDTH, seed=ord(name)) / 8 for name in "abc"}
    nodes = [helper.make_node("MatMul", ["x", name], [f"x{name}"]) for name in weights]
    options = {"domain": "com.microsoft", "num_heads": HEADS, "unidirectional": 1}
    nodes.append(helper.make_node("MultiHeadAttention", ["xa", "xb", "xc"], ["y"], "attend", **options))
    model = make_model(nodes, feed, ["y"], weights)
    check_model(model, feed)
    assert [node.attrs["is_causal"] for node in tolva.load(model).nodes if node.type == "Attention"] == [1]


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (int32([2, 3, 1, 7, 14, 0, 7, 14]), {}),
        (int32([[0, 0, 1, 1, 1, 1, 1], [0] * 7]), {"mask_filter_value": float(np.finfo(np.float32).min)}),
    ],
    ids=["ends and offsets", "padding as low as the future"],
)
def test_rarer_masks(mask, options):
    options = options | {"num_heads": HEADS, "unidirectional": 1, **FOREIGN}
    check_node("MultiHeadAttention", [rows(), rows(seed=1), rows(seed=2), None, mask], **options)
    check_node("Attention", [rows(), random(WIDTH, 3 * WIDTH) / 8, random(3 * WIDTH), mask], **options)


@pytest.mark.parametrize("length", [1, 3, 6])
def test_bounds_of_another_length_are_refused(length):
    inputs = [rows(), rows(), rows(), None, int32([3] * length)]
    with pytest.raises(tolva.ShapeError):
        run_node("MultiHeadAttention", inputs, num_heads=HEADS, **FOREIGN)


def test_cross_attention_to_keys_that_are_in_heads_already():
    check_node("MultiHeadAttention", [rows(), *cache()], num_heads=HEADS, **FOREIGN)


def test_many_queries_read_each_heads_own_keys_in_every_run():
    proto, feed = node_model(
        "MultiHeadAttention", [rows(301), rows(150, seed=1), rows(150, seed=2)], num_heads=HEADS, **FOREIGN
    )
    model = check_model(proto, feed)
    model.run(feed)
    feed["x1"] *= -1  # The same address, and other keys.
    assert_close(model.run(feed)[0], run_oracle(proto, feed)[0])


def test_multi_head_attention_with_packed_inputs():
    parts = [rows(seed=seed) for seed in range(3)]
    expected = run_oracle(*node_model("MultiHeadAttention", parts, num_heads=HEADS, **FOREIGN))
    packed = np.stack([part.reshape(BATCH, LENGTH, HEADS, DEPTH) for part in parts], axis=3)
    for inputs in ([packed], [parts[0], packed[:, :, :, 1:]]):
        check_node("MultiHeadAttention", inputs, expected=expected, num_heads=HEADS, **FOREIGN)


@pytest.mark.parametrize("positions", [np.array([3]), np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH)])
@pytest.mark.parametrize(
    ("x", "pairs", "attributes"),
    [
        (rows(), 8, {}),
        (cache(LENGTH)[0], 8, {"interleaved": 1}),
        (rows(), 2, {"num_heads": HEADS, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(positions, x, pairs, attributes):
    inputs = [x, positions, random(20, pairs), random(20, pairs, seed=1)]
    check_node("RotaryEmbedding", inputs, **attributes, **FOREIGN)


GROUPS = {"num_heads": HEADS, "kv_num_heads": 2, "outputs": 3, **FOREIGN}
ANGLES = [np.cos(random(40, 8)), np.sin(random(40, 8))]


def group_inputs(length, past, last, total, packed=False):
    fresh = [rows(length), rows(length, 2, seed=1), rows(length, 2, seed=2)]
    fresh = [np.concatenate(fresh, axis=-1), None, None] if packed else fresh
    return [*fresh, *cache(past, 2), int32(last), int32(total)]


@pytest.mark.parametrize(
    ("length", "past", "last", "total"),
    [(LENGTH, 0, [6, 6], 7), (1, PAST, [11, 11], 12), (1, PAST, [4, 11], 12), (1, 30, [4, 11], 12)],
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1, "local_window_size": 3},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0},
        {"smooth_softmax": 1, "scale": 0.1},
        {"scale": -0.1},
    ],
)
def test_group_query_attention(length, past, last, total, packed, attributes):
    inputs = group_inputs(length, past, last, total, packed) + (ANGLES if "do_rotary" in attributes else [])
    check_node("GroupQueryAttention", inputs, **attributes, **GROUPS)


def test_group_query_attention_goes_on_with_a_bias_sinks_and_positions():
    inputs = [array[:1] if array.ndim else array for array in group_inputs(LENGTH, PAST, [17, 17], 18)]
    inputs += [*ANGLES, np.arange(LENGTH)[None] * 2, random(1, HEADS, LENGTH, 18), random(HEADS)]
    check_node("GroupQueryAttention", inputs, do_rotary=1, **GROUPS)


@pytest.mark.parametrize(("length", "past"), [(3, 0), (1, 0), (1, PAST)])
def test_a_first_prompt_counts_on_from_its_first_position(length, past):
    inputs = group_inputs(length, past, [past + length - 1] * BATCH, past + length)
    positions = np.array([[3, 9, 5], [7, 1, 2]])[:, :length].copy()
    check_node("GroupQueryAttention", [*inputs, *ANGLES, positions], do_rotary=1, **GROUPS)


def test_a_window_of_no_keys_is_refused():
    with pytest.raises(tolva.ModelError, match="local_window_size is 0"):
        run_node("GroupQueryAttention", group_inputs(1, PAST, [11, 11], 12), local_window_size=0, **GROUPS)


@pytest.mark.parametrize("last", [-5, 12, 2**31 - 1])
def test_lengths_that_do_not_fit_the_cache_are_errors(last):
    model, feed = node_model("GroupQueryAttention", group_inputs(1, PAST, [3, last], 12), **GROUPS)
    with pytest.raises(tolva.RunError, match=rf"seqlens_k\[1\] is {last}"):
        tolva.Model(model).run(feed)


@pytest.mark.parametrize("op", ["Attention", "GroupQueryAttention"])
def test_a_state_appends_to_the_operators_own_cache(op):
    names = {"past": ["past_key", "past_value"], "present": ["y", "present_key", "present_value"]}
    if op == "Attention":
        node = helper.make_node(
            op,
            ["q", "k", "v", "", *names["past"]],
            names["present"],
            q_num_heads=HEADS,
            kv_num_heads=2,
            is_causal=1,
        )
    else:
        node = helper.make_node(
            op,
            ["q", "k", "v", *names["past"], "last", "total"],
            names["present"],
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=2,
        )

    def step(position):
        fresh = {
            "q": rows(1, seed=position),
            "k": rows(1, 2, seed=position),
            "v": rows(1, 2, seed=position + 99),
        }
        return fresh | {"last": int32([position] * BATCH), "total": int32(position + 1)}

    past = dict(zip(names["past"], cache(0, 2), strict=True))
    shapes = dict.fromkeys(past, (BATCH, 2, "past", DEPTH))
    source = make_model([node], step(0) | past, names["present"], opset=23, shapes=shapes)
    model = tolva.Model(source)
    state = model.stateful()
    for position in range(40):
        expected, *present = model.run(step(position) | past)
        past = dict(zip(past, present, strict=True))
        assert_close(state.run(step(position))[0], expected, 0)
    assert_close(state["past_key"], past["past_key"], 0)


def test_flex_attention_with_a_captured_bias_is_one_tiled_step():
    feed = {
        "q": cache(LENGTH)[0],
        "k": cache(heads=2)[0],
        "v": cache(heads=2)[1],
        "bias": random(LENGTH, PAST),
    }
    body = onnx.parser.parse_graph("biased (float[] scores) => (float[] sum) { sum = Add(scores, bias) }")
    flex = helper.make_node("FlexAttention", ["q", "k", "v"], ["y"], domain="ai.onnx.preview", score_mod=body)
    expected = run_oracle(*node_model("Attention", list(feed.values()), opset=23), "onnx")
    model = check_model(make_model([flex], feed, ["y"], opset=26), feed, expected=expected)
    assert [step.type for step in model.plan.steps] == ["FusedAttention"]
