"""tolva beside OpenVINO with both in bfloat16: their times, and their errors against float32.

They take short turns in one process, so that a slow spell of the machine hits both.
"""

import argparse
import statistics
import time

from benchmarks import report
from benchmarks.accuracy import worst_error
from benchmarks.cases import CASES
from benchmarks.engines import load_openvino, load_tolva
from benchmarks.worker import time_runs

CONVOLUTIONAL = ["resnet18", "resnet50", "mobilenetv2", "mobilenetv3", "efficientnet_b0", "ocr_det"]
TURN_SECONDS = 0.04
REST_SECONDS = 0.002  # Lets the last engine's threads stop spinning.


def compare(name: str, threads: int, seconds: float) -> list[str]:
    job = (CASES[name].model(), CASES[name].feed(), None, threads)
    expected = list(load_tolva(*job)())
    runs = [load_tolva(*job, precision="bfloat16"), load_openvino(*job, precision="bf16")]
    errors = [worst_error(list(run()), expected) for run in runs]
    times = [[] for _ in runs]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for run, own in zip(runs, times, strict=True):
            time.sleep(REST_SECONDS)
            own += time_runs(run, TURN_SECONDS, fewest=2)[1:]
    ours, theirs = map(statistics.median, times)
    figures = [f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}"]
    return [CASES[name].title, *figures, *(f"{error:.1e}" for error in errors)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bfloat16", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: the convolutional ones")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each case")
    options = parser.parse_args()
    lines = [compare(name, options.threads, options.seconds) for name in options.case or CONVOLUTIONAL]
    print(report.table(["case", "tolva, ms", "OpenVINO, ms", "ratio", "tolva's error", "OpenVINO's"], lines))


if __name__ == "__main__":
    main()
