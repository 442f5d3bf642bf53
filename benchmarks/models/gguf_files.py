"""A Hugging Face folder of a Llama as llama.cpp's files."""

import ctypes
import json
import tempfile
from pathlib import Path

from benchmarks.models import cache, language

FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}


def describe(writer, config: dict) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer, tokenizer: dict) -> None:
    """SmolLM2's, which all the timed models have."""
    from gguf import TokenType

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in special else TokenType.NORMAL for token in tokens])
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)


def pair_rotated_rows(weight, head_size: int):
    """Hugging Face rotates a head's first half against its second, and llama.cpp rotates neighbours."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_bfloat16(folder: Path, target: Path) -> None:
    import gguf
    import ml_dtypes  # noqa: F401  NumPy learns of bfloat16 from it.
    from safetensors.numpy import load_file

    config = language.config_of(folder)
    writer = gguf.GGUFWriter(target, "llama")
    describe(writer, config)
    add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_text("utf-8")))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        known_as = names.get_name(name, [".weight"])
        if weight.ndim == 1:
            writer.add_tensor(known_as, weight.astype("float32"))
            continue
        is_rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
        rows = pair_rotated_rows(weight, language.head_size(config)) if is_rotated else weight
        writer.add_tensor(known_as, rows.view("uint8"), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(folder: Path, form: str, target: Path) -> None:
    """With the function behind `llama-quantize`, and its defaults. They keep more bits for the embeddings."""
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form}")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        wide = Path(scratch, "bfloat16.gguf")
        write_bfloat16(folder, wide)
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(target), ctypes.byref(options)) != 0:
            raise RuntimeError(f"llama.cpp cannot quantise {folder} to {form}")


def gguf_file(model: str, weights: str) -> Path:
    path = cache.folder("language") / f"{model}-{FORMATS[weights]}.gguf"
    return cache.ensure(path, lambda target: quantize(language.FOLDERS[model](), FORMATS[weights], target))
