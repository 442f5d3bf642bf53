"""Making graphs out of others: unpacking one that the engine has read, cutting, and replacing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tolva import _core
from tolva._base.errors import Error, ModelError
from tolva._base.text import listing
from tolva._graph import assembly as _assembly
from tolva._graph import attributes as _attributes
from tolva._graph import operator as _operator
from tolva._graph import prototype as _prototype
from tolva._graph.assembly import clock
from tolva._graph.graph import Graph, Output
from tolva._graph.node import Node
from tolva._graph.sources import Const, Data, Source
from tolva._graph.tensor import Tensor


def _blank(kind: type[Node], name: str, opset: int, output_count: int) -> Node:
    node = kind.__new__(kind)
    node._start(name)
    node._opset = opset
    if kind._prototype.outputs[-1].dynamic:
        node._resize_outputs(output_count - len(node._outputs))
    return node


def unpack_node(fields: Sequence[Any], tensors: dict[int, Tensor], names: set[str]) -> Node:
    _, handle, opset, name, inputs, capture_count, outputs, attributes, precision, _ = fields
    node = _blank(_operator.class_of(_prototype.of_handle(handle)), name, opset, len(outputs))
    node._precision = precision
    own = len(inputs) - capture_count
    node._inputs[:own] = [tensors.get(value) for value in inputs[:own]]
    captures = [tensors[value] for value in inputs[own:]]
    node._attributes = {
        key: unpack(value, captures) if isinstance(value, _core.Graph) else value
        for key, value in attributes.items()
    }
    for tensor, output in zip(node._outputs, outputs, strict=False):
        tensor._kept = output is not None
        if output is not None:
            tensor._name = _assembly.unused_name(output[1], names)
            names.add(tensor._name)
            tensors[output[0]] = tensor
    return node


def unpack(source: _core.Graph, captures: Sequence[Tensor]) -> Graph:
    """The last inputs of a body stand for its node's captures."""
    name, inputs, constants, nodes, outputs, metadata, header = source.describe()
    graph = Graph(name, captures=captures)
    graph.metadata, graph._header = dict(metadata), dict(header)
    own = len(inputs) - len(captures)
    tensors = {fields[0]: tensor for fields, tensor in zip(inputs[own:], captures, strict=True)}
    names: set[str] = set()
    made: list[Node] = []
    for number, wanted, declared, value in (*inputs[:own], *constants):
        if number not in tensors:
            made.append(
                (Data if declared else Const)._of(_assembly.unused_name(wanted, names), declared, value)
            )
            tensors[number] = made[-1]._tensor()
            names.add(made[-1].name)
    graph._inputs = [node for node in made if isinstance(node, Data)]
    by_number = {fields[0]: unpack_node(fields, tensors, names) for fields in nodes}
    for fields in nodes:
        by_number[fields[0]]._controls = [by_number[number] for number in fields[-1]]
    graph._outputs = [Output(tensors[number], name, declared) for name, number, declared in outputs]
    needed = {output.tensor.node for output in graph._outputs}
    for node in by_number.values():
        needed.update(node._controls, (tensor.node for tensor in node._sources()))
    graph._loose_ends = [node for node in (*made[own:], *by_number.values()) if node not in needed]
    graph._cached = None
    return graph


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Those of the bodies too."""
    for node in graph.nodes:
        yield node
        for body in node._bodies():
            yield from all_nodes(body)


def _copy_nodes(nodes: Iterable[Node], tensors: dict[Tensor, Tensor]) -> dict[Node, Node]:
    """`nodes` are in order. `tensors` says what stands for each tensor, and gains the new ones."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        if isinstance(node, Source):
            copy: Node = type(node)._of(node.name, node._declared, node._value)
        else:
            copy = _blank(type(node), node.name, node._opset, len(node._outputs))
            copy._inputs = [tensor and tensors[tensor] for tensor in node._inputs]
            copy._controls = [copies[earlier] for earlier in node._controls if earlier in copies]
            copy._declarations, copy._precision = dict(node._declarations), node._precision
            copy._attributes = {
                key: _copy_body(value, tensors) if _attributes.is_graph(value) else value
                for key, value in node._attributes.items()
            }
        for tensor, new in zip(node._outputs, copy._outputs, strict=True):
            new._name, new._kept = tensor._name, tensor._kept
            tensors.setdefault(tensor, new)
        copies[node] = copy
    return copies


def _copy_body(body: Graph, outer: Mapping[Tensor, Tensor]) -> Graph:
    tensors = {tensor: outer[tensor] for tensor in body._captured()}
    copy = Graph(body.name, captures=tensors.values())
    contents = body._contents()
    copies: dict[Node, Any] = _copy_nodes([*body._inputs, *contents.constants, *contents.nodes], tensors)
    copy._inputs = [copies[node] for node in body._inputs]
    copy._outputs = [output._replace(tensor=tensors[output.tensor]) for output in body._outputs]
    copy._cached = None
    return copy


def _computable(graph: Graph, given: Mapping[Tensor, Tensor]) -> set[Node]:
    contents = graph._contents()
    found: set[Node] = {*contents.constants, *(node for node in graph._all_inputs() if node._value)}
    for node in contents.nodes:
        if all(tensor in given or tensor.node in found for tensor in node._sources()):
            found.add(node)
    return found


def extract(
    graph: Graph, inputs: Sequence[tuple[str, Tensor]], outputs: Sequence[tuple[str, Tensor]]
) -> Graph:
    known = set(graph.tensors.values())
    for name, tensor in (*inputs, *outputs):
        if tensor not in known and tensor.node not in graph._contents().nodes:
            raise ModelError(f"{name!r} is not a tensor of graph {graph.name!r}")
    _assembly.settle([tensor for _, tensor in inputs], insist=True)
    cuts = [Data._of(name, _attributes.redeclare(t._known(), None, None, None), None) for name, t in inputs]
    tensors = {tensor: cut._tensor() for (_, tensor), cut in zip(inputs, cuts, strict=True)}
    computable = _computable(graph, tensors)

    def earlier(node: Node) -> list[Node]:
        # A control edge from the part that is cut away goes with it.
        waited_for = [other for other in node._controls if other in computable]
        return [tensor.node for tensor in node._sources() if tensor not in tensors] + waited_for

    needed = set(_assembly.walk([tensor.node for _, tensor in outputs if tensor not in tensors], earlier))
    missing = [node.name for node in graph._inputs if node in needed and node._value is None]
    if missing:
        raise ModelError(f"the outputs also depend on {listing(missing)}, which must be among the inputs")
    contents = graph._contents()
    everything = (*graph._all_inputs(), *contents.constants, *contents.nodes)
    copies = _copy_nodes([node for node in everything if node in needed], tensors)
    for name, tensor in inputs:
        if tensor.node in copies and not tensor.node._is_source:  # It is needed for another of its outputs.
            copies[tensor.node]._outputs[tensor._index]._name = f"{name}/unused"
    part = Graph(graph.name, cuts, {name: tensors[tensor] for name, tensor in outputs})
    part.metadata, part._header = dict(graph.metadata), dict(graph._header)
    return part


def alone(node: Node) -> Graph:
    """A graph of one node, which has no bodies, and its constants."""
    sources = dict.fromkeys(node._sources())
    fed = [tensor for tensor in sources if not isinstance(tensor.node, Const)]
    _assembly.settle(fed, insist=True)
    cuts = [Data._of(t.name, _attributes.redeclare(t._known(), None, None, None), None) for t in fed]
    tensors = {tensor: cut._tensor() for tensor, cut in zip(fed, cuts, strict=True)}
    _copy_nodes([*(tensor.node for tensor in sources if tensor not in tensors), node], tensors)
    return Graph(node.name, cuts, [tensors[tensor] for tensor in node._outputs if tensor._kept])


def on_arrays(node: Node, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Graph:
    """A graph of one node, which has no bodies, that takes such arrays for each input that is present."""
    cuts = [Data(f"input {place}", array.shape, array.dtype) for place, array in enumerate(inputs)]
    tensors = {tensor: tensor for tensor in node._sources()}
    copy = _copy_nodes([node], tensors)[node]
    unused = iter(cuts)
    copy._inputs = [tensor and next(unused)._tensor() for tensor in node._inputs]
    copy._precision = (0, False)
    return Graph(node.name, cuts, [tensors[tensor] for tensor in outputs])


def _redirect(
    graph: Graph, old: Tensor, new: Tensor, spared: set[Node], undo: list[tuple[Any, str, Any]]
) -> None:
    def change(owner: Any, field: str, value: Any) -> None:
        undo.append((owner, field, getattr(owner, field)))
        setattr(owner, field, value)

    for node in graph._contents().nodes:
        if node in spared:
            continue
        for body in node._bodies():
            if old in body._captured():
                _redirect(body, old, new, spared, undo)
                change(body, "_captures", [*(t for t in body._captures if t not in (old, new)), new])
        if old in node._inputs:
            change(node, "_literals", {i: v for i, v in node._literals.items() if node._inputs[i] is not old})
            change(node, "_inputs", [new if tensor is old else tensor for tensor in node._inputs])
    pairs = zip(graph._output_names(), graph._outputs, strict=True)
    change(graph, "_outputs", [Output(new, name) if out.tensor is old else out for name, out in pairs])


def replace(graph: Graph, old: Tensor, new: Tensor) -> None:
    if old not in graph.tensors.values():
        raise ModelError(f"{old._label!r} is not a tensor of graph {graph.name!r}")
    spared = set(_assembly.walk([new.node], lambda node: [tensor.node for tensor in node._sources()]))
    undo: list[tuple[Any, str, Any]] = [(graph, "_inputs", graph._inputs)]
    _redirect(graph, old, new, spared, undo)
    if isinstance(old.node, Data) and old.node not in spared:
        # Another Data takes its place among the inputs; anything else makes it needless.
        successor = [new.node] if isinstance(new.node, Data) and new.node not in graph._inputs else []
        graph._inputs = [
            kept for node in graph._inputs for kept in (successor if node is old.node else [node])
        ]
    try:
        start_epoch()
        added = [node for node in graph._contents().strays if node in spared and node._value is None]
        graph._inputs = [*graph._inputs, *added]
        start_epoch()
        graph._assemble(graph._captures, infer=True)
    except Error:
        for owner, field, value in reversed(undo):
            setattr(owner, field, value)
        start_epoch()
        raise


def start_epoch() -> None:
    """Forgets all that was inferred or collected, after nodes were edited directly."""
    clock.epoch += 1
    clock.edits += 1
