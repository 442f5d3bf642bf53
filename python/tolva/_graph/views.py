"""Views of a graph's nodes and tensors, which follow its edits. Finding one takes no walk over the graph."""

import operator
from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any, overload

from tolva import _core
from tolva._base.read_only import refuse
from tolva._base.text import listing, suggestion
from tolva._graph.node import Node, Tensor

_Graph = _core.BuilderGraph[Tensor, Node]


def named_outputs(graph: _Graph) -> list[tuple[str, Tensor]]:
    return [(graph._output_label(i)[0] or tensor.name, tensor) for i, tensor in enumerate(graph._outputs)]


class Nodes(Sequence[Node]):
    """A graph's nodes in an order in which they can run, by position or by name.

    A loop goes over those that the graph had when it began, so it may edit the graph.
    """

    def __init__(self, graph: _Graph) -> None:
        self._graph = graph

    @overload
    def __getitem__(self, key: int | str) -> Node: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[Node, ...]: ...
    def __getitem__(self, key: int | str | slice) -> Node | tuple[Node, ...]:
        """Data and Const do not run, so they are found by name alone."""
        if isinstance(key, slice):
            return tuple(map(self._graph._node_at, range(len(self))[key]))
        if isinstance(key, str):
            if node := self._graph._find_node(key):
                return node
            raise KeyError(f"{key!r} is not among {listing(self.keys())}{suggestion(key, self.keys())}")
        count = len(self)
        if not -count <= operator.index(key) < count:
            raise IndexError(f"the graph has {count} nodes, so none at position {key}")
        return self._graph._node_at(operator.index(key) % count)

    def __len__(self) -> int:
        return self._graph._node_count()

    def __iter__(self) -> Iterator[Node]:
        return iter(self.values())

    def __reversed__(self) -> Iterator[Node]:
        return reversed(self.values())

    def __contains__(self, key: object) -> bool:
        node = self._graph._find_node(key) if isinstance(key, str) else key
        return isinstance(node, Node) and not node._is_source and self._graph._has(node)

    def __repr__(self) -> str:
        return f"<{len(self)} nodes: {listing(self.keys())}>"

    def keys(self) -> list[str]:
        return [node.name for node in self]

    def values(self) -> list[Node]:
        return self._graph._nodes()

    def items(self) -> list[tuple[str, Node]]:
        return [(node.name, node) for node in self]

    def get(self, name: str, default: Node | None = None) -> Node | None:
        node = self._graph._find_node(name)
        return default if node is None or node._is_source else node


class Tensors(Mapping[str, Tensor]):
    """Every input, constant and result of a graph, by name. A loop over them may edit the graph."""

    def __init__(self, graph: _Graph) -> None:
        self._graph = graph

    def __getitem__(self, name: str) -> Tensor:
        if tensor := self._graph._find_tensor(name):
            return tensor
        raise KeyError(name)

    def copy(self) -> dict[str, Tensor]:
        graph = self._graph
        nodes = dict.fromkeys([*graph._inputs, *graph._sources(), *graph._nodes()])
        found = {t._label: t for node in nodes for t in node._outputs if t._kept or graph._has(t)}
        return found | dict(named_outputs(graph))

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.copy())

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.copy(), **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self.copy()}

    def keys(self) -> KeysView[str]:
        return self.copy().keys()

    def items(self) -> ItemsView[str, Tensor]:
        return self.copy().items()

    def values(self) -> ValuesView[Tensor]:
        return self.copy().values()

    __copy__ = copy
    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = refuse
