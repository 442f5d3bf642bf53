"""Python's numbers and lists as inputs. They have no dtype, and take the one that their input calls for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tolva._base.arrays import name_of_dtype
from tolva._base.errors import InputError
from tolva._graph.operand import Operand
from tolva._graph.prototype import Port, port_at

_DEEPEST = 13  # One more than a tensor's rank can be.


def is_literal(value: object) -> bool:
    return isinstance(value, bool | int | float | list | tuple | range | np.generic)


def copied(literal: Any, depth: int = 0) -> Any:
    """A node reads its literals again after an edit, by when the user's lists may have changed."""
    if isinstance(literal, list | tuple) and depth < _DEEPEST:
        return [copied(item, depth + 1) for item in literal]
    return literal.copy() if isinstance(literal, np.ndarray) else literal


def usual_dtype(value: Any, allowed: Sequence[str] = ()) -> str | None:
    """float32 or int64 if allowed, or else the best that is."""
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


def dtype_for(
    ports: Sequence[Port], index: int, literals: Mapping[int, Any], inputs: Mapping[int, Operand[Any] | None]
) -> str | None:
    """That of a tensor which the input must agree with. Among literals alone, floats win."""
    port = port_at(ports, index)
    usual = usual_dtype(literals[index], port.dtypes)
    for other, tensor in inputs.items():
        if other == index or not port.group or port_at(ports, other).group != port.group:
            continue
        if other in literals:
            theirs = usual_dtype(literals[other], port.dtypes)
            usual = theirs if "float" in str(theirs) and "float" not in str(usual) else usual
        elif tensor is not None and (info := tensor._info(required=False)):
            return usual if info.dtype is None else name_of_dtype(info.dtype)
    return usual
