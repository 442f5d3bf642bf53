"""Single products in float64, and an Einsum beside the MatMul that it spells, against ONNX Runtime."""

import argparse

import numpy as np
from onnx import helper

from benchmarks.harness import limits, report
from benchmarks.harness.measure import Settings
from benchmarks.harness.synthetic import synthetic_case, time_case

ENGINES = ("tolva", "onnxruntime")
# The operator, the dtype, the rows, and the side of a square B, which is the input again unless it is stored.
PRODUCTS = [
    ("MatMul", "float64", 512, 512, "fed"),
    ("MatMul", "float64", 512, 512, "stored"),
    *((op, "float32", rows, 1024, "stored") for rows in (1, 128) for op in ("MatMul", "Einsum")),
]


def product_case(op: str, dtype: str, rows: int, side: int, form: str):
    def make_graph():
        weights = {"w": np.random.default_rng(1).standard_normal((side, side), dtype)}
        attributes = {"equation": "bi,ij->bj"} if op == "Einsum" else {}
        node = helper.make_node(op, ["x", "w" if form == "stored" else "x"], ["y"], **attributes)
        return [node], weights if form == "stored" else {}

    return synthetic_case(f"{op}_{dtype}_{rows}x{side}_{form}", (rows, side), make_graph, dtype)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.products", description=__doc__)
    parser.add_argument("--threads", type=int, default=Settings.threads)
    parser.add_argument("--rounds", type=int, default=Settings.rounds)
    arguments = parser.parse_args()
    lines = []
    for op, dtype, rows, side, form in PRODUCTS:
        case = product_case(op, dtype, rows, side, form)
        seconds = time_case(case, Settings(ENGINES, arguments.threads, arguments.rounds))
        ours, theirs = (seconds[engine] for engine in ENGINES)
        figures = [report.figure(ours, 1e3), report.figure(theirs, 1e3), f"{theirs / ours:.2f}"]
        lines.append([f"{op}, {dtype}, {rows}x{side}x{side}, B {form}", *figures])
    print(f"{limits.processor()}, {arguments.threads} threads, in milliseconds\n")
    print(report.table(["product", "tolva", "ONNX Runtime", "ratio"], lines))


if __name__ == "__main__":
    main()
