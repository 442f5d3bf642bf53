"""Large matrix products on cold weights: the share of the FMA peak, and the gain from a second thread."""

import argparse
import math
import os

import numpy as np
from onnx import helper

from benchmarks.harness import limits, report
from benchmarks.harness.engines import ENGINES
from benchmarks.harness.measure import Settings
from benchmarks.harness.synthetic import synthetic_case, time_case
from benchmarks.models.cases import Case

PEAK_TRIES = 6
# Rows, depth and columns: a square product, and a transformer's feed-forward block.
SHAPES = [(1024, 1024, 1024), (197, 768, 3072)]
CACHES_OF_WEIGHTS = 3  # With this much, a weight has left the cache before its next use.


def chain(rows: int, depth: int, columns: int) -> tuple[Case, int]:
    """Products in a row, from `depth` to `columns` and back. Also gives their operations."""
    pairs = math.ceil(CACHES_OF_WEIGHTS * limits.cache_bytes() / (2 * depth * columns * 4))
    shapes = [(depth, columns), (columns, depth)] * pairs

    def make_graph():
        random = np.random.default_rng(0)
        values = ["x", *(f"h{index}" for index in range(1, len(shapes))), "y"]
        nodes, weights = [], {}
        for index, shape in enumerate(shapes):
            weights[f"w{index}"] = random.standard_normal(shape, np.float32) / math.sqrt(shape[0])
            nodes.append(helper.make_node("MatMul", [values[index], f"w{index}"], [values[index + 1]]))
        return nodes, weights

    case = synthetic_case(f"gemm_{rows}x{depth}x{columns}x{len(shapes)}", (rows, depth), make_graph)
    return case, 2 * rows * depth * columns * len(shapes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.gemm", description=__doc__)
    parser.add_argument("--engines", default="tolva,onnxruntime")
    parser.add_argument("--rounds", type=int, default=Settings.rounds)
    arguments = parser.parse_args()
    engines = tuple(arguments.engines.split(","))
    # A shared machine's speed drifts, and its peak is the best that it shows.
    peak = max(limits.measure_limits(1, os.environ.get("TOLVA_ISA")).flops for _ in range(PEAK_TRIES))
    lines = []
    for shape in SHAPES:
        case, operations = chain(*shape)
        one, two = (time_case(case, Settings(engines, threads, arguments.rounds)) for threads in (1, 2))
        for engine in engines:
            rate = operations / one[engine]
            figures = [report.figure(rate, 1e-9), f"{rate / peak:.0%}", f"{one[engine] / two[engine]:.2f}"]
            lines.append([f"{'x'.join(map(str, shape))}, {ENGINES[engine].title}", *figures])
    print(f"{limits.processor()}: one core peaks at {peak / 1e9:.0f} GFLOP/s\n")
    print(report.table(["product", "GFLOP/s, one thread", "of peak", "two threads over one"], lines))


if __name__ == "__main__":
    main()
