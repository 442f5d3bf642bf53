"""A model's folder as compiled models, with what its settings say about generating."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tolva import _core
from tolva._base.arrays import Array, coerce
from tolva._base.errors import InputError, LimitError, ModelError, UnsupportedError
from tolva._base.text import listing
from tolva._generate.compiled import compile_cached, compile_source
from tolva._generate.files import Export, file_names, find_export, find_shards
from tolva._generate.llama_config import read_config
from tolva._generate.opening import Opening, decoder_start, suppressed
from tolva._generate.rules import share_rules
from tolva._generate.settings import Settings
from tolva._runtime.context import Context
from tolva._runtime.model import Model

# The names that configs give to the number of a decoder's positions.
_LENGTH_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len", "n_ctx")
# What a decoder calls the encoder's inputs and outputs, where that is not their own name.
_ENCODER_NAMES = {"encoder_hidden_states": "last_hidden_state", "encoder_attention_mask": "attention_mask"}
_NEVER_DATA = (".onnx", ".safetensors", ".json", ".jinja", ".txt", ".md", ".log", ".py", ".ipynb")


@dataclass(frozen=True)
class Checkpoint:
    decoder: Model  # It takes a past.
    first: Model | None  # Reads a sequence's first tokens, if the export has a decoder without a past.
    encoder: Model | None
    context_length: int | None
    end_tokens: tuple[int, ...]
    generation: Settings

    def engine(self, cache: str | None = None) -> _core.Generator:
        first = self.first._native if self.first else None
        return _core.Generator(
            self.decoder._native, first=first, cache=cache, context_length=self.context_length
        )

    def opening(self, tokens: list[int] | None, inputs: Mapping[str, Any] | None, **watch: Any) -> Opening:
        """An encoder reads `inputs`, and `tokens` too if it reads text that `inputs` does not give.

        Otherwise the tokens begin the decoder's text, after its usual start unless they have their own.
        `watch` has the hooks and the timeout of the encoder's run.
        """
        if not isinstance(inputs, Mapping | None):
            raise InputError(f"inputs is a dict from the encoder's input names, not {type(inputs).__name__}")
        tokens, fed = list(tokens or ()), {}
        if self.encoder is None:
            if inputs:
                raise InputError("inputs= is the feed of an encoder, and this model has none")
            tokens = tokens or list(self.generation.tokens("bos_token_id")[:1])
        else:
            feed = dict(inputs or {})
            if tokens and "input_ids" in self.encoder._input_names and "input_ids" not in feed:
                feed["input_ids"], tokens = [tokens], []
            fed = self._encode(self.encoder, feed, watch)
            tokens = decoder_start(self.generation, tokens, partial(self._likeliest, fed))
        return Opening(
            tokens, fed, suppressed(self.generation), self.generation.tokens("begin_suppress_tokens")
        )

    def _encode(self, encoder: Model, feed: dict[str, Any], watch: Mapping[str, Any]) -> dict[str, Array]:
        """Runs the encoder, and gives what the decoder takes of its inputs and results."""
        if not feed:
            wanted = "a prompt" if "input_ids" in encoder._input_names else listing(encoder._input_names)
            raise InputError(f"the encoder needs {wanted}; what is not text goes into inputs=")
        for info in encoder.inputs:
            if info.name in feed:
                feed[info.name] = value = coerce(feed[info.name], info.dtype)
                if value.ndim + 1 == len(info.shape or ()):
                    feed[info.name] = value[None]
                elif value.shape[:1] != (1,):
                    raise InputError(
                        f"input {info.name!r} has shape {value.shape}, but a reply takes a batch of 1"
                    )
        if "input_ids" in feed:
            self._check_encoder_length(np.shape(feed["input_ids"])[-1])
            if "attention_mask" in encoder._input_names:
                ones = np.ones(np.shape(feed["input_ids"]), encoder.inputs["attention_mask"].dtype)
                feed.setdefault("attention_mask", ones)
        known = {**feed, **encoder.run(feed, **watch)}
        taken = {name for model in (self.decoder, self.first) if model for name in model._input_names}
        # The encoder of onnxruntime-genai also gives the keys and values that the decoder attends to.
        sources = {
            name: _ENCODER_NAMES.get(name, name.replace("past_", "present_", 1))
            for name in taken - {"input_ids", "attention_mask"}
        }
        known.setdefault("last_hidden_state", known[encoder.outputs[0].name])
        return {name: known[source] for name, source in sources.items() if source in known}

    def _check_encoder_length(self, length: int) -> None:
        limit = self.generation.count("max_position_embeddings", None)
        if limit is not None and length > limit:
            raise LimitError(f"the prompt has {length} tokens, and the model's encoder reads at most {limit}")

    def _likeliest(self, inputs: Mapping[str, Array], tokens: list[int], candidates: list[int]) -> int:
        generator = self.engine()
        others = np.setdiff1d(np.arange(generator.vocabulary), candidates).tolist()
        reply = generator.start(tokens, max_tokens=1, inputs=dict(inputs), suppress=others)
        generator.advance([reply])
        return reply.tokens()[0]


def _generation_settings(folder: Path, config: Settings, genai: Settings) -> Settings:
    of_genai = {key: genai.values[key] for key in ("bos_token_id", "eos_token_id") if key in genai}
    if "encoder" in genai:  # Its decoder then starts with another token, which the file does not name.
        of_genai.pop("bos_token_id", None)
    own = Settings.read(folder / "generation_config.json")
    layers = (config.section("decoder").values, config.values, of_genai, own.values)
    given = {key: value for layer in layers for key, value in layer.items() if value is not None}
    return Settings(given, "generation_config.json or config.json")


def _context_length(config: Settings) -> int | None:
    if "relative_attention_num_buckets" in config:  # Relative positions never run out.
        return None
    parts = (config.section("decoder"), config.section("text_config"), config)
    return next((part.count(key) for part in parts for key in _LENGTH_KEYS if key in part), None)


def _check_cache(decoder: Model, export: Export) -> None:
    if not any("past" in name for name in decoder._input_names):
        raise ModelError(
            f"{export.decoder!r} has no inputs for a cache of keys and values; export the model again with a "
            "task that ends in '-with-past', such as 'text-generation-with-past'"
        )


def _llama_graph(config: Path, shards: list[Path]) -> object:
    """It reads the settings anew, since a cached model must be no older than the files' noted versions."""
    from tolva._generate.llama import build_llama
    from tolva._generate.weights import Weights

    return build_llama(read_config(Settings.read(config)), Weights(shards))


def _onnx_sources(model: Path) -> list[Path]:
    """The model, and whatever beside or below it might be its external data."""
    nearby = (model.parent / name for name in file_names(model.parent))
    return [model, *(path for path in nearby if path.suffix not in _NEVER_DATA)]


def open_checkpoint(
    folder: Path,
    context: Context | None,
    *,
    file: str | None = None,
    context_length: int | None = None,
    compiled_cache: bool = True,
    **model_options: Any,
) -> Checkpoint:
    """The options are those of `Generator`."""
    if folder.is_file():
        raise ModelError(f"{str(folder)!r} is not a folder; give its folder, and file= to pick an ONNX file")
    if not folder.is_dir():
        raise ModelError(
            f"{str(folder)!r} is not a folder; Generator.from_pretrained takes a name on the hub"
        )
    config_file = folder / "config.json"
    config = Settings.read(config_file)
    genai = Settings.read(folder / "genai_config.json").section("model")
    generation = _generation_settings(folder, config, genai)
    end_tokens = generation.tokens("eos_token_id")

    def compiled(source: Callable[[], object], files: list[Path], options: Mapping[str, Any]) -> Model:
        return (
            compile_cached(source, files, context, options)
            if compiled_cache
            else compile_source(source(), context, options)
        )

    names = file_names(folder)
    if shards := [folder / name for name in find_shards(folder, names, file, config)]:
        rope = read_config(config).rope
        context_length = context_length or rope.context_length
        if context_length > rope.context_length and not rope.holds_beyond:
            raise UnsupportedError(
                f"context_length={context_length} is too long: tolva implements 'dynamic' RoPE scaling only "
                f"within the model's 'max_position_embeddings' of {rope.context_length}"
            )
        decoder = compiled(partial(_llama_graph, config_file, shards), [config_file, *shards], model_options)
        return Checkpoint(decoder, None, None, context_length, end_tokens, generation)

    export = find_export(names, file, genai)
    if config.flag("is_encoder_decoder") and export.encoder is None:
        raise ModelError(
            f"the model is an encoder-decoder, but {export.decoder!r} has no encoder_model.onnx beside it"
        )
    shares = share_rules([folder / name for name in export if name], model_options)

    def exported(name: str) -> Model:
        return compiled(lambda: folder / name, _onnx_sources(folder / name), shares[folder / name])

    decoder = exported(export.decoder)
    _check_cache(decoder, export)
    first, encoder = (exported(name) if name else None for name in (export.first, export.encoder))
    context_length = context_length or genai.count("context_length", None) or _context_length(config)
    return Checkpoint(decoder, first, encoder, context_length, end_tokens, generation)
