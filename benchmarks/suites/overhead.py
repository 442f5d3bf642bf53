"""The cost of a call from Python: a model of one node on a few numbers, beside ONNX Runtime."""

from onnx import helper

from benchmarks.harness import report
from benchmarks.harness.engines import ENGINES
from benchmarks.harness.measure import Settings
from benchmarks.harness.synthetic import synthetic_case, time_case


def main() -> None:
    case = synthetic_case("one_node", (1, 8), lambda: ([helper.make_node("Relu", ["x"], ["y"])], {}))
    seconds = time_case(case, Settings(("tolva", "onnxruntime")))
    lines = [
        [ENGINES[engine].title, report.figure(time, 1e6), f"{time / seconds['onnxruntime']:.2f}"]
        for engine, time in seconds.items()
    ]
    print(report.table(["engine", "microseconds a call", "of ONNX Runtime's"], lines))


if __name__ == "__main__":
    main()
