"""Evening out the channels that products read, so that one scale suits many of them.

A few channels of a trained network are often far larger than the rest, and then decide the step that all are
rounded to. Dividing a channel by a factor, and multiplying the weights that read it by the same, changes no
exact result, but shares the difficulty between the two operands. The division goes into the weights or the
norm that make the channel, and so costs nothing. Between convolutions this is known as cross-layer
equalisation, and in transformers as SmoothQuant.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tolva import _core, ops
from tolva._graph.graph import Graph
from tolva._graph.node import Const, Node, Tensor
from tolva._tune.calibration import Channels
from tolva._tune.products import (
    Array,
    constant_of,
    drop_unused,
    find_products,
    find_users,
    is_standard,
    operand,
    used_defaults,
)

# Each of these gives f times its result for f times a channel of its first input, if f is positive.
_KEEP_FACTORS = ("Identity", "Relu", "LeakyRelu", "PRelu")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_NORMS = ("LayerNormalization", "RMSNormalization")
# A channel that is silent on the samples may not be so on other input. It counts as this much of the median.
_QUIETEST = 0.5
_SPARE = 1.1
# A step of its own must promise to divide a product's squared error by this much.
_LEAST_GAIN_OF_A_STEP = 1.5


def _along(vector: Any, axis: int, rank: int) -> Array:
    return np.reshape(vector, [-1 if other == axis % rank else 1 for other in range(rank)])


def _within_range(factors: Array, tensors: Sequence[Channels]) -> Array:
    """The same, but no channel is raised so far that a new input would take it past the loudest one's peak.

    Convolutions get a fixed range, which cuts such values off.
    """
    limits = [
        own.peaks.max() / (_SPARE * own.surprise * np.maximum(own.peaks, own.usual_peak)) for own in tensors
    ]
    loudest = np.argmax(np.max([own.peaks for own in tensors], axis=0))
    return np.asarray(1 / np.minimum(factors[loudest] / factors, np.min(limits, axis=0)).clip(1))


@dataclass(eq=False)
class _Group:
    """Tensors whose channels must be scaled together. `axis` is 1 in images, and -1 in rows."""

    axis: int
    count: int
    tensors: set[Tensor] = field(default_factory=set)
    readers: list[Node] = field(default_factory=list)
    # The constants that make the channels: a node, its input, and their axis in that.
    makers: list[tuple[Node, int, int]] = field(default_factory=list)


class SmoothingStep(NamedTuple):
    """The products of these names are to read (x - means) / factors."""

    readers: tuple[str, ...]
    means: Array
    factors: Array


class Smoother:
    """Edits a graph in place. `smoothed` gets the names of the products whose input has been changed."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.smoothed: set[str] = set()
        self._defaults = used_defaults(graph)
        self._users = find_users(self.graph)
        self._products = {
            layer.node: layer.axis
            for layer in find_products(self.graph, set(), static=True)
            # Shared weights would have to be stored once for each reader.
            if layer.node.type in ("Conv", "MatMul", "Gemm")
            and len(self._users[layer.weights]) == 1
            and not layer.node.attrs.get("transA")
        }

    def channel_axes(self) -> dict[str, int | None]:
        """The tensors to observe."""
        return {operand(node, 0).name: self._axis_of(node) for node in self._products}

    def fold(self, seen: dict[str, Channels]) -> None:
        """Smooths wherever that costs nothing at run time."""
        grouped: set[Tensor] = set()
        for node in self._products:
            data = operand(node, 0)
            if data in grouped:
                continue
            group = _Group(self._axis_of(node), len(self._importance(node)))
            is_closed = self._gather(group, data)
            grouped |= group.tensors
            if is_closed and self._is_known(group.readers, seen):
                self._fold_group(group, seen)
        drop_unused(self.graph, self._defaults)

    def plan_steps(self, seen: dict[str, Channels]) -> list[SmoothingStep]:
        """For the remaining inputs of matrix products that need smoothing most.

        Such is the result of a norm that also feeds a residual.
        """
        readers: dict[Tensor, list[Node]] = {}
        for node in self._products:
            if node.type != "Conv" and node.name not in self.smoothed and self._is_known([node], seen):
                readers.setdefault(operand(node, 0), []).append(node)
        steps = []
        for data, nodes in readers.items():
            own = seen[data.name]
            means = own.means * all(map(self._bias_of, nodes))
            factors = self._factors(nodes, seen, means)
            if self._gain(nodes, own, means, factors) >= _LEAST_GAIN_OF_A_STEP:
                steps.append(SmoothingStep(tuple(node.name for node in nodes), means, factors))
        return steps

    def add_steps(self, steps: Sequence[SmoothingStep]) -> list[Node]:
        """Gives the new nodes."""
        added: list[Node] = []
        by_name = {node.name: node for node in self._products}
        for names, means, factors in steps:
            nodes = [by_name[name] for name in names]
            data = operand(nodes[0], 0)
            added.append(ops.Mul(data, (1 / factors).astype(np.float32), name=f"{data.name}/smooth"))
            if means.any():
                offsets = (-means / factors).astype(np.float32)
                added.append(ops.Add(added[-1], offsets, name=f"{data.name}/centre"))
            _core.connect(*[(node, 0, added[-1]._tensor()) for node in nodes])
            self._compensate(nodes, means, factors)
        drop_unused(self.graph, self._defaults)
        return added

    # Reading the graph.

    @staticmethod
    def _axis_of(product: Node) -> int:
        return 1 if product.type == "Conv" else -1

    @staticmethod
    def _constant(node: Node, index: int) -> Array:
        values = constant_of(node._inputs[index])
        assert values is not None
        return values

    @staticmethod
    def _is_known(readers: Sequence[Node], seen: dict[str, Channels]) -> bool:
        found = [seen.get(operand(node, 0).name, Channels()) for node in readers]
        return all(np.all(own.count) and own.peaks.max() > 0 for own in found)

    @staticmethod
    def _channels_in(node: Node, index: int, axis: int, count: int) -> int | None:
        """The axis of a constant input that has one number for each channel, if it is such."""
        values = constant_of(node._inputs[index]) if index < len(node._inputs) else None
        if values is None or values.dtype != np.float32 or values.size != count or not values.ndim:
            return None
        fact = node._outputs[0]._fact(False)
        shape = fact.info("").shape if fact else None
        own = -1 if axis == -1 else axis - len(shape) if shape else -values.ndim - 1
        return own if own >= -values.ndim and values.shape[own] == count else None

    def _constant_operand(self, node: Node, axis: int, count: int) -> tuple[Node, int, int] | None:
        axes = [self._channels_in(node, index, axis, count) for index in (0, 1)]
        return next(((node, index, own) for index, own in enumerate(axes) if own is not None), None)

    def _bias_of(self, node: Node) -> tuple[Node, int] | None:
        """Where the constant is that is added to a matrix product."""
        count = self._constant(node, 1).shape[self._products[node]]
        if node.type == "Gemm":
            is_plain = node.attrs["alpha"] == node.attrs["beta"] == 1
            return (node, 2) if is_plain and self._channels_in(node, 2, -1, count) is not None else None
        (user, *others) = self._users[node._tensor()]
        is_added = user is not None and not others and is_standard(user, "Add")
        found = self._constant_operand(user, -1, count) if user and is_added else None
        return found and found[:2]

    def _keeps_factors(self, node: Node, axis: int) -> bool:
        is_pool = axis == 1 and is_standard(node, *_POOLS) and not any(t._kept for t in node._outputs[1:])
        return is_pool or is_standard(node, *_KEEP_FACTORS)

    def _made_by(self, group: _Group, node: Node) -> list[Tensor] | None:
        """Notes the node's constants that take the division. Gives the inputs that must take it too."""
        axis, count = group.axis, group.count
        if node in self._products and self._axis_of(node) == axis:
            has_bias = len(node._inputs) > 2 and node._inputs[2] is not None
            if self._constant(node, 1).shape[self._products[node]] != count or (
                has_bias and self._channels_in(node, 2, -1, count) is None
            ):
                return None
            group.makers += [(node, 1, self._products[node]), *[(node, 2, -1)] * has_bias]
            return []
        if is_standard(node, *_NORMS) and axis == -1:
            given = [index for index, tensor in enumerate(node._inputs) if index and tensor]
            group.makers += [(node, index, -1) for index in given]
            return (
                [] if all(self._channels_in(node, index, -1, count) is not None for index in given) else None
            )
        if is_standard(node, "Add", "Mul"):
            if constant := self._constant_operand(node, axis, count):
                group.makers.append(constant)
                return [operand(node, 1 - constant[1])] if node.type == "Add" else []
            # Of a gate and what it lets through, only the second can be scaled.
            linear = [
                t for t in node._sources() if t.node in self._products or t.node.type in ("Add", "Relu")
            ]
            return node._sources() if node.type == "Add" else linear[:1] or None
        return [operand(node, 0)] if self._keeps_factors(node, axis) else None

    def _gather(self, group: _Group, start: Tensor) -> bool:
        """Finds all that must be scaled with a tensor. False if any of that cannot be."""
        pending = [start]
        passing: list[tuple[Node, Tensor]] = []
        sources: dict[Node, list[Tensor]] = {}
        while pending:
            tensor = pending.pop()
            if tensor in group.tensors:
                continue
            group.tensors.add(tensor)
            inputs = None if tensor._index else self._made_by(group, tensor.node)
            if inputs is None:
                return False
            sources[tensor.node] = inputs
            pending += inputs
            for user in self._users[tensor]:
                if user is None or user._bodies:
                    return False
                if (
                    user in self._products
                    and self._axis_of(user) == group.axis
                    and tensor not in user._inputs[1:]
                ):
                    group.readers.append(user)
                elif not is_standard(user, "Shape"):
                    passing.append((user, tensor))
                    pending += user._outputs[:1]
        # Each node in between must hand on the factors of just those inputs that have them, once each.
        return (
            all(user._sources().count(t) == sources.get(user, []).count(t) for user, t in passing)
            and all(len(self._importance(node)) == group.count for node in group.readers)
            and all(self._has_rank_of(start, tensor) for tensor in group.tensors if group.axis == 1)
        )

    @staticmethod
    def _has_rank_of(first: Tensor, second: Tensor) -> bool:
        """Otherwise broadcasting would put their channels on different axes."""
        shapes = [
            fact.info("").shape if (fact := tensor._fact(False)) else None for tensor in (first, second)
        ]
        return shapes[0] is not None and shapes[1] is not None and len(shapes[0]) == len(shapes[1])

    # Choosing the factors.

    def _importance(self, node: Node) -> Array:
        """The mean square of the weights that read each channel."""
        squares = np.square(self._constant(node, 1))
        if node.type != "Conv":
            return np.asarray(squares.mean(self._products[node], np.float64))
        groups = node.attrs["group"]
        by_group = squares.reshape(groups, len(squares) // groups, squares.shape[1], -1)
        return np.asarray(by_group.mean((1, 3), np.float64).ravel())

    def _factors(self, readers: Sequence[Node], seen: dict[str, Channels], means: Array) -> Array:
        def relative(values: Array) -> Array:
            usual = np.median(values[values > 0]) if values.any() else 1
            return np.asarray(np.maximum(values / usual, _QUIETEST))

        sizes, weights = [], []
        for node in readers:
            own = seen[operand(node, 0).name]
            sizes.append(relative(np.maximum(own.high - means, means - own.low)))
            # A depthwise filter has a scale for each channel, and so takes any factor without loss.
            is_depthwise = node.type == "Conv" and self._constant(node, 1).shape[1] == 1
            weights.append(1 / sizes[-1] if is_depthwise else relative(np.sqrt(self._importance(node))))
        size, weight = (np.sqrt(np.mean(np.square(each), axis=0)) for each in (sizes, weights))
        return np.asarray(np.sqrt(size / weight))

    def _gain(self, readers: Sequence[Node], seen: Channels, means: Array, factors: Array) -> float:
        """By how much smoothing would divide the squared error that rounding the activations causes."""
        importance = sum(map(self._importance, readers))

        def noise(centres: Any, divisors: Any) -> float:
            reach = np.maximum(seen.high - centres, centres - seen.low) / divisors
            return float(np.square(reach).max() * np.sum(importance * np.square(divisors)))

        return noise(0, 1) / max(noise(means, factors), np.finfo(float).tiny)

    # Editing.

    def _change(self, node: Node, index: int, change: Callable[[Array], Any]) -> None:
        values = np.asarray(change(self._constant(node, index)), np.float32)
        _core.connect((node, index, Const(values, f"{node.name}/smoothed_{index}")._tensor()))

    def _scale(self, node: Node, index: int, axis: int, factors: Array) -> None:
        self._change(node, index, lambda values: values * _along(np.float32(factors), axis, values.ndim))

    def _shift(self, node: Node, index: int, by: Array) -> None:
        self._change(node, index, lambda values: values + by.reshape(values.shape))

    def _compensate(self, readers: Sequence[Node], means: Array, factors: Array) -> None:
        """Makes products give what they did, now that they read (x - means) / factors."""
        for node in readers:
            self.smoothed.add(node.name)
            weights = self._constant(node, 1)
            if node.type == "Conv":
                by_group = np.float32(factors).reshape(node.attrs["group"], -1)
                spread = by_group.repeat(len(weights) // len(by_group), axis=0)
                self._scale_filter(node, spread)
                continue
            summed = 1 - self._products[node]
            if means.any() and (bias := self._bias_of(node)):
                self._shift(*bias, np.einsum("io,i->o", np.moveaxis(weights, summed, 0), means))
            self._scale(node, 1, summed, factors)

    def _scale_filter(self, node: Node, factors: Array) -> None:
        self._change(
            node, 1, lambda values: values * factors.reshape(factors.shape + (1,) * (values.ndim - 2))
        )

    def _fold_group(self, group: _Group, seen: dict[str, Channels]) -> None:
        means = np.zeros(group.count)
        data = operand(group.readers[0], 0)
        offsets = [
            (node, index)
            for node, index, _ in group.makers
            if node is data.node and (node.type == "Add" or (node.type, index) == ("LayerNormalization", 2))
        ]
        # Centring is for one tensor that only matrix products read. A convolution pads with zeros.
        is_plain = all(user in group.readers or (user and user.type == "Shape") for user in self._users[data])
        if offsets and is_plain and group.axis == -1 and all(operand(n, 0) is data for n in group.readers):
            means = seen[data.name].means * all(map(self._bias_of, group.readers))
            self._shift(*offsets[0], -means)
        factors = self._factors(group.readers, seen, means)
        if group.axis == 1:
            factors = _within_range(factors, [seen[operand(node, 0).name] for node in group.readers])
        for maker in group.makers:
            self._scale(*maker, 1 / factors)
        self._compensate(group.readers, means, factors)

    def absorb_constants(self) -> None:
        """Some exporters give a bias and a scale nodes of their own, which bytes could not pass."""
        for node in [node for node in self._products if node.type == "Conv"]:
            while self._fold_next_constant(node):
                pass
        drop_unused(self.graph, self._defaults)

    def _fold_next_constant(self, node: Node) -> bool:
        result, count = node._tensor(), len(self._constant(node, 1))
        (user, *others) = self._users[result]
        if user is None or others or not is_standard(user, "Add", "Mul"):
            return False
        index = 1 - user._inputs.index(result)
        values, later = constant_of(user._inputs[index]), self._users[user._tensor()]
        bias = np.zeros(count, np.float32) if node._inputs[2] is None else constant_of(node._inputs[2])
        if values is None or bias is None or any(reader is None or reader._bodies for reader in later):
            return False
        fits = values.size == 1 or self._channels_in(user, index, 1, count) is not None
        if not fits or values.ndim > self._constant(node, 1).ndim or not np.isfinite(values).all():
            return False
        if user.type == "Mul":
            self._scale(node, 1, 0, values.ravel())
        bias = bias * values.ravel() if user.type == "Mul" else bias + values.ravel()
        edges = [(n, i, result) for n in later if n for i, t in enumerate(n._inputs) if t is user._tensor()]
        _core.connect((node, 2, Const(bias, f"{node.name}/bias")._tensor()), *edges)
        self._users[result] = later
        return True
