"""Times a prompt, and decoding token by token with the cache inside each engine.

Each engine runs in a process of its own, and they take turns over the rounds. Perplexity is on the opening of
Hamlet. "greedy" says whether 64 greedily chosen tokens are those of ONNX Runtime in float32.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import limits, llama_cpp, report
from benchmarks.harness.decoders import DECODERS, token_feed
from benchmarks.harness.measure import in_own_process
from benchmarks.models import corpus, samples, sources
from benchmarks.models.cases import CASES, GPT2, SMOLLM2

REPOSITORIES = {"gpt2": GPT2, "smollm2": SMOLLM2}
# Each engine of integer products, with that of the same weights under float activations.
FLOAT_TWINS = {"tolva:w8a8": "tolva:int8", "tolva:w4a8": "tolva:int4", "tolva:nbits-int8": "tolva:nbits"}
INTEGER_ENGINES = ["tolva", "tolva:int8", "tolva:w8a8", "tolva:int4", "tolva:w4a8"]
TIMED_PROMPTS = 4  # The first also plans for its shapes.
TIMED_TOKENS = 24
GREEDY_TOKENS = 64
WINDOW = 512
WINDOWS = 8


def seconds_for_prompt(start, ids: np.ndarray) -> float:
    """With the logits of every position, which is what these files compute."""
    feed, times = token_feed(ids, 0), []
    for _ in range(TIMED_PROMPTS):
        step = start()
        before = time.perf_counter()
        step(feed)
        times.append(time.perf_counter() - before)
    return min(times)


def seconds_per_token(start, ids: np.ndarray) -> float:
    past = len(ids) - TIMED_TOKENS
    step = start()
    step(token_feed(ids[:past], 0))
    times = []
    for position in range(past, len(ids)):
        feed = token_feed(ids[position : position + 1], position)
        before = time.perf_counter()
        step(feed)
        times.append(time.perf_counter() - before)
    return statistics.median(times)


def greedy_tokens(start, prompt: np.ndarray) -> list[int]:
    step = start()
    tokens, position = list(prompt), 0
    for _ in range(GREEDY_TOKENS):
        logits = step(token_feed(tokens[position:], position))
        position = len(tokens)
        tokens.append(logits[0, -1].argmax())
    return tokens


def perplexity(start, repository: str) -> float:
    from tokenizers import Tokenizer

    text = corpus.play("tragedies/hamlet")
    ids = Tokenizer.from_file(str(sources.hub_file(repository, "tokenizer.json"))).compile().encode(text).ids
    losses = []
    for window in np.reshape(ids[: WINDOW * WINDOWS], (WINDOWS, WINDOW)):
        logits = start()(token_feed(window, 0))[0, :-1]
        logits = logits - logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(WINDOW - 1), window[1:]])
    return float(np.exp(np.mean(losses, dtype=np.float64)))


def run_round(engine: str, options: argparse.Namespace, judges: bool) -> dict:
    """Its "seconds" are by the titles of the table's columns."""
    repository = REPOSITORIES[options.model]
    name, _, form = engine.partition(":")
    if name == "llama.cpp":
        arguments = (TIMED_TOKENS, options.threads)
        times = {
            past: llama_cpp.seconds_per_token(repository, form, past, *arguments) for past in options.past
        }
        return {"seconds": {f"token after {past}": seconds for past, seconds in times.items()}}

    def ids(length):
        return samples.tokens(repository, 1, length)[0]

    start = DECODERS[engine](CASES[options.model].model(), options.threads)
    seconds = {
        f"token after {past}": seconds_per_token(start, ids(past + TIMED_TOKENS)) for past in options.past
    }
    result = {"seconds": seconds | {"prompt": seconds_for_prompt(start, ids(options.prompt))}}
    if judges:
        result["greedy"] = [int(token) for token in greedy_tokens(start, ids(16))]
        result["perplexity"] = perplexity(start, repository)
    return result


def summarise(rounds: dict[str, list[dict]]) -> dict[str, dict]:
    """Each engine's best times, its prompt's speed over float32's, and what rounding activations costs."""
    rows = {
        engine: first
        | {
            "seconds": {
                key: min(each["seconds"][key] for each in [first, *later]) for key in first["seconds"]
            }
        }
        for engine, (first, *later) in rounds.items()
    }
    for engine, row in rows.items():
        if "tolva" in rows and "prompt" in row["seconds"]:
            row["prompt_speedup"] = rows["tolva"]["seconds"]["prompt"] / row["seconds"]["prompt"]
        if "perplexity" in (twin := rows.get(FLOAT_TWINS.get(engine), {})):
            row["perplexity_change"] = row["perplexity"] / twin["perplexity"] - 1
    return rows


def text(rows: dict[str, dict]) -> str:
    timed = list(dict.fromkeys(key for row in rows.values() for key in row["seconds"]))
    formats = {"prompt_speedup": ".2f", "perplexity": ".3f", "perplexity_change": "+.2%"}
    reference = rows.get("onnxruntime", {}).get("greedy")

    def line(engine, row):
        times = [report.figure(row["seconds"].get(key), 1e3) for key in timed]
        greedy = "same" if row.get("greedy") == reference else "differs"
        return [
            engine,
            *times,
            *report.cells(row, formats),
            greedy if reference and "greedy" in row else report.MISSING,
        ]

    header = ["ms", *timed, "prompt vs float32", "perplexity", "vs float activations", "greedy"]
    return report.table(header, [line(*item) for item in rows.items()])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.decoding", description=__doc__)
    llamas = [f"llama.cpp:{form}" for form in llama_cpp.FORMATS]
    add = parser.add_argument
    add("--case", "--model", dest="model", choices=REPOSITORIES, default="smollm2")
    add("--engines", nargs="+", choices=[*DECODERS, *llamas])
    add("--integers", action="store_true", help="only tolva, with float and with 8-bit activations")
    add("--past", nargs="+", type=int, help="tokens before those timed; default: 128 and 900")
    add("--prompt", type=int, default=512, help="tokens in the timed prompt")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--speed-only", action="store_true", help="skip perplexity and greedy decoding")
    add("--output", type=Path, default=report.OUTPUT, help="the folder for decoding.json")
    limits.add_isa_option(parser)
    options = parser.parse_args()
    with_llama = options.model == "smollm2" and llama_cpp.is_installed()
    everything = [*DECODERS, *(llamas if with_llama else [])]
    options.engines = options.engines or (INTEGER_ENGINES if options.integers else everything)
    options.past = options.past or ([128] if options.integers else [128, 900])
    return options


def main() -> None:
    options = parse_arguments()
    rounds = {engine: [] for engine in options.engines}
    for number in range(options.rounds):
        for engine, results in rounds.items():
            judges = number == 0 and not options.speed_only
            results.append(in_own_process(run_round, engine, options, judges, isa=options.isa))
            times = (f"{key} {report.figure(time, 1e3)} ms" for key, time in results[-1]["seconds"].items())
            print(f"{engine}: {', '.join(times)}", file=sys.stderr, flush=True)
    rows = summarise(rounds)
    print(text(rows))
    about = limits.machine(options.threads, options.isa) | {"case": options.model, "prompt": options.prompt}
    report.write_json(options.output / "decoding.json", about | {"engines": rows})


if __name__ == "__main__":
    main()
