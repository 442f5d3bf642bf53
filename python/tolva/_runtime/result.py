"""What a run returns."""

from typing import Any

from tolva._base.info import Named
from tolva._base.text import listing, suggestion


class Result(Named[Any]):
    """A run's outputs, by position or by name. It iterates over the values, which belong to the caller."""

    __slots__ = ("_producers",)

    def __init__(
        self, names: tuple[str, ...], items: tuple[Any, ...], producers: tuple[tuple[str, int] | None, ...]
    ) -> None:
        self._names = names
        self._items = items
        self._producers = producers

    def of_node(self, name: str) -> tuple[Any, ...]:
        """The outputs here that this node of the source graph made, in the node's order."""
        made = [(source, value) for source, value in zip(self._producers, self, strict=True) if source]
        by_place = {place: value for (node, place), value in made if node == name}
        if not by_place:
            nodes = list(dict.fromkeys(node for (node, _), _ in made))
            hint = suggestion(name, nodes) or "; ask for other tensors with outputs="
            raise KeyError(f"these outputs come from {listing(nodes)}, and none from {name!r}{hint}")
        return tuple(by_place[place] for place in sorted(by_place))

    def __repr__(self) -> str:
        return f"Result({dict(self.items())!r})"


Result.__module__ = "tolva"
# The extension makes results, and fills these slots in this order.
SLOTS = tuple(getattr(Result, name) for name in ("_items", "_names", "_producers"))
