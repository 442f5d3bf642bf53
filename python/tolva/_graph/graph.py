"""Graphs: a choice of inputs and outputs, and with them the nodes that lie between."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tolva import _core
from tolva._base.errors import ConfigError, Error, InputError, ModelError
from tolva._base.info import Named, TensorInfo, TensorInfos
from tolva._base.read_only import ReadOnlyDict
from tolva._base.text import Table, Tabular, listing, suggestion
from tolva._graph import assembly as _assembly
from tolva._graph import attributes as _attributes
from tolva._graph.assembly import Assembly, clock
from tolva._graph.node import Node, as_tensor
from tolva._graph.operand import Operand
from tolva._graph.sources import Const, Data
from tolva._graph.tensor import Tensor
from tolva._runtime.model import mapped

if TYPE_CHECKING:
    from tolva._graph.drawing import Drawing


class Output(NamedTuple):
    tensor: Tensor
    name: str | None = None  # If it is not the tensor's.
    declared: _core.Fact | None = None


class Contents(NamedTuple):
    """What a graph's outputs lead to, as of a number of edits."""

    edits: int
    nodes: list[Node]
    constants: list[Const]
    strays: list[Data]  # Those that are not among the inputs.


class Nodes(Named[Node]):
    """A graph's nodes in an order in which they can run, by position or by name."""

    def __init__(self, nodes: Sequence[Node], sources: Sequence[Node]) -> None:
        super().__init__([node.name for node in nodes], nodes)
        self._sources = sources

    def _missing(self, name: str) -> Node:
        """Data and Const do not run, so they are found by name alone."""
        found = [node for node in self._sources if node.name == name]
        return found[0] if found else super()._missing(name)

    def __repr__(self) -> str:
        return f"<{len(self)} nodes: {listing(self.keys())}>"


class Shapes(Tabular, dict[str, TensorInfo]):
    """What is known of each tensor, by name."""

    def __missing__(self, name: str) -> TensorInfo:
        raise KeyError(f"there is no tensor {name!r}{suggestion(name, self)}")

    def _table(self) -> Table:
        return TensorInfos(list(self.values()))._table()


def _each(items: Any) -> list[Any]:
    return [items] if isinstance(items, Operand | str) else list(items)


class Graph:
    """A graph that can be inspected, edited, saved, or given to `Model`.

    It holds every node that its outputs depend on, through data or control edges, and sees later edits to
    those nodes. An output is a tensor, a node (for all its outputs) or a (node, output) pair; a mapping gives
    the outputs other names. `captures` is for the body of an If, a Loop or a Scan: the outer tensors it uses.
    """

    def __init__(
        self,
        name: str = "graph",
        inputs: Iterable[Operand] = (),
        outputs: Operand | Iterable[Any] | Mapping[str, Any] | None = None,
        *,
        captures: Iterable[Operand] = (),
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a graph's name comes first, as in Graph('net', inputs, outputs), not {name!r}")
        self.name = name
        self.metadata: dict[str, str] = {}
        self._header: dict[str, str] = {}
        self._inputs: list[Data] = []
        self._outputs: list[Output] = []
        self._captures = [tensor._tensor() for tensor in _each(captures)]
        self._loose_ends: list[Node] = []  # A file's nodes and constants that lead to no output.
        self._cached: Contents | None = None
        self.set_inputs(inputs)
        if outputs is not None:
            self.set_outputs(outputs)

    def set_inputs(self, inputs: Iterable[Operand]) -> Self:
        """Sets the Data nodes, in the order in which a model takes them."""
        nodes: list[Any] = [item.node if isinstance(item, Tensor) else item for item in _each(inputs)]
        for position, node in enumerate(nodes):
            if not isinstance(node, Data):
                raise ModelError(f"input {position} is {node!r}, but must be a Data node")
        return self._change(nodes, self._outputs)

    def set_outputs(self, outputs: Operand | Iterable[Any] | Mapping[str, Any]) -> Self:
        if isinstance(outputs, Mapping):
            chosen = [Output(self._find(item), name) for name, item in outputs.items()]
        else:
            chosen = [Output(tensor) for item in _each(outputs) for tensor in self._find_all(item)]
        if not chosen:
            raise ModelError(f"graph {self.name!r} needs at least one output")
        return self._change(self._inputs, chosen)

    def _change(self, inputs: list[Data], outputs: list[Output]) -> Self:
        before = self._inputs, self._outputs
        self._inputs, self._outputs, self._cached = inputs, outputs, None
        try:
            self._check_order()
            if outputs:
                # Without inputs it may yet get some, or be a branch that captures what it uses.
                self._assemble(self._captures if inputs else self._captured(), infer=True)
        except Error:
            self._inputs, self._outputs, self._cached = *before, None
            raise
        if before[1]:
            clock.epoch += 1  # It may be some node's body.
            clock.edits += 1
        return self

    @property
    def inputs(self) -> Named[Tensor]:
        """The tensors that must be fed, by position or by name."""
        self._contents()
        fed = [node._tensor() for node in self._inputs if node._value is None]
        return Named([tensor.name for tensor in fed], fed)

    @property
    def outputs(self) -> Named[Tensor]:
        self._contents()
        return Named(self._output_names(), [output.tensor for output in self._outputs])

    @property
    def nodes(self) -> Nodes:
        """The nodes that run, in order, by position or by name. A name also finds a Data or a Const."""
        contents = self._contents()
        return Nodes(contents.nodes, [*self._inputs, *contents.constants])

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Every input, constant and result, by name. A tensor's `node` is what makes it."""
        contents = self._contents()
        used = {tensor for node in contents.nodes for tensor in node._sources()}
        nodes = (*self._inputs, *contents.strays, *contents.constants, *contents.nodes)
        found = {t.name: t for node in nodes for t in node._outputs if t._kept or t in used}
        return ReadOnlyDict(found | dict(self.outputs.items()))

    def infer_shapes(self, shapes: Mapping[str, Any] | None = None) -> dict[str, TensorInfo]:
        """What is known of every tensor, by name. `shapes` gives inputs other shapes than they declare."""
        inputs = {node.name: node for node in self._all_inputs()}
        facts: dict[Node, _core.Fact] = {node: _assembly.source_fact(node) for node in inputs.values()}
        for name, shape in (shapes or {}).items():
            if name not in inputs:
                known = f"the inputs are {listing(list(inputs))}{suggestion(name, inputs)}"
                raise InputError(f"shapes names {name!r}, but {known}")
            info = facts[inputs[name]].info(name)
            facts[inputs[name]] = _core.declare(info.dtype, shape, info.format, info.kind, info.optional)
        return Shapes((info.name, info) for info in self._assemble(self._captures, True, facts).infos())

    def extract(self, inputs: Iterable[Operand | str], outputs: Iterable[Operand | str]) -> "Graph":
        """A copy of the part that computes `outputs` from `inputs`. Both list tensors or their names."""
        from tolva._graph import editing as _editing

        return _editing.extract(self, self._find_each(inputs), self._find_each(outputs))

    def replace(self, old: Operand | str, new: Any) -> Self:
        """Points every use of a tensor at another, or at an array. An output of the graph keeps its name.

        The nodes that `new` itself is computed by keep `old`, so `replace(t, ops.Relu(t))` inserts a node.
        """
        from tolva._graph import editing as _editing

        _editing.replace(self, self._find(old), self._find(new))
        return self

    def to_onnx(self) -> bytes:
        """The graph as a serialised ONNX model, at the lowest opset that expresses it."""
        return self._assemble(self._captures).to_onnx()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the nodes as they are to an `.onnx` or a `.tolva` file, whole or not at all."""
        suffix = os.path.splitext(os.fspath(path))[1].lower()
        if suffix not in (".onnx", ".tolva"):
            raise ConfigError(f"cannot tell the format of {os.fspath(path)!r}; end it with .onnx or .tolva")
        self._assemble(self._captures).save(path, suffix == ".tolva")

    def draw(self, plan: Any = None, *, color: str = "device") -> "Drawing":
        """A picture for a notebook. With a model's plan, nodes are coloured by "device" or by "precision"."""
        from tolva._graph.drawing import Drawing

        return Drawing(self, plan, color)

    def _repr_html_(self) -> str:
        return self.draw()._repr_html_()

    def __repr__(self) -> str:
        sides = f"inputs {listing(self.inputs.keys())}; outputs {listing(self.outputs.keys())}"
        return f"<Graph {self.name!r}: {len(self._contents().nodes)} nodes; {sides}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Reading ONNX would pass the nodes through the users' adapters again, and would stop at 2 GB.
        return load, (_core.load_graph(self).to_container(),)

    def _snapshot(self) -> object:
        return self._assemble(self._captures)._snapshot()

    def _output_names(self) -> list[str]:
        return [output.name or output.tensor.name for output in self._outputs]

    def _find(self, item: Any, tensors: Mapping[str, Tensor] | None = None) -> Tensor:
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], Node):
            return as_tensor(*item)
        if not isinstance(item, str):
            return as_tensor(item)
        tensors = tensors or self.tensors
        if item not in tensors:
            made = [name for name, tensor in tensors.items() if tensor.node.name == item]
            if made:
                raise ModelError(f"{item!r} is a node and not a tensor; it makes {listing(made)}")
            raise ModelError(f"graph {self.name!r} has no tensor {item!r}{suggestion(item, tensors)}")
        return tensors[item]

    def _find_each(self, items: Any) -> list[tuple[str, Tensor]]:
        tensors = self.tensors
        listed = [
            part
            for item in _each(items)
            for part in (self._find_all(item) if isinstance(item, Node) else [item])
        ]
        found = [(item, self._find(item, tensors)) for item in listed]
        return [(item if isinstance(item, str) else tensor.name, tensor) for item, tensor in found]

    def _find_all(self, item: Any) -> Sequence[Tensor]:
        if isinstance(item, Node) and item._outputs and not item._stands_for_first():
            return item._outputs
        return [self._find(item)]

    def _contents(self) -> Contents:
        if self._cached is None or self._cached.edits != clock.edits:
            self._cached = self._collect(self._captures)
        return self._cached

    def _collect(self, captures: Sequence[Tensor]) -> Contents:
        outside = set(captures)

        def earlier(node: Node) -> list[Node]:
            return [tensor.node for tensor in node._sources() if tensor not in outside] + node._controls

        def reached() -> list[Node]:
            ends = [output.tensor.node for output in self._outputs if output.tensor not in outside]
            return sorted(_assembly.walk([*ends, *self._loose_ends], earlier), key=lambda node: node._serial)

        found = reached()
        nodes = [node for node in _assembly.walk(found, earlier) if not node._is_source]
        if _assembly.retype_literals(nodes):
            found = reached()
        constants = [node for node in found if isinstance(node, Const)]
        listed = set(self._inputs)
        strays = [node for node in found if isinstance(node, Data) and node not in listed]
        _assembly.give_names(nodes, [*self._inputs, *strays, *constants])
        return Contents(clock.edits, nodes, constants, strays)

    def _captured(self) -> list[Tensor]:
        """The outer tensors that it uses, if it is a body."""
        return [*self._captures, *(node._tensor() for node in self._contents().strays)]

    def _all_inputs(self) -> list[Data]:
        return [*self._inputs, *(node for node in self._contents().strays if node._value is not None)]

    def _check_order(self) -> None:
        seen = set()
        for position, node in enumerate(self._inputs):
            if node in seen:
                raise ModelError(f"{node._context} is listed twice among the inputs")
            if node.index is not None and node.index != position:
                raise ModelError(
                    f"{node._context} has index {node.index}, but is input {position} of "
                    f"graph {self.name!r}; list the inputs in the order of their indices"
                )
            seen.add(node)

    def _check_interface(self) -> None:
        owners = {node.name: node._tensor() for node in self._inputs}
        for name, output in zip(self._output_names(), self._outputs, strict=True):
            if owners.setdefault(name, output.tensor) is not output.tensor and output.name:
                raise ModelError(
                    f"output {name!r} of graph {self.name!r} has the name of another input or output"
                )

    def _add_inputs(self, assembly: Assembly, contents: Contents, facts: Mapping[Node, _core.Fact]) -> None:
        for node in contents.strays:
            if node._value is None:
                raise ModelError(
                    f"{node._context} is used, but left out of the inputs of graph {self.name!r}, which are "
                    f"{listing([node.name for node in self._inputs])}"
                )
        for node in (*self._inputs, *contents.strays):
            if node in facts:
                assembly.add_value(node._tensor(), facts[node], not facts[node].is_constant)
            else:
                assembly.add_value(node._tensor(), node._declared, True, node._value)

    def _add_captures(self, assembly: Assembly, contents: Contents, captures: Sequence[Tensor]) -> bool:
        """They become the last inputs. Returns whether all their types are known."""
        own = (*self._inputs, *contents.constants, *contents.nodes) if captures else ()
        names = {tensor._label for node in own for tensor in node}
        facts = [tensor._fact if tensor._epoch == clock.epoch else None for tensor in captures]
        for tensor, fact in zip(captures, facts, strict=True):
            name = _assembly.unused_name(tensor._label, names)
            names.add(name)
            assembly.add_value(
                tensor, fact and _attributes.redeclare(fact, None, None, None), True, name=name
            )
        return all(facts)

    def _assemble(
        self, captures: Sequence[Tensor], infer: bool = False, facts: Mapping[Node, _core.Fact] | None = None
    ) -> _core.Graph:
        """The engine's graph. `facts` take the place of what inputs declare."""
        if not self._outputs:
            raise ModelError(f"graph {self.name!r} has no outputs; call set_outputs")
        self._check_order()
        if infer:
            _assembly.settle(captures, insist=False)
        contents = self._contents() if captures == self._captures else self._collect(captures)
        assembly = Assembly()
        self._add_inputs(assembly, contents, facts or {})
        infer &= self._add_captures(assembly, contents, captures)
        for constant in contents.constants:
            assembly.add_value(constant._tensor(), _assembly.source_fact(constant))
        assembly.add_nodes(contents.nodes, [output.tensor for output in self._outputs])
        places = {node: place for place, node in enumerate(contents.nodes)}
        edges = [
            places[end]
            for node in contents.nodes
            for earlier in node._controls
            if not earlier._is_source
            for end in (node, earlier)
        ]
        outputs = [
            (name, assembly.positions.get(output.tensor, -1), output.declared)
            for name, output in zip(self._output_names(), self._outputs, strict=True)
        ]
        self._check_interface()
        try:
            return _core.assemble(
                self.name, assembly.values, assembly.nodes, edges, outputs, self.metadata, self._header, infer
            )
        except Error as error:
            _assembly.note_site(error, contents.nodes)
            raise

    def _assemble_body(self, captures: Sequence[Tensor]) -> _core.Graph:
        for node in (*self._inputs, *self._contents().constants, *self._contents().nodes):
            node._read_in = clock.epoch
        return self._assemble(captures)


def load(source: Any, *, mmap: bool = False) -> Graph:
    """Reads a model without compiling it: a path, bytes or an `onnx.ModelProto`, in ONNX or `.tolva`.

    The weights are read into memory, unless `mmap` leaves them in a file that nobody may then write into.
    """
    from tolva._graph import editing as _editing

    return _editing.unpack(mapped(source) if mmap else _core.load_graph(source), [])
