"""The model that users hold.

It sorts out Python's arguments. The extension passes them on to the C API, which compiles and runs.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tolva import _core
from tolva._base.errors import ConfigError, InputError, ModelError
from tolva._base.info import TensorInfos
from tolva._base.read_only import ReadOnlyDict
from tolva._base.text import Table, Tabular, printable
from tolva._runtime.context import Context, default_context
from tolva._runtime.feed import (
    Feed,
    Hook,
    by_name,
    check_hooks,
    destinations,
    from_call,
    output_names,
    seconds,
)
from tolva._runtime.original_weights import Original
from tolva._runtime.plan import Plan
from tolva._runtime.precision import (
    Config,
    Precision,
    Weights,
    precision_options,
    weights_options,
)
from tolva._runtime.result import Result

if TYPE_CHECKING:
    from tolva._runtime.profile import Profile
    from tolva._runtime.state import State

Shapes = Mapping[str, Sequence[int | str | None] | None]


def declared_shapes(shapes: Shapes) -> dict[str, Any]:
    """The `shapes` argument as the engine takes it."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes is a dict from input names to shapes, not {type(shapes).__name__}")
    return {
        name: tuple(shape) if isinstance(shape, list | np.ndarray) else shape
        for name, shape in shapes.items()
    }


class Model(Tabular):
    """A compiled model. Any number of threads may run it at once.

    `source` is a path, bytes, an `onnx.ModelProto` or a `Graph`. `shapes` gives inputs their shapes, in place
    of what the file declares: an integer pins a size, and a string frees it. With `optimize=False` there is
    one step for each node. That, or `winograd=False`, keeps convolutions direct. `weights` stores large
    matrices as "float16", "bfloat16", "int8" or "int4" ("int4:64" sets the block size); sums stay float32.

    `precision` is "float32", "float16", "bfloat16", "int8", or a mapping from node names, globs or
    "type:Conv" to those. `config` is the path of a file whose `[execution_plan]` says the same.

    Once the model is built, anything may happen to its files. With `mmap=True` they stay mapped instead, so
    that processes share their pages, and nobody may write into them.
    """

    def __init__(
        self,
        source: str | bytes | os.PathLike[str] | object,
        context: Context | None = None,
        *,
        shapes: Shapes | None = None,
        precision: Precision | None = None,
        config: Config | None = None,
        weights: Weights | None = None,
        optimize: bool = True,
        winograd: bool = True,
        mmap: bool = False,
    ) -> None:
        if not isinstance(context, Context | None):
            raise ConfigError(f"context must be a tolva.Context, not {type(context).__name__}")
        narrow = weights_options(weights)
        self._context: Context | None = context or default_context()
        self._given_context = context
        if precision is None and config is None:
            precision = self.context._default_precision
        self._options: dict[str, Any] = {"optimize": optimize, "winograd": winograd}
        asked = precision_options(precision, config)
        original = Original(source)
        source = original.read(source)
        self._native = _core.Model(
            source,
            self.context._native,
            shapes={} if shapes is None else declared_shapes(shapes),
            mmap=mmap,
            **self._options,
            **narrow,
            **asked,
        )
        self._original = original.keep(source) if self._native.is_rounded else None
        self._name, declared, self._metadata, self._header = _core.describe(self._native)
        self._input_names = self._native.input_names
        self._defaults = {info.name: info for info, has_default in declared if has_default}
        self._optional = frozenset(info.name for info, _ in declared if info.optional)

    @property
    def inputs(self) -> TensorInfos:
        """The inputs that a run needs, by position or by name."""
        return self._native.inputs

    @property
    def outputs(self) -> TensorInfos:
        return self._native.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The file's own key-value pairs, read-only."""
        return ReadOnlyDict(self._metadata)

    @property
    def context(self) -> Context:
        if self._context is None:
            raise ModelError("the model is closed")
        return self._context

    @property
    def plan(self) -> Plan:
        """The steps and the memory, for the shapes that ran last."""
        return Plan(*self._native.plan())

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Runs on inputs given by position or by keyword. Gives the one output, or a tuple of several."""
        values = self.run(from_call(self._input_names, inputs, named) if named else inputs)._items
        return values[0] if len(values) == 1 else values

    def run(
        self,
        feed: Feed,
        outputs: Iterable[str] | None = None,
        *,
        before: Hook | None = None,
        after: Hook | None = None,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs on a mapping by name, or a list by position.

        `outputs` names any tensors of the source graph, in place of its outputs. The hooks are called around
        each step as `hook(inputs, outputs, step)`, and end the run with `Stopped` by returning False; so does
        passing `timeout` seconds. `out` maps output names to arrays to write into.
        """
        if outputs is None and before is None and after is None and out is None and timeout is None:
            result = self._native.run(feed)
            if result is not None:
                return result
        return self._run_with(feed, outputs, out, before, after, timeout)

    def _run_with(
        self,
        feed: Feed,
        outputs: Iterable[str] | None,
        out: Mapping[str, Any] | None,
        before: Hook | None = None,
        after: Hook | None = None,
        timeout: float | None = None,
        stop: bytearray | None = None,
    ) -> Result:
        """Any thread may end the run by setting the byte in `stop`."""
        check_hooks(before, after)
        native = self._native
        named = by_name(feed, self._input_names, self._optional)
        chosen = output_names(outputs)
        names = native.output_names if chosen is None else chosen
        producers = native.producers if chosen is None else tuple(map(native.all_producers.get, chosen))
        targets = None if out is None else destinations(out, names)
        values = native.run_with(named, chosen, targets, before, after, seconds(timeout), stop)
        return Result(names, values, producers)

    def profile(self, feed: Feed, runs: int = 10) -> "Profile":
        """Times each step over that many runs, after one to warm up."""
        from tolva._runtime.profile import Profile, run_count

        named = by_name(feed, self._input_names, self._optional)
        return Profile(*self._native.profile(named, run_count(runs)))

    def stateful(self, carry: Mapping[str, str] | None = None) -> "State":
        """A state that carries outputs to inputs, as {output: input}. None pairs `present*` with `past*`."""
        from tolva._runtime.state import State

        return State(self, carry)

    def resize(self, shapes: Shapes) -> None:
        """Declares other shapes for these inputs. Symbolic sizes need no call. Failure changes nothing."""
        former = self._native
        self._native = former.resize(declared_shapes(shapes))
        if former.closed:  # By another thread, meanwhile.
            self._native.close()

    def close(self) -> None:
        """Releases the weights and the memory now, or when the runs that are under way have finished."""
        self._native.close()
        self._context = self._given_context = self._original = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the whole graph, so it needs no file. Loading it compiles the model again."""
        settings = {"context": self._given_context, "shapes": self._native.shapes, **self._options}
        return {"source": _core.load_graph(self._native).to_container(), **settings}

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Model.__init__(self, **arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _table(self) -> Table:
        rows = [("input", *row) for row in self.inputs._table().rows]
        rows += [("output", *row) for row in self.outputs._table().rows]
        return Table(("", "name", "type", "shape"), "<<<<", rows, f"tolva.Model {printable(self._name)!r}")
