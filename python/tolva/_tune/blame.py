"""Finding out which layers cause a form's error, without a model for each layer.

The layers start as one group. A probe measures half of a group alone, and since errors
add in squares, the other half has the rest. So one sensitive layer among n is found in about log n probes.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

# Beyond this the results are nothing like the source's, and a larger error says no more.
_RUINED = 2.0
# A smaller rest is lost in the noise of the subtraction, and is measured.
_LEAST_REST = 0.25


@dataclass(frozen=True, eq=False)
class Group:
    """Layers, by number, and the square of the error when they alone take the form."""

    layers: tuple[int, ...]
    square: float


def _squared(error: float) -> float:
    return min(error, _RUINED) ** 2


class Blame:
    """`kinds` has the layers that can take the form. Those of one kind are likely to be equally sensitive."""

    def __init__(self, kinds: Mapping[int, Hashable], probe: Callable[[tuple[int, ...]], float]) -> None:
        self._kinds = kinds
        self._probe = probe
        self.groups = [Group(tuple(kinds), _squared(probe(tuple(kinds))))]

    def squares(self) -> Iterator[tuple[int, float]]:
        """Each layer, with an equal share of its group's."""
        return ((layer, group.square / len(group.layers)) for group in self.groups for layer in group.layers)

    def _halves(self, layers: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """By kind while there are several, and then by depth."""
        kinds = list(dict.fromkeys(self._kinds[layer] for layer in layers))
        chosen = set(kinds[: len(kinds) // 2])
        first = [layer for layer in layers if self._kinds[layer] in chosen] or layers[: len(layers) // 2]
        return tuple(first), tuple(sorted({*layers} - {*first}))

    def split(self, group: Group) -> None:
        first, second = self._halves(group.layers)
        square = _squared(self._probe(first))
        rest = group.square - square
        if rest < _LEAST_REST * group.square or group.square >= _RUINED**2:
            rest = _squared(self._probe(second))
        self.groups.remove(group)
        self.groups += [Group(first, square), Group(second, rest)]
