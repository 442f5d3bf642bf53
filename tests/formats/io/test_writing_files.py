"""Every file that tolva writes takes the old one's place whole, and a model's data file goes with it."""

import contextlib
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tolva
from tests.support import assert_close, parse_model, random
from tolva import _core, ort
from tolva._cli.files import save_values

X = random(2, 40)


def source(seed=0):
    return parse_model("y = MatMul(x, w)", {"x": X}, constants={"w": random(40, 40, seed=seed)})


def write_optimized(path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(source().SerializeToString(), options)


WRITERS = {
    "model.onnx": lambda path: tolva.load(source()).save(path),
    "model.tolva": lambda path: tolva.load(source()).save(path),
    "converted.tolva": lambda path: tolva.convert(source(), path, packed=True),
    "optimized.onnx": write_optimized,
    "profile.json": lambda path: tolva.Model(source()).profile([X], 1).save(path),
    "drawing.dot": lambda path: tolva.load(source()).draw().save(path),
    "plan.cfg": lambda path: tolva.tune_precision(source(), [[X]]).save(path),
    "outputs.npz": lambda path: save_values(path, {"y": X}),
    "output.npy": lambda path: save_values(path, {"y": X}),
}
every_writer = pytest.mark.parametrize("name", WRITERS)


@contextlib.contextmanager
def disk_full_after(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def names(folder):
    return sorted(os.listdir(folder))


@every_writer
def test_a_failed_write_leaves_the_old_file(name, tmp_path):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(OSError, match="too large"), disk_full_after(16):
        WRITERS[name](tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"old"
    assert names(tmp_path) == [name]


@every_writer
def test_links_stay_and_their_file_is_made_or_replaced(name, tmp_path):
    link, real = tmp_path / name, tmp_path / "store/real"
    real.parent.mkdir()
    link.symlink_to("store/middle")
    (tmp_path / "store/middle").symlink_to("real")
    WRITERS[name](link)
    assert real.stat().st_size > 16

    real.write_bytes(b"old")
    real.chmod(0o660)
    with real.open("rb") as reader:
        WRITERS[name](link)
        assert reader.read() == b"old"
    assert link.is_symlink()
    assert real.stat().st_size > 16
    assert stat.S_IMODE(real.stat().st_mode) == 0o660
    assert names(real.parent) == ["middle", "real"]


@every_writer
def test_a_pipe_is_written_to(name, tmp_path):
    os.mkfifo(tmp_path / name)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit((tmp_path / name).read_bytes)
        with (tmp_path / name).open("wb"):
            WRITERS[name](tmp_path / name)
    assert (tmp_path / name).is_fifo()
    assert len(received.result()) > 16
    if name.endswith((".onnx", ".tolva")):
        assert_close(tolva.Model(received.result())(X), X @ random(40, 40))


def test_standard_output_keeps_its_place_in_a_file(capfd):
    os.write(1, b"before ")
    WRITERS["profile.json"]("/dev/stdout")
    os.write(1, b" after")
    text = capfd.readouterr().out
    assert text.startswith('before {"traceEvents"')
    assert text.endswith("} after")


def test_a_loop_of_links_and_a_folder_are_errors(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        WRITERS["profile.json"](tmp_path / "loop")
    with pytest.raises(IsADirectoryError):
        WRITERS["profile.json"](tmp_path)


def save_large(path, seed=0):
    """As if protobuf's limit were a kilobyte."""
    _core.load_graph(source(seed)).save(path, False, 1000)


def assert_holds(path, seed):
    assert_close(tolva.Model(path)(X), X @ random(40, 40, seed=seed))


def test_saving_again_leaves_only_the_data_in_use(tmp_path):
    path = tmp_path / "m.onnx"
    for seed in range(3):
        save_large(path, seed)
        assert len(names(tmp_path)) == 2
        assert_holds(path, seed)
    tolva.testing.assert_matches(path, [X], reference="onnxruntime")
    (tmp_path / "m.onnx.data").unlink()
    save_large(path, 3)
    assert_holds(path, 3)
    tolva.load(path).save(path)
    assert names(tmp_path) == ["m.onnx"]
    assert_holds(path, 3)


def test_data_that_is_not_this_models_own_stays(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(source(1), path, save_as_external_data=True, location="m.onnx.data")
    shutil.copy(path, tmp_path / "exported.onnx")
    save_large(path, 2)
    path.rename(tmp_path / "renamed.onnx")
    save_large(path, 3)
    shutil.copy(path, tmp_path / "m")
    save_large(tmp_path / "m", 4)
    assert_holds(path, 3)
    save_large(path, 5)
    for name, seed in {"exported.onnx": 1, "renamed.onnx": 2, "m": 4, "m.onnx": 5}.items():
        assert_holds(tmp_path / name, seed)


def test_a_large_model_saved_through_a_link_opens_by_both_paths(tmp_path):
    link, real = tmp_path / "links/m.onnx", tmp_path / "store/real.onnx"
    link.parent.mkdir()
    real.parent.mkdir()
    link.symlink_to(real)
    for seed in range(2):
        save_large(link, seed)
        assert_holds(link, seed)
        assert_holds(real, seed)
        assert len(names(link.parent)) == len(names(real.parent)) == 2
    tolva.load(source()).save(link)
    assert names(link.parent) + names(real.parent) == ["m.onnx", "real.onnx"]


def test_a_failed_large_save_leaves_the_old_model(tmp_path):
    save_large(tmp_path / "m.onnx", 1)
    with pytest.raises(OSError, match="too large"), disk_full_after(2000):
        save_large(tmp_path / "m.onnx", 2)
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
    assert_holds(tmp_path / "m.onnx", 1)


def test_the_model_is_whole_wherever_a_save_stands(tmp_path):
    """A process that is stopped shows the files as a kill at that moment would leave them."""
    for seed in range(2):
        tolva.load(source(seed)).save(tmp_path / f"{seed}.onnx")
    script = """if True:
        import itertools
        from tolva import _core
        for graph in itertools.cycle([_core.load_graph("0.onnx"), _core.load_graph("1.onnx")]):
            graph.save("m.onnx", False, 1000)
            print(flush=True)
    """
    answers = [tolva.Model(source(seed))(X) for seed in range(2)]
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as saver:
        try:
            for step in range(40):
                assert saver.stdout.read1()
                sum(range(step * 2000))  # Lets it get further into the next save.
                saver.send_signal(signal.SIGSTOP)
                os.waitpid(saver.pid, os.WUNTRACED)
                result = tolva.Model(tmp_path / "m.onnx")(X)
                assert any(np.array_equal(result, answer) for answer in answers)
                saver.send_signal(signal.SIGCONT)
        finally:
            saver.kill()
