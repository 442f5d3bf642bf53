"""Data and Const: the nodes that a graph's tensors start from. Neither is an operator, and neither runs."""

from collections.abc import MutableMapping
from types import MappingProxyType
from typing import Any, Self, cast

from tolva import _core
from tolva._base.errors import Error, ModelError, ShapeError
from tolva._base.read_only import read_only
from tolva._graph import attributes as _attributes
from tolva._graph.node import Node, _caller
from tolva._graph.prototype import Port, Prototype


def _source_prototype(name: str) -> Prototype:
    return Prototype(None, name, "", 1, 0, "", [], [Port("y", [], 0, 0)], {})


class Source(Node):
    _is_source = True
    _declared: _core.Fact | None = None  # Of an input.
    _value: _core.Fact | None = None  # Of a constant, or an input's default.

    @classmethod
    def _of(cls, name: str | None, declared: _core.Fact | None, value: _core.Fact | None) -> Self:
        node = cls.__new__(cls)
        node._start(name)
        node._declared, node._value = declared, value
        return node

    def _is_complete(self) -> bool:
        return self._declared is not None or self._value is not None


class Data(Source):
    """An input of a graph.

    A size in `shape` is an integer, a symbol's name, or -1 if unknown; the shape is None if even the rank is.
    A shape that is shorter than `format` is padded as `infershape.expand_to_format` does. `index`, if given,
    must be the input's position in the graph. `kind` may also be "sequence".
    """

    _prototype = _source_prototype("Data")
    index: int | None = None

    def __init__(
        self,
        name: str | None = None,
        shape: Any = None,
        dtype: Any = "float32",
        format: str = "ND",
        index: int | None = None,
        *,
        kind: str = "tensor",
        optional: bool = False,
    ) -> None:
        self._start(name)
        self._site = _caller()
        self.index = index
        if kind not in ("tensor", "sequence"):
            raise ModelError(f"{self._context}: kind is 'tensor' or 'sequence', not {kind!r}")
        self._declared = _core.declare(None, None, "ND", kind, optional)
        self.update_output_desc_y(shape=shape, dtype=dtype, format=format)

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        return cast(
            MutableMapping[str, Any], MappingProxyType({} if self.index is None else {"index": self.index})
        )

    def set_attr_index(self, index: int) -> Self:
        self.index = index
        self._changed()
        return self

    def update_output_desc_y(
        self, *, shape: Any = None, dtype: Any = None, format: str | None = None
    ) -> Self:
        """Changes the parts of the input's type that are given."""
        try:
            self._declared = _attributes.redeclare(self._declared, shape, dtype, format)
        except Error as error:
            error._add_context(self._context)
            raise
        self._changed()
        return self

    update_input_desc_x = update_output_desc_y


class Const(Source):
    """A constant: a copy of `value`. Python's floats become float32 and its integers int64.

    The value comes first, or the name does, as for Data. `shape` reshapes the value. A shape that is shorter
    than `format` is padded as `infershape.expand_to_format` does.
    """

    _prototype = _source_prototype("Const")

    def __init__(
        self,
        first: Any = None,
        /,
        name: str | None = None,
        dtype: Any = None,
        format: str = "ND",
        *,
        value: Any = None,
        shape: Any = None,
    ) -> None:
        if isinstance(first, str) and not isinstance(name, str | None) and value is None:
            name, value = first, name
        elif value is None:
            value = first
        elif isinstance(first, str) and name is None:
            name = first
        elif first is not None:
            raise ModelError("a Const's value is given twice")
        self._start(name)
        self._site = _caller()
        self._wanted = dtype, format
        if value is not None:
            self.set_attr_value(value)
        if shape is not None:
            self.update_output_desc_y(shape=shape)

    @property
    def value(self) -> Any:
        """The array, read-only. `set_attr_value` gives the constant another."""
        return self._value and read_only(self._value.value())

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        return cast(MutableMapping[str, Any], MappingProxyType({"value": self.value} if self._value else {}))

    def set_attr_value(self, value: Any) -> Self:
        self._value = _attributes.constant(value, *getattr(self, "_wanted", ()))
        self._changed()
        return self

    def update_output_desc_y(
        self, *, shape: Any = None, dtype: Any = None, format: str | None = None
    ) -> Self:
        """Reshapes or converts the value, or says what its axes mean."""
        old_dtype, old_format = getattr(self, "_wanted", (None, "ND"))
        self._wanted = old_dtype if dtype is None else dtype, format or old_format
        value = self.value
        if value is None:
            return self
        try:
            value = value if shape is None else value.reshape(shape)
        except (TypeError, ValueError):
            raise ShapeError(f"{self._context}: its shape {value.shape} cannot become {shape}") from None
        return self.set_attr_value(value)
