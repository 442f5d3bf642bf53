"""A fast neural-network inference engine for ONNX models that shows what happens inside."""

from tolva._build import __version__, build_info
from tolva._errors import (
    ConfigError,
    DeviceError,
    Error,
    InputError,
    LimitError,
    ModelError,
    RunError,
    ShapeError,
    Stopped,
    UnsupportedError,
)
from tolva._info import TensorInfo

__all__ = [
    "ConfigError",
    "DeviceError",
    "Error",
    "InputError",
    "LimitError",
    "ModelError",
    "RunError",
    "ShapeError",
    "Stopped",
    "TensorInfo",
    "UnsupportedError",
    "__version__",
    "build_info",
]
