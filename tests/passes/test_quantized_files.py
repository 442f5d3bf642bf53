"""The architectures as ONNX Runtime's tool quantises them."""

import numpy as np
import onnx
import pytest

import tolva
from benchmarks.models.quantized import FORMS, quantize, with_channel_scales
from tests.architectures.plans import ARCHITECTURES, FREE
from tests.support import run_oracle

TRANSFORMERS = ["minilm_short", "vit_base"]
# Steps that float32 lacks: one for each end, and a few around the embeddings.
MOST_EXTRA_STEPS = 7


def quantized(name, form, folder):
    model, feed = ARCHITECTURES[name].write()
    onnx.save(model, folder / "float.onnx")
    quantize(with_channel_scales(folder / "float.onnx"), form, [feed], folder / "quantized.onnx")
    return model, onnx.load(folder / "quantized.onnx"), feed


def working_steps(model, feed):
    return [step.type for step in model.profile(feed, runs=1).steps if step.kernel not in FREE]


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", [*TRANSFORMERS, "mobilenetv3"])
def test_a_quantised_file_runs_fused_and_keeps_its_meaning(name, form, tmp_path):
    source, file, feed = quantized(name, form, tmp_path)
    model, twin = tolva.Model(file), tolva.Model(source)
    shares = []
    for shift in range(4):
        shifted = {name: np.roll(array, shift, -1) for name, array in feed.items()}
        expected = run_oracle(file, shifted)[0]
        shares.append(distance(model.run(shifted)[0], expected) / distance(twin.run(shifted)[0], expected))
    # A value near a tie tips now and then, but a rounding that was left out would show on every input.
    assert min(shares) < 0.01
    steps = working_steps(model, feed)
    assert not {"MatMul", "FusedMatMul", "Gemm", "Conv", "FusedConv", "ConvChain"} & set(steps)
    if name in TRANSFORMERS:
        assert ("FusedAttention" if form == "dynamic" else "QuantizedAttention") in steps
        assert len(steps) <= len(working_steps(twin, feed)) + MOST_EXTRA_STEPS


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"precision": "int8"}, {"weights": "int8"}])
@pytest.mark.parametrize("name", [*TRANSFORMERS, "mobilenetv3"])
def test_a_quantised_file_also_takes_a_precision(name, options, tmp_path):
    source, file, feed = quantized(name, "QDQ uint8", tmp_path)
    exact = tolva.Model(source).run(feed)[0]
    error = distance(tolva.Model(file, **options).run(feed)[0], exact)
    assert error < 1.5 * distance(tolva.Model(file).run(feed)[0], exact)
