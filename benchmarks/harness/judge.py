"""How exact one way to run a model is on its task's unseen feeds, found in a process of its own."""

import math
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import worker
from benchmarks.harness.accuracy import worst_error
from benchmarks.harness.measure import EngineError, Entry, Settings, Worker, race
from benchmarks.harness.reference import load_outputs, reference_for, unseen_outputs
from benchmarks.models.tasks import TASKS, Task

# What a narrow model may be off by while it is timed. That only stops nonsense: `judge` finds the error.
TIMED_TOLERANCE = 0.9


def verdict(results: Iterator[list], expected: list[np.ndarray], agreement, limit: float = math.inf) -> dict:
    """The worst and the median error of the feeds' results, and `agreement` of their first outputs.

    At the first error above `limit` it gives only that one, and takes no more results.
    """
    errors, firsts = [], []
    for outputs, *wanted in zip(results, *expected, strict=True):
        errors.append(worst_error(outputs, wanted))
        if errors[-1] > limit:
            return {"error": errors[-1]}
        firsts.append(np.array(outputs[0]))  # An engine may lend its memory only until the next run.
    return {
        "error": max(errors),
        "median_error": float(np.median(errors)),
        "agreement": agreement(np.stack(firsts), expected[0]),
    }


def work(job: dict) -> Iterator[dict]:
    task = TASKS[job["task"]]
    feeds = task.feeds("unseen")
    current = dict(feeds[0])
    run = worker.load(job, current)

    def results():
        for feed in feeds:
            current.update(feed)
            yield run()

    yield verdict(results(), load_outputs(job["expected"]), task.measure.of, job["limit"])


def judge(task: Task, entry: Entry, settings: Settings, limit: float = math.inf) -> dict:
    """The entry's `verdict`. Raises EngineError if the engine cannot run the file."""
    job = {"task": task.case.name, "expected": unseen_outputs(task), "limit": limit}
    with Worker(job | entry.job(reference_for(task.case), settings), settings, __spec__.name) as process:
        return process.take_turn()


def race_judged(task: Task, entries: dict[str, Entry], verdicts: dict[str, dict], settings: Settings) -> dict:
    """Each entry's time with its verdict, which is found here if `verdicts` lacks it; or its failure."""
    results = race(task.case, reference_for(task.case), entries, settings)
    for name, result in results.items():
        if "failure" not in result:
            try:
                result |= verdicts[name] if name in verdicts else judge(task, entries[name], settings)
            except EngineError as error:
                results[name] = {"failure": str(error)}
    return results


if __name__ == "__main__":
    worker.serve(work)
