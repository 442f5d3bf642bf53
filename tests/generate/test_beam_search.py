"""Beam search, against the same rules written with whole arrays."""

import numpy as np
import pytest

from tests.generate.tiny_decoder import (
    VOCABULARY,
    generate,
    generator,
    greedy,
    log_softmax,
    logits_after,
    penalised,
)


def search(
    prompt, beams, max_tokens, end_tokens=(), length_penalty=1, repetition_penalty=1, should_stop=None
):
    running, finished = [(0.0, [])], []
    for length in range(1, max_tokens + 1):
        scores = np.ravel(
            [
                score + penalised(prompt + new, log_softmax(logits_after(prompt + new)), repetition_penalty)
                for score, new in running
            ]
        )
        best = np.argsort(-scores)[: max(2, 1 + len(end_tokens)) * beams]
        candidates = [(scores[at], [*running[at // VOCABULARY][1], at % VOCABULARY]) for at in best.tolist()]
        running = []
        for rank, (score, new) in enumerate(candidates):
            stops = new[-1] in end_tokens or (should_stop and should_stop(new))
            if not stops and length < max_tokens:
                running.append((score, new))
            elif rank < beams:
                finished.append((score / length**length_penalty, new, "stop" if stops else "length"))
        running, finished = running[:beams], sorted(finished, reverse=True)[:beams]
        if not running or (
            len(finished) == beams and running[0][0] / length**length_penalty <= finished[-1][0]
        ):
            break
    return finished[0][1:]


def random_case(seed):
    rng = np.random.default_rng(seed)
    prompt = rng.integers(VOCABULARY, size=1 + seed % 5).tolist()
    likely = greedy(prompt, 12)
    return prompt, {
        "beams": int(rng.integers(2, 7)),
        "max_tokens": int(rng.integers(1, 14)),
        "end_tokens": rng.choice(likely, size=seed % 4).tolist(),
        "length_penalty": rng.choice([1, 1, 0, 2, -0.5]),
        "repetition_penalty": rng.choice([1, 1.5]),
        "should_stop": (lambda new: sum(new[-2:]) % 3 == 0) if seed % 3 == 0 else None,
    }


@pytest.mark.parametrize("most", [16, 3], ids=["in one run", "in several runs"])
def test_searches_alone_and_together_find_the_reference_beam(most):
    cases = [random_case(seed) for seed in range(40)]
    expected = [search(prompt, **request) for prompt, request in cases]
    assert {reason for _, reason in expected} == {"stop", "length"}
    assert any(new != greedy(prompt, len(new)) for (prompt, _), (new, _) in zip(cases, expected, strict=True))
    shared = generator(max_sequences=most)
    together = [shared.start(prompt, **request) for prompt, request in cases]
    shared.advance(together)
    alone = [generate(prompt, generator(max_sequences=most), **request) for prompt, request in cases]
    for replies in (alone, together):
        assert [(reply.tokens(), reply.finish_reason) for reply in replies] == expected


def test_more_beams_than_tokens_search_all_pairs():
    totals = [
        log_softmax(logits_after([7]))[first] + log_softmax(logits_after([7, first]))
        for first in range(VOCABULARY)
    ]
    assert generate([7], beams=200, max_tokens=2).tokens() == list(divmod(np.argmax(totals), VOCABULARY))


def test_a_search_shows_no_tokens_until_it_finishes():
    shared = generator()
    reply = shared.start([1, 2], beams=3, max_tokens=5)
    shared.advance([reply], 4)
    assert (reply.tokens(), reply.finish_reason) == ([], None)
    shared.advance([reply], 1)
    assert (reply.tokens(), reply.finish_reason) == search([1, 2], 3, 5)
