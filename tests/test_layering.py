"""Folders depend one way: each uses only itself and those before it in these lists."""

import ast
import graphlib
import posixpath
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "csrc"

# A folder with rooms in it comes after them.
C_ORDER = """
    include/tolva base tensor infershape graph ops builder
    formats/io formats/container formats/contrib formats/onnx formats
    backend
    cpu/simd cpu/micro cpu/common cpu/gemm
    cpu/random cpu/elementwise cpu/movement cpu/reduce cpu/image cpu/signal cpu/text
    cpu/matmul cpu/conv cpu/quantized cpu/attention cpu/recurrent cpu/ml cpu
    opencl/driver opencl/kernels opencl
    passes/rewrite passes/precision passes/clean passes/fuse passes/quantized passes/decoding passes
    plan runtime plugin api generate python
""".split()  # noqa: SIM905

# "tolva" is the package's __init__.py. The modules after it use tolva as its users do.
PYTHON_ORDER = """
    tolva._core tolva._base tolva._graph tolva.ops tolva.infershape tolva.delegates tolva._runtime
    tolva._custom tolva._tools tolva._tune tolva._generate tolva.testing tolva.dask tolva
    tolva.backend tolva.ort tolva.demo tolva._cli tolva.__main__ pytest_tolva
    benchmarks benchmarks.models benchmarks.models.export benchmarks.harness benchmarks.suites
    benchmarks.__main__
""".split()  # noqa: SIM905

INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
C_FILES = [path for path in SOURCE.rglob("*") if path.suffix in (".c", ".h", ".def")]


def folder_of(header, including):
    if header == "Python.h" or header.startswith("numpy/"):
        return "python"
    if header.startswith("."):
        header = posixpath.normpath(posixpath.join(posixpath.dirname(including), header))
    return posixpath.dirname(header)


def forbidden_includes(name, text):
    later = C_ORDER[C_ORDER.index(posixpath.dirname(name)) + 1 :]
    return [header for header in INCLUDE.findall(text) if folder_of(header, name) in later]


def test_every_c_folder_has_its_place():
    assert {path.parent.relative_to(SOURCE).as_posix() for path in C_FILES} <= set(C_ORDER)


def test_no_c_file_includes_a_later_folder():
    texts = {path.relative_to(SOURCE).as_posix(): path.read_text("utf-8") for path in C_FILES}
    assert texts
    assert {name: found for name, text in texts.items() if (found := forbidden_includes(name, text))} == {}


@pytest.mark.parametrize(
    "line",
    ['"runtime/model.h"', '"cpu/conv/conv.h"', '"../backend.h"', "<Python.h>", "<numpy/ndarraytypes.h>"],
)
def test_a_forbidden_include_is_found(line):
    text = f'#include <stdio.h>\n#include "cpu/micro/micro.h"\n#include {line}\n'
    assert forbidden_includes("cpu/matmul/matmul.c", text) == [line[1:-1]]


MODULES = {
    ".".join(path.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for top in (ROOT / "python/tolva", ROOT / "python/pytest_tolva", ROOT / "benchmarks")
    for path in top.rglob("*.py")
}


def imported_modules(node):
    """Ours that the code imports, also inside functions. What only a type checker imports does not count."""
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names} & MODULES.keys()
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        known = {*MODULES, "tolva._core"}
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        return {name if name in known else node.module for name in names} & known
    only_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    return set().union(*map(imported_modules, node.orelse if only_for_types else ast.iter_child_nodes(node)))


@pytest.fixture(scope="module")
def imports():
    return {name: imported_modules(ast.parse(path.read_text("utf-8"))) for name, path in MODULES.items()}


def place_of(module):
    """That of the module itself, or of the nearest package around it."""
    while module not in PYTHON_ORDER:
        module = module.rpartition(".")[0]
    return PYTHON_ORDER.index(module)


def test_every_python_package_and_public_module_has_its_place():
    packages = {name for name, path in MODULES.items() if path.name == "__init__.py"}
    outermost = {name for name in MODULES if name.rpartition(".")[0] in ("tolva", "benchmarks")}
    assert packages | outermost | {"tolva._core"} == set(PYTHON_ORDER)


def test_no_module_imports_a_later_package(imports):
    pairs = [(name, other) for name in imports for other in imports[name]]
    assert [(name, other) for name, other in pairs if place_of(other) > place_of(name)] == []


def test_no_modules_import_each_other(imports):
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError names the circle.


def test_imports_are_found_wherever_they_run():
    code = """
import numpy, tolva.ops
from tolva import Model, _core, testing
if TYPE_CHECKING:
    import tolva.dask
else:
    import tolva.demo
def later():
    from tolva.ort import install
"""
    found = imported_modules(ast.parse(code))
    assert found == {"tolva", "tolva._core", "tolva.demo", "tolva.ops", "tolva.ort", "tolva.testing"}
