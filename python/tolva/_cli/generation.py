"""`tolva generate`: one reply, or a chat. Unlike the other commands, it prints while it works."""

import contextlib
import dataclasses
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import tolva
from tolva._base.errors import ConfigError, InputError, LimitError
from tolva._base.progress import Progress
from tolva._base.text import decoded, printable
from tolva._cli.commands import Outcome, context_from, given, write

_SAMPLING = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "seed",
    "beams",
    "stop",
)
_REPLY_ROOM = 512  # The tokens that a chat keeps free for a reply, or a quarter of a short context.

# What a terminal would act on. `printable` would also escape the joiners and spaces that many scripts need.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _show(pieces: Iterable[str], shown: list[str]) -> None:
    for piece in pieces:
        shown.append(piece)
        write(_CONTROLS.sub(lambda control: printable(control[0]), piece))


def _note(text: str) -> None:
    print(f"({printable(text)})", file=sys.stderr, flush=True)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


class _Conversation:
    """The turns so far. Without a chat template there are none, and each text is continued by itself."""

    def __init__(self, generator: "tolva.Generator", options: Namespace) -> None:
        self._generator = generator
        self._sampling = given(options, *_SAMPLING)
        self.is_chat = generator.has_chat_template and not options.raw
        if options.system is not None and not self.is_chat:
            raise ConfigError("--system needs a model with a chat template, and cannot go with --raw")
        self._system = [] if options.system is None else [_message("system", options.system)]
        self._turns: list[dict[str, str]] = []

    def _prompt(self, text: str, skipped: int = 0) -> Any:
        return [*self._system, *self._turns[skipped:], _message("user", text)] if self.is_chat else text

    def _make_room(self, text: str) -> None:
        """Drops the oldest turns. A text that is too long by itself costs none of them."""
        limit = self._generator.context_length
        if not limit or not self._turns:
            return
        room = self._sampling.get("max_tokens", min(_REPLY_ROOM, limit // 4))
        for skipped in range(0, len(self._turns) + 1, 2):
            length = len(self._generator.encode(self._prompt(text, skipped)))
            if length + room <= limit:
                break
        if skipped and length + self._sampling.get("max_tokens", 1) <= limit:
            del self._turns[:skipped]
            _note(f"the context of {limit} tokens is full, so the oldest {skipped} messages are forgotten")

    def reply(self, text: str) -> "tolva.Reply":
        return self._generator.generate(self._prompt(text), **self._sampling)

    def answer(self, text: str) -> "tolva.Reply | None":
        """Prints the reply as it comes. If that is interrupted, what was printed counts as the reply."""
        self._make_room(text)
        shown: list[str] = []
        with self._generator.stream(self._prompt(text), **self._sampling) as stream:
            try:
                _show(stream, shown)
            finally:
                if self.is_chat and shown:
                    self._turns += [_message("user", text), _message("assistant", "".join(shown))]
        return stream.reply

    def end_line(self, reply: "tolva.Reply | None") -> None:
        print(flush=True)
        if reply and reply.finish_reason == "length" and "max_tokens" not in self._sampling:
            limit = self._generator.context_length
            cause = f"the context of {limit} tokens is full" if limit else "--max-tokens does not allow more"
            _note(f"the reply ends here, since {cause}")


def _chat(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives input() a history and editing keys)
    how = "" if conversation.is_chat else "the model continues each line by itself; "
    _note(f"{how}Ctrl-C ends a reply, and Ctrl-D leaves")
    while True:
        try:
            if (text := input("> ")).strip():
                conversation.end_line(conversation.answer(text))
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except (InputError, LimitError) as error:
            _note(str(error))


def _prompt(options: Namespace) -> str | None:
    """None asks for a chat."""
    if options.prompt not in (None, "-"):
        return str(options.prompt)
    if sys.stdin is None:
        raise InputError("there is no prompt, and standard input is closed")
    if options.prompt is None and sys.stdin.isatty():
        if options.json:
            raise ConfigError("--json is for one reply, so it needs a prompt")
        return None
    text = decoded(sys.stdin.buffer.read()).replace("\r\n", "\n").removesuffix("\n")
    if not text:
        raise InputError("there is no prompt, neither as an argument nor on standard input")
    return text


def _load(options: Namespace) -> "tolva.Generator":
    settings = given(options, "precision", "config", "weights", "file", "cache", "context_length")
    if not os.path.exists(options.model):  # A download shows its own progress.
        revision = options.revision
        return tolva.Generator.from_pretrained(
            options.model, context_from(options), revision=revision, **settings
        )
    with Progress("loading the model"):
        return tolva.Generator(options.model, context_from(options), **settings)


def generate(options: Namespace) -> Outcome:
    """Stream a language model's reply to a prompt, or chat with it."""
    prompt = _prompt(options)
    with _load(options) as generator:
        conversation = _Conversation(generator, options)
        if prompt is None:
            _chat(conversation)
        elif options.json:
            return Outcome(dataclasses.asdict(conversation.reply(prompt)), None)
        else:
            conversation.end_line(conversation.answer(prompt))
    return Outcome(None, None)
