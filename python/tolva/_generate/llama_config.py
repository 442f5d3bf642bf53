"""What `config.json` says about a model of the Llama family. A setting that is not understood is refused."""

import re
from dataclasses import dataclass
from typing import Any

from tolva._base.text import listing
from tolva._generate.rope import Rope, read_rope
from tolva._generate.settings import Settings

# For each `model_type`, what transformers assumes where config.json lacks a key, if that is not as for Llama.
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
    "smollm3": {"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": True},
}

# Each as an operator and its attributes.
_SWISH: tuple[str, dict[str, str]] = ("Swish", {})
_TANH_GELU = ("Gelu", {"approximate": "tanh"})
_ACTIVATIONS = {
    "silu": _SWISH,
    "swish": _SWISH,
    "gelu": ("Gelu", {}),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": ("Relu", {}),
}

# These describe training, bookkeeping, the tokenizer or a way to sample, and leave the logits as they are.
_HARMLESS = re.compile(
    r"""_.* | .*_token(_ids?)? | .*_version | .*dropout.* | .*_pdrop | (unsloth|transformers|return_dict).*
    | output_(attentions|hidden_states|past|scores) | .*attn_implementation | use_flash_att.* | (torch_)?dtype
    | auto_map | custom_pipelines | is_llama_config | name_or_path | model_(name|type) | initializer_range
    | pretraining_tp | use_cache | cache_implementation | gradient_checkpointing | torchscript | use_bfloat16
    | tf_legacy_loss | chunk_size_feed_forward | is_decoder | id2label | label2id | num_labels | problem_type
    | finetuning_task | task_specific_params | tokenizer_.* | prefix | max_seq_len | max_new_tokens
    | (max|model_max|max_sequence|max_seq|seq|min)_length | do_sample | temperature | top_[kp] | typical_p
    | .*_penalty | num_beam.* | num_return_sequences | early_stopping | .*no_repeat_ngram_size
    | .*suppress_tokens | bad_words_ids | remove_invalid_values""",
    re.VERBOSE,
)
# These change nothing for as long as they have these values. Any other key is a switch, which must be off.
_NEUTRAL = {"partial_rotary_factor": 1, "is_causal": True, "pruned_heads": {}}


@dataclass(frozen=True)
class Layer:
    window: int | None  # How many tokens each one sees, itself included.
    rotates: bool


@dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    depth: int
    layers: list[Layer]
    rope: Rope
    epsilon: float
    activation: tuple[str, dict[str, str]]
    biased: frozenset[str]  # The projections that have a bias, such as "q_proj".
    normalizes_heads: bool
    is_tied: bool


def is_llama(config: Settings) -> bool:
    return config.text("model_type", None) in FAMILIES


def _per_layer(config: Settings, key: str, usual: list[Any], allowed: tuple[Any, ...]) -> list[Any]:
    count = len(usual)
    found = config.get(key, usual, lambda v: isinstance(v, list) and len(v) >= count, f"a list of {count}")
    if any(item not in allowed for item in found):
        raise config.unsupported(key, f"; it has {listing(allowed)}")
    return list(found[:count])


def _layers(config: Settings, family: str) -> list[Layer]:
    indices = range(config.count("num_hidden_layers"))
    if len(indices) > 10_000:
        raise config.unsupported("num_hidden_layers")
    rotates = [True for _ in indices]
    window = None if family == "llama" else config.count("sliding_window", None, least=0)
    if family in ("qwen2", "qwen3", "smollm3") and not config.flag("use_sliding_window"):
        window = None
    if window == 0:
        raise config.invalid("sliding_window", "a window holds at least one token")
    slides = [window is not None for _ in indices]
    if family in ("qwen2", "qwen3", "smollm3"):
        first = config.count("max_window_layers", 28, least=0)
        slides = [window is not None and index >= first for index in indices]
    if family == "smollm3":
        interval = config.count("no_rope_layer_interval", 4)
        rotates = _per_layer(config, "no_rope_layers", [(i + 1) % interval != 0 for i in indices], (0, 1))
        slides = [window is not None and not rotating for rotating in rotates]
    full, sliding = kinds = ("full_attention", "sliding_attention")
    types = _per_layer(config, "layer_types", [sliding if slid else full for slid in slides], kinds)
    if sliding in types and window is None:
        raise config.invalid("layer_types", "no 'sliding_window' is in use")
    return [Layer(window if types[i] == sliding else None, bool(rotates[i])) for i in indices]


def _biased(config: Settings, family: str) -> frozenset[str]:
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if config.flag("attention_bias") else []
    if family == "qwen2":
        attention = ["q_proj", "k_proj", "v_proj"]
    return frozenset(attention + (["gate_proj", "up_proj", "down_proj"] if config.flag("mlp_bias") else []))


def read_config(config: Settings) -> LlamaConfig:
    family = config.text("model_type")
    if family not in FAMILIES:
        raise config.unsupported(
            "model_type",
            f" from safetensors; it builds {listing(list(FAMILIES))}, and runs others from an ONNX export",
        )
    config = Settings({**FAMILIES[family], **config.values}, "config.json")
    classes = config.get("architectures", [], lambda value: isinstance(value, list), "a list")
    if classes and not any(str(name).endswith("ForCausalLM") for name in classes):
        raise config.unsupported("architectures", "; text comes from a model for causal language modelling")
    activation = config.text("hidden_act", "silu")
    if activation not in _ACTIVATIONS:
        raise config.unsupported("hidden_act", f"; it has {listing(list(_ACTIVATIONS))}")

    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, depth = config.count("num_key_value_heads", heads), config.count("head_dim", width // heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"that does not divide the {heads} attention heads")
    if depth % 2 or not 0 < depth <= 1 << 16:
        key = "head_dim" if "head_dim" in config else "hidden_size"
        raise config.invalid(key, f"heads of {depth} elements cannot be rotated in pairs")
    context_length = config.count("max_position_embeddings", 2048)
    result = LlamaConfig(
        vocabulary=config.count("vocab_size"),
        width=width,
        inner_width=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        depth=depth,
        layers=_layers(config, family),
        rope=read_rope(config, depth, context_length, 2e6 if family == "smollm3" else 1e4),
        epsilon=config.number("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[activation],
        biased=_biased(config, family),
        normalizes_heads=family == "qwen3",
        is_tied=config.flag("tie_word_embeddings"),
    )
    for key in sorted(config.unread):
        is_off = config.values[key] == _NEUTRAL[key] if key in _NEUTRAL else config.values[key] is False
        if not is_off and not _HARMLESS.fullmatch(key):
            raise config.unsupported(key, f" for {family!r}; remove the key if it does not change the model")
    return result
