"""llama.cpp as a peer, if its `llama-bench` is on the path. It decodes a GGUF file of a model's shape.

The weights are random, which changes no time. A build for the machine can be much faster than a packaged one.
"""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.models import cache, sources

FORMATS = {"float32": "F32", "float16": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (shared, width),
        "attn_v": (shared, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    layers = range(config["num_hidden_layers"])
    shapes = {f"blk.{index}.{name}": shape for index in layers for name, shape in layer.items()}
    return {"token_embd": (config["vocab_size"], width), "output_norm": (width,)} | shapes


def write_gguf(config: dict, form: str, target: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    generator = np.random.default_rng(0)
    for name, shape in tensor_shapes(config).items():
        kind = gguf.GGMLQuantizationType[FORMATS[form] if len(shape) == 2 else "F32"]
        weights = generator.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(repository: str, form: str) -> Path:
    config = json.loads(sources.hub_file(repository, "config.json").read_text())
    path = cache.folder("models") / f"{repository.rpartition('/')[2]}-{FORMATS[form]}.gguf"
    return cache.ensure(path, lambda target: write_gguf(config, form, target))


def seconds_per_token(repository: str, form: str, past: int, tokens: int, threads: int) -> float:
    options = {"-m": gguf_file(repository, form), "-p": 0, "-d": past, "-n": tokens, "-t": threads, "-r": 3}
    command = ["llama-bench", "-o", "json", *(str(word) for pair in options.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return min(result["samples_ns"]) / tokens / 1e9
