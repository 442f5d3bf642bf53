"""Attributes and declarations between the forms that users write and those that the engine takes."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tolva import _core
from tolva._base.arrays import name_of_dtype
from tolva._base.errors import InputError, ModelError
from tolva._base.info import TensorInfo
from tolva._base.read_only import read_only
from tolva._graph.prototype import Attribute, AttributeType

if TYPE_CHECKING:
    from tolva._graph.node import Node

# Integer attributes that hold ONNX's number for a dtype, and so also take a dtype.
DTYPE_ATTRIBUTES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type"}
)
# More outputs than any real Split has: past this the attribute is a mistake, which inference then reports.
_MOST_OUTPUTS = 1 << 16


def is_graph(value: object) -> bool:
    return hasattr(value, "_captured")


def usual_dtype(value: Any, allowed: Sequence[str] = ()) -> str | None:
    """For Python's numbers: float32 or int64 if allowed, or else the best that is. None for arrays."""
    if isinstance(value, np.ndarray | np.generic) and not allowed:
        return None
    try:
        found = np.asarray(value)
    except ValueError as error:
        raise InputError(f"the {type(value).__name__} cannot be read as an array: {error}") from None
    own = [found.dtype.name] if isinstance(value, np.generic) else []
    kind = "i" if found.size == 0 and "int64" in allowed and "float32" not in allowed else found.dtype.kind
    usual = {"b": ["bool"], "i": ["int64", "int32", "float32"], "f": ["float32"], "O": ["int64"]}.get(
        kind, []
    )
    return next((name for name in (*own, *usual, *allowed[:1]) if not allowed or name in allowed), None)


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


def implied_output_count(node: "Node") -> int | None:
    """The number of dynamic outputs, where the node's other settings decide it."""
    attributes = node._attributes
    if node.domain:
        return None
    if node.type == "Split" and "num_outputs" in attributes:
        return min(max(int(attributes["num_outputs"]), 1), _MOST_OUTPUTS)
    if node.type == "Split" and len(node._inputs) > 1 and node._inputs[1] is not None:
        shape = node._inputs[1]._shape_so_far()
        return shape[0] if shape and isinstance(shape[0], int) and 0 < shape[0] <= _MOST_OUTPUTS else None
    body = attributes.get("body", attributes.get("then_branch"))
    if body is None or not is_graph(body):
        return None
    return max(len(body._outputs) - (node.type == "Loop"), 0)  # A loop's body also gives the condition.


class View(MutableMapping[str, Any]):
    """The attributes that a node was given. Looking up one that it was not gives the default."""

    def __init__(self, node: "Node") -> None:
        self._node = node

    def __getitem__(self, name: str) -> Any:
        spec = self._node._prototype.attributes.get(name)
        value = self._node._attributes.get(name, spec and spec.default)
        if value is None:
            raise KeyError(name)
        return read_only(to_user(value))

    def __setitem__(self, name: str, value: Any) -> None:
        self._node._set_attribute(name, value)

    def __delitem__(self, name: str) -> None:
        del self._node._attributes[name]
        self._node._changed()

    def __contains__(self, name: object) -> bool:
        return name in self._node._attributes

    def __iter__(self) -> Iterator[str]:
        return iter(self._node._attributes)

    def __len__(self) -> int:
        return len(self._node._attributes)

    def __repr__(self) -> str:
        return repr(dict(self))
