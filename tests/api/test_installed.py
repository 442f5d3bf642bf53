"""Installs the C library, and builds programs against that copy. tests/c/api tests its functions one by one.

The installation reuses the objects of `make test-c`. Under `make sanitize` it is a sanitized one, and the
programs are checked for leaks too.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import tolva
from tests.support import make_model, parse_model, random

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "python/tolva/data/digits.onnx"
PAGE = (ROOT / "docs/c-api.md").read_text("utf-8")
HEADER = (ROOT / "csrc/include/tolva/tolva.h").read_text("utf-8")
FUNCTIONS = set(re.findall(r"\b(tolva_\w+)\(", re.sub(r"//.*", "", HEADER)))
STRICT = "-Wall -Wextra -pedantic -Werror $(pkg-config --cflags tolva)"
SHARED, STATIC, WHOLLY_STATIC = re.findall(r"^\| .* \| `(.*pkg-config.*)` \|$", PAGE, re.MULTILINE)
ROW = np.arange(64, dtype=np.float32)[None] / 16 - 2


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def shell(command, folder, **variables):
    # Python's sanitizer is preloaded, and overlooks leaks. These programs bring their own.
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("LD_PRELOAD", "ASAN_OPTIONS")
    }
    done = subprocess.run(
        ["sh", "-ec", command],
        cwd=folder,
        env=inherited | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """As the page says, but with a home of its own, and with no Python that works."""
    home = tmp_path_factory.mktemp("home")
    for name in ("python", "python3"):
        (home / name).symlink_to(shutil.which("false"))
    path = f"{home}{os.pathsep}{os.environ['PATH']}"
    shell(blocks(PAGE, "sh")[0].replace("$HOME", shlex.quote(str(home))), ROOT, PATH=path, TOLVA_WERROR="1")
    return home / ".local"


@pytest.fixture
def run(prefix, tmp_path):
    """Runs commands in a folder that has the page's program, and where they find the installation."""
    (tmp_path / "run_model.c").write_text(blocks(PAGE, "c")[0], "utf-8")
    paths = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"), "LD_LIBRARY_PATH": str(prefix / "lib")}
    return lambda command: shell(command, tmp_path, ROOT=str(ROOT), **paths)


def assert_classifies_as_python_does(printed):
    image = np.float32(np.arange(64) % 8 / 8).reshape(1, 1, 8, 8)
    np.testing.assert_array_equal(np.float32(printed.split()), tolva.Model(DIGITS)(image)[0])


def test_the_pages_commands_work_as_written(prefix, run, tmp_path):
    (tmp_path / "python").symlink_to(ROOT / "python")
    assert_classifies_as_python_does(run(blocks(PAGE, "sh")[1].replace("$HOME/.local", str(prefix))))
    assert "[libtolva.so.0]" in run("readelf -d run_model")
    assert "absent.onnx" in run("! ./run_model absent.onnx 2>&1")


@pytest.mark.parametrize(
    ("compiler", "libraries"),
    [("cc -std=c99", STATIC), ("cc -std=c11", WHOLLY_STATIC), ("c++ -std=c++11 -x c++", SHARED)],
    ids=["static", "wholly static", "C++"],
)
def test_the_program_builds_without_a_warning(run, compiler, libraries):
    if libraries == WHOLLY_STATIC and os.environ.get("SANITIZE"):
        pytest.skip("a sanitizer cannot be linked into a wholly static program")
    run(f"{compiler} {STRICT} run_model.c -x none {libraries} -o run_model")
    assert_classifies_as_python_does(run('./run_model "$ROOT/python/tolva/data/digits.onnx"'))
    assert ("libtolva" in run("readelf -d run_model")) == (libraries == SHARED)


def test_the_pages_other_examples_compile_beside_the_plugin_header(run, tmp_path):
    (tmp_path / "all.c").write_text("#include <tolva/plugin.h>\n" + "".join(blocks(PAGE, "c")), "utf-8")
    run(f"cc -std=c11 {STRICT} all.c {SHARED}")
    assert set(re.findall(r"`(tolva_\w+)`", PAGE)) - FUNCTIONS == {"tolva_error"}


def test_the_libraries_export_the_headers_functions_and_nothing_else(prefix, run):
    assert "tolva_model_run" in FUNCTIONS
    for listing in (f"nm -D {prefix}/lib/libtolva.so", f"nm -g {prefix}/lib/libtolva.a"):
        assert set(re.findall(r"(?m)^\w+ \w (.*)", run(listing))) == FUNCTIONS
        assert not re.search(r" _?Py", run(listing))
    assert "Build ID" in run(f"readelf -n {prefix}/lib/libtolva.so")


def test_the_c_tests_call_every_function():
    tests = "".join(path.read_text("utf-8") for path in (ROOT / "tests/c/api").iterdir())
    assert set(re.findall(r"\w+", tests)) >= FUNCTIONS


def test_destdir_is_no_part_of_the_paths_that_are_installed(run, tmp_path):
    run('make -C "$ROOT" install DESTDIR="$PWD/stage" PREFIX="/opt/my tolva" LIBDIR="/opt/my tolva/lib64"')
    staged = tmp_path / "stage/opt/my tolva"
    assert (staged / "include/tolva/tolva.h").read_text("utf-8") == HEADER
    assert (staged / "lib64/libtolva.so").resolve() == staged / f"lib64/libtolva.so.{tolva.__version__}"
    ask = f"PKG_CONFIG_PATH='{staged}/lib64/pkgconfig' pkg-config tolva"
    assert {"-I/opt/my tolva/include", "-L/opt/my tolva/lib64"} <= {
        *shlex.split(run(f"{ask} --cflags --libs"))
    }
    assert run(f"{ask} --modversion").strip() == tolva.__version__


@pytest.fixture(params=[SHARED, STATIC], ids=["shared", "static"])
def host(request, run):
    """Gives the first step's device, and the output."""
    run(f'cc -std=c11 {STRICT} "$ROOT/tests/api/host.c" {request.param} -o host')

    def run_host(arguments):
        device, *numbers = run(f"./host {arguments}").split()
        return device, np.float32([numbers])

    return run_host


def test_plugins_load_into_an_application(host, run, tmp_path):
    source = blocks((ROOT / "docs/custom-operators.md").read_text("utf-8"), "c")[0]
    (tmp_path / "mine.c").write_text(source, "utf-8")
    build = "cc -shared -fPIC $(pkg-config --cflags tolva)"
    run(f'{build} mine.c -o operators.so && {build} "$ROOT/docs/examples/scaling_delegate.c" -o delegate.so')
    for name in ("Relu1", "Neg"):
        proto = make_model([helper.make_node(name, ["x"], ["y"])], {"x": ROW}, ["y"])
        (tmp_path / f"{name}.onnx").write_bytes(proto.SerializeToString())
    np.testing.assert_equal(host("Relu1.onnx operators.so"), ("cpu", ROW.clip(0, 1)))
    np.testing.assert_equal(host("Neg.onnx delegate.so scaling"), ("scaling", -ROW))
    assert "Relu1" in run("! ./host Relu1.onnx 2>&1")


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_file_with_weights_that_python_packed_gives_pythons_results(host, tmp_path, weights):
    proto = parse_model("y = MatMul(x, w)", {"x": ROW}, ["y"], {"w": random(64, 128)})
    tolva.convert(proto, tmp_path / "model.tolva", weights=weights, packed=True)
    np.testing.assert_array_equal(host("model.tolva")[1], tolva.Model(tmp_path / "model.tolva")(ROW))
