"""Folders of generative models give what transformers gives: seeded Llamas, and real exports."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tolva
from benchmarks.models import folders, samples
from tests.generate.tiny_llama import VARIANTS, logits_in_pieces, write_llama
from tests.models.test_chat import ask_transformers

pytestmark = pytest.mark.all_models

TOKENS = np.random.default_rng(0).integers(0, 300, (2, 200)).tolist()
NEW_TOKENS = 32
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
# The repository, the class that transformers loads it with, and the prompt.
MODELS = {
    "smollm2": (folders.SMOLLM2, "AutoModelForCausalLM", CHAT),
    "gpt2": (folders.GPT2, "AutoModelForCausalLM", "The lighthouse keeper opened the door and"),
    "t5": (folders.T5, "AutoModelForSeq2SeqLM", "translate English to German: The old house is very cold."),
    "whisper": (folders.WHISPER, "AutoModelForSpeechSeq2Seq", None),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Compiled models are as large as their sources, so each is removed with its test."""
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        monkeypatch.setenv("TOLVA_CACHE_DIR", folder)
        yield


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """Each variant's folder, and the logits that transformers gives for `TOKENS`."""
    root = tmp_path_factory.mktemp("seeded")
    places = [write_llama(root / name, **settings) for name, settings in VARIANTS.items()]
    answers = ask_transformers([["logits", folder, TOKENS] for folder in places], root)
    return {folder.name: (folder, np.array(logits)) for folder, logits in zip(places, answers, strict=True)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_seeded_model_has_the_logits_of_transformers(seeded, variant):
    folder, expected = seeded[variant]
    generator = tolva.Generator(folder)
    np.testing.assert_allclose(logits_in_pieces(generator.model, TOKENS, [3, 4, 150]), expected, atol=3e-4)

    seen = []
    generator.generate(TOKENS[0], max_tokens=1, on_logits=lambda _, logits: seen.append(logits.copy()))
    np.testing.assert_allclose(seen[0], expected[0, -1], atol=3e-4)


@functools.cache
def sound():
    return samples.spectrogram(samples.speech())


@functools.cache
def replies():
    """For each model and number of beams."""
    with tempfile.TemporaryDirectory() as scratch:
        sound_file = Path(scratch, "sound.npy")
        np.save(sound_file, sound())
        questions = {
            (model, beams): [
                "search",
                folders.hub_folder(repository),
                kind,
                prompt,
                sound_file,
                NEW_TOKENS,
                beams,
            ]
            for model, (repository, kind, prompt) in MODELS.items()
            for beams in (1, 3)
        }
        return dict(zip(questions, ask_transformers(list(questions.values()), Path(scratch)), strict=True))


@pytest.mark.parametrize("name", sorted(folders.FOLDERS.keys() - {"smollm2_genai_int4", "whisper_genai"}))
def test_a_real_model_chooses_the_tokens_of_transformers(name):
    model = name.partition("_")[0]
    prompt = MODELS[model][2]
    generator = tolva.Generator(folders.FOLDERS[name]())
    for beams in (1, 3):
        asked, expected, text = replies()[model, beams]
        inputs = None if prompt else {"input_features": sound()}
        reply = generator.generate(prompt, inputs=inputs, max_tokens=NEW_TOKENS, beams=beams)
        if prompt:
            assert generator.encode(prompt) == asked
            expected = expected[1:] if generator.encoder else expected[len(asked) :]
        else:
            assert reply.text.strip() == text.strip() != ""
        ends = generator.end_tokens
        assert [t for t in reply.tokens if t not in ends] == [t for t in expected if t not in ends]


def test_whisper_from_genai_is_told_how_to_start():
    generator = tolva.Generator(folders.FOLDERS["whisper_genai"]())
    inputs = {"audio_features": sound()}
    with pytest.raises(tolva.InputError, match="first tokens as the prompt"):
        generator.generate(inputs=inputs)
    reply = generator.generate("<|startoftranscript|><|en|><|transcribe|><|notimestamps|>", inputs=inputs)
    assert reply.text.strip() == replies()["whisper", 1][2].strip()


def test_an_export_in_four_bits_answers_a_question():
    generator = tolva.Generator(folders.FOLDERS["smollm2_genai_int4"]())
    assert (
        "Paris"
        in generator.generate(
            [{"role": "user", "content": "What is the capital of France?"}], max_tokens=24
        ).text
    )


@pytest.mark.parametrize("name", ["smollm2", "smollm2_genai_int4", "t5_merged"])
@pytest.mark.parametrize("options", [{}, {"weights": "int4", "precision": "int8"}], ids=["plain", "int4"])
def test_the_compiled_cache_changes_no_bit(name, options):
    def logits(**more):
        seen = []
        with tolva.Generator(folders.FOLDERS[name](), **options, **more) as generator:
            generator.generate(
                "Once upon a time", max_tokens=4, on_logits=lambda _, row: seen.append(row.copy())
            )
        return np.array(seen)

    expected = logits(compiled_cache=False)
    np.testing.assert_array_equal(logits(), expected)
    np.testing.assert_array_equal(logits(), expected)
