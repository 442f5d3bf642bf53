"""Made-up values for a model's integer inputs: varied, so that a run reads all over its tables, and valid.

What an input indexes is found from the graph. Its name tells the rest: masks, positions, lengths and rates.
Where nothing is known, and other values might not run, it is all ones.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolva._graph.graph import Graph
from tolva._graph.node import Const, Node, Tensor

Shape = tuple[int, ...]

_SAMPLE_RATE = 16000
_MOST_SETTINGS = 8  # An input of so few numbers may be a shape, or the like.
_SMALL_NUMBERS = 10
# These give elements of their first input, or of any, or numbers that are no larger.
_PASS_FIRST = re.compile(
    "Cast|Identity|Reshape|Flatten|Squeeze|Unsqueeze|Transpose|Slice|Split$|Expand|Tile|Pad|Gather|"
    "Clip|Abs|Mod"
)
_PASS_ANY = ("Concat", "Where", "Min", "Max")
_FORGET = ("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "Sign")
_ARITHMETIC = re.compile("Add|Sub|Mul|Div|Neg|Pow|Sum|Bit|Reduce|Cum|MatMul|Conv|Pool")
_RECURRENT = ("RNN", "GRU", "LSTM")


def _is_named(name: str, words: str) -> bool:
    return (
        re.search(rf"(?<![a-z])({words})(?![a-z])", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
        is not None
    )


@dataclass
class _Uses:
    """What the graph does with an input's values."""

    ranges: list[range] = field(default_factory=list)  # Each is what one table takes.
    exact: int | None = None  # The one value that fits the other inputs' sizes.
    delicate: bool = False  # They end up in a shape or an index, in a way that was not followed.


def _scalar(tensor: Tensor | None) -> int | None:
    node = tensor and tensor.node
    value = node.attrs.get("value") if node and (isinstance(node, Const) or node.type == "Constant") else None
    return int(value.item()) if value is not None and value.size == 1 else None


class Integers:
    """For one graph, and the shapes of all its inputs. `symbols` has the sizes that were chosen for those."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], symbols: Mapping[str, int]) -> None:
        self._shapes, self._symbols = shapes, symbols
        self._readers: dict[Tensor, list[tuple[Node, int]]] = defaultdict(list)
        for node in graph._all_nodes():
            for place, tensor in enumerate(node._inputs):
                if tensor is not None:
                    self._readers[tensor].append((node, place))
        self._uses = {
            name: self._trace(tensor) for name, tensor in graph.inputs.items() if self._counts(tensor)
        }
        self._tokens = [shapes[name] for name, uses in self._uses.items() if uses.ranges and shapes[name]]

    @staticmethod
    def _counts(tensor: Tensor) -> bool:
        info = tensor._info(required=False)
        return info is None or info.dtype is None or "int" in info.dtype.name

    def _size(self, tensor: Tensor | None, axis: int) -> int | None:
        shape = (tensor and tensor._shape_so_far()) or ()
        size = shape[axis] if -len(shape) <= axis < len(shape) else -1
        return self._symbols.get(size) if isinstance(size, str) else size if size >= 0 else None

    def _table_size(self, node: Node, place: int) -> int | None:
        """How many values this input of the node tells apart, if it is an index."""
        inputs = node._inputs
        match node.type, place:
            case "Gather" | "GatherElements" | "ScatterElements", 1:
                return self._size(inputs[0], node.attrs["axis"])
            case "SoftmaxCrossEntropyLoss" | "NegativeLogLikelihoodLoss", 1:
                return self._size(inputs[0], 1)
            case "OneHot", 0:
                return _scalar(inputs[1])
            case "RotaryEmbedding", 3:
                return self._size(inputs[1], 0)
            case "Equal", _ if self._size(inputs[place], -1) == 1:  # OneHot, spelled out.
                depth = self._size(inputs[1 - place], -1)
                return depth if depth != 1 else None
        return None

    def _length(self, node: Node, place: int) -> int | None:
        """The value for an input of the node that says how much of another to read: all of it."""
        if node.type in _RECURRENT and place == 4:
            return self._size(node._inputs[0], node.attrs.get("layout", 0))
        if node.type == "ReverseSequence" and place == 1:
            return self._size(node._inputs[0], node.attrs["time_axis"])
        if node.type == "GroupQueryAttention" and place in (5, 6):
            fresh = self._size(node._inputs[0], 1)
            return fresh and fresh + (self._size(node._inputs[3], 2) or 0) - (place == 5)
        return None

    def _trace(self, start: Tensor) -> _Uses:
        """Each step has what was added to the input's values on the way, or None after other arithmetic."""
        uses = _Uses()
        pending: list[tuple[Tensor, int | None]] = [(start, 0)]
        seen = set()
        while pending:
            step = tensor, added = pending.pop()
            readers = [] if step in seen else self._readers[tensor]
            seen.add(step)
            for node, place in readers:
                size, length = self._table_size(node, place), self._length(node, place)
                results = [output for output in node._outputs if self._counts(output)]
                if size and added is not None:
                    uses.ranges.append(range(-added, size - added))
                elif length is not None and added == 0:
                    uses.exact = length
                elif node.type in _PASS_ANY or (_PASS_FIRST.match(node.type) and place == 0):
                    pending += [(output, added) for output in results]
                elif _ARITHMETIC.search(node.type):
                    pending += [(output, self._added(node, place, added)) for output in results]
                elif node.type not in _FORGET and not re.match("Equal|Less|Greater|Dequantize", node.type):
                    uses.delicate = True
        return uses

    @staticmethod
    def _added(node: Node, place: int, before: int | None) -> int | None:
        other = (
            _scalar(node._inputs[1 - place])
            if node.type == "Add" or (node.type, place) == ("Sub", 0)
            else None
        )
        return None if other is None or before is None else before + (other if node.type == "Add" else -other)

    def value(self, name: str, dtype: np.dtype[Any], random: np.random.Generator) -> NDArray[Any]:
        shape, uses = self._shapes[name], self._uses.get(name, _Uses())
        if dtype.kind not in "iu":
            return np.ones(shape, dtype)
        most = int(np.iinfo(dtype).max)
        low = max([0, *(each.start for each in uses.ranges)])
        end = min([most + 1, *(each.stop for each in uses.ranges)])
        values: Any = 1
        if uses.exact is not None:
            values = uses.exact
        elif _is_named(name, "sr|sample_?rate|sampling_?rate"):
            values = _SAMPLE_RATE
        elif _is_named(name, "masks?") or low >= end:
            pass
        elif _is_named(name, "pos|positions?") and shape and (uses.ranges or not uses.delicate):
            values = low + np.arange(shape[-1]) % (end - low)
        elif _is_named(name, "lens?|lengths?") and len(shape) == 1 and self._tokens and not uses.ranges:
            values = self._tokens[0][-1]
        elif uses.delicate:
            pass
        elif uses.ranges:
            values = random.integers(low, end, shape)
            if shape and _is_named(name, "type|segments?"):  # One segment follows the other.
                values.sort()
        elif np.prod(shape) > _MOST_SETTINGS and shape not in self._tokens:  # That would be their mask.
            is_signal = dtype.itemsize <= 2  # Pixels, samples, or what was quantised.
            values = random.integers(1, end if is_signal else _SMALL_NUMBERS, shape)
        return np.full(shape, np.minimum(values, min(most, np.iinfo(np.int64).max)), dtype)
