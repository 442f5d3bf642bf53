"""One engine on one case, in a process of its own: ``python -m benchmarks.harness.worker JOB``.

Engines cannot share a process: their thread pools spin after a run, and their memory would add up.
"""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness.accuracy import worst_error
from benchmarks.harness.engines import ENGINES

FEWEST_RUNS = 5
WARM_UP_SHARE = 0.25  # Of the time that is measured.


def time_runs(run, seconds: float, fewest: int) -> list[float]:
    times = []
    end = time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage starts from the parent's peak.
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024


def load(job: dict, feed: dict) -> Callable[[], list]:
    return ENGINES[job["engine"]].load(job["model"], feed, job["outputs"], job["threads"], **job["options"])


def work(job: dict) -> Iterator[dict]:
    """Reports on the first result, and then on each round."""
    feed = dict(np.load(job["feed"]))
    start = time.perf_counter()
    run = load(job, feed)
    outputs = run()
    first = {"first_seconds": time.perf_counter() - start, "peak_bytes": peak_bytes()}
    expected = list(np.load(job["expected"]).values())
    yield first | {"error": worst_error(outputs, expected)}
    while True:
        time_runs(run, job["seconds"] * WARM_UP_SHARE, fewest=1)
        seconds = statistics.median(time_runs(run, job["seconds"], FEWEST_RUNS))
        # Timed runs take other paths than the first: cached plans, reused memory.
        yield {"seconds": seconds, "error": worst_error(run(), expected)}


def serve(reports: Callable[[dict], Iterator[dict]]) -> None:
    """Answers each line of its input with the next report on the command line's job, as a line of JSON."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Some engines print.
    for _, report in zip(sys.stdin, reports(json.loads(sys.argv[1])), strict=False):
        print(json.dumps(report), file=answers, flush=True)


if __name__ == "__main__":
    serve(work)
