"""Models that several tests of the runtime share."""

import subprocess
import sys
import textwrap

import numpy as np

from tests.support import parse_model, random

W1, W2 = random(8, 16), random(16, 4)


def perceptron(batch="batch"):
    """Nodes MatMul_0, Relu_1, MatMul_2 and Softmax_3, from `x` to `y` and `logits`."""
    text = "h = MatMul(x, w1)  a = Relu(h)  logits = MatMul(a, w2)  y = Softmax(logits)"
    shapes = {"x": [batch, 8]}
    return parse_model(text, {"x": random(1, 8)}, ["y", "logits"], {"w1": W1, "w2": W2}, shapes=shapes)


def logits_of(x):
    return np.maximum(x @ W1, 0) @ W2


def tower(depth=4, width=64):
    """Products on any number of rows, with a residual that keeps three tensors alive."""
    layers = [
        f"a{i} = MatMul(x{i}, w)  b{i} = MatMul(a{i}, w)  x{i + 1} = Max(b{i}, x{i})" for i in range(depth)
    ]
    text = f"{' '.join(layers)}  y = ReduceMax<keepdims=0>(x{depth})"
    constants = {"w": random(width, width) / width}
    return parse_model(text, {"x0": random(1, width)}, constants=constants, shapes={"x0": ["rows", width]})


def long_loop():
    """Adds 1 to `x`, `n` times."""
    body = (
        "body (int64 i, bool go, float[1] v) => (bool on, float[1] w) { on = Identity(go)  w = Add(v, one) }"
    )
    feed = {"n": np.array(1), "x": np.float32([0])}
    return parse_model(f'y = Loop<body = {body}>(n, "", x)', feed, constants={"one": np.float32([1])})


def in_new_process(script, model, folder):
    """What a script prints, which finds `np`, `tolva` and the model's `path` ready."""
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    code = f"import numpy as np, tolva\npath = {str(path)!r}\n{textwrap.dedent(script)}"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
