"""Times text generation beside llama.cpp and onnxruntime-genai, with 8-bit and with 4-bit weights.

Each engine has a process of its own. It first scores lines of Hamlet token by token, and is timed only if its
losses are near those of tolva in float32. On the seeded model that perplexity is a check and nothing more.
The engines then take turns over the rounds, and each keeps its best. Every time includes sampling, with the
same settings and no end token. A round of tokens continues the round before it, and a prompt is new each
time. A start is a new Python process up to its first token, with imports, the tokenizer and a warm disk.

A ratio is against the best peer with weights of the same width, and above 1 is better. llama.cpp runs with
and without flash attention, and starts with and without mmap. The share of the memory's speed is that of the
bytes in tolva's profile of a token, which are nearly all weights, and of its cache.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import limits, report
from benchmarks.harness.decoding_worker import CONTINUATIONS
from benchmarks.harness.measure import EngineError, Entry, Settings, Worker
from benchmarks.models import cache, corpus, folders, language
from benchmarks.models.gguf_files import gguf_file

WEIGHTS = ("int8", "int4")
SPEEDS = ("after128", "after2000", "prompt", "batch")
MEASURES = (*SPEEDS, "start", "perplexity")
ENGINES = {
    "tolva": {"precision": "int8"},
    "tolva:float": {},  # The same weights, with float32 activations.
    "tolva:int8-cache": {"precision": "int8", "cache": "int8"},
    "llama.cpp": {},
    "llama.cpp:no-flash": {"flash": False},
    "llama.cpp:no-mmap": {"mmap": False},
    "genai": {},
}
# A setting that changes only some measures takes only those.
ONLY = {
    "llama.cpp:no-flash": (*SPEEDS, "perplexity"),
    "llama.cpp:no-mmap": ("start",),
    "tolva:int8-cache": ("after2000", "perplexity"),
}
FLASH_SETTINGS = ("llama.cpp", "llama.cpp:no-flash")
CLEARLY_SLOWER = 1.1
GENAI_OPTIONS = ("accuracy_level=4", "prune_lm_head=true")

TIMED_TOKENS = {"smollm2": 32, "seeded-1b": 10}
SCORED_TOKENS = {"smollm2": 512, "seeded-1b": 64}
CHECKED_TOKENS = 32
# Of the losses, as a share of their spread. Unrelated losses would be at 1.4. Random weights magnify
# rounding: in 4 bits every engine is near 0.65 on them, and near 0.25 on trained ones.
TOLERANCES = {"smollm2": {"int8": 0.1, "int4": 0.5}, "seeded-1b": {"int8": 0.2, "int4": 1.0}}
TEXT_TOKENS = 2048
CACHE_ITEM_BYTES = {"float16": 2, "int8": 1}


def entry(engine: str, model: str, weights: str) -> Entry:
    """Makes the engine's files if they are missing."""
    family, options, folder = engine.partition(":")[0], ENGINES[engine], language.FOLDERS[model]()
    if family == "llama.cpp":
        return Entry(family, gguf_file(model, weights), options)
    if family == "genai":
        return Entry(
            family, folders.genai_export(f"{model}_timed_{weights}", folder, weights, *GENAI_OPTIONS)
        )
    return Entry(family, folder, options | {"weights": weights})


def loss_error(losses: list[float], reference: list[float]) -> float:
    expected = np.array(reference[: len(losses)])
    return float(np.sqrt(np.mean((losses - expected) ** 2)) / expected.std())


def perplexity(losses: list[float]) -> float:
    return math.exp(np.mean(losses))


@contextlib.contextmanager
def noting_failure(row: dict):
    try:
        yield
    except EngineError as error:
        row["failure"] = str(error)


class Race:
    """The measuring of one model. A row of results has a list of the rounds for each measure."""

    def __init__(self, model: str, settings: Settings):
        from tokenizers import Tokenizer

        self.model, self.settings, self.folder = model, settings, language.FOLDERS[model]()
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json")).compile()
        self.text = list(tokenizer.encode(" ".join(corpus.spoken_words("tuning")[:TEXT_TOKENS])).ids)
        path = cache.folder("references") / f"{model}-losses{SCORED_TOKENS[model]}.json"
        self.reference = json.loads(cache.ensure(path, self.write_reference).read_text())["losses"]

    def worker(self, who: Entry, measures: list[str], scored_tokens: int = 0) -> Worker:
        job = dataclasses.asdict(who) | {"threads": self.settings.threads, "rounds": self.settings.rounds}
        job |= {"measures": measures, "text": self.text}
        job |= {"timed_tokens": TIMED_TOKENS[self.model], "scored_tokens": scored_tokens}
        return Worker(job, self.settings, "benchmarks.harness.decoding_worker")

    def write_reference(self, target: Path) -> None:
        with self.worker(Entry("tolva", self.folder), ["losses"], SCORED_TOKENS[self.model]) as worker:
            report.write_json(target, worker.take_turn())

    def check(self, worker: Worker, weights: str) -> dict:
        losses = worker.take_turn()["losses"]
        if not (error := loss_error(losses, self.reference)) <= TOLERANCES[self.model][weights]:
            raise EngineError(f"wrong: its losses differ from float32's by {error:.2f} of their spread")
        is_whole = len(losses) == len(self.reference)
        return {"loss_error": error} | ({"perplexity": perplexity(losses)} if is_whole else {})

    def start(self, who: Entry) -> dict:
        before = time.perf_counter()
        with self.worker(who, ["start"]) as worker:
            return worker.take_turn() | {"seconds": time.perf_counter() - before}

    def run(self, weights: str, wanted: dict[str, list[str]]) -> dict[str, dict]:
        """Takes the measures that are wanted of each engine. Loading for the check also warms the start."""
        entries = {engine: entry(engine, self.model, weights) for engine in wanted}
        rows, workers = {engine: {} for engine in wanted}, {}

        def in_turn(measure, take_round):
            print(f"{self.model}, {weights}: {measure}", file=sys.stderr, flush=True)
            for engine in [engine for engine in wanted if measure in wanted[engine]] * self.settings.rounds:
                if "failure" not in (row := rows[engine]):
                    with noting_failure(row):
                        result = take_round(engine)
                        row.setdefault(measure, []).append(result)

        with contextlib.ExitStack() as stack:
            for engine, measures in wanted.items():
                counted = ["bytes"] if is_ours(engine) else []
                turns = ["losses", *counted, *(speed for speed in SPEEDS if speed in measures)]
                scored = SCORED_TOKENS[self.model] if "perplexity" in measures else CHECKED_TOKENS
                workers[engine] = stack.enter_context(self.worker(entries[engine], turns, scored))
                with noting_failure(rows[engine]):
                    rows[engine] |= self.check(workers[engine], weights)
                    rows[engine] |= workers[engine].take_turn() if counted else {}
            for speed in SPEEDS:
                if any(speed in measures for measures in wanted.values()):
                    in_turn(speed, lambda engine: workers[engine].take_turn())
        if any("start" in measures for measures in wanted.values()):
            in_turn("start", lambda engine: self.start(entries[engine]))
        return rows


def is_ours(engine: str) -> bool:
    return engine.startswith("tolva")


def best_of(row: dict) -> dict[str, float]:
    """Seconds, or for "memory" bytes. Noise only ever adds to either."""
    if "failure" in row:
        return {}
    best = {key: min(each["seconds"] for each in row[key]) for key in (*SPEEDS, "start") if key in row}
    return best | ({"memory": min(each["peak_bytes"] for each in row["start"])} if "start" in row else {})


def summarise(rows: dict[str, dict], config: dict, read_bytes: float) -> dict[str, dict]:
    """Adds each engine's "best", and for tolva its "ratios" and its "share_of_memory_speed"."""
    rows = {engine: row | {"best": best_of(row)} for engine, row in rows.items()}
    peers = [row["best"] for engine, row in rows.items() if not is_ours(engine)]
    heads = 2 * config["num_hidden_layers"] * config["num_key_value_heads"]
    for engine, row in ((engine, row) for engine, row in rows.items() if is_ours(engine)):
        item_bytes = CACHE_ITEM_BYTES[ENGINES[engine].get("cache", "float16")]
        position_bytes = heads * language.head_size(config) * item_bytes
        rivals = {key: [peer[key] for peer in peers if key in peer] for key in row["best"]}
        row["ratios"] = {key: min(values) / row["best"][key] for key, values in rivals.items() if values}
        row["share_of_memory_speed"] = {
            key: (row["bytes_without_cache"] + kind.past * position_bytes) / row["best"][key] / read_bytes
            for key, kind in CONTINUATIONS.items()
            if kind.sequences == 1 and key in row["best"]
        }
    return rows


def outpaced_settings(rows: dict[str, dict]) -> set[tuple[str, str]]:
    """Each measure at which one way of attention is clearly llama.cpp's slower one, with that engine."""
    times = {engine: rows[engine]["best"] for engine in FLASH_SETTINGS if engine in rows}
    return {
        (engine, speed)
        for engine, own in times.items()
        for other in times.values()
        for speed in SPEEDS
        if own.get(speed, 0) > CLEARLY_SLOWER * other.get(speed, math.inf)
    }


COLUMNS = {
    "after128": ("token after 128, ms", lambda seconds: seconds * 1e3),
    "after2000": ("after 2,000, ms", lambda seconds: seconds * 1e3),
    "prompt": ("prompt of 512, ms", lambda seconds: seconds * 1e3),
    "batch": ("8 at once, tokens/s", lambda seconds: 1 / seconds),
    "start": ("first token, ms", lambda seconds: seconds * 1e3),
    "memory": ("peak, MB", lambda count: count / 1e6),
}


def text(model: str, result: dict) -> str:
    rows = {
        f"{weights} {engine}": row
        for weights, rows in result["weights"].items()
        for engine, row in rows.items()
    }
    keys = [key for key in COLUMNS if any(key in row["best"] for row in rows.values())]
    lines = []
    for name, row in rows.items():
        figures = [report.figure(key in row["best"] and COLUMNS[key][1](row["best"][key])) for key in keys]
        lines.append([name, *figures, *report.cells(row, {"perplexity": ".2f"})])
        for title, key, form in (
            ("ratio", "ratios", ".2f"),
            ("of memory's speed", "share_of_memory_speed", ".0%"),
        ):
            if row.get(key):
                lines.append([f"  {title}", *report.cells(row[key], dict.fromkeys(keys, form)), ""])
    notes = [
        f"Perplexity in float32: {result['float32_perplexity']:.2f}, on {SCORED_TOKENS[model]} tokens. "
        f"Memory reads {result['read_bytes'] / 1e9:.1f} GB/s.",
        *(f"{name} fails: {row['failure']}" for name, row in rows.items() if "failure" in row),
    ]
    header = [model, *(COLUMNS[key][0] for key in keys), "perplexity"]
    return "\n".join([report.table(header, lines), "", *notes, ""])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.suites.decoding",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    for name, choices in {
        "models": language.FOLDERS,
        "weights": WEIGHTS,
        "engines": ENGINES,
        "measures": MEASURES,
    }.items():
        add(f"--{name}", nargs="+", choices=choices, default=list(choices))
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--output", type=Path, default=report.OUTPUT, help="the folder for decoding.json")
    limits.add_isa_option(parser)
    return parser.parse_args()


def wanted_measures(options: argparse.Namespace, skipped: set[tuple[str, str]]) -> dict[str, list[str]]:
    wanted = {
        engine: [
            measure
            for measure in options.measures
            if measure in ONLY.get(engine, MEASURES) and (engine, measure) not in skipped
        ]
        for engine in options.engines
    }
    return {engine: measures for engine, measures in wanted.items() if measures}


def main() -> None:
    options = parse_arguments()
    settings = Settings(threads=options.threads, rounds=options.rounds, isa=options.isa)
    # Both models have heads of one size, so a way of attention that loses on the first skips the second.
    skipped = {weights: set() for weights in options.weights}
    results, failures = {}, 0
    for model in options.models:
        race = Race(model, settings)
        machine = limits.measure_limits(options.threads, options.isa)
        raced = {
            weights: race.run(weights, wanted_measures(options, skipped[weights])) for weights in skipped
        }
        read_bytes = machine.best_with(limits.measure_limits(options.threads, options.isa)).read_bytes
        for weights, rows in raced.items():
            raced[weights] = summarise(rows, language.config_of(race.folder), read_bytes)
            skipped[weights] |= outpaced_settings(raced[weights])
            failures += sum("failure" in row for row in rows.values())
        results[model] = {
            "float32_perplexity": perplexity(race.reference),
            "read_bytes": read_bytes,
            "weights": raced,
        }
        print(text(model, results[model]), flush=True)
        about = limits.machine(options.threads, options.isa)
        report.write_json(options.output / "decoding.json", about | {"models": results})
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
