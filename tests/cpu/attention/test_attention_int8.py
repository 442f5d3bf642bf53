"""Attention under the precision int8, against float32's, which the files beside this one check."""

import numpy as np
import pytest

import tolva
from tests.passes.precision.networks import HAS_INTEGER_ATTENTION
from tests.support import node_model, parse_model, random

LOWEST = np.finfo(np.float32).min
# For the worst query. Normal values are 0.7% off as bytes, and a block of weights up to sqrt(128 / 12) / 255.
TOLERANCE = 2 * np.hypot(0.007, 0.013)


def heads(queries, keys, *, batch=2, query_heads=4, key_heads=2, depth=32, value_depth=32):
    return [
        random(batch, query_heads, queries, depth, seed=1),
        random(batch, key_heads, keys, depth, seed=2),
        random(batch, key_heads, keys, value_depth, seed=3),
    ]


def attention(*inputs, **options):
    return node_model("Attention", inputs, opset=25, **options)


def spelled_out(q, k, v, mask):
    masking = "Where(mask, f, lowest)" if mask.dtype == bool else "Add(f, mask)"
    text = (
        f"t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  f = Div(s, four)  m = {masking}"
        "  p = Softmax(m)  y = MatMul(p, v)"
    )
    feed = {"q": q, "k": k, "v": v, "mask": mask}
    return parse_model(text, feed, constants={"four": np.float32(4), "lowest": LOWEST}), feed


def group_query(q, k, v, past, lengths, **options):
    """The first `past` keys come from the cache."""
    fresh = [x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1) for x in (q, k[:, :, past:], v[:, :, past:])]
    inputs = [*fresh, k[:, :, :past], v[:, :, :past], np.int32(lengths) - 1, np.int32(k.shape[2])]
    options |= {"num_heads": q.shape[1], "kv_num_heads": k.shape[1]}
    return node_model("GroupQueryAttention", inputs, domain="com.microsoft", outputs=3, **options)


def step_of(model):
    (step,) = [step for step in model.plan if "Attention" in step.type]
    return step


def rounded(source, feed, threads=2):
    model = tolva.Model(source, tolva.Context(threads=threads), precision="int8")
    assert step_of(model).dtype == ("int8" if HAS_INTEGER_ATTENTION else "float32")
    return model.run(feed)[0]


def check(source, feed, tolerance=TOLERANCE):
    """Each query's result is near float32's, with NaN and infinity in the same places."""
    actual, expected = rounded(source, feed), tolva.Model(source).run(feed)[0]
    for threads in (1, 5):
        np.testing.assert_array_equal(rounded(source, feed, threads), actual)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    got, wanted = (np.where(finite, x, 0).astype(np.float64) for x in (actual, expected))
    assert (np.linalg.norm(got - wanted, axis=-1) <= tolerance * np.linalg.norm(wanted, axis=-1)).all()
    return actual


def test_the_plan_says_what_is_multiplied():
    source, feed = attention(*heads(40, 40))
    model = tolva.Model(source, precision="int8")
    step = step_of(model)
    assert ("int16" in step.kernel) == (step.reason == "") == HAS_INTEGER_ATTENTION
    assert np.array_equal(model(**feed), tolva.Model(source)(**feed)) != HAS_INTEGER_ATTENTION


@pytest.mark.parametrize(
    ("queries", "depth", "outputs", "why"),
    [(1, 32, 1, "few queries"), (20, 32, 4, "scores are an output"), (20, 5000, 1, "depth")],
)
def test_the_plan_says_why_floats_are_multiplied(queries, depth, outputs, why):
    source, feed = attention(*heads(queries, 30, batch=1, depth=depth), outputs=outputs)
    model, plain = tolva.Model(source, precision="int8"), tolva.Model(source)
    step = step_of(model)
    assert (step.dtype, step.kernel, step_of(plain).reason) == ("float32", step_of(plain).kernel, "")
    assert step.reason.startswith("not int8: ")
    assert (why if HAS_INTEGER_ATTENTION else "processor") in step.reason
    np.testing.assert_array_equal(model.run(feed)[0], plain.run(feed)[0])


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("form", ["fed length", "state"])
def test_the_plan_of_a_decoder_says_what_its_run_does(form, tokens):
    """In both forms the number of keys is known only in a run."""
    q, k, v = heads(tokens, 30 + tokens, batch=1)
    if form == "fed length":
        source, feed = group_query(q, k, v, 30, [30 + tokens])
        runner = model = tolva.Model(source, precision="int8")
    else:
        past = {"past_k": k[:, :, :0], "past_v": v[:, :, :0]}
        feed = {"q": q, "k": k[:, :, 30:], "v": v[:, :, 30:]}
        text = 'y, all_k, all_v = Attention(q, k, v, "", past_k, past_v)'
        shapes = dict.fromkeys(past, (1, 2, "seen", 32))
        source = parse_model(text, feed | past, ["y", "all_k", "all_v"], opset=23, shapes=shapes)
        model = tolva.Model(source, precision="int8")
        runner = model.stateful({"all_k": "past_k", "all_v": "past_v"})
    ran = []
    for _ in range(3):
        runner.run(feed, after=lambda inputs, outputs, step: ran.append(step))
    step = step_of(model)
    assert (step.dtype, step.reason) == (ran[-1].dtype, ran[-1].reason)
    assert step.dtype == ("int8" if tokens > 1 and HAS_INTEGER_ATTENTION else "float32")


@pytest.mark.parametrize(("queries", "keys"), [(6, 1), (7, 5), (17, 128), (49, 129), (100, 270), (8, 8400)])
@pytest.mark.parametrize("causal", [0, 1])
def test_lengths_around_panels_and_blocks(queries, keys, causal):
    check(*attention(*heads(queries, keys), is_causal=causal))


@pytest.mark.parametrize(("depth", "value_depth"), [(1, 17), (7, 65), (33, 24), (64, 64), (80, 131)])
def test_head_sizes(depth, value_depth):
    check(*attention(*heads(21, 37, depth=depth, value_depth=value_depth)))


@pytest.mark.parametrize("shape", [(150,), (50, 150), (4, 50, 150), (2, 1, 50, 150), (50, 70)])
@pytest.mark.parametrize("kind", ["bias", "bool"])
def test_masks(shape, kind):
    check(*attention(*heads(50, 150), random(*shape) > -0.5 if kind == "bool" else random(*shape)))


@pytest.mark.parametrize(
    "options", [{"softcap": 2.0}, {"scale": -0.3}, {"left_window_size": 37, "is_causal": 1}], ids=str
)
def test_a_prompt_after_a_cache(options):
    _, *past = heads(1, 211)
    check(*attention(*heads(70, 70), None, *past, outputs=3, **options))


def test_values_in_16_bits():
    q, k, v = heads(40, 70)
    check(*attention(q, k, v.astype(np.float16)))


@pytest.mark.parametrize("past", [0, 150])
@pytest.mark.parametrize("options", [{}, {"local_window_size": 21}, {"smooth_softmax": 1}], ids=str)
def test_group_query_attention(past, options):
    check(*group_query(*heads(60, past + 60), past, [past + 60] * 2, **options))


@pytest.mark.parametrize("hiding", [-1e4, -1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("form", [attention, spelled_out])
def test_padding_on_either_side_and_throughout(form, hiding):
    mask = np.zeros((4, 1, 60, 300), np.float32)
    mask[0, ..., 37:] = mask[1, ..., :150] = mask[2] = mask[3, :, -1] = mask[3, ..., 100:] = hiding
    check(*form(*heads(60, 300, batch=4, key_heads=4), mask))


def test_a_score_that_outweighs_its_mask_is_not_skipped():
    q, k, v = heads(20, 64, key_heads=4)
    q[...], k[:, :, 60] = 1, 5000
    result = check(*attention(q, k, v, np.where(np.arange(64) < 16, 0, -1e4).astype(np.float32)))
    np.testing.assert_allclose(result[:, :, 0], v[:, :, 60], atol=0.02)


def test_channels_of_keys_that_are_far_larger_than_the_rest():
    q, k, v = heads(50, 200, depth=64)
    k[..., 5] += 150
    k[..., 40] -= 80
    q[..., 5] += 10
    check(*attention(q, k, v))


@pytest.mark.parametrize("factor", [1e-4, 1e4, 1e30])
def test_an_odd_token_does_not_disturb_the_others(factor):
    q, k, v = heads(50, 50)
    before = rounded(*attention(q, k, v, is_causal=1))
    k[:, :, 30] *= factor
    v[:, :, 30] *= factor
    q[:, :, 31] *= factor
    np.testing.assert_array_equal(rounded(*attention(q, k, v, is_causal=1))[:, :, :30], before[:, :, :30])


def test_a_sink_with_a_small_value_leaves_the_other_weights_their_digits():
    q, k, v = heads(50, 100)
    q[..., 0], k[..., 0] = 4, 0
    k[:, :, 0, 0] = 12
    v[:, :, 0] /= 1000
    check(*attention(q, k, v))


def test_large_scores():
    q, k, v = heads(50, 200)
    check(*attention(q * 6, k * 6, v))


@pytest.mark.parametrize(
    "factors",
    [(1, 1, 1e-20), (1, 1, 1e30), (1e-10, 1e10, 1), (1e30, 1, 1), (1, 1e30, 1), (0, 0, 1), (1, 1, 0)],
)
def test_operands_of_any_size(factors):
    check(*attention(*(x * np.float32(factor) for x, factor in zip(heads(20, 12), factors, strict=True))))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("key", [2, 149])
@pytest.mark.parametrize("hiding", [-np.inf, "where"])
def test_what_is_not_finite_reaches_the_results_that_it_does_in_float32(bad, key, hiding):
    q, k, v = heads(60, 150, key_heads=4)
    q[0, 1, 7, 3] = k[0, 2, key, 5] = v[0, 3, key, 31] = bad
    keep = np.arange(150) < 90
    mask = keep if hiding == "where" else np.where(keep, 0, hiding).astype(np.float32)
    result = check(*spelled_out(q, k, v, mask))
    assert np.isnan(result[0, 1]).all(-1).tolist() == [query == 7 for query in range(60)]


@pytest.mark.parametrize("garbage", [0, 1e-40, 50, 1e4, 1e35])
@pytest.mark.parametrize("hiding", [LOWEST, -np.inf])
@pytest.mark.parametrize(
    "real", [np.r_[:141], np.r_[141:300], np.r_[:90, 120:300]], ids=["right", "left", "inner"]
)
def test_the_contents_of_padding_change_no_bit(garbage, hiding, real):
    operands = heads(300, 300, batch=1, query_heads=2)
    mask = np.full(300, hiding, np.float32)
    mask[real] = 0
    before = rounded(*spelled_out(*operands, mask))
    for x in operands:
        x[:, :, mask != 0] *= np.float32(garbage)
    np.testing.assert_array_equal(rounded(*spelled_out(*operands, mask))[:, :, real], before[:, :, real])


def test_padding_past_a_length_may_hold_anything():
    operands = heads(60, 60)
    before = rounded(*group_query(*operands, 0, [60, 41]))
    for x in operands:
        x[1, :, 41:] = np.nan
    np.testing.assert_array_equal(rounded(*group_query(*operands, 0, [60, 41]))[:, :41], before[:, :41])


@pytest.mark.parametrize("length", [9, 170, 290])
@pytest.mark.parametrize("options", [{}, {"is_causal": 1, "left_window_size": 140}], ids=str)
def test_a_sample_is_the_same_alone_and_in_a_padded_batch(length, options):
    operands = heads(333, 333)
    keep = np.arange(333) < np.array([333, length]).reshape(2, 1, 1, 1)
    together = rounded(*attention(*operands, keep, **options))
    alone = rounded(*attention(*(x[1:, :, :length] for x in operands), **options))
    np.testing.assert_array_equal(together[1:, :, :length], alone)


@pytest.mark.parametrize("form", ["attribute", "tensor"])
def test_a_decoders_results_do_not_depend_on_later_tokens(form):
    operands = heads(70, 70)
    mask, options = ([np.tri(70, dtype=bool)], {}) if form == "tensor" else ([], {"is_causal": 1})
    before = rounded(*attention(*operands, *mask, **options))
    for x in operands:
        x[:, :, 69] *= 100
    np.testing.assert_array_equal(
        rounded(*attention(*operands, *mask, **options))[:, :, :69], before[:, :, :69]
    )


def test_queries_that_are_not_the_keys_tokens_do_not_depend_on_each_other():
    q, k, v = heads(30, 70)
    before = rounded(*attention(q, k, v))
    q[:, :, 29] *= 100
    np.testing.assert_array_equal(rounded(*attention(q, k, v))[:, :, :29], before[:, :, :29])


@pytest.mark.parametrize("large", ["query", "key", "channel", "all"])
def test_an_encoders_head_with_large_scores_gets_more_bits_and_leaves_the_others_alone(large):
    q, k, v = heads(90, 90, depth=64)
    before = check(*attention(q, k, v))
    if large == "query":
        q[0, 3, 77] *= 30
    elif large == "key":
        k[0, 1, 77] *= 30
    elif large == "channel":
        k[0, 1, :, 5] += 150
    else:
        q[0, 3] *= 30
    after = check(*attention(q, k, v))
    np.testing.assert_array_equal(after[0, :2], before[0, :2])
    np.testing.assert_array_equal(after[1], before[1])


def test_an_encoders_head_with_small_scores_gets_bytes_with_vnni():
    q, k, v = heads(40, 40)
    k[..., 0] = 4
    before = rounded(*attention(q, k.clip(-4, 4), v))
    k = (k.clip(-4, 4) * (127 / 4)).round() * (4 / 127)
    source, feed = attention(q, k, v)
    has_vnni = "vnni" in step_of(tolva.Model(source, precision="int8")).kernel
    assert np.array_equal(rounded(source, feed), before) == has_vnni
