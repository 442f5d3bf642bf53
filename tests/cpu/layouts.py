"""Checks an operator on an input that lies channels-last in memory, as a convolution's result does."""

import numpy as np
from onnx import helper

from tests.support import check_model, check_node, node_model, run_oracle


def check_layouts(op, inputs, *, expected=None, oracle="onnxruntime", tolerance=1e-5, **options):
    """`check_node`, and the same with the first input behind a Transpose, which is only a view."""
    model, feed = node_model(op, inputs, **options)
    if expected is None:
        expected = run_oracle(model, feed, oracle)
    check_node(op, inputs, expected=expected, tolerance=tolerance, **options)
    rank = inputs[0].ndim
    if rank >= 3:
        model, feed = node_model(op, [np.moveaxis(inputs[0], 1, -1).copy(), *inputs[1:]], **options)
        model.graph.node[0].input[0] = "moved"
        back = helper.make_node("Transpose", ["x0"], ["moved"], perm=[0, rank - 1, *range(1, rank - 1)])
        model.graph.node.insert(0, back)
        check_model(model, feed, expected=expected, tolerance=tolerance)
