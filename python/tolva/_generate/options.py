"""The options of a generator and of each call. The engine checks the numbers that it takes."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from tolva._base.errors import ConfigError, InputError
from tolva._base.text import suggestion
from tolva._runtime.feed import Hook, check_hooks, seconds
from tolva._runtime.model import Model


class Options(TypedDict, total=False):
    """docs/generation.md explains them. None stands for the default."""

    max_tokens: int | None
    stop: str | Iterable[str] | None
    end_tokens: Sequence[int] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    beams: int | None
    length_penalty: float | None
    logprobs: bool | int | None
    on_logits: Callable[[NDArray[np.int32], NDArray[np.float32]], object] | None
    template_variables: Mapping[str, Any] | None
    before: Hook | None
    after: Hook | None
    timeout: float | None


# What transformers and chat services call the same things.
_ELSEWHERE = {
    "max_new_tokens": "use max_tokens",
    "max_length": "use max_tokens, which counts only the new ones",
    "do_sample": "a temperature above 0 samples",
    "num_beams": "use beams",
    "stop_strings": "use stop",
    "eos_token_id": "use end_tokens",
    "logits_processor": "use on_logits",
    "chat_template_kwargs": "use template_variables",
    "enable_thinking": "put it into template_variables",
    "tools": "put them into template_variables",
}


def check_model_options(names: Iterable[str]) -> None:
    known = [*(Model.__init__.__kwdefaults__ or ()), "file", "compiled_cache", "cache", "context_length"]
    for name in names:
        if name not in known:
            hint = "; give it to generate()" if name in Options.__annotations__ else suggestion(name, known)
            raise ConfigError(f"a generator has no option {name!r}{hint}")


def _stop_strings(stop: object) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else (stop,)
    for string in stops:
        if not isinstance(string, str) or not string:
            raise InputError(f"stop takes strings that are not empty, not {string!r}")
        if any("\ud800" <= letter <= "\udfff" for letter in string):
            raise InputError(f"the stop string {string!r} has a surrogate, which no text contains")
    return stops


class Call:
    """Options, sorted by who needs them. Those of `request` go to the engine as they are."""

    def __init__(self, options: Options) -> None:
        for name in options:
            if name not in Options.__annotations__:
                known = [*Options.__annotations__, "inputs"]
                hint = f"; {_ELSEWHERE[name]}" if name in _ELSEWHERE else suggestion(name, known)
                raise InputError(f"there is no option {name!r}{hint}")
        self.request: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self.stops = _stop_strings(self.request.pop("stop", ()))
        self.end_tokens: Collection[int] | None = self.request.pop("end_tokens", None)
        if not isinstance(self.end_tokens, Collection | None):
            raise InputError(f"end_tokens is a list of token ids, not {type(self.end_tokens).__name__}")
        self.variables = self.request.pop("template_variables", {})
        if not isinstance(self.variables, Mapping):
            raise InputError(f"template_variables is a dict by name, not {type(self.variables).__name__}")
        self.before, self.after = self.request.pop("before", None), self.request.pop("after", None)
        check_hooks(self.before, self.after)
        self.timeout = seconds(self.request.pop("timeout", None))
        if isinstance(logprobs := self.request.get("logprobs"), bool | np.bool_):
            self.request["logprobs"] = 0 if logprobs else None

    @contextmanager
    def clock(self) -> Iterator[None]:
        """Takes the block's time off the timeout. What a stream's reader does in between is not counted."""
        start = time.monotonic()
        yield
        if self.timeout > 0:
            self.timeout = max(0.0, self.timeout - (time.monotonic() - start))
