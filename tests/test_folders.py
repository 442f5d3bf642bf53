"""A newcomer can find the way: each folder introduces itself, and the tests' folders mirror the source's."""

import ast
import os
import re
import shlex
import subprocess
import sysconfig

import numpy as np
import pytest

from tests.test_layering import C_FILES, MODULES, ROOT, SOURCE

C_FOLDERS = sorted({path.parent.relative_to(SOURCE).as_posix() for path in C_FILES})
PACKAGES = sorted(name for name, path in MODULES.items() if path.name == "__init__.py")
WHERE_TO_START = re.compile(r"[.:,;] (start (with|here)|read \S+ first)\b", re.IGNORECASE)

# These test the engine as a whole, or several of its folders together.
ACROSS_FOLDERS = {
    "architectures",
    "conformance",
    "devices",
    "integrations",
    "models",
    "random_graphs",
    "robustness",
}
# These are tested through the rooms that use them.
TOOLS = {"cpu/common", "passes/rewrite"}


def opening_comment(header):
    lines = re.match(r"(?://.*\n)*", header.read_text("utf-8"))[0]
    return " ".join(lines.replace("//", "").split())


@pytest.mark.parametrize("folder", C_FOLDERS)
def test_a_header_introduces_each_c_folder(folder):
    comments = [opening_comment(header) for header in (SOURCE / folder).glob("*.h")]
    introductions = [comment for comment in comments if WHERE_TO_START.search(comment)]
    assert introductions, 'its main header should say what lives there, and "Start with" which file'
    files = [path.as_posix() for path in [*SOURCE.rglob("*"), *(ROOT / "docs").iterdir()]]
    named = re.findall(r"(?<![\w<>/*])[a-z][\w/]*\.(?:c|h|cl|def|md)\b", " ".join(introductions))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_each_python_package_introduces_itself(package):
    docstring = ast.get_docstring(ast.parse(MODULES[package].read_text("utf-8"))) or ""
    assert WHERE_TO_START.search(" ".join(docstring.split())), 'it should say "Start with" which module'


def folders_with_tests():
    top = ROOT / "tests"
    tests = [*top.rglob("test_*.py"), *top.rglob("test_*.c")]
    return {path.parent.relative_to(top).as_posix().removeprefix("c/") for path in tests} - {"."}


def test_each_folder_of_tests_is_named_after_one_of_the_source():
    packages = {package.removeprefix("tolva.").lstrip("_") for package in PACKAGES}
    assert folders_with_tests() - {*C_FOLDERS, *packages} == ACROSS_FOLDERS


def test_each_room_has_a_folder_of_tests():
    rooms = {folder for folder in C_FOLDERS if folder.startswith(("cpu/", "formats/", "passes/"))}
    assert rooms - folders_with_tests() <= TOOLS


def test_all_headers_compile_together():
    """No two of them give one name to different things."""
    # Microkernels' bodies, and the table that is made of them, are compiled once for each kind of vector.
    for_one_isa = re.compile(r"_body\.h$|/vec_(avx\w+|neon)\.h$|/micro/table\.h$")
    headers = [path.relative_to(SOURCE).as_posix() for path in sorted(SOURCE.rglob("*.h"))]
    text = "".join(f'#include "{header}"\n' for header in headers if not for_one_isa.search(header))
    flags = ["-std=c11", "-D_GNU_SOURCE", "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION", "-Werror"]
    folders = [f"-I{SOURCE}", "-isystem", sysconfig.get_path("include"), "-isystem", np.get_include()]
    command = [*shlex.split(os.environ.get("CC", "cc")), *flags, *folders, "-fsyntax-only", "-x", "c", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
