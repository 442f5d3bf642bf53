"""The generator that users hold."""

import collections.abc
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from tolva import _core
from tolva._base.errors import InputError, LimitError, ModelError, Stopped
from tolva._generate.extra import needs_extra
from tolva._generate.options import Call, Options, check_model_options
from tolva._generate.prompts import Prompt, Prompter, is_continued, token_ids
from tolva._generate.reply import Draft, Reply, Stream
from tolva._runtime.context import Context, whole_number
from tolva._runtime.model import Model

if TYPE_CHECKING:
    from tolva._generate.checkpoint import Checkpoint
    from tolva._runtime.profile import Profile

Inputs = Mapping[str, Any]

_MOST_TOKENS = 2**31 - 1
_PROFILED_TOKENS = 32
_UNBOUNDED_TOKENS = 1024  # The default max_tokens where no context would end a reply that repeats itself.


class Generator:
    """Generates text with the model in a folder: ONNX files, or safetensors of the Llama family.

    `model_options` are those of `Model`, such as `weights` and `precision`. `cache` keeps keys and values as
    "float32", "float16", "bfloat16" or "int8", and by default follows the model's weights. `context_length`
    replaces the folder's limit on the tokens of a prompt and its reply together. `file` names the ONNX
    decoder to use, where a folder has several. `compiled_cache=False` neither reads nor writes the cache of
    compiled models.

    It never uses the network. Threads may share a generator, and take turns.
    """

    @needs_extra()
    def __init__(
        self,
        folder: str | os.PathLike[str],
        context: Context | None = None,
        *,
        file: str | None = None,
        cache: str | None = None,
        context_length: int | None = None,
        **model_options: Any,
    ) -> None:
        check_model_options(model_options)
        if context_length is not None:
            context_length = whole_number(context_length, "context_length", 2, _MOST_TOKENS)
        path = _path(folder)
        self._name = os.fspath(folder)
        with ThreadPoolExecutor(1) as pool:
            # A tokenizer takes longer to load than a compiled model, so it starts before all else.
            prompter = pool.submit(Prompter, path)
            from tolva._generate.checkpoint import open_checkpoint

            checkpoint = open_checkpoint(
                path, context, file=file, context_length=context_length, **model_options
            )
        self._prompter = prompter.result()
        self._context_length = checkpoint.context_length
        engine = checkpoint.engine(cache)
        named = dict.fromkeys([*checkpoint.end_tokens, *self._prompter.end_tokens])
        self._end_tokens = tuple(token for token in named if token < engine.vocabulary)
        self._parts: tuple[Checkpoint, _core.Generator] | None = checkpoint, engine
        self._turn = threading.RLock()  # A hook that generates gets the engine's error, and does not hang.
        options = {"file": file, "cache": cache, "context_length": context_length, **model_options}
        self._arguments: dict[str, Any] = {"folder": path.absolute(), "context": context, **options}
        _living.add(self)

    @classmethod
    @needs_extra()
    def from_pretrained(
        cls, name: str, context: Context | None = None, *, revision: str | None = None, **options: Any
    ) -> Self:
        """Loads a model from the Hugging Face hub, and downloads it if it is not in the hub's cache."""
        from tolva._generate.hub import download

        check_model_options(options)
        is_local = _path(name).exists()
        generator = cls(
            name if is_local else download(name, revision, file=options.get("file")), context, **options
        )
        generator._name = os.fspath(name)
        return generator

    def _open(self) -> tuple["Checkpoint", _core.Generator]:
        if (parts := self._parts) is None:
            raise ModelError("the generator is closed")
        return parts

    @property
    def model(self) -> Model:
        """The decoder."""
        return self._open()[0].decoder

    @property
    def encoder(self) -> Model | None:
        """The encoder of an encoder-decoder."""
        return self._open()[0].encoder

    @property
    def context_length(self) -> int | None:
        """The most tokens of a prompt and its reply together, or None if the model states no limit."""
        return self._context_length

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens with which the model ends a reply."""
        return self._end_tokens

    @property
    def has_chat_template(self) -> bool:
        return self._prompter.has_chat_template

    def encode(self, prompt: Prompt, *, template_variables: Mapping[str, Any] | None = None) -> list[int]:
        """The tokens that a prompt stands for."""
        return self._prompter.encode(prompt, Call({"template_variables": template_variables}).variables)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of these tokens, without special ones."""
        return self._prompter.decode(token_ids(tokens))

    def generate(
        self, prompt: Prompt | None = None, *, inputs: Inputs | None = None, **options: Unpack[Options]
    ) -> Reply:
        """Replies to a string, a list of chat messages, or token ids.

        An encoder-decoder's encoder reads the prompt. If it reads something else, such as sound, that goes
        into `inputs`, and a prompt is then what the decoder starts with.

        By default it takes the likeliest token each time, until the model ends its reply or the context is
        full. docs/generation.md explains the options.
        """
        return self.generate_batch([prompt], inputs=[inputs], **options)[0]

    def generate_batch(
        self,
        prompts: Iterable[Prompt | None] | None = None,
        *,
        inputs: Iterable[Inputs | None] | None = None,
        **options: Unpack[Options],
    ) -> list[Reply]:
        """A reply for each prompt, or for each of the encoder's feeds. They share the model's runs.

        With a seed, each reply is drawn as `generate` would draw it, but a prompt that is repeated gets the
        next seed.
        """
        call = Call(options)
        repeats: Counter[object] = Counter()
        drafts = [self._start(prompt, feed, call, repeats) for prompt, feed in _paired(prompts, inputs)]
        self._advance(drafts, call)
        return [draft.reply(draft.new_text()) for draft in drafts]

    def stream(
        self, prompt: Prompt | None = None, *, inputs: Inputs | None = None, **options: Unpack[Options]
    ) -> Stream:
        """Gives the text of `generate` piece by piece. No piece ends within a character."""
        call = Call(options)
        self._prompter.require_tokenizer("a stream")
        return Stream(self._pieces(self._start(prompt, inputs, call, Counter()), call))

    def profile(
        self,
        prompt: Prompt | None = None,
        *,
        phase: Literal["tokens", "prompt"] = "tokens",
        inputs: Inputs | None = None,
        **options: Unpack[Options],
    ) -> "Profile":
        """Generates a reply, and times each step of the runs that make its tokens, or read its prompt."""
        from tolva._runtime.profile import Profile

        if phase not in ("tokens", "prompt"):
            raise InputError(f"phase is 'tokens' or 'prompt', not {phase!r}")
        call, profiler = Call(options), _core.Profiler()
        call.end_tokens = () if call.end_tokens is None else call.end_tokens
        draft = self._start(prompt, inputs, call, Counter())
        if phase == "prompt":
            self.forget()
        count = 1 if phase == "prompt" else call.request.get("max_tokens", _PROFILED_TOKENS)
        self._advance([draft], call, count, profiler)
        profiles = [
            Profile(steps, readings, device_readings)
            for is_prompt, steps, readings, device_readings in profiler.readings()
            if is_prompt == (phase == "prompt")
        ]
        if not profiles:
            raise InputError("the reply ended with its first token, so only phase='prompt' has runs to time")
        return max(profiles, key=lambda profile: profile.runs * profile.seconds)

    def forget(self) -> None:
        """Frees the caches that are kept from earlier calls, so that the next prompt is read in full."""
        with self._turn:
            self._open()[1].forget()

    def close(self) -> None:
        """Releases the models and the caches, after the call that is under way."""
        with self._turn:
            if self._parts:
                checkpoint, _ = self._parts
                self.forget()
                self._parts = None
                for model in filter(None, (checkpoint.decoder, checkpoint.first, checkpoint.encoder)):
                    model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the folder's path and the options, and loads the model from there."""
        self._open()
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Generator.__init__(self, **arguments)

    def _after_fork(self) -> None:
        """A thread that had its turn does not exist in the child, and has left the caches half written."""
        if self._turn.acquire(blocking=False):
            self._turn.release()
            return
        self._turn = threading.RLock()
        if self._parts:
            checkpoint, _ = self._parts
            self._parts = checkpoint, checkpoint.engine(self._arguments["cache"])

    def __repr__(self) -> str:
        facts = ["closed"]
        if self._parts:
            facts = ["encoder-decoder" if self.encoder else "decoder", f"{self._parts[1].vocabulary} logits"]
            facts += [f"a context of {self._context_length} tokens"] if self._context_length else []
            facts += ["a chat template"] if self.has_chat_template else []
        return f"<tolva.Generator {self._name!r}: {', '.join(facts)}>"

    def _check_room(self, prompt_tokens: int, max_tokens: object) -> None:
        """A reply that the context cut short would pass for one that had all its `max_tokens`."""
        limit = self._context_length
        wanted = 1 if max_tokens is None else whole_number(max_tokens, "max_tokens", 1, _MOST_TOKENS)
        if limit and prompt_tokens >= limit:
            raise LimitError(
                f"the prompt has {prompt_tokens} tokens, which leaves no room for a reply in the model's "
                f"context length of {limit}"
            )
        if limit and prompt_tokens + wanted > limit:
            raise LimitError(
                f"the prompt's {prompt_tokens} tokens and max_tokens={wanted} exceed the model's context "
                f"length of {limit}; ask for at most {limit - prompt_tokens}, or leave max_tokens out"
            )

    def _start(
        self, prompt: Prompt | None, inputs: Inputs | None, call: Call, repeats: Counter[object]
    ) -> Draft:
        checkpoint, engine = self._open()
        end_tokens = [*self._end_tokens] if call.end_tokens is None else [*call.end_tokens]
        for stop in call.stops:  # The text leaves special tokens out, so it would never show one.
            if (token := self._prompter.require_tokenizer("stop=").special_token(stop)) is not None:
                end_tokens.append(token)
        if prompt is None and inputs is None:
            raise InputError("give a prompt" + (", or the encoder's inputs=" if checkpoint.encoder else ""))
        tokens = None
        if prompt is not None:
            opens_decoder = checkpoint.encoder is not None and inputs is not None
            tokens = self._prompter.encode(prompt, call.variables, add_special_tokens=not opens_decoder)
        with call.clock():
            timeout = None if call.timeout < 0 else call.timeout
            opening = checkpoint.opening(
                tokens, inputs, before=call.before, after=call.after, timeout=timeout
            )
        self._check_room(len(opening.tokens), call.request.get("max_tokens"))
        request = {
            "inputs": opening.inputs,
            "suppress": opening.suppress,
            "suppress_first": opening.suppress_first,
            "end_tokens": end_tokens,
            "repetition_penalty": checkpoint.generation.number("repetition_penalty", None),
            "max_tokens": None if self._context_length else _UNBOUNDED_TOKENS,
            **call.request,
        }
        key = tuple(tokens or ()), id(inputs)
        if repeats[key] and "seed" in request:
            request["seed"] = (int(request["seed"]) + repeats[key]) % 2**64
        repeats[key] += 1
        preceding = opening.tokens if is_continued(prompt, call.variables) else ()
        read = tokens if tokens and checkpoint.encoder and inputs is None else opening.tokens
        start = partial(engine.start, opening.tokens)
        return Draft(start, len(read), request, self._prompter.tokenizer, preceding, call.stops)

    def _advance(
        self, drafts: Sequence[Draft], call: Call, tokens: int = 0, profiler: _core.Profiler | None = None
    ) -> None:
        with call.clock():
            has_turn = self._turn.acquire(timeout=min(call.timeout, threading.TIMEOUT_MAX))
        if not has_turn:
            raise Stopped("the timeout passed while another thread was using the generator")
        try:
            with call.clock():
                replies = [draft.native for draft in drafts]
                self._open()[1].advance(replies, tokens, call.before, call.after, call.timeout, profiler)
        finally:
            self._turn.release()

    def _pieces(self, draft: Draft, call: Call) -> collections.abc.Generator[str, None, Reply]:
        pieces = []
        while True:
            self._advance([draft], call, 1)
            if piece := draft.new_text():
                pieces.append(piece)
                yield piece
            if draft.native.finish_reason:
                return draft.reply("".join(pieces))


_living: weakref.WeakSet[Generator] = weakref.WeakSet()


def _after_fork() -> None:
    for generator in _living:
        generator._after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def _path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ModelError(f"a generator takes a model's folder or name, not {type(folder).__name__}")
    return Path(os.path.expanduser(folder))


def _paired(
    prompts: Iterable[Prompt | None] | None, inputs: Iterable[Inputs | None] | None
) -> list[tuple[Prompt | None, Inputs | None]]:
    for name, given in ("prompts", prompts), ("inputs", inputs):
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable | None):
            raise InputError(f"a batch takes a list of {name}, not {type(given).__name__}")
    if prompts is None:
        if inputs is None:
            raise InputError("give a list of prompts")
        return [(None, feed) for feed in inputs]
    if inputs is None:
        return [(prompt, None) for prompt in prompts]
    prompts, inputs = list(prompts), list(inputs)
    if len(prompts) != len(inputs):
        raise InputError(f"there are {len(prompts)} prompts, but {len(inputs)} inputs")
    return list(zip(prompts, inputs, strict=True))
