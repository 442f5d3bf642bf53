"""Nodes while a graph is being built or edited.

A node only remembers what it was told, and may be incomplete or wrong between two setters. What can be
checked alone, such as an attribute's value or an input's dtype, is checked when it is set. The rest is the
engine's verifier and inference, which `assembly` runs as soon as a constructor makes a node complete, or
something asks for a shape.
"""

import itertools
import os
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tolva import _core
from tolva._base.arrays import name_of_dtype
from tolva._base.errors import Error, ModelError
from tolva._base.info import Named
from tolva._base.text import listing, printable, suggestion
from tolva._graph import assembly as _assembly
from tolva._graph import attributes as _attributes
from tolva._graph.assembly import clock
from tolva._graph.operand import Operand
from tolva._graph.prototype import AttributeType, Prototype, port_at, slot_names
from tolva._graph.tensor import Tensor

if TYPE_CHECKING:
    from tolva._graph.graph import Graph

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LITERALS = (bool, int, float, list, tuple, range, np.generic)
_DEEPEST_LITERAL = 13  # One more than a tensor's rank can be.
_serials = itertools.count()


class UnknownSetter(ModelError, AttributeError):
    """A setter for an input, an output or an attribute that the operator does not have."""


def _caller() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Node(Operand):
    """A use of an operator. Make one by calling a class of `tolva.ops`.

    Where a tensor is expected, a node with one output stands for that output.
    """

    _prototype: ClassVar[Prototype]
    _is_source: ClassVar[bool] = False

    def __init__(self, /, *inputs: Any, name: str | None = None, **options: Any) -> None:
        self._start(name)
        self._site = _caller()
        try:
            self._take_arguments(inputs, options)
        except Error as error:
            error._add_context(self._context)
            raise
        if inputs or options:
            _assembly.settle([tensor for tensor in self._outputs if tensor._kept] or self._outputs[:1], False)

    def _start(self, name: str | None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a node's name must be a str, not {type(name).__name__}")
        prototype = self._prototype
        self._serial = next(_serials)
        self._name = name or None
        self._name_is_given = bool(name)
        self._site = ("", 0)
        self._opset = prototype.opset
        self._inputs: list[Tensor | None] = [None for port in prototype.inputs if not port.dynamic]
        self._outputs = [
            Tensor(self, index, not port.optional)
            for index, port in enumerate(prototype.outputs)
            if not port.dynamic
        ]
        self._attributes: dict[str, Any] = {}
        self._controls: list[Node] = []
        self._literals: dict[int, Any] = {}  # The inputs that were given as Python's numbers or lists.
        self._literal_dtypes: dict[int, str | None] = {}
        self._declarations: dict[tuple[bool, int], _core.Fact] = {}
        self._precision = (0, False)  # As a converted file asks for; see tv_node.
        self._read_in = -1  # The epoch in which a fact was last derived from this node.

    def _take_arguments(self, inputs: Sequence[Any], options: dict[str, Any]) -> None:
        ports = self._prototype.inputs
        fixed = len(self._inputs)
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
            self._store_attribute(key, value)
        self._inputs += [None] * (max(given, default=-1) + 1 - fixed)
        for index, value in given.items():
            self._store_input(index, value)
        self._complete()

    @property
    def name(self) -> str:
        """The name that it was given; or else the one that a graph gave it, or that it gets now."""
        self._name = self._label
        return self._name

    @property
    def _label(self) -> str:
        return self._name or f"{self.type}_{self._serial}"

    @property
    def _context(self) -> str:
        return f"node '{self._label}' ({self.type})"

    @property
    def type(self) -> str:
        return self._prototype.name

    @property
    def domain(self) -> str:
        return self._prototype.domain

    @property
    def inputs(self) -> Named[Tensor | None]:
        """By position or by the operator's name for the input; None where absent."""
        return Named(slot_names(self._prototype.inputs, len(self._inputs)), self._inputs)

    @property
    def outputs(self) -> Named[Tensor]:
        """By position or by the operator's name for the output."""
        return Named(slot_names(self._prototype.outputs, len(self._outputs)), self._outputs)

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        return _attributes.View(self)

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
        if node not in self._controls:
            self._controls.append(node)
        clock.edits += 1
        return self

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._outputs)

    def __repr__(self) -> str:
        summary = self._outputs[0]._summary() if self._stands_for_first() else ""
        return f"<{printable(self.type)} {self._label!r}{summary}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if isinstance(getattr(type(self), name, None), property) or name.startswith("_"):
                raise AttributeError(name)
            public = [known for known in dir(type(self)) if not known.startswith("_")]
            raise UnknownSetter(f"{self._context} has no {name!r}{suggestion(name, public)}")

    def _stands_for_first(self) -> bool:
        return len(self._outputs) == 1 or self._prototype.has_main_output

    def _tensor(self) -> Tensor:
        if self._stands_for_first():
            return self._outputs[0]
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

    def _bodies(self) -> list["Graph"]:
        return [value for value in self._attributes.values() if _attributes.is_graph(value)]

    def _captures(self) -> list[Tensor]:
        """The outer tensors that its subgraphs use."""
        return list({tensor: None for body in self._bodies() for tensor in body._captured()})

    def _sources(self) -> list[Tensor]:
        present = [tensor for tensor in self._inputs if tensor is not None]
        return present + self._captures() if self._attributes else present

    def _is_complete(self) -> bool:
        ports = self._prototype.inputs
        slots = [*self._inputs, *[None] * (len(ports) - len(self._inputs))]
        for index, tensor in enumerate(slots):
            port = port_at(ports, index)
            if tensor is None and (not port.optional or (port.dynamic and index < len(self._inputs))):
                return False
        specs = self._prototype.attributes.values()
        return all(
            spec.name in self._attributes for spec in specs if spec.required and spec.since <= self._opset
        )

    def _changed(self) -> None:
        clock.edits += 1
        if self._read_in == clock.epoch:
            clock.epoch += 1
        for tensor in self._outputs:
            tensor._epoch = -1

    def _store_input(self, index: int, value: Any, output: int | str | None = None) -> None:
        self._literals.pop(index, None)
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], Node):
            value, output = value
        if isinstance(value, _LITERALS):
            self._literals[index] = _copied(value)
            return
        tensor = self._inputs[index] = None if value is None else as_tensor(value, output)
        fact = tensor and tensor._known_so_far()
        if tensor and fact:
            _core.check_input(self._prototype.handle, index, tensor._label, fact)

    def _literal_dtype(self, index: int) -> str | None:
        """Python's numbers have no dtype, and take the one that their input calls for."""
        ports = self._prototype.inputs
        port = port_at(ports, index)
        usual = _attributes.usual_dtype(self._literals[index], port.dtypes)
        for other, tensor in enumerate(self._inputs):
            if not port.group or port_at(ports, other).group != port.group:
                continue
            if other in self._literals:
                theirs = _attributes.usual_dtype(self._literals[other], port.dtypes)
                usual = theirs if "float" in str(theirs) and "float" not in str(usual) else usual
            elif tensor is not None and (fact := tensor._known_so_far()):
                dtype = fact.info("").dtype
                return usual if dtype is None else name_of_dtype(dtype)
        return usual

    def _retype_literals(self) -> bool:
        dtypes = {index: self._literal_dtype(index) for index in self._literals}
        if dtypes == self._literal_dtypes:
            return False
        self._edit(lambda: None)
        return True

    def _complete(self) -> None:
        """Derives what follows from the inputs and attributes so far."""
        from tolva._graph.sources import Const

        dtypes = {}
        for index, value in self._literals.items():
            try:
                dtypes[index] = self._literal_dtype(index)
                self._inputs[index] = Const(value, dtype=dtypes[index])._tensor()
            except Error as error:
                error._add_context(f"input {port_at(self._prototype.inputs, index).name!r}")
                raise
        self._literal_dtypes = dtypes
        count = _attributes.implied_output_count(self) if self._prototype.outputs[-1].dynamic else None
        if count is not None:
            self._resize_outputs(count)

    def _store_attribute(self, name: str, value: Any) -> None:
        if value is None and name in self._prototype.attributes:
            self._attributes.pop(name, None)
            return
        spec = self._prototype.attributes.get(name)
        if spec is None or spec.type != AttributeType.GRAPH or not _attributes.is_graph(value):
            value = _attributes.from_user(spec, value) if spec else value
            value = _core.check_attribute(self._prototype.handle, self._opset, name, value)
        self._check_attribute(name, value)
        self._attributes[name] = value

    @staticmethod
    def _check_attribute(name: str, value: Any) -> None:
        """For the limits that a user's operator sets."""

    def _resize_outputs(self, count: int) -> None:
        total = len(self._prototype.outputs) - 1 + count
        self._outputs[total:] = []
        self._outputs += [Tensor(self, index) for index in range(len(self._outputs), total)]

    # What the setters of tolva._graph.operator call.

    def _edit(self, store: Any, *arguments: Any) -> Self:
        """Applies one change, or, if it is refused, none."""
        before = list(self._inputs), dict(self._literals), dict(self._attributes)
        try:
            store(*arguments)
            self._complete()
        except Error as error:
            self._inputs, self._literals, self._attributes = before
            error._add_context(self._context)
            raise
        finally:
            self._changed()
        return self

    def _set_attribute(self, name: str, value: Any) -> Self:
        return self._edit(self._store_attribute, name, value)

    def _create_dynamic_inputs(self, count: int) -> Self:
        total = len(self._prototype.inputs) - 1 + self._checked_count(count)
        self._inputs = (self._inputs + [None] * total)[:total]
        self._literals = {index: value for index, value in self._literals.items() if index < total}
        self._changed()
        return self

    def _create_dynamic_outputs(self, count: int) -> Self:
        self._resize_outputs(self._checked_count(count))
        self._changed()
        return self

    def _checked_count(self, count: int) -> int:
        if not isinstance(count, int | np.integer) or count < 0:
            raise ModelError(f"{self._context}: a count is an integer from 0 up, not {count!r}")
        return int(count)

    def _dynamic_slot(self, is_output: bool, item: int) -> int:
        side, ports = ("output", self._prototype.outputs) if is_output else ("input", self._prototype.inputs)
        count = len(self._outputs if is_output else self._inputs) - (len(ports) - 1)
        if not 0 <= item < count:
            raise ModelError(
                f"{self._context}: dynamic {side} {ports[-1].name!r} has {count} items, so no item {item}; "
                f"create_dynamic_{side}_{ports[-1].name}(count) sets their number"
            )
        return len(ports) - 1 + item

    def _declare(self, is_output: bool, index: int, shape: Any, dtype: Any, format: str | None) -> Self:
        self._declarations[is_output, index] = _attributes.redeclare(
            self._declarations.get((is_output, index)), shape, dtype, format
        )
        self._changed()
        return self


def _copied(literal: Any, depth: int = 0) -> Any:
    """A node reads its literals again after each edit, by when the user's lists may have changed."""
    if isinstance(literal, list | tuple) and depth < _DEEPEST_LITERAL:
        return [_copied(item, depth + 1) for item in literal]
    return literal.copy() if isinstance(literal, np.ndarray) else literal


def _is_list_of_tensors(value: object) -> bool:
    if not isinstance(value, list | tuple | Named) or not value:
        return False
    is_pair = isinstance(value, tuple) and isinstance(value[0], Node) and isinstance(value[-1], int | str)
    return not is_pair and any(isinstance(item, Operand | np.ndarray) for item in value)


def as_tensor(value: Any, output: int | str | None = None) -> Tensor:
    """A tensor, a node's output, or a new constant."""
    from tolva._graph.sources import Const

    if isinstance(value, Node) and output is not None:
        return value._output(output)
    if output is not None:
        raise ModelError(f"output {output!r} is asked of something that is not a node")
    return (value if isinstance(value, Operand) else Const(value))._tensor()
