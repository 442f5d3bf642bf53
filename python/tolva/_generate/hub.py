"""Fetching a model from the Hugging Face Hub, which is tolva's only use of the network."""

from pathlib import Path

from tolva._generate.exports import data_files, find_export
from tolva._generate.llama_config import is_llama
from tolva._generate.settings import Settings
from tolva._generate.weights import INDEX_FILE, SINGLE_FILE, shard_names

_SETTINGS = (
    "config.json",
    "genai_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
)


def download(name: str, revision: str | None = None, *, file: str | None = None) -> Path:
    """The folder of a repository, with the files that `open_checkpoint` needs of it."""
    from huggingface_hub import HfApi, hf_hub_download

    info = HfApi().model_info(name, revision=revision)
    names = [sibling.rfilename for sibling in info.siblings or ()]
    paths = [Path(hf_hub_download(name, file, revision=info.sha)) for file in _SETTINGS if file in names]
    folder = paths[0].parent
    config = Settings.read(folder / "config.json")
    if is_llama(config) and file is None and (SINGLE_FILE in names or INDEX_FILE in names):
        wanted = [SINGLE_FILE] if SINGLE_FILE in names else shard_names(Settings.read(folder / INDEX_FILE))
    else:
        export = find_export(names, file, Settings.read(folder / "genai_config.json").section("model"))
        wanted = [part for model in export if model for part in (model, *data_files(model, names))]
    for part in wanted:
        hf_hub_download(name, part, revision=info.sha)
    return folder
