"""Operators' prototypes, read from the engine. They drive the builder, its stubs and its help."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Any

from tolva import _core

NEWEST_OPSET = 29
_FUSED_DOMAIN = "tolva"
_ANY_OPSET = 2**31 - 1


class PortFlag(IntFlag):
    """tv_port_flag."""

    OPTIONAL = 1
    DYNAMIC = 2
    SEQUENCES = 16
    MAPS = 32
    OPTIONALS = 64
    NO_TENSORS = 128


class AttributeType(IntEnum):
    """tv_attribute_type."""

    INT = 1
    FLOAT = 2
    STRING = 3
    TENSOR = 4
    GRAPH = 5
    TYPE = 6
    INTS = 7
    FLOATS = 8
    STRINGS = 9


@dataclass(frozen=True)
class Port:
    """An input or an output. Ports with the same group, other than 0, have one dtype."""

    name: str
    dtypes: list[str]
    group: int
    flags: int

    @property
    def optional(self) -> bool:
        return bool(self.flags & PortFlag.OPTIONAL.value)

    @property
    def dynamic(self) -> bool:
        return bool(self.flags & PortFlag.DYNAMIC.value)

    def describe(self) -> str:
        traits = [word for word, has in (("optional", self.optional), ("dynamic", self.dynamic)) if has]
        title = f"{self.name} ({' '.join(traits)})" if traits else self.name
        return f"{title}: {', '.join(self.dtypes)}"


def port_at(ports: Sequence[Port], index: int) -> Port:
    return ports[min(index, len(ports) - 1)]


def slot_names(ports: Sequence[Port], count: int) -> list[str]:
    fixed = [port.name for port in ports if not port.dynamic]
    return [fixed[i] if i < len(fixed) else f"{ports[-1].name}{i - len(fixed)}" for i in range(count)]


@dataclass(frozen=True)
class Attribute:
    name: str
    type: int
    default: Any
    required: bool
    since: int
    choices: str | None

    def describe(self) -> str:
        traits = [AttributeType(self.type).name.lower()]
        if self.required:
            traits.append("required")
        if self.default is not None:
            traits.append(f"default {self.default_text()}")
        if self.choices:
            traits.append(f"one of {self.choices.replace('|', ', ')}")
        return f"{self.name}: {'; '.join(traits)}"

    def takes_body(self, value: object) -> bool:
        return self.type == AttributeType.GRAPH and isinstance(value, _core.BuilderGraph)

    def default_text(self) -> str:
        return repr(float(f"{self.default:.7g}") if isinstance(self.default, float) else self.default)


@dataclass(frozen=True, eq=False)
class Prototype:
    handle: object
    name: str
    domain: str
    since: int
    until: int
    summary: str
    inputs: list[Port]
    outputs: list[Port]
    attributes: dict[str, Attribute]

    @property
    def opset(self) -> int:
        """The opset that a new node speaks."""
        if not self.domain:
            return NEWEST_OPSET
        return max(1, self.since, *(attribute.since for attribute in self.attributes.values()))

    def describe(self) -> str:
        sections: dict[str, Iterable[Port | Attribute]] = {
            "Inputs": self.inputs,
            "Outputs": self.outputs,
            "Attributes": self.attributes.values(),
        }
        parts = [self.summary] if self.summary else []
        for title, items in sections.items():
            lines = [
                textwrap.fill(item.describe(), 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
                for item in items
            ]
            if lines:
                parts.append("\n".join([f"{title}:", *lines]))
        return "\n\n".join(parts)


_by_address: dict[int, Prototype] = {}


def of_handle(handle: object) -> Prototype:
    address = _core.op_address(handle)
    if address not in _by_address:
        name, domain, since, until, summary, inputs, outputs, attributes = _core.describe_op(handle)
        ports = [[Port(*port) for port in side] for side in (inputs, outputs)]
        by_name = {fields[0]: Attribute(*fields) for fields in attributes}
        found = Prototype(handle, name, domain, since, until, summary, ports[0], ports[1], by_name)
        _by_address.setdefault(address, found)
    return _by_address[address]


DATA, CONST = map(of_handle, _core.source_ops())


def find(domain: str, name: str) -> Prototype | None:
    """The prototype that the builder speaks: a user's or a built-in one."""
    handle = _core.find_op(domain, name, _ANY_OPSET if domain else NEWEST_OPSET)
    return None if handle is None or domain == _FUSED_DOMAIN else of_handle(handle)


def built_in() -> list[Prototype]:
    """Every prototype that a file may use, by domain, name and opset."""
    return [found for found in map(of_handle, _core.list_ops()) if found.domain != _FUSED_DOMAIN]
