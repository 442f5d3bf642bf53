"""Graphs of one node, for asking an engine about that node alone."""

from collections.abc import Sequence
from typing import Any

from tolva import _core
from tolva._graph.copying import copy_nodes, stand_in
from tolva._graph.graph import Graph
from tolva._graph.node import Const, Data, Node, Tensor


def alone(node: Node) -> Graph:
    """A graph of one node, which has no bodies, and its constants."""
    sources = dict.fromkeys(node._sources())
    cuts = {tensor: stand_in(tensor.name, tensor) for tensor in sources if not isinstance(tensor.node, Const)}
    tensors = {tensor: cut._tensor() for tensor, cut in cuts.items()}
    copy_nodes([*(tensor.node for tensor in sources if tensor not in cuts), node], tensors, Graph)
    return Graph(node.name, cuts.values(), [tensors[tensor] for tensor in node._outputs if tensor._kept])


def on_arrays(node: Node, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Graph:
    """A graph of one node, which has no bodies, that takes such arrays for each input that is present."""
    cuts = [Data(f"input {place}", array.shape, array.dtype) for place, array in enumerate(inputs)]
    present = [index for index, tensor in enumerate(node._inputs) if tensor]
    copy = node._copy()
    copy._precision = 0
    _core.connect(*[(copy, index, cut._tensor()) for index, cut in zip(present, cuts, strict=True)])
    return Graph(node.name, cuts, [copy._outputs[tensor._index] for tensor in outputs])
