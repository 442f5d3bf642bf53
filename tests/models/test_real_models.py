"""Models with control flow, other domains and sizes that depend on data."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tolva
from benchmarks import samples
from benchmarks.accuracy import relative_error
from benchmarks.cases import CASES, VAD_CHUNK, VAD_CONTEXT
from benchmarks.real_models import REAL_MODELS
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
# differs from itself: without its optimisations, or with the voice changed in its last bits.
SPREADS_ALLOWED = 4
NUDGE = np.float32(1 + 1e-6)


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


def assert_within_spread(run_tolva, model, feed):
    """Returns both engines' first outputs."""
    nudged = {name: value * NUDGE if name == "style" else value for name, value in feed.items()}
    expected, *others = run_onnxruntime(model, [feed, nudged]) + run_onnxruntime(
        model, [feed], optimise=False
    )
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


@pytest.mark.parametrize("name", ["kokoro", "kokoro_int8"])
def test_kokoro_speaks_as_in_onnxruntime(name, run_tolva, tmp_path):
    """Its vocoder takes the phase of near-silent frequencies, so no two runs' waveforms are alike.

    The values that are upsampled on the way there are steadier, and are compared too.
    """
    case = REAL_MODELS[name]
    model = onnx.load(case.model())
    upsampled = [node.input[0] for node in model.graph.node if node.op_type == "ConvTranspose"]
    for value in upsampled:
        model.graph.output.append(onnx.helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, None))
    path = tmp_path / "probed.onnx"
    onnx.save(model, path)
    ours, theirs = assert_within_spread(run_tolva, path, case.feed())
    assert 0.5 < ours.std() / theirs.std() < 2
    path.unlink()
