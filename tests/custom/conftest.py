import os
import shlex
import subprocess

import pytest

import tolva
from tolva._custom import registry as _custom


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    """No test leaves anything registered."""
    loaded = []
    load_plugin = _custom.load_plugin
    monkeypatch.setattr(_custom, "load_plugin", lambda path: loaded.extend(n := load_plugin(path)) or n)
    monkeypatch.setattr(_custom, "_registrations", [])
    yield
    for name in {*loaded, *(name for names, _ in _custom._registrations for name in names)}:
        tolva.unregister(name)


@pytest.fixture(scope="session")
def compile_plugin():
    def build(source, library, *flags):
        compiler = shlex.split(os.environ.get("CC", "cc"))
        strict = [
            "-std=c99",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-fvisibility=hidden",
            f"-I{tolva.get_include()}",
        ]
        subprocess.run([*compiler, *strict, *flags, "-shared", "-fPIC", source, "-o", library], check=True)
        return library

    return build
