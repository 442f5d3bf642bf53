"""Small networks whose nodes have names."""

import numpy as np
from onnx import helper

from tests.support import make_model, random


def named_model(steps, feed, constants=None, outputs=None, **options):
    """`steps` are (name, operator, inputs, attributes...). Each node's result is called "<name>:0"."""
    known = {*feed, *(constants or {})}
    nodes = [
        helper.make_node(
            op, [x if x in known else f"{x}:0" for x in inputs], [f"{name}:0"], name, **dict(*more)
        )
        for name, op, inputs, *more in steps
    ]
    return make_model(nodes, feed, [f"{name}:0" for name in outputs or [steps[-1][0]]], constants, **options)


def classifier(names=("conv1", "relu1", "conv2", "relu2", "pool", "flat", "head/fc", "head/softmax")):
    """A model and its feed."""
    conv1, relu1, conv2, relu2, pool, flat, fc, softmax = names
    feed = {"x": random(2, 8, 12, 12)}
    constants = {"w1": random(32, 8, 3, 3) / 8, "w2": random(64, 32, 3, 3) / 17, "w3": random(64, 100) / 8}
    steps = [
        (conv1, "Conv", ["x", "w1"]),
        (relu1, "Relu", [conv1]),
        (conv2, "Conv", [relu1, "w2"]),
        (relu2, "Relu", [conv2]),
        (pool, "GlobalMaxPool", [relu2]),
        (flat, "Flatten", [pool]),
        (fc, "MatMul", [flat, "w3"]),
        (softmax, "Softmax", [fc]),
    ]
    return named_model(steps, feed, constants), feed


def dtypes(model):
    """The name of the dtype of each source node's step."""
    return {node: step.dtype.name for step in model.plan for node in step.nodes}


def narrowed(model):
    return {node for node, dtype in dtypes(model).items() if dtype.endswith("16")}


def distance(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
