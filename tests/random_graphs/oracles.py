"""Checks tolva's unoptimised results against ONNX Runtime and onnx.reference.

Each has bugs and gaps. So where ONNX Runtime does not confirm a whole graph, each node is judged alone, on
the inputs that tolva gave it, and is right if either oracle agrees.
"""

import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.random_graphs.closeness import differences, unexplained
from tests.support import make_model, run_oracle


def ask(oracle, model, feed):
    """None if the oracle cannot run the model."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return run_oracle(model, feed, oracle)
    except Exception:
        return None


def names_read(node):
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return {*node.input, *(name for body in bodies for inner in body.node for name in names_read(inner))}


def alone(node, feed, results, opset):
    model = make_model([node], feed, node.output, opset=opset)
    for output, array in zip(model.graph.output, results, strict=True):
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        output.type.CopyFrom(helper.make_tensor_type_proto(code, None))
    return model


def single(array):
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def opinions(node, feed, actual, opset):
    """Who says what the results are, and in which precision at best."""
    model = alone(node, feed, actual, opset)
    yield "onnxruntime", ask("onnxruntime", model, feed), "float64"
    if node.op_type in ("QLinearConv", "QLinearMatMul") and feed[node.input[3]].dtype == np.int8:
        # With signed weights its sums saturate on AVX2.
        unsigned = feed | {name: feed[name].view(np.uint8) ^ 128 for name in (node.input[3], node.input[5])}
        yield (
            "onnxruntime, unsigned",
            ask("onnxruntime", alone(node, unsigned, actual, opset), unsigned),
            "float64",
        )
    if any(array.dtype in (np.float16, np.float64) for array in actual):  # It has few kernels for those.
        narrow = {name: single(array) for name, array in feed.items()}
        expected = ask("onnxruntime", alone(node, narrow, map(single, actual), opset), narrow)
        cast = expected and [e.astype(a.dtype) for e, a in zip(expected, actual, strict=True)]
        yield "onnxruntime in float32", cast, "float32"
    expected = ask("onnx", model, feed)
    if expected and node.op_type == "Loop" and expected[1].size == actual[1].size:
        expected[1] = expected[1].reshape(actual[1].shape)  # It joins what it should stack.
    yield "onnx", expected, "float64"


def judge_node(node, values, opset, precision):
    """Complaints, none if an oracle agrees, or None if neither can tell."""
    feed = {name: values[name] for name in sorted(names_read(node)) if name in values}
    actual = [values[name] for name in node.output]
    complaints = []
    for oracle, expected, finest in opinions(node, feed, actual, opset):
        if expected is None:
            continue
        model = alone(node, feed, actual, opset)
        complaint = unexplained(model, feed, None, expected, actual, min(precision, finest))
        if not complaint:
            return []
        complaints.append(f"{oracle}: {complaint}")
    return complaints or None


def check_against_oracles(case, plain, results, precision, counts):
    expected = ask("onnxruntime", case.model, case.feed)
    if expected is not None and not differences(results, expected, precision):
        counts["confirmed whole"] += 1
        return
    graph = case.model.graph
    names = [name for node in graph.node for name in node.output]
    values = dict(plain.run(case.feed, names).items()) | case.feed
    values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        complaints = judge_node(node, values, case.model.opset_import[0].version, precision)
        inputs = [f"{values[name].dtype}{values[name].shape}" for name in node.input if name]
        assert not complaints, f"{onnx.printer.to_text(node)[:300]} on {inputs}: {complaints}"
        counts[f"no oracle for {node.op_type}"] += complaints is None
    counts["confirmed by node"] += 1
