"""A step's inputs, as the hooks of a generation get them."""

from collections.abc import Iterable, Sequence
from typing import Any


class LazyInputs(Sequence[Any]):
    """Packed weights are decoded only when they are read, since that takes far longer than a token does."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._inputs = list(inputs)  # A function stands for each weight that nobody has read.

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if callable(self._inputs[index]):
            self._inputs[index] = self._inputs[index]()
        return self._inputs[index]

    def __repr__(self) -> str:
        return repr(self[:])
