"""Values and IO binding. All of them are NumPy arrays in the host's memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tolva._base.errors import DeviceError, InputError, RunError
from tolva.ort._types import element_dtype, element_name, element_number

if TYPE_CHECKING:
    from tolva.ort._session import InferenceSession


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise DeviceError(
            f"values are bound in the host's memory, so the device must be 'cpu', not {device_type!r}"
        )


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Any:
    dtype = element_dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise InputError(f"{dtype} values cannot be bound at address {address}")
    return np.frombuffer(
        memoryview((ctypes.c_char * size).from_address(address) if size else bytearray()), dtype
    ).reshape(shape)


class OrtValue:
    """A value. One made from an array shares that array's memory."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Any, /, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Any, /, onnx_element_type: int) -> "OrtValue":
        return cls(np.asarray(data, order="C").view(element_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        _check_device(device_type)
        return cls(np.zeros(shape, element_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        return cls(np.from_dlpack(data))

    def __dlpack__(self, **options: Any) -> Any:
        return self._value.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._value.__dlpack_device__()

    def numpy(self) -> Any:
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._value, dtype) if copy else np.asarray(self._value, dtype)

    def update_inplace(self, np_arr: Any) -> None:
        source = np.asarray(np_arr)
        if (source.dtype, source.size) != (self._value.dtype, self._value.size):
            raise InputError(
                f"the value is {self._value.dtype} {self._value.shape}, not {source.dtype} {source.shape}"
            )
        self._value[...] = source.reshape(self._value.shape)

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return f"tensor({element_name(getattr(self._value, 'dtype', None))})"

    def element_type(self) -> int:
        return element_number(self._value.dtype)

    def data_ptr(self) -> int:
        return int(self._value.ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return int(self._value.nbytes)

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`. Outputs are computed in the memory bound to them."""

    def __init__(self, session: "InferenceSession") -> None:
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Any] = {}  # None where the engine allocates.
        self._results: list[Any] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds the memory at an address, which the caller keeps alive."""
        _check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self._targets[name] = None
        elif element_type is None or shape is None:
            raise InputError(f"binding output {name!r} to an address needs its element_type and its shape")
        else:
            self._targets[name] = _array_at(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        if self._results is None:
            raise RunError("the binding has no outputs before run_with_iobinding")
        return [OrtValue(result) for result in self._results]

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = [output.numpy() for output in self.get_outputs()]
        return [None if value is None else value.copy() for value in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Does nothing: runs are synchronous."""

    def synchronize_outputs(self) -> None:
        """Does nothing: runs are synchronous."""
