"""Trained models with samples to tune on, unseen samples to be judged on, and their task's own measure.

``python -m benchmarks.models.tasks [name ...]`` fills the cache.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.models import cache, corpus, samples
from benchmarks.models.architectures import ARCHITECTURES
from benchmarks.models.cases import CASES, MINILM, WHISPER, Case
from benchmarks.models.real_models import REAL_MODELS, WHISPER_PROMPT

MAX_ERROR = 0.05  # The budget: the relative L2 error of the worst output, on the worst unseen feed.
COUNTS = {"tuning": 8, "unseen": 32}
TOKENS = 128


@dataclasses.dataclass(frozen=True)
class Measure:
    """How far two models agree on what users take from them. 1 is full agreement."""

    title: str
    of: Callable[[np.ndarray, np.ndarray], float]  # Takes their first outputs, stacked over the unseen feeds.


@dataclasses.dataclass(frozen=True)
class Task:
    """A case, with feeds of the same shapes as its own."""

    case: Case
    make_feeds: Callable[[corpus.Part, int], dict]  # Each array has one entry for each feed.
    measure: Measure
    is_transformer: bool

    def feeds_file(self, part: corpus.Part) -> Path:
        path = cache.folder("samples") / f"{self.case.name}_{part}.npz"
        return cache.ensure(path, lambda target: np.savez(target, **self.make_feeds(part, COUNTS[part])))

    def feeds(self, part: corpus.Part) -> list[dict]:
        stacks = dict(np.load(self.feeds_file(part)))
        return [dict(zip(stacks, arrays, strict=True)) for arrays in zip(*stacks.values(), strict=True)]


def images(part, count):
    return {"input": corpus.photographs(part, count)[:, None]}


def printed_lines(part, count):
    return {"x": corpus.printed_lines(part, count)[:, None]}


def texts(repository: str, batch: int = 1, token_types: bool = False):
    def make_feeds(part, count):
        ids = samples.tokenized(repository, corpus.passages(part, count * batch, TOKENS), TOKENS)
        ids = ids.reshape(count, batch, TOKENS)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return feeds | ({"token_type_ids": np.zeros_like(ids)} if token_types else {})

    return make_feeds


def spectrograms(part, count):
    return {"input_features": np.stack([samples.spectrogram(clip) for clip in corpus.speech(part, count)])}


def choice_agreement(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.mean(actual.argmax(-1) == expected.argmax(-1)))


def similarity_correlation(pool: Callable[[np.ndarray], np.ndarray], actual, expected) -> float:
    """Spearman's correlation between two models' cosine similarities, over all pairs of samples."""

    def ranks(states):
        vectors = pool(states.reshape(-1, *states.shape[-2:])).astype(np.float64)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)].argsort().argsort()

    return float(np.corrcoef(ranks(actual), ranks(expected))[0, 1])


def transcript_agreement(actual: np.ndarray, expected: np.ndarray) -> float:
    """How often Whisper's float32 decoder chooses the same next token, along the text that was spoken."""
    import onnxruntime

    decoder = onnxruntime.InferenceSession(REAL_MODELS["whisper_decoder"].model())
    logits = ([], [])
    for (text, _), *encodings in zip(corpus.utterances("unseen", len(actual)), actual, expected, strict=True):
        (words,) = samples.tokenized(WHISPER, [f" {text}"], TOKENS)
        ids = np.int64([[*WHISPER_PROMPT, *words[words < WHISPER_PROMPT[0] - 1]]])
        for found, heard in zip(logits, encodings, strict=True):
            (scores,) = decoder.run(None, {"input_ids": ids, "encoder_hidden_states": heard})
            found.append(scores[0, len(WHISPER_PROMPT) - 1 :])
    return choice_agreement(*map(np.concatenate, logits))


TOP_1 = Measure("top-1 agreement", choice_agreement)
CHARACTERS = Measure("character agreement", choice_agreement)
NEXT_TOKENS = Measure("next-token agreement", transcript_agreement)
SENTENCES = Measure("rank correlation", functools.partial(similarity_correlation, lambda x: x.mean(axis=1)))
PICTURES = Measure("rank correlation", functools.partial(similarity_correlation, lambda x: x[:, 0]))

TASKS = {
    task.case.name: task
    for task in (
        Task(CASES["minilm_batch"], texts(MINILM, batch=8, token_types=True), SENTENCES, True),
        Task(CASES["vit_base"], images, TOP_1, True),
        Task(CASES["resnet50"], images, TOP_1, False),
        Task(CASES["resnet18"], images, TOP_1, False),
        Task(ARCHITECTURES["distilbert"], texts("distilbert/distilbert-base-uncased"), SENTENCES, True),
        Task(ARCHITECTURES["dinov2"], images, PICTURES, True),
        Task(ARCHITECTURES["mpnet"], texts("sentence-transformers/all-mpnet-base-v2"), SENTENCES, True),
        Task(CASES["whisper_encoder"], spectrograms, NEXT_TOKENS, True),
        Task(CASES["ocr_rec"], printed_lines, CHARACTERS, False),
    )
}

if __name__ == "__main__":
    for wanted in sys.argv[1:] or TASKS:
        print(
            TASKS[wanted].case.model(), *(TASKS[wanted].feeds_file(part).name for part in COUNTS), flush=True
        )
