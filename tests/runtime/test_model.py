import copy
import gc
import io
import logging
import pickle
import types
import weakref

import numpy as np
import onnx
import pytest

import tolva
from tests.runtime.small_models import W1, logits_of, perceptron
from tests.support import assert_close, parse_model, random

X = random(3, 8)


@pytest.fixture
def model():
    return tolva.Model(perceptron())


def test_every_kind_of_source_loads(tmp_path):
    proto = perceptron()
    content = proto.SerializeToString()
    path = tmp_path / "模型 one.onnx"
    path.write_bytes(content)
    for source in (
        proto,
        content,
        bytearray(content),
        io.BytesIO(content),
        path,
        str(path),
        tolva.load(path),
    ):
        assert_close(tolva.Model(source)(X)[1], logits_of(X))
    with pytest.raises(FileNotFoundError):
        tolva.Model(tmp_path / "missing.onnx")
    with pytest.raises(TypeError, match="not int"):
        tolva.Model(3)


def test_every_way_of_feeding_gives_the_same(model):
    expected = model.run({"x": X})["logits"]
    results = [
        model.run([X]),
        model.run((X,)),
        model.run(types.MappingProxyType({"x": X})),
        model(X),
        model(x=X),
    ]
    for result in results:
        np.testing.assert_array_equal(result[1], expected)


def test_a_result_is_a_sequence_that_takes_names(model):
    result = model.run([X])
    y, logits = result
    assert result.keys() == ["y", "logits"]
    assert result["y"] is result[0] is result.of_node("Softmax_3")[0] is y
    assert dict(result.items())["logits"] is result[-1] is logits
    with pytest.raises(KeyError, match="did you mean 'logits'"):
        result["logit"]
    with pytest.raises(KeyError, match="none from 'Relu_1'"):
        result.of_node("Relu_1")
    with pytest.raises(TypeError):
        result[0] = y
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result))["y"], y)


def test_the_signature_has_inferred_shapes_in_the_files_symbols(model):
    assert tuple(model.inputs["x"]) == ("x", np.float32, ("batch", 8), "ND")
    assert [info.shape for info in model.outputs] == [("batch", 4)] * 2
    assert tolva.Model(perceptron(batch=None)).outputs[0].shape == (-1, 4)


@pytest.mark.parametrize("rows", [3, 20_000])
def test_results_belong_to_the_caller(rows):
    x = random(rows, 8)
    model = tolva.Model(parse_model("y = Neg(x)", {"x": x}, ["y", "x", "c"], {"c": W1}))
    fed = x.copy()
    first = model(fed)
    fed[:] = 0
    for other in model(fed):
        other[:] = 7
    assert model(fed)[2][0, 0] == W1[0, 0]
    model.close()
    for actual, expected in zip(first, (-x, x, W1), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_outputs_may_be_any_tensors_and_leave_ordinary_runs_alone(model):
    steps = model.plan.steps
    result = model.run([X], outputs=["h", "x", "w1", "h", "logits"])
    for actual, expected in zip(result, (X @ W1, X, W1, X @ W1, logits_of(X)), strict=True):
        assert_close(actual, expected)
    assert result.of_node("MatMul_0")[0].shape == (3, 16)
    assert model.plan.steps == steps
    assert len(steps) < 4


def test_unknown_outputs_are_explained(model):
    with pytest.raises(tolva.InputError, match="did you mean 'logits'"):
        model.run([X], outputs=["logit"])
    with pytest.raises(tolva.InputError, match=r"is a node .* its output 'a'"):
        model.run([X], outputs=["Relu_1"])
    with pytest.raises(tolva.InputError, match="names of tensors, not 0"):
        model.run([X], outputs=[0])


def test_chosen_outputs_need_only_their_own_inputs_and_nodes():
    feed = {"x": X, "i": np.array([99])}
    model = tolva.Model(parse_model("n = Neg(x)  y = Gather(n, i)", feed))
    for given in (feed, {"x": X}, [X, None], {"i": "unused", "x": X}):
        assert_close(model.run(given, outputs=["n"])[0], -X)


def test_of_values_that_cannot_be_converted_the_needed_one_is_explained():
    model = tolva.Model(parse_model("n = Neg(x)  y = Gather(n, i)", {"x": X, "i": np.array([0])}))
    with pytest.raises(tolva.InputError, match=r"^input 'x': expected float32, but got int64; .*astype"):
        model.run({"i": None, "x": np.int64(X)}, outputs=["n"])
    with pytest.raises(tolva.InputError, match="no tensor 'm'"):
        model.run({"i": None, "x": X}, outputs=["m"])


def test_an_initializer_that_is_an_input_is_a_default():
    proto = parse_model("y = MatMul(x, w)", {"x": X, "w": W1}, constants={"w": W1})
    model = tolva.Model(proto)
    assert model.inputs.keys() == ["x"]
    for feed, weights in (({}, W1), ({"w": -W1}, -W1), ({}, W1)):
        assert_close(model(x=X, **feed), X @ weights)


def test_out_receives_outputs_in_any_layout(model):
    for target in (np.empty((3, 4), np.float32), np.empty((4, 6), np.float32).T[::-2]):
        result = model.run([X], out={"logits": target})
        assert result["logits"] is target
        assert_close(target, logits_of(X))
        assert_close(result["y"].sum(axis=1), np.ones(3, np.float32))


def test_out_may_be_an_input():
    x = random(40, 40)
    model = tolva.Model(parse_model("y = MatMul(x, x)", {"x": x}))
    expected = x @ x
    model.run([x], out={"y": x})
    assert_close(x, expected)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": np.empty((3, 5), np.float32)}, r"is float32 \(3, 4\), but the array .* \(3, 5\)"),
        ({"y": np.empty((3, 4))}, "array of float32"),
        ({"y": np.broadcast_to(np.float32(0), (3, 4))}, "writable"),
        ({"y": [0]}, "NumPy array"),
        ({"logit": np.empty(1)}, "did you mean 'logits'"),
        (dict.fromkeys(["y", "logits"], np.empty((3, 4), np.float32)), "overlap"),
    ],
)
def test_a_wrong_out_is_refused(model, out, message):
    with pytest.raises(tolva.InputError, match=message):
        model.run([X], out=out)


def test_resize_frees_and_pins_sizes_without_packing_again():
    model = tolva.Model(perceptron(batch=1))
    weight_bytes = model.plan.weight_bytes
    with pytest.raises(tolva.InputError, match=r"model\.resize"):
        model(X)
    for batch in (3, "n"):
        model.resize({"x": (batch, 8)})
        assert (model.inputs[0].shape, model.outputs[0].shape) == ((batch, 8), (batch, 4))
        assert_close(model(X)[1], logits_of(X))
        assert_close(model.run([X], outputs=["h"])[0], X @ W1)
    assert model.plan.weight_bytes == weight_bytes > 0
    assert tolva.Model(perceptron(), shapes={"x": [5, 8]}).outputs["y"].shape == (5, 4)


def test_a_failed_resize_names_the_node_and_changes_nothing():
    x = random(1, 2, 3)
    model = tolva.Model(parse_model("y = Reshape(x, shape)", {"x": x}, constants={"shape": np.array([1, 6])}))
    with pytest.raises(tolva.ShapeError, match="Reshape_0"):
        model.resize({"x": (2, 2, 3)})
    with pytest.raises(tolva.ShapeError, match="input 'x'"):
        model.resize({"x": (1.5,)})
    with pytest.raises(tolva.InputError, match="no input 'X'"):
        model.resize({"X": (1, 2, 3)})
    assert model.inputs[0].shape == (1, 2, 3)
    assert_close(model(x), x.reshape(1, 6))


def test_sizes_that_share_a_symbol_may_still_broadcast(caplog):
    feed = {"a": random(3, 8), "b": random(1, 8)}
    model = tolva.Model(parse_model("y = Add(a, b)", feed, shapes={"a": ["n", 8], "b": ["n", 8]}))
    with caplog.at_level(logging.INFO, logger="tolva"):
        assert_close(model(**feed), feed["a"] + feed["b"])
    assert "compiled again" in caplog.text
    with pytest.raises(tolva.ShapeError, match="Add_0"):
        model(random(3, 8), random(2, 8))


def test_a_closed_model_refuses_all_work():
    with tolva.Model(perceptron()) as model:
        model.run([X], outputs=["h"])
    model.close()
    uses = [lambda: model(X), lambda: model.run([X], outputs=["h"]), lambda: model.run([X], outputs=["a"])]
    uses += [
        lambda: model.plan,
        lambda: model.profile([X]),
        lambda: model.resize({}),
        lambda: pickle.dumps(model),
    ]
    for use in uses:
        with pytest.raises(tolva.ModelError, match="closed"):
            use()


def test_a_pickle_keeps_the_settings_and_needs_no_file(tmp_path):
    proto = perceptron(batch=1)
    onnx.helper.set_model_props(proto, {"labels": "a b"})
    onnx.save(proto, tmp_path / "model.onnx")
    context = tolva.Context(threads=3, allocator=tolva.Allocator(limit=1 << 20))
    model = tolva.Model(tmp_path / "model.onnx", context, optimize=False)
    model.resize({"x": (3, 8)})
    (tmp_path / "model.onnx").unlink()
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (twin.context.threads, twin.context.allocator.limit) == (3, 1 << 20)
        assert (twin.inputs, twin.metadata, twin.plan.steps) == (
            model.inputs,
            {"labels": "a b"},
            model.plan.steps,
        )
        np.testing.assert_array_equal(twin(X), model(X))


def test_runs_keep_no_reference_to_their_inputs(model):
    x = X.copy()
    watcher = weakref.ref(x)
    result = model.run([x], after=lambda *_: None)
    del x
    gc.collect()
    assert watcher() is None
    assert_close(result[1], logits_of(X))


def test_the_engine_logs_and_never_prints(caplog, capfd):
    with caplog.at_level(logging.INFO, logger="tolva"):
        tolva.Model(perceptron())(X)
    assert "compiled 'test' from 4 nodes" in caplog.text
    assert tuple(capfd.readouterr()) == ("", "")
