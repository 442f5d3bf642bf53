"""tolva.ort against ONNX Runtime itself, making the same calls to both."""

import json
import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import tolva
import tolva.ort
from tests.runtime.small_models import W1, in_new_process, logits_of, long_loop, perceptron
from tests.support import assert_close, parse_model, random

X = random(3, 8)
CONTENT = perceptron().SerializeToString()


@pytest.fixture(params=[tolva.ort, onnxruntime], ids=["tolva", "onnxruntime"])
def ort(request):
    return request.param


def test_run_gives_a_list_of_the_named_outputs(ort, tmp_path):
    (tmp_path / "model.onnx").write_bytes(CONTENT)
    for source in (CONTENT, tmp_path / "model.onnx"):
        session = ort.InferenceSession(source, providers=[("CPUExecutionProvider", {})])
        for names, place in (
            (None, 1),
            ([], 1),
            (["y", "logits"], 1),
            (["logits", "y"], 0),
            (("logits",), 0),
        ):
            outputs = session.run(names, {"x": X})
            assert (type(outputs), len(outputs)) == (list, len(names or "yl"))
            assert_close(outputs[place], logits_of(X))
        assert session.get_providers() == ["CPUExecutionProvider"]


def test_types_shapes_and_metadata_are_spelled_alike():
    tensors = [
        helper.make_tensor_type_proto(number, ["n", None, 2]) for number in (1, 7, 8, 9, 10, 11, 16, 17)
    ]
    types = [*tensors, helper.make_sequence_type_proto(tensors[0])]
    inputs = [helper.make_value_info(f"x{index}", proto) for index, proto in enumerate(types)]
    inputs.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, W1.shape))
    graph = helper.make_graph([], "net", inputs, inputs, [onnx.numpy_helper.from_array(W1, "w")], "inner")
    header = {"producer_name": "me", "domain": "org", "model_version": 3, "doc_string": "outer"}
    proto = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)], **header)
    helper.set_model_props(proto, {"character": "a\nb"})

    def describe(ort):
        session = ort.InferenceSession(proto.SerializeToString())
        groups = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
        fields = {
            name: getattr(session.get_modelmeta(), name) for name in tolva.ort.ModelMetadata.__annotations__
        }
        return [[(value.name, value.type, value.shape) for value in group] for group in groups], fields

    assert describe(tolva.ort) == describe(onnxruntime)


def test_options_have_the_same_defaults_and_enums():
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(tolva.ort, name)(), getattr(onnxruntime, name)()
        for field in (field for field in ours.__slots__ if not field.startswith("_")):
            value = getattr(theirs, field)
            assert getattr(ours, field) == getattr(value, "value", value)
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        for member in getattr(tolva.ort, name):
            assert member == getattr(getattr(onnxruntime, name), member.name).value


def test_session_options_reach_the_model(tmp_path):
    options = tolva.ort.SessionOptions()
    options.intra_op_num_threads = 3
    options.execution_mode = tolva.ort.ExecutionMode.ORT_PARALLEL
    options.graph_optimization_level = tolva.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    options.add_free_dimension_override_by_name("batch", 3)
    session = tolva.ort.InferenceSession(CONTENT, options)
    assert (session.model.context.threads, session.model.context.parallel, len(session.model.plan)) == (
        3,
        True,
        4,
    )
    assert session.get_outputs()[0].shape == [3, 4]
    session.run(None, {"x": X})
    with open(session.end_profiling()) as trace:
        assert "Relu_1" in {event["name"] for event in json.load(trace)["traceEvents"]}
    assert_close(tolva.Model(tmp_path / "saved.onnx")(X)[1], logits_of(X))


@pytest.mark.parametrize(
    ("options", "meant"),
    [({"providers": ["CPUExecutionProvidr"]}, "CPUExecutionProvider"), ({"provider": ["CPU"]}, "providers")],
)
def test_an_unknown_provider_or_keyword_is_an_error(options, meant):
    with pytest.raises(tolva.ConfigError, match=f"did you mean '{meant}'"):
        tolva.ort.InferenceSession(CONTENT, **options)


def test_a_missing_provider_is_a_warning(ort):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(CONTENT, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_io_binding(ort):
    session = ort.InferenceSession(CONTENT)
    binding = session.io_binding()
    x, logits = X.copy(), np.zeros((3, 4), np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("logits", "cpu", 0, TensorProto.FLOAT, logits.shape, logits.ctypes.data)
    binding.bind_output("y")
    x *= 2
    session.run_with_iobinding(binding)
    assert_close(logits, logits_of(x))
    assert [value.shape() for value in binding.get_outputs()] == [[3, 4], [3, 4]]
    assert_close(binding.copy_outputs_to_cpu()[0], logits)

    value, target = (
        ort.OrtValue.ortvalue_from_numpy(x),
        ort.OrtValue.ortvalue_from_shape_and_type([3, 4], np.float32),
    )
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("logits", target)
    value.update_inplace(-X)
    session.run_with_iobinding(binding)
    assert (target.data_type(), target.element_type(), target.device_name()) == ("tensor(float)", 1, "cpu")
    assert_close(target.numpy(), logits_of(-X))
    assert_close(session.run(["logits"], {"x": value})[0], logits_of(-X))
    assert_close(session.run_with_ort_values(["logits"], {"x": value})[0].numpy(), logits_of(-X))


def test_a_value_shares_its_memory_through_dlpack(ort):
    array = X.copy()
    view = np.from_dlpack(ort.OrtValue.from_dlpack(array))
    array += 1
    np.testing.assert_array_equal(view, X + 1)


def test_terminate_ends_a_run_from_another_thread():
    session, options = tolva.ort.InferenceSession(long_loop().SerializeToString()), tolva.ort.RunOptions()
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    for count in (2**60, 1):
        with pytest.raises(tolva.Stopped, match="terminate"):
            session.run(None, {"n": count, "x": [0]}, options)
    options.terminate = False
    assert session.run(None, {"n": 2, "x": [0]}, options)[0] == 2


def test_run_async_reports_results_and_errors():
    session, calls = tolva.ort.InferenceSession(CONTENT), queue.Queue()
    session.run_async(["logits"], {"x": X}, lambda *call: calls.put(call), "mine")
    (logits,), data, message = calls.get(timeout=60)
    assert (data, message) == ("mine", "")
    assert_close(logits, logits_of(X))
    session.run_async(None, {"z": X}, lambda *call: calls.put(call), None)
    assert "no input 'z'" in calls.get(timeout=60)[2]


def test_install_makes_onnxruntime_this_module(tmp_path):
    script = """
        tolva.ort.install()
        import importlib.util
        from onnxruntime import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        import onnxruntime.capi.onnxruntime_inference_collection as inner
        session = InferenceSession(path)
        try:
            session.run(None, {"x": [1, 2]})
        except InvalidArgument:
            print(type(session.model).__name__, inner.InferenceSession is InferenceSession)
        print(session.run(None, {"x": [1]})[0], importlib.util.find_spec("onnxruntime").name)
    """
    assert (
        in_new_process(script, parse_model("y = Neg(x)", {"x": random(1)}), tmp_path)
        == "Model True\n[-1.] tolva.ort\n"
    )


def test_the_stand_in_is_no_reference(tmp_path):
    script = """
        tolva.ort.install()
        try:
            tolva.testing.compare(path, reference="onnxruntime")
        except tolva.ConfigError as error:
            print(error)
    """
    assert "is tolva itself" in in_new_process(script, parse_model("y = Neg(x)", {"x": random(1)}), tmp_path)
