"""Graphs: a choice of inputs and outputs, and with them the nodes that lie between."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from tolva import _core
from tolva._base.errors import ConfigError, Error, InputError, ModelError
from tolva._base.info import Named, TensorInfo, TensorInfos
from tolva._base.mapping import mapped
from tolva._base.text import Table, Tabular, listing, suggestion
from tolva._graph.copying import captured_by, copy_nodes, stand_in
from tolva._graph.drawing import Drawing
from tolva._graph.node import Data, Node, Tensor, as_tensor, class_of
from tolva._graph.operand import Operand
from tolva._graph.prototype import of_handle
from tolva._graph.views import Nodes, Tensors, named_outputs


class Shapes(Tabular, dict[str, TensorInfo]):
    """What is known of each tensor, by name."""

    def __missing__(self, name: str) -> TensorInfo:
        raise KeyError(f"there is no tensor {name!r}{suggestion(name, self)}")

    def _table(self) -> Table:
        return TensorInfos(list(self.values()))._table()


def _each(items: Any) -> list[Any]:
    return [items] if isinstance(items, Operand | str) else list(items)


class Graph(_core.BuilderGraph[Tensor, Node]):
    """A graph that can be inspected, edited, saved, or given to `Model`.

    It holds every node that its outputs depend on, through data or control edges, and sees later edits to
    those nodes. An output is a tensor, a node (for all its outputs) or a (node, output) pair; a mapping gives
    the outputs other names. `captures` is for the body of an If, a Loop or a Scan: the outer tensors it uses.
    """

    def __init__(
        self,
        name: str = "graph",
        inputs: Iterable[Node | Tensor] = (),
        outputs: Node | Tensor | Iterable[Any] | Mapping[str, Any] | None = None,
        *,
        captures: Iterable[Node | Tensor] = (),
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a graph's name comes first, as in Graph('net', inputs, outputs), not {name!r}")
        self.name = name
        self.metadata: dict[str, str] = {}
        self._header: dict[str, str] = {}
        self._set_captures(*dict.fromkeys(tensor._tensor() for tensor in _each(captures)))
        self.set_inputs(inputs)
        if outputs is not None:
            self.set_outputs(outputs)

    @classmethod
    def _of(cls, finished: _core.Graph) -> Self:
        """An editable copy of a graph that the engine holds."""

        def make(op: object) -> Node | Graph:
            return Graph() if op is None else Node.__new__(class_of(of_handle(op)))

        graph = cls.__new__(cls)
        graph.metadata, graph._header = map(dict, graph._adopt(finished, make))
        return graph

    @property
    def name(self) -> str:
        return self._label

    @name.setter
    def name(self, name: str) -> None:
        self._rename(name)

    def set_inputs(self, inputs: Iterable[Node | Tensor]) -> Self:
        """Sets the Data nodes, in the order in which a model takes them."""
        nodes = [item.node if isinstance(item, Tensor) else item for item in _each(inputs)]
        for position, node in enumerate(nodes):
            if not isinstance(node, Data):
                raise ModelError(f"input {position} is {node!r}, but must be a Data node")
        with self._all_or_nothing() as undo:
            undo.callback(self._set_inputs, *self._inputs)
            self._set_inputs(*nodes)
            self._check_new_interface()
        return self

    def set_outputs(self, outputs: Node | Tensor | Iterable[Any] | Mapping[str, Any]) -> Self:
        chosen: list[tuple[Tensor, str | None, _core.Fact | None]]
        if isinstance(outputs, Mapping):
            chosen = [(self._find(item), name, None) for name, item in outputs.items()]
        else:
            chosen = [(tensor, None, None) for item in _each(outputs) for tensor in self._find_all(item)]
        if not chosen:
            raise ModelError(f"graph {self.name!r} needs at least one output")
        before = [(tensor, *self._output_label(index)) for index, tensor in enumerate(self._outputs)]
        with self._all_or_nothing() as undo:
            undo.callback(self._store_outputs, before)
            self._store_outputs(chosen)
            self._check_new_interface()
        return self

    @property
    def inputs(self) -> Named[Tensor]:
        """The tensors that must be fed, by position or by name."""
        self._index(True)
        fed = [node._tensor() for node in self._inputs if node._value is None]
        return Named([tensor.name for tensor in fed], fed)

    @property
    def outputs(self) -> Named[Tensor]:
        self._index(True)
        return Named([name for name, _ in named_outputs(self)], self._outputs)

    @property
    def nodes(self) -> Nodes:
        """The nodes that run, in order, by position or by name. A name also finds a Data or a Const."""
        return Nodes(self)

    @property
    def tensors(self) -> Tensors:
        """Every input, constant and result, by name. A tensor's `node` is what makes it."""
        return Tensors(self)

    def infer_shapes(self, shapes: Mapping[str, Any] | None = None) -> dict[str, TensorInfo]:
        """What is known of every tensor, by name. `shapes` gives inputs other shapes than they declare."""
        self._index(True)
        self._check_interface()
        inputs = {node.name: node for node in (*self._inputs, *self._strays())}
        types = {}
        for name, shape in (shapes or {}).items():
            if name not in inputs:
                known = f"the inputs are {listing(list(inputs))}{suggestion(name, inputs)}"
                raise InputError(f"shapes names {name!r}, but {known}")
            info = inputs[name].info
            types[name] = _core.declare(info.dtype, shape, info.format, info.kind, info.optional)
        return Shapes((info.name, info) for info in self._take_snapshot({}, {}, types).infos())

    def extract(
        self, inputs: Iterable[Node | Tensor | str], outputs: Iterable[Node | Tensor | str]
    ) -> "Graph":
        """A copy of the part that computes `outputs` from `inputs`. Both list tensors or their names."""
        starts, ends = self._find_each(inputs), self._find_each(outputs)
        cuts = [stand_in(name, tensor) for name, tensor in starts]
        tensors = {tensor: cut._tensor() for (_, tensor), cut in zip(starts, cuts, strict=True)}
        try:
            copies = copy_nodes(self._between(tensors, [tensor for _, tensor in ends]), tensors, Graph)
        except KeyError:  # A node reads what no earlier node makes. The check says why.
            self._check()
            raise
        for name, tensor in starts:
            if tensor.node in copies and not tensor.node._is_source:  # It is needed for another output.
                copies[tensor.node]._outputs[tensor._index]._rename(f"{name}/unused")
        part = Graph(self.name, cuts, {name: tensors[tensor] for name, tensor in ends})
        part.metadata, part._header = dict(self.metadata), dict(self._header)
        return part

    def replace(self, old: Node | Tensor | str, new: Any) -> Self:
        """Makes the consumers of `old` read `new`, a tensor or an array. An output keeps its name.

        The nodes that `new` depends on still read `old`, so `replace(t, ops.Relu(t))` inserts a node.
        """
        old, new = self._find(old), self._find(new)
        if not self._has(old):
            raise ModelError(f"{old._label!r} is not a tensor of graph {self.name!r}")
        strays = set(self._strays())
        is_input = isinstance(old.node, Data)
        may_leave = is_input and not self._will_read(new, old)
        with self._all_or_nothing() as undo:
            self._redirect(old, new, undo)
            leaving = old.node if may_leave and not self._uses(old)[0] else None
            self._update_inputs(leaving, new.node, strays, undo)
            if is_input:  # If it was an output too, that has kept its name.
                self._check_names_and_order()
            self._check()
        return self

    def to_onnx(self) -> bytes:
        """The graph as a serialised ONNX model, at the lowest opset that expresses it."""
        return self._finished().to_onnx()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the nodes as they are to an `.onnx` or a `.tolva` file, whole or not at all."""
        suffix = os.path.splitext(os.fspath(path))[1].lower()
        if suffix not in (".onnx", ".tolva"):
            raise ConfigError(f"cannot tell the format of {os.fspath(path)!r}; end it with .onnx or .tolva")
        self._finished().save(path, suffix == ".tolva")

    def draw(self, plan: Any = None, *, color: str = "device") -> Drawing:
        """A picture for a notebook. With a model's plan, nodes are coloured by "device" or by "precision"."""
        try:
            infos = self.infer_shapes()
        except Error:
            infos = {}  # A graph that is wrong is the one most worth looking at.
        return Drawing(self.name, self.nodes, self.inputs, self.outputs, infos, plan, color)

    def _repr_html_(self) -> str:
        return self.draw()._repr_html_()

    def __repr__(self) -> str:
        sides = f"inputs {listing(self.inputs.keys())}; outputs {listing(self.outputs.keys())}"
        return f"<Graph {self.name!r}: {len(self.nodes)} nodes; {sides}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Reading ONNX would pass the nodes through the users' adapters again, and would stop at 2 GB.
        return load, (self._finished().to_container(),)

    def _finished(self) -> _core.Graph:
        """A copy for the engine, which later edits do not reach."""
        self._index(True)
        self._check_interface()
        return self._take_snapshot(self.metadata, self._header)

    def _snapshot(self) -> object:
        return self._finished()._snapshot()

    def _all_nodes(self) -> Iterator[Node]:
        """Those of the bodies too."""
        for node in self.nodes:
            yield node
            for body in node._bodies:
                yield from body._all_nodes()

    # Finding tensors.

    def _find(self, item: Any) -> Tensor:
        if not isinstance(item, str):
            return as_tensor(item)
        if tensor := self._find_tensor(item):
            return tensor
        tensors = self.tensors.copy()
        if made := [name for name, tensor in tensors.items() if tensor.node.name == item]:
            raise ModelError(f"{item!r} is a node and not a tensor; it makes {listing(made)}")
        raise ModelError(f"graph {self.name!r} has no tensor {item!r}{suggestion(item, tensors)}")

    def _find_all(self, item: Any) -> Sequence[Tensor]:
        if isinstance(item, Node) and item._output_count and not item._main_output:
            return item._outputs
        return [self._find(item)]

    def _find_each(self, items: Any) -> list[tuple[str, Tensor]]:
        """Tensors of this graph, with the names by which they were asked for."""
        self._index(True)
        found = [(item, tensor) for item in _each(items) for tensor in self._find_all(item)]
        for _, tensor in found:
            if not self._has(tensor.node):
                raise ModelError(f"{tensor.name!r} is not a tensor of graph {self.name!r}")
        return [(item if isinstance(item, str) else tensor.name, tensor) for item, tensor in found]

    def _between(self, starts: Mapping[Tensor, Tensor], ends: Sequence[Tensor]) -> list[Node]:
        """The nodes that compute `ends` from `starts`, in order."""
        sources, nodes = self._sources(), self._nodes()
        computable = {node for node in sources if node._value}
        for node in nodes:
            if all(tensor in starts or tensor.node in computable for tensor in node._sources()):
                computable.add(node)
        needed = {tensor.node for tensor in ends if tensor not in starts}
        for node in reversed(nodes):
            if node in needed:
                needed.update(tensor.node for tensor in node._sources() if tensor not in starts)
                # A control edge from the part that is cut away goes with it.
                needed.update(computable.intersection(node._controls))
        outer = [*(node._tensor() for node in sources if not node._value), *self._captures]
        if missing := [tensor.name for tensor in outer if tensor.node in needed and tensor not in starts]:
            raise ModelError(f"the outputs also depend on {listing(missing)}, which must be among the inputs")
        return [node for node in (*sources, *nodes) if node in needed]

    # Edits.

    @contextmanager
    def _all_or_nothing(self) -> Iterator[ExitStack]:
        """Each step leaves on the stack what takes it back. The nodes are sorted now, and not in between."""
        if self._output_count:
            self._index(True)
        with ExitStack() as undo:
            yield undo
            undo.pop_all()

    def _store_outputs(self, outputs: Sequence[tuple[Tensor, str | None, _core.Fact | None]]) -> None:
        self._set_outputs(*[tensor for tensor, _, _ in outputs])
        for index, (_, name, declared) in enumerate(outputs):
            self._label_output(index, name, declared)

    def _redirect(self, old: Tensor, new: Tensor, undo: ExitStack) -> None:
        edges = []
        for user, index in zip(*self._uses(old, new), strict=True):
            if isinstance(user, Node) and index >= user._input_count:
                for body in user._bodies:
                    body._recapture(old, new, undo)
                continue
            if user is self:
                name, declared = self._output_label(index)
                undo.callback(self._label_output, index, name, declared)
                self._label_output(index, name or old.name, None)
            edges.append((user, index))
        undo.callback(_core.connect, *[(*edge, old) for edge in edges])
        _core.connect(*[(*edge, new) for edge in edges])

    def _will_read(self, new: Tensor, old: Tensor) -> bool:
        """Whether `new` is `old`, or leads to it through nodes that the graph does not have yet."""
        pending, seen = [new], set()
        while pending:
            tensor = pending.pop()
            if tensor is old:
                return True
            if tensor.node not in seen and not self._has(tensor.node):
                seen.add(tensor.node)
                pending += tensor.node._sources()
        return False

    def _update_inputs(self, leaving: Node | None, new: Node, strays: set[Node], undo: ExitStack) -> None:
        """Drops the input that was replaced, and adds the new Data. A body captures those instead."""
        added = [node for node in self._strays() if not (self._is_body or node in strays or node._value)]
        if not added and leaving is None:
            return
        inputs = self._inputs
        undo.callback(self._set_inputs, *inputs)
        heirs = [new] if isinstance(new, Data) and new not in set(inputs) else []
        inputs = [kept for node in inputs for kept in (heirs if node is leaving else [node])]
        self._set_inputs(*dict.fromkeys([*inputs, *added]))
        self._check_names_and_order()

    def _recapture(self, old: Tensor, new: Tensor, undo: ExitStack) -> None:
        if new is old or old not in set(captured_by(self)):
            return
        both = dict.fromkeys([*self._captures, new])
        undo.callback(self._set_captures, *self._captures)
        self._set_captures(*both)
        self._redirect(old, new, undo)
        undo.callback(self._set_captures, *both)
        self._set_captures(*[tensor for tensor in both if tensor is not old])

    # Checks of the inputs and outputs. The engine checks what lies between.

    def _check_new_interface(self) -> None:
        # Without inputs it may yet get some, or be a branch that captures what it uses.
        if self._output_count and self._inputs:
            self._check_interface()
        else:
            self._check_names_and_order()
        if self._output_count:
            self._check()

    def _check_interface(self) -> None:
        if not self._output_count:
            raise ModelError(f"graph {self.name!r} has no outputs; call set_outputs")
        self._check_names_and_order()
        for node in self._strays():
            if node._value is None:
                raise ModelError(
                    f"{node._context} is used, but left out of the inputs of graph {self.name!r}, which are "
                    f"{listing([node.name for node in self._inputs])}"
                )

    def _check_names_and_order(self) -> None:
        seen = set()
        for position, node in enumerate(self._inputs):
            if node in seen:
                raise ModelError(f"{node._context} is listed twice among the inputs")
            if node.attrs.get("index", position) != position:
                raise ModelError(
                    f"{node._context} has index {node.attrs['index']}, but is input {position} of "
                    f"graph {self.name!r}; list the inputs in the order of their indices"
                )
            seen.add(node)
        if self._output_count:
            self._index(False)
        owners = {node._label: node._tensor() for node in self._inputs}
        for index, (name, tensor) in enumerate(named_outputs(self)):
            if owners.setdefault(name, tensor) is not tensor and self._output_label(index)[0]:
                raise ModelError(
                    f"output {name!r} of graph {self.name!r} has the name of another input or output"
                )


def load(source: Any, *, mmap: bool = False) -> Graph:
    """Reads a model without compiling it: a path, bytes or an `onnx.ModelProto`, in ONNX or `.tolva`.

    The weights are read into memory, unless `mmap` leaves them in a file that nobody may then write into.
    """
    return Graph._of(mapped(source) if mmap else _core.load_graph(source))
