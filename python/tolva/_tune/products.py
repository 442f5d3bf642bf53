"""Finding the nodes whose weights can become int8."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolva._base.errors import ConfigError
from tolva._base.text import suggestion
from tolva._graph.graph import Graph
from tolva._graph.node import Node, Tensor

Array = NDArray[Any]

# A smaller table is not worth its rounding error.
_LEAST_TABLE_ELEMENTS = 1 << 14


@dataclass(frozen=True, eq=False)
class Product:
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

    @property
    def values(self) -> Array:
        values = constant_of(self.weights)
        assert values is not None
        return values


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
    if node._is_source:
        return None if node._value is None else np.asarray(node._value.value())
    if is_standard(node, "Constant") and "value" in node.attrs:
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


def used_defaults(graph: Graph) -> set[Node]:
    """Weights that the file also lists as inputs."""
    users = find_users(graph)
    return {node for node in graph._inputs if node._value and users[node._tensor()]}


def drop_unused(graph: Graph, defaults: set[Node]) -> None:
    """Takes those of `defaults` that an edit has left without a reader out of the graph's inputs."""
    unused = defaults - used_defaults(graph)
    graph._set_inputs(*[node for node in graph._inputs if node not in unused])


def find_excluded(graph: Graph, exclude: Iterable[str]) -> set[str]:
    """The names of the nodes that the rules match."""
    nodes = graph.nodes
    excluded: set[str] = set()
    for rule in [exclude] if isinstance(exclude, str) else exclude:
        if not isinstance(rule, str):
            raise ConfigError(f"exclude lists names, globs and types, not {rule!r}")
        named = [node for node in nodes if rule in (node.name, f"type:{node.type}")]
        found = named or [node for node in nodes if fnmatchcase(node.name, rule)]
        if not found:
            known = [*nodes.keys(), *(f"type:{node.type}" for node in nodes)]
            raise ConfigError(f"exclude has {rule!r}, which matches no node{suggestion(rule, known)}")
        excluded.update(node.name for node in found)
    return excluded


def _einsum_channel_axis(equation: str) -> int | None:
    """For a linear layer on the last axis, such as "bsi,oi->bso"."""
    layer = re.fullmatch(r"([^,]*)(\w),(\w\w)->\1(\w)", equation.replace(" ", ""))
    if layer is None:
        return None
    rows, summed, weights, channels = layer.groups()
    is_linear = summed not in rows + channels and {*weights} == {summed, channels}
    return weights.index(channels) if is_linear else None


def _channel_axis(node: Node, weights: Array, static: bool) -> int | None:
    if node.type == "Conv":
        # Finding a range at run time would cost a depthwise convolution more than integers save it.
        return 0 if static or weights.shape[1] > 1 or node.attrs["group"] == 1 else None
    if weights.ndim != 2:
        return None
    if node.type == "Einsum":
        return _einsum_channel_axis(node.attrs["equation"])
    if node.type == "Gather":
        return 1 if node.attrs["axis"] == 0 and weights.size >= _LEAST_TABLE_ELEMENTS else None
    return 0 if node.attrs.get("transB") else 1


def find_products(graph: Graph, excluded: set[Node], static: bool) -> list[Product]:
    layers = []
    for node in graph.nodes:
        if node in excluded or not is_standard(node, "Conv", "MatMul", "Gemm", "Einsum", "Gather"):
            continue
        if node.type == "Einsum" and len(node._inputs) != 2:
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
            layers.append(Product(node, tensor, axis))
    return layers
