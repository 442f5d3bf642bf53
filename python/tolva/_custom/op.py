"""A Python user's prototype: reading its declaration, and calling its inference."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tolva import _core
from tolva._base.errors import ConfigError, Error, ModelError
from tolva._base.info import TensorInfo
from tolva._base.text import printable, suggestion
from tolva._graph.attributes import constant, to_user
from tolva._graph.prototype import AttributeType, Prototype, of_handle

_TYPES: dict[Any, AttributeType] = {
    bool: AttributeType.INT,
    int: AttributeType.INT,
    float: AttributeType.FLOAT,
    str: AttributeType.STRING,
    bytes: AttributeType.STRING,
    np.ndarray: AttributeType.TENSOR,
    list: AttributeType.INTS,
    list[bool]: AttributeType.INTS,
    list[int]: AttributeType.INTS,
    list[float]: AttributeType.FLOATS,
    list[str]: AttributeType.STRINGS,
}
# How the compiler names a size that an input declares as unknown.
_MADE_UP_SYMBOL = re.compile(r"input\d+\[\d+\]:")


@dataclass(frozen=True)
class PortSpec:
    name: str
    flags: int = 0


@dataclass(frozen=True)
class Rule:
    """What an attribute may be."""

    type: Any
    default: Any
    required: bool
    choices: tuple[Any, ...] | None
    min: float | None
    max: float | None


def _type_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        kinds = {_type_of(item) for item in value}
        return list[float] if float in kinds else list[str] if str in kinds else list[int]
    return type(value.item() if isinstance(value, np.generic) else value)


def attribute_rule(
    kind: Any,
    default: Any,
    required: bool,
    choices: Iterable[Any] | None,
    low: float | None,
    high: float | None,
) -> Rule:
    kind = _type_of(default) if kind is None else _type_of([kind[0]()]) if isinstance(kind, list) else kind
    if kind not in _TYPES:
        raise ConfigError(
            "an attribute is a bool, an int, a float, a str, a list[int], list[float] or list[str], "
            f"or a numpy.ndarray, not {getattr(kind, '__name__', kind)}"
        )
    return Rule(kind, default, required, None if choices is None else tuple(choices), low, high)


@contextmanager
def blaming(node: str, operator: str, what: str, kind: type[Error]) -> Iterator[None]:
    """Gives whatever a user's code raises the name of the node. Ctrl-C and the like pass through."""
    context = f"node '{node}' ({operator})"
    try:
        yield
    except Error as error:
        error._add_context(context)
        raise
    except Exception as error:
        raise kind(printable(f"{context}: its {what} raised {type(error).__name__}: {error}")) from error


def for_user(info: TensorInfo | None, floats_as: np.dtype[Any] | None = None) -> TensorInfo | None:
    """With the sizes that the user never named as unknown, and floats as the kernel will see them."""
    if info is None:
        return None
    shape = info.shape and tuple(-1 if _MADE_UP_SYMBOL.search(str(size)) else size for size in info.shape)
    cast = floats_as is not None and "float" in str(info.dtype)
    return replace(info, shape=shape, dtype=floats_as if cast else info.dtype)


def all_attributes(prototype: Prototype, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute of the operator: as given, or its default, or None."""
    rules = DEFINITIONS[prototype].rules if prototype in DEFINITIONS else {}
    values = {}
    for name, spec in prototype.attributes.items():
        value = to_user(given.get(name, spec.default))
        kind = rules[name].type if name in rules and value is not None else None
        if kind is bytes:
            value = value.encode(errors="surrogateescape")
        values[name] = bool(value) if kind is bool else value
    return values


class Definition:
    """Called by the engine, to infer a node."""

    def __init__(
        self,
        inputs: Sequence[str | PortSpec],
        outputs: Sequence[str | PortSpec],
        attrs: Mapping[str, Any],
        dtypes: Mapping[str, Any],
        infer: Callable[..., Any] | None,
    ) -> None:
        self._sides = [
            [
                port if isinstance(port, PortSpec) else PortSpec(port)
                for port in ([side] if isinstance(side, str | PortSpec) else side)
            ]
            for side in (inputs, outputs)
        ]
        self.rules = {
            name: value if isinstance(value, Rule) else attribute_rule(None, value, False, None, None, None)
            for name, value in attrs.items()
        }
        self._dtypes = {
            name: list(v) if isinstance(v, list | tuple | set) else [v] for name, v in dtypes.items()
        }
        self.infer = infer
        ports = [port.name for side in self._sides for port in side]
        for name in dtypes:
            if name not in ports:
                raise ConfigError(
                    f"dtypes names {name!r}, which is no input or output{suggestion(name, ports)}"
                )
        for port in self._sides[0]:
            if port.name in self.rules:
                raise ConfigError(f"{port.name!r} is both an input and an attribute")
        for name, rule in self.rules.items():
            try:
                self.check_attribute(name, rule.default)
            except ModelError as error:
                raise ConfigError(f"the default of {error}") from None

    def fields(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The inputs, outputs and attributes as the engine takes them."""
        inputs, outputs = (
            [(p.name, self._dtypes.get(p.name, []), int(p.flags)) for p in side] for side in self._sides
        )
        attributes = []
        for name, rule in self.rules.items():
            is_tensor = rule.type is np.ndarray and rule.default is not None
            default = constant(rule.default) if is_tensor else rule.default
            attributes.append((name, int(_TYPES[rule.type]), default, rule.required))
        return inputs, outputs, attributes

    def check_attribute(self, name: str, value: Any) -> None:
        rule = self.rules[name]
        if value is None or rule.type is np.ndarray:
            return
        # The engine holds floats in 32 bits, so the limits are compared that way too.
        held: Any = np.float32 if rule.type in (float, list[float]) else lambda limit: limit
        for item in value if isinstance(value, list | tuple) else [value]:
            if rule.choices is not None and held(item) not in map(held, rule.choices):
                allowed = f"one of: {', '.join(map(str, rule.choices))}"
            elif rule.min is not None and not held(item) >= held(rule.min):
                allowed = f"at least {rule.min}"
            elif rule.max is not None and not held(item) <= held(rule.max):
                allowed = f"at most {rule.max}"
            else:
                continue
            raise ModelError(f"attribute {name!r} is {value!r}, but must be {allowed}")

    def __call__(
        self, handle: object, node: str, inputs: list[TensorInfo | None], given: dict[str, Any], count: int
    ) -> list[_core.Fact] | None:
        prototype = of_handle(handle)
        with blaming(node, prototype.name, "inference", ModelError):
            for name, value in given.items():
                self.check_attribute(name, value)
            if self.infer is None:
                return None
            infos = [for_user(info) for info in inputs]
            try:
                results = self.infer(infos, all_attributes(prototype, given))
            except TypeError as error:
                for info in filter(None, infos):
                    if info.shape is None or any(isinstance(size, str) for size in info.shape):
                        raise ModelError(
                            f"its inference raised TypeError: {printable(str(error))}; {info.name!r} has the "
                            f"shape {info.shape} so far, so return -1 or None for what cannot be told yet"
                        ) from error
                raise
            return _read_results(results, count)


def _read_results(results: Any, count: int) -> list[_core.Fact]:
    is_list = isinstance(results, list | tuple) and all(
        isinstance(r, list | tuple | TensorInfo) for r in results
    )
    items = [tuple(r)[1:] if isinstance(r, TensorInfo) else r for r in (results if is_list else [results])]
    if len(items) < count or not all(isinstance(r, list | tuple) and len(r) in (2, 3) for r in items):
        raise ModelError(
            f"its inference returned {results!r}, not a (dtype, shape) for each of {count} outputs"
        )
    return [_core.declare(item[0], item[1], item[2] if len(item) == 3 else "ND") for item in items[:count]]


DEFINITIONS: dict[Prototype, Definition] = {}
