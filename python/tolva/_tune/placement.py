"""Deciding which activations become bytes.

Every product reads bytes. Between convolutions, so does everything that would otherwise make a float copy
necessary: residual additions, pools and concatenations. Around matrix products the rest stays in float32,
since a transformer's residual stream is too uneven for one scale.
"""

from dataclasses import dataclass, field

from tolva._graph.graph import Graph
from tolva._graph.node import Node, Tensor
from tolva._tune.products import Product, constant_of, find_users, is_standard, operand


@dataclass(eq=False)
class Place:
    """A tensor that its `readers` get through QuantizeLinear and DequantizeLinear."""

    tensor: Tensor
    measured: Tensor  # Whose range it has: its own, or that of what it is only moved to.
    readers: list[Node] = field(default_factory=list)


def _is_residual(node: Node, convolutions: set[Node]) -> bool:
    return (
        is_standard(node, "Add")
        and any(tensor.node in convolutions for tensor in node._sources())
        and all(constant_of(tensor) is None for tensor in node._sources())
    )


def place(
    graph: Graph, layers: list[Product], excluded: set[Node], rounds_addends: bool = True
) -> list[Place]:
    """Without `rounds_addends`, a residual is added to a convolution's exact sums.

    That is more exact, but other engines then run that convolution in floats.
    """
    users = find_users(graph)
    products = {layer.node for layer in layers}
    convolutions = {node for node in products if node.type == "Conv"}
    places: dict[tuple[Tensor, Tensor], Place] = {}
    # The tensors that nobody reads but as bytes, and the range that those have.
    bytes_only: dict[Tensor, Tensor] = {}

    def add(tensor: Tensor, measured: Tensor, readers: list[Node | None]) -> None:
        own = places.setdefault((tensor, measured), Place(tensor, measured))
        own.readers += [node for node in readers if node and node not in excluded and not node._bodies]
        if set(own.readers) >= set(users[tensor]):
            bytes_only[tensor] = measured

    for node in reversed(graph.nodes):
        measured = bytes_only.get(node._outputs[0]) if node._outputs and node not in excluded else None
        if node in products:
            data = operand(node, 0)
            add(data, data, users[data] if node in convolutions else [node])
        elif measured is None:
            continue
        elif is_standard(node, "Relu", "Clip") and users[operand(node, 0)] == [node]:
            bytes_only[operand(node, 0)] = measured  # It is fused, and never stored.
        elif is_standard(node, "MaxPool", "Concat") and not any(t._kept for t in node._outputs[1:]):
            # Rounding before these gives just what rounding after them does.
            for tensor in node._sources():
                if users[tensor] == [node]:
                    add(tensor, measured, [node])
        elif _is_residual(node, convolutions):
            own = [t for t in node._sources() if t.node in convolutions and users[t] == [node]]
            exact = own[:1] if not rounds_addends else []
            for tensor in node._sources():
                if tensor not in exact:
                    add(tensor, tensor, users[tensor])
    return list(reversed(places.values()))


def channel_axes(places: list[Place], layers: list[Product]) -> dict[str, int | None]:
    """What calibration must observe: each tensor, with the axis of its channels if a product tells that."""
    axes: dict[Tensor, int] = {}
    for own in sorted(layers, key=lambda own: own.node.type == "Conv"):
        if own.node.type == "Conv":
            axes[own.data] = axes[own.node._tensor()] = 1
        elif not own.node.attrs.get("transA"):
            axes[own.data] = -1
    return {place.measured.name: axes.get(place.measured) for place in places}
