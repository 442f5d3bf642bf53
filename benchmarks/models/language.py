"""The language models whose decoding is timed, each as a Hugging Face folder of safetensors."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np

from benchmarks.models import cache, folders

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
# The layers of Llama 3.2 1B. With SmolLM2's vocabulary that makes 1.07 billion weights.
BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "initializer_range": 0.02,
}


def config_of(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def head_size(config: dict) -> int:
    return config["hidden_size"] // config["num_attention_heads"]


def weight_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    """Those of a Llama with tied embeddings."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = head_size(config) * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    layers = range(config["num_hidden_layers"])
    shapes = {f"layers.{index}.{name}": shape for index in layers for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


@functools.cache
def smollm2() -> Path:
    return folders.hub_folder(folders.SMOLLM2)


def write_seeded_weights(config: dict, target: Path) -> None:
    """As training would start, in bfloat16."""
    from ml_dtypes import bfloat16
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)

    def weight(shape):
        if len(shape) == 1:
            return np.ones(shape, bfloat16)
        return (random.standard_normal(shape, np.float32) * config["initializer_range"]).astype(bfloat16)

    weights = {name: weight(shape) for name, shape in weight_shapes(config).items()}
    save_file(weights, target, {"format": "pt"})


def seeded_billion() -> Path:
    folder, small = cache.folder("language/seeded-1b"), smollm2()
    config = config_of(small) | BILLION
    for name in TOKENIZER_FILES:
        cache.ensure(folder / name, lambda target, name=name: shutil.copyfile(small / name, target))
    cache.ensure(folder / "config.json", lambda target: target.write_text(json.dumps(config, indent=1)))
    cache.ensure(folder / "model.safetensors", lambda target: write_seeded_weights(config, target))
    return folder


FOLDERS = {"smollm2": smollm2, "seeded-1b": seeded_billion}
