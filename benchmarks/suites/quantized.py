"""Quantised networks: speed on files from ONNX Runtime's tool, and the error of that tool and of ours.

python -m benchmarks.suites.quantized speed [case ...] [--form FORM] [--isa avx2]
python -m benchmarks.suites.quantized error [case ...]
"""

import argparse
import dataclasses
import logging

import numpy as np
import onnxruntime

import tolva
from benchmarks.harness import limits
from benchmarks.harness.measure import HELD_TO_AN_ISA, Settings, measure
from benchmarks.harness.reference import reference_for
from benchmarks.models.quantized import FLOAT_CASES, FORMS, feeds_of, peer_file, quantized_case

ENGINES = ("tolva", "onnxruntime", "openvino")
# The forms in which each model is timed, unless others are asked for.
TIMED = {
    "minilm_short": ["QDQ int8", "dynamic"],
    "minilm_batch": FORMS,
    "distilbert": ["QDQ int8", "QDQ products", "dynamic"],
    "roberta": ["QDQ uint8", "operators"],
    "vit_base": ["QDQ int8", "QDQ products", "dynamic"],
    "resnet50": ["QDQ int8", "QDQ uint8", "operators"],
    "mobilenetv2": ["QDQ int8", "QDQ uint8", "operators"],
    "mobilenetv3": ["QDQ int8"],
    "efficientnet_b0": ["QDQ int8"],
    "densenet": ["QDQ int8"],
    "inception": ["QDQ int8"],
}


def count_steps(case):
    model = tolva.Model(case.model(), shapes={name: array.shape for name, array in case.feed().items()})
    return sum(step.kernel != "view" for step in model.plan)


def speed(name, options):
    engines = HELD_TO_AN_ISA if options.isa else ENGINES
    settings = Settings(engines, options.threads, options.rounds, isa=options.isa)
    float_steps = count_steps(FLOAT_CASES[name])
    for form in options.form or TIMED.get(name, FORMS):
        case = quantized_case(name, form)
        reference = reference_for(case)
        # On one input the engines' errors scatter, and no peer should drop out for that.
        results = measure(case, dataclasses.replace(reference, tolerance=2 * reference.tolerance), settings)
        times = {engine: result["seconds"] for engine, result in results.items() if "seconds" in result}
        if "tolva" not in times:
            raise SystemExit(f"tolva fails on {case.name}: {results['tolva']['failure']}")
        best = min((seconds for engine, seconds in times.items() if engine != "tolva"), default=np.nan)
        cells = "  ".join(
            f"{engine} {times[engine] * 1e3:.2f} ms" if engine in times else f"{engine} fails"
            for engine in engines
        )
        steps = f"{count_steps(case)} steps, {float_steps} in float32"
        print(f"{name:16} {form:15} {best / times['tolva']:.2f}x  {cells}  ({steps})", flush=True)


def error(name, options):
    calibration, feeds = feeds_of(name)
    source = FLOAT_CASES[name].model()

    def outputs(model):
        loaded = tolva.Model(model, tolva.Context(threads=options.threads))
        return np.stack([loaded.run(feed)[0] for feed in feeds])

    expected = outputs(source)
    models = {
        "onnxruntime static": lambda: peer_file(name, "QDQ uint8"),
        "tolva static": lambda: tolva.quantize(source, calibration),
        "tolva percentile": lambda: tolva.quantize(source, calibration, calibration="percentile"),
        "tolva kl": lambda: tolva.quantize(source, calibration, calibration="kl"),
        "onnxruntime dynamic": lambda: peer_file(name, "dynamic"),
        "tolva dynamic": lambda: tolva.quantize(source),
    }
    for method, make in models.items():
        distance = np.linalg.norm(outputs(make()) - expected) / np.linalg.norm(expected)
        print(f"{name:12} {method:20} {distance:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["speed", "error"])
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--form", action="append", choices=FORMS, help="time this form of each case")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=Settings.rounds)
    limits.add_isa_option(parser)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    report, usual = (speed, TIMED) if options.measure == "speed" else (error, ["resnet50", "minilm_short"])
    for name in options.cases or usual:
        report(name, options)


if __name__ == "__main__":
    main()
