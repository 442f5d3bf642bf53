"""Rounding the weights, and putting the quantising nodes into the graph."""

from typing import Any

import numpy as np

from tolva import _core, ops
from tolva._graph.graph import Graph
from tolva._graph.node import Const, Node, Tensor
from tolva._quantize.calibration import Range
from tolva._quantize.layers import Array, Layer, bias_of, constant_of, find_users, operand
from tolva._quantize.placement import Place

_LARGEST_WEIGHT = 127
_LARGEST_BIAS = 2**30  # Leaves room in 32 bits for the sum that it is added to.


def _stored(name: str, numbers: Array, scales: Array) -> list[Const]:
    zeros = np.zeros(len(scales), numbers.dtype)
    return [
        Const(numbers, f"{name}/quantized"),
        Const(scales, f"{name}/scale"),
        Const(zeros, f"{name}/zero_point"),
    ]


def _round_weights(weights: Array, axis: int, least_scales: Any) -> tuple[Array, Array, Array]:
    """The int8 weights, their scales, and what rounding has added to each."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scales = np.maximum(np.abs(weights).max(others) / _LARGEST_WEIGHT, least_scales).astype(np.float32)
    scales[scales < np.finfo(np.float32).tiny] = 1
    spread = np.expand_dims(scales, others)
    numbers = np.rint(weights / spread).astype(np.int8)
    return numbers, scales, numbers * spread - weights


def _mean_effect(errors: Array, span: Range, groups: int) -> Any:
    """What a convolution's rounded weights add to each output channel, on average over the samples."""
    if np.ndim(span.channel_sums) == 0:
        return 0
    means = (span.channel_sums / span.seen * len(span.channel_sums)).reshape(groups, -1)
    by_input = errors.reshape(groups, len(errors) // groups, errors.shape[1], -1).sum(-1)
    return np.einsum("goi,gi->go", by_input, means).ravel()


def _weights_of(layer: Layer) -> Array:
    weights = constant_of(layer.weights)
    assert weights is not None
    return weights


def _relative(errors: Array, weights: Array) -> float:
    return float(np.linalg.norm(errors) / (np.linalg.norm(weights) or 1))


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
        self.errors: dict[Layer, float] = {}
        users = find_users(graph)
        self._defaults = {node for node in graph._inputs if node._value and users[node._tensor()]}
        self._inputs: dict[tuple[Node, int], Tensor] = {}
        self._weights: dict[tuple[Tensor, int, bytes], list[Const]] = {}
        self._dynamic: dict[Tensor, Tensor] = {}

    def _store(self, layer: Layer, least_scales: Any = 0) -> tuple[list[Const], Array]:
        """The numbers, scales and zero points; and what rounding has added to each weight."""
        weights = _weights_of(layer)
        numbers, scales, errors = _round_weights(weights, layer.axis, least_scales)
        self.errors[layer] = _relative(errors, weights)
        key = layer.weights, layer.axis, scales.tobytes()
        if key not in self._weights:
            self._weights[key] = _stored(layer.weights.name, numbers, scales)
        return self._weights[key], errors

    def add_table(self, layer: Layer) -> None:
        """Only the rows that are looked up are ever widened. This edit is made at once."""
        node = layer.node
        (numbers, *parameters), _ = self._store(layer)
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

    def _restore_weights(self, layer: Layer, stored: list[Const]) -> None:
        name = f"{layer.node.name}/dequantize"
        self._inputs[layer.node, 1] = ops.DequantizeLinear(*stored, axis=layer.axis, name=name)._tensor()

    def add_dynamic_product(self, layer: Layer) -> None:
        data = layer.data
        if data not in self._dynamic:
            stored = ops.DynamicQuantizeLinear(data, name=f"{data.name}/quantize")
            restored = ops.DequantizeLinear(*stored.outputs, name=f"{data.name}/dequantize")
            self._dynamic[data] = restored._tensor()
        self._inputs[layer.node, 0] = self._dynamic[data]
        self._restore_weights(layer, self._store(layer)[0])

    def add_static_product(self, layer: Layer, span: Range) -> None:
        """`span` is that of its input, whose scale the bias must share."""
        node = layer.node
        bias = constant_of(bias_of(node))
        if (
            bias is None
            or bias.shape != (_weights_of(layer).shape[layer.axis],)
            or not np.isfinite(bias).all()
        ):
            self._restore_weights(layer, self._store(layer)[0])
            return
        stored, errors = self._store(layer, np.abs(bias) / span.scale / _LARGEST_BIAS)
        self._restore_weights(layer, stored)
        if node.type == "Conv":
            bias = bias - _mean_effect(errors, span, node.attrs["group"])
        self._inputs[node, 2] = _restore_bias(f"{node.name}/bias", bias, stored[1].value * span.scale)

    def finish(self) -> None:
        _core.connect(*[(node, index, tensor) for (node, index), tensor in self._inputs.items()])
        # Weights that the file also listed as inputs go with their last use.
        users = find_users(self.graph)
        unused = {node for node in self._defaults if not users[node._tensor()]}
        self.graph._set_inputs(*[node for node in self.graph._inputs if node not in unused])
