"""What the package promises as a whole. `make test-package` checks the built files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tolva

DIGITS = Path(tolva.__file__).parent / "data" / "digits.onnx"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_importing_loads_only_what_a_run_needs():
    code = "import sys, numpy; before = set(sys.modules); import tolva; print(*set(sys.modules) - before)"
    loaded = {name.partition(".")[0] for name in python(code).split()}
    assert loaded - sys.stdlib_module_names <= {"numpy", "tolva"}
    assert not loaded & {"argparse", "difflib", "html", "json", "logging", "subprocess", "tempfile"}


def test_every_public_name_loads_without_the_extras():
    extras = ["dask", "matplotlib", "onnx", "onnxruntime", "openvino", "pytest"]
    extras += ["huggingface_hub", "jinja2", "safetensors", "tokenizers"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({extras}))
import pydoc, tolva
from tolva import *
assert "class Model" in pydoc.plain(pydoc.render_doc(tolva))
try:
    import tolva.dask
except ImportError as error:
    print(error)
"""
    assert "pip install 'tolva[dask]'" in python(code)


def test_the_headers_are_shipped_and_have_the_version():
    include = Path(tolva.get_include(), "tolva")
    assert {path.name for path in include.iterdir()} == {"plugin.h", "tolva.h", "types.h"}
    assert f'#define TOLVA_VERSION "{tolva.__version__}"' in (include / "tolva.h").read_text("utf-8")


def test_habits_from_elsewhere_get_a_pointer(tmp_path):
    model, feed = tolva.Model(DIGITS), {"image": np.zeros((1, 1, 8, 8), np.float32)}
    with pytest.raises(AttributeError, match=r"tolva\.ort"):
        tolva.InferenceSession(DIGITS)
    with pytest.raises(tolva.InputError, match="comes before the outputs"):
        model.run(None, feed)
    with pytest.raises(tolva.InputError, match=r"model\.run\(feed\)"):
        model(feed)
    with pytest.warns(UserWarning, match="for ONNX, use"):
        tolva.convert(DIGITS, tmp_path / "digits.onnx")
    assert model.plan[-1].type == model.profile(feed, runs=1)[-1].type == "Softmax"


def test_a_built_model_can_be_checked():
    report = tolva.testing.compare(tolva.Model(DIGITS, precision="bfloat16"), rtol=1e-6)
    assert report.first_divergence == "/stem/stem.0/Conv"
    with pytest.raises(tolva.ConfigError, match="'precision'"):
        tolva.testing.compare(tolva.Model(DIGITS), precision="float16")
