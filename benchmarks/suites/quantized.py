"""Quantised networks: speed on files from ONNX Runtime's tool, and the error of that tool and of ours.

python -m benchmarks.suites.quantized speed [case ...] [--isa avx_vnni]
python -m benchmarks.suites.quantized error [case ...]
"""

import argparse
import dataclasses
import logging
import shutil

import numpy as np
import onnxruntime
from onnxruntime import quantization

import tolva
from benchmarks.harness import limits
from benchmarks.harness.measure import HELD_TO_AN_ISA, Settings, measure
from benchmarks.harness.quantizers import Reader, with_channel_scales
from benchmarks.harness.reference import reference_for
from benchmarks.models import cache, samples
from benchmarks.models.cases import CASES, MINILM

CALIBRATION_SAMPLES = 16
FORMS = {
    "QDQ int8": {},
    "QDQ uint8": {"activation_type": quantization.QuantType.QUInt8},
    "operators": {
        "activation_type": quantization.QuantType.QUInt8,
        "quant_format": quantization.QuantFormat.QOperator,
    },
}
ENGINES = ("tolva", "onnxruntime", "openvino")


def feeds_of(name):
    """Some to calibrate on, and as many others to measure on."""
    if name.startswith("minilm"):
        rows = samples.tokens(MINILM, 2 * CALIBRATION_SAMPLES, 32)[:, None]
        feeds = [
            {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in rows
        ]
    else:
        feeds = [{"input": image} for image in samples.photographs(2 * CALIBRATION_SAMPLES)[:, None]]
    return feeds[:CALIBRATION_SAMPLES], feeds[CALIBRATION_SAMPLES:]


def peer_file(name, form):
    """The case as ONNX Runtime's tool quantises it, per channel."""

    def write(target):
        if form == "dynamic":
            quantization.quantize_dynamic(CASES[name].model(), target, per_channel=True)
        else:
            model, reader = with_channel_scales(CASES[name].model()), Reader(feeds_of(name)[0])
            quantization.quantize_static(model, target, reader, per_channel=True, **FORMS[form])

    return str(cache.ensure(cache.folder("quantized") / f"{name} {form}.onnx", write))


def quantized_case(name, form):
    return dataclasses.replace(
        CASES[name],
        name=f"{name}_{form.replace(' ', '_')}",
        source=lambda target: shutil.copy(peer_file(name, form), target),
        float_twin=name,
    )


def speed(name, options):
    engines = HELD_TO_AN_ISA if options.isa else ENGINES
    settings = Settings(engines, options.threads, options.rounds, isa=options.isa)
    for form in FORMS:
        case = quantized_case(name, form)
        reference = reference_for(case)
        # On one image the engines' errors scatter, and no peer should drop out for that.
        results = measure(case, dataclasses.replace(reference, tolerance=2 * reference.tolerance), settings)
        times = {engine: result["seconds"] for engine, result in results.items() if "seconds" in result}
        if "tolva" not in times:
            raise SystemExit(f"tolva fails on {case.name}: {results['tolva']['failure']}")
        best = min(seconds for engine, seconds in times.items() if engine != "tolva")
        cells = "  ".join(f"{engine} {seconds * 1e3:.2f} ms" for engine, seconds in times.items())
        print(f"{name:12} {form:10} {best / times['tolva']:.2f}x  {cells}")


def error(name, options):
    calibration, feeds = feeds_of(name)
    source = CASES[name].model()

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
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=Settings.rounds)
    limits.add_isa_option(parser)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    report, usual = (speed, "mobilenetv2") if options.measure == "speed" else (error, "minilm_short")
    for name in options.cases or ["resnet50", usual]:
        report(name, options)


if __name__ == "__main__":
    main()
