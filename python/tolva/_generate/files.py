"""Which files make up a model: safetensors, or ONNX files as Optimum and onnxruntime-genai name them.

The choice needs only the folder's settings and the names of its other files, so it also serves a repository
whose weights have yet to be downloaded.
"""

import glob
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tolva._base.errors import ConfigError, ModelError
from tolva._base.text import listing, suggestion
from tolva._generate.llama_config import is_llama
from tolva._generate.settings import Settings

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# A variant, such as "_q4", follows the role in each of its files' names.
_NAME = re.compile(
    r"(?P<place>(.*/)?)(?P<role>decoder_model_merged|decoder_with_past_model|decoder_model|encoder_model|model)"
    r"(?P<variant>([_.-][^/]*)?)\.onnx"
)
# The best first. A merged decoder holds each weight once.
_DECODERS = ("decoder_model_merged", "decoder_with_past_model", "model", "decoder_model")


class Export(NamedTuple):
    """The names of the files, which `Checkpoint` explains."""

    decoder: str
    first: str | None = None
    encoder: str | None = None


def file_names(folder: Path) -> list[str]:
    """As a repository lists them, down to two levels below the folder, and without hidden ones."""
    found = (name for pattern in ("*", "*/*", "*/*/*") for name in glob.glob(pattern, root_dir=folder))
    return sorted(Path(name).as_posix() for name in found if (folder / name).is_file())


def find_shards(folder: Path, names: Collection[str], file: str | None, config: Settings) -> list[str]:
    """The safetensors to build the model from. There are none if ONNX files are to be used instead."""
    has_onnx = any(name.endswith(".onnx") for name in names)
    if file is not None or (has_onnx and not is_llama(config)):
        return []
    index = Settings.read(folder / INDEX_FILE).section("weight_map")
    shards = (
        [SINGLE_FILE] if SINGLE_FILE in names else sorted({index.file(tensor) for tensor in index.values})
    )
    if missing := [name for name in shards if name not in names]:
        if has_onnx:  # Exports often come with a copy of their source's JSON files.
            return []
        raise ModelError(f"{INDEX_FILE} names files that the model does not have: {listing(missing)}")
    if not shards and not has_onnx:
        hint = (
            "; pickles are never loaded"
            if any(name.endswith((".bin", ".pt", ".pth")) for name in names)
            else ""
        )
        raise ModelError(f"{str(folder)!r} has no {SINGLE_FILE} and no ONNX file{hint}")
    if shards and "model_type" not in config:
        raise ModelError(f"{str(folder)!r} has safetensors, but no config.json that gives their 'model_type'")
    return shards


def _usual_decoder(models: list[str]) -> str:
    """One without a variant, or else the only one."""
    for place in ("", "onnx/"):
        here = [found for found in map(_NAME.fullmatch, models) if found and found["place"] == place]
        decoders = [found for found in here if found["role"] in _DECODERS]
        variants = {found["variant"] for found in decoders}
        if "" in variants or len(variants) == 1:
            return min(decoders, key=lambda found: (found["variant"], _DECODERS.index(found["role"])))[0]
    if len(models) == 1:
        return models[0]
    raise ConfigError(f"choose the decoder with file=; the ONNX files are {listing(models, 24)}")


def _named(file: object, models: list[str]) -> str:
    for name in (file, f"onnx/{file}"):
        if name in models:
            return str(name)
    hint = suggestion(file, models) or f"; the ONNX files are {listing(models, 24)}"
    raise ConfigError(f"the model has no ONNX file {file!r}{hint}")


def find_export(names: Collection[str], file: str | None, genai: Settings) -> Export:
    """`names` are all the files, relative to the folder. `genai` is the "model" of any genai_config.json."""
    models = sorted(name for name in names if name.endswith(".onnx"))
    if "decoder" in genai:
        decoder = genai.section("decoder").file("filename") if file is None else _named(file, models)
        export = Export(decoder, encoder=genai.section("encoder").file("filename", None))
        if missing := [name for name in export if name and name not in names]:
            raise ModelError(
                f"genai_config.json names files that the model does not have: {listing(missing)}"
            )
        return export

    decoder = _usual_decoder(models) if file is None else _named(file, models)
    found = _NAME.fullmatch(decoder)
    if found is None or found["role"] == "model":
        return Export(decoder)
    if found["role"] == "encoder_model":
        raise ModelError(f"{decoder!r} is an encoder, and generating text takes a decoder")

    def companion(role: str) -> str | None:
        candidates = (f"{found['place']}{role}{variant}.onnx" for variant in (found["variant"], ""))
        return next((name for name in candidates if name in names), None)

    encoder = companion("encoder_model")
    if found["role"] == "decoder_model_merged":
        return Export(decoder, encoder=encoder)
    with_past = companion("decoder_with_past_model")
    return (
        Export(with_past, companion("decoder_model"), encoder)
        if with_past
        else Export(decoder, None, encoder)
    )


def data_files(model: str, names: Collection[str]) -> list[str]:
    """The files with a model's weights, as exporters name them: "model.onnx.data" or "model.onnx_data_1"."""
    return sorted(name for name in names if name.startswith(model) and name != model)
