"""Rounding the weights, and putting the quantising nodes into the graph."""

from typing import Any, NamedTuple

import numpy as np

from tolva import _core, ops
from tolva._graph.graph import Graph
from tolva._graph.node import Const, Node, Tensor
from tolva._tune.calibration import Range
from tolva._tune.compensation import Correlations
from tolva._tune.placement import Place
from tolva._tune.products import Array, Product, bias_of, constant_of, drop_unused, operand, used_defaults

_LARGEST_WEIGHT = 127
_LARGEST_BIAS = 2**30  # Leaves room in 32 bits for the sum that it is added to.


def _stored(name: str, numbers: Array, scales: Array) -> list[Const]:
    zeros = np.zeros(len(scales), numbers.dtype)
    return [
        Const(numbers, f"{name}/quantized"),
        Const(scales, f"{name}/scale"),
        Const(zeros, f"{name}/zero_point"),
    ]


def _round_weights(
    weights: Array, axis: int, least_scales: Any, inputs: Correlations | None
) -> tuple[Array, Array, Array]:
    """The int8 weights, their scales, and what rounding has added to each."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scales = np.maximum(np.abs(weights).max(others) / _LARGEST_WEIGHT, least_scales).astype(np.float32)
    scales[scales < np.finfo(np.float32).tiny] = 1
    spread = np.expand_dims(scales, others)
    steps = weights / spread
    numbers = (inputs.round(steps, _LARGEST_WEIGHT) if inputs else np.rint(steps)).astype(np.int8)
    return numbers, scales, numbers * spread - weights


def _mean_effect(errors: Array, span: Range, groups: int) -> Any:
    """What a convolution's rounded weights add to each output channel, on average over the samples."""
    if span.means is None:
        return 0
    means = span.means.reshape(groups, -1)
    by_input = errors.reshape(groups, len(errors) // groups, errors.shape[1], -1).sum(-1)
    return np.einsum("goi,gi->go", by_input, means).ravel()


def _norm(values: Array) -> float:
    return float(np.sqrt(np.square(values).sum(dtype=np.float64)))


class Rounded(NamedTuple):
    """A product's weights in int8 and their relative error; and its bias, if that is to be rounded too."""

    numbers: Array
    scales: Array
    error: float
    bias: Array | None


def round_product(layer: Product, span: Range | None = None, inputs: Correlations | None = None) -> Rounded:
    """`span` is that of its input, if that is fixed. A bias must then share its scale."""
    node, weights = layer.node, layer.values
    bias = constant_of(bias_of(node))
    least_scales: Any
    if (
        span is None
        or bias is None
        or bias.shape != (weights.shape[layer.axis],)
        or not np.isfinite(bias).all()
    ):
        bias, least_scales = None, 0
    else:
        least_scales = np.abs(bias) / span.scale / _LARGEST_BIAS
    numbers, scales, errors = _round_weights(weights, layer.axis, least_scales, inputs)
    if span is not None and bias is not None and node.type == "Conv":
        bias = bias - _mean_effect(errors, span, node.attrs["group"])
    return Rounded(numbers, scales, _norm(errors) / (_norm(weights) or 1), bias)


def _restore_bias(name: str, bias: Array, scales: Array) -> Tensor:
    scales = np.maximum(scales, np.finfo(np.float32).tiny)
    numbers = np.rint(bias.astype(np.float64) / scales).clip(-(2**31), 2**31 - 1).astype(np.int32)
    return ops.DequantizeLinear(*_stored(name, numbers, scales), axis=0, name=f"{name}/dequantize")._tensor()


class Rewriter:
    """`errors` gets the relative error of each layer's weights.

    Edits of inputs are collected and made by `finish`, so that all layers see the float32 graph.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.errors: dict[Product, float] = {}
        self._defaults = used_defaults(graph)
        self._inputs: dict[tuple[Node, int], Tensor] = {}
        self._weights: dict[tuple[Tensor, int, bytes], list[Const]] = {}
        self._dynamic: dict[Tensor, Tensor] = {}

    def _store(self, layer: Product, rounded: Rounded) -> list[Const]:
        """The numbers, scales and zero points."""
        self.errors[layer] = rounded.error
        key = layer.weights, layer.axis, rounded.scales.tobytes()
        if key not in self._weights:
            self._weights[key] = _stored(layer.weights.name, rounded.numbers, rounded.scales)
        return self._weights[key]

    def add_table(self, layer: Product) -> None:
        """Only the rows that are looked up are ever widened. This edit is made at once."""
        node = layer.node
        numbers, *parameters = self._store(layer, round_product(layer))
        rows = ops.Gather(numbers, operand(node, 1), name=node.name)
        rows._tensor()._rename(f"{node._tensor().name}/quantized")
        restored = ops.DequantizeLinear(rows, *parameters, axis=-1, name=f"{node.name}/dequantize")
        restored._tensor()._rename(node._tensor().name)
        self.graph.replace(node, restored)

    def add_place(self, place: Place, span: Range) -> None:
        name = place.tensor.name
        parameters = Const(span.scale, f"{name}/scale"), Const(span.zero_point, f"{name}/zero_point")
        stored = ops.QuantizeLinear(place.tensor, *parameters, name=f"{name}/quantize")
        restored = ops.DequantizeLinear(stored, *parameters, name=f"{name}/dequantize")
        for node in place.readers:
            for index, tensor in enumerate(node._inputs):
                if tensor is place.tensor:
                    self._inputs[node, index] = restored._tensor()

    def _restore_weights(self, layer: Product, stored: list[Const]) -> None:
        name = f"{layer.node.name}/dequantize"
        self._inputs[layer.node, 1] = ops.DequantizeLinear(*stored, axis=layer.axis, name=name)._tensor()

    def add_dynamic_product(self, layer: Product) -> None:
        data = layer.data
        if data not in self._dynamic:
            stored = ops.DynamicQuantizeLinear(data, name=f"{data.name}/quantize")
            restored = ops.DequantizeLinear(*stored.outputs, name=f"{data.name}/dequantize")
            self._dynamic[data] = restored._tensor()
        self._inputs[layer.node, 0] = self._dynamic[data]
        self._restore_weights(layer, self._store(layer, round_product(layer)))

    def add_static_product(self, layer: Product, span: Range, rounded: Rounded) -> None:
        """`span` is that of its input."""
        self._restore_weights(layer, self._store(layer, rounded))
        if rounded.bias is not None:
            name = f"{layer.node.name}/bias"
            self._inputs[layer.node, 2] = _restore_bias(name, rounded.bias, rounded.scales * span.scale)

    def finish(self) -> None:
        _core.connect(*[(node, index, tensor) for (node, index), tensor in self._inputs.items()])
        drop_unused(self.graph, self._defaults)
