"""Models with control flow, other domains and sizes that depend on data."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import tolva
from benchmarks.harness.accuracy import relative_error
from benchmarks.models import samples
from benchmarks.models.cases import CASES, VAD_CHUNK, VAD_CONTEXT
from benchmarks.models.real_models import REAL_MODELS
from tests.models.oracle import TOLERANCE, assert_outputs_match, check, run_onnxruntime

pytestmark = pytest.mark.all_models

SCENES = [{}, {"height": 225, "width": 161}]
TRANSCRIPTS = [{}, {"batch": 2, "length": 5}, {"length": 31}]
SIZES = {
    "ocr_cls": [{}, {"batch": 6}, {"batch": 2, "width": 101}],
    "detr": SCENES,
    "detr_dynamo": SCENES,
    "whisper_decoder": TRANSCRIPTS,
    "whisper_decoder_dynamo": TRANSCRIPTS,
    "bert_optimised": [{}, {"batch": 3, "length": 37, "padded": True}, {"batch": 1, "length": 5}],
}
# A model that magnifies rounding may differ from ONNX Runtime by this many times as much as ONNX Runtime
# differs from itself: without its optimisations, or with some weights changed in their last bits.
SPREADS_ALLOWED = 4
NUDGE = np.float32(3e-7)


@pytest.mark.parametrize("name", SIZES)
def test_a_model_matches_onnxruntime(name, run_tolva):
    check(run_tolva, REAL_MODELS[name], SIZES[name])


def test_a_forest_pipeline_gives_the_same_labels_and_maps(run_tolva):
    case = REAL_MODELS["forest"]
    ((labels, maps),) = run_tolva(case.model(), [case.feed()])
    ((expected_labels, expected_maps),) = run_onnxruntime(case.model(), [case.feed()])
    assert_outputs_match([labels], [expected_labels])
    assert maps == [pytest.approx(expected, abs=1e-5) for expected in expected_maps]


def listen(run, feed):
    """The probability of speech in each chunk of silence, then a sentence, with the state carried along."""
    wave = np.pad(samples.speech(), (VAD_CONTEXT + 8 * VAD_CHUNK, 0))
    state, probabilities = feed["state"], []
    for chunk in np.lib.stride_tricks.sliding_window_view(wave, VAD_CONTEXT + VAD_CHUNK)[::VAD_CHUNK]:
        probability, state = run(feed | {"input": chunk[None], "state": state})
        probabilities.append(probability)
    return np.concatenate(probabilities), state


def test_silero_vad_follows_a_stream():
    case = CASES["silero_vad"]
    session = onnxruntime.InferenceSession(case.model())
    expected = listen(lambda feed: session.run(None, feed), case.feed())
    assert expected[0].min() < 0.1 < 0.9 < expected[0].max()
    assert_outputs_match(listen(tolva.Model(case.model()).run, case.feed()), expected)


def assert_within_spread(run_tolva, model, feed, nudged_models=()):
    """Returns both engines' first outputs."""
    (expected,) = run_onnxruntime(model, [feed])
    others = run_onnxruntime(model, [feed], optimise=False)
    others += [run_onnxruntime(nudged, [feed])[0] for nudged in nudged_models]
    (actual,) = run_tolva(model, [feed])
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        spread = max(relative_error(other[index], theirs) for other in others)
        assert np.isfinite(spread), "the reference's own runs differ in shape"
        tolerance = max(TOLERANCE, SPREADS_ALLOWED * spread)
        assert_outputs_match([ours], [theirs], tolerance, f"at {index}, where {tolerance:.1e} is allowed:")
    return actual[0], expected[0]


def test_piper_speaks_as_in_onnxruntime(run_tolva):
    case = REAL_MODELS["piper"]
    assert_within_spread(run_tolva, case.model(), case.feed())


def probe(model, names):
    for name in names:
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))


def pin_durations(model, feed):
    """Gives each phoneme ONNX Runtime's whole number of frames, so that all runs' results have one length."""
    (rounding,) = (node for node in model.graph.node if node.op_type == "Round")
    probe(model, rounding.output)
    frames = run_onnxruntime(model.SerializeToString(), [feed])[0][-1]
    del model.graph.output[-1]
    probe(model, rounding.input)
    rounding.CopyFrom(
        onnx.helper.make_node("Constant", [], rounding.output, value=numpy_helper.from_array(frames))
    )


def nudged(model):
    """The model with the gains of its layer norms changed in their last bits."""
    gains = {node.input[1] for node in model.graph.node if node.op_type == "LayerNormalization"}
    generator = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.name in gains:
            gain = numpy_helper.to_array(tensor)
            changed = gain * (1 + NUDGE * generator.standard_normal(gain.shape, np.float32))
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    return model.SerializeToString()


@pytest.mark.parametrize("name", ["kokoro", "kokoro_int8"])
def test_kokoro_speaks_as_in_onnxruntime(name, run_tolva, tmp_path):
    """Its vocoder takes the phase of near-silent frequencies, so no two runs' waveforms are alike.

    The durations, and the values that are upsampled on the way there, are steadier, and are compared too. In
    the quantised model one value that rounds the other way moves even those by several percent.
    """
    case = REAL_MODELS[name]
    model = onnx.load(case.model())
    pin_durations(model, case.feed())
    probe(model, [node.input[0] for node in model.graph.node if node.op_type == "ConvTranspose"])
    path = tmp_path / "probed.onnx"
    onnx.save(model, path)
    ours, theirs = assert_within_spread(run_tolva, path, case.feed(), [nudged(model)])
    # The median, since a few exponentials that overshoot decide the deviation, differently in every run.
    assert 0.75 < np.median(np.abs(ours)) / np.median(np.abs(theirs)) < 1.33
    path.unlink()
