"""InferenceSession."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tolva import _core
from tolva._base.errors import ConfigError, InputError, Stopped
from tolva._base.info import TensorInfo
from tolva._base.other_engines import EXECUTION_PROVIDERS
from tolva._base.text import suggestion
from tolva._runtime.context import Context
from tolva._runtime.model import Model
from tolva.ort._binding import IOBinding, OrtValue
from tolva.ort._options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from tolva.ort._types import type_name

PROVIDERS = ("CPUExecutionProvider",)
# ONNX Runtime reads these, for things that tolva does not have.
_IDLE_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _describe(info: TensorInfo) -> NodeArg:
    shape = info.shape if info.kind == "tensor" else None
    return NodeArg(info.name, type_name(info), [None if size == -1 else size for size in shape or ()])


def _check_providers(providers: Providers, options: Sequence[Mapping[str, Any]] | None) -> None:
    """As in ONNX Runtime, one of its providers that is not there is a warning, and the CPU takes over."""
    providers = [providers] if isinstance(providers, str) else providers or ()
    if options and len(options) != len(providers):
        raise ConfigError(f"there are {len(providers)} providers, but {len(options)} provider_options")
    for provider in providers:
        name = provider[0] if isinstance(provider, tuple | list) and len(provider) == 2 else provider
        if not isinstance(name, str):
            raise ConfigError(f"a provider is a name, or a pair of a name and its options, not {provider!r}")
        if name not in EXECUTION_PROVIDERS:
            raise ConfigError(f"there is no provider {name!r}{suggestion(name, EXECUTION_PROVIDERS)}")
        if name not in PROVIDERS:
            warnings.warn(f"provider {name!r} is not available, so the model runs on the CPU", stacklevel=3)


def _context(options: SessionOptions) -> Context | None:
    parallel = options.execution_mode == ExecutionMode.ORT_PARALLEL
    threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
    return Context(threads=threads, parallel=parallel) if threads or parallel else None


class InferenceSession:
    """A model behind ONNX Runtime's interface. `model` is the `tolva.Model`, with its plan and hooks."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a tolva.ort.SessionOptions, not {type(sess_options)}")
        for name in kwargs.keys() - _IDLE_KEYWORDS:
            known = ["sess_options", "providers", "provider_options", *_IDLE_KEYWORDS]
            raise ConfigError(f"a session has no option {name!r}{suggestion(name, known)}")
        _check_providers(providers, provider_options)
        self._options = options = sess_options or SessionOptions()
        optimize = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        self.model = Model(path_or_bytes, _context(options), optimize=optimize)
        self._pin(options._sizes)
        # Libraries that cache or copy sessions read these.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._output_names = self.model.outputs.keys()
        self._profiling = options.enable_profiling
        self._last_feed: Mapping[str, Any] | None = None
        if options.optimized_model_filepath:
            _core.load_graph(self.model._native).save(options.optimized_model_filepath, False)

    def _pin(self, sizes: Mapping[Any, int]) -> None:
        shapes = {info.name: info.shape or () for info in self.model.inputs}
        pinned = {
            name: [sizes.get(size, size) for size in shape]
            for name, shape in shapes.items()
            if sizes.keys() & shape
        }
        if pinned:
            self.model.resize(pinned)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        wanted = None if not output_names or output_names == self._output_names else output_names
        if self._profiling:
            self._last_feed = dict(input_feed)
        if run_options is None:
            return list(self.model.run(input_feed, wanted)._items)
        return self._run(wanted, input_feed, {}, run_options)

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        out: Mapping[str, Any],
        options: RunOptions | None,
    ) -> list[Any]:
        if options is not None and options.terminate:
            raise Stopped("the run's options say to terminate")
        stop = None if options is None else options._stop
        return list(self.model._run_with(feed, names, out or None, stop=stop)._items)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        return [OrtValue(value) for value in self.run(output_names, feed, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which then calls `callback(outputs, user_data, error_message)`."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._targets:
            raise InputError("the binding has no outputs; add them with bind_output")
        out = {name: target for name, target in iobinding._targets.items() if target is not None}
        iobinding._results = self._run(list(iobinding._targets), iobinding._inputs, out, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(info) for info in self.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(info) for info in self.model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_describe(info) for info in self.model._defaults.values()]

    def get_modelmeta(self) -> ModelMetadata:
        header = self.model._header
        return ModelMetadata(
            producer_name=header.get("producer_name", ""),
            graph_name=self.model._name,
            graph_description=header.get("graph_doc_string", ""),
            domain=header.get("domain", ""),
            description=header.get("doc_string", ""),
            version=int(header.get("model_version", 0)),
            custom_metadata_map=self.model.metadata.copy(),
        )

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(PROVIDERS)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in PROVIDERS}

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        _check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """Does nothing: there is no other provider to fall back from."""

    def enable_fallback(self) -> None:
        """Does nothing: there is no other provider to fall back from."""

    def end_profiling(self) -> str:
        """With `enable_profiling`: profiles the last feed of `run`, and returns the trace's path."""
        feed, self._last_feed, self._profiling = self._last_feed, None, False
        if feed is None:
            return ""
        path = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        self.model.profile(feed).save(path)
        return path
