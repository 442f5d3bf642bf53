"""The compiled cache saves time, and changes nothing else."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tolva
from tests.generate import tiny_decoder
from tests.generate.tiny_llama import logits_in_pieces, write_llama
from tolva._generate import checkpoint, compiled


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOLVA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiled, "_MIN_SOURCE_BYTES", 0)
    return tmp_path / "cache" / "compiled"


@pytest.fixture
def folder(tmp_path):
    return write_llama(tmp_path / "model", dtype="bfloat16", tie_word_embeddings=True)


def logits(folder, **options):
    decoder = checkpoint.open_checkpoint(folder, None, **options).decoder
    return logits_in_pieces(decoder, [range(20)], [19]).tobytes()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "int4", "precision": "int8"},
        {"weights": {"lm_head": "int8"}},
        {"precision": "bfloat16", "mmap": True, "shapes": None, "optimize": True},
        {"precision": "float16", "mmap": False},
    ],
    ids=str,
)
def test_a_second_start_builds_nothing_and_gives_the_same_bits(folder, cache, monkeypatch, options):
    before = sorted(folder.iterdir())
    expected = logits(folder, **options, compiled_cache=False)
    assert not cache.exists()
    assert logits(folder, **options) == expected
    monkeypatch.setattr(checkpoint, "_llama_graph", pytest.fail)
    assert logits(folder, **options) == expected
    assert sorted(folder.iterdir()) == before


def test_each_set_of_options_has_its_entry(folder, cache):
    assert len({logits(folder, weights=weights) for weights in (None, "int8", "int4", "int8")}) == 3
    assert len(list(cache.iterdir())) == 3


@pytest.mark.parametrize("change", [{"seed": 1}, {"rms_norm_eps": 2e-1}])
def test_a_changed_source_replaces_its_entry(folder, cache, change):
    old, times = logits(folder), {path: path.stat() for path in folder.iterdir()}
    write_llama(folder, dtype="bfloat16", tie_word_embeddings=True, **change)
    for path, info in times.items():
        os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))
    assert old != logits(folder) == logits(folder, compiled_cache=False)
    assert len(list(cache.iterdir())) == 1


def test_changed_external_data_is_noticed(tmp_path):
    folder = tmp_path / "export"
    folder.mkdir()
    model = onnx.load_from_string(tiny_decoder.graph().to_onnx())
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="any name")
    old = logits(folder)
    (np.fromfile(folder / "any name", np.float32) / 2).tofile(folder / "any name")
    assert old != logits(folder) == logits(folder, compiled_cache=False)


@pytest.mark.parametrize("place", [0, 100, 0.3, 0.9, "cut", "empty"])
def test_a_damaged_entry_is_written_again(folder, cache, place):
    expected = logits(folder)
    (entry,) = cache.iterdir()
    sound = entry.read_bytes()
    if isinstance(place, str):
        entry.write_bytes(sound[:-1] if place == "cut" else b"")
    else:
        at = int(place * len(sound)) if place < 1 else place
        entry.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
    assert logits(folder) == expected
    assert entry.read_bytes() == sound


def test_a_cache_that_cannot_be_written_is_done_without(folder, cache):
    cache.parent.write_text("a file in the folder's place")
    assert logits(folder) == logits(folder, compiled_cache=False)


def test_a_full_disk_leaves_nothing_behind(folder, cache):
    resource = pytest.importorskip("resource")
    expected, limits = logits(folder, compiled_cache=False), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        found = logits(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found == expected
    assert list(cache.iterdir()) == []


def test_starts_at_the_same_time_agree(folder, cache):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(logits, [folder] * 8)) == {logits(folder, compiled_cache=False)}
    assert len(list(cache.iterdir())) == 1


def test_a_running_model_outlives_the_cache(folder, cache):
    decoder = checkpoint.open_checkpoint(folder, None).decoder
    shutil.rmtree(cache)
    assert logits_in_pieces(decoder, [range(20)], [19]).tobytes() == logits(folder)


def age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def test_the_entry_that_was_used_longest_ago_makes_room(folder, cache, monkeypatch):
    entries = []
    for days, weights in ((3, "int8"), (2, "int8:32")):
        logits(folder, weights=weights)
        entries += set(cache.iterdir()) - set(entries)
        age(entries[-1], days)
    logits(folder, weights="int8")
    monkeypatch.setattr(compiled, "_MAX_CACHE_BYTES", sum(entry.stat().st_size for entry in entries))
    logits(folder, weights="int4")
    assert [entry.exists() for entry in entries] == [True, False]


def test_idle_entries_and_abandoned_drafts_go(folder, cache):
    cache.mkdir(parents=True)
    days = {"a-1.tolva": 40, "b-1.tolva": 20, ".tolva-1-0.tmp": 1, ".tolva-2-0.tmp": 0, "notes.txt": 99}
    for name, idle in days.items():
        (cache / name).touch()
        age(cache / name, idle)
    logits(folder)
    assert [name for name in days if not (cache / name).exists()] == ["a-1.tolva", ".tolva-1-0.tmp"]


def test_a_wrong_option_is_reported_as_without_the_cache(folder, cache):
    with pytest.raises(tolva.ConfigError, match="int5"):
        logits(folder, weights="int5")
    assert list(cache.glob("*")) == []
