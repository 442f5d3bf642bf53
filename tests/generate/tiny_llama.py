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


_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_QWEN_WINDOW = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}

# Arguments of `write_llama`, one set for each thing that a config can say.
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "bfloat16 in shards": {"dtype": "bfloat16", "shards": 3},
    "tied float16": {"dtype": "float16", "tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "deep heads, none shared": {"head_dim": 24, "num_key_value_heads": 4},
    "gelu": {"hidden_act": "gelu"},
    "tanh gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "relu": {"hidden_act": "relu"},
    "theta": {"rope_theta": 500.0},
    "theta in rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "llama3": {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    "llama3 in rope_parameters": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 900.0, **_LLAMA3}},
    "yarn": {"rope_scaling": _YARN},
    "yarn with its options": {
        "rope_scaling": _YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False, "attention_factor": 0.9}
    },
    "yarn with mscale": {"rope_scaling": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mistral with a window": {"model_type": "mistral", "sliding_window": 7},
    "ministral": {
        "model_type": "ministral",
        "head_dim": 16,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2 with its window off": {"model_type": "qwen2", **_QWEN_WINDOW, "use_sliding_window": False},
    "qwen2 with a window": {"model_type": "qwen2", **_QWEN_WINDOW},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True, "dtype": "bfloat16"},
    "qwen3 with layer types": {
        "model_type": "qwen3",
        "head_dim": 8,
        "attention_bias": True,
        **_QWEN_WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [0, 1], "pad_token_id": 0},
    "smollm3 with a window": {
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "pad_token_id": 0,
        **_QWEN_WINDOW,
    },
}


def logits_in_pieces(decoder, tokens, cuts):
    """The logits of a batch of tokens, which a state reads in pieces that end at `cuts` and at the end."""
    state, tokens = decoder.stateful(), np.asarray(tokens)
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    pieces = zip(np.split(tokens, cuts, axis=1), np.split(positions, cuts, axis=1), strict=True)
    return np.concatenate(
        [state.run({"input_ids": a, "position_ids": b})["logits"] for a, b in pieces], axis=1
    )
