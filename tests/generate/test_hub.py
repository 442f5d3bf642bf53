"""Downloads, from a stand-in for the Hub's library that copies out of a folder."""

import fnmatch
import shutil
import sys
from types import SimpleNamespace

import pytest

import tolva
from tests.generate import tiny_decoder
from tests.generate.tiny_llama import write_llama
from tolva._generate.files import file_names
from tolva._generate.hub import download


class Hub:
    def __init__(self, root):
        self.repository, self.local = root / "repository", root / "local"
        self.commit, self.is_reachable = "a" * 40, True
        (self.repository / "onnx").mkdir(parents=True)
        (self.local / "refs").mkdir(parents=True)
        for name in ("modeling.py", "pytorch_model.bin", "README.md", "onnx/model_q4.onnx_data"):
            (self.repository / name).touch()

    def list_repo_files(self, name, revision):
        if not self.is_reachable:
            raise ConnectionError("no route")
        return file_names(self.repository)

    def snapshot_download(self, name, revision, allow_patterns):
        folder = self.local / "snapshots" / self.commit
        if self.is_reachable or not folder.exists():
            for file in self.list_repo_files(name, revision):
                if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                    (folder / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(self.repository / file, folder / file)
            (self.local / "refs" / "main").write_text(self.commit)
        return str(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("TOLVA_CACHE_DIR", str(tmp_path / "cache"))
    made = Hub(tmp_path)
    library = SimpleNamespace(list_repo_files=made.list_repo_files, snapshot_download=made.snapshot_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", library)
    return made


def add_exports(hub):
    for name in ("model", "model_q4"):
        tiny_decoder.graph().save(hub.repository / "onnx" / f"{name}.onnx")


def test_a_llama_brings_only_its_settings_and_shards(hub):
    write_llama(hub.repository, shards=2)
    add_exports(hub)
    (hub.repository / "consolidated.safetensors").touch()
    shards = [f"model-0000{index}-of-00002.safetensors" for index in (1, 2)]
    assert file_names(download("a/b")) == ["config.json", *shards, "model.safetensors.index.json"]


def test_all_chat_templates_come(hub):
    write_llama(hub.repository)
    (hub.repository / "additional_chat_templates").mkdir()
    (hub.repository / "additional_chat_templates" / "tool_use.jinja").touch()
    assert "additional_chat_templates/tool_use.jinja" in file_names(download("a/b"))


def test_another_architecture_brings_one_export(hub):
    write_llama(hub.repository, model_type="other")
    add_exports(hub)
    expected = ["config.json", "onnx/model_q4.onnx", "onnx/model_q4.onnx_data"]
    assert file_names(download("a/b", file="model_q4.onnx")) == expected
    assert file_names(download("a/b")) == sorted([*expected, "onnx/model.onnx"])


def test_a_model_that_cannot_run_is_refused_before_its_weights_come(hub):
    write_llama(hub.repository, num_local_experts=8)
    with pytest.raises(tolva.UnsupportedError, match="num_local_experts"):
        download("a/b")
    (hub.repository / "model.safetensors").unlink()
    with pytest.raises(tolva.ModelError, match="pickles are never loaded"):
        download("a/b")
    assert file_names(hub.local / "snapshots" / hub.commit) == ["config.json"]


def test_a_second_start_does_without_the_library(hub, monkeypatch):
    write_llama(hub.repository)
    folder = download("a/b")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert download("a/b") == folder
    assert len(tolva.Generator.from_pretrained("a/b").generate([5], max_tokens=1).tokens) == 1


def test_a_lost_file_or_a_newer_commit_is_fetched(hub):
    write_llama(hub.repository)
    (download("a/b") / "model.safetensors").unlink()
    assert (download("a/b") / "model.safetensors").exists()
    hub.commit = "b" * 40
    hub.snapshot_download("a/b", None, ["config.json"])
    assert download("a/b").name == hub.commit


def test_without_a_network_an_earlier_download_serves(hub, tmp_path):
    write_llama(hub.repository)
    hub.is_reachable = False
    with pytest.raises(tolva.ModelError, match=r"'a/b' .* cannot be downloaded: no route"):
        download("a/b")
    hub.is_reachable = True
    folder = download("a/b")
    hub.is_reachable = False
    (note,) = (tmp_path / "cache" / "hub").iterdir()
    note.write_text("[1")
    assert download("a/b") == folder
