"""tolva beside OpenVINO with both in bfloat16: their times, and their errors against float32."""

import argparse
import dataclasses

from benchmarks.harness import report
from benchmarks.harness.measure import Settings, measure_all
from benchmarks.harness.reference import reference_for
from benchmarks.models.cases import CASES

CONVOLUTIONAL = ["resnet18", "resnet50", "mobilenetv2", "mobilenetv3", "efficientnet_b0", "ocr_det"]
ENCODERS = ["minilm_short", "minilm_batch", "vit_base", "whisper_encoder"]
TOLERANCE = 0.5  # Only stops nonsense: the errors are reported.


def compare(name: str, settings: Settings) -> list[str]:
    reference = dataclasses.replace(reference_for(CASES[name]), tolerance=TOLERANCE)
    ours, theirs = measure_all(CASES[name], reference, settings).values()
    times = [f"{result['seconds'] * 1e3:.2f}" for result in (ours, theirs)]
    errors = [f"{result['error']:.1e}" for result in (ours, theirs)]
    return [CASES[name].title, *times, f"{theirs['seconds'] / ours['seconds']:.2f}", *errors]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.bfloat16", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: images and encoders")
    parser.add_argument("--threads", type=int, default=Settings.threads)
    parser.add_argument("--rounds", type=int, default=Settings.rounds)
    options = parser.parse_args()
    settings = Settings(("tolva", "openvino"), options.threads, options.rounds, precision="bfloat16")
    lines = [compare(name, settings) for name in options.case or CONVOLUTIONAL + ENCODERS]
    print(report.table(["case", "tolva, ms", "OpenVINO, ms", "ratio", "tolva's error", "OpenVINO's"], lines))


if __name__ == "__main__":
    main()
