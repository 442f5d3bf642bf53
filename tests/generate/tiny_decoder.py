"""A decoder of one attention layer, and the same in NumPy without a cache."""

import functools

import numpy as np

import tolva
from tests.support import random
from tolva import _core, ops

VOCABULARY, WIDTH, POSITIONS = 150, 8, 4096
TOKENS, PLACES = random(VOCABULARY, WIDTH), random(POSITIONS, WIDTH, seed=1)
QUERY, KEY, VALUE = (random(WIDTH, WIDTH, seed=seed) / 2 for seed in (2, 3, 4))
HEAD = random(WIDTH, VOCABULARY, seed=5)


def graph(biased=False):
    """A biased one adds its input `bias` to the logits."""
    ids, positions = (
        ops.Data(name, shape=["batch", "new"], dtype="int64") for name in ("input_ids", "position_ids")
    )
    pasts = [
        ops.Data(f"past_key_values.0.{part}", shape=["batch", 1, "past", WIDTH], dtype="float32")
        for part in ("key", "value")
    ]
    bias = ops.Data("bias", shape=["batch", 1, VOCABULARY], dtype="float32")
    x = ops.Gather(TOKENS, ids) + ops.Gather(PLACES, positions)
    attention = ops.Attention(
        x @ QUERY, x @ KEY, x @ VALUE, None, *pasts, is_causal=1, q_num_heads=1, kv_num_heads=1
    )
    mixed, key, value = attention.outputs[:3]
    logits = (x + mixed) @ HEAD
    outputs = {"logits": logits + bias if biased else logits, "present.0.key": key, "present.0.value": value}
    return tolva.Graph(
        "tiny",
        inputs=[ids, positions, *pasts, *([bias] if biased else [])],
        outputs=[ops.Identity(tensor, name=name) for name, tensor in outputs.items()],
    )


@functools.cache
def shared_model(biased=False):
    return tolva.Model(graph(biased), tolva.Context(threads=1))


def generator(model=None, **options):
    return _core.Generator((model or shared_model())._native, **options)


def generate(prompt, using=None, **request):
    using = using or generator()
    reply = using.start(prompt, **request)
    using.advance([reply])
    return reply


def logits_after(tokens):
    x = np.float64(TOKENS[list(tokens)] + PLACES[: len(tokens)])
    weights = np.exp(log_softmax((x @ KEY) @ (x[-1] @ QUERY) / np.sqrt(WIDTH)))
    return (x[-1] + weights @ (x @ VALUE)) @ HEAD


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def greedy(prompt, count, adjust=lambda tokens, logits: logits):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(np.argmax(adjust(tokens, logits_after(tokens)))))
    return tokens[len(prompt) :]


def penalised(tokens, logits, penalty):
    seen = np.isin(np.arange(len(logits)), tokens)
    return np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
