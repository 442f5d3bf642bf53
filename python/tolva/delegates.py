"""Delegates, and those that hand partitions, as ONNX, to OpenVINO or to a provider of ONNX Runtime.

Both runtimes report usage to their makers unless told not to: see docs/devices.md.
"""

import abc
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tolva import _core
from tolva._base.errors import ConfigError, DeviceError, Error, RunError
from tolva._base.other_engines import EXECUTION_PROVIDERS, import_peer
from tolva._base.text import suggestion

if TYPE_CHECKING:
    from tolva._graph.graph import Graph
    from tolva._graph.node import Node

__all__ = ["NPU", "Delegate", "ExecutionProvider", "OpenVINO"]


class Delegate(abc.ABC):
    """Another runtime, which takes the parts of a graph that it supports. Plans show it by its `name`."""

    @property
    def name(self) -> str:
        return self.__dict__.get("name") or type(self).__name__.lower()

    @name.setter
    def name(self, name: str) -> None:
        self.__dict__["name"] = name

    def open(self) -> None:  # noqa: B027
        """Called by each context that lists the delegate. Raises a DeviceError if its device is missing."""

    @abc.abstractmethod
    def supports(self, node: "Node") -> bool:
        """Whether to take a node of the source graph."""

    @abc.abstractmethod
    def compile(self, graph: "Graph") -> Callable[..., Any]:
        """A function from the graph's inputs, by position, to its one output or a sequence of them all.

        Several threads may call it at once.
        """

    def _choose(self, native: _core.Graph) -> set[str]:
        from tolva._graph.graph import Graph

        return {node.name for node in Graph._of(native).nodes if self.supports(node)}

    def _compile(self, native: _core.Graph) -> Callable[[list[Any]], list[Any]]:
        from tolva._graph.graph import Graph

        graph = Graph._of(native)
        names = [tensor.name for tensor in graph.outputs]
        compiled = self.compile(graph)
        if not callable(compiled):
            raise DeviceError(
                f"{type(self).__name__}.compile must return a callable, not {type(compiled).__name__}"
            )

        def run(inputs: list[Any]) -> list[Any]:
            result = compiled(*inputs)
            if isinstance(result, Mapping):
                result = [result[name] for name in names if name in result]
            outputs = (
                [result] if hasattr(result, "__array__") or not isinstance(result, Iterable) else list(result)
            )
            if result is None or len(outputs) != len(names):
                given = "None" if result is None else f"{len(outputs)} outputs"
                raise RunError(f"delegate '{self.name}' gave {given} for the outputs {names}")
            return outputs

        return run


def _runtime(name: str) -> ModuleType:
    return import_peer(name, f"'tolva[{name}]'", DeviceError)


class _OnnxDelegate(Delegate):
    """Asks the runtime about each kind of node once, by showing it a model of that node alone."""

    def __init__(self) -> None:
        self._answers: dict[object, bool] = {}

    def _accepts(self, model: bytes) -> bool:
        raise NotImplementedError

    def supports(self, node: "Node") -> bool:
        from tolva._graph.parts import alone

        inputs = [tensor for tensor in node.inputs if tensor is not None]
        operands = [
            (str(tensor.dtype), len(tensor.shape or ()), tensor.node.type == "Const") for tensor in inputs
        ]
        kind = (node.domain, node.type, repr(operands), repr(dict(node.attrs)))
        if kind not in self._answers:
            try:
                self._answers[kind] = self._accepts(alone(node).to_onnx())
            except Error:
                self._answers[kind] = False
        return self._answers[kind]


class OpenVINO(_OnnxDelegate):
    """OpenVINO on one of its devices: "CPU", "GPU" or "NPU". `properties` are those of its compile_model.

    Except on an NPU, it computes in the model's own types unless the properties say otherwise.
    """

    name = "openvino"

    def __init__(self, device: str = "CPU", properties: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.device = device
        exact = {} if device.startswith("NPU") else {"EXECUTION_MODE_HINT": "ACCURACY"}
        self.properties = exact | dict(properties or {})

    def open(self) -> None:
        present = _runtime("openvino").Core().available_devices
        if not any(self.device in (name, name.partition(".")[0]) for name in present):
            raise DeviceError(f"OpenVINO has no device '{self.device}', only {', '.join(present) or 'none'}")

    def _accepts(self, model: bytes) -> bool:
        core = _runtime("openvino").Core()
        try:
            converted = core.read_model(model)
            taken = core.query_model(converted, self.device, self.properties)
        except RuntimeError:
            return False
        return all(operation.get_friendly_name() in taken for operation in converted.get_ops())

    def compile(self, graph: "Graph") -> Callable[..., Any]:
        import threading

        core = _runtime("openvino").Core()
        try:
            compiled = core.compile_model(core.read_model(graph.to_onnx()), self.device, self.properties)
        except RuntimeError as error:
            raise DeviceError(
                f"OpenVINO could not compile the partition at '{graph.name}': {error}"
            ) from error
        own = threading.local()  # A request serves one call at a time.

        def run(*inputs: Any) -> Any:
            if not hasattr(own, "request"):
                own.request = compiled.create_infer_request()
            try:
                return own.request.infer(list(inputs), share_inputs=True).to_tuple()
            except RuntimeError as error:
                raise DeviceError(f"OpenVINO failed in the partition at '{graph.name}': {error}") from error

        return run

    def __repr__(self) -> str:
        return f"OpenVINO({self.device!r})"


class NPU(OpenVINO):
    """Intel's NPU, through OpenVINO. `frequency` is 1 (low power), 2 (balanced), 3 (high) or 4 (highest)."""

    name = "npu"

    # The driver has no setting for the clock itself; these are the documented properties that steer it.
    _LEVELS: Mapping[int, Mapping[str, str]] = {
        1: {"WORKLOAD_TYPE": "EFFICIENT", "MODEL_PRIORITY": "LOW"},
        2: {"MODEL_PRIORITY": "MEDIUM"},
        3: {"PERFORMANCE_HINT": "LATENCY", "MODEL_PRIORITY": "HIGH"},
        4: {"PERFORMANCE_HINT": "LATENCY", "MODEL_PRIORITY": "HIGH", "NPU_TURBO": "YES"},
    }

    def __init__(self, frequency: int = 3) -> None:
        if isinstance(frequency, bool) or not isinstance(frequency, int) or frequency not in self._LEVELS:
            raise ConfigError(
                f"frequency is 1 (low power), 2 (balanced), 3 (high) or 4 (highest), not {frequency!r}"
            )
        super().__init__("NPU", self._LEVELS[frequency])
        self.frequency = frequency

    def __repr__(self) -> str:
        return f"NPU(frequency={self.frequency})"


class ExecutionProvider(_OnnxDelegate):
    """One of ONNX Runtime's providers, such as "TensorrtExecutionProvider" or "Tensorrt", with options."""

    def __init__(self, name: str, /, **options: Any) -> None:
        super().__init__()
        self.provider = name.removesuffix("ExecutionProvider") + "ExecutionProvider"
        # Otherwise a misspelt name would pass for missing hardware, and the CPU would do the work.
        if (
            self.provider not in EXECUTION_PROVIDERS
            and self.provider not in _runtime("onnxruntime").get_available_providers()
        ):
            raise DeviceError(
                f"ONNX Runtime has no {self.provider}{suggestion(self.provider, EXECUTION_PROVIDERS)}"
            )
        self.options = options
        self.name = f"onnxruntime:{name.removesuffix('ExecutionProvider').lower()}"

    def open(self) -> None:
        present = _runtime("onnxruntime").get_available_providers()
        if self.provider not in present:
            raise DeviceError(f"ONNX Runtime has no {self.provider}, only {', '.join(present)}")

    def _session(self, model: bytes) -> Any:
        onnxruntime = _runtime("onnxruntime")
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        # Its threads must not spin while the steps between partitions want the cores.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.provider != "CPUExecutionProvider":
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return onnxruntime.InferenceSession(
            model, settings, [(self.provider, self.options)], enable_fallback=0
        )

    def _accepts(self, model: bytes) -> bool:
        try:
            self._session(model)
        except Exception:  # Its errors share no other base.
            return False
        return True

    def compile(self, graph: "Graph") -> Callable[..., Any]:
        try:
            session = self._session(graph.to_onnx())
        except Exception as error:
            raise DeviceError(
                f"{self.provider} could not compile the partition at '{graph.name}': {error}"
            ) from error
        names = [tensor.name for tensor in graph.inputs]

        def run(*inputs: Any) -> Any:
            try:
                return session.run(None, dict(zip(names, inputs, strict=True)))
            except Exception as error:
                raise DeviceError(
                    f"{self.provider} failed in the partition at '{graph.name}': {error}"
                ) from error

        return run

    def __repr__(self) -> str:
        return f"ExecutionProvider({self.provider!r})"
