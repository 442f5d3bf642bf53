"""Files that change under a model, and saves that cannot finish."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import tolva
from tests.support import assert_close, parse_model, random

SMALL, LARGE = 64, 1600


def write(path, width, seed=0, **options):
    constants = {"w": random(width, width, seed=seed)}
    shapes = {"x": ["rows", width]}
    model = parse_model(
        "p = MatMul(x, w)  y = Relu(p)", {"x": random(1, width)}, ["y"], constants, shapes=shapes
    )
    if path.suffix == ".tolva":
        tolva.convert(model, path, packed=True)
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


def touch(path):
    os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize("change", [replace, os.unlink, truncate, overwrite, touch])
@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize("changed", ["model.onnx", "weights.data", "model.tolva"])
def test_neither_a_model_nor_a_graph_needs_its_file_again(changed, width, change, tmp_path):
    path = tmp_path / changed.replace("weights.data", "model.onnx")
    w = write(path, width, save_as_external_data=changed == "weights.data", location="weights.data")
    model, graph = tolva.Model(path), tolva.load(path)
    change(tmp_path / changed)
    graph.save(tmp_path / "saved.onnx")
    for each in (model, pickle.loads(pickle.dumps(model)), tolva.Model(tmp_path / "saved.onnx")):
        for rows in (1, 40):
            assert_close(each(random(rows, width)), np.maximum(random(rows, width) @ w, 0))
        assert_close(each.run([random(1, width)], ["w"])[0], w, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["model.onnx", "model.tolva"])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_model_keeps_no_descriptor_and_maps_only_when_asked(name, mmap, tmp_path):
    w = write(tmp_path / name, LARGE)
    model = tolva.Model(tmp_path / name, mmap=mmap)
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().parent == tmp_path]
    assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == mmap
    replace(tmp_path / name)
    assert_close(pickle.loads(pickle.dumps(model)).run([random(1, LARGE)], ["w"])[0], w, 0)


def test_only_a_file_can_be_mapped(tmp_path):
    write(tmp_path / "model.onnx", SMALL)
    with pytest.raises(tolva.ConfigError, match="needs the path"):
        tolva.Model((tmp_path / "model.onnx").read_bytes(), mmap=True)
    (tmp_path / "model.onnx").write_bytes(b"")
    with pytest.raises(tolva.ModelError, match="empty"):
        tolva.load(tmp_path / "model.onnx", mmap=True)


@pytest.mark.parametrize("suffix", [".onnx", ".tolva"])
def test_a_file_that_is_copied_over_during_a_load_gives_one_whole_model_or_an_error(suffix, tmp_path):
    x = random(1, 800)
    versions = [tmp_path / f"{seed}{suffix}" for seed in range(2)]
    results = [np.maximum(x @ write(path, 800, seed), 0) for seed, path in enumerate(versions)]
    live = shutil.copy(versions[0], tmp_path / f"live{suffix}")

    def deploy():
        for turn in range(40):
            shutil.copy(versions[turn % 2], live)
            time.sleep(0.005)

    with ThreadPoolExecutor(1) as pool:
        deploying = pool.submit(deploy)
        while not deploying.done():
            with contextlib.suppress(tolva.ModelError):
                y = tolva.Model(live)(x)
                assert any(np.allclose(y, result, atol=1e-3) for result in results)
        deploying.result()
    assert_close(tolva.Model(live)(x), results[1])


PICKLE_WITHOUT_A_DISK = """
import pickle, resource, sys, tolva
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
model, graph = pickle.loads(pickle.dumps((tolva.Model(sys.argv[1]), tolva.load(sys.argv[1]))))
print(model.outputs[0].name, graph.name)
"""


def test_pickling_needs_no_disk(tmp_path):
    write(tmp_path / "model.onnx", 300)
    command = [sys.executable, "-B", "-c", PICKLE_WITHOUT_A_DISK, tmp_path / "model.onnx"]
    assert subprocess.run(command, capture_output=True, check=True).stdout.split() == [b"y", b"test"]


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
