"""Runs a Python user's kernel for one node, and checks what it returns."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tolva._base.errors import ModelError, RunError
from tolva._base.info import Shape, TensorInfo
from tolva._custom.op import all_attributes, blaming, for_user
from tolva._graph import prototype


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def _wanted(function: Callable[..., Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that the function has parameters for."""
    parameters = [] if isinstance(function, np.ufunc) else _parameters(function) or []
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return attributes
    return {
        parameter.name: attributes[parameter.name] for parameter in parameters if parameter.name in attributes
    }


def _fits(shape: Shape, sizes: tuple[int, ...]) -> bool:
    return shape is None or (
        len(shape) == len(sizes)
        and all(isinstance(a, str) or a in (-1, b) for a, b in zip(shape, sizes, strict=True))
    )


class _Instance:
    """An object of a user's class, and the shapes that it was last resized for."""

    def __init__(self, user: Any) -> None:
        self.user = user
        self.shapes: list[Any] | None = None

    def call(self, method: str, *arguments: Any) -> None:
        if hasattr(self.user, method):
            getattr(self.user, method)(*arguments)


class Runner:
    """Made by the engine when a model is compiled. `run` may be called on several threads at once."""

    def __init__(
        self,
        implementation: Any,
        handle: object,
        node: str,
        inputs: list[TensorInfo | None],
        outputs: list[TensorInfo | None],
        given: dict[str, Any],
        floats_as: np.dtype[Any] | None,
    ) -> None:
        self._implementation = implementation
        self._prototype = prototype.of_handle(handle)
        self._node = node
        self._fixed = sum(not port.dynamic for port in self._prototype.inputs)
        self._inputs = self._padded([for_user(info, floats_as) for info in inputs])
        self._outputs = [for_user(info, floats_as) for info in outputs]
        self._attributes = _wanted(implementation, all_attributes(self._prototype, given))
        self._idle: list[_Instance] = []
        if isinstance(implementation, type):
            with blaming(node, self._prototype.name, "kernel", ModelError):
                self._idle.append(self._new_instance())
        else:
            self._arity = self._count_positional(implementation)

    def _padded(self, inputs: list[Any]) -> list[Any]:
        return inputs + [None] * (self._fixed - len(inputs))

    def _count_positional(self, function: Callable[..., Any]) -> int:
        parameters = _parameters(function)
        if parameters is None or any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
            return len(self._prototype.inputs)
        return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in self._attributes for p in parameters)

    def _new_instance(self) -> _Instance:
        instance = _Instance(self._implementation(**self._attributes))
        try:
            instance.call("prepare", list(self._inputs), list(self._outputs))
        except BaseException:
            instance.call("close")
            raise
        return instance

    def run(self, inputs: list[Any], shapes: list[Shape]) -> list[Any]:
        """`shapes` has None for an output that is absent, or whose size only the kernel can tell."""
        expected = [
            info if info is None or shape is None else replace(info, shape=shape)
            for info, shape in zip(self._outputs, shapes, strict=True)
        ]
        with blaming(self._node, self._prototype.name, "kernel", RunError):
            if isinstance(self._implementation, type):
                return self._checked(self._run_instance(self._padded(inputs), expected, shapes), expected)
            return self._checked(self._run_function(self._padded(inputs)), expected)

    def _run_function(self, inputs: list[Any]) -> Any:
        arguments = inputs[: self._fixed]
        if len(self._prototype.inputs) > self._fixed:
            arguments.append(inputs[self._fixed :])
        # It need not have parameters for last inputs that the node leaves out.
        while len(arguments) > self._arity and (
            arguments[-1] is None or (isinstance(arguments[-1], list) and not arguments[-1])
        ):
            arguments.pop()
        return self._implementation(*arguments, **self._attributes)

    def _run_instance(self, inputs: list[Any], expected: list[TensorInfo | None], shapes: list[Shape]) -> Any:
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = self._new_instance()
        try:
            sizes = [None if array is None else array.shape for array in inputs]
            if sizes != instance.shapes:
                instance.shapes = None
                infos = [
                    info and replace(info, shape=size) for info, size in zip(self._inputs, sizes, strict=True)
                ]
                instance.call("resize", infos, list(expected))
                instance.shapes = sizes
            outputs = [
                None if info is None or shape is None else np.zeros([int(size) for size in shape], info.dtype)
                for info, shape in zip(expected, shapes, strict=True)
            ]
            returned = instance.user.execute(inputs, outputs)
            return outputs if returned is None else returned
        finally:
            self._idle.append(instance)

    def _checked(self, returned: Any, expected: Sequence[TensorInfo | None]) -> list[Any]:
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        ports = self._prototype.outputs
        if ports[-1].dynamic and len(results) == len(ports) and isinstance(results[-1], list | tuple):
            results[-1:] = results[-1]  # A dynamic output may be one list, as a dynamic input is.
        most = len(expected) if ports[-1].dynamic else len(ports)
        if not len(expected) <= len(results) <= most:
            raise RunError(
                f"its kernel returned {len(results)} values, but the node has {len(expected)} outputs"
            )
        for index, info in enumerate(expected):
            if info is None:
                continue
            port = ports[min(index, len(ports) - 1)].name
            if not hasattr(results[index], "__array__"):
                raise RunError(
                    f"its kernel gave {type(results[index]).__name__} for output {port!r}, not an array"
                )
            array = results[index] = np.asarray(results[index])
            is_text = info.dtype == np.dtype(object) and array.dtype.kind in "OSUT"
            if array.dtype != info.dtype and not is_text:
                raise RunError(
                    f"its kernel gave output {port!r} dtype {array.dtype}, but it must be {info.dtype}"
                )
            if not _fits(info.shape, array.shape):
                raise RunError(
                    f"its kernel gave output {port!r} shape {array.shape}, but inference gave {info.shape}"
                )
        return results

    def close(self) -> None:
        while self._idle:
            self._idle.pop().call("close")
