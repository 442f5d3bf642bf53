"""Times engines on a case: in rounds, taking turns, so that a slow spell of the machine hits them all."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import cache, convert
from benchmarks.cases import Case
from benchmarks.engines import ENGINES
from benchmarks.reference import Reference

WORKER_SECONDS = 300
OPENVINO_ISAS = {"avx2": "AVX2", "avx512": "AVX512_CORE"}


class EngineError(Exception):
    """An engine crashed, refused the model or gave a wrong answer."""


@dataclasses.dataclass(frozen=True)
class Settings:
    engines: tuple[str, ...]
    threads: int = 2
    rounds: int = 3
    seconds: float = 0.5  # Of timed runs in each round.
    isa: str | None = None

    def environment(self) -> dict:
        environment = dict(os.environ)
        if self.isa:
            environment["TOLVA_ISA"] = self.isa
        if self.isa in OPENVINO_ISAS:
            environment["ONEDNN_MAX_CPU_ISA"] = OPENVINO_ISAS[self.isa]
        return environment


def run_round(job: dict, settings: Settings) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "result.json"
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.worker", json.dumps(job | {"result": file}, default=str)],
            cwd=cache.REPOSITORY,
            env=settings.environment(),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=WORKER_SECONDS,
            check=False,
        )
        if not file.exists():
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise EngineError(f"ended by signal {-done.returncode}" if done.returncode < 0 else last_line)
        result = json.loads(file.read_text())
    if result["error"] > job["tolerance"]:
        raise EngineError(f"wrong: relative error {result['error']:.1e}, above {job['tolerance']:.1e}")
    return result


def summarise(rounds: list[dict]) -> dict:
    """Noise only ever adds time, so the best of the rounds' medians is the steadiest figure."""
    return {
        "seconds": min(result["seconds"] for result in rounds),
        "round_seconds": [result["seconds"] for result in rounds],
        "first_seconds": statistics.median(result["first_seconds"] for result in rounds),
        "peak_bytes": max(result["peak_bytes"] for result in rounds),
        "error": max(result["error"] for result in rounds),
    }


def measure(case: Case, reference: Reference, settings: Settings) -> dict[str, dict]:
    """Gives each engine's summary, or ``{"failure": why}``."""
    common = {
        "feed": case.feed_file(),
        "expected": reference.outputs,
        "outputs": reference.names,
        "threads": settings.threads,
        "seconds": settings.seconds,
    }
    rounds = {engine: [] for engine in settings.engines}
    failures = {}
    for engine in settings.engines * settings.rounds:
        if engine in failures:
            continue
        try:
            job = common | {
                "engine": engine,
                "model": convert.model_for(engine, case),
                "tolerance": reference.tolerance or ENGINES[engine].tolerance,
            }
            rounds[engine].append(run_round(job, settings))
        except (EngineError, convert.ConversionError) as error:
            failures[engine] = {"failure": str(error)}
        except subprocess.TimeoutExpired:
            failures[engine] = {"failure": f"no result in {WORKER_SECONDS} s"}
    return {engine: failures.get(engine) or summarise(rounds[engine]) for engine in settings.engines}
