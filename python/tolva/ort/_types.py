"""Types as ONNX Runtime spells them."""

from typing import Any

import numpy as np

from tolva._base.arrays import DType, dtype_named, name_of_dtype
from tolva._base.errors import InputError
from tolva._base.info import TensorInfo

# By ONNX's numbers, from 1.
_DTYPES = (
    *(
        "float32",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "int32",
        "int64",
        "string",
        "bool",
        "float16",
        "float64",
    ),
    *("uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
)
_SPELLINGS = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


def element_dtype(element_type: Any) -> DType:
    """The dtype for ONNX's number, or for anything that NumPy takes."""
    if not isinstance(element_type, int):
        return dtype_named(name_of_dtype(element_type))
    if not 1 <= element_type <= len(_DTYPES):
        raise InputError(f"{element_type} is not the number of an element type")
    return dtype_named(_DTYPES[element_type - 1])


def element_number(dtype: DType) -> int:
    return _DTYPES.index(name_of_dtype(dtype)) + 1


def element_name(dtype: np.dtype[Any] | None) -> str:
    name = "undefined" if dtype is None else name_of_dtype(dtype)
    return _SPELLINGS.get(name, name.replace("_", ""))


def type_name(info: TensorInfo) -> str:
    """Such as "tensor(float)" or "seq(map(int64,tensor(float)))"."""
    name = f"tensor({element_name(info.dtype)})"
    if info.key_dtype is not None:
        name = f"map({element_name(info.key_dtype)},{name})"
    if info.kind == "sequence":
        name = f"seq({name})"
    return f"optional({name})" if info.optional else name
