"""How far rounding may have moved each element of a graph's tensors.

An element's own size does not tell: a sum near zero is as uncertain as its terms. Nor does its tensor's: a
score of 0.9 owes nothing to the box of 640 beside it. So the slack follows the graph. A fed value has a share
of itself. A product has that share of the root of its terms' squares. An operator that moves or maps elements
is run alone on inputs that are off by their slack. What is left is judged by the spread of its results.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolva._base.errors import Error
from tolva._graph.graph import Graph
from tolva._graph.node import Node, Tensor
from tolva._graph.parts import on_arrays
from tolva._runtime.context import Context
from tolva._runtime.model import Model
from tolva._tools.difference import is_few, is_inexact, likely_magnitudes, magnitudes, ordinary_size

Array = NDArray[Any]
Run = Callable[[Sequence[Array]], list[Any]]

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "GroupedMatMul")
# These also add terms of either sign, so that inputs which are all off in one direction show nothing.
_MIXING = re.compile("(?<!Batch)Normalization|Attention|Conv|Rotary|RNN|GRU|LSTM|FT$|Det|Loss|Dequantize")
# Engines approximate these to a few units in the last place of 1, however small the result is.
_APPROXIMATED = re.compile("Sigmoid|Tanh|Erf|Gelu|Swish|Mish|Softplus|Elu|Selu|Celu|.*GLU|RNN|GRU|LSTM")
_APPROXIMATION_UNITS = 8


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def _widened(value: Array) -> Array:
    return value.astype(np.float32) if is_inexact(value.dtype) and value.itemsize < 4 else value


def _is_exact(value: Array) -> bool:
    """A mask is never rounded, and the least slack in it would be multiplied by a huge number."""
    return bool(((value == 0) | (value == 1)).all())


def _approximation(value: Array) -> float:
    return _APPROXIMATION_UNITS * float(np.finfo(value.dtype).eps)


class Slack:
    """Each tensor's slack, given the `share` of a magnitude that may be lost and the tensors' values by name.

    It is worked out in the nodes' order, and only as far as it is asked for.
    """

    def __init__(self, graph: Graph, values: Mapping[str, Any], share: float, context: Context) -> None:
        self._tensors = graph.tensors
        self._values = {self._tensors[name]: value for name, value in values.items() if name in self._tensors}
        self._share = share
        self._context = context
        self._pending: Iterator[Node] = iter(graph.nodes)
        self._found: dict[Tensor, Array | None] = {}  # None for one that is exact.
        for tensor, value in self._values.items():
            if tensor.node._is_source and _is_real(value):
                self._keep(tensor, 0)

    def of(self, name: str) -> Any:
        """None unless it is a tensor of floats."""
        tensor = self._tensors.get(name)
        if tensor is None or not _is_real(self._values.get(tensor)):
            return None
        with np.errstate(all="ignore"):
            while tensor not in self._found and (node := next(self._pending, None)):
                self._visit(node)
        slack = self._found.get(tensor)
        return 0 if slack is None else slack

    def _keep(self, tensor: Tensor, slack: Any) -> None:
        value = _widened(self._values[tensor])
        if _is_exact(value) and not np.any(slack):
            return
        sizes = magnitudes(value)
        # Without a ceiling, the worst case would double in every layer.
        ceiling = np.inf if is_few(sizes) else max(self._share * sizes.max(), _approximation(value))
        slack = np.fmin(np.nan_to_num(slack, nan=0), ceiling)
        self._found[tensor] = np.asarray(np.fmax(slack, self._share * sizes), value.dtype)

    def _value(self, tensor: Tensor) -> Any:
        value = self._values[tensor] if tensor in self._values else getattr(tensor.node, "value", None)
        return _widened(value) if isinstance(value, np.ndarray) else None

    def _visit(self, node: Node) -> None:
        self._found.update(dict.fromkeys(node._outputs))
        outputs = [tensor for tensor in node._outputs if _is_real(self._values.get(tensor))]
        if not outputs or node.type.startswith("Constant"):
            return
        slacks = None
        if not (node.domain or node._bodies):
            with suppress(Error):
                slacks = self._follow(node, outputs)
        within = [node, *(inner for body in node._bodies for inner in body._all_nodes())]
        approximates = any(_APPROXIMATED.match(each.type) for each in within)
        for place, tensor in enumerate(outputs):
            value = _widened(self._values[tensor])
            # A reference may have chosen other elements than the node did here.
            if slacks is not None and np.shape(slacks[place]) in ((), value.shape):
                slack = slacks[place]
            elif _is_exact(value):
                slack = 0
            elif node.type in ("DFT", "STFT"):  # Each frequency has the whole signal in it.
                slack = self._share * np.sqrt(np.mean(magnitudes(value) ** 2))
            else:
                slack = self._share * likely_magnitudes(magnitudes(value))
            self._keep(tensor, slack + approximates * _approximation(value))

    def _follow(self, node: Node, outputs: Sequence[Tensor]) -> list[Any] | None:
        """The outputs' slack from that of the inputs, or None if the operator is not one to follow."""
        if node.type not in _PRODUCTS and _MIXING.search(node.type):
            return None
        inputs = [self._value(tensor) for tensor in node._sources()]
        slacks = [self._found.get(tensor) for tensor in node._sources()]
        if any(value is None for value in inputs) or not any(map(_is_real, inputs)):
            return None
        if node.type == "Gather" and slacks[0] is None and inputs[0].ndim > 1:
            return None  # An embedding table may be stored narrowly.
        if node.type in ("Softmax", "LogSoftmax") and slacks[0] is not None:
            return [_of_softmax(_widened(self._values[outputs[0]]), slacks[0], node.type == "LogSoftmax")]
        model = Model(on_arrays(node, inputs, outputs), self._context, optimize=False)

        def run(values: Sequence[Array]) -> list[Any]:
            return [_widened(result) for result in model.run(values)]

        if node.type in _PRODUCTS:
            return [self._of_product(run, inputs, slacks)]
        return _of_trials(run, inputs, slacks)

    def _of_product(self, run: Run, inputs: Sequence[Array], slacks: Sequence[Array | None]) -> Any:
        squares = []
        for value, slack in zip(inputs, slacks, strict=True):
            sizes = magnitudes(value) if _is_real(value) else None
            if sizes is not None and slack is not None:
                ceiling = np.inf if is_few(sizes) else ordinary_size(sizes)
                sizes = np.fmax(sizes, np.fmin(slack / self._share, ceiling))
            squares.append(value if sizes is None else np.asarray(sizes**2, value.dtype))
        return self._share * np.sqrt(np.abs(run(squares)[0]))


def _of_softmax(result: Array, slack: Array, is_logarithm: bool) -> Any:
    """Each element's logarithm moves by its own slack, and by that of the elements that weigh most."""
    weights = np.exp(result) if is_logarithm else result
    shift = slack + np.nansum(weights * slack) / np.nansum(weights)
    if is_logarithm:
        return shift
    moved = [weights / (weights + (1 - weights) * np.exp(sign * shift)) for sign in (1, -1)]
    return np.fmax(weights - moved[0], moved[1] - weights)


def _of_trials(run: Run, inputs: Sequence[Array], slacks: Sequence[Array | None]) -> list[Any]:
    """Two operands move one at a time, since the errors of a difference would cancel."""
    loose = [place for place, slack in enumerate(slacks) if slack is not None]
    results = run(inputs)
    totals: list[Any] = [0] * len(results)
    for group in [loose] if len(loose) > 2 else [[place] for place in loose]:
        trials = []
        for sign in (1, -1):
            moved = list(inputs)
            for place in group:
                moved[place] = np.asarray(inputs[place] + sign * np.asarray(slacks[place]))
            with suppress(Error):  # A float may also be a setting, such as Resize's scale.
                trials.append(run(moved))
        for index, result in enumerate(results):
            changes = [
                magnitudes(trial[index] - result) for trial in trials if trial[index].shape == result.shape
            ]
            totals[index] = np.hypot(totals[index], np.max(changes, axis=0, initial=0))
    return totals
