"""The benchmark's architectures, shrunken and seeded, and their plans as text.

Each model has the operators and the spelling of the real export, with one block of each kind. Its plan is in
expected/NAME.txt. After a change that improves plans, `python -m tests.architectures.plans` rewrites them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import tolva
from tests.architectures import classifiers, decoders, encoders, magika, ocr, silero

EXPECTED = Path(__file__).with_name("expected")
# The kernels of steps that do no work in a run, which are only counted.
FREE = {"view", "settled by shapes"}
# A code that rounds the other way moves the result by a whole step of the next grid.
INT8_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Architecture:
    write: Callable
    tolerance: float = 2e-5
    options: dict = field(default_factory=dict)


ARCHITECTURES = {
    "resnet18": Architecture(classifiers.resnet18),
    "resnet18_float16": Architecture(classifiers.resnet18, 5e-3, {"precision": "float16"}),
    "resnet50": Architecture(classifiers.resnet50),
    "resnet50_int8": Architecture(classifiers.resnet50_int8, INT8_TOLERANCE),
    "mobilenetv2": Architecture(classifiers.mobilenetv2),
    "mobilenetv3": Architecture(classifiers.mobilenetv3),
    "efficientnet_b0": Architecture(classifiers.efficientnet_b0),
    "mnasnet_channels_last": Architecture(classifiers.mnasnet_channels_last),
    "repvgg": Architecture(classifiers.repvgg),
    "ocr_det": Architecture(ocr.ocr_det),
    "ocr_rec": Architecture(ocr.ocr_rec),
    "magika": Architecture(magika.magika, 1e-4),
    "silero_vad": Architecture(silero.silero_vad),
    "silero_vad_branch": Architecture(silero.silero_vad_branch),
    "minilm_short": Architecture(encoders.minilm_short),
    "minilm_batch": Architecture(encoders.minilm_batch),
    "minilm_batch_float16": Architecture(encoders.minilm_batch, 5e-3, {"precision": "float16"}),
    "minilm_int8": Architecture(encoders.minilm_int8, INT8_TOLERANCE),
    "vit_base": Architecture(encoders.vit_base),
    "whisper_encoder": Architecture(encoders.whisper_encoder),
    "gpt2": Architecture(decoders.gpt2),
    "smollm2": Architecture(decoders.smollm2),
    "smollm2_int8_weights": Architecture(decoders.smollm2, INT8_TOLERANCE, {"weights": "int8"}),
}


def on_any_processor(kernel):
    """Leaves out the two choices that depend on the processor.

    Winograd's tile follows the vector width and the cache size. An int8 kernel is named after its
    instructions, and only one that uses the best of them becomes plain "int8".
    """
    features = " ".join(tolva.build_info()["features"])
    best = next((word for word in ("vnni", "avx2", "dot") if word in features), "portable")
    return re.sub(f"^(winograd) .*|^(int8) .*{best}.*", r"\1\2", kernel)


def describe(model, feed):
    """A line for each step that does work: its type, its kernel, and the operators that it covers."""
    # Unlike the plan, a profile also has the kernels of steps that are sized in each run.
    steps = model.profile(feed, runs=1).steps
    lines = []
    for step in steps:
        covered = [op for node in step.nodes if (op := node.partition("_")[0]) != "Identity"]
        if step.kernel not in FREE:
            lines.append(f"{step.type:22} {on_any_processor(step.kernel):23} {' '.join(covered)}".rstrip())
    return [*lines, f"steps that do no work: {len(steps) - len(lines)}"]


if __name__ == "__main__":
    for name, architecture in ARCHITECTURES.items():
        source, feed = architecture.write()
        lines = describe(tolva.Model(source, **architecture.options), feed)
        (EXPECTED / f"{name}.txt").write_text("\n".join(lines) + "\n")
