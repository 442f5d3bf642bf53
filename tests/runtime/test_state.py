from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tolva
from tests.support import assert_close, parse_model, random, run_oracle
from tolva._state import usual_pairs

TABLE = random(50, 2, 8)
EMPTY = np.zeros((1, 2, 0, 8), np.float32)

# One layer of attention over a cache, with a mask, and a position that comes from the cache's length.
DECODER = """
    embedded = Gather(table, ids)
    heads = Transpose<perm=[0, 2, 1, 3]>(embedded)
    length = Shape<start=2, end=3>(past_key)
    position = Cast<to=1>(length)
    turn = Cos(position)
    query = Add(heads, turn)
    present_key = Concat<axis=2>(past_key, query)
    present_value = Concat<axis=2>(past_value, heads)
    keys = Transpose<perm=[0, 1, 3, 2]>(present_key)
    scores = MatMul(query, keys)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    mixed = MatMul(weights, present_value)
    y = Tanh(mixed)
"""


def decoder():
    feed = {"ids": np.int64([[0]]), "mask": random(1), "past_key": EMPTY, "past_value": EMPTY}
    cache = ["batch", 2, "past", 8]
    shapes = {"ids": ["batch", "new"], "mask": ["total"], "past_key": cache, "past_value": cache}
    return parse_model(DECODER, feed, ["y", "present_key", "present_value"], {"table": TABLE}, shapes=shapes)


def step_feed(ids, past):
    ids = np.int64(ids)
    return {"ids": ids, "mask": np.cos(np.arange(past + ids.shape[1], dtype=np.float32))}


def decode(state, tokens, start=0):
    return [state.run(step_feed([[token]], past))["y"] for past, token in enumerate(tokens, start)]


@pytest.fixture(params=[True, False], ids=["optimized", "plain"])
def model(request):
    return tolva.Model(decoder(), optimize=request.param)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_state_decodes_as_feeding_back_by_hand_does(model, batch):
    state = model.stateful()
    key = value = EMPTY.repeat(batch, axis=0)
    random_ids = np.random.default_rng(0)
    for new in [5, *[1] * 80, 3, 0, 200, 1]:
        feed = step_feed(random_ids.integers(50, size=(batch, new)), key.shape[2])
        y, key, value = model(**feed, past_key=key, past_value=value)
        result = state.run(feed)
        assert result.keys() == ["y"]
        assert_close(result[0], y)
    assert_close(state["past_key"], key)
    assert_close(state["present_value"], value)


def test_plain_runs_of_a_decoder_are_right_at_every_length(model):
    for past, new in ((0, 3), (3, 1), (4, 1), (5, 9), (900, 1)):
        feed = step_feed([range(new)], past)
        feed |= {"past_key": random(1, 2, past, 8), "past_value": random(1, 2, past, 8, seed=1)}
        expected = run_oracle(decoder(), feed)
        target = np.empty_like(expected[1])
        for result in (model.run(feed), model.run(feed, out={"present_key": target})):
            for actual, wanted in zip(result, expected, strict=True):
                assert_close(actual, wanted)
        assert_close(target, expected[1])


def test_a_feed_may_give_the_carried_values_and_outputs_may_ask_for_them(model):
    state = model.stateful()
    decode(state, [1, 2])
    past = {"past_key": random(1, 2, 7, 8), "past_value": random(1, 2, 7, 8, seed=1)}
    feed = step_feed([[3]], 7) | past
    y, key, value = run_oracle(decoder(), feed)
    result = state.run(feed, outputs=["present_key", "mixed"])
    assert_close(np.tanh(result["mixed"]), y)
    state.truncate(1)
    decode(state, [9, 9], start=1)
    assert_close(result["present_key"], key)
    assert_close(state["past_value"][:, :, :1], value[:, :, :1])
    assert_close(past["past_key"], random(1, 2, 7, 8))


def test_appending_needs_no_working_copy_of_the_past():
    pool = tolva.Allocator()
    state = tolva.Model(decoder(), tolva.Context(allocator=pool)).stateful()
    past = random(1, 2, 5000, 8)
    state.run(step_feed([[1]], 5000) | {"past_key": past, "past_value": past})
    decode(state, [2, 3], start=5001)
    assert pool.peak < past.nbytes
    assert state["past_key"].shape == (1, 2, 5003, 8)


def test_truncate_copy_and_reset(model):
    state = model.stateful()
    expected = decode(state, [1, 2, 3, 4])
    twin = state.copy()
    state.truncate(2)
    decode(state, [7, 8, 9], start=2)
    assert_close(decode(twin, [5], start=4)[0], decode(model.stateful(), [1, 2, 3, 4, 5])[-1])
    state.truncate(2)
    np.testing.assert_array_equal(decode(state, [3, 4], start=2), expected[2:])
    for length in (5, -1, 1.5):
        with pytest.raises(tolva.InputError):
            state.truncate(length)
    state.reset()
    assert state["past_key"].shape == EMPTY.shape
    np.testing.assert_array_equal(decode(state, [1, 2]), expected[:2])


def test_a_failed_run_leaves_the_state_as_it_was(model):
    state = model.stateful()
    decode(state, [1, 2])
    saved = dict(state)
    with pytest.raises(tolva.RunError):
        state.run(step_feed([[99]], 2))
    with pytest.raises(tolva.ShapeError):
        state.run(step_feed([[3]], 7))
    with pytest.raises(tolva.Stopped):
        state.run(step_feed([[4]], 2), after=lambda inputs, outputs, step: "Tanh_13" not in step.nodes)
    with pytest.raises(tolva.InputError, match="lacks 1 input"):
        state.run({"ids": [[1]]})
    np.testing.assert_equal(dict(state), saved)
    np.testing.assert_array_equal(decode(state, [3], start=2)[0], decode(model.stateful(), [1, 2, 3])[-1])


def test_sizes_that_break_an_assumption_still_run(model):
    state = model.stateful()
    decode(state, [1, 2])
    feed = {"ids": np.int64([[3]]), "mask": np.float32([0.5])}
    expected = run_oracle(decoder(), feed | dict(state))[0]
    assert_close(state.run(feed)[0], expected)


def test_states_share_a_model_across_threads(model):
    prompts = [range(start, start + 30) for start in range(4)]
    expected = [decode(model.stateful(), prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(
            list(pool.map(lambda prompt: decode(model.stateful(), prompt), prompts)), expected
        )


def test_a_state_serves_one_run_at_a_time_and_ends_with_its_model(model):
    state = model.stateful()
    with pytest.raises(tolva.RunError, match="middle of a run"):
        state.run(step_feed([[1]], 0), after=lambda *_: decode(state, [1]))
    decode(state, [1])
    model.close()
    with pytest.raises(tolva.ModelError, match="closed"):
        decode(state, [2], start=1)


def test_recurrent_state_starts_as_zeros_sized_like_the_batch():
    feed = {"x": random(3, 4), "h": random(2, 3, 4)}
    proto = parse_model(
        "next = Add(h, x)  y = Neg(next)", feed, ["y", "next"], shapes={"x": [None, 4], "h": [2, None, 4]}
    )
    state = tolva.Model(proto).stateful({"next": "h"})
    for count in (1, 2, 3):
        assert_close(state.run([feed["x"]])[0], np.stack([-count * feed["x"]] * 2))
    with pytest.raises(tolva.InputError, match="nothing in this state grows"):
        state.truncate(0)


def test_a_sliding_window_never_writes_into_the_past():
    text = "kept = Slice(past, start, end)  present = Concat<axis=0>(kept, x)  y = Neg(present)"
    constants = {"start": np.int64([0]), "end": np.int64([2])}
    proto = parse_model(
        text, {"x": random(1), "past": random(1)}, ["y", "present"], constants, shapes={"past": ["past"]}
    )
    state = tolva.Model(proto).stateful()
    for number in (1, 2, 3):
        state.run([[number]])
    with pytest.raises(tolva.Stopped):
        state.run([[4]], after=lambda inputs, outputs, step: step.type != "Concat")
    assert_close(state["past"], np.float32([1, 2, 3]))


def test_an_output_that_the_input_could_not_take_is_not_carried():
    proto = parse_model("y = Concat<axis=0>(h, x)", {"x": random(1), "h": random(2)})
    state = tolva.Model(proto).stateful({"y": "h"})
    with pytest.raises(tolva.InputError, match=r"output 'y' cannot be carried: .* expected shape \(2,\)"):
        state.run([[1]])


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"past_key": "present_key"}, "from outputs to inputs"),
        ({"present_key": "past_keys"}, "did you mean 'past_key'"),
        ({"present_key": "past_key", "present_value": "past_key"}, "two outputs"),
        ({"y": "ids"}, "float32 and input 'ids' is int64"),
        (["y"], "carry maps"),
    ],
)
def test_a_wrong_carry_is_explained(carry, message):
    with pytest.raises(tolva.InputError, match=message):
        tolva.Model(decoder()).stateful(carry)


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("past_key_values.1.decoder.value", "present_key_values.1.decoder.value"),
        ("past_3", "present_3"),
        ("past_key_self_0", "present_key_self_0"),
        ("past_key_values", "present_key_values"),
    ],
)
def test_the_usual_names_are_paired(past, present):
    assert usual_pairs(["ids", "past_length", past], ["logits", present]) == {present: past}
    with pytest.raises(tolva.InputError, match="say what to carry"):
        usual_pairs([past], ["logits"])
