"""The model that users hold.

What runs is a variant, compiled by the extension for one choice of shapes, outputs and fed initializers. An
ordinary call goes straight to the main one. All else is sorted out here, and may compile another.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tolva import _core
from tolva._base.errors import ConfigError, InputError, LimitError, ModelError, RunError, ShapeError
from tolva._base.info import TensorInfos
from tolva._base.mapping import mapped
from tolva._base.read_only import ReadOnlyDict
from tolva._base.text import Table, Tabular, printable
from tolva._runtime import feed as _feed
from tolva._runtime.context import Context, default_context, whole_number
from tolva._runtime.plan import Plan
from tolva._runtime.precision import Config, Precision, storage_name, with_precision
from tolva._runtime.result import Result
from tolva._runtime.sizes import guess_shape

if TYPE_CHECKING:
    from tolva._runtime.profile import Profile
    from tolva._runtime.state import State

Shapes = Mapping[str, Sequence[int | str | None] | None]

# Besides the main one. Each holds its steps and plans, and shares the weights.
_CACHED_VARIANTS = 8
_MAX_PROFILED_RUNS = 1_000_000


class _Variants:
    """A model's compilations for one declaration of its inputs' shapes. Resizing replaces them together."""

    def __init__(self, native: _core.Model, shapes: dict[str, Any]) -> None:
        self.native = native
        self.shapes = shapes
        self.closed = False
        self.main = native.compile(None, (), shapes)
        self.inputs, self.outputs = map(TensorInfos, self.main.signature())
        self._others: dict[tuple[tuple[str, ...] | None, frozenset[str]], _core.Variant] = {}

    def get(self, outputs: tuple[str, ...] | None, fed: frozenset[str]) -> _core.Variant:
        key = (None if outputs == self.main.output_names else outputs, fed)
        if key == (None, frozenset()):
            return self.main
        # Each operation on the dict is atomic, and the worst that a race can do is to compile twice.
        variant = self._others.get(key) or self.native.compile(*key, self.shapes)
        self._others[key] = self._others.pop(key, variant)
        for unused in list(self._others)[:-_CACHED_VARIANTS]:
            self._others.pop(unused, None)
        return variant

    def at_likely_shapes(self) -> _core.Variant:
        """Some weights are packed only for known shapes, so this guesses the sizes that are free."""
        likely = {info.name: guess_shape(info) for info in self.inputs if info.shape is not None}
        if any(self.inputs[name].shape != shape for name, shape in likely.items()):
            with contextlib.suppress(ShapeError, RunError, LimitError):
                return self.native.compile(None, (), self.shapes | likely)
        return self.main

    def close(self) -> None:
        self.closed = True
        self.native.close()
        for variant in (self.main, *list(self._others.values())):
            variant.close()


class Model(Tabular):
    """A compiled model. Any number of threads may run it at once.

    `source` is a path, bytes, an `onnx.ModelProto` or a `Graph`. `shapes` gives inputs their shapes, in place
    of what the file declares: an integer pins a size, and a string frees it. With `optimize=False` there is
    one step for each node. That, or `winograd=False`, keeps convolutions direct. `weights` stores large
    matrices as "float16", "bfloat16", "int8" or "int4" ("int4:64" sets the block size); sums stay float32.

    `precision` is "float32", "float16", "bfloat16", or a mapping from node names, globs or "type:Conv" to
    those. `config` is the path of a file whose `[execution_plan]` says the same.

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
        weights: str | None = None,
        optimize: bool = True,
        winograd: bool = True,
        mmap: bool = False,
    ) -> None:
        if not isinstance(context, Context | None):
            raise ConfigError(f"context must be a tolva.Context, not {type(context).__name__}")
        weights = storage_name(weights)
        self._context: Context | None = context or default_context()
        self._given_context = context
        if precision is None and config is None:
            precision = self.context._default_precision
        self._options: dict[str, Any] = {"optimize": optimize, "winograd": winograd, "weights": weights}
        self._original = None
        if weights is not None:
            from tolva._runtime.original_weights import Original

            self._original = Original(source)
            source = source if mmap else self._original.read(source)
        source = mapped(source) if mmap else source
        native = _core.Model(with_precision(source, precision, config), self.context._native, **self._options)
        self._name, declared, self._metadata, self._header = native.describe()
        self._input_names = tuple(info.name for info, has_default in declared if not has_default)
        self._defaults = {info.name: info for info, has_default in declared if has_default}
        self._known_names = frozenset(info.name for info, _ in declared)
        self._optional = frozenset(info.name for info, _ in declared if info.optional)
        self._variants = _Variants(native, {} if shapes is None else self._checked_shapes(shapes))
        if native.awaits_image():
            # The converter packed for the same guess. What is taken now need not also be read unpacked.
            self._variants.at_likely_shapes()
        native.detach()

    @property
    def inputs(self) -> TensorInfos:
        """The inputs that a run needs, by position or by name."""
        return self._variants.inputs

    @property
    def outputs(self) -> TensorInfos:
        return self._variants.outputs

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
        return Plan(*self._variants.main.plan(), self._variants.native.detach())

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Runs on inputs given by position or by keyword. Gives the one output, or a tuple of several."""
        values = self.run(_feed.from_call(self._input_names, inputs, named) if named else inputs)._items
        return values[0] if len(values) == 1 else values

    def run(
        self,
        feed: _feed.Feed,
        outputs: Iterable[str] | None = None,
        *,
        before: _feed.Hook | None = None,
        after: _feed.Hook | None = None,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs on a mapping by name, or a list by position.

        `outputs` names any tensors of the source graph, in place of its outputs. The hooks are called around
        each step as `hook(inputs, outputs, step)`, and end the run with `Stopped` by returning False; so does
        passing `timeout` seconds. `out` maps output names to arrays to write into.
        """
        if outputs is None and before is None and after is None and out is None and timeout is None:
            result = self._variants.main.run(feed)
            if result is not None:
                return result
        _feed.check_hooks(before, after)
        variant, values, targets = self._arrange(feed, outputs, out)
        return variant.run_with(values, before, after, targets, _feed.seconds(timeout))

    def _arrange(
        self, feed: _feed.Feed, outputs: Iterable[str] | None, out: Mapping[str, Any] | None
    ) -> tuple[_core.Variant, list[Any], tuple[Any, ...] | None]:
        """The variant that serves these arguments, its inputs in order, and the arrays for its outputs."""
        named = _feed.by_name(feed, self._input_names, self._optional)
        _feed.check_names(named, self._input_names, self._known_names)
        variant = self._variants.get(_feed.output_names(outputs), frozenset(named.keys() & self._defaults))
        values = _feed.in_order(named, variant.input_names, self._optional)
        if out is None:
            return variant, values, None
        targets = _feed.destinations(out, variant.output_names)
        return variant, [_feed.apart_from(value, out.values()) for value in values], targets

    def profile(self, feed: _feed.Feed, runs: int = 10) -> "Profile":
        """Times each step over that many runs, after one to warm up."""
        from tolva._runtime.profile import Profile

        variant, values, _ = self._arrange(feed, None, None)
        return Profile(*variant.profile(values, whole_number(runs, "runs", 1, _MAX_PROFILED_RUNS)))

    def stateful(self, carry: Mapping[str, str] | None = None) -> "State":
        """A state that carries outputs to inputs, as {output: input}. None pairs `present*` with `past*`."""
        from tolva._runtime.state import State

        return State(self, carry)

    def _checked_shapes(self, shapes: Shapes) -> dict[str, Any]:
        if not isinstance(shapes, Mapping):
            raise InputError(f"shapes is a dict from input names to shapes, not {type(shapes).__name__}")
        _feed.check_names(shapes, self._input_names, self._known_names)
        return {
            name: tuple(shape) if isinstance(shape, list | np.ndarray) else shape
            for name, shape in shapes.items()
        }

    def resize(self, shapes: Shapes) -> None:
        """Declares other shapes for these inputs. Symbolic sizes need no call. Failure changes nothing."""
        variants = self._variants
        self._variants = _Variants(variants.native, variants.shapes | self._checked_shapes(shapes))
        if variants.closed:  # By another thread, meanwhile.
            self._variants.close()

    def close(self) -> None:
        """Releases the weights and the memory now, or when the runs that are under way have finished."""
        self._variants.close()
        self._context = self._given_context = self._original = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the whole graph, so it needs no file. Loading it compiles the model again."""
        settings = {"context": self._given_context, "shapes": self._variants.shapes, **self._options}
        return {"source": _core.load_graph(self._variants.native).to_container(), **settings}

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
