"""The benchmarks' models as ONNX Runtime's tool quantises them, in each of its usual forms."""

import dataclasses
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.models import cache, samples
from benchmarks.models.architectures import ARCHITECTURES, text_encoder
from benchmarks.models.cases import CASES, MINILM, Case

ROBERTA = text_encoder("roberta", "RoBERTa", "FacebookAI/roberta-base", "eager", "torchscript")
FLOAT_CASES = CASES | ARCHITECTURES | {ROBERTA.name: ROBERTA}
CALIBRATION_SAMPLES = 16
PER_CHANNEL_OPSET = 13
FORMS = ["QDQ int8", "QDQ uint8", "QDQ per-tensor", "QDQ products", "operators", "dynamic"]


class Reader:
    """Feeds, as ONNX Runtime's calibration takes them."""

    def __init__(self, feeds: list[dict]):
        self.get_next = functools.partial(next, iter(feeds), None)


def with_channel_scales(path: Path):
    """The model, in an opset whose DequantizeLinear takes a scale for each channel."""
    import onnx.version_converter

    model = onnx.load(path)
    if model.opset_import[0].version < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        model.ir_version = max(model.ir_version, 7)
    return model


def feeds_of(name):
    """Some to calibrate on, and as many others to measure on. Other models have only their case's feed."""
    if name.startswith("minilm"):
        rows = samples.tokens(MINILM, 2 * CALIBRATION_SAMPLES, 32)[:, None]
        feeds = [
            {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in rows
        ]
    elif name.startswith(("resnet", "mobilenet", "efficientnet")):
        feeds = [{"input": image} for image in samples.photographs(2 * CALIBRATION_SAMPLES)[:, None]]
    else:
        feeds = [FLOAT_CASES[name].feed()] * 2
    return feeds[: len(feeds) // 2], feeds[len(feeds) // 2 :]


def quantize(model, form: str, feeds: list[dict], target: Path) -> None:
    import onnx
    from onnxruntime import quantization

    if form == "dynamic":
        quantization.quantize_dynamic(model, target, per_channel=True)
        return
    unsigned = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
    options = {
        "QDQ int8": {"per_channel": True},
        "QDQ uint8": unsigned,
        "QDQ per-tensor": {},  # All the tool's defaults.
        "QDQ products": unsigned | {"op_types_to_quantize": ["MatMul", "Gemm", "Conv"]},
        "operators": unsigned | {"quant_format": quantization.QuantFormat.QOperator},
    }
    with tempfile.TemporaryDirectory() as folder:  # The tool writes beside its source.
        onnx.save(model, source := Path(folder) / "model.onnx")
        quantization.quantize_static(source, target, Reader(feeds), **options[form])


def peer_file(name: str, form: str) -> str:
    def write(target):
        quantize(with_channel_scales(FLOAT_CASES[name].model()), form, feeds_of(name)[0], target)

    return str(cache.ensure(cache.folder("quantized") / f"{name} {form}.onnx", write))


def quantized_case(name: str, form: str) -> Case:
    return dataclasses.replace(
        FLOAT_CASES[name],
        name=f"{name}_{form.replace(' ', '_')}",
        source=lambda target: shutil.copy(peer_file(name, form), target),
        float_twin=name,
    )
