"""The `onnx.backend.base` interface, through which ONNX's own test suite and other tools drive an engine.

    outputs = tolva.backend.prepare(onnx.load("model.onnx")).run([image])

Importing this module needs the `onnx` package.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import tolva

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's test runner and `run_node` pass these along with the model's options.
_OTHER_KEYWORDS = ("rtol", "atol", "opset_version")


class BackendRep(base.BackendRep):
    """A prepared model. `model` is the `tolva.Model`."""

    def __init__(self, model: tolva.Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", model.outputs.keys())

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list, a mapping by name or one array. The outputs can be had by position or by name.

        Keyword arguments, such as `timeout`, go to `Model.run`.
        """
        feed = inputs if isinstance(inputs, Mapping | list | tuple) else [inputs]
        return self._outputs(*self.model.run(feed, None, **kwargs))


def _describe(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(np.asarray(value[0] if value else np.float32(0)).dtype)
        return helper.make_tensor_sequence_value_info(name, element, None)
    array = np.asarray(value)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


class Backend(base.Backend):
    """Keyword arguments go to `tolva.Model`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the device and all the model's operators are supported."""
        try:
            tolva._core.census(model)
        except tolva.UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise tolva.DeviceError(f"the device must be 'CPU', not {device!r}; choose others with context=")
        options = {name: value for name, value in kwargs.items() if name not in _OTHER_KEYWORDS}
        return BackendRep(tolva.Model(model, **options))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at the newest opset or at `opset_version`."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise tolva.InputError(f"the node takes the inputs {names}, but the list has {len(inputs)}")
        feed = dict(inputs) if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [_describe(name, value) for name, value in feed.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        newest = onnx.defs.onnx_ml_opset_version() if node.domain == "ai.onnx.ml" else 1
        version = kwargs.get("opset_version", newest if node.domain else onnx.defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, feed, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
