"""The three kinds of prompt, as tokens."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolva._base.errors import InputError
from tolva._generate.chat import ChatTemplate, Message, has_begun
from tolva._generate.tokenizer import Tokenizer
from tolva._generate.transcript import Transcript

Prompt = str | Sequence[Message] | Sequence[int] | NDArray[np.integer[Any]]

_KINDS = "a prompt is a string, a list of chat messages or a list of token ids"


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def is_continued(prompt: Any, variables: Mapping[str, Any]) -> bool:
    """Whether a reply goes on from the prompt's last word, so that it may start with a space."""
    return not _is_chat(prompt) or has_begun(prompt, variables)


def token_ids(given: Any) -> list[int]:
    """From a list or an array, which may be a batch of one as tokenizers give it."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        hint = ""
        if isinstance(given, Mapping):
            hint = (
                "; put the message into a list"
                if "role" in given
                else "; an encoder's feed goes into inputs="
            )
        raise InputError(f"{_KINDS}, not {type(given).__name__}{hint}")
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    if not isinstance(items, list):
        raise InputError(f"{_KINDS}, not a single number")
    if len(items) == 1 and isinstance(items[0], list):
        (items,) = items
    for item in items:
        if isinstance(item, bool) or not isinstance(item, int | np.integer):
            hint = "; generate_batch takes several prompts" if isinstance(item, str | list) else ""
            raise InputError(f"{_KINDS}, not a list of {type(item).__name__}{hint}")
        if not 0 <= item < 2**31:
            raise InputError(f"{item} is not the id of a token")
    return list(map(int, items))


class Prompter:
    """A folder's tokenizer and chat template. It may have neither, and then takes only token ids."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        self._template = ChatTemplate(folder, self.tokenizer) if self.tokenizer else None
        self.has_chat_template = bool(self._template)
        end = self.tokenizer.end_token if self.tokenizer else None
        self.end_tokens = () if end is None else (end,)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{purpose} needs a tokenizer, but {self._folder} has no tokenizer.json; without that file "
                "a generator takes and gives only token ids"
            )
        return self.tokenizer

    def encode(self, prompt: Any, variables: Mapping[str, Any], add_special_tokens: bool = True) -> list[int]:
        if _is_chat(prompt):
            tokenizer = self.require_tokenizer("a chat")
            assert self._template is not None
            # A template writes the special tokens itself.
            return tokenizer.encode(self._template.render(prompt, variables), add_special_tokens=False)
        if variables:
            raise InputError("template_variables are for a prompt of chat messages")
        if isinstance(prompt, str):
            return self.require_tokenizer("text").encode(prompt, add_special_tokens=add_special_tokens)
        return token_ids(prompt)

    def decode(self, tokens: Iterable[int]) -> str:
        transcript = Transcript(self.require_tokenizer("text"))
        transcript.extend(tokens)
        transcript.finish()
        return transcript.take()
