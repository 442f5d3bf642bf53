"""Models beyond the sixteen, chosen for their operators rather than their speed.

`make test-models` checks them, and ``python -m benchmarks --case NAME`` times them.
"""

import json

import numpy as np

from benchmarks.models import samples, sources
from benchmarks.models.cases import CASES, WHISPER, Case, by_name, rapidocr, sentence_feed
from benchmarks.models.sources import exported, from_hub

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
DETR = "facebook/detr-resnet-50"
# Kokoro's waveform differs by about half even between ONNX Runtime's own runs, so before timing it only its
# length and scale can be checked. Its test compares steadier values.
CHAOTIC = 2.0
# Whisper's tokens for: start of transcript, English, transcribe, no timestamps.
WHISPER_PROMPT = [50258, 50259, 50359, 50363]


def forest(target):
    """A scikit-learn pipeline, which uses the ai.onnx.ml domain and ends in a list of maps."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_wine
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    features, labels = load_wine(return_X_y=True)
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), RandomForestClassifier(random_state=0))
    pipeline.fit(features[::2], labels[::2])
    target.write_bytes(to_onnx(pipeline, features[:1].astype(np.float32)).SerializeToString())


def wine_feed(_model, batch=64):
    from sklearn.datasets import load_wine

    features = np.random.default_rng(0).permutation(load_wine().data)[:batch].astype(np.float32)
    features[::5, 2] = np.nan  # Work for the imputer.
    return {"X": features}


def optimised_bert(target):
    """MiniLM after ONNX Runtime's transformer optimiser, which writes com.microsoft operators."""
    tool = [sources.export_python(), "-m", "onnxruntime.transformers.optimizer"]
    files = ["--input", CASES["minilm_batch"].model(), "--output", target]
    options = ["--model_type", "bert", "--num_heads", "12", "--hidden_size", "384", "--opt_level", "0"]
    sources.run([*tool, *files, *options], "optimise MiniLM")


def kokoro_feed(_model):
    vocabulary = json.loads(sources.hub_file(KOKORO, "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    ids = [0, *(vocabulary[symbol] for symbol in samples.PHONEMES), 0]
    # A seeded point of the space of voices. It sounds like nobody, but needs no further download.
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": np.int64([ids]), "style": style, "speed": np.float32([1])}


def scene_feed(_model, height=416, width=544):
    return {"input": samples.photographs(1, height, width)}


def transcript_feed(_model, batch=1, length=12):
    import onnxruntime

    encoder = CASES["whisper_encoder"]
    (heard,) = onnxruntime.InferenceSession(encoder.model()).run(None, encoder.feed())
    words = samples.tokens(WHISPER, batch, length + len(WHISPER_PROMPT))
    rows = [[*WHISPER_PROMPT, *row[row < WHISPER_PROMPT[0]]][:length] for row in words]
    return {"input_ids": np.int64(rows), "encoder_hidden_states": heard.repeat(batch, axis=0)}


REAL_MODELS = by_name(
    Case(
        "ocr_cls",
        "OCR direction",
        rapidocr("ch_ppocr_mobile_v2.0_cls_mobile"),
        lambda _model, batch=1, width=192: {"x": samples.text_lines(batch, 48, width)},
    ),
    Case("piper", "Piper voice", from_hub(*samples.VOICE), lambda _model: samples.voice_feed()),
    Case("kokoro", "Kokoro", from_hub(KOKORO, "onnx/model.onnx"), kokoro_feed, tolerance=CHAOTIC),
    Case(
        "kokoro_int8",
        "Kokoro int8",
        from_hub(KOKORO, "onnx/model_quantized.onnx"),
        kokoro_feed,
        tolerance=CHAOTIC,
    ),
    Case("detr", "DETR", exported("detr", DETR), scene_feed),
    Case("detr_dynamo", "DETR, dynamo", exported("detr", DETR, "dynamo"), scene_feed),
    Case("whisper_decoder", "Whisper decoder", exported("whisper_decoder", WHISPER), transcript_feed),
    Case(
        "whisper_decoder_dynamo",
        "Whisper decoder, dynamo",
        exported("whisper_decoder", WHISPER, "dynamo"),
        transcript_feed,
    ),
    Case("forest", "Random forest", forest, wine_feed),
    Case("bert_optimised", "MiniLM, ORT-optimised", optimised_bert, sentence_feed),
)
