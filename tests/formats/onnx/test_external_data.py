"""Weights in files beside the model, which must not reach any others."""

import os
import resource

import numpy as np
import onnx
import pytest

import tolva
from tests.support import assert_close, parse_model, random

X = random(2, 100)
W = random(100, 100)


def write(folder, **entries):
    """A model whose weight is in weights.bin, unless the entries say otherwise."""
    folder.mkdir(exist_ok=True)
    model = parse_model("y = MatMul(x, w)", {"x": X}, constants={"w": W})
    weight = model.graph.initializer[0]
    (folder / "weights.bin").write_bytes(b"odd" + weight.raw_data)
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ({"location": "weights.bin", "offset": 3} | entries).items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_data_is_found_beside_the_model_at_any_offset(tmp_path):
    assert_close(tolva.Model(write(tmp_path))(X), X @ W)


@pytest.mark.parametrize("one_file", [True, False])
def test_what_onnx_saves_is_read(one_file, tmp_path):
    model = parse_model("p = MatMul(x, w) y = MatMul(p, v)", {"x": X}, constants={"w": W, "v": W.T})
    onnx.save(
        model,
        tmp_path / "m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        location="m.data",
    )
    assert_close(tolva.Model(tmp_path / "m.onnx")(X), X @ W @ W.T)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../other/weights.bin"}, "outside the model's folder"),
        ({"location": "{tmp}/other/weights.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "link that leads outside"),
        ({"location": "absent.bin"}, "absent.bin' is missing"),
        ({"location": "."}, "folder"),
        ({"location": ""}, "no valid location"),
        ({"offset": 4}, "past the end"),
        ({"offset": -1}, "not a number"),
        ({"offset": 2**70}, "not a number"),
        ({"length": 8}, "needs 40000 bytes"),
    ],
)
def test_a_wrong_location_or_range_is_refused(entries, message, tmp_path):
    write(tmp_path / "other")
    path = write(
        tmp_path / "model", **{key: str(value).format(tmp=tmp_path) for key, value in entries.items()}
    )
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "other/weights.bin")
    with pytest.raises(tolva.ModelError, match=message):
        tolva.Model(path)


def test_a_cache_of_links_into_one_folder_works(tmp_path):
    write(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert_close(tolva.Model(tmp_path / "snapshot/model.onnx")(X), X @ W)


def test_bytes_reach_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tolva.ModelError, match="load the model by its path"):
        tolva.Model(write(tmp_path).read_bytes())


def test_a_model_outlives_its_large_data_file(tmp_path):
    path = write(tmp_path)
    os.truncate(tmp_path / "weights.bin", 1 << 24)
    model = tolva.Model(path, shapes={"x": ("n", 100)})
    (tmp_path / "weights.bin").write_bytes(b"")
    assert_close(model(X), X @ W)


@pytest.mark.parametrize("mmap", [False, True])
def test_there_may_be_more_data_files_than_descriptors(mmap, tmp_path):
    count = 80
    text = " ".join(f"t{index + 1} = MatMul(t{index}, w{index})" for index in range(count))
    constants = {f"w{index}": np.roll(np.eye(100, dtype=np.float32), 1, 1) for index in range(count)}
    model = parse_model(text, {"t0": X}, [f"t{count}"], constants)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + count // 4, limits[1]))
    try:
        loaded = tolva.Model(tmp_path / "model.onnx", mmap=mmap)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_close(loaded(X), np.roll(X, count, 1), 0)
