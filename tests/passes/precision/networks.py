"""Small networks whose nodes have names."""

import numpy as np
from onnx import helper

import tolva
from tests.support import make_model, random

HAS_INTEGER_ATTENTION = tolva.build_info()["isa"] in ("avx2", "avx512")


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


def encoder_layer(batch=2):
    """A transformer's layer with two heads, and its feed."""
    feed = {"x": random(batch, 24, 64)}
    constants = {"heads": np.array([0, 0, 2, 32]), "whole": np.array([0, 0, 64]), "root": np.float32(32**0.5)}
    steps = []

    def linear(name, x, inputs, outputs):
        constants[f"{name}.w"] = random(inputs, outputs, seed=len(steps)) / np.float32(inputs**0.5)
        constants[f"{name}.b"] = random(outputs, seed=len(steps)) / 4
        steps.extend([(name, "MatMul", [x, f"{name}.w"]), (f"{name}_bias", "Add", [name, f"{name}.b"])])

    for name, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
        linear(name, "x", 64, 64)
        steps.append((f"{name}_split", "Reshape", [f"{name}_bias", "heads"]))
        steps.append((f"{name}_heads", "Transpose", [f"{name}_split"], {"perm": perm}))
    steps += [
        ("scores", "MatMul", ["q_heads", "k_heads"]),
        ("scaled", "Div", ["scores", "root"]),
        ("softmax", "Softmax", ["scaled"]),
        ("mix", "MatMul", ["softmax", "v_heads"]),
        ("tokens", "Transpose", ["mix"], {"perm": [0, 2, 1, 3]}),
        ("joined", "Reshape", ["tokens", "whole"]),
    ]
    linear("up", "joined", 64, 160)
    steps.append(("gelu", "Gelu", ["up_bias"]))
    linear("down", "gelu", 160, 64)
    steps.append(("residual", "Add", ["down_bias", "x"]))
    return named_model(steps, feed, constants, shapes={"x": ["batch", 24, 64]}), feed


def reason_of(model, node):
    return next(step.reason for step in model.plan if node in step.nodes)


def dtypes(model):
    """The name of the dtype of each source node's step."""
    return {node: step.dtype.name for step in model.plan for node in step.nodes}


def narrowed(model):
    return {node for node, dtype in dtypes(model).items() if dtype.endswith("16")}


def integer_nodes(model):
    return {node for node, dtype in dtypes(model).items() if dtype == "int8"}


def distance(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
