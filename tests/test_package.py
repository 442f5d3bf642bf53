"""What the package promises as a whole. `make test-package` checks the built files."""

import subprocess
import sys
import tomllib
from pathlib import Path

import tolva

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_importing_loads_only_what_a_run_needs():
    code = "import sys, numpy; before = set(sys.modules); import tolva; print(*set(sys.modules) - before)"
    loaded = {name.partition(".")[0] for name in python(code).split()}
    assert loaded - sys.stdlib_module_names <= {"numpy", "tolva"}
    assert not loaded & {"argparse", "difflib", "html", "json", "logging", "subprocess", "tempfile"}


def test_every_public_name_loads_without_the_extras():
    extras = ["dask", "matplotlib", "onnx", "onnxruntime", "openvino", "pytest"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({extras}))
from tolva import *
try:
    import tolva.dask
except ImportError as error:
    print(error)
"""
    assert "pip install 'tolva[dask]'" in python(code)


def test_there_is_one_version():
    assert tolva.__version__ == PROJECT["version"]
