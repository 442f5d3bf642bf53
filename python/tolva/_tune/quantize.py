"""Rewriting a float32 graph to compute its convolutions and matrix products in 8 bits.

The result is standard QDQ ONNX: each product stays the node that it was, and reads its operands through
DequantizeLinear. Weights are int8, symmetric, with a scale for each output channel; activations are uint8.
`tune` uses the same placement, calibration and rewriting for the layers that it chooses.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._base.log import logger
from tolva._base.text import listing, suggestion
from tolva._graph.graph import Graph, load
from tolva._runtime.context import Context
from tolva._runtime.model import Model
from tolva._tools.samples import as_feeds
from tolva._tune.calibration import METHODS, calibrate
from tolva._tune.placement import channel_axes, place
from tolva._tune.products import find_excluded, find_products
from tolva._tune.quantization_report import QuantizationReport, QuantizedGraph, measure_layers
from tolva._tune.rewriting import Rewriter, round_product
from tolva._tune.stages import stages_of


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
    spared = find_excluded(source, exclude)
    graph = QuantizedGraph._of(_core.load_graph(_core.fold_batch_norms(source, spared)))
    excluded = {node for node in graph.nodes if node.name in spared}
    layers = find_products(graph, excluded, static=feeds is not None)
    if not layers:
        logger.warning(
            "nothing to quantise: no float32 convolution, linear layer or table has constant weights"
        )
    tables = [layer for layer in layers if layer.is_table]
    products = [layer for layer in layers if not layer.is_table]
    rewriter = Rewriter(graph)
    with stages_of("quantising", progress) as stages, contextlib.ExitStack() as stack:
        original = None if feeds is None else stack.enter_context(Model(graph, context))
        for layer in stages.count("tables", tables):
            rewriter.add_table(layer)
        if feeds is None or original is None:
            for layer in stages.count("weights", products):
                rewriter.add_dynamic_product(layer)
            rewriter.finish()
            graph.report = QuantizationReport(measure_layers(rewriter.errors, []), None)
            return graph
        places = place(graph, products, excluded)
        ranges = calibrate(original, channel_axes(places, products), feeds, stages, calibration, percentile)
        for own in places:
            rewriter.add_place(own, ranges[own.measured.name])
        for layer in stages.count("weights", products):
            span = ranges[layer.data.name]
            rewriter.add_static_product(layer, span, round_product(layer, span))
        rewriter.finish()
        quantized = stack.enter_context(Model(graph, context))
        graph.report = QuantizationReport.of(rewriter.errors, original, quantized, feeds, stages)
        return graph
