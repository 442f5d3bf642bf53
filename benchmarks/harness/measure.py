"""Times engines on a case: in many short turns, so that a slow spell of the machine hits them all."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile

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
    engines: tuple[str, ...]
    threads: int = 2
    rounds: int = 8
    seconds: float = 0.15  # Of timed runs in each round.
    isa: str | None = None
    precision: str | None = None  # Only tolva and OpenVINO take one.

    def environment(self) -> dict:
        return dict(os.environ) | (ISA_ENVIRONMENTS[self.isa] if self.isa else {})


class Worker(contextlib.AbstractContextManager):
    """An engine's process. It is stopped between its turns, so that its threads cannot spin."""

    def __init__(self, job: dict, settings: Settings):
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.harness.worker", json.dumps(job, default=str)],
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


def measure(case: Case, reference: Reference, settings: Settings) -> dict[str, dict]:
    """Gives each engine's summary, or ``{"failure": why}``."""
    common = {
        "feed": case.feed_file(),
        "expected": reference.outputs,
        "outputs": reference.names,
        "threads": settings.threads,
        "seconds": settings.seconds,
        "options": {"precision": settings.precision} if settings.precision else {},
    }
    results, workers = {}, {}

    def checked_turn(engine: str) -> dict:
        turn = workers[engine].take_turn()
        tolerance = reference.tolerance or ENGINES[engine].tolerance
        if not turn["error"] <= tolerance:
            raise EngineError(f"wrong: relative error {turn['error']:.1e}, above {tolerance:.1e}")
        return turn

    with contextlib.ExitStack() as stack:
        for engine in settings.engines:
            try:
                job = common | {"engine": engine, "model": convert.model_for(engine, case)}
                workers[engine] = stack.enter_context(Worker(job, settings))
                results[engine] = checked_turn(engine) | {"round_seconds": []}
            except (EngineError, convert.ConversionError) as error:
                results[engine] = {"failure": str(error)}
        for engine in [*workers] * settings.rounds:
            try:
                if "failure" not in (result := results[engine]):
                    result["round_seconds"].append(checked_turn(engine)["seconds"])
                    result["seconds"] = min(result["round_seconds"])  # Noise only ever adds time.
            except EngineError as error:
                results[engine] = {"failure": str(error)}
    return results


def measure_all(case: Case, reference: Reference, settings: Settings) -> dict[str, dict]:
    """The same, but ends the program if an engine fails."""
    results = measure(case, reference, settings)
    for engine, result in results.items():
        if "failure" in result:
            raise SystemExit(f"{engine} fails on {case.name}: {result['failure']}")
    return results
