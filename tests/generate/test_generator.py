"""`tolva.Generator`, on a small seeded Llama."""

import gc
import multiprocessing
import pickle
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from threading import Event

import numpy as np
import pytest

import tolva
from tests.generate.tiny_llama import write_llama
from tests.generate.vocabularies import END, TEMPLATE, byte_fallback, byte_level, write_tokenizer

PROMPTS = ["the cat sat on the mat", "a", "日本 " * 9, "the cat sat on the end"]
CHAT = [{"role": "user", "content": "the cat"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(
        write_llama(tmp_path_factory.mktemp("llama")), byte_level(), chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def shared(folder):
    with tolva.Generator(folder) as generator:
        yield generator


@pytest.fixture
def generator(shared):
    shared.forget()
    return shared


def dictating(generator, prompt, wanted):
    """A hook on the logits that makes the reply these tokens, and then ends it."""
    start, script = len(generator.encode(prompt)), [*wanted, END]

    def on_logits(tokens, logits):
        logits[:] = -1e4
        logits[script[min(len(tokens) - start, len(wanted))]] = 0

    return on_logits


def test_a_reply_has_the_new_tokens_and_their_text(generator):
    reply = generator.generate(PROMPTS[0], max_tokens=12, end_tokens=[])
    assert (len(reply.tokens), reply.finish_reason, reply.logprobs) == (12, "length", None)
    assert reply.text == str(reply) == generator.decode(reply.tokens)
    assert (reply.prompt_tokens, reply.reused_tokens) == (len(generator.encode(PROMPTS[0])), 0)


def test_a_prompt_may_be_a_chat_its_text_or_its_tokens(generator):
    tokens = generator.encode(CHAT)
    forms = ["<s>user: the cat</s>assistant:", tokens, tuple(tokens), np.int32(tokens), np.int64([tokens])]
    expected = generator.generate(CHAT, max_tokens=8)
    assert [generator.generate(form, max_tokens=8) for form in forms] == [expected] * len(forms)


def test_the_end_token_is_in_the_tokens_but_not_in_the_text(generator):
    wanted = generator.encode(" the cat")
    reply = generator.generate("a", on_logits=dictating(generator, "a", wanted))
    assert (reply.text, reply.tokens, reply.finish_reason) == (" the cat", [*wanted, END], "stop")
    reply = generator.generate("a", on_logits=dictating(generator, "a", wanted), end_tokens=wanted[1:])
    assert (reply.text, reply.tokens, reply.finish_reason) == (" the", wanted, "stop")


def test_the_tokenizers_end_token_is_one_of_the_models(tmp_path):
    write_tokenizer(write_llama(tmp_path, eos_token_id=[7, 9]), byte_level())
    assert tolva.Generator(tmp_path).end_tokens == (7, 9, END)


def test_a_continuation_starts_with_its_space_and_a_message_does_not(tmp_path):
    write_tokenizer(write_llama(tmp_path, vocab_size=320), byte_fallback(), chat_template=TEMPLATE)
    generator = tolva.Generator(tmp_path)
    cat = generator.encode("cat")[1:]
    texts = [
        generator.generate(prompt, on_logits=dictating(generator, prompt, cat)).text
        for prompt in ("the", CHAT, [*CHAT, {"role": "assistant", "content": "the"}])
    ]
    assert texts == [" cat", "cat", " cat"]


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.5, "seed": 3}, {"beams": 3}, {"stop": ["e", "\ufffd\ufffd"]}]
)
def test_a_stream_and_a_batch_give_the_same_replies(options, generator):
    replies = [generator.generate(prompt, max_tokens=20, **options) for prompt in PROMPTS]
    assert generator.generate_batch(iter(PROMPTS), max_tokens=20, **options) == replies
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        stream = generator.stream(prompt, max_tokens=20, **options)
        pieces = list(stream)
        assert all(pieces) and "".join(pieces) == reply.text
        assert list(stream) == [] and stream.reply == reply


def test_a_stream_gives_whole_characters_as_they_come(generator):
    hook, asked = dictating(generator, "a", generator.encode("é😀 cat")), []
    stream = generator.stream("a", on_logits=lambda *seen: asked.append(hook(*seen)))
    assert [(piece, len(asked)) for piece in stream] == [("é", 2), ("😀", 6), (" cat", 7)]


@pytest.mark.parametrize("beams", [1, 2])
def test_a_stop_string_may_span_tokens(beams, generator):
    wanted = generator.encode(" the cat sat on the mat")
    options = {"on_logits": dictating(generator, "a", wanted), "beams": beams, "max_tokens": 10}
    reply = generator.generate("a", stop=["on", "at s"], **options)
    assert (reply.text, reply.tokens, reply.finish_reason) == (" the c", wanted[:3], "stop")
    assert "".join(generator.stream("a", stop="at s", **options)) == " the c"
    assert generator.generate("a", stop=["a the", "mate"], **options).text == " the cat sat on the mat"


def test_a_stop_string_may_be_a_special_token(generator):
    wanted = generator.encode(" the<s> cat")
    hook = dictating(generator, "a", wanted)
    assert generator.generate("a", on_logits=hook).text == " the cat"
    reply = generator.generate("a", on_logits=hook, stop="<s>")
    assert (reply.text, reply.tokens, reply.finish_reason) == (" the", wanted[:2], "stop")


def test_seeds_repeat_and_a_repeated_prompt_gets_the_next(generator):
    options = {"max_tokens": 10, "temperature": 1.0}
    replies = [generator.generate("a", seed=seed, **options) for seed in (5, 6, 7)]
    assert len({tuple(reply.tokens) for reply in replies}) == 3
    assert generator.generate_batch(["a"] * 3, seed=5, **options) == replies


def test_logprobs_are_those_of_the_logits(generator):
    rows = []
    reply = generator.generate(
        "a", max_tokens=5, logprobs=2, on_logits=lambda _, row: rows.append(row.copy())
    )
    expected = np.float64(rows) - np.log(np.exp(np.float64(rows)).sum(axis=1, keepdims=True))
    assert reply.logprobs == pytest.approx(expected.max(axis=1), abs=1e-5)
    assert [list(top) for top in reply.top_logprobs] == np.argsort(-expected)[:, :2].tolist()
    assert generator.generate("a", max_tokens=5, logprobs=True).top_logprobs == [{}] * 5
    assert generator.generate("a", max_tokens=5, logprobs=False).logprobs is None


def test_a_next_turn_reads_only_its_new_tokens(generator):
    first = generator.generate(PROMPTS[2], max_tokens=6, end_tokens=[])
    longer = [*generator.encode(PROMPTS[2]), *first.tokens, 70, 71]
    second = generator.generate(longer, max_tokens=6)
    assert second.reused_tokens == len(longer) - 3
    generator.forget()
    again = generator.generate(longer, max_tokens=6)
    assert (again, again.reused_tokens) == (second, 0)


def test_streams_may_be_interleaved_or_abandoned(generator):
    expected = [generator.generate(prompt, max_tokens=20).text for prompt in PROMPTS]
    abandoned = generator.stream(PROMPTS[0], max_tokens=20)
    next(abandoned)
    rounds = zip_longest(*(generator.stream(prompt, max_tokens=20) for prompt in PROMPTS), fillvalue="")
    assert ["".join(pieces) for pieces in zip(*rounds, strict=True)] == expected
    abandoned.close()
    assert (list(abandoned), abandoned.reply) == ([], None)


def test_a_dropped_stream_is_freed_at_once(generator):
    def hook(tokens, logits):
        pass

    gc.disable()
    try:
        next(generator.stream("a", on_logits=hook, stop="never"))
        alive = weakref.ref(hook)
        del hook
        assert alive() is None
    finally:
        gc.enable()


def test_threads_may_share_a_generator(generator):
    def work(index):
        prompt = PROMPTS[index % 4]
        return (
            "".join(generator.stream(prompt, max_tokens=15))
            if index % 3
            else generator.generate(prompt, max_tokens=15).text
        )

    expected = list(map(work, range(24)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == expected


def test_a_pickle_loads_the_folder_again_with_the_same_options(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with tolva.Generator(".", weights="int8", cache="int8", context_length=20) as generator:
        saved, expected = pickle.dumps(generator), generator.generate("a", end_tokens=[], logprobs=True)
    monkeypatch.chdir(folder.parent)
    assert pickle.loads(saved).generate("a", end_tokens=[], logprobs=True) == expected
    with pytest.raises(tolva.ModelError, match="closed"):
        pickle.dumps(generator)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_may_generate_though_another_thread_was_at_it(generator):
    expected = generator.generate("a", max_tokens=4)
    is_inside, may_go = Event(), Event()

    def wait(tokens, logits):
        is_inside.set()
        may_go.wait()

    def check():
        assert generator.generate("a", max_tokens=4, timeout=20) == expected

    child = multiprocessing.get_context("fork").Process(target=check)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(generator.generate, "a", max_tokens=4, on_logits=wait)
        is_inside.wait()
        child.start()
        may_go.set()
    child.join()
    assert (child.exitcode, other.result()) == (0, expected)


def test_a_file_a_name_or_a_lone_message_is_pointed_the_right_way(folder, generator):
    with pytest.raises(tolva.ModelError, match="give its folder"):
        tolva.Generator(folder / "config.json")
    with pytest.raises(tolva.ModelError, match="from_pretrained"):
        tolva.Generator("someone/model")
    with pytest.raises(tolva.InputError, match="into a list"):
        generator.generate(CHAT[0])


def test_a_timeout_counts_the_wait_for_another_thread(generator):
    is_inside, may_leave = Event(), Event()

    def hold(tokens, logits):
        is_inside.set()
        may_leave.wait()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(generator.generate, "a", max_tokens=1, on_logits=hold)
        try:
            assert is_inside.wait(60)
            with pytest.raises(tolva.Stopped, match="another thread"):
                generator.generate("a", timeout=0.01)
        finally:
            may_leave.set()
    assert len(other.result().tokens) == 1


def test_hooks_see_every_run_and_may_end_the_call(generator):
    expected, steps = generator.generate("a", max_tokens=4, end_tokens=[]), []
    generator.forget()
    reply = generator.generate(
        "a", max_tokens=4, end_tokens=[], after=lambda _, __, step: steps.append(step.index)
    )
    assert reply == expected and steps.count(0) == 4
    with pytest.raises(tolva.Stopped):
        generator.generate("a", before=lambda *_: False)
    with pytest.raises(ZeroDivisionError):
        generator.generate("a", on_logits=lambda *_: 1 / 0)
    with pytest.raises(tolva.Error):
        generator.generate("a", on_logits=lambda *_: generator.generate("a"))
    assert generator.generate("a", max_tokens=4, end_tokens=[]) == expected


def test_a_timeout_is_for_the_whole_stream(generator):
    with pytest.raises(tolva.Stopped):
        list(generator.stream("a", end_tokens=[], timeout=0.05, on_logits=lambda *_: time.sleep(0.01)))


def test_a_profile_times_the_tokens_or_the_prompt(generator):
    tokens = generator.profile(PROMPTS[2], max_tokens=6)
    assert isinstance(tokens, tolva.Profile) and tokens.runs == 5
    prompt, length = generator.profile(PROMPTS[2], phase="prompt"), len(generator.encode(PROMPTS[2]))
    assert prompt.runs == 1 and any(length in step.shape for step in prompt)
    assert not any(length in step.shape for step in tokens)


def test_the_context_is_never_passed_in_silence(folder):
    generator = tolva.Generator(folder, context_length=40)
    with pytest.raises(tolva.LimitError, match=r"50 tokens.* 40"):
        generator.stream([5] * 50)
    with pytest.raises(tolva.LimitError, match=r"30 tokens and max_tokens=11.* 40; ask for at most 10"):
        generator.generate([5] * 30, max_tokens=11)
    for max_tokens in (10, None):
        reply = generator.generate([5] * 30, max_tokens=max_tokens, end_tokens=[])
        assert (len(reply.tokens), reply.finish_reason) == (10, "length")


def test_a_folder_without_a_tokenizer_takes_tokens(tmp_path, generator):
    bare = tolva.Generator(write_llama(tmp_path))
    reply = bare.generate([5, 6], max_tokens=6)
    assert (reply.tokens, reply.text) == (generator.generate([5, 6], max_tokens=6).tokens, "")
    for call in (lambda: bare.generate("a"), lambda: bare.generate([5], stop="a"), lambda: bare.stream([5])):
        with pytest.raises(tolva.InputError, match=r"no tokenizer\.json"):
            call()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"temprature": 1}, "did you mean 'temperature'"),
        ("a", {"max_new_tokens": 1}, "use max_tokens"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"max_tokens": 1.5}, "max_tokens"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": "hot"}, "temperature"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"stop": ""}, "not empty"),
        ("a", {"stop": "\ud800"}, "surrogate"),
        ("a", {"stop": [2]}, "strings"),
        ("a", {"end_tokens": 2}, "end_tokens"),
        ("a", {"on_logits": 1}, "on_logits"),
        ("a", {"after": 1}, "hook"),
        ("a", {"timeout": -1}, "timeout"),
        ("a", {"inputs": {"x": 1}}, "encoder"),
        ("a", {"template_variables": {"x": 1}}, "chat messages"),
        (None, {}, "give a prompt"),
        (b"a", {}, "not bytes"),
        (CHAT[0], {}, "not dict"),
        (["a", "b"], {}, "generate_batch"),
        ([1.5], {}, "list of float"),
        ([-1], {}, "-1"),
        ([300], {}, "300"),
    ],
)
def test_a_wrong_call_is_refused_before_it_streams(prompt, options, message, generator):
    with pytest.raises(tolva.Error, match=message):
        generator.stream(prompt, **options)


def test_a_batch_is_a_list(generator):
    assert generator.generate_batch([]) == []
    with pytest.raises(tolva.InputError, match="a list of prompts, not str"):
        generator.generate_batch("abc")
    with pytest.raises(tolva.InputError, match="2 prompts, but 1 inputs"):
        generator.generate_batch(["a", "b"], inputs=[{}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wieghts": "int8"}, "did you mean 'weights'"),
        ({"max_tokens": 1}, "generate"),
        ({"cache": "int3"}, "int3"),
        ({"context_length": 0}, "context_length"),
    ],
)
def test_a_wrong_setting_is_named(options, message, folder):
    with pytest.raises(tolva.Error, match=message):
        tolva.Generator(folder, **options)


def test_a_model_is_no_folder(generator):
    with pytest.raises(tolva.ModelError, match="folder or name, not Model"):
        tolva.Generator(generator.model)


def test_the_models_options_reach_it(folder, generator):
    narrow = tolva.Generator.from_pretrained(
        str(folder), tolva.Context(threads=1), weights="int8", cache="float16"
    )
    assert narrow.model.context.threads == 1
    assert narrow.model.plan.weight_bytes < generator.model.plan.weight_bytes / 2


def test_closing_ends_streams_and_releases_the_model(folder):
    with tolva.Generator(folder) as generator:
        assert repr(generator).endswith("decoder, 300 logits, a context of 256 tokens, a chat template>")
        model, stream = generator.model, generator.stream("a")
    generator.close()
    assert repr(generator).endswith("closed>")
    for call in (lambda: next(stream), lambda: generator.generate("a"), lambda: model.context):
        with pytest.raises(tolva.ModelError, match="closed"):
            call()


@pytest.mark.parametrize("package", ["tokenizers", "safetensors"])
def test_a_missing_package_is_named(package, tmp_path, monkeypatch):
    write_tokenizer(write_llama(tmp_path), byte_level())
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tolva.UnsupportedError, match=f"package {package}.*pip install"):
        tolva.Generator(tmp_path)


def test_a_folder_and_a_string_need_neither_the_hub_nor_jinja(folder):
    code = f"""
import sys, tolva
sys.modules.update(huggingface_hub=None, jinja2=None)
generator = tolva.Generator({str(folder)!r})
generator.generate("a", max_tokens=1)
for call in (lambda: generator.generate({CHAT}), lambda: tolva.Generator.from_pretrained("no/model")):
    try:
        call()
    except tolva.Error as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "package jinja2" in done.stdout and "package huggingface_hub" in done.stdout, done.stderr
