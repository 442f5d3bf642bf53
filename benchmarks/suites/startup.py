"""From `import` to the first result, in a fresh process: .tolva files beside the .onnx that they came from.

NumPy is imported, and the feed read, before the clock starts. The files are in the page cache.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tolva
from benchmarks.harness import report
from benchmarks.models.cases import CASES
from benchmarks.suites.precision import CONVERSIONS

STARTS = {
    "tolva": "import tolva; outputs = tolva.Model(path).run(feed)",
    "onnxruntime": "import onnxruntime; outputs = onnxruntime.InferenceSession(path).run(None, feed)",
}
FILES = {"float32": {}, "packed": {"packed": True}} | CONVERSIONS
WORKER = """
import sys, time, numpy
path, feed = sys.argv[1], dict(numpy.load(sys.argv[2]))
start = time.perf_counter()
{start}
seconds = time.perf_counter() - start
peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
print([seconds, peak, float(numpy.linalg.norm(outputs[0]))])
"""


def measure(engine, model, feed):
    """Seconds, peak resident bytes, and the norm of the first output."""
    command = [sys.executable, "-c", WORKER.format(start=STARTS[engine]), model, feed]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def compare(case, files, folder, rounds):
    feed = folder / "feed.npz"
    np.savez(feed, **case.feed())
    starts = [("onnxruntime", case.model()), ("tolva", case.model())]
    starts += [
        ("tolva", tolva.convert(case.model(), folder / f"{name}.tolva", **FILES[name]).path) for name in files
    ]
    results = [[measure(*start, feed) for start in starts] for _ in range(rounds)]
    medians = [
        [statistics.median(values) for values in zip(*each, strict=True)]
        for each in zip(*results, strict=True)
    ]
    their_seconds, _, their_norm = medians[0]
    for (engine, path), (seconds, peak, norm) in zip(starts, medians, strict=True):
        is_exact = not FILES.get(Path(path).stem, {}).keys() - {"packed"}
        np.testing.assert_allclose(norm, their_norm, rtol=1e-3 if is_exact else 0.5)
        yield [
            case.name,
            engine,
            Path(path).name,
            f"{Path(path).stat().st_size / 1e6:.1f}",
            f"{seconds * 1e3:.0f}",
            f"{seconds / their_seconds:.2f}",
            f"{peak / 1e6:.0f}",
        ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.startup", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: resnet50 and minilm_short")
    parser.add_argument("--file", action="append", choices=FILES, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = options.case or ["resnet50", "minilm_short"]
        lines = [
            line
            for name in names
            for line in compare(CASES[name], options.file or FILES, Path(folder), options.rounds)
        ]
    print(report.table(["model", "engine", "file", "MB", "ms", "share", "peak MB"], lines))


if __name__ == "__main__":
    main()
