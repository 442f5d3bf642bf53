"""Descriptions of a graph's values, and sequences that also take a name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import numpy as np

from tolva._base.text import Table, Tabular, listing, suggestion

Shape = tuple[int | str, ...] | None
Item = TypeVar("Item")


@dataclass(frozen=True, slots=True, repr=False)
class TensorInfo:
    """What is known of a value before it is computed. It unpacks as (name, dtype, shape, format).

    A size is an integer, a string for a symbol or an expression, or -1 if unknown. The shape is None if even
    the rank is unknown. For a sequence or a map, `dtype` and `shape` describe what it holds.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: Shape
    format: str = "ND"
    kind: str = "tensor"
    optional: bool = False
    key_dtype: np.dtype[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.name, self.dtype, self.shape, self.format))

    def __repr__(self) -> str:
        fields = f"name={self.name!r}, dtype={self.dtype}, shape={self.shape}, format={self.format!r}"
        kind = "" if self.kind == "tensor" else f", kind={self.kind!r}"
        return f"TensorInfo({fields}{kind}{', optional=True' if self.optional else ''})"

    def _type(self) -> str:
        text = "string" if self.dtype == np.dtype(object) else str(self.dtype or "?")
        if self.key_dtype is not None:
            text = f"map from {'string' if self.key_dtype.hasobject else self.key_dtype} to {text}"
        if self.kind == "sequence":
            text = f"sequence of {text}"
        return f"optional {text}" if self.optional else text


class Named(Sequence[Item]):
    """A read-only sequence whose items can also be asked for by name."""

    __slots__ = ("_items", "_names")

    def __init__(self, names: Sequence[str], items: Sequence[Item]) -> None:
        self._names = tuple(names)
        self._items = tuple(items)

    @overload
    def __getitem__(self, key: int | str) -> Item: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[Item, ...]: ...
    def __getitem__(self, key: int | str | slice) -> Item | tuple[Item, ...]:
        if not isinstance(key, str):
            return self._items[key]
        if key not in self._names:
            raise KeyError(f"{key!r} is not among {listing(self._names)}{suggestion(key, self._names)}")
        return self._items[self._names.index(key)]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def __contains__(self, key: object) -> bool:
        return key in self._names if isinstance(key, str) else key in self._items

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def keys(self) -> list[str]:
        return list(self._names)

    def values(self) -> list[Item]:
        return list(self._items)

    def items(self) -> list[tuple[str, Item]]:
        return list(zip(self._names, self._items, strict=True))

    def get(self, name: str, default: Item | None = None) -> Item | None:
        return self[name] if name in self._names else default


class TensorInfos(Tabular, Named[TensorInfo]):
    """A model's inputs or outputs, by position or by name."""

    def __init__(self, infos: Sequence[TensorInfo]) -> None:
        super().__init__([info.name for info in infos], infos)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._items == tuple(other)

    def _table(self) -> Table:
        rows = [(info.name, info._type(), "?" if info.shape is None else str(info.shape)) for info in self]
        return Table(("name", "type", "shape"), "<<<", rows)
