"""The sixteen cases of the benchmark: where each model comes from, and what it is fed.

``python -m benchmarks.models.cases [name ...]`` fills the cache with ``<name>.onnx`` and ``<name>.npz``.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.models import cache, samples
from benchmarks.models.sources import Source, exported, from_hub, from_wheel

MINILM = "Xenova/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
VAD_CHUNK = 512
VAD_CONTEXT = 64  # Each chunk is preceded by this many samples of the one before.


@dataclasses.dataclass(frozen=True)
class Case:
    """A model, and a function from its path (and optional sizes) to a feed."""

    name: str
    title: str
    source: Source
    make_feed: Callable[..., dict]
    float_twin: str | None = None  # For a quantised model: the case that it approximates.
    tolerance: float | None = None  # Where the usual one does not apply.
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # Arguments of `make_feed`.

    @property
    def key(self) -> str:
        """Names the files that depend on the feed."""
        return "_".join([self.name, *(f"{name}{size}" for name, size in sorted(self.sizes.items()))])

    def resized(self, **sizes: int) -> "Case":
        return dataclasses.replace(self, sizes=self.sizes | sizes)

    def model(self) -> Path:
        return cache.ensure(cache.folder("models") / f"{self.name}.onnx", self.source)

    def feed_file(self) -> Path:
        path = cache.folder("models") / f"{self.key}.npz"
        return cache.ensure(
            path, lambda target: np.savez(target, **self.make_feed(self.model(), **self.sizes))
        )

    def feed(self) -> dict:
        return dict(np.load(self.feed_file()))


def rapidocr(name: str) -> Source:
    return from_wheel("rapidocr", "3.10.0", f"rapidocr/models/{name}.onnx")


def image_feed(_model, batch=1):
    return {"input": samples.photographs(batch)}


def poster_feed(_model, height=640, width=640):
    return {"x": samples.poster(height, width)}


def text_line_feed(_model, batch=1, width=320):
    return {"x": samples.text_lines(batch, 48, width)}


def file_feed(_model):
    """Magika reads the first and the last kilobyte of a file."""
    content = Path(dataclasses.__file__).read_bytes()
    return {"bytes": np.frombuffer(content[:1024] + content[-1024:], np.uint8).astype(np.int32)[None]}


def chunk_feed(_model, chunk=20):
    start = chunk * VAD_CHUNK
    return {
        "input": samples.speech()[None, start : start + VAD_CONTEXT + VAD_CHUNK],
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(samples.SPEECH_RATE, np.int64),
    }


def sentence_feed(_model, batch=8, length=128, padded=False):
    """With `padded`, each row after the first is shorter, and masked to its end."""
    ids = samples.tokens(MINILM, batch, length)
    lengths = np.linspace(length, length // 2 if padded else length, batch).round()
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def decoder_feed(repository: str) -> Callable[..., dict]:
    """Feeds `length` new tokens after `past` others, whose keys and values ONNX Runtime computes."""

    def make_feed(model, batch=1, past=128, length=1):
        import onnxruntime

        ids = samples.tokens(repository, batch, past + length)

        def step(start, end):
            return {
                "input_ids": np.ascontiguousarray(ids[:, start:end]),
                "attention_mask": np.ones((batch, end), np.int64),
                "position_ids": np.tile(np.arange(start, end), (batch, 1)),
            }

        session = onnxruntime.InferenceSession(model)
        memory = {
            info.name: np.zeros((batch, info.shape[1], 0, info.shape[3]), np.float32)
            for info in session.get_inputs()
            if info.name.startswith("past_key_values")
        }
        if past > 0:
            presents = [name.replace("past_key_values", "present") for name in memory]
            memory = dict(zip(memory, session.run(presents, step(0, past) | memory), strict=True))
        return step(past, past + length) | memory

    return make_feed


def by_name(*cases: Case) -> dict[str, Case]:
    return {case.name: case for case in cases}


CASES = by_name(
    Case("resnet18", "ResNet-18", exported("timm_trained", "resnet18.a1_in1k"), image_feed),
    Case("resnet50", "ResNet-50", exported("timm_trained", "resnet50.a1_in1k"), image_feed),
    Case("mobilenetv2", "MobileNetV2", exported("timm_seeded", "mobilenetv2_100"), image_feed),
    Case("mobilenetv3", "MobileNetV3-Large", exported("timm_seeded", "mobilenetv3_large_100"), image_feed),
    Case("efficientnet_b0", "EfficientNet-B0", exported("timm_seeded", "efficientnet_b0"), image_feed),
    Case("ocr_det", "OCR detection", rapidocr("PP-OCRv6_det_small"), poster_feed),
    Case("ocr_rec", "OCR recognition", rapidocr("PP-OCRv6_rec_small"), text_line_feed),
    Case(
        "magika", "Magika", from_wheel("magika", "1.0.3", "magika/models/standard_v3_3/model.onnx"), file_feed
    ),
    Case(
        "silero_vad",
        "Silero VAD",
        from_wheel("silero-vad", "6.3", "silero_vad/data/silero_vad.onnx"),
        chunk_feed,
    ),
    Case(
        "minilm_short",
        "MiniLM short",
        from_hub(MINILM, "onnx/model.onnx"),
        functools.partial(sentence_feed, batch=1, length=16),
    ),
    Case("minilm_batch", "MiniLM batch", from_hub(MINILM, "onnx/model.onnx"), sentence_feed),
    Case(
        "minilm_int8",
        "MiniLM int8",
        from_hub(MINILM, "onnx/model_quantized.onnx"),
        sentence_feed,
        float_twin="minilm_batch",
    ),
    Case("vit_base", "ViT-Base", exported("vit", "google/vit-base-patch16-224"), image_feed),
    Case(
        "whisper_encoder",
        "Whisper-tiny encoder",
        exported("whisper_encoder", WHISPER),
        lambda _model: {"input_features": samples.spectrogram()},
    ),
    Case("gpt2", "GPT-2 decoding", exported("decoder", GPT2), decoder_feed(GPT2)),
    Case("smollm2", "SmolLM2 decoding", exported("decoder", SMOLLM2), decoder_feed(SMOLLM2)),
)

if __name__ == "__main__":
    for wanted in sys.argv[1:] or CASES:
        print(CASES[wanted].model(), CASES[wanted].feed_file().name, flush=True)
