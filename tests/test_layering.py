"""A folder of csrc/ includes only itself and the folders before it in LAYERS."""

import posixpath
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "csrc"
LAYERS = [
    "include",
    "base",
    "tensor",
    "infershape",
    "graph",
    "ops",
    "builder",
    "formats",
    "backend",
    "cpu",
    "opencl",
    "passes",
    "plan",
    "runtime",
    "plugin",
    "api",
    "python",
]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def layer_of(header, including):
    if header == "Python.h" or header.startswith("numpy/"):
        return "python"
    if header.startswith("."):
        header = posixpath.normpath(posixpath.join(posixpath.dirname(including), header))
    folder = header.partition("/")[0]
    return folder if folder in LAYERS else None


def forbidden_includes(name, text):
    allowed = [None, *LAYERS[: LAYERS.index(name.partition("/")[0]) + 1]]
    return [header for header in INCLUDE.findall(text) if layer_of(header, name) not in allowed]


def test_every_folder_has_its_place():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} <= set(LAYERS)


def test_no_file_includes_a_later_layer():
    files = [path for path in SOURCE.rglob("*") if path.suffix in (".c", ".h", ".def")]
    assert files
    names = {path.relative_to(SOURCE).as_posix(): path.read_text("utf-8") for path in files}
    assert {name: found for name, text in names.items() if (found := forbidden_includes(name, text))} == {}


@pytest.mark.parametrize(
    "line", ['"runtime/model.h"', '"../cpu/backend.h"', "<Python.h>", "<numpy/ndarraytypes.h>"]
)
def test_a_breach_is_found(line):
    text = f'#include <stdio.h>\n#include "base/status.h"\n#include {line}\n'
    assert forbidden_includes("graph/graph.c", text) == [line[1:-1]]
