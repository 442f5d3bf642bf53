"""What a blanket precision does to each float32 model: its results, its weights and its time.

The two models take turns, and the time is the median of the ratios of neighbouring runs, which a busy machine
disturbs least.
"""

import argparse
import statistics
import time

import numpy as np

import tolva
from benchmarks.harness import report
from benchmarks.models.cases import CASES

LEAST_PAIRS = 5


def cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    return float(actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected))


def seconds_of(model: tolva.Model, feed: dict) -> float:
    model.run(feed)  # Brings its own weights back into the cache.
    start = time.perf_counter()
    model.run(feed)
    return time.perf_counter() - start


def compare(name: str, precision: str, context: tolva.Context, seconds: float) -> list[str]:
    path, feed = CASES[name].model(), CASES[name].feed()
    with tolva.Model(path, context) as wide, tolva.Model(path, context, precision=precision) as narrow:
        worst = np.min([cosine(*pair) for pair in zip(narrow.run(feed), wide.run(feed), strict=True)])
        ratios = []
        end = time.perf_counter() + seconds
        while len(ratios) < LEAST_PAIRS or time.perf_counter() < end:
            ratios.append(seconds_of(narrow, feed) / seconds_of(wide, feed))
        weights = narrow.plan.weight_bytes / wide.plan.weight_bytes
    return [name, f"{worst:.6f}", f"{weights:.2f}", f"{statistics.median(ratios):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all that are float32")
    parser.add_argument("--precision", default="float16", choices=["float16", "bfloat16"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    options = parser.parse_args()
    names = options.case or [name for name, case in CASES.items() if case.float_twin is None]
    context = tolva.Context(threads=options.threads)
    lines = [compare(name, options.precision, context, options.seconds) for name in names]
    print(report.table(["case", "least cosine", "weights", "time"], lines))


if __name__ == "__main__":
    main()
