"""From a prototype to the members of its class of nodes: a setter for each input, output and attribute."""

import inspect
import keyword
from collections.abc import Callable, Iterator
from typing import Any

from tolva._graph.prototype import Port, Prototype

Setter = Callable[..., Any]


def _input_setters(port: Port, index: int) -> Iterator[tuple[str, Setter]]:
    def set_input(self: Any, source: Any, output: int | str | None = None) -> Any:
        """Connects a tensor, a node or one of its outputs by name or index, or an array."""
        return self._set_input(index, source, output)

    def create(self: Any, count: int) -> Any:
        """Sets the number of items."""
        return self._create_items(False, count)

    def set_item(self: Any, item: int, source: Any, output: int | str | None = None) -> Any:
        """Connects one item: a tensor, a node or one of its outputs by name or index, or an array."""
        return self._set_input(self._item_index(False, item), source, output)

    if port.dynamic:
        yield f"create_dynamic_input_{port.name}", create
        yield f"set_dynamic_input_{port.name}", set_item
    else:
        yield f"set_input_{port.name}", set_input


def _declarer(port: Port, is_output: bool, index: int) -> Setter:
    def update(self: Any, *, shape: Any = None, dtype: Any = None, format: str | None = None) -> Any:
        """Declares a shape and a dtype, which inference must agree with, and what the axes mean."""
        return self._declare(is_output, index, shape, dtype, format)

    def update_item(
        self: Any, item: int, *, shape: Any = None, dtype: Any = None, format: str | None = None
    ) -> Any:
        """Declares one item's shape and dtype, which inference must agree with, and what its axes mean."""
        return self._declare(is_output, self._item_index(is_output, item), shape, dtype, format)

    return update_item if port.dynamic else update


def _attribute_setter(name: str, description: str) -> Setter:
    def set_attribute(self: Any, value: Any) -> Any:
        return self._set_attribute(name, value)

    set_attribute.__doc__ = description
    return set_attribute


def _setters(prototype: Prototype) -> Iterator[tuple[str, Setter]]:
    def create_outputs(self: Any, count: int) -> Any:
        """Sets the number of items."""
        return self._create_items(True, count)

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


def class_members(prototype: Prototype) -> dict[str, Any]:
    members: dict[str, Any] = dict(_setters(prototype))
    for name, setter in members.items():
        setter.__name__ = name
        setter.__qualname__ = f"{prototype.name}.{name}"
    return members | {
        "_prototype": prototype,
        "_op": (prototype.handle, prototype.opset),
        "__doc__": prototype.describe(),
        "__module__": "tolva.ops",
        "__signature__": _signature(prototype),
    }
