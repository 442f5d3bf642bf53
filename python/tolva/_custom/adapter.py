"""Calls a Python user's adapter for one foreign node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tolva import _core
from tolva._base.errors import ModelError, UnsupportedError
from tolva._custom.op import blaming
from tolva._graph import prototype
from tolva._graph.attributes import from_user, to_user
from tolva._graph.graph import Graph
from tolva._graph.node import Data
from tolva._graph.operand import Operand


@dataclass(frozen=True)
class Adapter:
    """The target is looked up on each use, since it may have been registered again."""

    origin: str
    target: str | None
    parse: Callable[[dict[str, Any]], Mapping[str, Any]] | None
    expand: Callable[[list[Any], dict[str, Any]], Any] | None

    def __call__(self, node: str, inputs: list[_core.Fact | None], given: dict[str, Any]) -> object:
        with blaming(node, self.origin, "adapter", ModelError):
            if any(isinstance(value, _core.Graph) for value in given.values()):
                raise UnsupportedError("an adapter cannot take a node with subgraphs")
            attributes: Mapping[str, Any] = {name: to_user(value) for name, value in given.items()}
            if self.parse is not None:
                attributes = self.parse(_Given(attributes))
                if not isinstance(attributes, Mapping):
                    raise ModelError(
                        f"its adapter's parse returned {type(attributes).__name__}, not a mapping"
                    )
            return self._expanded(inputs, _Given(attributes)) if self.expand else self._renamed(attributes)

    def _renamed(self, attributes: Mapping[str, Any]) -> tuple[object, int, dict[str, Any]]:
        domain, _, name = str(self.target).rpartition("::")
        target = prototype.find(domain, name)
        if target is None:
            raise UnsupportedError(f"its adapter needs the unknown operator {self.target!r}")
        specs = target.attributes
        converted = {
            key: from_user(specs[key], value) if key in specs else value
            for key, value in attributes.items()
            if value is not None
        }
        return target.handle, target.opset, converted

    def _expanded(self, facts: list[_core.Fact | None], attributes: dict[str, Any]) -> _core.Graph:
        assert self.expand is not None
        sources = [fact and Data._of(f"input{index}", fact) for index, fact in enumerate(facts)]
        results = self.expand([source and source._tensor() for source in sources], attributes)
        if not isinstance(results, Operand | list | tuple):
            raise ModelError(f"its adapter's expand returned {type(results).__name__}, not tensors")
        outputs = [results] if isinstance(results, Operand) else results
        return Graph(self.origin, [source for source in sources if source], outputs)._finished()


class _MissingAttribute(ModelError, KeyError):
    __str__ = Exception.__str__


class _Given(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise _MissingAttribute(f"required attribute {name!r} is missing")
