"""ONNX's own node tests come through a Graph unchanged, with shapes that their data bears out."""

import numpy as np

import tolva
from tests.conformance.cases import node_cases


def loadable_cases():
    for name, case in node_cases().items():
        if "_expanded" in name:  # Thousands of nodes of the same few operators.
            continue
        try:
            native = tolva._core.load_graph(case.model)
            yield name, case, native.to_onnx()
        except tolva.UnsupportedError:
            continue


def test_loading_changes_nothing_and_inference_agrees_with_the_data():
    changed, contradicted, count = [], [], 0
    for name, case, direct in loadable_cases():
        count += 1
        graph = tolva.load(case.model)
        if graph.to_onnx() != direct:
            changed.append(name)
        inferred = graph.infer_shapes()
        for output, array in zip(graph.outputs.keys(), case.data_sets[0][1], strict=True):
            shape = inferred[output].shape
            if isinstance(array, np.ndarray) and shape is not None:
                sizes = [
                    real if size == -1 or isinstance(size, str) else size
                    for size, real in zip(shape, array.shape, strict=False)
                ]
                if len(shape) != array.ndim or tuple(sizes) != array.shape:
                    contradicted.append(name)
    assert (changed, contradicted) == ([], [])
    assert count > 1000
