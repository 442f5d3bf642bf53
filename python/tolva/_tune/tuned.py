"""What `tune` finds."""

import builtins
import os
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tolva import _core
from tolva._base.errors import ConfigError, UnsupportedError
from tolva._base.text import Table, byte_size, listing, plot_label
from tolva._graph.graph import load
from tolva._graph.node import Const
from tolva._runtime.context import Context
from tolva._runtime.model import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NARROW_PRECISIONS = {16: "bfloat16", 10: "float16", 3: "int8"}  # By ONNX's numbers.


@dataclass(frozen=True, slots=True)
class Candidate:
    """A plan that was measured on the way. `bytes` is None unless the goal was size."""

    label: str
    error: float
    speedup: float
    bytes: int | None


@dataclass(frozen=True, slots=True)
class TunedLayer:
    """Nodes that changed together, and the `form` that they took."""

    name: str
    type: str
    nodes: tuple[str, ...]
    form: str
    source_seconds: float
    seconds: float


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4g} ms" if seconds < 1 else f"{seconds * 1e3:.0f} ms"


def file_format(path: str | os.PathLike[str]) -> str:
    suffix = os.path.splitext(os.fsdecode(path))[1].lower()
    if suffix not in (".onnx", ".tolva"):
        raise ConfigError(f"cannot tell the format of {os.fsdecode(path)!r}; end it with .tolva or .onnx")
    return suffix


@dataclass(frozen=True, repr=False, eq=False)
class Tuned:
    """The best model that was found, and what was measured on it.

    `error` is that of the worst sample, and `bytes` the size of its `.tolva` file. If nothing both fits and
    is better, `improved` is False and the model is the source. `precision` has the rules that its nodes
    follow; the model may also have smoothed, calibrated or narrow weights, which only `model` and `save`
    give.
    """

    goal: str
    improved: bool
    error: float
    max_error: float
    seconds: float
    source_seconds: float
    source_bytes: int
    precision: dict[str, str]
    layers: tuple[TunedLayer, ...]
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...]
    _narrow_weights: frozenset[str]
    _contents: builtins.bytes
    _context: Context | None

    @property
    def speedup(self) -> float:
        """The source's time over the result's."""
        return self.source_seconds / self.seconds

    @property
    def bytes(self) -> int:
        return len(self._contents)

    def model(self, context: Context | None = None, **options: Any) -> Model:
        """A new `Model`, by default in the context that it was tuned in. `options` are those of `Model`."""
        return Model(self._contents, context or self._context, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.tolva` file, or an `.onnx` file if ONNX can say the same; whole or not at all."""
        if file_format(path) == ".tolva":
            _core.write_file(path, self._contents)
            return
        graph = load(self._contents)
        asked = {node._precision for node in graph._all_nodes()}
        if beyond := [name for number, name in _NARROW_PRECISIONS.items() if number in asked]:
            raise UnsupportedError(
                f"ONNX cannot say that a node computes in {listing(beyond)}; "
                "save a .tolva file, or tune a model that has no such nodes with onnx=True"
            )
        for node in graph._inputs:
            if node._value and node.name in self._narrow_weights:  # A default could only be plain floats.
                constant = Const(name=node.name)
                constant._store_value(node._value)
                graph.replace(node, constant)
        graph.save(path)

    def _summary(self) -> str:
        if not self.improved:
            better = "faster" if self.goal == "speed" else "smaller"
            return f"nothing {better} fits within max_error={self.max_error:g}, so the result is the source"
        return (
            f"{self.speedup:.2f} times the speed and {self.bytes / self.source_bytes:.0%} of the size; "
            f"error {self.error:.3g}, limit {self.max_error:g}"
        )

    def _tables(self) -> list[Table]:
        rows = [
            (own.name, own.type, own.form, _milliseconds(own.source_seconds), _milliseconds(own.seconds))
            for own in self.layers
        ]
        counts = Counter(layer.form for layer in self.layers).most_common()
        layers = Table(
            ("layer", "type", "became", "before", "after"),
            "<<<>>",
            rows,
            "; ".join(f"{count} {form}" for form, count in counts),
        )
        totals = [
            ("time", _milliseconds(self.source_seconds), _milliseconds(self.seconds)),
            ("size", byte_size(self.source_bytes), byte_size(self.bytes)),
            ("error", "", f"{self.error:.3g}"),
        ]
        return [
            layers,
            Table(("", "before", "after"), "<>>", totals, "; ".join((self._summary(), *self.notes))),
        ]

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Speed against error for each candidate, or size if that was the goal. Needs matplotlib."""
        if ax is None:
            import matplotlib.pyplot as plt

            ax = plt.subplots(figsize=(8, 4.5), layout="constrained")[1]
        is_for_size = self.goal == "size"

        def height(speedup: float, size: int | None) -> float:
            return (size or 0) / 2**20 if is_for_size else speedup

        shown = [own for own in self.candidates if abs(own.error) < float("inf")]
        errors = [self.max_error, self.error, *(own.error for own in shown)]
        least = min((abs(error) for error in errors if error), default=1)
        ax.set_xscale("symlog", linthresh=least, linscale=0.3)
        for own in shown:
            ax.scatter(own.error, height(own.speedup, own.bytes), label=plot_label(own.label))
        ax.scatter(0, height(1, self.source_bytes), color="black", marker="s", label="the source")
        chosen = self.error, height(self.speedup, self.bytes)
        ax.scatter(*chosen, s=260, marker="*", facecolors="none", edgecolors="black", label="the result")
        ax.axvline(self.max_error, color="gray", linestyle="--", label="max_error")
        ax.set(xlabel="error", ylabel="MiB" if is_for_size else "times the source's speed")
        ax.set_title(self._summary().replace("; ", "\n").replace(", so", ",\nso"))
        ax.set_ylim(bottom=0)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
        return ax
