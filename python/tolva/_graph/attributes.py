"""Attributes and declarations between the forms that users write and those that the engine takes."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np

from tolva import _core
from tolva._base.arrays import name_of_dtype
from tolva._base.errors import InputError, ModelError
from tolva._base.info import TensorInfo
from tolva._base.read_only import read_only
from tolva._graph.literals import usual_dtype
from tolva._graph.prototype import Attribute, AttributeType, Prototype

# Integer attributes that hold ONNX's number for a dtype, and so also take a dtype.
DTYPE_ATTRIBUTES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type"}
)
# More outputs than any real Split has: past this the attribute is a mistake, which inference then reports.
_MOST_OUTPUTS = 1 << 16


def constant(value: Any, dtype: Any = None, format: str = "ND") -> _core.Fact:
    if dtype is None and isinstance(value, int | float | list | tuple | range):
        dtype = usual_dtype(value)
    return _core.constant(value, dtype, format)


def from_user(spec: Attribute, value: Any) -> Any:
    if (
        spec.type == AttributeType.INT
        and spec.name in DTYPE_ATTRIBUTES
        and not isinstance(value, int | np.integer)
    ):
        try:
            return _core.dtype_number(name_of_dtype(value))
        except InputError as error:
            raise ModelError(f"attribute {spec.name!r}: {error}") from None
    if spec.type == AttributeType.TENSOR and not isinstance(value, _core.Fact):
        return constant(value)
    if spec.type == AttributeType.TYPE and isinstance(value, TensorInfo):
        return _core.declare(
            value.dtype, value.shape, value.format, value.kind, value.optional, value.key_dtype
        )
    return int(value) if isinstance(value, np.bool_) else value


def to_user(value: Any) -> Any:
    if isinstance(value, _core.Fact):
        return value.value() if value.is_constant else value.info("")
    return list(value) if isinstance(value, list) else value


def redeclare(old: _core.Fact | None, shape: Any, dtype: Any, format: str | None) -> _core.Fact:
    """The declaration with the fields that are not None replaced."""
    info = old.info("") if old else TensorInfo("", None, None)
    shape = info.shape if shape is None else shape
    dtype = info.dtype if dtype is None else dtype
    return _core.declare(dtype, shape, format or info.format, info.kind, info.optional, info.key_dtype)


def implied_output_count(prototype: Prototype, node: _core.BuilderNode[Any, Any]) -> int | None:
    """The number of dynamic outputs, where the node's other settings decide it."""
    if prototype.domain:
        return None
    if prototype.name != "Split":
        body = node._attribute("body") or node._attribute("then_branch")
        # A loop's body also gives the condition.
        return None if body is None else max(len(body._outputs) - (prototype.name == "Loop"), 0)
    if (count := node._attribute("num_outputs")) is not None:
        return min(max(int(count), 1), _MOST_OUTPUTS)
    sizes = node._inputs[1] if node._input_count > 1 else None
    shape = sizes and sizes._shape_so_far()
    return shape[0] if shape and isinstance(shape[0], int) and 0 < shape[0] <= _MOST_OUTPUTS else None


class View(MutableMapping[str, Any]):
    """The attributes that a node was given. Looking up one that it was not gives the default."""

    def __init__(
        self, node: _core.BuilderNode[Any, Any], set_attribute: Callable[[str, Any], object]
    ) -> None:
        self._node = node
        self._set = set_attribute

    def __getitem__(self, name: str) -> Any:
        value = self._node._attribute(name) if isinstance(name, str) else None
        if value is None:
            raise KeyError(name)
        return read_only(to_user(value))

    def __setitem__(self, name: str, value: Any) -> None:
        self._set(name, value)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._set(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._node._attribute_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._node._attribute_names)

    def __len__(self) -> int:
        return len(self._node._attribute_names)

    def __repr__(self) -> str:
        return repr(dict(self))
