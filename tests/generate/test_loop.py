"""How replies advance: together, in pieces, from shared prefixes, and after failures."""

import gc
import itertools
import signal
import threading
import weakref

import numpy as np
import pytest

import tolva
from tests.generate.tiny_decoder import VOCABULARY, generate, generator, graph, greedy, shared_model
from tests.support import random
from tolva import _core

PROMPT = [3, 141, 59, 26, 5, 35]


class Runs(list):
    """A hook that notes each run's batch size and count of tokens."""

    def __call__(self, inputs, outputs, step):
        if step.index == 0:
            self.append(next(array.shape for array in inputs if array.dtype == np.int64))


def test_a_reply_ends_with_an_end_token_or_when_it_is_told_to():
    expected = greedy(PROMPT, 12)
    end = expected[5]
    reply = generate(PROMPT, end_tokens=[end], max_tokens=12)
    assert (reply.tokens(), reply.finish_reason) == (expected[: expected.index(end) + 1], "stop")
    reply = generate(PROMPT, should_stop=lambda new: new.tolist() == expected[:7], max_tokens=7)
    assert (reply.tokens(), reply.tokens(5), reply.finish_reason) == (expected[:7], expected[5:7], "stop")


@pytest.mark.parametrize("max_tokens", [None, 4, 100])
def test_a_reply_ends_where_the_context_does(max_tokens):
    reply = generate(PROMPT, generator(context_length=10), max_tokens=max_tokens)
    assert (reply.tokens(), reply.finish_reason) == (greedy(PROMPT, 4), "length")


def test_a_prompt_needs_a_token_and_room_for_another():
    with pytest.raises(tolva.LimitError, match=r"the prompt has 6 tokens, .* a context of 6"):
        generator(context_length=6).start(PROMPT)
    with pytest.raises(tolva.InputError, match="the prompt has no tokens"):
        generator().start([])


def test_waiting_replies_join_as_others_leave():
    shared, runs = generator(max_sequences=3), Runs()
    cases = [([first, *PROMPT[: first + 1]], count) for first, count in enumerate([9, 2, 4, 3, 5])]
    replies = [shared.start(prompt, max_tokens=count) for prompt, count in cases]
    shared.advance(replies, 0, runs)
    assert [reply.tokens() for reply in replies] == [greedy(*case) for case in cases]
    assert [new for _, new in runs if new > 1] == [2, 3, 4, 5, 6]
    assert [batch for batch, new in runs if new == 1] == [3, 2, 3, 2, 2, 2, 2, 2]


def test_only_the_given_replies_advance_and_only_so_far():
    shared = generator(max_sequences=1)
    first, second, idle = (shared.start(PROMPT[start:], max_tokens=5) for start in range(3))
    shared.advance([first, second], 2)
    shared.advance([second], 1)
    assert [len(reply.tokens()) for reply in (first, second, idle)] == [2, 3, 0]
    assert first.finish_reason is None
    for _ in range(2):
        shared.advance([first, second], 9)
        assert [first.tokens(), second.tokens()] == [greedy(PROMPT, 5), greedy(PROMPT[1:], 5)]


def test_a_list_of_replies_is_checked():
    shared = generator()
    reply = shared.start(PROMPT, max_tokens=2)
    with pytest.raises(tolva.InputError, match="reply 1 is listed twice"):
        shared.advance([reply, reply])
    with pytest.raises(tolva.InputError, match="reply 1 belongs to another generator"):
        shared.advance([reply, generator().start(PROMPT)])
    with pytest.raises(TypeError, match="expected a reply"):
        shared.advance([reply, None])
    shared.advance([])
    shared.advance([reply])
    assert reply.tokens() == greedy(PROMPT, 2)


def test_each_reply_has_its_own_fixed_inputs_and_shares_no_prefix():
    shared = generator(shared_model(biased=True))
    biases = [4 * random(1, 1, VOCABULARY, seed=seed) for seed in (8, 9)]
    expected = [greedy(PROMPT, 8, lambda _, logits, bias=bias: logits + bias) for bias in biases]
    replies = [shared.start(PROMPT, max_tokens=8, inputs={"bias": np.float64(bias)}) for bias in biases * 2]
    shared.advance(replies[:3])
    shared.advance(replies)
    assert [(reply.tokens(), reply.reused) for reply in replies] == [(new, 0) for new in expected * 2]


def test_a_chats_next_turn_reads_only_its_new_tokens():
    shared, chat = generator(), PROMPT
    for turn in range(3):
        reply, runs = shared.start(chat, max_tokens=4), Runs()
        shared.advance([reply], 0, runs)
        assert reply.tokens() == greedy(chat, 4)
        assert (reply.reused, runs[0]) == ((len(chat) - 3, (1, 3)) if turn else (0, (1, 6)))
        chat = [*chat, *reply.tokens(), 8, 9]


@pytest.mark.parametrize("max_tokens", [1, 6])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_same_prompt_again_reads_nothing_and_gives_the_same_bits(beams, max_tokens):
    shared = generator()
    first, *others = (generate(PROMPT, shared, max_tokens=max_tokens, beams=beams, logprobs=2) for _ in "abc")
    assert [(reply.reused, reply.logprobs()) for reply in others] == [(6, first.logprobs())] * 2
    shared.forget()
    assert generate(PROMPT, shared, max_tokens=1).reused == 0


def test_a_prompt_starts_from_the_longest_prefix_whether_finished_running_or_abandoned():
    shared = generator()
    generate([*PROMPT[:2], 0], shared, max_tokens=2)
    running = shared.start(PROMPT, max_tokens=9)
    shared.advance([running], 2)
    for prompt, reused in (([*PROMPT[:4], 1, 1], 4), (PROMPT[:3], 2), ([*PROMPT[:2], 0, 0, 0], 3)):
        reply = generate(prompt, shared, max_tokens=3)
        assert (reply.tokens(), reply.reused) == (greedy(prompt, 3), reused)
    shared.advance([running], 3)
    assert running.tokens() == greedy(PROMPT, 5)
    shared.forget()
    del running
    assert generate(PROMPT + greedy(PROMPT, 5), shared, max_tokens=1).reused == 10


def test_only_the_last_few_prefixes_are_kept():
    shared = generator()
    for first in range(20):
        generate([first, 1], shared, max_tokens=1)
    assert [generate([first, 1], shared, max_tokens=1).reused for first in (19, 12, 11)] == [2, 2, 0]


def test_random_traffic_gives_each_reply_its_own_tokens():
    rng, shared, live, history = np.random.default_rng(0), generator(max_sequences=3, chunk=5), [], [PROMPT]
    for _ in range(150):
        earlier = history[rng.integers(len(history))]
        prompt = earlier[: rng.integers(1, len(earlier) + 2)] + rng.integers(3, size=rng.integers(3)).tolist()
        live.append((prompt, shared.start(prompt, max_tokens=int(rng.integers(1, 9)))))
        shared.advance([reply for _, reply in live if rng.random() < 0.7], int(rng.integers(4)))
        for prompt, reply in live:
            assert reply.tokens() == greedy(prompt, len(reply.tokens()))
        history = [*history, *(prompt + reply.tokens() for prompt, reply in live)][-8:]
        live = [pair for pair in live if not pair[1].finish_reason and rng.random() < 0.9]


class HookError(Exception):
    pass


@pytest.mark.parametrize("hook", ["on_logits", "should_stop", "before", "after"])
def test_an_exception_comes_through_and_the_replies_go_on_afterwards(hook):
    def results(period):
        calls, shared, failures = itertools.count(1), generator(), 0

        def fail_now_and_then(*_):
            if next(calls) % period == 0:
                raise HookError

        hooks = {hook: fail_now_and_then}
        before, after = hooks.pop("before", None), hooks.pop("after", None)
        replies = [
            shared.start(PROMPT[start:], max_tokens=20, **options, **hooks)
            for start, options in enumerate([{}, {"temperature": 2, "seed": 3}, {"beams": 2}])
        ]
        while not all(reply.finish_reason for reply in replies):
            try:
                shared.advance(replies, 0, before, after)
            except HookError:
                failures += 1
        return [reply.tokens() for reply in replies], failures

    (expected, _), (actual, failures) = results(10**9), results(29)
    assert actual == expected
    assert failures > 1


def test_a_hook_keeps_its_arrays_and_may_return_other_logits():
    kept = []
    reply = generate(PROMPT, max_tokens=3, on_logits=lambda *arrays: kept.append(arrays))
    assert [int(logits.argmax()) for _, logits in kept] == reply.tokens()
    assert [tokens.tolist() for tokens, _ in kept] == [PROMPT + reply.tokens()[:count] for count in range(3)]
    reply = generate(PROMPT, max_tokens=3, on_logits=lambda _, logits: -np.float64(logits))
    assert reply.tokens() == greedy(PROMPT, 3, lambda _, logits: -logits)
    with pytest.raises(tolva.InputError, match="result of on_logits: expected None or a vector of 150"):
        generate(PROMPT, on_logits=lambda _, logits: logits[1:])


def test_a_step_hook_or_a_timeout_stops_the_call():
    shared = generator()
    reply = shared.start(PROMPT, max_tokens=4)
    with pytest.raises(tolva.Stopped) as stop:
        shared.advance([reply], 0, None, lambda inputs, outputs, step: step.index < 1)
    assert stop.value.step.index == 1
    with pytest.raises(tolva.Stopped, match="timeout of 0 seconds"):
        shared.advance([reply], 0, None, None, 0)
    shared.advance([reply], 0, None, None, 1000)
    assert reply.tokens() == greedy(PROMPT, 4)


def test_the_timeout_covers_all_runs_together():
    shared = generator()
    reply = shared.start(PROMPT, max_tokens=1000, on_logits=lambda *_: threading.Event().wait(0.002) or None)
    with pytest.raises(tolva.Stopped, match=r"timeout of 0\.02 seconds"):
        shared.advance([reply], 0, None, None, 0.02)


@pytest.mark.parametrize("length", [1, 4000], ids=["among tokens", "among a prompt's chunks"])
def test_a_signal_is_seen_though_every_run_is_short(length):
    def interrupt(*_):
        raise HookError

    shared = generator(chunk=1)
    replies = [shared.start([first] * length, max_tokens=4001 - length) for first in range(VOCABULARY)]
    former = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(HookError):
            shared.advance(replies)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, former)
    assert replies[-1].finish_reason is None
    assert generate(PROMPT, shared, max_tokens=3).tokens() == greedy(PROMPT, 3)


def test_a_hook_or_another_thread_cannot_disturb_a_call():
    shared, refusals = generator(), []
    others = [shared.start(PROMPT, max_tokens=9) for _ in range(3)]
    shared.advance(others, 1)

    def attempt(*calls):
        for call in calls:
            with pytest.raises(tolva.RunError, match="in the middle of another call"):
                call()
            refusals.append(call)

    def meddle(tokens, logits):
        calls = (lambda: shared.advance([reply]), lambda: shared.advance(others), shared.forget)
        attempt(*calls)
        thread = threading.Thread(target=attempt, args=(*calls, reply.tokens))
        thread.start()
        thread.join()
        assert PROMPT + reply.tokens() == tokens.tolist()
        others[0] = shared.start(PROMPT)

    reply = shared.start(PROMPT, max_tokens=3, on_logits=meddle)
    shared.advance([reply])
    assert (reply.tokens(), len(refusals)) == (greedy(PROMPT, 3), 21)


def test_a_generator_outlives_its_model_but_needs_an_open_one():
    model = tolva.Model(graph())
    shared = generator(model)
    model.close()
    assert generate(PROMPT, shared, max_tokens=3).tokens() == greedy(PROMPT, 3)
    with pytest.raises(tolva.ModelError, match="closed"):
        generator(model)


def test_a_reply_whose_hook_refers_to_it_is_collected():
    hook = Runs()
    hook.append(generator().start(PROMPT, should_stop=hook))
    alive = weakref.ref(hook)
    del hook
    gc.collect()
    assert alive() is None


def test_a_profiler_has_the_runs_of_prompts_and_of_tokens_apart():
    shared, profiler, steps = generator(chunk=3), _core.Profiler(), []
    reply = shared.start(PROMPT, max_tokens=9)
    shared.advance([reply], 4, None, lambda inputs, outputs, step: steps.append(step.name), -1, profiler)
    shared.advance([reply], 0, lambda inputs, outputs, step: steps.append(step.name), None, -1, profiler)
    assert reply.tokens() == greedy(PROMPT, 9)
    profiles = [(reads_prompt, tolva.Profile(*readings)) for reads_prompt, *readings in profiler.readings()]
    runs = [sum(profile.runs for kind, profile in profiles if kind == wanted) for wanted in (True, False)]
    assert runs == [2, 8]
    assert steps == [step.name for _, profile in profiles for _ in range(profile.runs) for step in profile]
    for _, profile in profiles:
        assert profile.overhead > 0
        assert all(0 < step.seconds < profile.seconds for step in profile)
        assert any(step.flops > 0 for step in profile)
