"""A folder's tokenizer. This is the only module that knows both interfaces of the package `tokenizers`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tolva._base.errors import InputError, ModelError
from tolva._base.text import printable
from tolva._generate.settings import Settings

REPLACEMENT = "\ufffd"  # What decoding gives for bytes that are no character, or not yet one.


def _load(path: Path) -> tuple[Any, str]:
    """The tokenizer, without the padding and truncation that were saved with it, and its model's kind."""
    import tokenizers

    data = path.read_bytes()
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        kind = type(tokenizer.model).__name__
        if hasattr(tokenizer, "compile"):
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile(), kind
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer, kind
    except Exception as error:  # Before 1.0 the library raises Exception itself.
        raise ModelError(f"{path} is not a tokenizer: {printable(str(error))}") from error


def _special_tokens(settings: Settings) -> dict[str, str]:
    """The text of `bos_token` and its like. Each is saved as a string, or as an object with a content."""
    saved = {name: value for name, value in settings.values.items() if name.endswith("_token")}
    texts = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in saved.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class Tokenizer:
    """tokenizer.json, with the `settings` that lie beside it. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        self._library, kind = _load(folder / "tokenizer.json")
        self.settings = Settings.read(folder / "tokenizer_config.json")
        older = Settings.read(folder / "special_tokens_map.json")
        self.special_tokens = _special_tokens(older) | _special_tokens(self.settings)
        # As in transformers, a BPE tokenizer's spaces are the model's own, whatever the settings say.
        self.tidies_spaces = self.settings.flag("clean_up_tokenization_spaces") and kind != "BPE"
        end = self.special_tokens.get("eos_token")
        self.end_token: int | None = self._library.token_to_id(end) if end else None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
            return list(self._library.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:
            raise InputError(f"the prompt cannot be tokenized: {printable(str(error))}") from error

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens have no text, and neither have those beyond the vocabulary."""
        return str(self._library.decode(tokens, skip_special_tokens=True))

    def special_token(self, text: str) -> int | None:
        """The special token that is spelled so, if there is one."""
        token: int | None = self._library.token_to_id(text)
        return token if token is not None and self.is_silent(token) else None

    def is_silent(self, token: int) -> bool:
        """Whether `decode` skips the token. A space that it strips from the start is not skipped."""
        return not self.decode([token]) and self.decode([*self._word, token]) == self.decode(self._word)

    def context_after(self, token: int) -> list[int]:
        """What to decode in front of the tokens that follow this one, so that they are spaced correctly."""
        return self._word if self.decode([token]).endswith(REPLACEMENT) else [token]

    @cached_property
    def _word(self) -> list[int]:
        """Any token that is plain text."""
        candidates = ([token] for token in range(self._library.get_vocab_size()))
        return next((tokens for tokens in candidates if self.decode(tokens).isalnum()), [])
