"""What quantising has cost, layer by layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tolva._base.text import Table, Tabular
from tolva._graph.graph import Graph
from tolva._runtime.model import Model
from tolva._tune.products import Product
from tolva._tune.stages import Stages

# Enough to rank the layers; every sample costs two more runs.
_MEASURED_SAMPLES = 8


@dataclass(frozen=True, slots=True)
class LayerError:
    """Relative L2 errors. That of the output includes all layers before it, and is None without samples."""

    name: str
    type: str
    weight_error: float
    output_error: float | None


def measure_layers(
    weight_errors: Mapping[Product, float], output_errors: Sequence[float]
) -> tuple[LayerError, ...]:
    outputs = dict(zip(weight_errors, output_errors, strict=False))
    return tuple(
        LayerError(layer.node.name, layer.node.type, error, outputs.get(layer))
        for layer, error in weight_errors.items()
    )


def _squares(actual: Any, expected: Any) -> tuple[float, float]:
    """Of the difference, and of what was expected, where that is a finite float."""
    if not isinstance(expected, np.ndarray) or expected.dtype.kind != "f":
        return 0, 0
    if actual.shape != expected.shape:
        return np.inf, 1
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    return float(np.square(actual[finite] - wanted).sum()), float(np.square(wanted).sum())


@dataclass(frozen=True, repr=False)
class QuantizationReport(Tabular):
    """`error` is the relative L2 error of the worst float output on the first samples; None without any."""

    layers: tuple[LayerError, ...]
    error: float | None

    @classmethod
    def of(
        cls,
        weight_errors: Mapping[Product, float],
        original: Model,
        quantized: Model,
        feeds: list[Any],
        stages: Stages,
    ) -> Self:
        inner = [layer.node._tensor().name for layer in weight_errors]
        names = [*inner, *original.outputs.keys()]
        distinct = list(dict.fromkeys(names))
        sums = np.zeros((len(names), 2))
        for feed in stages.count("errors", feeds[:_MEASURED_SAMPLES]):
            actual, expected = quantized.run(feed, distinct), original.run(feed, distinct)
            sums += [_squares(actual[name], expected[name]) for name in names]
        errors = np.sqrt(sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], 1))
        return cls(measure_layers(weight_errors, errors.tolist()), float(errors[len(inner) :].max()))

    def _table(self) -> Table:
        rows = [
            (
                layer.name,
                layer.type,
                f"{layer.weight_error:.2e}",
                "" if layer.output_error is None else f"{layer.output_error:.2e}",
            )
            for layer in self.layers
        ]
        footer = (
            "dynamic: no samples to measure on"
            if self.error is None
            else f"error of the outputs: {self.error:.3g}"
        )
        return Table(("layer", "type", "weights", "output so far"), "<<>>", rows, footer)


class QuantizedGraph(Graph):
    """A `Graph` with a `report`."""

    report: QuantizationReport
