"""What `tune_precision` finds."""

import math
import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tolva import _core
from tolva._base.text import Table, Tabular, listing, plot_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The key of the nodes that belong to no layer: those that only move data, and those in bodies.
EVERYTHING_ELSE = "*"
_SHOWN_LAYERS = 12


@dataclass(frozen=True, slots=True)
class Layer:
    """Nodes that change precision together. `error` is the model's when they alone are narrowed."""

    name: str
    nodes: tuple[str, ...]
    flops: float
    error: float
    overflows: bool


def _config_key(name: str) -> str:
    """The name, in quotes if the parser would otherwise misread it."""
    if re.fullmatch(r"(?!//)[\w/*.][\w/.:\[\]()#+-]*", name):
        return name

    def escape(letter: str) -> str:
        if letter.isprintable() and letter not in "\\=":
            return letter
        return "".join(f"\\x{byte:02x}" for byte in letter.encode(errors="surrogateescape"))

    return f'"{"".join(map(escape, name))}"'


@dataclass(frozen=True, repr=False)
class Tuning(Tabular):
    """A plan for `Model(precision=...)`, and the `error` that it gave on the samples.

    `overflows` names the nodes that read or wrote a number too large for `dtype`. `speedup` is the model's
    measured time over the plan's.
    """

    precision: dict[str, str]
    error: float
    max_error: float
    dtype: str
    layers: tuple[Layer, ...]
    overflows: tuple[str, ...]
    speedup: float | None = field(default=None, compare=False)

    @property
    def sensitivity(self) -> dict[str, float]:
        """For each node, the error when its layer alone is narrowed; infinite where that overflows."""
        return {node: layer.error for layer in self.layers for node in layer.nodes if node != EVERYTHING_ELSE}

    @property
    def narrowed(self) -> float:
        """The share of the layers' arithmetic that the plan puts in 16 bits."""
        total = sum(layer.flops for layer in self.layers)
        return sum(layer.flops for layer in self.layers if self._is_narrow(layer)) / total if total else 0.0

    def _is_narrow(self, layer: Layer) -> bool:
        return self.precision.get(layer.name) == self.dtype

    def _most_sensitive(self, count: int) -> list[Layer]:
        return sorted(self.layers, key=lambda layer: -layer.error)[:count]

    def _summary(self) -> str:
        error = f"error {self.error:.3g}, limit {self.max_error:g}"
        return f"{self.narrowed:.1%} of the work in {self.dtype}; {error}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as a file for `Model(config=...)`, whole or not at all."""
        rules = (f"{_config_key(name)}=data_type:{dtype}" for name, dtype in self.precision.items())
        text = "\n".join([f"# {self._summary()}", "[execution_plan]", *rules, ""])
        _core.write_file(path, text.encode())

    def plot(self, top: int = 30, ax: "Axes | None" = None) -> "Axes":
        """A bar for each of the `top` most sensitive layers, coloured by its precision. Needs matplotlib."""
        layers = self._most_sensitive(top)
        if ax is None:
            import matplotlib.pyplot as plt

            ax = plt.subplots(figsize=(8, 1.4 + 0.28 * len(layers)), layout="constrained")[1]
        finite = [
            error for error in (self.max_error, *(layer.error for layer in layers)) if 0 < error < math.inf
        ]
        low, high = min(finite, default=1e-6) / 3, max(finite, default=1) * 3
        kinds = [
            self.dtype if self._is_narrow(layer) else "float32: overflows" if layer.overflows else "float32"
            for layer in layers
        ]
        for kind, colour in ((self.dtype, "C0"), ("float32", "C1"), ("float32: overflows", "C3")):
            if places := [place for place, own in enumerate(kinds) if own == kind]:
                ax.barh(
                    places, [min(layers[place].error, high) for place in places], color=colour, label=kind
                )
        ax.axvline(self.max_error, color="gray", linestyle="--", label="max_error")
        ax.set(
            xscale="log", xlim=(low, high), ylim=(len(layers), -1), title=self._summary().replace("; ", "\n")
        )
        ax.set_xlabel(f"relative error with this layer alone in {self.dtype}")
        ax.set_yticks(range(len(layers)), [plot_label(layer.name) for layer in layers])
        ax.legend(loc="lower right")
        return ax

    def _table(self) -> Table:
        rows = [
            (
                layer.name,
                str(len(layer.nodes)) if layer.name != EVERYTHING_ELSE else "the rest",
                "overflows" if layer.overflows else f"{layer.error:.2e}",
                self.precision.get(layer.name, "unchanged"),
            )
            for layer in self._most_sensitive(_SHOWN_LAYERS)
        ]
        hidden = f"{len(self.layers) - len(rows)} less sensitive layers not shown; " * (
            len(self.layers) > len(rows)
        )
        overflows = f"; overflows in {listing(self.overflows)}" if self.overflows else ""
        footer = hidden + self._summary() + overflows
        if self.speedup is not None:
            footer += f"; {self.speedup:.2f} times the model's speed (tolva.tune searches for speed)"
        return Table(("layer", "nodes", "error alone", "precision"), "<>><", rows, footer)
