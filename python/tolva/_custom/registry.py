"""Registering operators, kernels and adapters, and loading plugins."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from tolva import _core
from tolva._base.errors import ConfigError, Error, UnsupportedError
from tolva._base.text import suggestion
from tolva._custom.adapter import Adapter
from tolva._custom.kernel import Runner
from tolva._custom.op import DEFINITIONS, Definition, PortSpec, Rule, attribute_rule
from tolva._graph.node import Node, class_of
from tolva._graph.prototype import AttributeType, PortFlag, Prototype, built_in, find, of_handle

Function = TypeVar("Function", bound=Callable[..., Any])
Operator = type[Node] | str

# Each registration in force, with the names that it concerns, as a call that repeats it in another process.
_registrations: list[tuple[set[str], Callable[[], object]]] = []
_loads: Counter[str] = Counter()


def optional(name: str) -> PortSpec:
    """An input or output that a node may leave out."""
    return PortSpec(name, PortFlag.OPTIONAL)


def dynamic(name: str) -> PortSpec:
    """A last input or output that takes any number of tensors."""
    return PortSpec(name, PortFlag.OPTIONAL | PortFlag.DYNAMIC)


def attr(
    default: Any = None,
    *,
    type: Any = None,
    choices: Iterable[Any] | None = None,
    min: float | None = None,
    max: float | None = None,
) -> Rule:
    """An attribute with a default, and limits on its value or on each of its items.

    The default gives the type. Without one, or for an empty list, give `type` as for `required`.
    """
    return attribute_rule(type, default, False, choices, min, max)


def required(
    type: Any, *, choices: Iterable[Any] | None = None, min: float | None = None, max: float | None = None
) -> Rule:
    """An attribute that every node needs: bool, int, float, str, list[int] and so on, or numpy.ndarray."""
    return attribute_rule(type, None, True, choices, min, max)


def _full_name(op: Operator, domain: str = "") -> str:
    if isinstance(op, type) and issubclass(op, Node):
        domain, op = op._prototype.domain, op._prototype.name
    if not isinstance(op, str):
        raise TypeError(f"an operator is what register_op returned, or its name, not {type(op).__name__}")
    name = f"{domain}::{op}" if domain and "::" not in op else op
    return name.removeprefix("ai.onnx::").removeprefix("::")


def _find(full_name: str) -> Prototype:
    domain, _, name = full_name.rpartition("::")
    found = find(domain, name)
    if found is None:
        known = [other.name for other in built_in()] + [min(names) for names, _ in _registrations if names]
        hint = suggestion(full_name, known) or "; call register_op first"
        raise ConfigError(f"there is no operator {full_name!r}{hint}")
    return found


def register_op(
    name: str,
    domain: str = "",
    *,
    inputs: Sequence[str | PortSpec] = ("x",),
    outputs: Sequence[str | PortSpec] = ("y",),
    attrs: Mapping[str, Any] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    infer: Callable[..., Any] | None = None,
    summary: str = "",
) -> type[Node]:
    """Declares an operator, and returns the class that builds its nodes, as `ops.Conv` does.

    `attrs` maps names to defaults, or to `attr(...)` or `required(...)`. `dtypes` maps inputs and outputs to
    the dtypes that they allow. `infer(inputs, attrs)` gets a TensorInfo for each input, and returns
    (dtype, shape) or (dtype, shape, format) for each output. By default the outputs have the first input's
    dtype and the shape that all inputs broadcast to.
    """
    full_name = _full_name(name, domain)
    definition = Definition(inputs, outputs, attrs or {}, dtypes or {}, infer)
    prototype = of_handle(_core.register_op(full_name, summary, *definition.fields(), definition))
    DEFINITIONS[prototype] = definition
    options: dict[str, Any] = {
        "inputs": inputs,
        "outputs": outputs,
        "attrs": attrs,
        "dtypes": dtypes,
        "infer": infer,
    }
    _registrations.append(({full_name}, partial(register_op, full_name, summary=summary, **options)))
    made = class_of(prototype)
    made._check_attribute = staticmethod(definition.check_attribute)  # type: ignore[method-assign]
    return made


def _set_inference(full_name: str, function: Callable[..., Any]) -> None:
    definition = DEFINITIONS.get(_find(full_name))
    if definition is None:
        raise ConfigError(f"{full_name!r} was not registered with register_op, so it has its own inference")
    definition.infer = function
    _registrations.append(({full_name}, partial(_set_inference, full_name, function)))


def inference(op: Operator) -> Callable[[Function], Function]:
    """A decorator that gives an operator its `infer` after `register_op`."""

    def decorate(function: Function) -> Function:
        _set_inference(_full_name(op), function)
        return function

    return decorate


def _add_kernel(full_name: str, dtypes: list[Any], provider: str | None, implementation: Any) -> None:
    if not callable(implementation) or (
        isinstance(implementation, type) and not hasattr(implementation, "execute")
    ):
        raise ConfigError("a kernel is a function, or a class with a method execute(inputs, outputs)")
    _core.register_kernel(full_name, dtypes, provider, partial(Runner, implementation))
    _registrations.append(({full_name}, partial(_add_kernel, full_name, dtypes, provider, implementation)))


def kernel(
    op: Operator, dtype: Any = None, device: str = "cpu", provider: str | None = None
) -> Callable[[Function], Function]:
    """A decorator that makes a function or a class compute an operator, also in place of a built-in kernel.

    `dtype` is that of the first input: one, a list, or None for all. A function takes the inputs as arrays
    and the attributes as keywords, and returns the outputs. A class has `execute(inputs, outputs)`, and may
    have `__init__(**attrs)`, `prepare(inputs, outputs)`, `resize(inputs, outputs)` and `close()`.
    """
    if device != "cpu":
        raise UnsupportedError(f"a Python kernel runs on the device 'cpu', not {device!r}; see opencl_kernel")
    full_name = _full_name(op)
    attributes = _find(full_name).attributes.values()
    if any(attribute.type == AttributeType.GRAPH for attribute in attributes):
        raise UnsupportedError(f"{full_name} runs subgraphs, which a user's kernel cannot")
    dtypes = [] if dtype is None else list(dtype) if isinstance(dtype, list | tuple | set) else [dtype]

    def decorate(implementation: Function) -> Function:
        _add_kernel(full_name, dtypes, provider, implementation)
        return implementation

    return decorate


def opencl_kernel(op: Operator, source: str, entry: str, dtype: Any = "float32") -> None:
    """Makes the kernel `entry` of an OpenCL C source compute an operator on OpenCL devices.

    It runs with a work-item for each element of the first output. Its pointers get the inputs and then the
    outputs, dense and row-major. A number gets the attribute of its name, or else that count of elements.
    """
    full_name = _full_name(op)
    _find(full_name)
    _core.register_opencl_kernel(full_name, source, entry, dtype)
    _registrations.append(({full_name}, partial(opencl_kernel, full_name, source, entry, dtype)))


def _spans(opsets: int | Iterable[int] | None) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive opsets. (0, 0) is all."""
    if opsets is None:
        return [(0, 0)]
    numbers = sorted(set(opsets) if isinstance(opsets, Iterable) else {opsets})
    if not numbers or not all(isinstance(number, int) and number > 0 for number in numbers):
        raise ConfigError(f"opsets is a positive integer, several, or None for all, not {opsets!r}")
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return [(run[0], run[-1]) for run in runs]


def _add_adapter(span: tuple[int, int], adapter: Adapter) -> None:
    origin = adapter.origin
    _core.register_adapter(origin, *span, adapter.target, adapter)
    _registrations.append(({origin, adapter.target or origin}, partial(_add_adapter, span, adapter)))


def register_adapter(
    op: Operator | None = None,
    origin: str | Iterable[str] | None = None,
    *,
    opsets: int | Iterable[int] | None = None,
    parse: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    expand: Callable[[list[Any], dict[str, Any]], Any] | None = None,
) -> None:
    """Maps the operator `origin`, such as "com.acme::Add", to ours in the files that are read from now on.

    With `op`, the node becomes one of that operator, with its attributes copied or passed through `parse`.
    With `expand(inputs, attrs)`, it becomes the nodes that this builds on the input tensors and returns.
    """
    if (op is None) == (expand is None) or (op is None and origin is None):
        raise ConfigError("an adapter needs either an operator to map to, or an origin and expand=")
    target = None if op is None else _full_name(op)
    if target is not None:
        _find(target)
    origins = [origin or target or ""] if isinstance(origin, str | None) else list(origin)
    for span in _spans(opsets):
        for name in map(_full_name, origins):
            _add_adapter(span, Adapter(name, target, parse, expand))


def unregister(name: Operator) -> bool:
    """Removes the prototype, kernels and adapters that users registered under a name, for later models.

    Returns whether there were any.
    """
    full_name = _full_name(name)
    _registrations[:] = [entry for entry in _registrations if full_name not in entry[0]]
    if any(not names for names, _ in _registrations):  # A plugin may register it again on being repeated.
        _registrations.append((set(), partial(unregister, full_name)))
    return _core.unregister(full_name)


def load_plugin(path: str | os.PathLike[str]) -> list[str]:
    """Loads a shared library built against `get_include()`, and returns the names that it registers."""
    path = os.path.abspath(path)
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    # The system's loader knows a library by its path, and would not notice that it has been rebuilt.
    folder, file = os.path.split(path)
    spelling = os.path.join(folder, *["."] * _loads[path], file)
    try:
        names = _core.load_plugin(spelling)
    except Error as error:
        error._add_context(f"plugin {path!r}")
        raise
    _loads[path] += 1
    _registrations.append((set(), partial(load_plugin, path)))
    return list(dict.fromkeys(names.splitlines()))


def get_include() -> str:
    """The folder to give a C compiler with -I, for `<tolva/plugin.h>` and `<tolva/tolva.h>`."""
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")


def registrations(operators: Collection[str] | None = None) -> list[Callable[[], object]]:
    """Calls that repeat what has been registered, or only the plugins and what concerns those operators.

    They pickle if the users' functions do.
    """
    return [
        repeat
        for names, repeat in _registrations
        if operators is None or not names or not names.isdisjoint(operators)
    ]


@contextmanager
def repeated(calls: Iterable[Callable[[], object]]) -> Iterator[None]:
    """Puts another process's `registrations()` in force for the models that are built inside the block."""
    before = list(_registrations)
    names: set[str] = set()
    try:
        for call in calls:
            made = call()
            names.update(made if isinstance(made, list) else ())  # A plugin's.
        yield
    finally:
        names.update(*(entry[0] for entry in _registrations if entry not in before))
        for name in names:
            _core.unregister(name)
        for own, repeat in before if names else ():
            if not own or own & names:
                repeat()
        _registrations[:] = before
