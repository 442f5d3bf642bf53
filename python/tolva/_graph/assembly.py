"""Hands nodes to the engine, as the flat lists that csrc/python/assemble.c reads.

Nothing here recurses along edges, so a graph may be any number of nodes deep. Each tensor caches its inferred
fact together with the epoch. Editing a node from which something has been derived starts a new epoch; adding
to a graph does not, so building one infers each node once.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tolva import _core
from tolva._base.errors import Error, ModelError
from tolva._graph import attributes as _attributes

if TYPE_CHECKING:
    from tolva._graph.node import Node
    from tolva._graph.tensor import Tensor

# From this opset on, a Split into equal parts must say how many there are.
_SPLIT_COUNTS_SINCE = 18


class _Clock:
    epoch = 0
    edits = 0  # Of any kind, to any node.


clock = _Clock()


def walk(roots: Iterable["Node"], earlier: Callable[["Node"], Iterable["Node"]]) -> list["Node"]:
    """All that the roots lead to, each after those it leads to. A cycle is left for the engine to name."""
    seen: set[Node] = set()
    order = []
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(earlier(root)))]
        while stack:
            for node in stack[-1][1]:
                if node not in seen:
                    seen.add(node)
                    stack.append((node, iter(earlier(node))))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def source_fact(node: Any) -> _core.Fact:
    """What is known of a Data or a Const. An input's default holds until it is fed."""
    fact: _core.Fact | None = node._value or node._declared
    if fact is None:
        raise ModelError(f"{node._context}: required attribute 'value' is missing")
    return fact


class Assembly:
    """The lists of values and nodes."""

    def __init__(self) -> None:
        self.positions: dict[Tensor | None, int] = {None: -1}
        self.values: list[tuple[str, _core.Fact | None, bool, _core.Fact | None]] = []
        self.nodes: list[tuple[Any, ...]] = []

    def add_value(
        self,
        tensor: "Tensor",
        fact: _core.Fact | None = None,
        is_input: bool = False,
        default: _core.Fact | None = None,
        name: str | None = None,
    ) -> None:
        self.positions[tensor] = len(self.values)
        self.values.append((name or tensor._label, fact, is_input, default))

    def add_nodes(self, nodes: Sequence["Node"], wanted: Iterable["Tensor"]) -> None:
        """Optional outputs are left out unless they are used or wanted."""
        used = {tensor for node in nodes for tensor in node._sources()}.union(wanted)
        made: dict[Node, list[int]] = {}
        for node in nodes:
            made[node] = []
            for tensor in node._outputs:
                if tensor in self.positions:  # Given from outside, though the node is needed for another.
                    made[node].append(len(self.values) if tensor._kept else -1)
                    self.values += [(f"{tensor._label}/unused", None, False, None)] * tensor._kept
                    continue
                if tensor._kept or tensor in used:
                    self.add_value(tensor)
                made[node].append(self.positions.get(tensor, -1))
        self.nodes += [self._entry(node, made[node]) for node in nodes]

    def _position(self, node: "Node", tensor: "Tensor | None") -> int:
        if tensor not in self.positions:
            raise ModelError(f"{node._context} uses an output that its producer no longer has")
        return self.positions[tensor]

    def _entry(self, node: "Node", outputs: list[int]) -> tuple[Any, ...]:
        inputs = [self._position(node, tensor) for tensor in node._inputs]
        for positions, ports in ((inputs, node._prototype.inputs), (outputs, node._prototype.outputs)):
            while positions and positions[-1] < 0 and not ports[min(len(positions), len(ports)) - 1].dynamic:
                positions.pop()
        attributes = node._attributes
        captures = node._captures() if attributes else []
        if attributes and node._bodies():
            attributes = {
                name: value._assemble_body(captures) if _attributes.is_graph(value) else value
                for name, value in attributes.items()
            }
        if node.type == "Split" and len(inputs) == 1 and node._opset >= _SPLIT_COUNTS_SINCE:
            attributes = attributes | {"num_outputs": attributes.get("num_outputs", len(outputs))}
        inputs += [self._position(node, tensor) for tensor in captures]
        declarations = [(*place, fact) for place, fact in node._declarations.items()]
        edges = inputs, len(captures), outputs
        return (
            node._prototype.handle,
            node._opset,
            node._label,
            *edges,
            attributes,
            declarations,
            node._precision,
        )


def note_site(error: Error, nodes: Sequence["Node"]) -> int:
    """Adds where the node that the error names was made. Returns its position, or 0 if it names none."""
    named = re.match(r"node '(.*?)' \(", str(error))
    for position, node in enumerate(nodes):
        if named and node._label == named[1]:
            if node._site[0]:
                error.add_note(f"The node was made at {node._site[0]}, line {node._site[1]}.")
            return position
    return 0


def _infer(nodes: Sequence["Node"], wanted: Collection["Tensor"], epoch: int) -> None:
    assembly = Assembly()
    inside = set(nodes)
    for node in nodes:
        for tensor in node._sources():
            if tensor.node not in inside and tensor not in assembly.positions and tensor._fact is not None:
                assembly.add_value(tensor, tensor._fact, is_input=not tensor._fact.is_constant)
    assembly.add_nodes(nodes, wanted)
    try:
        facts = _core.infer_values(assembly.values, assembly.nodes)
    except Error as error:
        for node in nodes[: note_site(error, nodes)]:  # These are not at fault, so they may be tried again.
            for tensor in node._outputs:
                tensor._epoch = -1
        raise
    for made, position in assembly.positions.items():
        if made is not None and made.node in inside:
            made._fact, made._epoch = facts[position], epoch


def settle(tensors: Sequence["Tensor"], insist: bool) -> None:
    """Brings the tensors' facts up to date. Unless it insists, what an incomplete node leads to gets None."""
    epoch = clock.epoch

    def stale(candidates: Iterable["Tensor"]) -> list["Node"]:
        return [t.node for t in candidates if t._epoch != epoch or (insist and t._fact is None)]

    roots = stale(tensors)
    if not roots:
        return
    ready = []
    blocked: set[Node] = set()
    order = walk(roots, lambda node: stale(node._sources()))
    inside = set(order)
    for node in order:
        sources = node._sources()
        for tensor in sources:
            tensor.node._read_in = epoch
        waits = not insist and (
            not node._is_complete()
            or any(t.node in blocked if t.node in inside else t._fact is None for t in sources)
        )
        fact = source_fact(node) if node._is_source and not waits else None
        for tensor in node._outputs:
            # An optional output that is left out now must be inferred when it is asked for.
            tensor._fact, tensor._epoch = fact, epoch if tensor._kept or waits else -1
        if waits:
            blocked.add(node)
        elif not node._is_source:
            ready.append(node)
    if ready:
        _infer(ready, tensors, epoch)


def retype_literals(nodes: Iterable["Node"]) -> bool:
    """Gives Python's numbers the dtypes that they now meet. `nodes` are in order. True if any changed."""
    return sum(node._retype_literals() for node in nodes if node._literals) > 0


def give_names(nodes: Sequence["Node"], sources: Sequence["Node"]) -> None:
    """Names each node that has no name of its own after its type and position. It then keeps that name."""
    everything = (*nodes, *sources)
    taken = {node._name for node in everything if node._name_is_given}
    taken.update(tensor._name for node in nodes for tensor in node._outputs)
    unnamed = []
    for group in (nodes, sources):
        for position, node in enumerate(group):
            if node._name_is_given:
                continue
            if node._name is None or node._name in taken:
                unnamed.append((node, f"{node.type}_{position}"))
            else:
                taken.add(node._name)
    for node, wanted in unnamed:
        node._name = unused_name(wanted, taken)
        taken.add(node._name)


def unused_name(wanted: str, taken: Collection[str | None] | Mapping[str, object]) -> str:
    name, repeats = wanted, 1
    while name in taken:
        repeats += 1
        name = f"{wanted}#{repeats}"
    return name
