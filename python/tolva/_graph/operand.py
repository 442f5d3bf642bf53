"""Python's operators and brackets on the tensors of a graph. Each adds the nodes that it stands for."""

import operator
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from tolva._base.errors import ShapeError
from tolva._base.info import Shape, TensorInfo

Made = TypeVar("Made")  # The class of the nodes that operators add.

_LARGEST = 2**63 - 1


def _binary(type_name: str) -> tuple[Any, Any]:
    def apply(self: "Operand[Any]", other: Any) -> Any:
        return NotImplemented if other is None else self._apply(type_name, self, other)

    def reflect(self: "Operand[Any]", other: Any) -> Any:
        return NotImplemented if other is None else self._apply(type_name, other, self)

    return apply, reflect


def _logical(type_name: str) -> Any:
    return lambda a, b: a._apply(type_name if a.dtype == np.bool_ else f"Bitwise{type_name}", a, b)


class Operand(Generic[Made]):
    """A tensor, or a node that stands for its output. A subclass gives the first two methods."""

    __slots__ = ()
    __array_ufunc__ = None  # So that `array + tensor` comes here.

    def _tensor(self) -> Any:
        raise NotImplementedError

    def _apply(self, type_name: str, *inputs: Any, **attributes: Any) -> Made:
        """A new node of that operator."""
        raise NotImplementedError

    def _info(self, required: bool) -> TensorInfo | None:
        """None while a node on the way is incomplete or wrong; if it is required, that error is raised."""
        tensor = self._tensor()
        fact = tensor._fact(required)
        return None if fact is None else cast(TensorInfo, fact.info(tensor._label))

    @property
    def info(self) -> TensorInfo:
        """What inference knows of the tensor, given the nodes as they are now."""
        return cast(TensorInfo, self._info(required=True))

    def _shape_so_far(self) -> Shape:
        info = self._info(required=False)
        return None if info is None else info.shape

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self.info.dtype

    @property
    def format(self) -> str:
        return self.info.format

    __add__, __radd__ = _binary("Add")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __truediv__, __rtruediv__ = _binary("Div")
    __mod__, __rmod__ = _binary("Mod")
    __matmul__, __rmatmul__ = _binary("MatMul")
    __lt__, __gt__ = _binary("Less")
    __le__, __ge__ = _binary("LessOrEqual")
    __and__ = __rand__ = _logical("And")
    __or__ = __ror__ = _logical("Or")
    __xor__ = __rxor__ = _logical("Xor")

    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return _Equality(self, other, True) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return _Equality(self, other, False) if isinstance(other, _COMPARABLE) else NotImplemented

    def __pow__(self, exponent: Any) -> Made:
        return self._apply("Pow", self, exponent)

    def __rpow__(self, base: Any) -> Made:
        is_number = isinstance(base, int | float)
        return self._apply("Pow", self._apply("Const", base, dtype=self.dtype) if is_number else base, self)

    def __floordiv__(self, other: Any) -> Made:
        return self._floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Made:
        return self._floor_divide(other, self)

    def _floor_divide(self, a: Any, b: Any) -> Made:
        # Div truncates integers, but Mod has the divisor's sign, as in Python.
        if "float" in str(self.dtype):
            return self._apply("Floor", self._apply("Div", a, b))
        return self._apply("Div", self._apply("Sub", a, self._apply("Mod", a, b)), b)

    def __neg__(self) -> Made:
        return self._apply("Neg", self)

    def __pos__(self) -> Made:
        return self._apply("Identity", self)

    def __abs__(self) -> Made:
        return self._apply("Abs", self)

    def __invert__(self) -> Made:
        return self._apply("Not" if self.dtype == np.bool_ else "BitwiseNot", self)

    def astype(self, dtype: Any) -> Made:
        return self._apply("Cast", self, to=dtype)

    def __getitem__(self, key: Any) -> Made:
        """NumPy's integers, slices, `...` and None, and one tensor, array or list of indices."""
        tensor: Operand[Made] = self._tensor()
        return _index(tensor, key if isinstance(key, tuple) else (key,))


_COMPARABLE = (Operand, int, float, np.ndarray, np.number, np.bool_)


class _Equality(Operand[Made]):
    """`a == b` or `a != b`. As an input it compares elements; to `if` and `in` it compares identities."""

    __slots__ = ("_equal", "_made", "_sides")

    def __init__(self, a: Operand[Made], b: Any, equal: bool) -> None:
        self._sides = a, b
        self._equal = equal
        self._made: Any = None

    def __bool__(self) -> bool:
        return (self._sides[0] is self._sides[1]) == self._equal

    def _tensor(self) -> Any:
        if self._made is None:
            node: Any = self._apply("Equal", *self._sides)
            self._made = (node if self._equal else ~node)._tensor()
        return self._made

    def _apply(self, type_name: str, *inputs: Any, **attributes: Any) -> Made:
        return self._sides[0]._apply(type_name, *inputs, **attributes)

    def __repr__(self) -> str:
        return f"({self._sides[0]!r} {'==' if self._equal else '!='} {self._sides[1]!r})"


def _is_integer(item: object) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _axes(items: Sequence[Any], counts: Any) -> list[int]:
    """For each item, its axis among those for which `counts` holds: from the end once past the `...`."""
    split = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    widths = [item is not Ellipsis and counts(item) for item in items]
    return [sum(widths[:place]) if place < split else -sum(widths[place:]) for place in range(len(items))]


def _bounds(item: slice, size: int | str) -> tuple[Any, Any, int]:
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ShapeError("a slice's step cannot be zero")
    start = (0 if step > 0 else _LARGEST) if item.start is None else item.start
    stop = (_LARGEST if step > 0 else -_LARGEST - 1) if item.stop is None else item.stop
    if step < 0 and _is_integer(start) and isinstance(size, int) and 0 <= size < -start:
        return 0, 0, 1  # Slice would move the start to the first element, where Python takes nothing.
    return start, stop, step


def _vector(tensor: Operand[Any], items: Sequence[Any]) -> Any:
    if not any(isinstance(item, Operand) for item in items):
        return np.array([operator.index(item) for item in items], np.int64)
    parts = [
        tensor._apply("Reshape", item.astype("int64"), [1])
        if isinstance(item, Operand)
        else _vector(tensor, [item])
        for item in items
    ]
    return tensor._apply("Concat", *parts, axis=0)


def _check_items(items: Sequence[Any], shape: Shape) -> None:
    if any(not isinstance(item, Operand) and np.asarray(item).dtype == np.bool_ for item in items):
        raise ShapeError("booleans cannot index a tensor; use ops.Compress or ops.Where")
    if sum(item is Ellipsis for item in items) > 1:
        raise ShapeError("an index can have only one '...'")
    count = sum(item is not None and item is not Ellipsis for item in items)
    if shape is not None and count > len(shape):
        raise ShapeError(f"{count} indices are too many for shape {shape}")
    for item, axis in zip(items, _axes(items, lambda item: item is not None), strict=True):
        size = shape[axis] if shape and _is_integer(item) else -1
        if isinstance(size, int) and size >= 0 and not -size <= item < size:
            raise ShapeError(f"index {item} is out of range for axis {axis} of shape {shape}")


def _index(tensor: Operand[Made], items: Sequence[Any]) -> Made:
    shape = tensor._shape_so_far()
    _check_items(items, shape)
    axes = _axes(items, lambda item: item is not None)
    picks = [place for place, item in enumerate(items) if not isinstance(item, slice | None | type(...))]
    if any(not _is_integer(items[place]) for place in picks) and (
        len(picks) > 1 or any(item is None for item in items)
    ):
        raise ShapeError("a tensor or a list of indices combines only with slices; use ops.GatherND")
    result: Any = tensor
    cuts = [
        (*_bounds(item, shape[axis] if shape else -1), axis)
        for item, axis in zip(items, axes, strict=True)
        if isinstance(item, slice) and item != slice(None)
    ]
    if cuts:
        starts, stops, steps, cut_axes = (_vector(tensor, part) for part in zip(*cuts, strict=True))
        result = tensor._apply("Slice", result, starts, stops, cut_axes, steps)
    # From the middle outwards, so that removing an axis renumbers none of those that are left.
    for place in sorted(picks, key=lambda place: -abs(axes[place])):
        result = tensor._apply("Gather", result, items[place], axis=axes[place])
    final_axes = _axes(items, lambda item: item is None or isinstance(item, slice))
    added = [axis for item, axis in zip(items, final_axes, strict=True) if item is None]
    if added:
        return tensor._apply("Unsqueeze", result, added)
    return tensor._apply("Identity", tensor) if result is tensor else cast(Made, result)
