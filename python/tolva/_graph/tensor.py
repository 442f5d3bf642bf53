"""The tensors of a graph that is being built or edited."""

from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from tolva import _core
from tolva._base.errors import Error
from tolva._base.info import Shape
from tolva._base.text import printable
from tolva._graph import assembly as _assembly
from tolva._graph.operand import Operand
from tolva._graph.prototype import slot_names

if TYPE_CHECKING:
    from tolva._graph.node import Node


class Tensor(Operand):
    """One output of a node."""

    __slots__ = ("_epoch", "_fact", "_index", "_kept", "_name", "node")

    def __init__(self, node: "Node", index: int, kept: bool = True) -> None:
        self.node = node
        self._index = index
        self._kept = kept  # Otherwise the node computes it only if something uses it.
        self._name: str | None = None
        self._fact: _core.Fact | None = None
        self._epoch = -1

    @property
    def name(self) -> str:
        return self._name or self._named_after(self.node.name)

    @property
    def _label(self) -> str:
        return self._name or self._named_after(self.node._label)

    def _named_after(self, node_name: str) -> str:
        if self._index == 0 and self.node._stands_for_first():
            return node_name
        return f"{node_name}:{slot_names(self.node._prototype.outputs, self._index + 1)[-1]}"

    def _tensor(self) -> "Tensor":
        return self

    def _known(self) -> _core.Fact:
        if self._known_so_far() is None:
            _assembly.retype_literals(_assembly.walk([self.node], lambda n: [t.node for t in n._sources()]))
            _assembly.settle([self], insist=True)
        assert self._fact is not None
        return self._fact

    def _known_so_far(self) -> _core.Fact | None:
        """None while a node that it depends on is incomplete or wrong."""
        with suppress(Error):
            _assembly.settle([self], insist=False)
        return self._fact

    def _shape_so_far(self) -> Shape:
        fact = self._known_so_far()
        return None if fact is None else fact.info("").shape

    def __iter__(self) -> NoReturn:
        raise TypeError("a graph's tensor cannot be iterated over")

    def __repr__(self) -> str:
        return f"<Tensor {self._label!r}{self._summary()}>"

    def _summary(self) -> str:
        fact = self._known_so_far()
        if fact is None:
            return ""
        info = fact.info("")
        return printable(f": {info._type()} {info.shape}{'' if info.format == 'ND' else ' ' + info.format}")
