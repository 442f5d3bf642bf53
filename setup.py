"""Builds the extension: in parallel, incrementally, and with each ISA's flags on its files alone."""

import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def read_settings() -> dict[str, list[str]]:
    settings: dict[str, list[str]] = defaultdict(list)
    for name, words in re.findall(r"(?m)^(\w+) \+= (.*)", Path("csrc/flags.mk").read_text("utf-8")):
        settings[name] += words.split()
    return settings


# Python's own flags are left out: they add debug information, and let results depend on its build.
SETTINGS = read_settings()
ISAS = {
    isa: (architecture, SETTINGS[f"FLAGS_{isa}"])
    for architecture in ("x86_64", "aarch64")
    for isa in SETTINGS[f"ISAS_{architecture}"]
}
EMBEDDED = {"sources": [str(path) for pattern in SETTINGS["EMBEDDED"] for path in Path().glob(pattern)]}


def read_version() -> str:
    header = Path("csrc/include/tolva/tolva.h").read_text("utf-8")
    return re.findall(r'#define TOLVA_VERSION "(.*)"', header)[0]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")


def target_architecture() -> str:
    triple = subprocess.run([*compiler(), "-dumpmachine"], capture_output=True, text=True, check=False)
    machine = triple.stdout.split("-")[0] or platform.machine()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)


def isa_of(source: Path) -> tuple[str | None, list[str]]:
    return ISAS.get(source.stem.rpartition("_")[2], (None, []))


def flags_for(source: Path) -> list[str]:
    flags = SETTINGS["FLAGS"] + isa_of(source)[1]
    if source.parts[1] in ("api", "generate"):
        flags += SETTINGS["HIDDEN_API_FLAGS"]
    if source.parts[1] == "python":
        flags += SETTINGS["PYTHON_FLAGS"]
        flags += ["-isystem", sysconfig.get_path("include"), "-isystem", numpy.get_include()]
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
        link += SETTINGS[f"LINK_FLAGS_{sys.platform}"]
        if os.environ.get("TOLVA_SYMBOLS") != "1":
            link.append("-s")
        link += [*SETTINGS["LIBS"], *shlex.split(os.environ.get("LDFLAGS", ""))]
        subprocess.run([*compiler(), *map(str, objects), *link, "-o", str(library)], check=True)


if __name__ == "__main__":
    setup(
        version=read_version(),
        ext_modules=[
            Extension("tolva._core", sorted(map(str, Path("csrc").rglob("*.c"))), py_limited_api=True)
        ],
        cmdclass={"build_ext": ParallelBuild},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
