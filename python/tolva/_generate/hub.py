"""Fetching a model from the Hugging Face Hub, which is tolva's only use of the network.

A note in tolva's cache says where a download lies. So a later start needs neither the network nor the Hub's
library, whose import alone takes longer than loading a model does.
"""

import contextlib
import fnmatch
import glob
import json
import os
from collections.abc import Collection
from pathlib import Path

from tolva import _core
from tolva._base.errors import ConfigError, Error, ModelError
from tolva._base.text import printable
from tolva._generate.files import INDEX_FILE, data_files, file_names, find_export, find_shards
from tolva._generate.llama_config import read_config
from tolva._generate.settings import Settings
from tolva._generate.user_cache import cache_folder, digest

_SETTINGS = [
    "config.json",
    "genai_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    INDEX_FILE,
]
# They tell the library which hub to ask, and where to keep its files.
_VARIABLES = ("HF_ENDPOINT", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME")


def _weights_to_fetch(folder: Path, names: Collection[str], file: str | None) -> list[str]:
    """`folder` has the settings already, so a model that cannot run is refused before its weights come."""
    config = Settings.read(folder / "config.json")
    if shards := find_shards(folder, names, file, config):
        read_config(config)
        return shards
    export = find_export(names, file, Settings.read(folder / "genai_config.json").section("model"))
    return [part for model in export if model for part in (model, *data_files(model, names))]


def _fetch(name: str, revision: str | None, file: str | None) -> tuple[Path, list[str]]:
    from huggingface_hub import list_repo_files, snapshot_download

    folder = Path(snapshot_download(name, revision=revision, allow_patterns=_SETTINGS))
    commit = folder.name
    try:
        names = list_repo_files(name, revision=commit)
    except Exception:
        # Without a network, the library has given what it downloaded before. That may be enough.
        names = file_names(folder)
        if not any(part.endswith((".safetensors", ".onnx")) for part in names):
            raise
    weights = _weights_to_fetch(folder, names, file)
    if missing := [part for part in weights if not (folder / part).is_file()]:
        snapshot_download(name, revision=commit, allow_patterns=[glob.escape(part) for part in missing])
    return folder, [part for pattern in _SETTINGS for part in fnmatch.filter(names, pattern)] + weights


def _recall(note: Path, revision: str | None) -> Path | None:
    """The folder, unless it has lost a file, or another program has since fetched a newer commit."""
    with contextlib.suppress(OSError, ValueError, TypeError, IndexError):
        place, *files = json.loads(note.read_bytes())
        folder = Path(place)
        reference = folder.parents[1] / "refs" / (revision or "main")
        is_current = not reference.is_file() or reference.read_text().strip() == folder.name
        if is_current and files and all((folder / part).is_file() for part in files):
            return folder
    return None


def download(name: str, revision: str | None = None, *, file: str | None = None) -> Path:
    """A repository's folder, with the files that `open_checkpoint` needs when it is given the same `file`."""
    if not isinstance(name, str) or not isinstance(revision, str | None):
        raise ConfigError(f"a repository's name and revision are strings, not {name!r} and {revision!r}")
    notes = cache_folder("hub")
    note = notes and notes / f"{digest(name, revision, file, list(map(os.environ.get, _VARIABLES)))}.json"
    if folder := note and _recall(note, revision):
        return folder
    try:
        folder, files = _fetch(name, revision, file)
    except (Error, ImportError):
        raise
    except Exception as error:  # The library's errors have no base in common with its transport's.
        cause = printable(" ".join(str(error).split()))
        raise ModelError(f"{name!r} is not a folder, and cannot be downloaded: {cause}") from error
    if note:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            _core.write_file(str(note), json.dumps([str(folder.absolute()), *files]).encode())
    return folder
