"""Building the model that a plan describes."""

import functools
import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tolva import _core
from tolva._graph.graph import Graph, load
from tolva._graph.node import Node
from tolva._runtime.context import Context
from tolva._runtime.model import Model
from tolva._tools.convert import convert
from tolva._tune.calibration import Channels, Range, calibrate, observe
from tolva._tune.compensation import correlate
from tolva._tune.forms import Form, Plan
from tolva._tune.layers import Layer
from tolva._tune.placement import channel_axes, place
from tolva._tune.products import Product, find_products
from tolva._tune.rewriting import Rewriter, Rounded, round_product
from tolva._tune.smoothing import Smoother, SmoothingStep
from tolva._tune.stages import Stages


def node_names(graph: object) -> list[str]:
    return [name for name, *_ in _core.census(graph)[0]]


def precision_rules(layers: Sequence[Layer], plan: Sequence[Form], names: Collection[str]) -> dict[str, str]:
    """For a graph that has nodes of these names.

    One type is asked for by a glob, which spares the nodes that it would harm or slow, as names would not.
    That is the 16-bit type, of which a plan has at most one, or else int8.
    """
    asked = [form.precision for form in sorted(plan, key=lambda form: not form.has_16_bit_activations)]
    if (usual := next(filter(None, asked), None)) is None:
        return {}
    rules = {"*": usual}
    for layer, form in zip(layers, plan, strict=True):
        if form.precision != usual:
            rules |= dict.fromkeys(layer.nodes, "float32")
            rules |= dict.fromkeys(layer.fused, form.precision or "float32")
    return {key: precision for key, precision in rules.items() if key == "*" or key in names}


class Recipe(NamedTuple):
    """A graph, and the arguments of `Model` for it."""

    graph: object
    precision: dict[str, str] | None = None
    weights: dict[str, str] | None = None

    def model(self, context: Context | None) -> Model:
        return Model(self.graph, context, precision=self.precision, weights=self.weights)

    def saved(self) -> bytes:
        """The contents of its `.tolva` file."""
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.tolva")
            convert(self.graph, path, precision=self.precision, weights=self.weights)
            return Path(path).read_bytes()

    def check_onnx(self) -> None:
        """Raises `UnsupportedError` if a node cannot be converted to the opset that its weights need."""
        with tempfile.TemporaryDirectory() as folder:
            load(self.saved()).save(os.path.join(folder, "model.onnx"))


@dataclass(frozen=True)
class Workshop:
    """What all candidates are built with. `feeds` are those to calibrate on."""

    layers: Sequence[Layer]
    feeds: Sequence[Any]
    context: Context | None
    stages: Stages
    is_for_onnx: bool


@dataclass(eq=False)
class Base:
    """A graph that computes what the source does, and to which plans are applied."""

    shop: Workshop
    graph: _core.Graph
    products: frozenset[str] = frozenset()  # Those whose inputs have been evened out.
    origin: "Base | None" = None  # The same before that.

    def recipe(self, plan: Plan) -> Recipe:
        layers = self.shop.layers
        pairs = list(zip(layers, plan, strict=True))
        graph = self.graph
        added: list[Node] = []
        if calibrated := {name for layer, form in pairs if form.calibrated for name in layer.nodes}:
            graph = self._calibrated(calibrated)
        if stepped := {name for layer, form in pairs if form.stepped for name in layer.heavy}:
            smoother = Smoother(load(graph))
            added = smoother.add_steps([step for step in self._steps if stepped.issuperset(step.readers)])
            graph = smoother.graph._finished()
        names = dict.fromkeys(node_names(graph))
        weights = {
            name: form.weights
            for layer, form in pairs
            if form.weights and layer.weight_shapes
            for name in layer.heavy
            if name in names
        }
        # A step goes into its product, which a glob of 16 bits would prevent.
        rules = precision_rules(layers, plan, names) | {node.name: "float32" for node in added}
        return Recipe(graph, rules, weights or None)

    @staticmethod
    def _products(graph: Graph, excluded: set[Node]) -> list[Product]:
        return [product for product in find_products(graph, excluded, static=True) if not product.is_table]

    @functools.cached_property
    def _calibration(self) -> tuple[dict[str, Range], dict[str, Rounded]]:
        """The range of every tensor that any choice of layers makes bytes of, and every product's weights."""
        graph, feeds, stages = load(self.graph), self.shop.feeds, self.shop.stages
        products = self._products(graph, set())
        axes = channel_axes(place(graph, products, set()), products)
        with Model(self.graph, self.shop.context, precision={}) as model:
            ranges = calibrate(model, axes, feeds, stages, "headroom")
            inputs = correlate(model, products, feeds, stages)
        return ranges, {
            own.node.name: round_product(own, ranges[own.data.name], inputs.get(own.node.name))
            for own in stages.count("rounding weights", products)
        }

    def _calibrated(self, chosen: set[str]) -> _core.Graph:
        ranges, rounded = self._calibration
        graph = load(self.graph)
        excluded = {node for node in graph.nodes if node.name not in chosen}
        products = self._products(graph, excluded)
        rewriter = Rewriter(graph)
        for own in place(graph, products, excluded, rounds_addends=self.shop.is_for_onnx):
            rewriter.add_place(own, ranges[own.measured.name])
        for product in products:
            rewriter.add_static_product(product, ranges[product.data.name], rounded[product.node.name])
        rewriter.finish()
        return graph._finished()

    @functools.cached_property
    def folded(self) -> "Base":
        """With each convolution's norm, bias and scale in its weights, since bytes could not pass them."""
        graph = load(_core.fold_batch_norms(self.graph, set()))
        Smoother(graph).absorb_constants()
        return Base(self.shop, graph._finished())

    @functools.cached_property
    def _seen(self) -> dict[str, Channels]:
        axes = Smoother(load(self.graph)).channel_axes()
        with Model(self.graph, self.shop.context, precision={}) as model:
            return observe(model, axes, self.shop.feeds, self.shop.stages)

    @functools.cached_property
    def smoothed(self) -> "Base | None":
        """Smoothed where that costs nothing, if it does anywhere."""
        smoother = Smoother(load(self.folded.graph))
        smoother.fold(self.folded._seen)
        products = frozenset(smoother.smoothed)
        return Base(self.shop, smoother.graph._finished(), products, self.folded) if products else None

    @functools.cached_property
    def _steps(self) -> list[SmoothingStep]:
        smoother = Smoother(load(self.graph))
        smoother.smoothed |= self.products
        return smoother.plan_steps((self.origin or self.folded)._seen)

    def offers(self, form: Form, layer: Layer) -> bool:
        """A step is offered only to the layers that it promises to help."""
        if not form.stepped:
            return True
        return bool(self.shop.feeds) and any(layer.name in step.readers for step in self._steps)
