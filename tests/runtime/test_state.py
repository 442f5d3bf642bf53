import dis
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import tolva
from tests.support import assert_close, make_model, parse_model, random, run_oracle
from tolva import _core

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


def test_a_wrong_name_is_answered_with_the_inputs_that_are_not_carried(model):
    with pytest.raises(tolva.InputError, match=r"no input 'idz'; it takes 2 inputs \('ids', 'mask'\)"):
        model.stateful().run({"idz": [[1]]})


def test_only_a_value_that_the_chosen_outputs_need_has_to_convert(model):
    state = model.stateful()
    feed = {"ids": [[7]], "mask": None}
    assert_close(state.run(feed, ["embedded"])[0], TABLE[None, 7:8])
    with pytest.raises(tolva.InputError, match="input 'mask': expected float32, but got None"):
        state.run(feed)
    assert state["past_key"].shape[2] == 1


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


def interrupt_at(instruction, call):
    """Raises KeyboardInterrupt before that instruction of tolva's Python code. Tells if there was one."""
    left = [instruction]

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        # Python runs no handler between a function's last instruction and its caller's next.
        if event == "opcode" and frame.f_code.co_code[frame.f_lasti] != dis.opmap["RETURN_VALUE"]:
            left[0] -= 1
            if left[0] < 0:
                raise KeyboardInterrupt
        traced = ("tolva._runtime.state", "tolva._runtime.result")
        return trace if frame.f_globals["__name__"] in traced else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("tokens", [[], [1, 2]], ids=["first run", "later run"])
def test_ctrl_c_at_any_instant_leaves_the_state_as_it_was(tokens):
    model = tolva.Model(decoder())
    state = model.stateful()
    decode(state, tokens)
    saved, instruction = dict(state), 0
    while interrupt_at(instruction, lambda: state.run(step_feed([[3]], len(tokens)))):
        assert all(np.array_equal(state[name], saved[name]) for name in saved)
        instruction += 1
    assert instruction > 20
    expected = decode(model.stateful(), [*tokens, 3, 4])[-1]
    np.testing.assert_array_equal(decode(state, [4], start=len(tokens) + 1)[0], expected)


def test_a_failed_allocation_leaves_the_state_as_it_was(model):
    state = model.stateful()
    decode(state, [1, 2])
    saved = dict(state)
    for failing in itertools.count():
        _core.fail_allocation(failing)
        try:
            state.run(step_feed([[3]], 2), outputs=["y", "present_key"])
            break
        except tolva.LimitError:
            pass
        finally:
            _core.fail_allocation(-1)
        np.testing.assert_equal(dict(state), saved)
    assert failing > 0
    assert state["past_key"].shape[2] == 3


def test_a_stopped_run_of_a_padded_batch_leaves_the_cache_as_it_was():
    def step(lengths, new):
        fresh = {name: random(2, new, 8, seed=ord(name)) for name in "qkv"}
        return fresh | {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}

    inputs = ["q", "k", "v", "past_key", "past_value", "last", "total"]
    outputs = ["y", "present_key", "present_value"]
    node = helper.make_node(
        "GroupQueryAttention", inputs, outputs, domain="com.microsoft", num_heads=1, kv_num_heads=1
    )
    past = dict.fromkeys(inputs[3:5], random(2, 1, 0, 8))
    shapes = dict.fromkeys(past, (2, 1, "past", 8)) | dict.fromkeys("qkv", (2, "new", 8))
    source = make_model([node], step([1, 1], 1) | past, outputs, opset={"": 21}, shapes=shapes)
    state = tolva.Model(source).stateful()
    state.run(step([5, 2], 5))
    saved = dict(state)
    with pytest.raises(tolva.Stopped):
        state.run(step([6, 3], 1), after=lambda *_: False)
    np.testing.assert_equal(dict(state), saved)


def beside_a_cache(text, shape):
    """A state with the cache `past_kv` of the fed `new`, and `past_other`, which `text` carries on."""
    feed = {"new": random(1), "past_kv": random(1), "past_other": random(1)}
    shapes = {"new": ["count"], "past_kv": ["past"], "past_other": shape}
    text += "  present_kv = Concat<axis=0>(past_kv, new)  y = ReduceSum(present_other)"
    constants = {"minus_three": np.int64([-3]), "end": np.int64([2**60]), "two": np.float32(2)}
    proto = parse_model(text, feed, ["y", "present_kv", "present_other"], constants, shapes=shapes)
    return tolva.Model(proto).stateful()


@pytest.mark.parametrize(
    ("text", "shape", "reason"),
    [
        ("s = ReduceSum(new)  present_other = Add(past_other, s)", [1], "recurrent value"),
        ("present_other = ReduceMax(new)", [1], "recurrent value"),
        (
            "c = Concat<axis=0>(past_other, new)  present_other = Slice(c, minus_three, end)",
            ["past_2"],
            "window",
        ),
        (
            "k = Slice(past_other, minus_three, end)  present_other = Concat<axis=0>(k, new)",
            ["past_2"],
            "window",
        ),
        ("present_other = Concat<axis=0>(new, past_other)", ["past_2"], "earlier positions"),
        ("h = Mul(past_other, two)  present_other = Concat<axis=0>(h, new)", ["past_2"], "earlier positions"),
        (
            "present_other = Concat<axis=0>(past_other, new, new)",
            ["past_2"],
            "length 10 where another cache has 5",
        ),
    ],
    ids=["a sum", "the last token", "a window", "a window cut first", "prepended", "decayed", "another rate"],
)
def test_truncate_refuses_what_it_cannot_undo(text, shape, reason):
    state = beside_a_cache(text, shape)
    for token in range(1, 6):
        state.run({"new": [token]})
    saved = dict(state)
    with pytest.raises(tolva.InputError, match=f"'past_other'.*{reason}"):
        state.truncate(3)
    np.testing.assert_equal(dict(state), saved)


def test_truncate_undoes_runs_that_only_appended():
    window = beside_a_cache(
        "c = Concat<axis=0>(past_other, new)  present_other = Slice(c, minus_three, end)", ["past_2"]
    )
    for token in (1, 2, 3):
        window.run({"new": [token]})
    window.truncate(1)
    assert window.run({"new": [7]})["y"] == 8
    window.run({"new": [1, 1]})
    window.truncate(0)
    assert window.run({"new": [5]})["y"] == 5

    largest = beside_a_cache("m = ReduceMax(new)  present_other = Max(past_other, m)", [1])
    for token in (1, 9, 2, 3):
        largest.run({"new": [token]})
    largest.truncate(2)
    with pytest.raises(tolva.InputError, match="recurrent value"):
        largest.truncate(1)


SUM = "s = ReduceSum(new)  present_other = Add(past_other, s)"
LARGEST = "m = ReduceMax(new)  present_other = Max(past_other, m)"
WINDOW = "c = Concat<axis=0>(past_other, new)  present_other = Slice(c, minus_three, end)"


def test_the_length_is_that_of_the_longest_cache(model):
    state = model.stateful()
    assert state and state.length == len(state) == 0
    decode(state, [1, 2, 3])
    assert state.length == len(state) == len(state.copy()) == 3
    assert list(state) == list(dict(state)) == ["past_key", "past_value"]
    seen = set()
    state.run(step_feed([[4]], 3), after=lambda *_: seen.add(len(state)))
    assert (seen, len(state)) == ({3}, 4)
    state.truncate(1)
    assert len(state) == 1

    window = beside_a_cache(WINDOW, ["past_2"])
    window.run({"new": [1, 2, 3, 4, 5]})
    assert (window.length, len(window["past_other"])) == (5, 3)


def test_assigned_values_are_copied_and_the_state_goes_on_from_them(model):
    source, state = model.stateful(), model.stateful()
    expected = decode(source, [1, 2, 3, 4])
    decode(state, [9])
    key, value = source["past_key"][:, :, :3], source["past_value"][:, :, :3]
    state["past_key"], state["present_value"] = key, value.tolist()
    key[:] = 0
    assert state.length == 3
    np.testing.assert_array_equal(decode(state, [4], start=3), expected[3:])
    state.truncate(1)
    np.testing.assert_array_equal(decode(state, [2, 3], start=1), expected[1:3])


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("past_key", random(1, 3, 2, 8), tolva.InputError, "'past_key': expected shape"),
        ("past_key", random(2, 2, 8), tolva.InputError, "'past_key': expected rank 4"),
        ("past_key", np.full((1, 2, 2, 8), "a"), tolva.InputError, "'past_key': expected float32"),
        ("present_key", None, tolva.InputError, "'past_key': expected float32, but got None"),
        ("past_keys", EMPTY, KeyError, "did you mean 'past_key'"),
        ("ids", [[1]], KeyError, "not among"),
    ],
)
def test_a_wrong_assignment_changes_nothing(name, value, error, message):
    state = tolva.Model(decoder()).stateful()
    decode(state, [1, 2])
    saved = dict(state)
    with pytest.raises(error, match=message):
        state[name] = value
    np.testing.assert_equal(dict(state), saved)


@pytest.mark.parametrize("order", [1, -1])
def test_truncate_does_not_go_back_past_an_assigned_recurrent_value(order):
    state = beside_a_cache(LARGEST, [1])
    for name, value in [("past_kv", [1, 2, 9]), ("past_other", [9])][::order]:
        state[name] = value
    for token in (1, 2):
        with pytest.raises(tolva.InputError, match="recurrent value"):
            state.truncate(2)
        state.run({"new": [token]})
    state.truncate(4)
    assert state["past_kv"].tolist() == [1, 2, 9, 1]


def test_truncate_refuses_an_assigned_cache_that_may_be_a_window_or_has_another_length():
    state = beside_a_cache(WINDOW, ["past_2"])
    state["past_kv"] = state["past_other"] = [3, 4, 5]
    with pytest.raises(tolva.InputError, match=r"'past_other'.*were assigned"):
        state.truncate(2)
    state = tolva.Model(decoder()).stateful()
    decode(state, [1, 2])
    state["past_value"] = random(1, 2, 5, 8)
    with pytest.raises(tolva.InputError, match="length 5 where another cache has 2"):
        state.truncate(1)


def outcome_of_truncating(state, length):
    try:
        state.truncate(length)
    except tolva.InputError as error:
        return str(error)
    return state.run({"new": [4]})["y"], dict(state)


@pytest.mark.parametrize(("text", "shape"), [(SUM, [1]), (LARGEST, [1]), (WINDOW, ["past_2"])])
@pytest.mark.parametrize("tokens", [[], [1, 9], [1, 9, 2, 3]], ids=len)
def test_a_pickled_state_truncates_or_refuses_as_the_original_does(text, shape, tokens):
    state = beside_a_cache(text, shape)
    for token in tokens:
        state.run({"new": [token]})
    twin = pickle.loads(pickle.dumps(state))
    for length in range(6):
        np.testing.assert_equal(*(outcome_of_truncating(each.copy(), length) for each in (twin, state)))


def test_pickled_states_continue_with_the_same_results_and_share_one_model(model):
    used, fresh = model.stateful(), model.stateful()
    decode(used, [1, 2, 3])
    twin, fresh_twin = pickle.loads(pickle.dumps([used, fresh]))
    assert twin._model is fresh_twin._model
    assert twin.length == 3
    np.testing.assert_array_equal(decode(twin, [4, 5], start=3), decode(used, [4, 5], start=3))
    batch = step_feed([[1], [2]], 0)
    np.testing.assert_array_equal(fresh_twin.run(batch)[0], fresh.run(batch)[0])


@pytest.mark.parametrize("value", [np.array(["a", "é"], object), np.array([True, False]), np.float16([1, 2])])
def test_a_pickled_state_keeps_its_own_pairs_and_any_dtype(value):
    proto = parse_model("next = Identity(x)  y = Identity(h)", {"x": value, "h": value}, ["y", "next"])
    state = tolva.Model(proto).stateful({"next": "h"})
    state.run([value])
    assert pickle.loads(pickle.dumps(state)).run([value[::-1]])["y"].tolist() == value.tolist()


@pytest.mark.parametrize("tokens", [[], [1, 2]], ids=["first run", "later run"])
def test_a_profile_times_the_next_run_and_leaves_the_state_as_it_was(model, tokens):
    state = model.stateful()
    decode(state, tokens)
    saved = dict(state)
    profile = state.profile(step_feed([[7]], len(tokens)), runs=3)
    assert profile.runs == 3
    assert {step.shape for step in profile if step.type == "Concat"} == {(1, 2, len(tokens) + 1, 8)}
    with pytest.raises(tolva.RunError):
        state.profile(step_feed([[99]], len(tokens)))
    with pytest.raises(tolva.Error, match="runs"):
        state.profile(step_feed([[7]], len(tokens)), runs=0)
    np.testing.assert_equal(dict(state), saved)
    expected = decode(model.stateful(), [*tokens, 3])[-1]
    np.testing.assert_array_equal(decode(state, [3], start=len(tokens))[0], expected)


def allocations_of(call):
    """Fails each of them in turn."""
    for count in itertools.count():
        _core.fail_allocation(count)
        try:
            call()
            return count
        except tolva.LimitError:
            pass
        finally:
            _core.fail_allocation(-1)


def test_a_profile_appends_in_place_also_to_a_cache_that_has_no_room_yet():
    roomy = tolva.Model(decoder()).stateful()
    decode(roomy, [1, 2])

    def allocations_of_later_runs(state):
        few, more = (allocations_of(partial(state.profile, step_feed([[3]], 2), runs)) for runs in (2, 12))
        return more - few

    assert allocations_of_later_runs(roomy.copy()) == allocations_of_later_runs(roomy)


def merged_decoder(cached_encoder, source_length):
    """As Optimum merges T5's and Whisper's decoders. A placeholder's first free size is 0, and others 1."""
    cache = 'float[batch_size, 2, "{}", 4]'.format
    encoder = cache("encoder_sequence_length_out").replace('"encoder_sequence_length_out"', source_length)
    names = {"past": "past_key_values.0", "present": "present.0"}
    outputs = f"float[] logits, {cache('past_decoder_sequence_length + 1')} D, {encoder} E"
    proto = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[batch_size, 2, decoder_sequence_length, 4] new,
           float[batch_size, 2, encoder_sequence_length, 4] hidden,
           {cache("past_decoder_sequence_length")} PD, {encoder} PE, bool[1] use_cache_branch)
          => ({outputs}) {{
          logits, D, E = If (use_cache_branch) <
            then_branch = cached () => (float[] a, float[] b, float[] c) {{
              b = Concat<axis=2>(PD, new)  s = ReduceSum(b)  t = ReduceSum(PE)  a = Mul(s, t)
              c = {cached_encoder}
            }},
            else_branch = first () => (float[] d, float[] e, float[] f) {{
              e = Identity(new)  f = Neg(hidden)  u = ReduceSum(e)  v = ReduceSum(f)  d = Mul(u, v)
            }}>
        }}""")
    real = {
        "PD": "{past}.decoder.key",
        "PE": "{past}.encoder.key",
        "D": "{present}.decoder.key",
        "E": "{present}.encoder.key",
    }
    branches = [attribute.g for attribute in proto.graph.node[0].attribute]
    for value in (*proto.graph.input, *proto.graph.output):
        value.name = real.get(value.name, value.name).format(**names)
    for node in (*proto.graph.node, *branches[0].node, *branches[1].node):
        for operands in (node.input, node.output):
            operands[:] = [real.get(name, name).format(**names) for name in operands]
    return proto


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"precision": "float16"}], ids=str)
@pytest.mark.parametrize("dummies", [False, True])
@pytest.mark.parametrize(
    ("cached_encoder", "source_length"),
    [
        ("Constant<value = float[0, 2, 1, 4] {}>()", "encoder_sequence_length_out"),
        ("Constant<value = float[0, 2, 7, 4] {}>()", "7"),
        ("Identity(PE)", "encoder_sequence_length_out"),
    ],
    ids=["placeholder", "placeholder of a fixed length", "passed along"],
)
def test_a_merged_decoder_keeps_its_encoders_cache(cached_encoder, source_length, dummies, options):
    state = tolva.Model(merged_decoder(cached_encoder, source_length), **options).stateful()
    hidden = np.ones((1, 2, 7, 4), np.float32) / 8

    def step(token, count=1, cached=True, **more):
        new = np.full((1, 2, count, 4), token / 8, np.float32)
        return state.run({"new": new, "hidden": hidden, "use_cache_branch": [cached], **more})[
            "logits"
        ].item()

    first = dict(zip(state, (hidden[:, :, :1], hidden), strict=True)) if dummies else {}
    assert step(1, count=3, cached=False, **first) == -7 * 3
    state.truncate(2)
    assert [step(2), step(3)] == [-7 * 4, -7 * 7]
    state.truncate(1)
    assert step(5) == -7 * 6
    np.testing.assert_array_equal(state["past_key_values.0.encoder.key"], -hidden)
    restored = dict(state)
    state.reset()
    assert [step(1, **restored), step(1)] == [-7 * 7, -7 * 8]
    state["past_key_values.0.encoder.key"] = hidden
    state = pickle.loads(pickle.dumps(state))
    state.truncate(1)
    assert step(5) == 7 * 6


def test_a_branch_that_clears_a_value_gives_no_placeholder():
    text = """present = If<then_branch = clear () => (float[] a) { a = Constant<value = float[0] {}>() },
                           else_branch = keep () => (float[] b) { b = Identity(past) }>(clears)
              y = ReduceSum(past)"""
    feed = {"clears": np.array(False), "past": random(2)}
    state = tolva.Model(parse_model(text, feed, ["y", "present"], shapes={"past": ["n"]})).stateful()
    state.run(feed)
    assert state["past"].shape == (2,)
    state.run({"clears": True})
    assert state["past"].shape == (0,)


def test_a_buffer_that_runs_empty_is_no_placeholder():
    text = "all = Concat<axis=0>(past, x)  present = Slice(all, two, end)  y = Slice(all, zero, two)"
    constants = {"zero": np.int64([0]), "two": np.int64([2]), "end": np.int64([2**60])}
    feed, shapes = {"x": random(1), "past": random(1)}, {"x": ["new"], "past": ["past"]}
    state = tolva.Model(parse_model(text, feed, ["y", "present"], constants, shapes=shapes)).stateful()
    chunks = [state.run({"x": samples})["y"].tolist() for samples in ([1, 2, 3], [4], [5, 6])]
    assert chunks == [[1, 2], [3, 4], [5, 6]]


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


def test_a_value_of_unknown_rank_must_be_fed_at_first():
    proto = parse_model("next = Add(h, x)  y = Neg(next)", {"x": random(2), "h": random(2)}, ["y", "next"])
    state = tolva.Model(proto, shapes={"h": None}).stateful({"next": "h"})
    for use in (lambda: state["h"], lambda: state.run([[1, 2]])):
        with pytest.raises(tolva.InputError, match="rank of 'h' is unknown"):
            use()
    state.run({"x": [1, 2], "h": [1, 1]})
    assert state.run([[1, 2]])["y"].tolist() == [-3, -5]


def test_a_state_follows_its_model_through_a_resize():
    proto = parse_model("next = Add(h, x)  y = Neg(next)", {"x": random(2), "h": random(2)}, ["y", "next"])
    model = tolva.Model(proto)
    fresh, used = model.stateful({"next": "h"}), model.stateful({"next": "h"})
    used.run([[1, 2]])
    model.resize({"x": [3], "h": [3]})
    assert fresh.run([[1, 2, 3]])["y"].tolist() == [-1, -2, -3]
    with pytest.raises(tolva.InputError, match=r"input 'h': expected shape \(3,\)"):
        used.run([[1, 2, 3]])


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
        ({"present_key": 0}, "0 is no name"),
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
    def model(output):
        nodes = [
            helper.make_node("Add", [past, "past_length"], ["sum"]),
            helper.make_node("Neg", ["sum"], [output]),
        ]
        return tolva.Model(make_model(nodes, {"past_length": random(1), past: random(1)}, ["sum", output]))

    assert model(present).stateful().carry == {present: past}
    with pytest.raises(tolva.InputError, match=r"say what to carry.*'presently'.*'past_length'"):
        model("presently").stateful()
