"""Which token follows from a row of logits."""

import numpy as np
import pytest

import tolva
from tests.generate.tiny_decoder import (
    VOCABULARY,
    generate,
    generator,
    greedy,
    log_softmax,
    logits_after,
    penalised,
)
from tests.support import random

PROMPT = [3, 141, 59, 26]
SMOOTH = 2 * random(VOCABULARY, seed=7)
TIED = np.round(SMOOTH)


def chances(logits, temperature, top_k=None, top_p=1.0, min_p=0.0):
    logits = np.float64(logits) / temperature
    if top_k:
        logits = np.where(logits < np.sort(logits)[-min(top_k, len(logits))], -np.inf, logits)
    weights = np.exp(log_softmax(logits))
    order = np.argsort(-logits, kind="stable")
    ahead = np.cumsum(weights[order]) - weights[order]
    weights[order[1:][ahead[1:] >= top_p]] = 0
    weights[weights < min_p * weights.max()] = 0
    return weights / weights.sum()


def draws(logits, count, **request):
    return generate([0], max_tokens=count, on_logits=lambda *_: logits, **request).tokens()


@pytest.mark.parametrize("logits", [SMOOTH, TIED], ids=["smooth", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.5},
        {"temperature": 3, "top_k": 10},
        {"temperature": 2, "top_k": 1000},
        {"temperature": 1e30, "top_k": 70},
        {"temperature": 1, "top_p": 0.8},
        {"temperature": 4, "top_p": 0.15},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1.5, "min_p": 0.1},
        {"temperature": 1, "min_p": 1},
        {"temperature": 2, "top_k": 40, "top_p": 0.7, "min_p": 0.25},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_their_chances(logits, options):
    count = 2000
    expected = count * chances(logits, **options)
    seen = np.bincount(draws(logits, count, seed=1, **options), minlength=VOCABULARY)
    assert not seen[expected == 0].any()
    assert seen[expected > 12].all()
    # Pearson's statistic, with the rare tokens as one class.
    common = expected > 5
    seen, expected = (np.append(row[common], row[~common].sum()) for row in (seen, expected))
    statistic = np.sum((seen - expected) ** 2 / np.maximum(expected, 1))
    assert statistic < len(seen) + 4 * np.sqrt(2 * len(seen))


def test_greedy_tokens_are_the_likeliest():
    assert generate(PROMPT, max_tokens=40).tokens() == greedy(PROMPT, 40)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 1e-9}, {"beams": 3}], ids=str)
def test_a_tie_goes_to_the_lowest_token(options):
    logits = np.zeros(VOCABULARY, np.float32)
    logits[[149, 70, 71]] = 1
    assert draws(logits, 5, **options) == [70] * 5


@pytest.mark.parametrize("temperature", [1e-300, 1e-6])
def test_a_tiny_temperature_is_greedy(temperature):
    assert generate(PROMPT, max_tokens=20, temperature=temperature).tokens() == greedy(PROMPT, 20)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 9}, {"beams": 2}])
def test_a_hook_can_force_and_forbid_tokens_with_infinities(options):
    assert draws(np.where(np.arange(VOCABULARY) == 99, np.inf, SMOOTH), 9, **options) == [99] * 9
    assert draws(np.where(np.arange(VOCABULARY) == 149, -50, -np.inf), 9, **options) == [149] * 9
    with pytest.raises(tolva.RunError, match="every logit is minus infinity"):
        draws(np.full(VOCABULARY, -np.inf), 1, **options)
    with pytest.raises(tolva.RunError, match="the logit of token 140 is NaN"):
        draws(np.where(np.arange(VOCABULARY) == 140, np.nan, SMOOTH), 1, **options)


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch():
    request = {"max_tokens": 30, "temperature": 3, "top_p": 0.9}
    alone = [generate(PROMPT[: 1 + seed], seed=seed, **request).tokens() for seed in range(6)]
    shared = generator(max_sequences=4)
    replies = [shared.start(PROMPT[: 1 + seed], seed=seed, **request) for seed in range(6)]
    shared.advance(replies)
    assert [reply.tokens() for reply in replies] == alone
    assert len(set(map(tuple, alone))) == 6


def test_without_a_seed_replies_differ():
    shared = generator()
    replies = [
        generate(PROMPT, using, max_tokens=20, temperature=9) for using in (shared, shared, None, None)
    ]
    assert len({tuple(reply.tokens()) for reply in replies}) == 4


@pytest.mark.parametrize("penalty", [0.8, 1.7])
def test_the_penalty_counts_each_token_once_and_comes_before_the_hook(penalty):
    def check(tokens, logits):
        np.testing.assert_allclose(logits, penalised(tokens, logits_after(tokens), penalty), atol=1e-4)

    reply = generate(PROMPT * 2, max_tokens=20, repetition_penalty=penalty, on_logits=check)
    assert reply.tokens() == greedy(PROMPT * 2, 20, lambda *seen: penalised(*seen, penalty))


def test_suppressed_tokens_are_not_chosen():
    first, second = np.argsort(-SMOOTH)[:2].tolist()

    def replace_the_others(tokens, logits):
        np.copyto(logits, SMOOTH, where=np.isfinite(logits))

    request = {"max_tokens": 3, "on_logits": replace_the_others}
    assert generate(PROMPT, suppress=[first], **request).tokens() == [second] * 3
    assert generate(PROMPT, suppress_first=[first], **request).tokens() == [second, first, first]


@pytest.mark.parametrize("alternatives", [0, 3, VOCABULARY])
@pytest.mark.parametrize("options", [{}, {"temperature": 5, "repetition_penalty": 2}, {"beams": 3}], ids=str)
def test_logprobs_are_the_models_own(options, alternatives):
    reply = generate(PROMPT, max_tokens=6, logprobs=alternatives, seed=0, **options)
    tokens = reply.tokens()
    assert len(reply.logprobs()) == 6
    assert reply.logprobs(4) == reply.logprobs()[4:]
    for place, (own, others) in enumerate(reply.logprobs()):
        expected = log_softmax(logits_after(PROMPT + tokens[:place]))
        assert own == pytest.approx(expected[tokens[place]], abs=1e-4)
        assert len(dict(others)) == alternatives
        values = [value for _, value in others]
        np.testing.assert_allclose(values, np.sort(expected)[::-1][:alternatives], atol=1e-4)
        np.testing.assert_allclose(values, expected[list(dict(others))], atol=1e-4)
    assert generate(PROMPT, max_tokens=1).logprobs() is None


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"temperature": -1}, "temperature is -1, but cannot be negative"),
        ({"temperature": np.nan}, "temperature is nan, but has to be a finite number"),
        ({"temperature": "hot"}, "temperature has to be a number"),
        ({"top_p": 1.5}, "top_p is 1.5, but can be at most 1"),
        ({"min_p": 2}, "min_p is 2, but can be at most 1"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_k": 0.5}, "top_k has to be a whole number"),
        ({"top_k": 10**30}, "top_k is out of range"),
        ({"max_tokens": 0}, "max_tokens is 0, but has to be at least 1"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"length_penalty": np.inf}, "length_penalty is inf"),
        ({"beams": 0}, "beams is 0"),
        ({"beams": 10**9}, "beams is 1000000000, but can be at most 1024"),
        ({"beams": 2, "temperature": 1}, "temperature has to be 0"),
        ({"logprobs": 151}, "logprobs is 151, but can be at most 150"),
        ({"seed": 1.5}, "seed has to be a whole number"),
        ({"on_logits": 1}, "on_logits has to be a function"),
        ({"inputs": [1]}, "inputs has to be a dict"),
    ],
)
def test_a_wrong_option_is_refused_by_name(request_, message):
    with pytest.raises(tolva.ConfigError, match=message):
        generator().start(PROMPT, **request_)


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**32, 2**70, 1.0, "a", None])
@pytest.mark.parametrize("name", ["prompt", "end_tokens", "suppress", "suppress_first"])
def test_a_wrong_token_is_refused_by_its_place(name, token):
    request = {"prompt": PROMPT, name: [0, token]}
    with pytest.raises(tolva.InputError, match=rf"{name}\[1\] is"):
        generator().start(request.pop("prompt"), **request)
