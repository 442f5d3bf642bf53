"""Carrying outputs to inputs inside the engine.

The C API pairs the names and makes the first values: see csrc/api/pairing.h.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tolva import _core
from tolva._base.errors import InputError
from tolva._base.text import listing, suggestion
from tolva._runtime.feed import Feed, Hook, by_name, check_hooks, output_names, seconds
from tolva._runtime.result import Result

if TYPE_CHECKING:
    from tolva._runtime.model import Model
    from tolva._runtime.profile import Profile


def _pairs(carry: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    if not isinstance(carry, Mapping):
        raise InputError(
            f"carry maps the names of outputs to those of inputs; it is no {type(carry).__name__}"
        )
    for name in (*carry.keys(), *carry.values()):
        if not isinstance(name, str) or "\0" in name:
            raise InputError(f"carry maps the names of outputs to those of inputs, and {name!r} is no name")
    return tuple((output, name) for output, name in carry.items())


class State:
    """A model with outputs that are carried to its inputs from run to run. `model.stateful()` makes one.

    A carried input starts as zeros, of length 0 where it grows, unless a feed gives it. Any number of states
    may share a model, each on one thread at a time.
    """

    def __init__(self, model: "Model", carry: Mapping[str, str] | None = None) -> None:
        native = model._native
        self._model = model
        self._native = _core.State(native, None if carry is None else _pairs(carry))
        self._carry = dict(self._native.carries())
        self._input_names = tuple(name for name in native.input_names if name not in self._carry.values())
        places = [place for place, name in enumerate(native.output_names) if name not in self._carry]
        self._output_names = tuple(native.output_names[place] for place in places)
        self._producers = tuple(native.producers[place] for place in places)

    @property
    def carry(self) -> dict[str, str]:
        """Each carried output's name, with that of its input."""
        return dict(self._carry)

    def run(
        self,
        feed: Feed,
        outputs: Iterable[str] | None = None,
        *,
        before: Hook | None = None,
        after: Hook | None = None,
        timeout: float | None = None,
    ) -> Result:
        """As `Model.run`, but the result has carried outputs only if `outputs` asks for them.

        A list feeds the inputs that are not carried. A run that raises, for Ctrl-C too, leaves the state as
        it was.
        """
        model = self._model._native
        named = feed if type(feed) is dict else by_name(feed, self._input_names, self._model._optional)
        chosen, names, producers = None, self._output_names, self._producers
        if outputs is not None:
            chosen = names = tuple(dict.fromkeys(output_names(outputs) or ()))
            producers = tuple(map(model.all_producers.get, names))
        if before is not None or after is not None:
            check_hooks(before, after)
        former: list[_core.State | None] = [None]
        try:
            values = self._native.run(
                model, named, len(names), chosen, before, after, seconds(timeout), former
            )
            return Result(names, values, producers)
        except BaseException:
            # A signal handler may raise after the engine has finished. None can run between these lines.
            if former[0] is not None:
                self._native = former[0]
            raise

    def profile(self, feed: Feed, runs: int = 10) -> "Profile":
        """As `Model.profile`. Each run starts from the state as it is now, and leaves it so."""
        from tolva._runtime.profile import Profile, run_count

        named = by_name(feed, self._input_names, self._model._optional)
        return Profile(*self._native.profile(self._model._native, named, run_count(runs)))

    @property
    def length(self) -> int:
        """How many positions the longest cache has, or 0 if nothing grows. `len(state)` is the same."""
        return self._native.length()

    def __len__(self) -> int:
        return self.length

    def __bool__(self) -> bool:
        """True also at length 0, so that `state or model.stateful()` keeps a recurrent state."""
        return True

    def _input_of(self, name: str) -> str:
        if name not in self:
            raise KeyError(f"{name!r} is not among {listing(self.keys())}{suggestion(name, self.keys())}")
        return name if name in self._carry.values() else self._carry[name]

    def __getitem__(self, name: str) -> Any:
        """A copy of a carried value, by the name of its input or of its output."""
        return self._native.get(self._input_of(name))

    def __setitem__(self, name: str, value: Any) -> None:
        """Replaces a carried value by a copy of this one, which is converted and checked as in a feed."""
        self._native.set(self._model._native, self._input_of(name), value)

    def keys(self) -> list[str]:
        """The carried inputs' names. `dict(state)` is a feed that restores the state."""
        return list(self._carry.values())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: object) -> bool:
        return any(name in pair for pair in self._carry.items())

    def reset(self) -> None:
        """Forgets all runs."""
        self._native.reset()

    def copy(self) -> "State":
        """A state that goes on from here independently, as a beam of a search does."""
        other = object.__new__(State)
        vars(other).update(vars(self), _native=self._native.copy())
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "State":
        return self.copy()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model too, once for all the states in it that share one."""
        return {"model": self._model, "carry": self._carry, "values": self._native.save()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        State.__init__(self, saved["model"], saved["carry"])
        for index, value in enumerate(saved["values"]):
            self._native.restore(index, value)

    def truncate(self, length: int) -> None:
        """Goes back to the state at that length, by keeping the first `length` positions of each cache.

        It is an `InputError` if that would not undo the later runs: if they changed a recurrent value, or
        moved a sliding window.
        """
        if not hasattr(length, "__index__") or abs(operator.index(length)) >= 2**63:
            raise InputError(f"a length is a whole number, not {length!r}")
        self._native.truncate(operator.index(length))

    def __repr__(self) -> str:
        return f"<tolva.State carrying {listing(self.keys(), limit=4)}>"
