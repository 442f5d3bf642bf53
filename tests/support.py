"""Writing small ONNX models, and checking tolva on them against an outside oracle."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import tolva

IR_VERSION = 10


def random(*shape, dtype=np.float32, seed=0):
    """Seeded standard normal values, different for each shape."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def make_model(nodes, feed, outputs, constants=None, *, opset=21, shapes=None):
    """A model whose inputs are those of `feed`. `shapes` declares some otherwise, as with symbols."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), (shapes or {}).get(name, array.shape)
        )
        for name, array in feed.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(a), name) for name, a in (constants or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    versions = {node.domain: 1 for node in nodes} | (opset if isinstance(opset, dict) else {"": opset})
    return helper.make_model(
        helper.make_graph(nodes, "test", inputs, results, initializers),
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in versions.items()],
        ir_version=IR_VERSION,
    )


def parse_model(text, feed, outputs=("y",), constants=None, **options):
    """The same, with the nodes in ONNX's text syntax: "t = Relu(x)  y = Softmax<axis=1>(t)"."""
    nodes = onnx.parser.parse_graph(f"test () => () {{ {text} }}").node
    return make_model(nodes, feed, outputs, constants, **options)


def node_model(op, inputs, *, constant=(), outputs=1, opset=21, domain="", symbolic=False, **attributes):
    """A model of one node, and its feed. An input may be None; those listed in `constant` are stored."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    arrays = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    constants = {name: array for name, array in arrays.items() if names.index(name) in constant}
    feed = {name: array for name, array in arrays.items() if name not in constants}
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    shapes = {n: [f"{n}_{axis}" for axis in range(a.ndim)] for n, a in feed.items()} if symbolic else None
    versions = {"": 21, domain: opset}
    return make_model([node], feed, results, constants, opset=versions, shapes=shapes), feed


def run_node(op, inputs, **options):
    """tolva's outputs for one node, as a list."""
    model, feed = node_model(op, inputs, **options)
    return list(tolva.Model(model).run(feed))


def run_oracle(model, feed, oracle="onnxruntime"):
    """The outputs of ONNX Runtime with its optimiser off, or of "onnx", the reference evaluator."""
    if oracle == "onnx":
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(model).run(None, feed)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_close(actual, expected, tolerance=1e-5):
    """Same dtype and shape; floats within `tolerance` of the tensor's scale, and all else exactly equal."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def check_model(model, feed, *, expected=None, oracle="onnxruntime", tolerance=1e-5):
    """Checks tolva, optimised and not, and that threads change no bit. Returns the optimised model."""
    if expected is None:
        expected = run_oracle(model, feed, oracle)
    optimized = tolva.Model(model, tolva.Context(threads=3))
    results = optimized.run(feed)
    for outputs in (results, tolva.Model(model, optimize=False).run(feed)):
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_close(actual, wanted, tolerance)
    for threaded, alone in zip(results, tolva.Model(model, tolva.Context(threads=1)).run(feed), strict=True):
        assert threaded.dtype == object or threaded.tobytes() == alone.tobytes()
    return optimized


def check_node(op, inputs, *, expected=None, oracle="onnxruntime", tolerance=1e-5, **options):
    """Checks one node with static and with symbolic shapes. Takes the options of `node_model`."""
    for symbolic in (False, True):
        model, feed = node_model(op, inputs, symbolic=symbolic, **options)
        if expected is None:
            expected = run_oracle(model, feed, oracle)
        check_model(model, feed, expected=expected, tolerance=tolerance)
