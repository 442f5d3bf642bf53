"""Times engines on a case: in many short turns, so that a slow spell of the machine hits them all."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import convert
from benchmarks.harness.engines import ENGINES
from benchmarks.harness.reference import Reference
from benchmarks.models import cache
from benchmarks.models.cases import Case

WORKER_SECONDS = 300
# What holds tolva and OpenVINO to an instruction set. The other engines have no switch for it.
HELD_TO_AN_ISA = ("tolva", "openvino")
ISA_ENVIRONMENTS = {
    "avx512": {"TOLVA_ISA": "avx512", "ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"},
    "avx_vnni": {"TOLVA_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2_VNNI"},
    "avx2": {"TOLVA_ISA": "avx2", "TOLVA_CPU_DISABLE": "avx_vnni", "ONEDNN_MAX_CPU_ISA": "AVX2"},
    "neon": {"TOLVA_ISA": "neon"},
    "portable": {"TOLVA_ISA": "portable"},
}


class EngineError(Exception):
    """An engine crashed, refused the model or gave a wrong answer."""


@dataclasses.dataclass(frozen=True)
class Settings:
    engines: tuple[str, ...] = ()
    threads: int = 2
    rounds: int = 8
    seconds: float = 0.15  # Of timed runs in each round.
    isa: str | None = None
    precision: str | None = None  # Only tolva and OpenVINO take one.

    def environment(self) -> dict:
        return dict(os.environ) | (ISA_ENVIRONMENTS[self.isa] if self.isa else {})


@dataclasses.dataclass(frozen=True)
class Entry:
    """One way to run a case: an engine, a file, and options for the engine's loader."""

    engine: str
    model: Path
    options: dict = dataclasses.field(default_factory=dict)
    tolerance: float | None = None  # Where neither the case's nor the engine's applies.

    def job(self, reference: Reference, settings: Settings) -> dict:
        return dataclasses.asdict(self) | {"outputs": reference.names, "threads": settings.threads}


class Worker(contextlib.AbstractContextManager):
    """An engine's process. It is stopped between its turns, so that its threads cannot spin."""

    def __init__(self, job: dict, settings: Settings, module: str = "benchmarks.harness.worker"):
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, json.dumps(job, default=str)],
            cwd=cache.REPOSITORY,
            env=settings.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            bufsize=0,
        )

    def __exit__(self, *_):
        with self.log, self.process:
            self.process.kill()

    def take_turn(self) -> dict:
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        self.process.send_signal(signal.SIGCONT)
        if not select.select([self.process.stdout], [], [], WORKER_SECONDS)[0]:
            self.process.kill()
            raise EngineError(f"no result in {WORKER_SECONDS} s")
        if answer := self.process.stdout.readline():
            self.process.send_signal(signal.SIGSTOP)
            return json.loads(answer)
        status = self.process.wait()
        self.log.seek(0)
        raise EngineError(
            f"ended by signal {-status}" if status < 0 else self.log.read().strip().rpartition("\n")[2]
        )


def in_own_process(function: Callable, *arguments, isa: str | None = None):
    """Calls a function where the threads and the memory of its engine end with it."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, hold_to_isa, (isa,)) as pool:
        return pool.submit(function, *arguments).result()


def hold_to_isa(isa: str | None) -> None:
    """Only works before an engine is imported."""
    os.environ.update(Settings(isa=isa).environment())


def race(case: Case, reference: Reference, entries: dict[str, Entry], settings: Settings) -> dict[str, dict]:
    """Gives each entry's summary, or ``{"failure": why}``."""
    common = {"feed": case.feed_file(), "expected": reference.outputs, "seconds": settings.seconds}
    results, workers = {}, {}

    def checked_turn(name: str) -> dict:
        turn = workers[name].take_turn()
        tolerance = entries[name].tolerance or reference.tolerance or ENGINES[entries[name].engine].tolerance
        if not turn["error"] <= tolerance:
            raise EngineError(f"wrong: relative error {turn['error']:.1e}, above {tolerance:.1e}")
        return turn

    with contextlib.ExitStack() as stack:
        for name, entry in entries.items():
            try:
                workers[name] = stack.enter_context(Worker(common | entry.job(reference, settings), settings))
                results[name] = checked_turn(name) | {"round_seconds": []}
            except EngineError as error:
                results[name] = {"failure": str(error)}
        for name in [*workers] * settings.rounds:
            try:
                if "failure" not in (result := results[name]):
                    result["round_seconds"].append(checked_turn(name)["seconds"])
                    result["seconds"] = min(result["round_seconds"])  # Noise only ever adds time.
            except EngineError as error:
                results[name] = {"failure": str(error)}
    return results


def measure(case: Case, reference: Reference, settings: Settings) -> dict[str, dict]:
    """Races the settings' engines on the case's own file."""
    options = {"precision": settings.precision} if settings.precision else {}
    entries, results = {}, dict.fromkeys(settings.engines)
    for engine in settings.engines:
        try:
            entries[engine] = Entry(engine, convert.model_for(engine, case), options)
        except convert.ConversionError as error:
            results[engine] = {"failure": str(error)}
    return results | race(case, reference, entries, settings)


def measure_all(case: Case, reference: Reference, settings: Settings) -> dict[str, dict]:
    """The same, but ends the program if an engine fails."""
    results = measure(case, reference, settings)
    for engine, result in results.items():
        if "failure" in result:
            raise SystemExit(f"{engine} fails on {case.name}: {result['failure']}")
    return results
