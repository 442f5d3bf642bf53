"""Real tokenizers and a real chat against transformers, and the older interface of `tokenizers`."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import tolva
from benchmarks.models import cache, folders, samples, sources
from tests.generate.vocabularies import TEMPLATE, byte_fallback, write_tokenizer
from tests.test_docs import BLOCK, PAGES
from tolva._generate.prompts import Prompter

pytestmark = pytest.mark.all_models

TEXTS = [
    *samples.SENTENCES,
    "",
    " a space in front, two  within , and one behind ",
    "It 's 12345.6 isn't it ?\n\n\tdef f(x):\r\n",
    "Grüße, 日本語, Привет, 👩‍🔬😀",
    "<|endoftext|> and </s> in the text",
]
QUESTION = {"role": "user", "content": "What is the capital of France?"}
CHATS = [
    [QUESTION],
    [
        {"role": "system", "content": "Answer with emoji 😀."},
        {"role": "user", "content": "Say hello in Japanese."},
    ],
    [QUESTION, {"role": "assistant", "content": "Paris."}, {"role": "user", "content": "And of Italy?"}],
    [QUESTION, {"role": "assistant", "content": "As everybody knows,"}],
]


def ask_transformers(questions, tmp_path):
    exchange = tmp_path / "exchange.json"
    exchange.write_text(json.dumps(questions, default=str))
    script = Path(__file__).with_name("ask_transformers.py")
    subprocess.run([sources.export_python(), script, exchange], check=True)
    return json.loads(exchange.read_text())


def test_tokenizers_agree_with_transformers(tmp_path):
    llama = write_tokenizer(
        tmp_path, byte_fallback(), chat_template=TEMPLATE, tokenizer_class="LlamaTokenizer"
    )
    real = map(folders.hub_folder, (folders.SMOLLM2, folders.GPT2, folders.T5, folders.WHISPER))
    questions, ours, chance = [], [], random.Random(0)
    for folder in (llama, *real):
        prompter = Prompter(folder)
        tokens = [prompter.encode(text, {}) for text in TEXTS]
        choices = [] if folder == llama else [range(400), range(32000)]
        token_lists = tokens + [chance.choices(among, k=50) for among in choices for _ in range(100)]
        chats = CHATS if prompter.has_chat_template else []
        questions.append(["tokenize", folder, TEXTS, token_lists, chats])
        texts = list(map(prompter.decode, token_lists))
        ours.append(
            {"tokens": tokens, "texts": texts, "chats": [prompter.encode(chat, {}) for chat in chats]}
        )
    for answer, expected in zip(ours, ask_transformers(questions, tmp_path), strict=True):
        assert answer == expected


def test_smollm2_chats_as_in_transformers(tmp_path):
    folder = folders.hub_folder(folders.SMOLLM2)
    (expected,) = ask_transformers([["reply", folder, CHATS, 24]], tmp_path)
    generator = tolva.Generator(folder)
    replies = generator.generate_batch(CHATS, max_tokens=24)
    assert [[reply.tokens, reply.text] for reply in replies] == expected
    assert ["".join(generator.stream(chat, max_tokens=24)) for chat in CHATS] == [
        text for _, text in expected
    ]

    generator.forget()
    first = generator.generate([QUESTION])
    assert "Paris" in first.text and first.finish_reason == "stop"
    turns = [
        QUESTION,
        {"role": "assistant", "content": first.text},
        {"role": "user", "content": "And of Italy?"},
    ]
    second = generator.generate(turns, max_tokens=24)
    assert "Rome" in second.text
    assert second.reused_tokens == first.prompt_tokens + len(first.tokens) - 1


def test_whisper_takes_a_batch_of_feeds_and_the_start_of_its_text():
    generator = tolva.Generator(folders.FOLDERS["whisper_merged"]())
    wave = samples.speech()
    feeds = [{"input_features": samples.spectrogram(clip)} for clip in (wave, wave[: len(wave) // 2])]
    whole, half = replies = generator.generate_batch(inputs=feeds, max_tokens=32)
    assert "fog" in whole.text and "fog" not in half.text
    assert ["".join(generator.stream(inputs=feed, max_tokens=32)) for feed in feeds] == list(
        map(str, replies)
    )
    start = generator.decode(whole.tokens[:3])
    assert start + generator.generate(start, inputs=feeds[0]).text == whole.text


def test_a_model_without_a_context_length_does_not_go_on_for_ever():
    generator = tolva.Generator(folders.FOLDERS["t5_merged"]())
    reply = generator.generate("translate English to German: Good morning.", end_tokens=[])
    assert (generator.context_length, len(reply.tokens), reply.finish_reason) == (None, 1024, "length")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python3" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_the_examples_that_download_a_model_work_as_written(page):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    exec("".join(code for language, code in blocks if language == "python3"), {})


def test_the_tokenizers_that_transformers_pins_work_too(tmp_path):
    (older,) = sources.export_python().parents[1].glob("lib/*/site-packages/tokenizers")
    (tmp_path / "tokenizers").symlink_to(older)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    tests = [f"tests/generate/test_{name}.py" for name in ("text", "chat", "generator")]
    code = f"import pytest, tokenizers; assert tokenizers.__version__ < '1'; exit(pytest.main({tests}))"
    subprocess.run([sys.executable, "-c", code], cwd=cache.REPOSITORY, env=environment, check=True)
