"""What a generator gives back: a whole reply, or a stream of its text."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from tolva import _core
from tolva._generate.tokenizer import Tokenizer
from tolva._generate.transcript import Transcript, ends_in_stop


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model wrote after a prompt. It prints as its text.

    `tokens` are all that it chose, with the end token or those of a stop string, which `text` leaves out.
    `finish_reason` is "stop" after either of these, and "length" at `max_tokens` or the end of the context.
    Of the `prompt_tokens`, the first `reused_tokens` were known from an earlier call and not read again.

    Where they were asked for, `logprobs` has each token's log-probability, and `top_logprobs` has for each
    the likeliest tokens with theirs.
    """

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    reused_tokens: int = field(compare=False)
    logprobs: list[float] | None = field(repr=False)
    top_logprobs: list[dict[int, float]] | None = field(repr=False)

    def __str__(self) -> str:
        return self.text


class _Text:
    """Follows a reply's tokens. The engine holds on to this, so it must not hold the engine's reply."""

    def __init__(self, transcript: Transcript, end_tokens: Collection[int]) -> None:
        self.transcript = transcript
        self.count = 0
        self._end_tokens = end_tokens

    def extend(self, tokens: Sequence[int]) -> None:
        self.count += len(tokens)
        self.transcript.extend(token for token in tokens if token not in self._end_tokens)

    def has_stopped(self, tokens: NDArray[np.int32]) -> bool:
        self.extend(tokens[self.count :].tolist())
        return self.transcript.has_stopped


class Draft:
    """A reply that the engine is writing. Its text continues that of the tokens in `preceding`."""

    def __init__(
        self,
        start: Callable[..., _core.Reply],
        prompt_tokens: int,
        request: dict[str, Any],
        tokenizer: Tokenizer | None,
        preceding: Sequence[int],
        stops: Sequence[str],
    ) -> None:
        self._prompt_tokens = prompt_tokens
        transcript = Transcript(tokenizer, preceding, stops) if tokenizer else None
        self._text = _Text(transcript, request["end_tokens"]) if transcript else None
        should_stop: Callable[[NDArray[np.int32]], bool] | None = None
        if tokenizer and stops and request.get("beams", 1) != 1:
            should_stop = lambda tokens: ends_in_stop(tokenizer, preceding, tokens.tolist(), stops)  # noqa: E731
        elif self._text and stops:
            should_stop = self._text.has_stopped
        self.native = start(should_stop=should_stop, **request)

    def new_text(self) -> str:
        """The text that has become final since the last call."""
        if self._text is None:
            return ""
        self._text.extend(self.native.tokens(self._text.count))
        if self.native.finish_reason:
            self._text.transcript.finish()
        return self._text.transcript.take()

    def reply(self, text: str) -> Reply:
        assert self.native.finish_reason
        has_stopped = self._text and self._text.transcript.has_stopped
        scores = self.native.logprobs()
        return Reply(
            text,
            self.native.tokens(),
            "stop" if has_stopped else self.native.finish_reason,
            self._prompt_tokens,
            self.native.reused,
            None if scores is None else [own for own, _ in scores],
            None if scores is None else [dict(likeliest) for _, likeliest in scores],
        )


class Stream:
    """An iterator over a reply's text. After its last piece, `reply` is the whole `Reply`.

    The model computes only while a piece is asked for. Closing or dropping a stream frees its cache.
    """

    def __init__(self, pieces: Generator[str, None, Reply]) -> None:
        self._pieces = pieces
        self.reply: Reply | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise StopIteration from None

    def close(self) -> None:
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
