import numpy as np
import onnxruntime
import pytest

import tolva
from benchmarks.models import samples
from benchmarks.models.cases import CASES

TOKENS = 64


def greedy(run, prompt):
    """`run` takes the feed of one step, without the cache, and gives the logits."""
    tokens, new = [], prompt
    while len(tokens) < TOKENS:
        total = prompt.shape[1] + len(tokens)
        positions = np.arange(total - new.shape[1], total)[None]
        logits = run(
            {"input_ids": new, "attention_mask": np.ones((1, total), np.int64), "position_ids": positions}
        )
        new = logits[:, -1:].argmax(axis=-1)
        tokens.append(new.item())
    return tokens


@pytest.mark.all_models
@pytest.mark.parametrize(
    ("case", "repository"),
    [("gpt2", "openai-community/gpt2"), ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")],
)
def test_greedy_decoding_through_a_state_gives_onnx_runtimes_tokens(case, repository):
    path, prompt = CASES[case].model(), samples.tokens(repository, 1, 12)
    state = tolva.Model(path).stateful()
    session, cache = onnxruntime.InferenceSession(path), dict(state)

    def feed_back(feed):
        logits, *presents = session.run(["logits", *state.carry], feed | cache)
        cache.update(zip(state.carry.values(), presents, strict=True))
        return logits

    assert greedy(lambda feed: state.run(feed)["logits"], prompt) == greedy(feed_back, prompt)
