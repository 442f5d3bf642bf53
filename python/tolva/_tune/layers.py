"""Dividing a model into layers: nodes that change their form together, so that no fusion is torn apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tolva._graph.graph import Graph
from tolva._graph.node import Node, Tensor
from tolva._runtime.plan import Step
from tolva._tune.products import Array, constant_of, is_standard, operand

# Operators that multiply, and the inputs that may be their weights.
_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "MatMul", "Gemm", "MatMulNBits"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
    "Einsum": (0, 1),
}
_LEAST_TABLE_ELEMENTS = 4096
# Fewer layers of one shape are no repeated block, and are best grouped with their neighbours.
_LEAST_REPEATS = 3


@dataclass(eq=False)
class Layer:
    """One step that multiplies or looks up, and the light steps that follow it.

    `heavy` names the nodes that do that work, `fused` all the nodes of that step, and `nodes` those of the
    light steps too. A plan does not show the steps of a body, so there each heavy node makes a layer, and
    `outer` names the If or Loop whose time they share.
    """

    type: str
    heavy: list[str]
    fused: list[str]
    nodes: list[str]
    weight_shapes: tuple[tuple[int, ...], ...] = ()
    weight_bytes: int = 0
    outer: str | None = None
    weight_names: tuple[str, ...] = ()

    @property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.weight_shapes))

    @property
    def name(self) -> str:
        return (self.heavy or self.nodes)[0]


def _as_stored(tensor: Tensor) -> Tensor:
    """A file may hold a weight in 16 bits, and widen it."""
    return operand(tensor.node, 0) if is_standard(tensor.node, "Cast") else tensor


def _weights_of(node: Node) -> list[tuple[str, Array]]:
    looks_up = node.type == "Gather"
    stored = (_as_stored(operand(node, at)) for at in ((0,) if looks_up else _WEIGHTS.get(node.type, ())))
    found = ((tensor.name, constant_of(tensor)) for tensor in stored)
    least = _LEAST_TABLE_ELEMENTS if looks_up else 1
    return [(name, own) for name, own in found if own is not None and own.ndim >= 2 and own.size >= least]


def _is_heavy(node: Node) -> bool:
    is_product = node.type in _WEIGHTS and (node.type != "Einsum" or len(node._inputs) == 2)
    return is_product or "Attention" in node.type or (node.type == "Gather" and bool(_weights_of(node)))


def _add_step(
    layers: list[Layer], nodes: Sequence[Node], fed: Collection[str], kind: str = "", outer: str | None = None
) -> None:
    names = [node.name for node in nodes]
    if heavy := [node for node in nodes if _is_heavy(node)]:
        weights = [pair for node in heavy for pair in _weights_of(node) if pair[0] not in fed]
        shapes, size = tuple(own.shape for _, own in weights), sum(own.nbytes for _, own in weights)
        kind = "Attention" if "Attention" in kind else heavy[0].type
        heavy_names, weight_names = [node.name for node in heavy], tuple(name for name, _ in weights)
        layers.append(Layer(kind, heavy_names, names, list(names), shapes, size, outer, weight_names))
    elif layers:
        layers[-1].nodes += names
    elif names:
        layers.append(Layer(nodes[0].type, [], [], names, outer=outer))


def find_layers(graph: Graph, steps: Iterable[Step], fed: Collection[str]) -> list[Layer]:
    """`steps` are those of the graph's plan.

    The default of an input that is `fed` is no weight, since no error would show what rounding does to it.
    """
    unclaimed = dict(graph.nodes.items())
    layers: list[Layer] = []
    for step in steps:
        # A view may carry the name of the product that it prepares for.
        own = [unclaimed[name] for name in dict.fromkeys(step.nodes) if name in unclaimed]
        own = [unclaimed.pop(node.name) for node in own if step.kernel != "view" or not _is_heavy(node)]
        for node in own:
            for inner in (inner for body in node._bodies for inner in body._all_nodes()):
                _add_step(layers, [inner], fed, outer=node.name)
        _add_step(layers, own, fed, step.type)
    return layers


def kinds_of(layers: Sequence[Layer]) -> list[Hashable]:
    """Equal for the layers that have the same place in a transformer's blocks."""
    kinds = [(layer.type, layer.weight_shapes) for layer in layers]
    counts = Counter(kinds)
    return [kind if kind[0] != "Conv" and counts[kind] >= _LEAST_REPEATS else None for kind in kinds]


def share_time(layers: Sequence[Layer], steps: Iterable[tuple[Step, float]], shares: Array) -> Array:
    """The seconds of each layer. A step that covers several is divided by their `shares`.

    A step that covers none converts the input of the next.
    """
    owners = defaultdict(list)
    for index, layer in enumerate(layers):
        for name in (*layer.nodes, layer.outer):
            owners[name].append(index)
    seconds = np.zeros(len(layers))
    waiting = 0.0
    for step, own in steps:
        waiting += own
        if covered := sorted({index for name in step.nodes for index in owners[name]}):
            parts = shares[covered] + np.finfo(float).tiny
            seconds[covered] += waiting * (parts / parts.sum())
            waiting = 0.0
    seconds[-1:] += waiting
    return seconds


def kernels_of(layers: Sequence[Layer], steps: Iterable[Step]) -> list[set[Hashable]]:
    """How each layer's heavy nodes run. A form that changes none of that does not apply to the layer."""
    owners = {name: index for index, layer in enumerate(layers) for name in layer.heavy or layer.nodes}
    kernels: list[set[Hashable]] = [set() for _ in layers]
    for step in steps:
        for name in owners.keys() & step.nodes if step.kernel != "view" else ():
            kernels[owners[name]].add((step.type, step.kernel, step.dtype))
    return kernels
