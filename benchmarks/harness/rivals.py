"""Every way in which the peers can run a task's model in less than float32, and how exact each is.

None of this depends on tolva, so files and verdicts are cached. ``python -m benchmarks.harness.rivals [name
...]`` fills the cache.
"""

import json
import sys
from collections.abc import Iterator

from benchmarks.harness import limits
from benchmarks.harness.engines import ENGINES
from benchmarks.harness.judge import TIMED_TOLERANCE, judge
from benchmarks.harness.measure import EngineError, Entry, Settings
from benchmarks.harness.quantizers import QUANTIZERS, quantized_file
from benchmarks.models import cache
from benchmarks.models.sources import UnavailableError
from benchmarks.models.tasks import MAX_ERROR, TASKS, Task

# OpenVINO runs what a quantiser has left in its default type, which is faster, or in float32.
RUNNERS = {
    "ONNX Runtime": ("onnxruntime", {}),
    "OpenVINO": ("openvino", {"precision": "default"}),
    "OpenVINO float32": ("openvino", {}),
}
Rival = tuple[str, Entry | None, dict]  # A title, and the verdict or ``{"failure": why}``.


def cached_verdict(task: Task, title: str, entry: Entry, settings: Settings) -> dict:
    """A failure is not cached, since a busy or full machine may have caused it."""
    machine = f"{limits.processor()}, {settings.isa or limits.widest_isa()}".replace("/", "-")
    folder = cache.folder(
        f"verdicts/{machine}/{entry.engine}-{ENGINES[entry.engine].version}/{task.case.name}"
    )
    try:
        file = cache.ensure(
            folder / f"{title}, {entry.model.stat().st_mtime_ns}.json",
            lambda target: target.write_text(json.dumps(judge(task, entry, settings, MAX_ERROR))),
        )
    except EngineError as error:
        return {"failure": str(error)}
    return json.loads(file.read_text())


def keeps_budget(verdict: dict) -> bool:
    return "failure" not in verdict and verdict["error"] <= MAX_ERROR


def on_quantized_file(task: Task, name: str, settings: Settings, may_make: bool) -> Iterator[Rival]:
    if not QUANTIZERS[name].is_installed:
        yield name, None, {"failure": f"{QUANTIZERS[name].package} is not installed"}
        return
    try:
        file = quantized_file(task, name, may_make)
    except UnavailableError as error:
        yield name, None, {"failure": str(error).strip().rpartition("\n")[2]}
        return
    for runner, (engine, options) in RUNNERS.items():
        if engine == "openvino" or file.suffix == ".onnx":
            title, entry = f"{runner}, {name}", Entry(engine, file, options, TIMED_TOLERANCE)
            yield title, entry, cached_verdict(task, title, entry, settings)


def rivals(task: Task, settings: Settings, may_make: bool = True) -> Iterator[Rival]:
    """Unless it `may_make` them, a quantised file that the cache lacks is a failure."""
    title, entry = (
        "OpenVINO, default",
        Entry("openvino", task.case.model(), {"precision": "default"}, TIMED_TOLERANCE),
    )
    yield title, entry, cached_verdict(task, title, entry, settings)
    fitting = set()
    for name, quantizer in QUANTIZERS.items():
        if quantizer.suits(task) and not (quantizer.is_fallback and quantizer.package in fitting):
            for title, entry, verdict in on_quantized_file(task, name, settings, may_make):
                if keeps_budget(verdict):
                    fitting.add(quantizer.package)
                yield title, entry, verdict


if __name__ == "__main__":
    for wanted in sys.argv[1:] or TASKS:
        for label, _, found in rivals(TASKS[wanted], Settings(threads=1)):
            print(f"{wanted:16} {label:36} {found}", flush=True)
