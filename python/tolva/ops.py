"""The operators, as classes whose instances are a graph's nodes: `ops.Conv(x, w, pads=[1, 1, 1, 1])`.

Operators, inputs and attributes have ONNX's names at opset 29. `help(ops.Conv)` lists those of one operator,
and `ops.of_domain("ai.onnx.ml")` has the operators of another domain.
"""

from tolva._base.text import suggestion as _suggestion
from tolva._graph import prototype as _prototype
from tolva._graph.node import Const, Data, Node
from tolva._graph.node import class_of as _class_of


class _Domain:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> type[Node]:
        found = _prototype.find(self._name, name)
        if found is None:
            raise AttributeError(f"there is no operator {name!r}{_suggestion(name, dir(self))}")
        return _class_of(found)

    def __dir__(self) -> list[str]:
        names = {found.name for found in _prototype.built_in() if found.domain == self._name}
        return [name for name in names if _prototype.find(self._name, name)]


def of_domain(domain: str) -> _Domain:
    """The operators of a domain such as "ai.onnx.ml" or "com.microsoft", as attributes."""
    return _Domain(domain)


def __getattr__(name: str) -> type[Node] | list[str]:
    if name == "__all__":
        return __dir__()
    if name.startswith("_"):
        raise AttributeError(name)
    return _Domain("").__getattr__(name)


def __dir__() -> list[str]:
    return sorted([Const.__name__, Data.__name__, of_domain.__name__, *dir(_Domain(""))])
