"""Writing .tolva files."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._base.info import TensorInfo
from tolva._base.progress import Progress
from tolva._base.text import Table, Tabular, byte_size, listing
from tolva._runtime.context import Context
from tolva._runtime.feed import check_names, output_names
from tolva._runtime.model import Model, Shapes, declared_shapes
from tolva._runtime.precision import Config, Precision, Weights, precision_options, weights_options

_CHANNELS_LAST = {"NHWC": 4, "NDHWC": 5}
_AS_THEY_ARE = ("NCHW", "NCDHW", "ND")


@dataclass(frozen=True, repr=False)
class Conversion(Tabular):
    """What `convert` did. Nodes and bytes count bodies too; the bytes are those of the constants.

    `file_bytes` also has the graph and the packed weights. `custom_nodes` pairs the name of each node that
    needs a registered operator with that operator.
    """

    path: str
    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int
    file_bytes: int
    custom_nodes: tuple[tuple[str, str], ...]

    def __fspath__(self) -> str:
        return self.path

    def _table(self) -> Table:
        rows = [
            ("nodes", str(self.nodes_before), str(self.nodes_after)),
            ("weights", byte_size(self.bytes_before), byte_size(self.bytes_after)),
        ]
        custom = "".join(f"; custom node {name!r} ({operator})" for name, operator in self.custom_nodes)
        footer = f"wrote {self.path}: {self.file_bytes} bytes{custom}"
        return Table(("", "before", "after"), "<>>", rows, footer)


def _channels_last(
    input_format: str | Mapping[str, str] | None, inputs: Mapping[str, TensorInfo]
) -> set[str]:
    """The inputs that are to be fed with their channels last."""
    if input_format is None:
        return set()
    formats = input_format if isinstance(input_format, Mapping) else dict.fromkeys(inputs, input_format)
    check_names(formats, list(inputs))
    for given in formats.values():
        if given not in (*_CHANNELS_LAST, *_AS_THEY_ARE):
            raise ConfigError(
                f"input_format is one of {listing([*_CHANNELS_LAST, *_AS_THEY_ARE])}, not {given!r}"
            )
    wanted = [name for name, given in formats.items() if given in _CHANNELS_LAST]
    images = {name for name in wanted if len(inputs[name].shape or ()) == _CHANNELS_LAST[formats[name]]}
    misfits = [name for name in wanted if name not in images]
    if misfits and (isinstance(input_format, Mapping) or not images):
        name = misfits[0]
        raise ConfigError(f"input {name!r} has shape {inputs[name].shape}, so it cannot be {formats[name]}")
    return {name for name in images if inputs[name].format != formats[name]}


def _channels_first(shape: Any, declared: TensorInfo) -> Any:
    """A shape that is given for the new format, in the file's own. One that only fits that already stays."""
    if not isinstance(shape, tuple) or declared.shape is None or len(shape) != len(declared.shape):
        return shape
    if shape[1] == declared.shape[1] != shape[-1] and isinstance(shape[1], int):
        return shape
    return (shape[0], shape[-1], *shape[1:-1])


def convert(
    source: object,
    output: str | os.PathLike[str],
    *,
    shapes: Shapes | None = None,
    input_format: str | Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    precision: Precision | None = None,
    config: Config | None = None,
    weights: Weights | None = None,
    packed: bool = False,
) -> Conversion:
    """Writes a model as a `.tolva` file, whole or not at all, after checking that it compiles.

    `shapes` replaces the shapes that inputs declare. `input_format="NHWC"` makes every image input take its
    channels last, and a mapping does so by name; their `shapes` are then in that order too. `outputs` names
    any tensors in place of the model's own. `precision`, `config` and `weights` are those of `Model`, and the
    file keeps them: it stores each weight as narrowly as the model computes with it. With `packed`, the file
    holds the weights a second time, as this processor's kernels read them: it is larger, but starts sooner.
    """
    path = os.fsdecode(output)
    narrow = weights_options(weights)
    if path.lower().endswith(".onnx"):
        warnings.warn(
            f"{path!r} will be in tolva's format; for ONNX, use tolva.load(source).save(path)", stacklevel=2
        )
    chosen = {} if shapes is None else declared_shapes(shapes)
    context = Context(threads=1)
    with Progress("reading") as progress:
        original = _core.derive(source, **precision_options(precision, config), **narrow)
        inputs = {info.name: info for info, has_default in _core.describe(original)[1] if not has_default}
        channels_last = _channels_last(input_format, inputs)
        for name in channels_last & chosen.keys():
            chosen[name] = _channels_first(chosen[name], inputs[name])
        graph = _core.derive(original, outputs=output_names(outputs), shapes=chosen)
        after = []
        stored = []

        def check(draft: str) -> _core.Model:
            progress.stage = "compiling"
            written = _core.derive(draft)
            after.append(_core.census(written))
            model = Model(written, context)
            stored.append(os.path.getsize(draft))
            progress.stage = "writing packed weights" if packed else "writing weights"
            return model._native

        progress.stage = "writing weights"
        _core.save_container(graph, context._native, path, channels_last, bool(packed), check)
    old_nodes, _, old_bytes = _core.census(original)
    nodes, _, new_bytes = after[0]
    new_bytes = min(new_bytes, *stored)  # The file may store them more narrowly than the graph has them.
    custom = tuple(
        (name, f"{domain}::{kind}" if domain else kind)
        for name, domain, kind, is_custom in nodes
        if is_custom
    )
    return Conversion(path, len(old_nodes), len(nodes), old_bytes, new_bytes, os.path.getsize(path), custom)
