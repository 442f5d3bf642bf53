"""The kinds of model and of samples that `tune` takes."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tolva
from tests.passes.precision.networks import distance, encoder_layer, integer_nodes, named_model
from tests.support import parse_model, random, run_oracle
from tests.tune.networks import forms_of, images, perceptron, residual_network, rows, worst_error

pytestmark = pytest.mark.usefixtures("rates")
each_goal = pytest.mark.parametrize("goal", ["speed", "size"])
SAMPLES = rows(4)
WEIGHTS = {"w": random(128, 128) / 11, "v": random(128, 128, seed=1) / 11}


def check(source, samples, goal="speed", max_error=0.05):
    tuned = tolva.tune(source, samples, max_error=max_error, goal=goal)
    assert tuned.improved and tuned.bytes < tuned.source_bytes
    assert 0 < worst_error(source, tuned.model(), samples) <= max_error
    assert repr(tuned.model().inputs) == repr(tolva.Model(source).inputs)
    assert tuned.model().outputs.keys() == tolva.Model(source).outputs.keys()
    return tuned


@pytest.mark.parametrize("kind", ["path", "bytes", "graph", "model", "container"])
def test_any_source_gives_the_same_and_is_left_as_it_was(kind, tmp_path):
    proto = perceptron(2)
    onnx.save(proto, tmp_path / "m.onnx")
    source = {
        "path": lambda: tmp_path / "m.onnx",
        "bytes": proto.SerializeToString,
        "graph": lambda: tolva.load(proto),
        "model": lambda: tolva.Model(proto),
        "container": lambda: tolva.convert(proto, tmp_path / "m.tolva"),
    }[kind]()
    tuned = tolva.tune(source, SAMPLES, max_error=0.05)
    assert np.array_equal(tuned.model()(**SAMPLES[0]), tolva.Model(proto, precision="int8")(**SAMPLES[0]))
    assert worst_error(proto, source if kind == "model" else tolva.Model(source), SAMPLES) == 0


def test_a_model_is_tuned_in_its_own_context():
    source = tolva.Model(perceptron(1), tolva.Context(threads=1))
    assert tolva.tune(source, SAMPLES).model().context is source.context


def test_samples_may_be_arrays_lists_or_a_generator():
    arrays = [feed["x"] for feed in SAMPLES]
    given = (SAMPLES, arrays, [(x,) for x in arrays], iter(SAMPLES), np.stack(arrays))
    assert len({tolva.tune(perceptron(1), samples, max_error=0.05).error for samples in given}) == 1


def test_samples_may_differ_in_shape_and_the_result_stays_dynamic():
    source, _ = encoder_layer()
    tuned = check(source, [{"x": random(batch, 24, 64, seed=batch)} for batch in (1, 2, 3, 5)])
    assert {"k", "up", "down"} <= integer_nodes(tuned.model())
    assert worst_error(source, tuned.model(), [{"x": random(9, 24, 64)}]) <= 0.05


def test_one_batch_is_cut_in_two_and_one_input_is_not_calibrated_on():
    source = residual_network()
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    del source.graph.output[0].type.tensor_type.shape.dim[:]
    source.graph.output[0].type.tensor_type.ClearField("shape")
    batch = check(source, [{"x": random(8, 16, 12, 12)}])
    assert "half of the batch" in str(batch) and "calibrated int8" in forms_of(batch)["conv1"]
    single = check(source, images(1))
    blanket = tolva.Model(source, precision="int8")
    blanket.run(images(1)[0])  # Some processors prefer Winograd's method in floats.
    fastest = "int8" if "conv1" in integer_nodes(blanket) else "bfloat16"
    assert "give more samples" in str(single) and forms_of(single)["conv1"] == fastest


@each_goal
def test_the_worst_of_several_outputs_counts(goal):
    tuned = check(perceptron(offsets=[3], outputs=["act1", "act3"]), SAMPLES, goal)
    assert "int" not in forms_of(tuned)["fc3"] or "smoothed" in forms_of(tuned)["fc3"]


def test_integer_boolean_and_masked_outputs():
    constants = WEIGHTS | {"never": np.float32(-np.inf), "limit": np.float32(100)}
    feeds = [feed | {"mask": random(32, 128, seed=seed) > 0} for seed, feed in enumerate(SAMPLES)]
    steps = [
        ("fc", "MatMul", ["x", "w"]),
        ("masked", "Where", ["mask", "fc", "never"]),
        ("size", "Shape", ["fc"]),
        ("small", "Less", ["fc", "limit"]),
    ]
    source = named_model(steps, feeds[0], constants, outputs=["masked", "size", "small"])
    tuned = tolva.tune(source, feeds, max_error=0.05)
    assert "fc" in integer_nodes(tuned.model()) and 0 < tuned.error < 0.05


def test_an_output_whose_size_depends_on_rounding_keeps_its_layer_exact():
    steps = [("fc", "MatMul", ["x", "w"]), ("relu", "Relu", ["fc"]), ("where", "NonZero", ["relu"])]
    source = named_model(steps, SAMPLES[0], WEIGHTS)
    tuned = tolva.tune(source, SAMPLES, max_error=0.05)
    assert not tuned.improved


@each_goal
def test_a_float16_file(goal):
    halves = {name: values.astype(np.float16) for name, values in WEIGHTS.items()}
    feeds = [{"x": feed["x"].astype(np.float16)} for feed in SAMPLES]
    source = named_model([("a", "MatMul", ["x", "w"]), ("b", "MatMul", ["a", "v"])], feeds[0], halves)
    assert check(source, feeds, goal).model()(**feeds[0]).dtype == np.float16


@each_goal
def test_a_partly_quantised_file_gets_the_rest_tuned(goal):
    source = tolva.quantize(residual_network(), images(4), exclude=["conv2"])
    tuned = check(source, images(4), goal)
    assert forms_of(tuned)["conv2"] != "as it is" == forms_of(tuned)["conv1"]


@each_goal
def test_a_tuned_model_is_not_made_worse(goal):
    first = tolva.tune(perceptron(), SAMPLES, max_error=0.05).model()
    second = tolva.tune(first, SAMPLES, max_error=0.01, goal=goal)
    assert second.bytes <= second.source_bytes if goal == "size" else second.speedup >= 1
    assert worst_error(first, second.model(), SAMPLES) <= 0.01


@each_goal
def test_products_in_a_branch(goal):
    text = """y = If(c) <then_branch = yes () => (float[32, 128] a) { a = MatMul(x, w) },
                         else_branch = no () => (float[32, 128] b) { b = MatMul(x, v) }>"""
    feeds = [feed | {"c": np.array(index % 2 == 0)} for index, feed in enumerate(SAMPLES)]
    check(parse_model(text, feeds[0], constants=WEIGHTS), feeds, goal)


def test_the_layers_of_a_body_are_chosen_one_by_one():
    text = """y = If(c) <then_branch = yes () => (float[32, 128] a) {
                           [easy] e = MatMul(x, w)  o = Add(e, large)  [hard] a = MatMul(o, v) },
                         else_branch = no () => (float[32, 128] b) { b = Neg(x) }>"""
    feeds = [feed | {"c": np.array(True)} for feed in SAMPLES]
    constants = {"w": WEIGHTS["w"], "v": WEIGHTS["v"] - WEIGHTS["v"].mean(0), "large": np.float32(300)}
    forms = forms_of(check(parse_model(text, feeds[0], constants=constants), feeds))
    assert "int8" in forms["easy"] and "int8" not in forms["hard"]


@each_goal
def test_a_recurrent_layer(goal):
    constants = {"w": random(1, 256, 128) / 11, "r": random(1, 256, 64, seed=1) / 8}
    feeds = [{"x": feed["x"].reshape(8, 4, 128)} for feed in SAMPLES]
    source = named_model([("lstm", "LSTM", ["x", "w", "r"], {"hidden_size": 64})], feeds[0], constants)
    check(source, feeds, goal)


def test_weights_that_are_listed_as_inputs_or_shared():
    steps = [("a", "MatMul", ["x", "w"]), ("b", "MatMul", ["a", "w"]), ("c", "MatMul", ["b", "v"])]
    source = named_model(steps, SAMPLES[0], WEIGHTS)
    source.graph.input.append(helper.make_tensor_value_info("v", onnx.TensorProto.FLOAT, [128, 128]))
    assert {"a", "b", "c"} <= integer_nodes(check(source, SAMPLES).model())


@each_goal
@pytest.mark.parametrize("text", ["y = Identity(x)", "y = Shape(x)", "y = Cast<to = 8>(x)"])
def test_a_model_with_nothing_to_tune(goal, text):
    tuned = tolva.tune(parse_model(text, SAMPLES[0]), SAMPLES, goal=goal)
    assert not tuned.improved and "nothing" in str(tuned)


def test_float16_weights_behind_a_cast_become_smaller():
    halves = {"w": WEIGHTS["w"].astype(np.float16)}
    source = parse_model("wide = Cast<to = 1>(w)  y = MatMul(x, wide)", SAMPLES[0], constants=halves)
    assert check(source, SAMPLES, "size").bytes < 0.6 * source.ByteSize()


@pytest.mark.parametrize(
    ("fed", "inputs", "share"), [({}, ["x"], 0.3), ({"v": WEIGHTS["w"]}, ["x", "v"], 0.7)]
)
def test_weights_that_are_listed_as_inputs_stay_narrow_in_onnx(tmp_path, fed, inputs, share):
    steps = [("a", "MatMul", ["x", "w"]), ("act", "Tanh", ["a"]), ("b", "MatMul", ["act", "v"])]
    source = named_model(steps, SAMPLES[0], WEIGHTS)
    for name in WEIGHTS:
        source.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [128, 128]))
    feeds = [feed | fed for feed in SAMPLES]
    tuned = check(source, feeds, "size")
    assert worst_error(source, tuned.model(), SAMPLES) <= 0.05  # With every default in use.
    tuned.save(tmp_path / "small.onnx")
    saved = onnx.load(tmp_path / "small.onnx")
    assert [own.name for own in saved.graph.input] == inputs
    assert saved.ByteSize() < share * source.ByteSize()
    assert worst_error(tuned.model(), tolva.Model(saved), feeds) < 1e-5


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_an_even_split_is_saved_in_the_opset_of_narrow_weights(tmp_path, opset):
    parts = ", num_outputs = 2" * (opset >= 18)
    source = parse_model(f"a = MatMul(x, w)  b, y = Split<axis = 1{parts}>(a)", SAMPLES[0], constants=WEIGHTS)
    source.opset_import[0].version = opset
    check(source, SAMPLES, "size").save(tmp_path / "small.onnx")
    saved = onnx.load(tmp_path / "small.onnx")
    assert saved.opset_import[0].version == 21
    assert distance(run_oracle(saved, SAMPLES[0])[0], run_oracle(source, SAMPLES[0])[0]) <= 0.05


def test_for_onnx_no_weights_are_chosen_whose_opset_another_node_cannot_take(tmp_path):
    text = "a = MatMul(x, w)  y = GroupNormalization<num_groups = 2>(a, g, g)"
    source = parse_model(text, SAMPLES[0], constants={"w": WEIGHTS["w"], "g": np.float32([1, 2])})
    source.opset_import[0].version = 18
    tolva.tune(source, SAMPLES, max_error=0.05, goal="size", onnx=True).save(tmp_path / "small.onnx")
    assert (tmp_path / "small.onnx").stat().st_size < 0.6 * source.ByteSize()
    assert worst_error(source, tolva.Model(tmp_path / "small.onnx"), SAMPLES) <= 0.05


@pytest.mark.parametrize("precision", ["int8", "float16", "bfloat16"])
def test_an_unchanged_source_whose_precision_onnx_cannot_say_is_refused(tmp_path, precision):
    tuned = tolva.tune(tolva.Model(perceptron(1), precision=precision), SAMPLES, max_error=0, onnx=True)
    with pytest.raises(tolva.UnsupportedError, match=f"'{precision}'"):
        tuned.save(tmp_path / "same.onnx")
