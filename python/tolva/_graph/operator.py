"""From a prototype to a class of nodes, with a setter for each input, output and attribute."""

import inspect
import keyword
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from tolva._graph.node import Node
from tolva._graph.prototype import Port, Prototype

Setter = Callable[..., Node]


def _input_setters(port: Port, index: int) -> Iterator[tuple[str, Setter]]:
    def set_input(self: Node, source: Any, output: int | str | None = None) -> Node:
        """Connects a tensor, a node or one of its outputs by name or index, or an array."""
        return self._edit(self._store_input, index, source, output)

    def create(self: Node, count: int) -> Node:
        """Sets the number of items."""
        return self._create_dynamic_inputs(count)

    def set_item(self: Node, item: int, source: Any, output: int | str | None = None) -> Node:
        """Connects one item: a tensor, a node or one of its outputs by name or index, or an array."""
        return self._edit(self._store_input, self._dynamic_slot(False, item), source, output)

    if port.dynamic:
        yield f"create_dynamic_input_{port.name}", create
        yield f"set_dynamic_input_{port.name}", set_item
    else:
        yield f"set_input_{port.name}", set_input


def _declarer(port: Port, is_output: bool, index: int) -> Setter:
    def update(self: Node, *, shape: Any = None, dtype: Any = None, format: str | None = None) -> Node:
        """Declares a shape and a dtype, which inference must agree with, and what the axes mean."""
        return self._declare(is_output, index, shape, dtype, format)

    def update_item(
        self: Node, item: int, *, shape: Any = None, dtype: Any = None, format: str | None = None
    ) -> Node:
        """Declares one item's shape and dtype, which inference must agree with, and what its axes mean."""
        return self._declare(is_output, self._dynamic_slot(is_output, item), shape, dtype, format)

    return update_item if port.dynamic else update


def _attribute_setter(name: str, description: str) -> Setter:
    def set_attribute(self: Node, value: Any) -> Node:
        return self._set_attribute(name, value)

    set_attribute.__doc__ = description
    return set_attribute


def _setters(prototype: Prototype) -> Iterator[tuple[str, Setter]]:
    def create_outputs(self: Node, count: int) -> Node:
        """Sets the number of items."""
        return self._create_dynamic_outputs(count)

    for index, port in enumerate(prototype.inputs):
        yield from _input_setters(port, index)
        yield f"update_input_desc_{port.name}", _declarer(port, False, index)
    for index, port in enumerate(prototype.outputs):
        yield f"update_output_desc_{port.name}", _declarer(port, True, index)
        if port.dynamic:
            yield f"create_dynamic_output_{port.name}", create_outputs
    for name, attribute in prototype.attributes.items():
        yield f"set_attr_{name}", _attribute_setter(name, attribute.describe())


def _signature(prototype: Prototype) -> inspect.Signature | None:
    new = inspect.Parameter
    names = [*(port.name for port in prototype.inputs), "name", *prototype.attributes]
    if len(set(names)) < len(names) or not all(n.isidentifier() and not keyword.iskeyword(n) for n in names):
        return None
    inputs = [
        new(port.name, new.VAR_POSITIONAL)
        if port.dynamic
        else new(port.name, new.POSITIONAL_OR_KEYWORD, default=None)
        for port in prototype.inputs
    ]
    defaults = {"name": None} | {name: spec.default for name, spec in prototype.attributes.items()}
    return inspect.Signature(
        [*inputs, *(new(name, new.KEYWORD_ONLY, default=v) for name, v in defaults.items())]
    )


@cache
def class_of(prototype: Prototype) -> type[Node]:
    members: dict[str, Any] = dict(_setters(prototype))
    for name, setter in members.items():
        setter.__name__ = name
        setter.__qualname__ = f"{prototype.name}.{name}"
    members |= {"_prototype": prototype, "__doc__": prototype.describe(), "__module__": "tolva.ops"}
    return type(prototype.name, (Node,), members | {"__signature__": _signature(prototype)})
