"""Running a chat template, with the settings and functions that transformers gives it.

Jinja's sandbox keeps a template from reaching Python's objects, but lets it loop for ever. A template repeats
only through loops and calls, so these look at the clock. What it multiplies or stores must stay small.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, ext, nodes, pass_context
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tolva._base.errors import Error, InputError, LimitError, ModelError
from tolva._base.text import printable

_MOST_SECONDS = 3  # Of the thread's own time, so a busy machine changes nothing.
_MOST_ITEMS = 1 << 26
_DEADLINE = "the deadline"  # No template can spell this name.


def _check_size(items: int) -> None:
    if items > _MOST_ITEMS:
        raise LimitError(f"the model's chat template makes a value of more than {_MOST_ITEMS:,} items")


def _check_time(context: Context) -> None:
    if time.thread_time() > context[_DEADLINE]:
        raise LimitError(f"the model's chat template has not finished after {_MOST_SECONDS} seconds")


def _size(value: object) -> int:
    """A large integer takes about as long to compute as a text with the square of its length."""
    if isinstance(value, int):
        return value.bit_length() ** 2
    return len(value) if isinstance(value, Sized) else 0


@pass_context
def _timed(context: Context, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _check_time(context)
        yield item


def _small(value: object) -> object:
    _check_size(_size(value))
    return value


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {printable(str(reason))}")


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
        self.filters["tojson"] = _to_json
        self.filters["_timed"], self.filters["_small"] = _timed, _small
        self.globals["raise_exception"] = _refuse
        self.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time(context)
        return _small(super().call(context, function, *map(_small, arguments), **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_size(_size(left) * right**2)
        for items, times in (left, right), (right, left):
            if isinstance(items, Sized) and isinstance(times, int):
                _check_size(len(items) * times)
        return _small(super().call_binop(context, operator, left, right))

    def limited(self, source: str) -> Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno)
        for store in list(tree.find_all(nodes.Assign)):
            store.node = nodes.Filter(store.node, "_small", [], [], None, None, lineno=store.lineno)
        tree.set_environment(self)
        return self.from_string(tree)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    try:
        return _Sandbox().limited(source)
    except Exception as error:
        raise ModelError(f"the model's chat template is invalid: {printable(str(error))}") from error


def render(source: str, variables: Mapping[str, Any]) -> str:
    template, pieces, length = _compiled(source), [], 0
    try:
        for piece in template.generate({**variables, _DEADLINE: time.thread_time() + _MOST_SECONDS}):
            pieces.append(piece)
            length += len(piece)
            _check_size(length)
    except Error:
        raise
    except Exception as error:
        reason = printable(f"{type(error).__name__}: {error}")
        raise ModelError(f"the model's chat template failed on these messages: {reason}") from error
    return "".join(pieces)
