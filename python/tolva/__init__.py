"""A fast neural-network inference engine for ONNX models that shows what happens inside.

Start with `Model` to use it. To read the source, start with `_runtime`, which runs models. `_graph` builds
and edits them, `_custom` adds operators, and `_tools`, `_tune` and `_generate` do whole jobs on them. The
engine is `_core`, which is written in C.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from tolva import delegates
from tolva._base.build import __version__, build_info
from tolva._base.errors import (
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
from tolva._base.info import TensorInfo
from tolva._runtime.context import Allocator, Context
from tolva._runtime.devices import CPU, DeviceInfo, FallbackWarning, OpenCL, devices
from tolva._runtime.model import Model
from tolva._runtime.plan import Plan, Step
from tolva._runtime.result import Result
from tolva.delegates import NPU, Delegate

# What is imported on first use, and from where. None stands for the module of that name.
_LAZY = {
    "Conversion": "_tools.convert",
    "Generator": "_generate.generator",
    "Graph": "_graph.graph",
    "Node": "_graph.node",
    "Reply": "_generate.reply",
    "State": "_runtime.state",
    "Stream": "_generate.reply",
    "Tensor": "_graph.node",
    "attr": "_custom.registry",
    "Tuning": "_tune.tuning",
    "Tuned": "_tune.tuned",
    "backend": None,
    "convert": "_tools.convert",
    "dynamic": "_custom.registry",
    "get_include": "_custom.registry",
    "inference": "_custom.registry",
    "dask": None,
    "infershape": None,
    "kernel": "_custom.registry",
    "load": "_graph.graph",
    "load_plugin": "_custom.registry",
    "ops": None,
    "ort": None,
    "Profile": "_runtime.profile",
    "opencl_kernel": "_custom.registry",
    "optional": "_custom.registry",
    "QuantizationReport": "_tune.quantization_report",
    "QuantizedGraph": "_tune.quantization_report",
    "quantize": "_tune.quantize",
    "register_adapter": "_custom.registry",
    "register_op": "_custom.registry",
    "required": "_custom.registry",
    "testing": None,
    "unregister": "_custom.registry",
    "tune": "_tune.tune",
    "tune_precision": "_tune.tune_precision",
}

if _TYPE_CHECKING:
    from tolva import dask as dask
    from tolva import infershape, ops, ort, testing
    from tolva._custom.registry import (
        attr,
        dynamic,
        get_include,
        inference,
        kernel,
        load_plugin,
        opencl_kernel,
        optional,
        register_adapter,
        register_op,
        required,
        unregister,
    )
    from tolva._generate.generator import Generator
    from tolva._generate.reply import Reply, Stream
    from tolva._graph.graph import Graph, load
    from tolva._graph.node import Node, Tensor
    from tolva._runtime.profile import Profile
    from tolva._runtime.state import State
    from tolva._tools.convert import Conversion, convert
    from tolva._tune.quantization_report import QuantizationReport, QuantizedGraph
    from tolva._tune.quantize import quantize
    from tolva._tune.tune import tune
    from tolva._tune.tune_precision import tune_precision
    from tolva._tune.tuned import Tuned
    from tolva._tune.tuning import Tuning
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            hint = "; ONNX Runtime's names are in tolva.ort" if name == "InferenceSession" else ""
            raise AttributeError(f"module 'tolva' has no attribute {name!r}{hint}")
        module = _import_module(f"tolva.{_LAZY[name] or name}")
        return getattr(module, name) if _LAZY[name] else module

    def __dir__() -> list[str]:
        return sorted(
            {*globals(), *__all__}
        )  # Without the modules that need an extra, which help() would load.


__all__ = [
    "CPU",
    "NPU",
    "Allocator",
    "ConfigError",
    "Context",
    "Conversion",
    "Delegate",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "FallbackWarning",
    "Generator",
    "Graph",
    "InputError",
    "LimitError",
    "Model",
    "ModelError",
    "Node",
    "OpenCL",
    "Plan",
    "Profile",
    "QuantizationReport",
    "QuantizedGraph",
    "Reply",
    "Result",
    "RunError",
    "ShapeError",
    "State",
    "Step",
    "Stopped",
    "Stream",
    "Tensor",
    "TensorInfo",
    "Tuned",
    "Tuning",
    "UnsupportedError",
    "__version__",
    "attr",
    "build_info",
    "convert",
    "delegates",
    "devices",
    "dynamic",
    "get_include",
    "inference",
    "infershape",
    "kernel",
    "load",
    "load_plugin",
    "opencl_kernel",
    "ops",
    "optional",
    "ort",
    "quantize",
    "register_adapter",
    "register_op",
    "required",
    "testing",
    "tune",
    "tune_precision",
    "unregister",
]
