"""Copies of nodes, on other tensors than the originals read."""

from collections.abc import Callable, Iterable, Mapping

from tolva import _core
from tolva._graph import attributes
from tolva._graph.node import Data, Node, Tensor

Body = _core.BuilderGraph[Tensor, Node]


def stand_in(name: str, tensor: Tensor) -> Data:
    """An input of the tensor's type."""
    return Data._of(name, attributes.redeclare(tensor._fact(True), None, None, None))


def captured_by(body: Body) -> list[Tensor]:
    """The outer tensors that it uses: those that it was told of, and the Data that are not its inputs."""
    return [*body._captures, *(node._tensor() for node in body._strays())]


def copy_nodes(
    nodes: Iterable[Node], tensors: dict[Tensor, Tensor], new_graph: Callable[[], Body]
) -> dict[Node, Node]:
    """`nodes` are in order. `tensors` says what stands for each tensor, and gains the new ones."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        copy = copies[node] = node._copy()
        for name in node._attribute_names if node._bodies else ():
            if (body := node._attribute(name)) in node._bodies:
                copy._store_attribute(name, _copy_body(body, tensors, new_graph))
        _core.connect(
            *[(copy, index, tensors[tensor]) for index, tensor in enumerate(node._inputs) if tensor]
        )
        copy._set_controls(*[copies[earlier] for earlier in node._controls if earlier in copies])
        for tensor, new in zip(node._outputs, copy._outputs, strict=True):
            tensors.setdefault(tensor, new)
    return copies


def _copy_body(body: Body, outer: Mapping[Tensor, Tensor], new_graph: Callable[[], Body]) -> Body:
    tensors = {tensor: outer[tensor] for tensor in captured_by(body)}
    copy = new_graph()
    copy._rename(body._label)
    copy._set_captures(*tensors.values())
    sources = [node for node in body._sources() if node._tensor() not in tensors]
    copies = copy_nodes([*sources, *body._nodes()], tensors, new_graph)
    copy._set_inputs(*[copies[node] for node in body._inputs])
    copy._set_outputs(*[tensors[tensor] for tensor in body._outputs])
    for index in range(len(body._outputs)):
        copy._label_output(index, *body._output_label(index))
    return copy
