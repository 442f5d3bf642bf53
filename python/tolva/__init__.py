"""A fast neural-network inference engine for ONNX models that shows what happens inside."""

from tolva._build import __version__, build_info
from tolva._context import Allocator, Context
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
from tolva._model import Model
from tolva._plan import Plan, Step
from tolva._result import Result

__all__ = [
    "Allocator",
    "ConfigError",
    "Context",
    "DeviceError",
    "Error",
    "InputError",
    "LimitError",
    "Model",
    "ModelError",
    "Plan",
    "Result",
    "RunError",
    "ShapeError",
    "Step",
    "Stopped",
    "TensorInfo",
    "UnsupportedError",
    "__version__",
    "build_info",
]
