"""Rewriting a float32 graph to compute its convolutions and matrix products in 8 bits.

The result is standard QDQ ONNX: each product stays the node that it was, and reads its operands through
DequantizeLinear. Weights are int8, symmetric, with a scale for each output channel; activations are uint8.
Start with `quantize` in this file. `layers` finds the products, `placement` decides which activations become
bytes, `calibration` finds their ranges, and `rewriting` edits the graph.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._base.log import logger
from tolva._base.progress import Progress
from tolva._base.text import listing, suggestion
from tolva._graph.graph import Graph, load
from tolva._quantize import layers as finding
from tolva._quantize import placement
from tolva._quantize.calibration import METHODS, calibrate
from tolva._quantize.report import QuantizationReport, QuantizedGraph, measure_layers
from tolva._quantize.rewriting import Rewriter
from tolva._runtime.context import Context
from tolva._runtime.model import Model
from tolva._tools.samples import as_feeds

__all__ = ["QuantizationReport", "QuantizedGraph", "quantize"]

_BAR_WIDTH = 20


def _count(line: Progress, stage: str, items: list[Any]) -> Iterator[Any]:
    logger.info("quantising: %s", stage)
    for index, item in enumerate(items):
        bar = "#" * (index * _BAR_WIDTH // len(items))
        line.stage = f"[{bar:<{_BAR_WIDTH}}] {stage}, {index + 1} of {len(items)}"
        yield item


def _check_options(calibration: str, percentile: float) -> None:
    if calibration not in METHODS:
        known = f"{listing(METHODS)}{suggestion(calibration, METHODS)}"
        raise ConfigError(f"calibration is {calibration!r}, but must be one of {known}")
    if not isinstance(percentile, int | float) or not 50 < percentile <= 100:
        raise ConfigError(f"percentile must be above 50 and at most 100, not {percentile!r}")


def quantize(
    source: object,
    samples: Iterable[Any] | None = None,
    *,
    calibration: str = "minmax",
    exclude: Iterable[str] = (),
    percentile: float = 99.999,
    context: Context | None = None,
    progress: bool = True,
) -> QuantizedGraph:
    """A copy of the graph in int8: static with `samples`, a list of real feeds, and dynamic without.

    `calibration` is "minmax", "percentile" or "kl". `exclude` lists the nodes that stay in float32, as names,
    globs or "type:Conv". The result's `report` gives each layer's error. `progress` shows on a terminal.
    """
    _check_options(calibration, percentile)
    feeds = None if samples is None else as_feeds(samples)
    source = source if isinstance(source, Graph) else load(source)
    spared = finding.find_excluded(source, exclude)
    graph = QuantizedGraph._of(_core.load_graph(_core.fold_batch_norms(source, spared)))
    excluded = {node for node in graph.nodes if node.name in spared}
    layers = finding.find_layers(graph, excluded, static=feeds is not None)
    if not layers:
        logger.warning(
            "nothing to quantise: no float32 convolution, linear layer or table has constant weights"
        )
    tables = [layer for layer in layers if layer.is_table]
    products = [layer for layer in layers if not layer.is_table]
    rewriter = Rewriter(graph)
    line = Progress("")
    count = functools.partial(_count, line)
    with contextlib.ExitStack() as stack:
        if progress:
            stack.enter_context(line)
        original = None if feeds is None else stack.enter_context(Model(graph, context))
        for layer in count("tables", tables):
            rewriter.add_table(layer)
        if feeds is None or original is None:
            for layer in count("weights", products):
                rewriter.add_dynamic_product(layer)
            rewriter.finish()
            graph.report = QuantizationReport(measure_layers(rewriter.errors, []), None)
            return graph
        places = placement.place(graph, products, excluded)
        ranges = calibrate(original, places, products, feeds, calibration, percentile, count)
        for place in places:
            rewriter.add_place(place, ranges[place.measured])
        for layer in count("weights", products):
            rewriter.add_static_product(layer, ranges[layer.data])
        rewriter.finish()
        quantized = stack.enter_context(Model(graph, context))
        graph.report = QuantizationReport.of(rewriter.errors, original, quantized, feeds, count)
        return graph
