"""Nodes and their tensors, as handles to those of the engine's builder.

A node may be incomplete or wrong between two setters. What can be checked alone, such as an attribute's value
or an input's dtype, is checked when it is set. The rest is checked as soon as a constructor makes a node
complete, or something asks for a shape.
"""

import os
import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, cast

import numpy as np

from tolva import _core
from tolva._base.errors import Error, ModelError, ShapeError
from tolva._base.info import Named
from tolva._base.read_only import read_only
from tolva._base.text import listing, printable, suggestion
from tolva._graph import attributes, literals, setters
from tolva._graph.operand import Operand
from tolva._graph.prototype import CONST, DATA, Prototype, find, port_at, slot_names

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class UnknownSetter(ModelError, AttributeError):
    """A setter for an input, an output or an attribute that the operator does not have."""


def _caller() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _apply(type_name: str, *inputs: Any, **options: Any) -> "Node":
    return class_of(find("", type_name) or CONST)(*inputs, **options)


class Tensor(Operand["Node"], _core.BuilderTensor["Node"]):
    """One output of a node."""

    __slots__ = ()
    _apply = staticmethod(_apply)

    @property
    def name(self) -> str:
        self.node._keep_name()
        return self._label

    def _tensor(self) -> "Tensor":
        return self

    def __iter__(self) -> NoReturn:
        raise TypeError("a graph's tensor cannot be iterated over")

    def __repr__(self) -> str:
        return f"<Tensor {self._label!r}{self._summary()}>"

    def _summary(self) -> str:
        info = self._info(required=False)
        if info is None:
            return ""
        return printable(f": {info._type()} {info.shape}{'' if info.format == 'ND' else ' ' + info.format}")


class Node(Operand["Node"], _core.BuilderNode[Tensor, "Node"]):
    """A use of an operator. Make one by calling a class of `tolva.ops`.

    Where a tensor is expected, a node with one output stands for that output.
    """

    _prototype: ClassVar[Prototype]
    _tensor_class = Tensor
    _is_source: ClassVar[bool] = False
    _apply = staticmethod(_apply)
    _site: tuple[str, int] | None = None  # The file and line that made it.

    def __init__(self, /, *inputs: Any, name: str | None = None, **options: Any) -> None:
        self._start(name)
        try:
            self._take_arguments(inputs, options)
        except Error as error:
            self._blame(error)
            raise
        if inputs or options:
            self._check()

    def _start(self, name: str | None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a node's name must be a str, not {type(name).__name__}")
        if name:
            self._rename(name)
        self._site = _caller()

    def _take_arguments(self, inputs: Sequence[Any], options: dict[str, Any]) -> None:
        ports = self._prototype.inputs
        fixed = self._input_count
        if len(inputs) > fixed == len(ports):
            names = listing([port.name for port in ports])
            raise ModelError(f"it is given {len(inputs)} inputs, but takes at most {fixed}: {names}")
        if inputs and isinstance(inputs[0], str) and "string" not in ports[0].dtypes:
            raise ModelError(f"its first argument is an input; to name it, write name={inputs[0]!r}")
        given = dict(enumerate(inputs))
        if len(inputs) == fixed + 1 and _is_list_of_tensors(inputs[fixed]):
            given.update(enumerate(inputs[fixed], fixed))
        for index, port in enumerate(ports):
            if port.name in options and port.name not in self._prototype.attributes:
                if index in given:
                    raise ModelError(f"input {port.name!r} is given twice")
                value = options.pop(port.name)
                given.update(enumerate(value, fixed) if port.dynamic else [(index, value)])
        for key, value in options.items():
            if key not in self._prototype.attributes:
                known = [*self._prototype.attributes, *(port.name for port in ports), "name"]
                raise ModelError(f"unknown attribute or input {key!r}{suggestion(key, known)}")
            self._give_attribute(key, value)
        if given and max(given) >= fixed:
            self._resize(False, max(given) + 1)
        self._give_inputs(given)
        self._count_outputs()

    @property
    def name(self) -> str:
        """The name that it was given; or else the one that a graph gave it, or that it gets now."""
        self._keep_name()
        return self._label

    @property
    def type(self) -> str:
        return self._prototype.name

    @property
    def domain(self) -> str:
        return self._prototype.domain

    @property
    def inputs(self) -> Named[Tensor | None]:
        """By position or by the operator's name for the input; None where absent."""
        return Named(slot_names(self._prototype.inputs, self._input_count), self._inputs)

    @property
    def outputs(self) -> Named[Tensor]:
        """By position or by the operator's name for the output."""
        return Named(slot_names(self._prototype.outputs, self._output_count), self._outputs)

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        return attributes.View(self, self._set_attribute)

    @property
    def control_inputs(self) -> tuple["Node", ...]:
        return tuple(self._controls)

    def add_control_input(self, earlier: "Node | Tensor") -> Self:
        """Makes `earlier` run before this node, and run even if nothing uses its outputs."""
        if not isinstance(earlier, Operand):
            raise TypeError(f"a control input is a node, not {type(earlier).__name__}")
        if self._is_source:
            raise ModelError(f"{self._context} does not run, so it cannot wait for another node")
        node = earlier if isinstance(earlier, Node) else earlier._tensor().node
        self._set_controls(*dict.fromkeys([*self._controls, node]))
        return self

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._outputs)

    def __repr__(self) -> str:
        summary = self._main_output._summary() if self._main_output else ""
        return f"<{printable(self.type)} {self._label!r}{summary}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if isinstance(getattr(type(self), name, None), property) or name.startswith("_"):
                raise AttributeError(name)
            public = [known for known in dir(type(self)) if not known.startswith("_")]
            raise UnknownSetter(f"{self._context} has no {name!r}{suggestion(name, public)}")

    def _tensor(self) -> Tensor:
        if tensor := self._main_output:
            return tensor
        names = self.outputs.keys()
        if not names:
            port = self._prototype.outputs[-1].name
            raise ModelError(f"{self._context} has no outputs yet; call create_dynamic_output_{port}(count)")
        raise ModelError(
            f"{self._context} has several outputs, {listing(names)}; say which, as in .outputs[{names[0]!r}]"
        )

    def _output(self, key: int | str) -> Tensor:
        try:
            return self.outputs[key]
        except (KeyError, IndexError):
            names = self.outputs.keys()
            raise ModelError(
                f"{self._context} has no output {key!r}, only {listing(names)}{suggestion(key, names)}"
            ) from None

    def _sources(self) -> list[Tensor]:
        """The inputs that are present, and the outer tensors that its bodies use."""
        return [tensor for tensor in self._inputs if tensor is not None] + self._captures

    @property
    def _context(self) -> str:
        return f"node '{self._label}' ({self.type})"

    def _blame(self, error: Error) -> None:
        error._add_context(self._context)
        error.node = self._label

    def _note_site(self, error: BaseException) -> None:
        """The engine calls this with an error that the node caused."""
        if self._site:
            error.add_note(f"The node was made at {self._site[0]}, line {self._site[1]}.")

    def _give_inputs(self, given: Mapping[int, Any]) -> None:
        """Connects all of them, or none. Python's numbers become constants of the dtypes that they meet."""
        tensors: dict[int, Tensor | None] = {}
        numbers: dict[int, Any] = {}
        for index, value in given.items():
            if literals.is_literal(value) and not _is_pair(value):
                numbers[index] = literals.copied(value)
                continue
            tensor = tensors[index] = None if value is None else as_tensor(value)
            if tensor and (fact := tensor._fact(False)):
                _core.check_input(self._prototype.handle, index, tensor._label, fact)
        retyped = []
        if numbers or self._has_literals:
            self._has_literals = True
            inputs = dict(enumerate(self._inputs)) | dict.fromkeys(numbers) | tensors
            for index, constant in self._constants_for(numbers, inputs):
                old = inputs[index]
                if old and old._use_count == 1:  # It keeps its name and its place in the graph.
                    retyped.append((cast(Const, old.node), constant))
                else:
                    tensors[index] = constant._tensor()
        _core.connect(*[(self, index, tensor) for index, tensor in tensors.items()])
        for node, constant in retyped:
            node._literal, node._wanted = constant._literal, constant._wanted
            node._store_value(cast(_core.Fact, constant._value))

    def _constants_for(
        self, numbers: Mapping[int, Any], inputs: Mapping[int, Tensor | None]
    ) -> Iterator[tuple[int, "Const"]]:
        """For new numbers, and for those given earlier whose dtype has changed."""
        earlier = {
            index: tensor.node._literal
            for index, tensor in inputs.items()
            if tensor and isinstance(tensor.node, Const) and tensor.node._literal_of == self._serial
        }
        numbers = {**numbers, **{index: value for index, (value, _) in earlier.items()}}
        for index, value in numbers.items():
            try:
                dtype = literals.dtype_for(self._prototype.inputs, index, numbers, inputs)
                if index in earlier and earlier[index][1] == dtype:
                    continue
                constant = Const(value, dtype=dtype)
            except Error as error:
                error._add_context(f"input {port_at(self._prototype.inputs, index).name!r}")
                raise
            constant._literal, constant._literal_of = (value, dtype), self._serial
            yield index, constant

    def _retype_literals(self) -> None:
        """The engine calls this before it infers a node that `_has_literals`."""
        try:
            self._give_inputs({})
        except Error as error:
            self._blame(error)
            raise

    def _give_attribute(self, name: str, value: Any) -> None:
        spec = self._prototype.attributes.get(name)
        if not (spec and (value is None or spec.takes_body(value))):
            value = _core.check_attribute(self, name, attributes.from_user(spec, value) if spec else value)
            self._check_attribute(name, value)
        self._store_attribute(name, value)

    @staticmethod
    def _check_attribute(name: str, value: Any) -> None:
        """For the limits that a user's operator sets."""

    def _count_outputs(self) -> None:
        ports = self._prototype.outputs
        count = attributes.implied_output_count(self._prototype, self) if ports[-1].dynamic else None
        if count is not None:
            self._resize(True, len(ports) - 1 + count)

    # What the setters call. One that is refused changes nothing.

    def _set_input(self, index: int, source: Any, output: int | str | None = None) -> Self:
        try:
            self._give_inputs({index: source if output is None else as_tensor(source, output)})
        except Error as error:
            self._blame(error)
            raise
        self._count_outputs()
        return self

    def _set_attribute(self, name: str, value: Any) -> Self:
        try:
            self._give_attribute(name, value)
        except Error as error:
            self._blame(error)
            raise
        self._count_outputs()
        return self

    def _create_items(self, is_output: bool, count: int) -> Self:
        if not isinstance(count, int | np.integer) or count < 0:
            raise ModelError(f"{self._context}: a count is an integer from 0 up, not {count!r}")
        ports = self._prototype.outputs if is_output else self._prototype.inputs
        self._resize(is_output, len(ports) - 1 + int(count))
        return self

    def _item_index(self, is_output: bool, item: int) -> int:
        side, ports = ("output", self._prototype.outputs) if is_output else ("input", self._prototype.inputs)
        count = (self._output_count if is_output else self._input_count) - (len(ports) - 1)
        if not 0 <= item < count:
            raise ModelError(
                f"{self._context}: dynamic {side} {ports[-1].name!r} has {count} items, so no item {item}; "
                f"create_dynamic_{side}_{ports[-1].name}(count) sets their number"
            )
        return len(ports) - 1 + item

    def _declare(self, is_output: bool, index: int, shape: Any, dtype: Any, format: str | None) -> Self:
        try:
            fact = attributes.redeclare(self._declared(is_output, index), shape, dtype, format)
        except Error as error:
            self._blame(error)
            raise
        self._store_declaration(is_output, index, fact)
        return self


class Data(Node):
    """An input of a graph.

    A size in `shape` is an integer, a symbol's name, or -1 if unknown; the shape is None if even the rank is.
    A shape that is shorter than `format` is padded as `infershape.expand_to_format` does. `index`, if given,
    must be the input's position in the graph. `kind` may also be "sequence".
    """

    _prototype, _op = DATA, (DATA.handle, 1)
    _is_source = True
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
        self.index = index
        if kind not in ("tensor", "sequence"):
            raise ModelError(f"{self._context}: kind is 'tensor' or 'sequence', not {kind!r}")
        self._store_declaration(True, 0, _core.declare(None, None, "ND", kind, optional))
        self._declare(True, 0, shape, dtype, format)

    @classmethod
    def _of(cls, name: str, declared: _core.Fact) -> Self:
        node = cls(name)
        node._store_declaration(True, 0, declared)
        return node

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        given = {} if self.index is None else {"index": self.index}
        return cast(MutableMapping[str, Any], MappingProxyType(given))

    def set_attr_index(self, index: int) -> Self:
        self.index = index
        return self

    def update_output_desc_y(
        self, *, shape: Any = None, dtype: Any = None, format: str | None = None
    ) -> Self:
        """Changes the parts of the input's type that are given."""
        return self._declare(True, 0, shape, dtype, format)

    update_input_desc_x = update_output_desc_y


class Const(Node):
    """A constant: a copy of `value`. Python's floats become float32 and its integers int64.

    The value comes first, or the name does, as for Data. `shape` reshapes the value. A shape that is shorter
    than `format` is padded as `infershape.expand_to_format` does.
    """

    _prototype, _op = CONST, (CONST.handle, 1)
    _is_source = True
    _wanted: tuple[Any, str] = None, "ND"  # The dtype and the format of any value that it is given.
    # If it stands for Python's numbers: those with their dtype, and the serial of the node that they follow.
    _literal: tuple[Any, str | None]
    _literal_of: int | None = None

    def __init__(
        self,
        first: Any = None,
        /,
        name: Any = None,
        dtype: Any = None,
        format: str = "ND",
        *,
        value: Any = None,
        shape: Any = None,
    ) -> None:
        if isinstance(first, str) and not isinstance(name, str) and (name is not None or value is not None):
            name, first = first, name
        if first is not None and value is not None:
            raise ModelError("a Const's value is given twice")
        value = first if value is None else value
        self._start(name)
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
        fact = attributes.constant(value, *self._wanted)
        self._literal_of = None
        self._store_value(fact)
        return self

    def update_output_desc_y(
        self, *, shape: Any = None, dtype: Any = None, format: str | None = None
    ) -> Self:
        """Reshapes or converts the value, or says what its axes mean."""
        self._wanted = self._wanted[0] if dtype is None else dtype, format or self._wanted[1]
        value = self.value
        if value is None:
            return self
        try:
            value = value if shape is None else value.reshape(shape)
        except (TypeError, ValueError):
            raise ShapeError(f"{self._context}: its shape {value.shape} cannot become {shape}") from None
        return self.set_attr_value(value)


@cache
def class_of(prototype: Prototype) -> type[Node]:
    """The class whose instances are the operator's nodes."""
    if prototype in (DATA, CONST):
        return Data if prototype is DATA else Const
    return type(prototype.name, (Node,), setters.class_members(prototype))


def _is_pair(value: object) -> bool:
    """Whether it is a node and one of its outputs."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return isinstance(value[0], Node) and isinstance(value[1], int | np.integer | str)


def _is_list_of_tensors(value: object) -> bool:
    if not isinstance(value, list | tuple | Named) or _is_pair(value):
        return False
    return any(isinstance(item, Operand | np.ndarray) for item in value)


def as_tensor(value: Any, output: int | str | None = None) -> Tensor:
    """A tensor, a node's output, or a new constant."""
    if _is_pair(value):
        value, output = value
    if isinstance(value, Node) and output is not None:
        return value._output(output)
    if output is not None:
        raise ModelError(f"output {output!r} is asked of something that is not a node")
    tensor: Tensor = (value if isinstance(value, Operand) else Const(value))._tensor()
    return tensor
