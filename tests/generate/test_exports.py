"""Folders of ONNX files: which files are taken, and how a reply begins."""

import json

import numpy as np
import pytest

import tolva
from tests.generate import tiny_decoder
from tests.generate.tiny_decoder import VOCABULARY
from tests.support import random
from tolva import ops
from tolva._generate.checkpoint import open_checkpoint
from tolva._generate.files import data_files, find_export
from tolva._generate.opening import decoder_start
from tolva._generate.settings import Settings

ENCODER, FIRST, PAST, MERGED = (
    "encoder_model",
    "decoder_model",
    "decoder_with_past_model",
    "decoder_model_merged",
)


def found(stems, file=None, **genai):
    export = find_export([f"{stem}.onnx" for stem in stems], file, Settings(genai, "genai_config.json"))
    return tuple(name and name.removesuffix(".onnx") for name in export)


@pytest.mark.parametrize(
    ("stems", "file", "expected"),
    [
        (["model"], None, ("model", None, None)),
        (["anything"], None, ("anything", None, None)),
        (["onnx/model_q4", "onnx/model"], None, ("onnx/model", None, None)),
        (["onnx/model_q4", "onnx/model"], "model_q4.onnx", ("onnx/model_q4", None, None)),
        (["model_quantized", "onnx/model"], None, ("model_quantized", None, None)),
        ([FIRST, PAST], None, (PAST, FIRST, None)),
        ([ENCODER, FIRST, PAST, MERGED], None, (MERGED, None, ENCODER)),
        ([ENCODER, FIRST, PAST, MERGED], f"{FIRST}.onnx", (PAST, FIRST, ENCODER)),
        (
            [ENCODER, f"{ENCODER}_q4", MERGED, f"{MERGED}_q4"],
            f"{MERGED}_q4.onnx",
            (f"{MERGED}_q4", None, f"{ENCODER}_q4"),
        ),
        ([ENCODER, f"{MERGED}_q4"], None, (f"{MERGED}_q4", None, ENCODER)),
    ],
)
def test_the_files_are_found_by_their_names(stems, file, expected):
    assert found(stems, file) == expected


def test_genai_names_its_own_files():
    assert found(["a", "b"], decoder={"filename": "b.onnx"}) == ("b", None, None)
    with pytest.raises(tolva.ModelError, match=r"does not have: 'c\.onnx'"):
        found(["a"], decoder={"filename": "c.onnx"})
    with pytest.raises(tolva.ModelError, match="in the model's folder"):
        found(["a"], decoder={"filename": "../a.onnx"})


def test_a_choice_that_is_open_or_wrong_lists_the_files():
    with pytest.raises(tolva.ConfigError, match=r"file=.*'model_int8\.onnx', 'model_q4\.onnx'"):
        found(["model_q4", "model_int8"])
    with pytest.raises(tolva.ConfigError, match=r"did you mean 'model_q4\.onnx'"):
        found(["model_q4"], "model_q4")


def test_external_data_is_found_by_its_name():
    names = ["model.onnx", "model.onnx_data", "model.onnx_data_1", "model_q4.onnx_data"]
    assert data_files("model.onnx", names) == names[1:3]


def write_settings(folder, **files):
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))


@pytest.mark.parametrize(
    ("files", "length", "ends"),
    [
        ({}, None, ()),
        ({"config": {"n_positions": 30, "eos_token_id": 4}}, 30, (4,)),
        ({"config": {"eos_token_id": 4}, "generation_config": {"eos_token_id": [5, 6]}}, None, (5, 6)),
        ({"config": {"n_positions": 30, "relative_attention_num_buckets": 8}}, None, ()),
        ({"genai_config": {"model": {"context_length": 40, "eos_token_id": 7}}}, 40, (7,)),
    ],
)
def test_the_settings_give_the_length_and_the_end_tokens(tmp_path, files, length, ends):
    tiny_decoder.graph().save(tmp_path / "model.onnx")
    write_settings(tmp_path, **files)
    checkpoint = open_checkpoint(tmp_path, None)
    assert (checkpoint.context_length, checkpoint.end_tokens) == (length, ends)


def test_the_folders_repetition_penalty_is_the_default(tmp_path):
    tiny_decoder.graph().save(tmp_path / "model.onnx")
    write_settings(tmp_path, generation_config={"repetition_penalty": 3.0})
    generator, plain = tolva.Generator(tmp_path), tiny_decoder.greedy([3], 30)
    penalised = tiny_decoder.greedy([3], 30, lambda tokens, logits: tiny_decoder.penalised(tokens, logits, 3))
    assert generator.generate([3], max_tokens=30).tokens == penalised != plain
    assert generator.generate([3], max_tokens=30, repetition_penalty=1).tokens == plain


def test_a_hook_may_read_the_weights_later(tmp_path):
    tiny_decoder.graph().save(tmp_path / "model.onnx")
    seen = []
    with tolva.Generator(tmp_path) as generator:
        generator.generate([3, 4], max_tokens=1, before=lambda inputs, outputs, step: seen.append(inputs))
    hidden, head = seen[-1]
    assert hidden.shape == (1, 1, tiny_decoder.WIDTH) and not head.flags.writeable
    np.testing.assert_array_equal(head, tiny_decoder.HEAD)
    assert seen[-1][1:][0] is head and "array" in repr(seen[-1])


def test_an_export_without_a_cache_says_how_to_get_one(tmp_path):
    ids = ops.Data("input_ids", ["batch", "length"], "int64")
    tolva.Graph("plain", [ids], {"logits": ops.Gather(random(9, 9), ids)}).save(tmp_path / "model.onnx")
    with pytest.raises(tolva.ModelError, match="text-generation-with-past"):
        open_checkpoint(tmp_path, None)


def test_half_an_encoder_decoder_is_refused(tmp_path):
    tiny_decoder.graph().save(tmp_path / f"{MERGED}.onnx")
    write_settings(tmp_path, config={"is_encoder_decoder": True})
    with pytest.raises(tolva.ModelError, match=r"encoder_model\.onnx"):
        open_checkpoint(tmp_path, None)


SPEECH = {"lang_to_id": {"<|en|>": 20, "<|de|>": 21}, "task_to_id": {"transcribe": 30, "translate": 31}}
SPEECH |= {"no_timestamps_token_id": 40}


@pytest.mark.parametrize(
    ("settings", "rest"),
    [
        ({}, []),
        ({"forced_bos_token_id": 0}, [0]),
        ({"forced_decoder_ids": [[1, 40]], "no_timestamps_token_id": 40}, [40]),
        (SPEECH, [21, 40]),
        (SPEECH | {"forced_decoder_ids": [[1, None], [2, 30]]}, [21, 30, 40]),
        (SPEECH | {"forced_decoder_ids": [[1, 20], [2, 30], [3, 40]]}, [20, 30, 40]),
        *((SPEECH | {"language": spelled}, [20, 30, 40]) for spelled in ("en", "<|en|>", "English")),
        (SPEECH | {"task": "translate", "forced_decoder_ids": [[1, 20]]}, [21, 31, 40]),
    ],
)
def test_a_decoder_starts_as_its_settings_say(settings, rest):
    generation = Settings({"decoder_start_token_id": 9, **settings}, "generation_config.json")
    assert decoder_start(generation, [], lambda _, candidates: max(candidates)) == [9, *rest]


BIASES = random(VOCABULARY, VOCABULARY, seed=7) * 3


def encoder_decoder(folder, reads_text, **generation):
    """The encoder's result is the `bias` on the decoder's logits."""
    if reads_text:
        inputs = [ops.Data(name, ["batch", "length"], "int64") for name in ("input_ids", "attention_mask")]
        bias = ops.ReduceSum(ops.Gather(BIASES, inputs[0] * inputs[1]), [1], name="pool")
    else:
        inputs = [ops.Data("sound", ["batch", VOCABULARY])]
        bias = inputs[0][:, None]
    tolva.Graph("encoder", inputs, {"bias": bias}).save(folder / f"{ENCODER}.onnx")
    tiny_decoder.graph(biased=True).save(folder / f"{MERGED}.onnx")
    write_settings(folder, generation_config={"decoder_start_token_id": 9, **generation})
    return tolva.Generator(folder)


def test_an_encoder_reads_the_prompt(tmp_path):
    generator = encoder_decoder(tmp_path, True, max_position_embeddings=20)
    expected = tiny_decoder.greedy([9], 5, lambda _, logits: logits + BIASES[[3, 4]].sum(0))
    assert generator.generate([3, 4], max_tokens=1).prompt_tokens == 2
    assert generator.generate([3, 4], max_tokens=5).tokens == expected
    with pytest.raises(tolva.LimitError, match=r"21 tokens.*encoder reads at most 20"):
        generator.generate([3] * 21, max_tokens=5)


def test_hooks_and_the_timeout_cover_the_encoder(tmp_path):
    generator, nodes = encoder_decoder(tmp_path, True), []
    generator.generate([3, 4], max_tokens=2, after=lambda inputs, outputs, step: nodes.extend(step.nodes))
    assert nodes.count("pool") == 1
    with pytest.raises(tolva.Stopped, match="the run took longer"):
        generator.generate([3, 4], max_tokens=2, timeout=0, after=lambda *_: None)


@pytest.mark.parametrize("language", [20, 21])
def test_the_language_is_detected_and_tokens_are_suppressed(tmp_path, language):
    generator = encoder_decoder(
        tmp_path, False, **SPEECH, suppress_tokens=[20, 21], begin_suppress_tokens=[50]
    )
    sound = np.zeros(VOCABULARY, np.float32)
    sound[[language, 50, 51]] = 900, 2000, 500
    opening = generator._open()[0].opening(None, {"sound": sound})
    assert opening.tokens == [9, language, 40]
    assert generator.generate(inputs={"sound": sound}, max_tokens=3).tokens == [51, 50, 50]


def test_a_prompt_beside_other_inputs_begins_the_decoder(tmp_path):
    checkpoint = encoder_decoder(tmp_path, False, forced_bos_token_id=1)._open()[0]
    inputs = {"sound": np.zeros((1, VOCABULARY))}
    assert checkpoint.opening([5], inputs).tokens == [9, 1, 5]
    assert checkpoint.opening([9, 5], inputs).tokens == [9, 5]
    with pytest.raises(tolva.InputError, match="needs 'sound'"):
        checkpoint.opening([5], None)
    with pytest.raises(tolva.InputError, match="a batch of 1"):
        checkpoint.opening(None, {"sound": np.zeros((2, VOCABULARY))})


def test_a_rule_needs_a_node_in_only_one_of_the_files(tmp_path):
    encoder_decoder(tmp_path, True)
    generator = tolva.Generator(
        tmp_path, precision={"MatMul_*": "float16"}, weights={"Gather_*": "int8", "pool": "int8"}
    )
    assert "float16" in {step.dtype.name for step in generator.model.plan.steps}
    assert generator.encoder.plan.weight_bytes < BIASES.nbytes / 3
    with pytest.raises(tolva.ConfigError, match="no node is called 'nowhere'"):
        tolva.Generator(tmp_path, weights={"nowhere": "int8"})
