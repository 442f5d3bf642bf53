"""The machine, and the least time in which it could run a case."""

import argparse
import dataclasses
import hashlib
import json
import os
import platform
import shlex
import subprocess
from pathlib import Path

from benchmarks.models import cache

SOURCE = Path(__file__).with_suffix(".c")
AVX2_FLAGS = ["-mavx2", "-mfma"]
ISA_FLAGS = {"avx512": ["-mavx512f"], "avx_vnni": AVX2_FLAGS, "avx2": AVX2_FLAGS, "neon": [], "portable": []}
ASSUMED_CACHE_BYTES = 32 << 20  # Where the system does not tell.


def cpu_field(name: str) -> str:
    file = Path("/proc/cpuinfo")
    lines = file.read_text().splitlines() if file.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def processor() -> str:
    return cpu_field("model name") or platform.machine()


def widest_isa() -> str:
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    flags = cpu_field("flags").split()
    return "avx512" if "avx512f" in flags else "avx2" if "avx2" in flags else "portable"


def machine(threads: int, isa: str | None) -> dict:
    """What a file of results says about where they come from."""
    return {"processor": processor(), "isa": isa or widest_isa(), "threads": threads}


def runnable_isa(name: str) -> str:
    """Without AVX-VNNI both engines would silently run AVX2 under its name."""
    if name == "avx_vnni" and name not in cpu_field("flags").split():
        raise argparse.ArgumentTypeError("this processor has no AVX-VNNI")
    return name


def add_isa_option(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("TOLVA_ISA")
    parser.add_argument(
        "--isa", type=runnable_isa, choices=ISA_FLAGS, default=default, help="for tolva and OpenVINO"
    )


def cache_bytes() -> int:
    """The size of the largest cache."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(file.read_text().strip("K\n")) << 10 for file in files), default=ASSUMED_CACHE_BYTES)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Rates per second."""

    flops: float
    read_bytes: float

    def best_with(self, other: "Limits") -> "Limits":
        return Limits(max(self.flops, other.flops), max(self.read_bytes, other.read_bytes))

    def least_seconds(self, operations: int, weight_bytes: int) -> float:
        """Every operation at the peak rate, or weights that outgrow the cache read once."""
        reading = weight_bytes / self.read_bytes if weight_bytes > cache_bytes() else 0
        return max(operations / self.flops, reading)


def measure_limits(threads: int, isa: str | None = None) -> Limits:
    isa = isa or widest_isa()
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-std=c11", "-O2", "-ffp-contract=fast", "-pthread", *ISA_FLAGS[isa], SOURCE]
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    program = cache.ensure(
        cache.folder("tools") / f"limits-{isa}-{digest}",
        lambda target: subprocess.run([*command, "-o", target], check=True),
    )
    return Limits(**json.loads(subprocess.check_output([program, str(threads)])))
