"""Carrying outputs to inputs inside the engine."""

import array
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from tolva import _core
from tolva._base.errors import InputError
from tolva._base.info import TensorInfo
from tolva._base.text import listing, suggestion
from tolva._runtime import feed as _feed
from tolva._runtime.result import Result

if TYPE_CHECKING:
    from tolva._runtime.model import Model

_NO_AXIS = -1
# The key of the route that has the model's own outputs, and overrides no initializer.
_USUAL: tuple[None, frozenset[str]] = (None, frozenset())
# The words by which exporters tell a cache's input from its output.
_TENSE = re.compile(r"^(?:past|present)(?:_key_values?(?=[._]\d))?")


def usual_pairs(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Pairs `present.0.key` with `past_key_values.0.key`, `present_0` with `past_0`, and their like."""
    pasts = {_TENSE.sub("", name): name for name in inputs if name.startswith("past")}
    presents = {_TENSE.sub("", name): name for name in outputs if name.startswith("present")}
    pairs = {name: pasts[stem] for stem, name in presents.items() if stem in pasts}
    if not pairs:
        raise InputError(
            "no output named present* has an input named past*, so say what to carry, as "
            f"carry={{output: input}}; the outputs are {listing(outputs)}, and the inputs {listing(inputs)}"
        )
    return pairs


@dataclass(frozen=True)
class _Carried:
    input: TensorInfo
    output: TensorInfo
    axis: int

    def zeros(self, sizes: Mapping[object, int], batch: int) -> Any:
        """The first value: empty where it grows, and otherwise sized by the symbols or like the batch."""
        shape = self.input.shape
        if shape is None:
            raise InputError(f"the rank of {self.input.name!r} is unknown, so the first feed must give it")
        later = self.output.shape if len(self.output.shape or ()) == len(shape) else None
        dims = []
        for axis, (before, after) in enumerate(zip(shape, later or shape, strict=True)):
            told = (sizes.get(dim, dim) for dim in (before, after))
            fixed = next((size for size in told if isinstance(size, int) and size >= 0), batch)
            dims.append(0 if axis == self.axis else fixed)
        return (
            np.full(dims, "", object)
            if self.input.dtype == np.dtype(object)
            else np.zeros(dims, self.input.dtype)
        )


def _named_axis(past: TensorInfo, present: TensorInfo, fed_symbols: set[object]) -> int:
    """The axis that grows by what the symbols say, where inference cannot prove any to."""
    for axis, (before, after) in enumerate(
        zip(past.shape or (), present.shape or past.shape or (), strict=False)
    ):
        renamed = isinstance(after, str) and after != before and after not in fed_symbols
        if isinstance(before, str) and before not in fed_symbols and (renamed or "past" in before):
            return axis
    return _NO_AXIS


def _checked_pairs(model: "Model", carry: Mapping[str, str] | None) -> list[tuple[TensorInfo, TensorInfo]]:
    inputs, outputs = model.inputs, model.outputs
    input_names, output_names = inputs.keys(), outputs.keys()
    if carry is None:
        carry = usual_pairs(input_names, output_names)
    if not isinstance(carry, Mapping):
        raise InputError(
            f"carry maps the names of outputs to those of inputs; it is no {type(carry).__name__}"
        )
    pairs: list[tuple[TensorInfo, TensorInfo]] = []
    for output, name in carry.items():
        if output not in output_names:
            hint = (
                "; carry goes from outputs to inputs"
                if output in input_names
                else suggestion(output, output_names)
            )
            raise InputError(f"the model has no output {output!r}{hint}")
        _feed.check_names([name], input_names)
        past, present = inputs[name], outputs[output]
        if any(past is taken for taken, _ in pairs):
            raise InputError(f"two outputs are carried to input {name!r}")
        if past._type() != present._type() or past.kind != "tensor" or past.optional:
            raise InputError(
                f"output {output!r} is {present._type()} and input {name!r} is {past._type()}, "
                "but only a tensor can be carried, to one of its own type"
            )
        pairs.append((past, present))
    return pairs


def _c_ints(numbers: Iterable[int]) -> bytes:
    return array.array("i", numbers).tobytes()


class _Route:
    """How runs that want certain outputs go through a variant."""

    def __init__(self, variant: _core.Variant, carried: Sequence[_Carried], wanted: Sequence[str]) -> None:
        self.variant = variant
        inputs = {name: place for place, name in enumerate(variant.input_names)}
        outputs = {name: place for place, name in enumerate(variant.output_names)}
        links = [(inputs[item.input.name], outputs[item.output.name]) for item in carried]
        self.links = _c_ints(chain.from_iterable(links))
        self.places = inputs
        self.fed = inputs.keys() - {item.input.name for item in carried}
        self.names = tuple(dict.fromkeys(wanted))
        self.shown = tuple(outputs[name] for name in self.names)
        self.producers = tuple(variant.producers[place] for place in self.shown)


class State:
    """A model with outputs that are carried to its inputs from run to run. `model.stateful()` makes one.

    A carried input starts as zeros, of length 0 where it grows, unless a feed gives it. Any number of states
    may share a model, each on one thread at a time.
    """

    _native: _core.State
    _started: bool

    def __init__(self, model: "Model", carry: Mapping[str, str] | None = None) -> None:
        self._model = model
        pairs = _checked_pairs(model, carry)
        names = {past.name for past, _ in pairs}
        self._input_names = tuple(name for name in model._input_names if name not in names)
        fed_symbols: set[object] = {
            dim for name in self._input_names for dim in model.inputs[name].shape or ()
        }
        main = model._variants.main
        links = [
            (main.input_names.index(past.name), main.output_names.index(present.name))
            for past, present in pairs
        ]
        guesses = [_named_axis(past, present, fed_symbols) for past, present in pairs]
        self._blank = _core.State(main, _c_ints(chain.from_iterable(links)), _c_ints(guesses))
        self._carried = [_Carried(*pair, self._blank.axis(index)) for index, pair in enumerate(pairs)]
        self._variants = model._variants
        self._routes: dict[tuple[object, ...], _Route] = {}
        self.reset()

    @property
    def carry(self) -> dict[str, str]:
        """Each carried output's name, with that of its input."""
        return {item.output.name: item.input.name for item in self._carried}

    def run(
        self,
        feed: _feed.Feed,
        outputs: Iterable[str] | None = None,
        *,
        before: _feed.Hook | None = None,
        after: _feed.Hook | None = None,
        timeout: float | None = None,
    ) -> Result:
        """As `Model.run`, but the result has carried outputs only if `outputs` asks for them.

        A list feeds the inputs that are not carried. A run that raises, for Ctrl-C too, leaves the state as
        it was.
        """
        route = (
            self._routes.get(_USUAL)
            if outputs is None and self._started and self._variants is self._model._variants
            else None
        )
        if route is not None and type(feed) is dict and feed.keys() == route.fed:
            named = feed
        else:
            named = _feed.by_name(feed, self._input_names, self._model._optional)
            route = self._route(_feed.output_names(outputs), frozenset(named.keys() & self._model._defaults))
            named = self._completed(named, route)
        values: list[Any] = [...] * len(route.places)
        for name, value in named.items():
            values[route.places[name]] = None if value is ... else value
        if before is not None or after is not None:
            _feed.check_hooks(before, after)
        started = self._started
        replaced: list[_core.State] = []
        try:
            items = self._native.run(
                route.variant,
                route.links,
                values,
                route.shown,
                before,
                after,
                _feed.seconds(timeout),
                replaced,
            )
            self._started = True
            return Result(route.names, items, route.producers)
        except BaseException:
            # A signal handler may raise after the engine has finished. None can run between these lines.
            if replaced:
                self._native, self._started = replaced[0], started
            raise

    def _route(self, outputs: tuple[str, ...] | None, overridden: frozenset[str]) -> _Route:
        variants = self._model._variants
        route = self._routes.get((outputs, overridden)) if variants is self._variants else None
        if route is None or variants.closed:
            carry, own = self.carry, variants.main.output_names
            wanted = [name for name in own if name not in carry] if outputs is None else outputs
            if set(own) == {*wanted, *carry}:
                variant = variants.get(None, overridden)
            else:
                variant = variants.get(
                    tuple(dict.fromkeys([*wanted, *carry])), overridden.union(carry.values())
                )
            route = _Route(variant, self._carried, wanted)
            kept = list(self._routes.items())[-1:] if variants is self._variants else []
            self._variants, self._routes = variants, dict([*kept, ((outputs, overridden), route)])
        return route

    def _completed(self, named: Mapping[str, Any], route: _Route) -> dict[str, Any]:
        """The checked feed: without what the variant does not need, and with the first carried values."""
        model = self._model
        _feed.check_names(named, self._input_names, model._known_names)
        needed = [name for name in route.places if name in route.fed or name in named]
        feed = dict(zip(needed, _feed.in_order(named, needed, model._optional), strict=True))
        if self._started:
            return feed
        shapes = {info.name: _shape(feed[info.name]) for info in model.inputs if info.name in feed}
        sizes: dict[object, int] = {
            dim: size
            for name, shape in shapes.items()
            for dim, size in zip(model.inputs[name].shape or (), shape, strict=False)
            if isinstance(dim, str)
        }
        batch = next((shapes[name][0] for name in self._input_names if shapes.get(name)), 1)
        lacking = (item for item in self._carried if item.input.name not in feed)
        return feed | {item.input.name: item.zeros(sizes, batch) for item in lacking}

    def __getitem__(self, name: str) -> Any:
        """A copy of a carried value, by the name of its input or of its output."""
        for index, item in enumerate(self._carried):
            if name in (item.input.name, item.output.name):
                return self._native.get(index) if self._started else item.zeros({}, 1)
        raise KeyError(f"{name!r} is not among {listing(self.keys())}{suggestion(name, self.keys())}")

    def keys(self) -> list[str]:
        """The carried inputs' names. `dict(state)` is a feed that restores the state."""
        return [item.input.name for item in self._carried]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: object) -> bool:
        return any(name in pair for pair in self.carry.items())

    def reset(self) -> None:
        """Forgets all runs."""
        self._native, self._started = self._blank.copy(), False

    def copy(self) -> "State":
        """A state that goes on from here independently, as a beam of a search does."""
        other = object.__new__(State)
        vars(other).update(vars(self), _native=self._native.copy())
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "State":
        return self.copy()

    def truncate(self, length: int) -> None:
        """Goes back to the state at that length, by keeping the first `length` positions of each cache.

        It is an `InputError` if that would not undo the later runs: if they changed a recurrent value, or
        moved a sliding window.
        """
        if not hasattr(length, "__index__") or abs(operator.index(length)) >= 2**63:
            raise InputError(f"a length is a whole number, not {length!r}")
        self._native.truncate(operator.index(length), self.keys())

    def __repr__(self) -> str:
        return f"<tolva.State carrying {listing(self.keys(), limit=4)}>"


def _shape(value: Any) -> tuple[int, ...]:
    """The shape of what is fed; none if it has none, which the run will then explain."""
    try:
        return tuple(
            np.shape(
                np.from_dlpack(value)
                if not hasattr(value, "__array__") and hasattr(value, "__dlpack__")
                else value
            )
        )
    except (BufferError, RuntimeError, TypeError, ValueError):
        return ()
