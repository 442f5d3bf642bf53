"""Turning a reply's tokens into text while they come, in a bounded time for each.

Text passes three stages. Each holds back the little that later tokens may still change, so what comes out
is final, and is the same however the tokens were handed in.
"""

from collections.abc import Iterable, Sequence

from tolva._generate.tokenizer import REPLACEMENT, Tokenizer

_CHARACTER_BYTES = 4

# What `clean_up_tokenization_spaces` strips of its spaces, in this order.
_UNTIDY = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED = "".join({letter for phrase in _UNTIDY for letter in phrase[:-1]})


class _Characters:
    """Decodes tokens, and holds back a character until all its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        last = next((token for token in reversed(preceding) if not tokenizer.is_silent(token)), None)
        self._restart([] if last is None else tokenizer.context_after(last))

    def _restart(self, context: list[int]) -> None:
        self._context = context
        self._pending: list[int] = []
        self._given = len(self._text())  # The characters of _text() that have left this stage.

    def _text(self) -> str:
        return self._tokenizer.decode(self._context + self._pending)

    def add(self, token: int) -> str:
        if self._tokenizer.is_silent(token):
            return ""
        self._pending.append(token)
        text, start = self._text(), self._given
        if not text.endswith(REPLACEMENT):
            self._restart(self._tokenizer.context_after(token))
            return text[start:]
        if len(self._pending) > 2 * _CHARACTER_BYTES:  # These bytes are no text, but for the last few.
            del self._pending[: 1 - _CHARACTER_BYTES]
            self._given = len(self._text()) - 1
            return text[start:-1]
        self._given = max(start, len(text.rstrip(REPLACEMENT)))
        return text[start : self._given]

    def rest(self) -> str:
        return self._text()[self._given :]


class _Spaces:
    """Removes the spaces before punctuation, and holds back a space until it is clear what follows."""

    def __init__(self) -> None:
        self._held = ""

    def add(self, piece: str, is_last: bool) -> str:
        text = self._held + piece
        doubtful = -1 if is_last else text.find(" ", len(text.rstrip(_UNFINISHED)))
        text, self._held = (text, "") if doubtful < 0 else (text[:doubtful], text[doubtful:])
        for phrase in _UNTIDY:
            text = text.replace(phrase, phrase.strip())
        return text


class _Stops:
    """Ends the text before a stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def _may_begin(self, text: str, stop: str) -> int:
        """The first place from which the text is a beginning of the stop string. That may be its end."""
        place = max(0, len(text) - len(stop))
        while (place := text.find(stop[0], place)) >= 0 and not stop.startswith(text[place:]):
            place += 1
        return len(text) if place < 0 else place

    def add(self, piece: str, is_last: bool) -> str:
        if self.found or not self._stops:
            return "" if self.found else piece
        text = self._held + piece
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(places)]
        safe = len(text) if is_last else min(self._may_begin(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


class Transcript:
    """The text of tokens that follow the `preceding` ones, up to the first of the stop strings."""

    def __init__(
        self, tokenizer: Tokenizer, preceding: Sequence[int] = (), stops: Sequence[str] = ()
    ) -> None:
        self._characters = _Characters(tokenizer, preceding)
        self._spaces = _Spaces() if tokenizer.tidies_spaces else None
        self._stops = _Stops(stops)
        self._pieces: list[str] = []

    @property
    def has_stopped(self) -> bool:
        return self._stops.found

    def _pass_on(self, piece: str, is_last: bool) -> None:
        if self._spaces:
            piece = self._spaces.add(piece, is_last)
        self._pieces.append(self._stops.add(piece, is_last))

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._pass_on(self._characters.add(token), is_last=False)

    def finish(self) -> None:
        """Gives up what was held back. No token may follow."""
        self._pass_on(self._characters.rest(), is_last=True)

    def take(self) -> str:
        """The text that has become final since the last call."""
        text = "".join(self._pieces)
        self._pieces.clear()
        return text


def ends_in_stop(
    tokenizer: Tokenizer, preceding: Sequence[int], tokens: Sequence[int], stops: Sequence[str]
) -> bool:
    """Whether the last token completes a stop string. This is for beams, which have no one history."""
    reach = 2 * max(len(stop.encode()) for stop in stops) + _CHARACTER_BYTES
    transcript = Transcript(tokenizer, tokens[:-reach] if len(tokens) > reach else preceding, stops)
    transcript.extend(tokens[-reach:])
    return transcript.has_stopped
