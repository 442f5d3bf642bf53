"""Finding the nodes whose weights can become int8."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolva._base.errors import ConfigError
from tolva._base.text import suggestion
from tolva._graph import editing as _editing
from tolva._graph.graph import Graph
from tolva._graph.node import Node
from tolva._graph.sources import Const, Source
from tolva._graph.tensor import Tensor

Array = NDArray[Any]

# A smaller table is not worth its rounding error.
_LEAST_TABLE_ELEMENTS = 1 << 14


@dataclass(frozen=True, eq=False)
class Layer:
    """A product, or a Gather from a table. Its weights have a scale for each index of `axis`."""

    node: Node
    weights: Tensor
    axis: int

    @property
    def is_table(self) -> bool:
        return self.node.type == "Gather"

    @property
    def data(self) -> Tensor:
        return operand(self.node, 0)


def operand(node: Node, index: int) -> Tensor:
    tensor = node._inputs[index]
    assert tensor is not None
    return tensor


def is_standard(node: Node, *types: str) -> bool:
    return node.type in types and not node.domain


def constant_of(tensor: Tensor | None) -> Array | None:
    """Looks through what exporters put between a weight and its user."""
    if tensor is None:
        return None
    node = tensor.node
    if isinstance(node, Source):
        return None if node._value is None else np.asarray(node._value.value())
    if is_standard(node, "Constant") and "value" in node._attributes:
        return np.asarray(node.attrs["value"])
    value = constant_of(node._inputs[0]) if is_standard(node, "Identity", "Transpose") else None
    return (
        value.transpose(node.attrs.get("perm")) if value is not None and node.type == "Transpose" else value
    )


def bias_of(node: Node) -> Tensor | None:
    return node._inputs[2] if is_standard(node, "Conv", "Gemm") else None


def find_users(graph: Graph) -> dict[Tensor, list[Node | None]]:
    """Who reads each tensor. None stands for the graph's caller."""
    users: dict[Tensor, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node._sources():
            users[tensor].append(node)
    for tensor in graph.outputs:
        users[tensor].append(None)
    return users


def find_excluded(graph: Graph, exclude: Iterable[str]) -> set[Node]:
    nodes = graph.nodes
    excluded: set[Node] = set()
    for rule in [exclude] if isinstance(exclude, str) else exclude:
        if not isinstance(rule, str):
            raise ConfigError(f"exclude lists names, globs and types, not {rule!r}")
        named = [node for node in nodes if rule in (node.name, f"type:{node.type}")]
        found = named or [node for node in nodes if fnmatchcase(node.name, rule)]
        if not found:
            known = [*nodes.keys(), *(f"type:{node.type}" for node in nodes)]
            raise ConfigError(f"exclude has {rule!r}, which matches no node{suggestion(rule, known)}")
        excluded.update(found)
    return excluded


def _fold_batch_norm(conv: Node, norm: Node) -> bool:
    given = [constant_of(tensor) for tensor in (conv._inputs[1], *norm._inputs[1:], bias_of(conv)) if tensor]
    arrays = [array for array in given if array is not None and array.dtype == np.float32]
    if len(arrays) < len(given) or arrays[1].ndim != 1:
        return False
    weights, scale, offset, mean, variance, *bias = arrays
    factor = scale / np.sqrt(variance.astype(np.float64) + norm.attrs["epsilon"])
    folded = weights * factor.reshape(-1, *[1] * (weights.ndim - 1)), (sum(bias) - mean) * factor + offset
    for index, (array, role) in enumerate(zip(folded, ("weights", "bias"), strict=True), 1):
        conv._inputs[index] = Const(array.astype(np.float32), f"{conv.name}/{role}")._tensor()
    return True


def fold_batch_norms(graph: Graph, excluded: set[Node]) -> None:
    """Afterwards the weights could no longer take them in, and they would split the integer steps."""
    users = find_users(graph)
    for norm in graph.nodes:
        if not is_standard(norm, "BatchNormalization") or norm.attrs.get("training_mode"):
            continue
        source, (result, *statistics) = operand(norm, 0), norm._outputs
        if (
            is_standard(source.node, "Conv")
            and users[source] == [norm]
            and excluded.isdisjoint((norm, source.node))
            and not any(tensor._kept for tensor in statistics)
            and all(user is not None and not user._bodies() for user in users[result])
            and _fold_batch_norm(source.node, norm)
        ):
            source._name = result.name
            for user in filter(None, users[result]):
                user._inputs = [source if tensor is result else tensor for tensor in user._inputs]
    _editing.start_epoch()


def _channel_axis(node: Node, weights: Array, static: bool) -> int | None:
    if node.type == "Conv":
        # Finding a range at run time would cost a depthwise convolution more than integers save it.
        return 0 if static or weights.shape[1] > 1 or node.attrs["group"] == 1 else None
    if weights.ndim != 2:
        return None
    if node.type == "Gather":
        return 1 if node.attrs["axis"] == 0 and weights.size >= _LEAST_TABLE_ELEMENTS else None
    return 0 if node.attrs.get("transB") else 1


def find_layers(graph: Graph, excluded: set[Node], static: bool) -> list[Layer]:
    layers = []
    for node in graph.nodes:
        if node in excluded or not is_standard(node, "Conv", "MatMul", "Gemm", "Gather"):
            continue
        tensor = operand(node, 0 if node.type == "Gather" else 1)
        weights = constant_of(tensor)
        if (
            weights is None
            or weights.dtype != np.float32
            or not weights.size
            or not np.isfinite(weights).all()
        ):
            continue
        axis = _channel_axis(node, weights, static)
        if axis is not None:
            layers.append(Layer(node, tensor, axis))
    return layers
