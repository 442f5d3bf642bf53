"""Builds the extension: in parallel, incrementally, and with each ISA's flags on its files alone."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Python's own flags are left out: they add debug information, and let results depend on its build.
FLAGS = ["-std=c11", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"]
FLAGS += ["-pthread", "-D_GNU_SOURCE", "-Icsrc", "-Wall", "-Wextra"]
PYTHON_FLAGS = ["-DPy_LIMITED_API=0x030B0000", "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION"]

# A file named *_<isa>.c is compiled only for that architecture, with these flags.
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
ISAS = {
    "avx2": ("x86_64", AVX2_FLAGS),
    "avx512": ("x86_64", [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]),
    "neon": ("aarch64", []),
}

# What the assembler reads into an object, unknown to the compiler's list of dependencies.
EMBEDDED = {
    "sources": [*map(str, Path("csrc/opencl/kernels").glob("*.cl")), "csrc/opencl/kernels/arguments.h"]
}


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")


def target_architecture() -> str:
    triple = subprocess.run([*compiler(), "-dumpmachine"], capture_output=True, text=True, check=False)
    machine = triple.stdout.split("-")[0] or platform.machine()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)


def isa_of(source: Path) -> tuple[str | None, list[str]]:
    return ISAS.get(source.stem.rpartition("_")[2], (None, []))


def flags_for(source: Path) -> list[str]:
    flags = FLAGS + isa_of(source)[1]
    if source.parts[1] == "python":
        flags += [*PYTHON_FLAGS, "-isystem", sysconfig.get_path("include"), "-isystem", numpy.get_include()]
    if os.environ.get("TOLVA_WERROR") == "1":
        flags.append("-Werror")
    return flags + shlex.split(os.environ.get("CFLAGS", ""))


def is_fresh(target: Path, command: list[str]) -> bool:
    """Whether the same command made the object, after the last change to anything that it includes."""
    try:
        if target.with_suffix(".command").read_text() != shlex.join(command):
            return False
        rule = target.with_suffix(".d").read_text().replace("\\\n", " ")
        built = target.stat().st_mtime_ns
        needs = shlex.split(rule.partition(": ")[2]) + EMBEDDED.get(target.stem, [])
        return all(os.stat(path).st_mtime_ns <= built for path in needs)
    except OSError:
        return False


class ParallelBuild(build_ext):
    def compile_one(self, source: Path) -> Path:
        target = Path(self.build_temp, source).with_suffix(".o")
        command = [*compiler(), *flags_for(source), "-MMD", "-c", str(source), "-o", str(target)]
        if self.force or not is_fresh(target, command):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.with_suffix(".command").unlink(missing_ok=True)
            if subprocess.run(command, check=False).returncode != 0:
                raise SystemExit(f"error: could not compile {source}")
            target.with_suffix(".command").write_text(shlex.join(command))
        return target

    def build_extension(self, extension: Extension) -> None:
        architecture = target_architecture()
        sources = [path for path in map(Path, extension.sources) if isa_of(path)[0] in (None, architecture)]
        # The ISA tables take longest, so they start first.
        sources.sort(key=lambda path: "micro" not in path.parts)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with ThreadPoolExecutor(cores) as pool:
            objects = list(pool.map(self.compile_one, sources))

        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        link = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
        if sys.platform == "linux":
            link.append("-Wl,--build-id")  # It keys the packed weights in .tolva files.
        if os.environ.get("TOLVA_SYMBOLS") != "1":
            link.append("-s")
        link += ["-pthread", "-lm", "-ldl", *shlex.split(os.environ.get("LDFLAGS", ""))]
        subprocess.run([*compiler(), *map(str, objects), *link, "-o", str(library)], check=True)


if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension("tolva._core", sorted(map(str, Path("csrc").rglob("*.c"))), py_limited_api=True)
        ],
        cmdclass={"build_ext": ParallelBuild},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
