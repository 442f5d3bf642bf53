"""Files that change under a model, and saves that cannot finish."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tolva
from tests.support import assert_close, parse_model, random

# Files up to 8 MB are read whole, and larger ones when needed.
SMALL, LARGE = 64, 1600


def write(path, width, seed=0, **options):
    constants = {"w": random(width, width, seed=seed)}
    shapes = {"x": ["rows", width]}
    model = parse_model(
        "p = MatMul(x, w)  y = Relu(p)", {"x": random(1, width)}, ["y"], constants, shapes=shapes
    )
    if path.suffix == ".tolva":
        tolva.convert(model, path)
    else:
        onnx.save(model, path, **options)
    return constants["w"]


def replace(path):
    path.with_name("new").write_bytes(b"something else")
    path.with_name("new").replace(path)


def truncate(path):
    os.truncate(path, 100)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("change", [replace, os.unlink, truncate, overwrite])
@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize("changed", ["model.onnx", "weights.data", "model.tolva"])
def test_a_model_gives_its_own_results_or_says_that_its_file_changed(changed, width, change, tmp_path):
    in_place = change in (truncate, overwrite)
    if (changed, width) == ("model.tolva", LARGE) and in_place:
        pytest.skip("it is mapped, and docs/robustness.md says not to do this")
    path = tmp_path / changed.replace("weights.data", "model.onnx")
    w = write(path, width, save_as_external_data=changed == "weights.data", location="weights.data")
    model = tolva.Model(path)
    change(tmp_path / changed)
    for rows in (1, 40):
        assert_close(model(random(rows, width)), np.maximum(random(rows, width) @ w, 0))
    try:
        assert_close(model.run([random(1, width)], ["w"])[0], w, 0)
    except tolva.ModelError as error:
        assert in_place and "changed" in str(error)


SAVE = """
import errno, resource, signal, sys, tolva
graph = tolva.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    graph.save(sys.argv[2])
except OSError as error:
    print(errno.errorcode[error.errno])
"""


@pytest.mark.parametrize("name", ["old.onnx", "old.tolva"])
@pytest.mark.parametrize(
    ("action", "outcome"), [("SIG_IGN", (0, b"EFBIG\n")), ("SIG_DFL", (-signal.SIGXFSZ, b""))]
)
def test_a_full_disk_or_a_kill_during_a_save_leaves_the_old_file(name, action, outcome, tmp_path):
    """Past a limit on a file's size, a write either fails or kills the process."""
    write(tmp_path / "new.onnx", 300)
    write(tmp_path / name, SMALL)
    old = (tmp_path / name).read_bytes()
    command = [sys.executable, "-B", "-c", SAVE, tmp_path / "new.onnx", tmp_path / name, action]
    done = subprocess.run(command, capture_output=True, check=False)
    assert (done.returncode, done.stdout) == outcome
    assert (tmp_path / name).read_bytes() == old
    assert action == "SIG_DFL" or {path.name for path in tmp_path.iterdir()} == {"new.onnx", name}
