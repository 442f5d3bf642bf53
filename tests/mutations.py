"""Breaks a real model in the ways that exporters and kernels do, and sees what the default checks say."""

from typing import NamedTuple

import numpy as np

import tolva
from tolva import ops
from tolva.testing import compare

PRECISIONS = {
    "float32": {},
    "float16": {"precision": "float16"},
    "bfloat16": {"precision": "bfloat16"},
    "int8": {"precision": "int8"},
    "int8 weights": {"weights": "int8"},
}
# In float32, of the output or of any one item of its batch. Every precision must catch the first.
BROKEN, VISIBLE = 0.2, 1e-3


def array_of(tensor):
    """None unless it is a constant."""
    node = tensor.node
    while node.type in ("Identity", "Reshape"):
        node = node.inputs[0].node
    if node.type not in ("Const", "Constant") or tensor.dtype != np.float32:
        return None
    return node.attrs["value"].reshape(tensor.shape).copy()


def constants(graph, types, fits):
    """Each fitting constant that a node of these types reads, with its array."""
    tensors = (
        tensor for node in graph.nodes if node.type in types for tensor in node.inputs if tensor is not None
    )
    return [(tensor, array) for tensor in tensors if (array := array_of(tensor)) is not None and fits(array)]


def filters(graph):
    return constants(graph, ("Conv", "Gemm", "MatMul"), lambda array: array.ndim > 1)


def zero_channels(graph):
    tensor, array = filters(graph)[0]
    array[::2] = 0
    return graph.replace(tensor, array)


def swap_channels(graph):
    tensor, array = filters(graph)[-1]
    return graph.replace(tensor, np.roll(array, 1, axis=0))


def drop_biases(graph):
    for tensor, array in constants(
        graph, ("Conv", "Gemm", "Add"), lambda array: array.size == max(array.shape, default=0) > 1
    ):
        if tensor in graph.tensors.values():
            graph.replace(tensor, 0 * array)
    return graph


def drop_layer(graph):
    found = filters(graph)
    tensor, array = found[len(found) // 2]
    return graph.replace(tensor, 0 * array)


def shuffle_embedding(graph):
    for tensor, array in constants(graph, ("Gather",), lambda array: array.ndim == 2)[:1]:
        array[2:] = np.random.default_rng(0).permutation(array[2:])  # Spares what an input of ones reads.
        return graph.replace(tensor, array)
    return None


def wrong_activation(graph):
    nodes = [node for node in graph.nodes if node.type in ("Relu", "Erf", "Tanh")]
    return graph.replace(nodes[0].outputs[0], ops.Sigmoid(nodes[0].inputs[0])) if nodes else None


def wrong_epsilon(graph):
    found = constants(graph, ("Add",), lambda array: array.size == 1 and 0 < array.item() < 1e-4)
    for tensor, array in dict(found).items():
        graph.replace(tensor, np.full_like(array, 1e-2))
    return graph if found else None


def scale_output(graph):
    return graph.replace(graph.outputs[0], graph.outputs[0] * 0.76)


MUTATIONS = [
    zero_channels,
    swap_channels,
    drop_biases,
    drop_layer,
    shuffle_embedding,
    wrong_activation,
    wrong_epsilon,
    scale_output,
]


class Verdict(NamedTuple):
    mutation: str
    error: float
    caught: list[str]

    @property
    def is_broken(self):
        return self.error > BROKEN


def distance(actual, expected):
    actual, expected = (array.reshape(len(array), -1).astype(float) for array in (actual, expected))
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def check_mutants(path, feed):
    """The model must pass in each precision, a broken mutant fail in each, and a changed one in float32."""
    context = tolva.Context(threads=1)
    expected = tolva.Model(path, context, optimize=False).run(feed)

    def failures(source):
        reports = {
            name: compare(source, feed, reference=expected, context=context, **options)
            for name, options in PRECISIONS.items()
        }
        return [name for name, report in reports.items() if not report.ok]

    assert failures(path) == []
    verdicts = []
    for mutation in MUTATIONS:
        if (mutant := mutation(tolva.load(path))) is not None:
            error = float(distance(tolva.Model(mutant, context).run(feed)[0], expected[0]))
            verdicts.append(Verdict(mutation.__name__, error, failures(mutant)))
            print(verdicts[-1])
    assert [each for each in verdicts if each.is_broken and each.caught != list(PRECISIONS)] == []
    assert [each for each in verdicts if each.error > VISIBLE and "float32" not in each.caught] == []
    return verdicts
