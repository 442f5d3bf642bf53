"""ONNX Runtime's Python API on tolva: `import tolva.ort as ort` is the whole migration.

For code that cannot be edited, `install()` makes `import onnxruntime` give this module.

To read the source, start with `_session`, which has InferenceSession.
"""

import logging
import sys
import types
import warnings

import tolva
from tolva.ort._binding import IOBinding, OrtValue
from tolva.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tolva.ort._session import PROVIDERS, InferenceSession, ModelMetadata, NodeArg

# That of the API which this mirrors, since libraries test it to decide what they may call.
__version__ = "1.32.0"

# ONNX Runtime's exceptions, as the ones that tolva raises in their place.
Fail = tolva.Error
EPFail = tolva.DeviceError
InvalidArgument = tolva.InputError
InvalidGraph = InvalidProtobuf = tolva.ModelError
NoSuchFile = FileNotFoundError
NotImplemented = tolva.UnsupportedError
RuntimeException = tolva.RunError

_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
# Libraries import classes and exceptions from these too.
_INNER_MODULES = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")


def get_available_providers() -> list[str]:
    return list(PROVIDERS)


def get_all_providers() -> list[str]:
    return list(PROVIDERS)


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"tolva {tolva.__version__}, {tolva.build_info()['isa']}"


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger "tolva": from 0, verbose, to 4, fatal."""
    if severity not in range(len(_LOG_LEVELS)):
        raise tolva.ConfigError(f"a severity is from 0, verbose, to 4, fatal, not {severity!r}")
    logging.getLogger("tolva").setLevel(_LOG_LEVELS[severity])


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: there is one level of verbose messages."""


def disable_telemetry_events() -> None:
    """Does nothing: there is no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing: there is no telemetry."""


def preload_dlls(*arguments: object, **keywords: object) -> None:
    """Does nothing: there are no other libraries to load."""


def install() -> None:
    """Makes `import onnxruntime` give this module, in this process. Call it before other imports."""
    this = sys.modules[__name__]
    if sys.modules.get("onnxruntime") not in (None, this):
        warnings.warn(
            "onnxruntime is already imported, and modules that imported it go on using it; "
            "call tolva.ort.install() before them",
            RuntimeWarning,
            stacklevel=2,
        )
    capi = types.ModuleType("onnxruntime.capi")
    vars(capi).update(dict.fromkeys(_INNER_MODULES, this), __path__=[])
    vars(this)["capi"] = capi
    sys.modules.update({f"onnxruntime.capi.{name}": this for name in _INNER_MODULES})
    sys.modules.update({"onnxruntime": this, "onnxruntime.capi": capi})


__all__ = [
    "EPFail",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
