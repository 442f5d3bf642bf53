"""The engines that a model can be checked against. Each gives as many of the named tensors as it can."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tolva._base.arrays import as_numpy
from tolva._base.errors import ConfigError, Error, UnsupportedError
from tolva._base.other_engines import import_peer
from tolva._graph.graph import load
from tolva._runtime.context import Context
from tolva._runtime.model import Model

Values = dict[str, Any]
_CONTAINER_MAGIC = b"\x89TOLVA"


def _unrounded(source: object, model: Model) -> object:
    """The model's source graph, as it was before `weights=` or `precision=` rounded it."""
    if not isinstance(source, Model):
        return source
    return model._native if model._original is None else model._original.source()


def _unoptimized(source: object, model: Model, feed: Mapping[str, Any], names: Sequence[str]) -> Values:
    context = Context(threads=model.context.threads)
    options: dict[str, Any] = {"precision": {}, "optimize": False, "winograd": False}
    plain = Model(_unrounded(source, model), context, shapes=model._native.shapes, **options)
    return dict(plain.run(feed, names).items())


def _package(name: str) -> ModuleType:
    return import_peer(name, name.partition(".")[0], ConfigError)


def _model_proto(source: object, model: Model) -> Any:
    """The ONNX file itself where there is one, so that tolva's reading of it is checked too."""
    onnx = _package("onnx")
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            if file.read(len(_CONTAINER_MAGIC)) != _CONTAINER_MAGIC:
                return onnx.load(os.fspath(source), format="protobuf")
    elif isinstance(source, onnx.ModelProto):
        return onnx.load_from_string(source.SerializeToString())
    elif isinstance(source, bytes) and not source.startswith(_CONTAINER_MAGIC):
        return onnx.load_from_string(source)
    return onnx.load_from_string(load(_unrounded(source, model)).to_onnx())


def _probed(source: object, model: Model, names: Sequence[str]) -> Any:
    """The model with each of those tensors that it has as an output."""
    proto = _model_proto(source, model)
    graph = proto.graph
    hidden = {name for node in graph.node for name in node.output} - {output.name for output in graph.output}
    for name in names:
        if name in hidden:
            graph.output.add(name=name)
    if model._native.shapes:
        del graph.value_info[:]
        for info in (*graph.input, *graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    return proto


def typed_feed(model: Model, feed: Mapping[str, Any]) -> Values:
    """Other engines convert nothing themselves."""
    infos = dict(model.inputs.items()) | model._defaults
    return {
        name: as_numpy(value).astype(infos[name].dtype, order="C")
        if infos[name].kind == "tensor" and value is not None
        else value
        for name, value in feed.items()
    }


def _onnxruntime(source: object, model: Model, feed: Mapping[str, Any], names: Sequence[str]) -> Values:
    runtime = _package("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    proto = _probed(source, model, names)
    session = runtime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    values = session.run(None, typed_feed(model, feed))
    return dict(zip((output.name for output in proto.graph.output), values, strict=True))


def _onnx(source: object, model: Model, feed: Mapping[str, Any], names: Sequence[str]) -> Values:
    proto = _probed(source, model, names)
    with np.errstate(all="ignore"):
        values = _package("onnx.reference").ReferenceEvaluator(proto).run(None, typed_feed(model, feed))
    return dict(zip((output.name for output in proto.graph.output), values, strict=True))


ENGINES: dict[str, Callable[[object, Model, Mapping[str, Any], Sequence[str]], Values]] = {
    "unoptimized": _unoptimized,
    "onnxruntime": _onnxruntime,
    "onnx": _onnx,
}


def run(engine: str, source: object, model: Model, feed: Mapping[str, Any], names: Sequence[str]) -> Values:
    try:
        return ENGINES[engine](source, model, feed, names)
    except (Error, MemoryError):
        raise
    except Exception as error:  # Each engine has errors of its own.
        raise UnsupportedError(f"the reference {engine!r} cannot run the model: {error}") from error
