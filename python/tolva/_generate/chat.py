"""Chat messages as the text that a model was trained on.

A template comes with the model and is not trusted. It runs in `sandbox`, and sees only copies of plain data.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tolva._base.errors import InputError, ModelError
from tolva._base.text import listing
from tolva._generate.extra import needs_extra
from tolva._generate.settings import Settings
from tolva._generate.tokenizer import Tokenizer

Message = Mapping[str, Any]

# Finds the end of a message in the text, whatever a template puts after it.
_CUT = "(the-reply-goes-on-here)"


def _plain(data: object) -> Any:
    """A copy that has no objects whose methods a template could call."""

    def as_dict(value: object) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"one has the type {type(value).__name__}")
        return dict(value)

    try:
        return json.loads(json.dumps(data, default=as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a chat template takes only the values that JSON can hold: {error}") from error


def _checked(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Templates ask whether a message has a key, so those that are None are left out."""
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message:
            raise InputError(f"message {index} is not a dict such as {{'role': 'user', 'content': 'Hello'}}")
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def has_begun(messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
    """Whether the reply continues the last message, and is no new one."""
    is_open = messages[-1]["role"] == "assistant" and isinstance(messages[-1].get("content"), str)
    return is_open and not variables.get("add_generation_prompt")


def _read_templates(folder: Path, settings: Settings) -> dict[str, str]:
    """By name. Files of their own take precedence over the tokenizer's settings."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    holder = settings if "chat_template" in settings else Settings.read(folder / "chat_template.json")
    saved = holder.values.get("chat_template")
    try:
        if files:
            return {name: path.read_text("utf-8-sig") for name, path in files.items()}
        if isinstance(saved, str):
            return {"default": saved}
        entries = saved or ()
        return entries if isinstance(entries, dict) else {item["name"]: item["template"] for item in entries}
    except (UnicodeError, KeyError, TypeError) as error:
        raise ModelError(f"the chat template in {folder} cannot be read: {error!r}") from error


class ChatTemplate:
    """The templates of a folder. It is false if there are none."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._sources = _read_templates(folder, tokenizer.settings)
        self._special_tokens = tokenizer.special_tokens

    def __bool__(self) -> bool:
        return bool(self._sources)

    def _source(self, has_tools: bool) -> str:
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if not self._sources:
            raise InputError("the model has no chat template, so give the prompt as a string")
        if name not in self._sources:
            raise ModelError(
                f"none of the model's chat templates is the default: {listing([*self._sources])}"
            )
        return str(self._sources[name])

    @needs_extra()
    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The text that the assistant's next message follows, or its last if the messages end with one."""
        from tolva._generate import sandbox

        chat = _checked(messages)
        is_begun = has_begun(chat, variables)
        if is_begun:
            chat[-1]["content"] += _CUT
        defaults = {"add_generation_prompt": not is_begun, "tools": None, "documents": None}
        values = _plain({**self._special_tokens, **defaults, **variables, "messages": chat})
        text = sandbox.render(self._source(has_tools=values["tools"] is not None), values)
        if is_begun and _CUT not in text:
            raise InputError(
                "the chat template leaves out the assistant's last message, so nothing continues it"
            )
        return text.rpartition(_CUT)[0] if is_begun else text
