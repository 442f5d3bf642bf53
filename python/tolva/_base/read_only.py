"""Copies of what the engine holds. A write into one would change nothing, so it raises instead."""

from typing import Any, NoReturn, TypeVar

import numpy as np

Key = TypeVar("Key")
Item = TypeVar("Item")


def refuse(self: object, *arguments: Any, **keywords: Any) -> NoReturn:
    kind = "list" if isinstance(self, list) else "mapping"
    raise TypeError(f"this {kind} is read-only; to have one of your own, use .copy()")


class ReadOnlyList(list[Item]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse
    append = clear = extend = insert = pop = remove = reverse = sort = refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class ReadOnlyDict(dict[Key, Item]):
    __setitem__ = __delitem__ = __ior__ = refuse
    clear = pop = popitem = setdefault = update = refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _sealed(array: Any) -> Any:
    """NumPy lets anyone set `writeable` again, unless what owns the memory is read-only itself."""
    if array.dtype.hasobject:
        owner = array.copy()
        owner.flags.writeable = False
        return owner.view()
    memory = array.ravel().view(np.uint8).data.toreadonly()
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


def read_only(value: Any) -> Any:
    """A list is copied, and an array must be a copy already."""
    if isinstance(value, np.ndarray):
        return _sealed(value)
    return ReadOnlyList(value) if isinstance(value, list) else value
