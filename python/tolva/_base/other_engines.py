"""Imports other engines, which tolva needs only where the user asks for one."""

import importlib
from types import ModuleType

from tolva._base.errors import Error

# What some build of ONNX Runtime has or had. One of these that is absent is missing hardware, and no mistake.
EXECUTION_PROVIDERS = tuple(
    f"{name}ExecutionProvider"
    for names in (
        "ACL ArmNN Azure CANN CoreML CPU CUDA Dml Dnnl Js MIGraphX Nnapi NvTensorRTRTX OpenVINO QNN Rknpu",
        "ROCM SNPE Tensorrt Tvm VitisAI VSINPU WebGpu WebNN Xnnpack",
    )
    for name in names.split()
)


def import_peer(name: str, requirement: str, failure: type[Error]) -> ModuleType:
    """Raises `failure` unless `name` is there, and is really another engine."""
    try:
        package = importlib.import_module(name)
    except ImportError as error:
        raise failure(f"this needs the package {name}: pip install {requirement}") from error
    if package.__name__ == "tolva.ort":
        raise failure(f"after tolva.ort.install(), {name} is tolva itself")
    return package
