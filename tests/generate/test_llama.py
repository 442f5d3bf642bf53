"""The Llama family from safetensors. tests/models compares the same variants with transformers."""

import json
import math
import random

import numpy as np
import onnx
import pytest

import tolva
from tests.generate.tiny_llama import (
    CONFIG,
    VARIANTS,
    logits_in_pieces,
    save_tensors,
    seeded_tensors,
    write_llama,
)
from tolva._generate.checkpoint import open_checkpoint
from tolva._generate.llama import build_llama
from tolva._generate.llama_config import read_config
from tolva._generate.settings import Settings
from tolva._generate.weights import Weights

TOKENS = np.random.default_rng(0).integers(0, 300, (2, 20))
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_pytorch_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


def config_of(**settings):
    return read_config(Settings(CONFIG | settings, "config.json"))


def decoder_of(folder, **options):
    return open_checkpoint(folder, None, **options).decoder


def reference_logits(tokens, dtype="float32", shards=1, **settings):
    """For one sequence, in float64 and without a cache."""
    config, places = config_of(**settings), np.arange(len(tokens))
    tensors = {name: np.float64(value) for name, value in seeded_tensors(CONFIG | settings, 0, dtype).items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def heads(x, name, rotates=False):
        y = linear(x, f"{name}_proj").reshape(len(tokens), -1, config.depth).swapaxes(0, 1)
        y = norm(y, f"{name}_norm") if f"{name}_norm.weight" in tensors else y
        if rotates:
            low, high = np.split(y, 2, axis=-1)
            turned = (low + 1j * high) * np.exp(1j * np.outer(places, config.rope.frequencies))
            y = np.concatenate([turned.real, turned.imag], axis=-1) * config.rope.amplitude
        return np.repeat(y, config.heads // len(y), axis=0)

    x = tensors["model.embed_tokens.weight"][tokens]
    for index, layer in enumerate(config.layers):
        at = f"model.layers.{index}"
        y = norm(x, f"{at}.input_layernorm")
        queries, keys = (heads(y, f"{at}.self_attn.{part}", layer.rotates) for part in "qk")
        ago = places[:, None] - places
        scores = (
            np.exp(queries @ keys.swapaxes(1, 2) / config.depth**0.5)
            * (ago >= 0)
            * (ago < (layer.window or 99))
        )
        mixed = scores / scores.sum(-1, keepdims=True) @ heads(y, f"{at}.self_attn.v")
        x = x + linear(np.concatenate(mixed, axis=-1), f"{at}.self_attn.o_proj")
        y = norm(x, f"{at}.post_attention_layernorm")
        gate = ACTIVATIONS[settings.get("hidden_act", "silu")](linear(y, f"{at}.mlp.gate_proj"))
        x = x + linear(gate * linear(y, f"{at}.mlp.up_proj"), f"{at}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_logits_are_those_of_numpy(tmp_path, variant):
    decoder = decoder_of(write_llama(tmp_path, **VARIANTS[variant]))
    expected = [reference_logits(row, **VARIANTS[variant]) for row in TOKENS]
    np.testing.assert_allclose(logits_in_pieces(decoder, TOKENS, [9, 10]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "layers"),
    [
        ("plain", [(None, True), (None, True)]),
        ("mistral", [(None, True), (None, True)]),
        ("mistral with a window", [(7, True), (7, True)]),
        ("ministral", [(4, True), (None, True)]),
        ("qwen2 with its window off", [(None, True), (None, True)]),
        ("qwen2 with a window", [(None, True), (5, True)]),
        ("smollm3", [(None, False), (None, True)]),
        ("smollm3 with a window", [(None, True), (5, False)]),
    ],
)
def test_each_layer_gets_its_window_and_its_rotation(variant, layers):
    assert [(layer.window, layer.rotates) for layer in config_of(**VARIANTS[variant]).layers] == layers


@pytest.mark.parametrize(("variant", "factor"), [("llama3 in rope_parameters", 8), ("yarn", 4)])
def test_scaling_keeps_the_fast_waves_and_slows_the_slow_ones(variant, factor):
    theta = VARIANTS[variant].get("rope_parameters", {}).get("rope_theta", 1e4)
    slowing = theta ** -(np.arange(8) / 8) / config_of(**VARIANTS[variant]).rope.frequencies
    assert slowing[[0, -1]] == pytest.approx([1, factor])
    assert (np.diff(slowing) > -1e-5).all()
    assert ((slowing > 1.01) & (slowing < factor - 0.01)).any()


def test_yarn_lengthens_the_context():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    assert config_of(rope_scaling=scaling).rope.context_length == 1024


def test_dynamic_scaling_is_not_left_out_of_a_longer_context(tmp_path):
    write_llama(tmp_path, **VARIANTS["dynamic"])
    assert tolva.Generator(tmp_path, context_length=256).context_length == 256
    with pytest.raises(tolva.UnsupportedError, match=r"'dynamic'.* 256"):
        tolva.Generator(tmp_path, context_length=257)


def test_a_layer_has_four_products(tmp_path):
    decoder = decoder_of(write_llama(tmp_path, **VARIANTS["biases"]))
    logits_in_pieces(decoder, TOKENS, [])
    assert sum("MatMul" in step.type for step in decoder.plan.steps) == 2 * 4 + 1


def test_weights_of_16_bits_stay_that_narrow(tmp_path):
    wide, narrow = (
        decoder_of(write_llama(tmp_path / dtype, dtype=dtype)) for dtype in ("float32", "bfloat16")
    )
    assert narrow.plan.weight_bytes < 0.6 * wide.plan.weight_bytes


def test_rules_find_the_modules_by_name(tmp_path):
    folder = write_llama(tmp_path)
    sizes = [
        decoder_of(folder, weights=rules).plan.weight_bytes
        for rules in (None, {"lm_head": "int8"}, {"*.mlp.*": "int8"})
    ]
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_far_positions_keep_their_angles_in_a_narrow_precision(tmp_path, precision):
    """Only the distances between positions count, and 16 bits could not tell these apart."""
    decoder = decoder_of(write_llama(tmp_path), precision=precision)
    near, far = (
        decoder.stateful().run({"input_ids": TOKENS[:1], "position_ids": [np.arange(20) + start]})["logits"]
        for start in (0, 5000)
    )
    assert np.linalg.norm(far - near) < 0.1 * np.linalg.norm(near)


def test_the_model_outlives_its_files(tmp_path):
    decoder = decoder_of(write_llama(tmp_path, dtype="bfloat16"))
    (tmp_path / "model.safetensors").write_bytes(b"")
    expected = reference_logits(TOKENS[0], dtype="bfloat16")
    np.testing.assert_allclose(logits_in_pieces(decoder, TOKENS[:1], [5])[0], expected, atol=1e-4)


def test_the_graph_saves_as_valid_onnx(tmp_path):
    settings = VARIANTS["qwen3"] | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    folder = write_llama(tmp_path, **settings)
    build_llama(config_of(**settings), Weights([folder / "model.safetensors"])).save(tmp_path / "llama.onnx")
    onnx.checker.check_model(tmp_path / "llama.onnx", full_check=True)
    saved, built = tolva.Model(tmp_path / "llama.onnx"), decoder_of(folder)
    np.testing.assert_array_equal(logits_in_pieces(saved, TOKENS, [5]), logits_in_pieces(built, TOKENS, [5]))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mixtral"}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2, "mrope_section": [1]}},
            "rope_scaling.mrope_section",
        ),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"residual_multiplier": 0}, "residual_multiplier"),
        ({"is_causal": False}, "is_causal"),
        ({"invented_tomorrow": 3}, "invented_tomorrow"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(settings, named):
    with pytest.raises(tolva.UnsupportedError, match=f"config.json sets '{named}'"):
        config_of(**settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
    ],
)
def test_a_wrong_setting_is_named(settings, named):
    with pytest.raises(tolva.ModelError, match=f"'{named}'"):
        config_of(**settings)


def test_the_harmless_keys_of_real_configs_pass():
    harmless = {
        "_name_or_path": "somewhere",
        "architectures": ["Qwen2ForCausalLM"],
        "attention_dropout": 0.1,
        "auto_map": {"AutoModelForCausalLM": "modeling.Model"},
        "is_llama_config": True,
        "pad_token": "<pad>",
        "partial_rotary_factor": 1.0,
        "pretraining_tp": 2,
        "quantization_config": None,
        "rope_interleaved": False,
        "torch_dtype": "bfloat16",
        "transformers.js_config": {"kv_cache_dtype": {}},
        "unsloth_fixed": True,
        "use_mrope": False,
    }
    assert config_of(model_type="qwen2", **harmless).heads == 4


def test_any_value_of_any_setting_gives_a_config_or_a_clear_error():
    values = [
        None,
        True,
        False,
        0,
        -1,
        1,
        2,
        2.0,
        1e-40,
        1e37,
        1e300,
        math.nan,
        2**31 - 1,
        10**400,
        "",
        "yarn",
        [],
        [[]],
        {},
    ]
    chosen, outcomes = random.Random(0), set()
    for _ in range(1500):
        config = json.loads(json.dumps(CONFIG | chosen.choice(list(VARIANTS.values()))))
        config.pop("shards", None)
        for _ in range(chosen.randint(1, 2)):
            part = chosen.choice(
                [config, *(value for value in config.values() if value and type(value) is dict)]
            )
            part[chosen.choice(list(part))] = chosen.choice(values)
        try:
            rope = read_config(Settings(config, "config.json")).rope
        except (tolva.ModelError, tolva.UnsupportedError) as error:
            outcomes.add(type(error))
        else:
            assert rope.frequencies.dtype == np.float32, config
            assert np.isfinite(rope.frequencies).all(), config
            outcomes.add(None)
    assert outcomes == {None, tolva.ModelError, tolva.UnsupportedError}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_read(tmp_path, encoding):
    write_llama(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    assert open_checkpoint(tmp_path, None).context_length == 256


NORM, HEAD, TABLE = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({NORM: None}, tolva.ModelError, f"calls for a tensor '{NORM}'"),
        ({HEAD: None}, tolva.ModelError, f"calls for a tensor '{HEAD}'"),
        (
            {NORM: np.ones(65, np.float32)},
            tolva.ModelError,
            r"has shape \(65,\), but config.json calls for \(64,\)",
        ),
        ({NORM: np.ones(64, np.int8)}, tolva.UnsupportedError, f"'{NORM}' .* has type I8"),
        ({"lm_head.bias": np.ones(300, np.float32)}, tolva.UnsupportedError, "no use .* 'lm_head.bias'"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, changes, error, message):
    tensors = seeded_tensors(CONFIG) | changes
    save_tensors(write_llama(tmp_path), {name: value for name, value in tensors.items() if value is not None})
    with pytest.raises(error, match=message):
        decoder_of(tmp_path)


@pytest.mark.parametrize("stored", [[TABLE], [HEAD], [TABLE, HEAD]])
def test_tied_embeddings_may_be_stored_under_either_name(tmp_path, stored):
    tensors = seeded_tensors(CONFIG | VARIANTS["tied"])
    tensors |= dict.fromkeys(stored, tensors.pop(TABLE))
    # An odd size in 16 bits also moves every tensor that the file has after it.
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(7, np.float16)
    save_tensors(write_llama(tmp_path, **VARIANTS["tied"]), tensors)
    expected = reference_logits(TOKENS[0], **VARIANTS["tied"])
    np.testing.assert_allclose(logits_in_pieces(decoder_of(tmp_path), TOKENS[:1], [])[0], expected, atol=1e-4)


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_file_that_is_cut_short_is_named(tmp_path, kept):
    file = write_llama(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(tolva.ModelError, match=r"model\.safetensors.* is damaged, cut short"):
        decoder_of(tmp_path)


@pytest.mark.parametrize(
    "shard", ["../model.safetensors", "{outside}", "..\\model.safetensors", "C:x", "a\0", 3]
)
def test_an_index_cannot_lead_out_of_its_folder(tmp_path, shard):
    outside = write_llama(tmp_path) / "model.safetensors"
    folder = write_llama(tmp_path / "inner", shards=2)
    places = {NORM: str(outside) if shard == "{outside}" else shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(tolva.ModelError, match="must be the name of a file in the model's folder"):
        decoder_of(folder)


def test_a_missing_shard_is_named(tmp_path):
    (write_llama(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(tolva.ModelError, match="does not have: 'model-00002-of-00002"):
        decoder_of(tmp_path)


def test_pickled_weights_are_not_loaded(tmp_path):
    (write_llama(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(tolva.ModelError, match="pickles are never loaded"):
        decoder_of(tmp_path)
