"""Small seeded models of the Llama family, in folders as transformers saves them."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tensor_shapes(config):
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    depth = config.get("head_dim") or width // heads
    queries, keys = heads * depth, config["num_key_value_heads"] * depth
    matrices = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for name, shape in matrices.items():
        layer[f"{name}.weight"] = shape
        as_qwen2 = config["model_type"] == "qwen2" and name[-6] in "qkv"
        if as_qwen2 or config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
            layer[f"{name}.bias"] = shape[:1]
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (depth,), "self_attn.k_norm.weight": (depth,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes


def seeded_tensors(config, seed=0, dtype="float32"):
    """Large enough that attention is sharp, so that positions and windows show in the logits."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        values = random.standard_normal(shape, np.float32)
        values = values * (1.5 / shape[1] ** 0.5) if len(shape) == 2 else values * 0.3 + ("norm" in name)
        tensors[name] = values.astype(dtype)
    return tensors


def save_tensors(folder, tensors, shards=1):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    places = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(tensors)[shard::shards]
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write_llama(folder, *, seed=0, dtype="float32", shards=1, **settings):
    """Writes config.json, which is `CONFIG` with `settings`, and the weights. There is no tokenizer."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | settings
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_tensors(folder, seeded_tensors(config, seed, dtype), shards)
    return folder
