"""`tolva generate`, with a model that writes what a test dictates and with a terminal."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

import tolva
from tests.generate.tiny_llama import write_llama
from tests.generate.vocabularies import TEMPLATE, byte_level, write_tokenizer
from tolva._cli import main

# Run as a plugin: every reply is then this text. At "…" it waits for a signal.
DICTATE = """
import time, tolva
stream = tolva.Generator.stream

def dictated(self, prompt, **options):
    script = iter([*self.encode({text!r}), *self.end_tokens])
    def on_logits(tokens, logits):
        token = next(script)
        while token == self.encode("…")[0]:
            time.sleep(0.01)
        logits[token] = 1e9
    with open("prompts.txt", "a") as log:
        print(ascii(prompt), file=log)
    return stream(self, prompt, on_logits=on_logits, **options)

tolva.Generator.stream = dictated
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    return str(write_tokenizer(write_llama(path), byte_level(), chat_template=TEMPLATE))


@pytest.fixture(scope="module")
def generator(folder):
    return tolva.Generator(folder)


@pytest.fixture
def cli(folder, capsys):
    def call(*words, status=0):
        assert main(["generate", folder, *words]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out + err

    return call


@pytest.fixture
def dictate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tolva.Generator, "stream", tolva.Generator.stream)

    def plugin(text):
        (tmp_path / "dictate.py").write_text(DICTATE.format(text=text), "utf-8")
        return "--plugin", "dictate.py"

    return plugin


def user(text):
    return {"role": "user", "content": text}


def test_a_prompt_goes_through_the_chat_template_unless_it_is_raw(cli, generator):
    system = {"role": "system", "content": "end"}
    for words, prompt in [
        ((), [user("cat")]),
        (("--system", "end"), [system, user("cat")]),
        (("--raw",), "cat"),
    ]:
        reply = generator.generate(prompt, max_tokens=6)
        data = cli("-n", "6", *words, "cat", "--json")
        assert (data["tokens"], data["text"], data["prompt_tokens"]) == (
            reply.tokens,
            reply.text,
            reply.prompt_tokens,
        )


def test_sampling_options_reach_the_generator(cli, generator):
    options = {"max_tokens": 9, "temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 4}
    options |= {"repetition_penalty": 1.3, "stop": "never"}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert (
        cli("cat", "--raw", "--json", "--threads=1", *words)["tokens"]
        == generator.generate("cat", **options).tokens
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_may_be_piped(encoding, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("the café\r\nsat\r\n".encode(encoding))))
    assert cli("-n", "4", "--json") == cli("the café\nsat", "-n", "4", "--json")


def test_control_characters_are_shown_and_not_obeyed(cli, dictate):
    assert cli("a", *dictate("a\x1b[2J\x9b\r\x07\n\té\xa0😀")) == "a\\x1b[2J\\x9b\\r\\x07\n\té\xa0😀\n"


def test_a_reply_that_fills_the_context_says_so(cli, dictate):
    out = cli("abc", "--raw", "--context-length", "8", *dictate("123456789"))
    assert out == "12345\n(the reply ends here, since the context of 8 tokens is full)\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x" * 300], "256"),
        (["a", "--raw", "--system", "b"], "--system"),
        (["a", "--top-p", "7"], "top_p"),
        ([], "no prompt"),
    ],
)
def test_a_mistake_is_one_line(words, message, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    (line,) = cli(*words, status=1).splitlines()
    assert line.startswith("tolva: error:") and message in line


class Terminal:
    def __init__(self, *words):
        self._side, other = pty.openpty()
        command = [sys.executable, "-m", "tolva", "generate", *words]
        environment = os.environ | {"TERM": "dumb", "PYTHONPATH": os.path.dirname(tolva.__path__[0])}
        self.process = subprocess.Popen(
            command,
            stdin=other,
            stdout=other,
            stderr=other,
            env=environment,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
        )
        os.close(other)

    def type(self, keys, until="\n> "):
        os.write(self._side, keys.encode())
        seen = b""
        while not seen.endswith(until.encode()):
            assert select.select([self._side], [], [], 60)[0], seen
            seen += os.read(self._side, 4096)
        return seen.decode()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._side)


def test_a_terminal_gets_a_chat_that_outlives_its_context(folder, dictate, tmp_path):
    with Terminal(folder, "--context-length", "80", *dictate("yes\x1b")) as terminal:
        assert "Ctrl-D" in terminal.type("")
        assert terminal.type("one\n").endswith("yes\\x1b\r\n> ")
        assert "context length of 80" in terminal.type("x" * 100 + "\n")
        assert "forgotten" not in terminal.type("two\n")
        assert "the oldest 2 messages are forgotten" in terminal.type("three\n")
        terminal.type("\x04", until="\n")
        assert terminal.process.wait(60) == 0
    answer = {"role": "assistant", "content": "yes\x1b"}
    assert (tmp_path / "prompts.txt").read_text().splitlines()[2:] == [
        ascii([user("one"), answer, user("two")]),
        ascii([user("two"), answer, user("three")]),
    ]


def test_an_interruption_ends_only_the_reply(folder, dictate, tmp_path):
    with Terminal(folder, *dictate("well…")) as terminal:
        terminal.type("")
        terminal.type("one\n", until="well")
        terminal.process.send_signal(signal.SIGINT)
        assert "Traceback" not in terminal.type("")
        terminal.type("two\n", until="well")
    partial = {"role": "assistant", "content": "well"}
    assert (tmp_path / "prompts.txt").read_text().splitlines()[1] == ascii(
        [user("one"), partial, user("two")]
    )


def test_a_closed_standard_input_is_no_prompt(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in cli(status=1)
