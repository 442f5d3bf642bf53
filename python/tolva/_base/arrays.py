"""The rules by which what users feed becomes an array of an input's dtype.

An array's dtype is taken as meant: floats go to any float type and integers to any integer type that holds
them, but never across, since a uint8 image fed to a float input is nearly always a mistake. Python's own
numbers and lists have no dtype, and convert whenever their values allow.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolva._base.errors import InputError

DType = np.dtype[Any]
Array = NDArray[Any]

_PLAIN_TYPES = (bool, int, float, complex, list, tuple, range)
_FAMILIES = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex"}


def dtype_named(name: str) -> DType:
    """The dtype with one of the engine's names. Only the narrow types cost the import of ml_dtypes."""
    if name == "string":
        return np.dtype(object)
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def name_of_dtype(dtype: Any) -> str:
    """The engine's name for anything that stands for a dtype."""
    try:
        found = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not a dtype") from None
    return "string" if found.kind in "OSUT" else found.name


def as_numpy(value: Any) -> Array:
    """As `np.asarray`, which alone cannot read an object that has only `__dlpack__`."""
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    return np.from_dlpack(value) if only_dlpack else np.asarray(value)


def coerce(value: object, dtype: DType | None) -> Array:
    """A dense, aligned array of `dtype`, or of the value's own if that is None. Strings come as bytes."""
    array = _as_array(value, dtype)
    if dtype is None:
        dtype = np.dtype(object) if array.dtype.kind in "OSUT" else array.dtype.newbyteorder("=")
    if dtype.hasobject:
        return _encode(array if isinstance(value, np.ndarray) else np.array(value, object))
    by_value = isinstance(value, _PLAIN_TYPES) and not isinstance(value, np.generic)
    array = _by_value(value, array, dtype) if by_value else _by_dtype(value, array, dtype)
    if dtype.kind == "b":
        array = np.asarray(array != 0)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.require(_cast(array, dtype), requirements=("C", "A"))


def _is_narrow(dtype: DType) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def _family(dtype: DType) -> str | None:
    if _is_narrow(dtype):
        return "integer" if "int" in dtype.name else "float"
    return _FAMILIES.get(dtype.kind)


def _cast(array: Array, dtype: DType) -> Array:
    if array.dtype != dtype and _is_narrow(array.dtype):
        array = array.astype(np.float64)  # Exact, and ml_dtypes has no casts between some of its types.
    return array.astype(dtype, order="C", copy=False)


def _as_array(value: Any, dtype: DType | None) -> Array:
    if value is None:
        raise InputError(f"expected {_expected(dtype)}, but got None")
    try:
        return as_numpy(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the {type(value).__name__} cannot be read as an array: {error}") from error


def _expected(dtype: DType | None) -> str:
    return "an array" if dtype is None else name_of_dtype(dtype)


def _by_dtype(value: object, array: Array, dtype: DType) -> Array:
    family = _family(array.dtype)
    if family is None:
        got = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        hint = "; a feed by name goes to model.run(feed)" if isinstance(value, dict) else ""
        raise InputError(f"expected {dtype}, but got {got}{hint}")
    if family != _family(dtype):
        raise InputError(
            f"expected {dtype}, but got {array.dtype.name}; if that is meant, use .astype({dtype.name!r})"
        )
    if family == "integer" and array.dtype != dtype:
        _check_range(array.astype(np.int8) if _is_narrow(array.dtype) else array, dtype)
    return array


def _by_value(value: object, array: Array, dtype: DType) -> Array:
    source, target = _family(array.dtype), _family(dtype)
    if source is None or (source == "float" and target in ("bool", "integer")):
        # NumPy may have rounded large integers to floats, so look at the numbers as they were written.
        array = np.array(value, object)
        for number in array.flat:
            _check_number(number, dtype)
    elif source == "complex" and target != "complex":
        raise InputError(f"expected {dtype}, but got complex numbers")
    if target in ("bool", "integer"):
        _check_range(array, dtype)
    if not array.dtype.hasobject or not (_is_narrow(dtype) or target in ("float", "complex")):
        return array
    try:
        return array.astype(np.float64)
    except OverflowError:
        raise InputError(f"a number is too large for {dtype}") from None


def _check_number(number: object, dtype: DType) -> None:
    if not isinstance(number, int | float | np.integer | np.floating | np.bool_):
        raise InputError(f"expected {dtype}, but got {type(number).__name__}")
    if (
        _family(dtype) in ("bool", "integer")
        and not isinstance(number, int)
        and not float(number).is_integer()
    ):
        raise InputError(f"expected {dtype}, but got {number}, which is not a whole number")


def _check_range(array: Array, dtype: DType) -> None:
    if dtype.kind == "b":
        low, high = 0, 1
    else:
        limits = sys.modules["ml_dtypes"].iinfo(dtype) if _is_narrow(dtype) else np.iinfo(dtype)
        low, high = int(limits.min), int(limits.max)
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not low <= extreme <= high:
            raise InputError(f"{extreme} does not fit in {dtype}, which holds {low} to {high}")


def _encode(array: Array) -> Array:
    encoded = np.empty(array.size, object)
    for index, item in enumerate(array.flat):
        if not isinstance(item, str | bytes):
            raise InputError(f"expected strings, but got {type(item).__name__}")
        try:
            encoded[index] = item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item)
        except UnicodeEncodeError as error:
            raise InputError(f"{item!r} cannot be written as UTF-8") from error
    return encoded.reshape(array.shape)
