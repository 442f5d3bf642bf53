"""The process in which one engine generates text. It takes the measures of its job, a round in each turn."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

from benchmarks.harness.decoders import DECODERS, Decoder
from benchmarks.harness.worker import peak_bytes, serve

FIRST_PROMPT = "The first thing to know about the sea is"
SCORED_PROMPT = 32
TIMED_PROMPT = 512
WARM_UP_TOKENS = 2  # The process was stopped since its last turn.


@dataclasses.dataclass(frozen=True)
class Continuation:
    sequences: int
    past: int


CONTINUATIONS = {
    "after128": Continuation(1, 128),
    "after2000": Continuation(1, 2000),
    "batch": Continuation(8, 128),
}


def seconds_of(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def first_token(decoder: Decoder) -> dict:
    prompt = decoder.encode(FIRST_PROMPT)
    decoder.reserve(1, 2 * len(prompt))
    decoder.read([prompt])
    return {"peak_bytes": peak_bytes()}


def losses(decoder: Decoder, text: list[int], count: int) -> dict:
    decoder.reserve(1, SCORED_PROMPT + count)
    return {"losses": decoder.score(text[:SCORED_PROMPT], text[SCORED_PROMPT:][:count])}


def prompts(decoder: Decoder, text: list[int]) -> Iterator[dict]:
    for start in itertools.count():
        decoder.reserve(1, TIMED_PROMPT + 2)
        yield {"seconds": seconds_of(decoder.read, [text[start : start + TIMED_PROMPT]])}


def tokens(decoder: Decoder, kind: Continuation, job: dict) -> Iterator[dict]:
    """Each round goes on where the last one ended, since not every engine can rewind a batch."""
    count = job["timed_tokens"]
    decoder.reserve(kind.sequences, kind.past + job["rounds"] * (WARM_UP_TOKENS + count) + 2)
    decoder.read([job["text"][index * kind.past :][: kind.past] for index in range(kind.sequences)])
    while True:
        decoder.advance(WARM_UP_TOKENS)
        yield {"seconds": seconds_of(decoder.advance, count) / (count * kind.sequences)}


def work(job: dict) -> Iterator[dict]:
    decoder = DECODERS[job["engine"]](job["model"], job["threads"], **job["options"])
    for measure in job["measures"]:
        if measure == "start":
            yield first_token(decoder)
        elif measure == "losses":
            yield losses(decoder, job["text"], job["scored_tokens"])
        elif measure == "bytes":
            yield {"bytes_without_cache": decoder.bytes_without_cache()}
        elif measure == "prompt":
            yield from itertools.islice(prompts(decoder, job["text"]), job["rounds"])
        else:
            yield from itertools.islice(tokens(decoder, CONTINUATIONS[measure], job), job["rounds"])


if __name__ == "__main__":
    serve(work)
